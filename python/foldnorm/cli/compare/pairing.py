"""Finds the tensor of `ModelNew` that stands for each parameter and buffer of `Model`."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial

from foldnorm.cli.compare.models import Built, is_batch_counter
from foldnorm.cli.compare.trees import is_inexact
from foldnorm.cli.errors import UsageError

Clue = Callable[[Built, str], Hashable]  # None where it has nothing to say of a tensor


def pair(reference: Built, solution: Built, in_order: bool) -> dict[str, str]:
    """`ModelNew`'s names by `Model`'s. Buffers may be left over, but no parameter."""
    pairs: dict[str, str] = {}

    def unpaired() -> tuple[tuple[Built, list[str]], ...]:
        taken = set(pairs.values())
        return (
            (reference, [name for name in reference.initial if name not in pairs]),
            (solution, [name for name in solution.initial if name not in taken]),
        )

    def candidates(clue: Clue) -> Iterator[tuple[list[str], list[str]]]:
        groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (built, names) in enumerate(unpaired()):
            for name in names:
                if (sign := clue(built, name)) is not None:
                    tensor = built.initial[name]
                    groups[sign, tensor.shape, is_inexact(tensor)][side].append(name)
        return (group for group in groups.values() if all(group))

    longest = max((len(_words(name)) for name in reference.initial), default=0)
    endings: list[Clue] = [partial(_ending, count) for count in range(longest, 0, -1)]
    clues: list[Clue] = [_whole_name, *endings, _initial_constant, _kind, _is_saved]
    for clue in clues:
        for theirs, own in candidates(clue):
            if len(theirs) == len(own) == 1:
                pairs[theirs[0]] = own[0]
    for clue in (partial(_ending, 1), _is_saved):
        for theirs, own in candidates(clue):
            if in_order:
                pairs.update(zip(theirs, own, strict=False))
            elif not all(map(is_batch_counter, theirs)):
                raise UsageError(
                    f"cannot tell which of ModelNew's {', '.join(own)} stands for which of Model's "
                    f"{', '.join(theirs)}; use Model's names, or --pair-in-order"
                )
    their_rest, own_rest = (
        {name: tuple(built.initial[name].shape) for name in names if built.is_parameter(name)}
        for built, names in unpaired()
    )
    if their_rest or own_rest:
        raise UsageError(
            f"the models cannot have the same parameters: only Model has {their_rest or 'none'}, "
            f"and only ModelNew has {own_rest or 'none'}"
        )
    return pairs


def _words(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[._]", name))


def _whole_name(_: Built, name: str) -> Hashable:
    return name


def _ending(count: int, _: Built, name: str) -> Hashable:
    return _words(name)[-count:]


def _initial_constant(built: Built, name: str) -> Hashable:
    """Tells `gamma`, which starts as ones, from `beta`, which starts as zeros."""
    constant = built.constant(name) if _is_saved(built, name) else None
    return None if constant is None else (constant, built.is_parameter(name))


def _kind(built: Built, name: str) -> Hashable:
    return built.is_parameter(name) if _is_saved(built, name) else None


def _is_saved(built: Built, name: str) -> Hashable:
    """Scratch space and counters are paired by name or not at all."""
    return (name in built.saved and not is_batch_counter(name)) or None
