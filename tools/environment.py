"""Makes a virtual environment that meets some requirements files, downloading only what is missing.

    python3 tools/environment.py .venv requirements/build.txt

If the Python that runs this has PyTorch, the environment sees all of that Python's packages.
"""

import importlib.metadata
import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

CONSTRAINTS = Path(__file__).parent.parent / "requirements" / "constraints.txt"


def has_torch() -> bool:
    return any(importlib.metadata.distributions(name="torch"))


def create(folder: Path) -> None:
    borrows = has_torch()
    has_pip = any(importlib.metadata.distributions(name="pip"))
    print(
        f"Creating {folder}" + (f" over the packages of {sys.executable}" if borrows else ""),
        flush=True,
    )
    venv.create(folder, symlinks=True, with_pip=not (borrows and has_pip))
    if not borrows:
        return
    # Not --system-site-packages, which skips a parent that is itself a virtual environment.
    theirs = [
        *site.getsitepackages(),
        *([site.getusersitepackages()] if site.ENABLE_USER_SITE else []),
    ]
    own = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (own / "borrowed.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in theirs)
    )
    for command in ("cmake", "ctest", "ninja"):
        if (found := Path(sysconfig.get_path("scripts")) / command).exists():
            (folder / "bin" / command).unlink(missing_ok=True)
            (folder / "bin" / command).write_text(f'#!/bin/sh\nexec "{found}" "$@"\n')
            (folder / "bin" / command).chmod(0o755)


def pip_install(python: Path, *arguments: str, hidden: bool = False) -> bool:
    command = [str(python), "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=hidden, check=False).returncode == 0


def installed_torch(python: Path) -> str:
    """As a requirement."""
    code = "from importlib.metadata import version; print(version('torch'), end='')"
    return "torch==" + subprocess.check_output([python, "-c", code], text=True)


def meet(python: Path, file: Path) -> None:
    lines = [line for line in file.read_text().splitlines() if line and not line.startswith("#")]
    needed = [line for line in lines if "# optional" not in line]
    optional = [line.split("#")[0].strip() for line in lines if "# optional" in line]
    offline = ("--no-index", "--no-deps", "--dry-run")
    missing = [each for each in needed if not pip_install(python, *offline, each, hidden=True)]
    if missing and not pip_install(python, "--constraint", str(CONSTRAINTS), *missing):
        sys.exit(
            f"Could not install {', '.join(missing)}. "
            "Offline, name a Python that has them: make PYTHON=..."
        )
    for each in optional:
        # Or pip would replace PyTorch with the one that the latest torchvision asks for.
        kept = installed_torch(python)
        if not pip_install(python, "--retries=0", "--timeout=10", each, kept, hidden=True):
            print(f"Going on without {each}, which could not be installed.")


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.11. Name another: make PYTHON=...")
    folder, *files = map(Path, sys.argv[1:])
    python = folder / "bin" / "python"
    if not os.access(python, os.X_OK) or not pip_install(python, "--help", hidden=True):
        create(folder)
    for file in files:
        meet(python, file)


if __name__ == "__main__":
    main()
