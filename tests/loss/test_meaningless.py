"""Input that means nothing gives an error, or NaN where that would need a synchronization."""

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, channels_last
from loss.oracle import check_loss, exact_loss, logits_and_labels, one_hot


@pytest.fixture(params=[foldnorm.dice_loss, foldnorm.tanimoto_loss], ids=["dice", "tanimoto"])
def loss(request):
    return request.param


@pytest.fixture(params=["planes", "tiles", "composite"])
def problem(request, device):
    """Logits and a float mask, for each path."""
    dtype = torch.float64 if request.param == "composite" else torch.float32
    logits, labels = logits_and_labels((2, 3, 256), dtype, device)
    layout = channels_last if request.param == "tiles" else torch.Tensor.contiguous
    return layout(logits), layout(one_hot(labels, 3).float())


def assert_reported(message, loss, input, *arguments, **options):
    input = input.detach().requires_grad_()
    if input.is_cpu:
        with pytest.raises(RuntimeError, match=message):
            loss(input, *arguments, **options)
    else:
        result = loss(input, *arguments, **options)
        assert result.isnan()
        assert torch.autograd.grad(result, input)[0].isnan().any()


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
@pytest.mark.parametrize("mask_dtype", [torch.uint8, torch.float32, torch.int64], ids=str)
def test_a_mask_of_0_and_255(loss, problem, activation, mask_dtype):
    logits, mask = problem
    assert_reported(
        "target has .* Divide a mask",
        loss,
        logits,
        (255 * mask).to(mask_dtype),
        activation=activation,
    )


@pytest.mark.parametrize("value", [-0.6, 1.6, torch.inf])
def test_one_element_that_is_no_probability(loss, problem, value):
    logits, mask = problem
    p, t = logits.sigmoid(), mask.clone()
    t[1, 2, -1] = value
    assert_reported("target has", loss, p, t)
    p[1, 2, -1] = value
    for target in (mask, mask.argmax(1)):
        assert_reported("input has .* Logits need an activation", loss, p, target)


def test_resampled_soft_labels_and_ignored_values_pass(problem):
    logits, mask = problem
    p, t = logits.sigmoid(), mask.clone()
    p[0, 0, :2] = t[0, 1, :2] = torch.tensor([-0.5, 1.5])
    p[1, :, 7], t[1, :, 7] = 30, 255
    assert_accurate(
        foldnorm.dice_loss(p, t, ignore_index=255), exact_loss("dice", p, t, ignore_index=255)
    )


def test_a_background_that_is_left_out_may_hold_anything(problem):
    logits, mask = problem
    p = logits.sigmoid()
    p[:, 0], mask[:, 0] = 30, 255
    if p.dtype == torch.float32:
        check_loss("dice", p, mask, include_background=False)
    else:
        assert_accurate(
            foldnorm.dice_loss(p, mask, include_background=False),
            exact_loss("dice", p[:, 1:], mask[:, 1:]),
        )


@pytest.mark.parametrize("learns", [False, True])
def test_a_negative_weight(loss, problem, learns):
    logits, mask = problem
    weight = torch.tensor([1.0, -0.1, 1.0], device=logits.device, requires_grad=learns)
    assert_reported(
        "weight .*must not be negative", loss, logits, mask, activation="sigmoid", weight=weight
    )


def test_a_softmax_over_one_class(loss, problem):
    logits, mask = problem
    with pytest.raises(RuntimeError, match=r"softmax over one class .*'sigmoid'"):
        loss(logits[:, :1], mask[:, :1], activation="softmax")


@pytest.mark.parametrize("target_dtype", [torch.int64, torch.bool, torch.float32], ids=str)
def test_one_channel_beside_a_target_without_one(loss, problem, target_dtype):
    logits, mask = problem
    with pytest.raises(RuntimeError, match=r"class labels or a binary mask.*unsqueeze\(1\)"):
        loss(logits[:, :1], mask[:, 0].to(target_dtype), activation="sigmoid")


@pytest.mark.parametrize(
    ("target_dtype", "ignore_index"),
    [
        (torch.uint8, -1),
        (torch.uint8, 256),
        (torch.int8, 255),
        (torch.bool, 255),
        (torch.bfloat16, 257),
        (torch.uint64, -100),
    ],
    ids=str,
)
def test_an_ignore_index_that_a_mask_cannot_hold(loss, problem, target_dtype, ignore_index):
    logits, mask = problem
    with pytest.raises(ValueError, match="cannot hold that value"):
        loss(logits, mask.to(target_dtype), activation="sigmoid", ignore_index=ignore_index)


@pytest.mark.parametrize("mask_dtype", [torch.uint8, torch.float32, torch.uint16], ids=str)
def test_void_positions_of_a_one_hot_target(loss, problem, mask_dtype):
    logits, mask = problem
    options = {"activation": "softmax", "ignore_index": 255}
    assert loss(logits, mask.to(mask_dtype), **options) == loss(
        logits, mask.to(mask_dtype), activation="softmax"
    )
    mask[..., :40] = 0
    assert_reported("0 for all classes", loss, logits, mask.to(mask_dtype), **options)


def test_a_position_of_no_region_counts_under_a_sigmoid(device):
    logits, labels = logits_and_labels((2, 3, 100), torch.float32, device)
    regions = one_hot(labels, 3) * (torch.rand(2, 1, 100, device=device) < 0.5)
    check_loss("dice", logits, regions, activation="sigmoid", ignore_index=255)
