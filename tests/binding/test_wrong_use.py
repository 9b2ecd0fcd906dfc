"""An error names the argument, what it got and what it needs."""

import pytest
import torch

import foldnorm
from foldnorm import (
    add_layer_norm,
    add_rms_norm,
    dice_loss,
    layer_norm,
    layer_norm_,
    pairwise_tanimoto,
    rms_norm,
    tanimoto,
    tanimoto_loss,
    tanimoto_sums,
)

MISTAKES = [
    (
        lambda x: layer_norm(x, 7),
        r"input has shape \[4, 8\], but must end in normalized_shape, \[7\]",
    ),
    (lambda x: rms_norm(x, (2, 4, 8)), r"must end in normalized_shape, \[2, 4, 8\]"),
    (lambda x: layer_norm(x, ()), "normalized_shape is empty"),
    (
        lambda x: layer_norm(x, 8, x[0, :5]),
        r"weight has shape \[5\], but must have normalized_shape, \[8\]",
    ),
    (lambda x: layer_norm(x, 8, None, x[:3]), r"bias has shape \[3, 8\]"),
    (
        lambda x: layer_norm(x.long(), 8),
        "input must be float32, float16, bfloat16 or float64, got Long",
    ),
    (lambda x: layer_norm(x.cfloat(), 8), "input must be .* got ComplexFloat"),
    (lambda x: rms_norm(x, 8, x[0].int()), "weight must be .* got Int"),
    (lambda x: layer_norm(x.to_sparse(), 8), "input must be a dense tensor, got layout Sparse"),
    (lambda x: layer_norm(x, 8, out_dtype=torch.int8), "out_dtype must be .* got Char"),
    (lambda x: layer_norm(x, 8, x[0].to("meta")), "weight is on meta and input is on"),
    (lambda x: layer_norm(x, 8, eps="small"), "eps.*str"),
    (lambda x: layer_norm(x.tolist(), 8), "input.*list"),
    (
        lambda x: add_layer_norm(x, x[:1], 8),
        r"residual has shape \[1, 8\], but must have the input's shape, \[4, 8\]",
    ),
    (lambda x: add_rms_norm(x, None, 8), "residual must be a tensor, got None"),
    (lambda x: layer_norm_(x, 7), "must end in normalized_shape"),
    (lambda x: layer_norm_(x[:1].expand(4, 8), 8), "input, whose elements share memory"),
    (lambda x: layer_norm_(x.flatten().unfold(0, 8, 4), 8), "input, whose elements share memory"),
    (lambda x: layer_norm_(x, 8, x[0].clone().requires_grad_()), "for inference .* torch.no_grad"),
    (
        lambda x: tanimoto(x, x[:3]),
        r"x has shape \[4, 8\] and y has shape \[3, 8\], but they must broadcast",
    ),
    (lambda x: tanimoto(x, x.cfloat()), "y must have a real dtype, got ComplexFloat"),
    (lambda x: tanimoto(x.to_sparse(), x), "x must be a dense tensor"),
    (lambda x: tanimoto(x, x.to("meta")), "y is on meta and x is on"),
    (lambda x: tanimoto(x, x, 2), "dim is 2, but must be from -2 to 1"),
    (lambda x: tanimoto(x, x, (1, -1)), "must not name a dimension twice"),
    (lambda x: tanimoto(x, x, ()), "dim is empty"),
    (lambda x: tanimoto_sums(x, x[:3]), "they must broadcast together"),
    (
        lambda x: pairwise_tanimoto(x, x[:, :3]),
        r"y has shape \[4, 3\], but they must be \(..., n, d\)",
    ),
    (lambda x: pairwise_tanimoto(x[0]), r"x has shape \[8\]"),
    (lambda x: pairwise_tanimoto(x.view(2, 2, 8), x.view(4, 1, 8)), "broadcast before those"),
    (lambda x: pairwise_tanimoto(x, x.to("meta")), "y is on meta and x is on"),
    (lambda x: dice_loss(x[0], x[0]), r"input has shape \[8\], but must be \(N, C, ...\)"),
    (lambda x: dice_loss(x, x[:, :3]), r"target has shape \[4, 3\], but must have the input's"),
    (lambda x: dice_loss(x.cfloat(), x), "input must have a real dtype"),
    (lambda x: dice_loss(x, x.to_sparse()), "target must be a dense tensor"),
    (lambda x: dice_loss(x, x.to("meta")), "target is on meta and input is on"),
    (lambda x: dice_loss(x, x, ignore_index=2), "the class 2, so target must be class labels"),
    (lambda x: dice_loss(x, x, weight=[1, 2]), "one value for each of the 8 classes"),
    (lambda x: tanimoto_loss(x, x, activation="relu"), "activation is 'relu', but must be"),
    (lambda x: tanimoto_loss(x, x, reduction="max"), "reduction is 'max', but must be"),
    (lambda x: tanimoto_loss(x[:, :1], x[:, :1], include_background=False), "two classes or more"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named_and_changes_nothing(mistake, message, device):
    x = torch.randn(4, 8, device=device)
    before = x.clone()
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError), match=message):
        mistake(x)
    assert torch.equal(x, before)


@pytest.mark.cuda
def test_the_cpu_and_a_gpu():
    x = torch.randn(4, 8)
    with pytest.raises(RuntimeError, match="y is on cuda:0 and x is on cpu"):
        tanimoto(x, x.cuda())
    with pytest.raises(RuntimeError, match="weight is on cpu and input is on cuda:0"):
        foldnorm.nn.LayerNorm(8)(x.cuda())
