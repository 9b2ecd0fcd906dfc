"""Tells reference files from solution files, and imports them."""

import ast
import importlib.util
import symtable
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from foldnorm.cli.errors import UsageError

NEEDED = ("Model", "get_inputs", "get_init_inputs")


@dataclass(frozen=True)
class Job:
    reference: Path
    solution: Path | None = None  # None where the one file is all

    def __str__(self) -> str:
        return f"{self.solution} against {self.reference}" if self.solution else str(self.reference)


def jobs(paths: Sequence[Path], reference: Path | None) -> list[Job]:
    """A solution goes with the last reference before it, which then has no turn of its own."""
    if reference is not None:
        return [Job(reference, path) for path in paths]
    found: list[Job] = []
    for path in paths:
        names = _names_bound(path)
        is_whole = "*" in names or names.issuperset(NEEDED)
        if reference is not None and "ModelNew" in names and not is_whole:
            found = [job for job in found if job != Job(reference)]
            found.append(Job(reference, path))
        else:
            found.append(Job(path))
            if is_whole:
                reference = None if "ModelNew" in names else path
    return found


def _names_bound(path: Path) -> set[str]:
    """A file's global names, without running it. "*" stands for those of an `import *`."""
    try:
        source = importlib.util.decode_source(path.read_bytes())
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()
    except (OSError, SyntaxError, ValueError):
        return set()  # importing it will say why
    imported = {node.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.alias)}
    return {each.get_name() for each in symbols if each.is_local()} | (imported & {"*"})


def load(job: Job) -> tuple[ModuleType, Any]:
    """The reference's module, and the class `ModelNew` if there is one. It is not undone."""
    known = set(sys.modules)
    reference = _import(job.reference, "_foldnorm_reference", {})
    if missing := [name for name in NEEDED if not hasattr(reference, name)]:
        problem = (
            f"{'the reference' if job.solution else 'it'} does not define {', '.join(missing)}"
        )
        if job.solution is None and hasattr(reference, "ModelNew"):
            problem += "; name its reference file before it, or with --reference"
        raise UsageError(problem)
    if job.solution is None:
        return reference, getattr(reference, "ModelNew", None)
    if job.solution.resolve().parent != job.reference.resolve().parent:
        _forget_namesakes(set(sys.modules) - known, job.solution.resolve().parent)
    # KernelBench runs a solution among its reference's globals, and published ones rely on that.
    inherited = {
        name: value
        for name, value in vars(reference).items()
        if not name.startswith("__") and name != "ModelNew"
    }
    solution = _import(job.solution, "_foldnorm_solution", inherited)
    if not hasattr(solution, "ModelNew"):
        raise UsageError("the solution does not define ModelNew")
    return reference, solution.ModelNew


def _forget_namesakes(modules: set[str], folder: Path) -> None:
    """Lets the solution import its own helper where the reference had one of the same name."""
    for name in modules:
        namesake = PathFinder.find_spec(name.partition(".")[0], [str(folder)])
        if namesake is not None and namesake.has_location:
            del sys.modules[name]


def _import(path: Path, name: str, inherited: dict[str, Any]) -> ModuleType:
    if path.is_dir():
        raise UsageError(f"{path} is a folder; name the files in it")
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {str(error.strerror).lower()}") from error
    loader = SourceFileLoader(name, str(path))
    try:
        code = loader.source_to_code(source, str(path))  # never a cached, older one
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not valid Python: {error}") from error
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(inherited)
    sys.path.insert(0, str(path.resolve().parent))  # as a script, it may import its neighbours
    exec(code, vars(module))
    return module
