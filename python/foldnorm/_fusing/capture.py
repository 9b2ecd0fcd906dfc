"""Runs a function as a rewritten graph wherever Dynamo captures it whole and that gains something.

The graph is of PyTorch's own eager calls, so nothing is compiled to machine code.
"""

import inspect
import itertools
import random
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule
from torch.utils._pytree import tree_all_only

from foldnorm._fusing.rewriter import Finding, rewrite
from foldnorm._leaving import leaves_pytorch
from foldnorm._patching import classes, routing
from foldnorm._patching.observers import GLOBAL_HOOKS, is_under_foreign_mode

Arguments = tuple[Any, ...]
Options = dict[str, Any]
MISSED: Any = object()
NOTHING_TO_FUSE = "it has nothing to fuse"
_UNTRACEABLE = "Dynamo cannot capture it as one graph"
_MOST_GRAPHS = 8  # sizes that vary need two or three; more means that some value never repeats
_RUN_ONLY = False  # Dynamo's callback that looks graphs up, and makes none
_SETTINGS = {
    # Dynamo's defaults miss a later hook, `parameter.data = ...` and all changes under FSDP.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "skip_fsdp_guards": False,
    "recompile_limit": 2 * _MOST_GRAPHS,
    "suppress_errors": False,
    "record_runtime_overhead": False,  # which is itself 3 µs of each call
    "trace_numpy": False,  # it would be replaced by PyTorch's arithmetic and random numbers
}
_capturing = threading.RLock()  # the settings may be the whole process's
_MODULES_HOME = vars(torch.nn.modules.module)
_numbers = itertools.count()


class _ThreadState(threading.local):
    findings: Sequence[Finding] = ()  # of the graph that ran last
    listener: Callable[[Arguments, list[Finding]], None] | None = None


thread = _ThreadState()


class _DeclinedError(Exception):
    pass


class _CapturedError(Exception):
    """Ends the call that made a graph, before anything has run."""


def is_observed() -> bool:
    """Whether a global hook, a mode, a transform or a tracer must see each call."""
    return bool(
        any(map(_MODULES_HOME.get, GLOBAL_HOOKS))
        or torch._C._len_torch_dispatch_stack()
        or (torch._C._is_torch_function_mode_enabled() and is_under_foreign_mode())
        or torch._C._are_functorch_transforms_active()
        or leaves_pytorch()
        or get_eval_frame_callback()
    )


