"""The same rewriting before Inductor: as a backend, and as a pass for every `torch.compile`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch._inductor
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule

from foldnorm import _build
from foldnorm._fusing.rewriter import rewrite
from foldnorm._target import Target


def backend(
    module: GraphModule,
    inputs: list[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Any:
    """`torch.compile(model, backend="foldnorm")`, which finds it by its entry point."""
    for each in module.modules():  # checkpointed code is a graph of its own
        if isinstance(each, GraphModule):
            rewrite(each.graph, for_inductor=True)
            each.recompile()
    settings = torch._inductor.list_mode_options(mode or "default")
    settings = settings | {name.replace("-", "_"): value for name, value in (options or {}).items()}
    return torch._inductor.compile(module, inputs, settings)


class RewritingPass(CustomGraphPass):
    """It comes after any pass that was there."""

    def __init__(self, earlier: Callable[[Graph], None] | None) -> None:
        self.earlier = earlier

    def __call__(self, graph: Graph) -> None:
        if self.earlier is not None:
            self.earlier(graph)
        rewrite(graph, for_inductor=True)

    def uuid(self) -> Any:
        """None, so that nothing is cached, if the earlier pass cannot say what it does."""
        theirs = "" if self.earlier is None else getattr(self.earlier, "uuid", lambda: None)()
        package = Path(__file__).parent.parent
        sources = [*package.glob("_fusing/**/*.py"), *package.glob("_patching/**/*.py")]
        ours = get_hash_for_files(
            tuple(sorted(map(str, sources))), Target.running().name(_build.native_folder())
        )
        return None if theirs is None else (ours, theirs)


def set_pass(enabled: bool) -> None:
    current = config.pre_grad_custom_pass
    earlier = current.earlier if isinstance(current, RewritingPass) else current
    config.pre_grad_custom_pass = RewritingPass(earlier) if enabled else earlier
