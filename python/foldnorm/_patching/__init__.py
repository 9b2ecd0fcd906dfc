"""Moves the norms of an existing model onto foldnorm's kernels, and back."""

from dataclasses import dataclass, field

from torch.nn import Module

from foldnorm._patching import classes
from foldnorm._patching.recognition import NoMatchError, looks_like_norm


@dataclass
class PatchReport:
    """What `patch` did. Names are those of `model.named_modules()`."""

    patched: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"foldnorm patched {len(self.patched)} and skipped {len(self.skipped)} modules"]
        lines += [f"  {name or '(the model)'}: {why}" for name, why in self.skipped.items()]
        return "\n".join(lines)


def patch(model: Module) -> PatchReport:
    """Makes the model's norms run on foldnorm's kernels, in place.

    Each module stays the same object, with its parameters and hooks, and an instance of its class.
    A call runs on the kernels only while the module's code is proved to be one of foldnorm's
    formulas. Any other call goes to the module's own `forward`.
    """
    report = PatchReport()
    for name, module in _checked(model).named_modules():
        if not looks_like_norm(module):
            continue
        try:
            classes.patch_module(module)
        except NoMatchError as reason:
            report.skipped[name] = str(reason)
        else:
            report.patched.append(name)
    return report


def unpatch(model: Module) -> list[str]:
    """Undoes `patch`, in place. Returns the names of the modules that it restored."""
    modules = _checked(model).named_modules()
    return [name for name, module in modules if classes.unpatch_module(module)]


def _checked(model: object) -> Module:
    if not isinstance(model, Module):
        raise TypeError(f"foldnorm: model must be a torch.nn.Module, got {type(model).__name__}")
    return model
