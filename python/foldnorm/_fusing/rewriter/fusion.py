"""A part of a graph that one operator will replace."""

from dataclasses import dataclass, field

from torch.fx import Node

from foldnorm._patching.formulas import Formula, Similarity


@dataclass
class Fusion:
    """The search finds the norm, and each neighbour then widens it."""

    formula: Formula | Similarity
    input: Node
    output: Node
    operands: dict[str, Node]  # by the names in the formula
    replaced: set[Node]  # each is erased if nothing else uses it
    was_ours: bool = False  # the graph already called the operator
    second: Node | None = None  # a similarity's other input, or a residual
    total: Node | None = None  # the input plus the residual
    stream: list[Node] = field(default_factory=list)  # later additions to the input
    took: list[str] = field(default_factory=list)