class Capture:
    """The graphs of one function in one mode. Dynamo's guards decide which holds for a call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._entry, self._backend = function, _entry_to(function), self._rewritten
        self._has_graphs = False
        self.traced_nodes = 0
        self.reason = ""  # why no more graphs are made
        self.left: list[Finding] = []  # the norms of the graph that was declined

    def run(self, arguments: Arguments, options: Options) -> Any:
        """`MISSED` if no graph holds, and then nothing has run."""
        if not self._has_graphs:
            return MISSED
        earlier = set_eval_frame(_RUN_ONLY)  # `torch._dynamo.run` takes 8 µs more
        try:
            result = self._entry(*arguments, **options)
        finally:
            set_eval_frame(earlier)
        if thread.listener is not None and result is not MISSED:
            thread.listener(arguments, list(thread.findings))
        return result

    def call(
        self, arguments: Arguments, options: Options, may_trace: Callable[[], bool] = lambda: True
    ) -> Any:
        """Through a graph if there is one or one can be made, and else the function itself."""
        if (result := self.run(arguments, options)) is not MISSED:
            return result
        reason = self.reason
        if not reason and not routing.is_capturing_cuda_graph() and may_trace():
            reason = self._add_graph(arguments, options)
            if not reason and (result := self.run(arguments, options)) is not MISSED:
                return result
            reason = reason or "its graph does not hold even for the call that made it"
        result = self._function(*arguments, **options)
        self.reason = reason  # only now, since a call that fails says nothing of the next
        return result

    def _add_graph(self, arguments: Arguments, options: Options) -> str:
        """For this call, without running it. If that fails, it gives the reason."""
        from torch._dynamo.eval_frame import _debug_get_cache_entry_list

        if len(_debug_get_cache_entry_list(self._entry)) >= _MOST_GRAPHS:
            return "it needs a new graph too often"
        # Libraries ask `is_compiling()` to choose other code, but the graph stands for the eager
        # one. So they are told so only if their eager code cannot be traced.
        reason = self._trace(arguments, options, is_compiling=False)
        if reason.startswith(_UNTRACEABLE):
            reason = self._trace(arguments, options, is_compiling=True)
        return reason

    def _trace(self, arguments: Arguments, options: Options, is_compiling: bool) -> str:
        try:
            with _only_capturing(is_compiling), _leaving_cards_alone((arguments, options)):
                compiled = torch.compile(self._entry, backend=self._backend, fullgraph=True)
                compiled(*arguments, **options)
        except _CapturedError:
            self._has_graphs = True
            return ""
        except Exception as error:
            inner = getattr(error, "inner_exception", error)
            if isinstance(inner, _DeclinedError):
                return str(inner)
            first_line = str(inner).strip().partition("\n")[0]
            return f"{_UNTRACEABLE}: {first_line}"
        return "Dynamo is turned off"

    def _rewritten(self, module: GraphModule, _inputs: Any) -> Callable[..., Any]:
        graph = module.graph
        graph.erase_node(graph.find_nodes(op="call_function", target=torch.empty)[0])
        self.traced_nodes += len(graph.nodes)
        for node in graph.nodes:  # checkpointing, for one, would be lost
            if isinstance(node.target, torch._ops.HigherOrderOperator):
                raise _DeclinedError(f"it uses {node.target.__name__}, which needs a compiler")
        findings = rewrite(graph, for_inductor=False)
        self.left = [each for each in findings if each.reason]
        if any(each.reason and classes.is_patched(each.owner) for each in findings):
            raise _DeclinedError("its graph would lose a norm that is patched")
        if not any(map(_is_gain, findings)):
            raise _DeclinedError(NOTHING_TO_FUSE)
        module.recompile()
        forward = module.forward

        def run(*inputs: Any) -> Any:
            if routing.thread.is_captured_by_fuse:
                raise _CapturedError
            thread.findings = findings
            return forward(*inputs)

        return run


def _entry_to(function: Callable[..., Any]) -> Callable[..., Any]:
    """Traced, it is the function. Run as it is, because no graph holds, it only says so."""
    is_traced, missed, empty = is_dynamo_compiling, MISSED, torch.empty

    def entry(*arguments: Any, **options: Any) -> Any:
        if not is_traced():
            return missed
        empty(0)  # without a node Dynamo would run the call, and never show it to the backend
        return function(*arguments, **options)

    # Dynamo keeps graphs by code object, and notes which sizes vary by its name.
    code = entry.__code__.replace(co_name=f"fused_{next(_numbers)}")
    # It finds other globals by importing their module, which fails for a file loaded by its path.
    namespace = getattr(inspect.unwrap(function), "__globals__", globals())
    return FunctionType(code, namespace, closure=entry.__closure__)


def _is_gain(finding: Finding) -> bool:
    is_new = not finding.was_ours and not classes.is_patched(finding.owner)
    return bool(finding.operator and (finding.is_more_than_module or is_new))


def _leaving_cards_alone(given: Any) -> AbstractContextManager[object]:
    """Dynamo asks for the current stream even for work on the CPU, which makes a CUDA context."""
    from torch._dynamo.variables.streams import SymbolicStreamState

    if not tree_all_only(torch.Tensor, lambda each: each.is_cpu, given):
        return nullcontext()
    original = SymbolicStreamState.__init__

    def start(state: SymbolicStreamState) -> None:
        with mock.patch.object(torch.accelerator, "is_available", return_value=False):
            original(state)

    return mock.patch.object(SymbolicStreamState, "__init__", start)


@contextmanager
def _only_capturing(is_compiling: bool) -> Iterator[None]:
    from torch._dynamo.variables.torch import tracing_state_functions

    with (
        _capturing,
        torch._dynamo.config.patch(_SETTINGS),
        mock.patch.dict(tracing_state_functions(), {torch.compiler.is_compiling: is_compiling}),
        warnings.catch_warnings(action="ignore"),
    ):
        state = random.getstate()  # Dynamo's code draws from `random` before it calls the graph
        routing.thread.is_captured_by_fuse = True
        try:
            yield
        finally:
            routing.thread.is_captured_by_fuse = False
            random.setstate(state)
