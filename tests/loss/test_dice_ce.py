"""Dice with cross entropy, the plain sums, float labels and two values of eps."""

import pytest
import torch
from torch.nn import functional

import foldnorm

from common.oracle import assert_accurate, channels_last, widened
from loss.oracle import check_dice_ce, exact_dice_ce, logits_and_labels, one_hot

SHAPES = [(2, 2, 37), (3, 3, 16, 24), (2, 14, 5, 6, 7), (2, 21, 9, 11), (1, 150, 70), (500, 5)]
OPTIONS = {
    "plain": {},
    "as nnU-Net": {"include_background": False, "batch": True},
    "weights": {"dice_weight": 0.3, "ce_weight": 2.5, "squared": True, "eps": (0.0, 0.5)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_labels(shape, activation, options, dtype, device):
    logits, labels = logits_and_labels(shape, dtype, device)
    with foldnorm.plans.watch() as plans:
        check_dice_ce(logits, labels, activation=activation, **options)
    assert len(plans) == 2


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("kind", ["labels", "bytes", "floats", "mask", "soft"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("shape", SHAPES[1:5], ids=str)
def test_weights_and_ignored_positions(shape, activation, kind, last, device):
    logits, labels = logits_and_labels(shape, torch.float32, device)
    target = {
        "labels": lambda: labels[:, None],
        "bytes": lambda: labels[:, None].byte(),
        "floats": lambda: labels[:, None].float(),
        "mask": lambda: one_hot(labels, shape[1]).byte().contiguous(),
        "soft": lambda: torch.rand_like(logits),
    }[kind]()
    void = torch.rand(labels[:, None].shape, device=device) < 0.3
    logits = logits.masked_fill(void, torch.nan)
    class_weight, weight = torch.rand(2, shape[1], device=device) + 0.2
    options = {"class_weight": class_weight, "weight": weight, "ignore_index": 255}
    logits = channels_last(logits) if last else logits
    check_dice_ce(logits, target.masked_fill(void, 255), activation=activation, **options)


def test_one_channel_has_the_binary_cross_entropy(device):
    logits = 3 * torch.randn(2, 1, 40, 40, device=device)
    mask = torch.rand_like(logits) < 0.2
    assert_accurate(
        foldnorm.dice_ce_loss(logits, mask, activation="sigmoid", dice_weight=0),
        functional.binary_cross_entropy_with_logits(logits.double(), mask.double()),
    )
    with pytest.raises(RuntimeError, match="needs activation='sigmoid'"):
        foldnorm.dice_ce_loss(logits, mask)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_logits_that_are_far_apart(activation, device):
    logits, labels = logits_and_labels((2, 4, 64), torch.float32, device)
    for scale in (30, 1e4):
        found = foldnorm.dice_ce_loss(logits * scale, labels, activation=activation)
        assert_accurate(
            found, exact_dice_ce((logits * scale).double(), labels, activation=activation)
        )


def test_a_class_that_is_masked_by_minus_infinity(device):
    logits, labels = logits_and_labels((2, 4, 64), torch.float32, device)
    logits[:, 3], labels = -torch.inf, labels % 3
    for target in (labels, one_hot(labels, 4)):
        leaf = logits.clone().requires_grad_()
        loss = foldnorm.dice_ce_loss(leaf, target, dice_weight=0)
        assert_accurate(loss, functional.cross_entropy(logits.double(), labels))
        assert torch.autograd.grad(loss, leaf)[0].isfinite().all()


@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_all_ignored_gives_a_finite_loss_and_no_gradient(activation, kind, device):
    logits, labels = logits_and_labels((2, 3, 50), kind, device)
    options = {"activation": activation, "ignore_index": -1}
    loss = foldnorm.dice_ce_loss(logits.requires_grad_(), torch.full_like(labels, -1), **options)
    assert loss.item() == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


@pytest.mark.parametrize("dense", [False, True])
def test_a_mask_is_an_ignore_label(dense, device):
    logits, labels = logits_and_labels((2, 3, 50), torch.float32, device)
    mask = torch.rand(2, 1, 50, device=device) < 0.6
    target = one_hot(labels, 3).bool() if dense else labels.byte()
    expected = exact_dice_ce(logits.double(), labels.masked_fill(~mask[:, 0], 9), ignore_index=9)
    for each in (mask, mask[:, 0].float()):
        assert_accurate(foldnorm.nn.DiceCELoss()(logits, target, each), expected)


def test_every_tensor_has_a_gradient_and_second_derivatives(device):
    logits, _ = logits_and_labels((2, 3, 9), torch.float32, device)
    given = [logits, torch.rand_like(logits), *(torch.rand(2, 3, device=device) + 0.5)]

    def derivatives(loss_of, operands, wanted):
        x, t, weight, class_weight = (
            e.detach().requires_grad_(i in wanted) for i, e in enumerate(operands)
        )
        leaves = [each for each in (x, t, weight, class_weight) if each.requires_grad]
        loss = loss_of(x, t, weight=weight, class_weight=class_weight)
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, x, create_graph=True)[0]
        return [*plain, torch.autograd.grad(first.square().sum(), x)[0]]

    for wanted in ((0,), (0, 1), (0, 2), (0, 1, 2, 3)):
        found = derivatives(foldnorm.dice_ce_loss, given, wanted)
        expected = derivatives(exact_dice_ce, [each.double() for each in given], wanted)
        for own, theirs in zip(found, expected, strict=True):
            assert_accurate(own, theirs)


@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("label", [1.5, 3.0, -1.0, torch.nan, torch.inf, 2.0**32])
def test_a_float_label_that_is_no_class_is_reported(label, kind, device):
    logits, labels = logits_and_labels((2, 3, 50), torch.float32, device)
    floats = labels[:, None].to(kind)
    assert torch.equal(*(foldnorm.dice_ce_loss(logits, each) for each in (labels, floats)))
    floats[1, 0, 7] = torch.tensor(label)
    for x in (logits, logits.double()):
        if device == "cuda":
            assert foldnorm.dice_ce_loss(x, floats).isnan()
            assert all(
                each[1].isnan().all()
                for each in foldnorm.overlap_sums(x, floats, activation="softmax")
            )
        else:
            with pytest.raises((ValueError, RuntimeError), match=r"target has (a|the) label"):
                foldnorm.dice_ce_loss(x, floats)


def test_a_negative_class_weight_is_reported(device):
    logits, labels = logits_and_labels((2, 3, 50), torch.float32, device)
    if device == "cuda":
        assert foldnorm.dice_ce_loss(logits, labels, class_weight=[-1, 1, 1]).isnan()
    else:
        with pytest.raises(RuntimeError, match="class_weight is -1 for class 0"):
            foldnorm.dice_ce_loss(logits, labels, class_weight=[-1, 1, 1], include_background=False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activation": None}, "takes logits"),
        ({"ce_weight": -1}, "neither may be negative"),
        ({"class_weight": [1, 2]}, "class_weight has shape"),
        ({"eps": (1, 2, 3)}, "numerator, denominator"),
        ({"process_group": object()}, "needs batch=True"),
        ({"mask": torch.ones(2, 3, 50)}, "mask has shape"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        foldnorm.dice_ce_loss(*logits_and_labels((2, 3, 50), torch.float32, "cpu"), **options)


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
def test_overlap_sums(activation, dense, kind, device):
    logits, labels = logits_and_labels((3, 5, 8, 16), kind, device)
    x = (logits if activation else logits.sigmoid()).requires_grad_()
    void = torch.rand(3, 1, 8, 16, device=device) < 0.2
    target = (torch.rand_like(x) if dense else labels[:, None]).masked_fill(void, 255)
    leaves = [x, target.requires_grad_()] if dense else [x]
    found = foldnorm.overlap_sums(x, target, activation=activation, ignore_index=255)

    wide = [each.detach().double().requires_grad_() for each in leaves]
    p = {None: wide[0], "sigmoid": wide[0].sigmoid(), "softmax": wide[0].softmax(1)}[activation]
    t = wide[1] if dense else one_hot(labels, 5).double()
    expected = [each.masked_fill(void, 0).sum((2, 3)) for each in (p * t, p, t)]
    for own, theirs in zip(found, expected, strict=True):
        assert_accurate(own, theirs)
    incoming = torch.randn(3, 3, 5, device=device)
    ours = torch.autograd.grad((torch.stack(found) * incoming).sum(), leaves)
    exact = torch.autograd.grad((torch.stack(expected) * incoming).sum(), wide)
    for own, theirs in zip(ours, exact, strict=True):
        assert_accurate(own, widened(theirs), rare_terms=incoming.abs().max())
