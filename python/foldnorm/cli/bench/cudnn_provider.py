"""cuDNN's LayerNorm and RMSNorm, through the graph API of nvidia-cudnn-frontend."""

from collections.abc import Callable, Sequence
from typing import Any

import cudnn
import torch
from torch import Tensor

from foldnorm.cli.bench.cases import Case, Provider


class _Graph:
    """`describe(graph, *operands)` gives the results, in the forms of `results`."""

    def __init__(
        self, describe: Callable[..., Any], operands: Sequence[Tensor], results: Sequence[Tensor]
    ) -> None:
        self._handle = cudnn.create_handle()
        wide = cudnn.data_type.FLOAT
        self._graph = graph = cudnn.pygraph(
            intermediate_data_type=wide, compute_data_type=wide, handle=self._handle
        )
        given = [graph.tensor(**_form(each), is_pass_by_value=each.is_cpu) for each in operands]
        made = [each for each in describe(graph, *given) if each is not None]
        for node, like in zip(made, results, strict=True):
            form = _form(like)
            node.set_output(True).set_data_type(like.dtype)
            node.set_dim(form["dim"]).set_stride(form["stride"])
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        self._nodes = given + made
        self._results = results

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        results = [torch.empty_like(each, device="cuda") for each in self._results]
        workspace = torch.empty(self._graph.get_workspace_size(), dtype=torch.uint8, device="cuda")
        cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
        tensors = [each.detach() for each in (*operands, *results)]
        self._graph.execute(
            dict(zip(self._nodes, tensors, strict=True)), workspace, handle=self._handle
        )
        return results


def _form(tensor: Tensor) -> dict[str, Any]:
    rows, width = tensor.view(-1, tensor.shape[-1]).shape
    return {
        "dim": [rows, width, 1, 1],
        "stride": [width, 1, width, width],
        "data_type": tensor.dtype,
    }


def make(case: Case, eps: float) -> Provider | None:
    if case.has_residual:
        return None
    x, *parameters = case.inputs("meta")
    is_centered = case.operator == "ln"
    statistics = [torch.empty(len(x), 1, device="meta")] * (2 if is_centered else 1)
    epsilon = torch.full((1,), eps)
    phase = cudnn.norm_forward_phase.TRAINING

    def describe_forward(graph: Any, x: Any, eps: Any, scale: Any, bias: Any = None) -> Any:
        norm = graph.layernorm if is_centered else graph.rmsnorm
        return norm(norm_forward_phase=phase, input=x, scale=scale, bias=bias, epsilon=eps)

    def describe_backward(graph: Any, grad: Any, x: Any, scale: Any, *saved: Any) -> Any:
        common = {"grad": grad, "input": x, "scale": scale, "inv_variance": saved[-1]}
        if is_centered:
            return graph.layernorm_backward(**common, mean=saved[0])
        return graph.rmsnorm_backward(**common, has_dbias=False)

    forward = _Graph(describe_forward, [x, epsilon, *parameters], [x, *statistics])
    backward = _Graph(describe_backward, [x, x, parameters[0], *statistics], [x, *parameters])

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Tensor, *parameters: Tensor) -> Tensor:
            output, *saved = forward(x, epsilon, *parameters)
            context.save_for_backward(x, parameters[0], *saved)
            return output

        @staticmethod
        def backward(context: Any, *grads: Tensor) -> tuple[Tensor, ...]:
            return tuple(backward(grads[0], *context.saved_tensors))

    return lambda *inputs: (Norm.apply(*inputs),)  # type: ignore[no-untyped-call]
