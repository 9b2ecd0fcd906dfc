"""Every compiled variant of the losses, forced on small inputs."""

import itertools

import pytest
import torch

import foldnorm

from common.forcing import assert_all_followed
from common.oracle import channels_last, padded
from loss.oracle import check_dice_ce, check_loss, logits_and_labels, one_hot

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("held", [1, 2, 3, 4, 6, 8, 10, 12, 14, 16])
@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_losses(held, lanes):
    classes = held * lanes - (lanes > 1)
    cases = zip(
        itertools.product([torch.Tensor.contiguous, channels_last], ["labels", "dense"]),
        [torch.bfloat16, torch.float32, torch.float16, torch.bfloat16],
        ["tanimoto", "complement", "dice", "squared_dice"],
        [(2, 1, 0), (3, 2, 1), (4, 1, 1), (2, 1, 0)],
        strict=True,
    )
    for (layout, form), dtype, kind, (stages, rounds, ragged) in cases:
        words = f"lanes={lanes} block_threads=64 rounds={rounds} stages={stages} pieces=2"
        tile = 64 // lanes * rounds * (8 if held <= 2 else 4 if held <= 4 else 2)
        logits, labels = logits_and_labels(
            (2, classes, (2 * stages + 1) * tile - ragged), dtype, "cuda"
        )
        target = (
            labels if form == "labels" and classes > 1 else 0.8 * one_hot(labels, classes) + 0.1
        )
        with foldnorm.plans.watch(
            f"{words} tiled=1", f"{words} tiled=1 reversed={ragged}"
        ) as plans:
            activation = "softmax" if classes > 1 else "sigmoid"
            check_loss(kind, layout(logits), target, activation=activation, reduction="sum")
            for each in {activation, "sigmoid"}:
                check_dice_ce(
                    layout(logits),
                    target,
                    activation=each,
                    class_weight=torch.rand(classes) + 0.5,
                )
        assert_all_followed(plans, "tiled-loss", f"classes={held}", *words.split())


@pytest.mark.parametrize(
    ("positions", "words"),
    [(8, ""), (104, ""), (1000, "threads=64"), (5000, "threads=64 sweeps=2")],
)
@pytest.mark.parametrize("target_dtype", [torch.bool, torch.uint8, torch.float32, None], ids=str)
def test_streamed_losses(positions, words, target_dtype, dtype):
    logits, labels = logits_and_labels((3, 5, positions), dtype, "cuda")
    target = one_hot(labels, 5).contiguous()
    if target_dtype != torch.bool:
        target[..., ::7] = 200
    target = target.to(target_dtype or dtype)
    ignored = {} if target_dtype == torch.bool else {"ignore_index": 200}
    for kind, options in [
        ("tanimoto", {"reduction": "none", "include_background": False}),
        ("complement", {"reduction": "sum", "batch": True}),
        ("dice", {"reduction": "sum", "weight": [0.5, 2, 0, 1, 3]}),
    ]:
        for input, activation in [(logits, "sigmoid"), (padded(logits.sigmoid(), 8), None)]:
            with foldnorm.plans.watch(words, words) as plans:
                check_loss(
                    kind,
                    input,
                    target,
                    activation=activation,
                    frozen=["target"],
                    **options,
                    **ignored,
                )
            assert_all_followed(plans, "streamed-loss")


@pytest.mark.parametrize("positions", [8, 5000])
@pytest.mark.parametrize("target_dtype", [torch.uint8, torch.float32, None], ids=str)
def test_streamed_cross_entropy(positions, target_dtype, dtype):
    logits, labels = logits_and_labels((3, 5, positions), dtype, "cuda")
    target = one_hot(labels, 5).contiguous().to(target_dtype or dtype)
    target[..., ::7] = 200
    for batch in (False, True):
        options = {"ignore_index": 200, "class_weight": torch.rand(5) + 0.5, "batch": batch}
        with foldnorm.plans.watch() as plans:
            check_dice_ce(logits, target, activation="sigmoid", **options)
        assert_all_followed(plans, "streamed-loss")


def test_a_stray_label_touches_no_memory():
    logits, labels = logits_and_labels((1, 14, 333), torch.bfloat16, "cuda")
    labels[0, :4] = torch.tensor([14, -1, 2**31, 2**62])
    for function in (foldnorm.dice_loss, foldnorm.dice_ce_loss):
        with foldnorm.plans.watch("hopper=0"):
            loss = function(logits.requires_grad_(), labels, activation="softmax")
        assert torch.autograd.grad(loss, logits)[0].isnan().all()
