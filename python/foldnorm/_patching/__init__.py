"""Moves the norms of an existing model onto foldnorm's kernels, and back."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch.nn import Module

from foldnorm._patching import classes
from foldnorm._patching.recognition import NoMatchError, looks_like_norm

Choice = str | type | Iterable[str | type] | None
_MOST_NAMES = 3  # on a line of a report


@dataclass
class PatchReport:
    """What `patch` did. Names are those of `model.named_modules()`."""

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"foldnorm patched {len(self.patched)} and skipped {len(self.skipped)} modules"]
        alike = defaultdict[str, list[str]](list)
        for name, why in self.skipped.items():
            alike[why].append(name or "(the model)")
        for why, names in alike.items():
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            lines.append(f"  {', '.join(names[:_MOST_NAMES])}{more}: {why}")
        return "\n".join(lines)


def patch(model: Any, *, include: Choice = None, exclude: Choice = None) -> PatchReport:
    """Makes the norms of a module or a diffusers pipeline run on foldnorm's kernels, in place.

    Each module stays the same object, with its parameters and hooks, and an instance of its class.
    A call runs on the kernels only while the module's code is proved to be one of foldnorm's
    formulas. Any other call goes to the module's own `forward`.

    `include` and `exclude` are name globs or classes. Each chooses a module and all inside it.
    """
    refused = passed_over(model, include, exclude)
    report = PatchReport()
    for name, module in named_modules(_checked(model)):
        if not looks_like_norm(module):
            continue
        try:
            if module in refused:
                raise NoMatchError(refused[module])
            classes.patch_module(module)
        except NoMatchError as reason:
            report.skipped[name] = str(reason)
        else:
            report.patched.append(name)
    return report


def unpatch(model: Any) -> list[str]:
    """Undoes `patch` and `fuse`, in place. Returns the names of the modules that it restored."""
    return [name for name, each in named_modules(_checked(model)) if classes.unpatch_module(each)]


def models_in(target: object) -> dict[str, Module]:
    """A module itself under the name "", or the modules of a diffusers pipeline."""
    if isinstance(target, Module):
        return {"": target}
    components = getattr(target, "components", None)
    if not isinstance(components, dict):
        return {}
    return {name: each for name, each in components.items() if isinstance(each, Module)}


def named_modules(models: dict[str, Module], once: bool = True) -> Iterator[tuple[str, Module]]:
    seen: set[Module] = set()
    for name, model in models.items():
        yield from model.named_modules(seen, name, remove_duplicate=once)


def _checked(model: object) -> dict[str, Module]:
    if not (models := models_in(model)):
        raise TypeError(
            f"foldnorm: model must be a torch.nn.Module or a pipeline, got {type(model).__name__}"
        )
    return models


def passed_over(model: object, include: Choice, exclude: Choice) -> dict[Module, str]:
    """The modules that must stay as they are, each with the reason."""
    everything = {module for _, module in named_modules(_checked(model))}
    included = everything if include is None else _chosen("include", include, model)
    excluded = () if exclude is None else _chosen("exclude", exclude, model)
    return dict.fromkeys(everything - included, "it is not included") | dict.fromkeys(
        excluded, "it is excluded"
    )


def _chosen(argument: str, choice: Choice, model: object) -> set[Module]:
    is_one = isinstance(choice, (str, type, Module)) or not isinstance(choice, Iterable)
    entries: list[Any] = [choice] if is_one else [*choice]  # type: ignore[misc]
    if wrong := [each for each in entries if not isinstance(each, (str, type))]:
        raise TypeError(
            f"foldnorm: {argument} takes name globs and classes, got {type(wrong[0]).__name__}"
        )
    return {
        inner
        for name, module in named_modules(models_in(model), once=False)
        if any(
            fnmatchcase(name, e) if isinstance(e, str) else isinstance(module, e) for e in entries
        )
        for inner in module.modules()
    }
