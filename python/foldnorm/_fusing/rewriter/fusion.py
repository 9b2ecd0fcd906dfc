"""A part of a graph that one operator will replace."""

from dataclasses import dataclass, field, replace

from torch.fx import Node

from foldnorm._fusing.rewriter import effects, nodes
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
    # By the operator's names for them. A "factor" is a scale with its 1 added.
    sides: dict[str, Node] = field(default_factory=dict)
    convolution: Node | None = None  # whose bias the operator adds
    moves: list[Node] = field(default_factory=list)  # of the result's rows, made on the input's
    took: list[str] = field(default_factory=list)

    def joins(self, *more: Node) -> bool:
        """Takes those nodes in, if they may run at the place of the last."""
        if not effects.is_undisturbed(self.replaced.union(more)):
            return False
        self.replaced.update(more)
        return True

    def extend_to(self, *more: Node) -> bool:
        """The same for later steps, of which the last is the new output."""
        if any(not nodes.asks_for_shape(n) for n in self.output.users.keys() - set(more)):
            return False
        if not self.joins(*more):
            return False
        self.output = more[-1]
        self.formula = replace(self.formula, dtype=nodes.example(self.output).dtype)
        return True

    def inner_steps(self) -> set[Node]:
        """Those between the input and the output."""
        inner = nodes.reached(self.input, self.replaced.__contains__) & self.replaced
        return inner - {self.output}
