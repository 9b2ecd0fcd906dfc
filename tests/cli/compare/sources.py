"""Writes the files that `foldnorm compare` is given, and checks its answers."""

import textwrap

import pytest

HEADER = """
import os, signal, sys, time, torch, foldnorm
from torch import nn
from torch.nn import functional as F

def with_backward(forward, backward):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return forward(*inputs)
        @staticmethod
        def backward(context, incoming):
            return backward(incoming, *context.saved_tensors)
    return Kernel.apply

def in_float64(function, *tensors, **options):
    return function(*(each.double() for each in tensors), **options).to(tensors[0].dtype)
"""
LAYER_NORM = "self.ln = nn.LayerNorm(32)"
BATCH_NORM = "self.bn = nn.BatchNorm1d(32)"
WEIGHT = "self.weight = nn.Parameter(torch.ones(32))\n"
BIAS = "self.bias = nn.Parameter(torch.zeros(32))\n"
STATISTICS = """self.register_buffer("running_mean", torch.zeros(32))
self.register_buffer("running_var", torch.ones(32))
"""


def model(name, forward, init="", arguments="x"):
    """The last line of `forward` is what it returns."""
    *steps, result = forward.split("\n")
    init, forward = (
        textwrap.indent(body, " " * 8) for body in (init, "\n".join([*steps, f"return {result}"]))
    )
    return (
        f"class {name}(nn.Module):\n"
        f"    def __init__(self):\n        super().__init__()\n{init}\n"
        f"    def forward(self, {arguments}):\n{forward}\n"
    )


def reference(forward, init="", inputs="torch.randn(4, 32)", arguments="x"):
    return (
        HEADER
        + model("Model", forward, init, arguments)
        + f"def get_inputs(): return [{inputs}]\ndef get_init_inputs(): return []\n"
    )


def both(theirs, own, init="", own_init=None, inputs="torch.randn(4, 32)", arguments="x"):
    own_init = init if own_init is None else own_init
    return reference(theirs, init, inputs, arguments) + model("ModelNew", own, own_init, arguments)


def assert_match(result, *phrases):
    assert result.status == 0, result
    assert all(phrase in result.out for phrase in (": match", *phrases)), result


def assert_mismatch(result, *phrases):
    assert result.status == 1, result
    assert all(phrase in result.out for phrase in ("MISMATCH", *phrases)), result


def assert_refused(result, *phrases):
    assert result.status == 2, result
    assert all(phrase in result.err for phrase in phrases), result


def cases(**named):
    return [pytest.param(*(c if type(c) is tuple else [c]), id=name) for name, c in named.items()]
