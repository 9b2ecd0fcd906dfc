"""Whether a call is recorded for a runtime that has no foldnorm."""

import sys

import torch


def exports_to_onnx() -> bool:
    onnx = sys.modules.get("torch.onnx")  # which takes long to import
    return onnx is not None and onnx.is_in_onnx_export()


exports_to_onnx._dynamo_marked_constant = True  # type: ignore[attr-defined]


def leaves_pytorch() -> bool:
    return torch._C._get_tracing_state() is not None or exports_to_onnx()
