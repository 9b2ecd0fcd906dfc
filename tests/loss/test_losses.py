import copy
import itertools
import pickle
import random
import runpy
from pathlib import Path

import pytest
import torch

import foldnorm

from common.oracle import assert_accurate, channels_last, padded, shifted
from loss.oracle import LOSSES, check_loss, exact_loss, logits_and_labels, one_hot, our_loss

INTEGERS = [
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.uint32,
    torch.int32,
    torch.uint64,
    torch.int64,
]


@pytest.fixture(params=LOSSES)
def kind(request):
    return request.param


@pytest.fixture(params=[torch.Tensor.contiguous, channels_last], ids=["planar", "last"])
def layout(request):
    return request.param


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
def test_every_similarity_and_activation(kind, activation, layout, dtype, device):
    logits, labels = logits_and_labels((3, 5, 19, 23), dtype, device)
    input = layout(logits if activation else logits.softmax(1))
    for target in (labels, labels[:, None], one_hot(labels, 5), torch.rand_like(logits)):
        _, gradient, *_ = check_loss(kind, input, target, activation=activation, reduction="sum")
        assert gradient.stride() == input.stride()


def test_every_combination_of_options(kind, device):
    logits, labels = logits_and_labels((3, 4, 50), torch.float32, device)
    names = ("ignore_index", "include_background", "weight", "batch", "reduction")
    for values in itertools.product(
        [None, 2], [True, False], [None, [0.5, 2, 0, 1]], [False, True], ["mean", "sum", "none"]
    ):
        check_loss(
            kind,
            logits,
            labels,
            activation="softmax",
            eps=0.1,
            **dict(zip(names, values, strict=True)),
        )


def test_any_number_of_classes(layout, dtype, device):
    for classes in [*range(1, 36), 64, 65, 105, 128, 150, 257, 512, 513]:
        logits, labels = logits_and_labels((2, classes, 301), dtype, device)
        if classes > 1:
            check_loss("tanimoto", layout(logits), labels, activation="softmax", reduction="none")
        check_loss(
            "dice", layout(logits), torch.rand_like(logits), activation="sigmoid", reduction="sum"
        )


@pytest.mark.parametrize(
    "shape", [(7, 3), (3000, 20), (1, 2, 1), (2, 14, 33, 32, 31), (1, 2, 1_000_003), (70_000, 2, 5)]
)
@pytest.mark.parametrize("batch", [False, True])
def test_shapes(shape, batch, layout, device):
    logits, labels = logits_and_labels(shape, torch.float32, device)
    check_loss("complement", layout(logits), labels, activation="softmax", batch=batch)


@pytest.mark.parametrize("integer", INTEGERS, ids=str)
def test_every_integer_type(integer, device):
    logits, labels = logits_and_labels((2, 6, 203), torch.float32, device)
    void = -1 if integer.is_signed else 255
    with_void = labels.masked_fill(torch.rand(labels.shape, device=device) < 0.2, void)
    check_loss(
        "dice", logits, shifted(with_void.to(integer)), activation="softmax", ignore_index=void
    )
    check_loss(
        "dice", logits, labels.to(integer), activation="softmax", ignore_index=-254
    )  # 2, as a byte
    check_loss("dice", logits, shifted(one_hot(labels, 6).to(integer)), activation="softmax")


def test_bool_and_float_targets_of_another_dtype(dtype, device):
    logits, labels = logits_and_labels((2, 2, 77), dtype, device)
    check_loss("tanimoto", logits, labels.bool(), activation="softmax")
    for other in (torch.bool, torch.float16, torch.bfloat16, torch.float32):
        check_loss("tanimoto", logits, one_hot(labels, 2).to(other), activation="sigmoid")


def test_integer_and_float64_input(device):
    logits, labels = logits_and_labels((2, 3, 77), torch.float64, device)
    predicted = one_hot(logits.argmax(1), 3)
    assert_accurate(foldnorm.dice_loss(predicted, labels), exact_loss("dice", predicted, labels))
    loss = foldnorm.dice_loss(logits, labels, activation="softmax", weight=[0.1, 0.2, 0.3])
    expected = exact_loss("dice", logits, labels, activation="softmax", weight=[0.1, 0.2, 0.3])
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)


def test_alignment_and_strides(dtype, device):
    logits, labels = logits_and_labels((3, 5, 12, 9), dtype, device)
    masks = torch.rand_like(logits)
    for place in (
        shifted,
        lambda t: padded(t, 3, 1),
        lambda t: padded(t.flatten(-2), 7, 2).unflatten(-1, t.shape[-2:]),
        lambda t: padded(t.movedim(1, -1), 3, 2).movedim(-1, 1),
        lambda t: t.mT.contiguous().mT,
        lambda t: t[:1].expand_as(t),
    ):
        check_loss("tanimoto", place(logits), labels.mT.contiguous().mT, activation="softmax")
        check_loss("dice", place(logits), place(masks), activation="softmax")
        check_loss("dice", channels_last(logits), place(masks), activation="sigmoid")


@pytest.mark.parametrize("frozen", ["input", "target"])
def test_one_operand_frozen(frozen, device):
    logits, _ = logits_and_labels((2, 3, 40), torch.float32, device)
    with foldnorm.plans.watch() as plans:
        check_loss(
            "complement", logits, torch.rand_like(logits), activation="softmax", frozen=[frozen]
        )
    assert len(plans) == 2


def test_random_problems(device):
    choose = random.Random(1)
    for _ in range(200):
        spatial = [choose.randint(1, 24) for _ in range(choose.randint(1, 3))]
        classes = max(2, int(2 ** choose.uniform(1, 7)))
        dtype = choose.choice([torch.float32, torch.float16, torch.bfloat16])
        logits, labels = logits_and_labels((choose.randint(1, 4), classes, *spatial), dtype, device)
        layouts = [shifted, channels_last, torch.Tensor.contiguous]
        dense = choose.choice(layouts)(torch.rand_like(logits))
        target = choose.choice([labels, shifted(labels.to(torch.uint8)), dense])
        check_loss(
            choose.choice(list(LOSSES)),
            choose.choice(layouts)(logits),
            target,
            activation=choose.choice(["sigmoid", "softmax"]),
            ignore_index=None if target is dense else choose.choice([None, 0, 255]),
            include_background=choose.random() < 0.7,
            batch=choose.random() < 0.3,
            reduction=choose.choice(["mean", "sum", "none"]),
        )


@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["kernel", "composite"])
@pytest.mark.parametrize("dense", [False, True])
def test_what_is_ignored_may_be_nan(kind, activation, precision, dense, device):
    logits, labels = logits_and_labels((2, 3, 100), precision, device)
    void = torch.rand(2, 1, 100, device=device) < 0.3
    void[1] = True
    target = (one_hot(labels, 3) if dense else labels[:, None]).masked_fill(void, 255)
    options = {"activation": activation, "ignore_index": 255, "reduction": "none"}
    clean = (logits if activation else logits.sigmoid()).requires_grad_()
    spoiled = clean.detach().masked_fill(void, torch.nan).requires_grad_()
    loss, expected = (
        our_loss(kind, spoiled, target, **options),
        exact_loss(kind, clean, target, **options),
    )
    assert_accurate(loss, expected)
    assert loss[1].tolist() == [0, 0, 0]
    (gradient,) = torch.autograd.grad(loss.sum(), spoiled)
    assert_accurate(gradient, torch.autograd.grad(expected.sum(), clean)[0].double())
    assert not gradient.masked_select(void).any()


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_single_elements_of_a_mask_are_ignored(kind, activation, device):
    logits, labels = logits_and_labels((2, 3, 100), torch.float32, device)
    masks = one_hot(labels, 3).float().masked_fill(torch.rand_like(logits) < 0.3, -1)
    check_loss(kind, logits, masks, activation=activation, ignore_index=-1)


@pytest.mark.parametrize(
    ("integer", "stray", "classes"),
    [
        (torch.int64, 3, 3),
        (torch.int64, -1, 3),
        (torch.int64, 2**32 + 1, 3),
        (torch.int64, -(2**63), 3),
        (torch.uint8, 255, 3),
        (torch.int8, -128, 200),
        (torch.int32, 2**31 - 1, 3),
        (torch.int16, 2, 2),
    ],
)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=["kernel", "composite"])
def test_a_label_that_is_no_class(integer, stray, classes, precision, device):
    logits = torch.rand(3, classes, 5000, dtype=precision, device=device)
    labels = torch.zeros(3, 5000, dtype=integer, device=device)
    labels[1, -1] = stray
    if device == "cpu":
        message = (
            f"the label {stray} in sample 1" if precision == torch.float32 else "neither a class"
        )
        with pytest.raises(RuntimeError, match=message):
            foldnorm.dice_loss(logits, labels, ignore_index=-100)
    else:
        loss = foldnorm.dice_loss(logits, labels, ignore_index=-100, reduction="none")
        assert loss.isnan().tolist() == [[row == 1] * classes for row in range(3)]
        assert foldnorm.tanimoto_loss(logits, labels, activation="softmax").isnan()


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_extreme_logits(kind, activation, dtype, device):
    logits, labels = logits_and_labels((2, 4, 300), dtype, device)
    largest = torch.finfo(dtype).max
    logits[:, 0, :40], logits[:, 1, 20:60], logits[:, 2, 50:90] = largest, -largest, -torch.inf
    logits[..., 100:140] += 100
    logits[..., 140:180] *= 30
    logits[..., 180:190] = -largest
    check_loss(kind, logits, labels, activation=activation, reduction="none")


def test_a_small_loss_does_not_cancel(kind, device):
    _, labels = logits_and_labels((2, 3, 100_000), torch.float32, device)
    p = one_hot(labels, 3) * 0.997 + 0.001
    assert_accurate(our_loss(kind, p, labels), exact_loss(kind, p, labels))
    assert our_loss(kind, p.round(), labels) == 0


def test_constant_predictions_add_up_accurately(kind, dtype, device):
    logits = torch.zeros(1, 3, 2_000_000, dtype=dtype, device=device)
    labels = torch.zeros(1, 2_000_000, dtype=torch.uint8, device=device)
    labels[:, 500_000:] = 1
    check_loss(kind, logits, labels, activation="softmax", reduction="none", frozen=["input"])


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_nan_spoils_only_its_own_losses(activation, layout, dtype, device):
    logits, labels = logits_and_labels((3, 5, 1001), dtype, device)
    options = {"activation": activation, "reduction": "none"}
    clean = foldnorm.dice_loss(layout(logits), labels, **options)
    logits[1, 0, 0] = torch.nan
    loss = foldnorm.dice_loss(layout(logits), labels, **options)
    clean[1, : 1 if activation == "sigmoid" else 5] = torch.nan
    torch.testing.assert_close(loss, clean, rtol=0, atol=0, equal_nan=True)


def test_no_samples_and_no_positions(device):
    for shape in [(0, 3, 5), (2, 3, 0)]:
        logits = torch.zeros(shape, device=device, requires_grad=True)
        labels = torch.zeros(shape[0], shape[2], dtype=torch.long, device=device)
        loss = foldnorm.dice_loss(logits, labels, activation="softmax", reduction="none")
        assert torch.equal(loss, torch.zeros(shape[:2], device=device))
        assert torch.autograd.grad(loss.sum(), logits)[0].shape == shape


def test_the_same_bits_every_time(device):
    logits, labels = logits_and_labels((2, 14, 30_000), torch.float32, device)
    logits.requires_grad_()

    def step():
        loss = foldnorm.tanimoto_loss(logits, labels, activation="softmax")
        return loss, *torch.autograd.grad(loss, logits)

    first = step()
    for _ in range(100):
        assert all(map(torch.equal, step(), first))


def test_forms_of_the_weight(device):
    logits, labels = logits_and_labels((2, 3, 40), torch.float32, device)

    def loss(weight):
        return foldnorm.dice_loss(logits.sigmoid(), labels, include_background=False, weight=weight)

    expected = loss([9, 2, 2])
    for weight in (
        2,
        (2.0, 2.0),
        torch.tensor([2, 2]),
        torch.full((6,), 2.0, device=device).half()[::2],
    ):
        assert torch.equal(loss(weight), expected)


@pytest.mark.parametrize(
    ("module", "kind"),
    [(foldnorm.nn.TanimotoLoss, "complement"), (foldnorm.nn.DiceLoss, "squared_dice")],
)
def test_modules(module, kind, device):
    logits, labels = logits_and_labels((2, 3, 40), torch.float32, device)
    options = {
        "activation": "softmax",
        "ignore_index": 1,
        "include_background": False,
        "weight": [1.0, 2.0, 3.0],
        "batch": True,
        "eps": 0.5,
        "reduction": "sum",
    }
    criterion = module(**options, **LOSSES[kind][1])
    assert list(criterion.state_dict()) == ["weight"]
    assert not module().state_dict()
    assert "activation='softmax'" in repr(criterion)
    for each in (
        criterion,
        copy.deepcopy(criterion).to(device),
        pickle.loads(pickle.dumps(criterion)),
    ):
        assert torch.equal(each(logits, labels), our_loss(kind, logits, labels, **options))
    assert criterion(logits.to("meta"), labels.to("meta")).shape == ()


# Our loss and options, and MONAI's options for the same. docs/losses.md has this table.
AS_IN_MONAI = {
    "dice": (foldnorm.dice_loss, {"eps": 1e-5}, {}),
    "squared_dice": (foldnorm.dice_loss, {"eps": 1e-5, "squared": True}, {"squared_pred": True}),
    "tanimoto": (foldnorm.tanimoto_loss, {"eps": 5e-6}, {"jaccard": True, "squared_pred": True}),
}


@pytest.mark.parametrize("name", AS_IN_MONAI)
@pytest.mark.parametrize("activation", [None, "sigmoid", "softmax"])
@pytest.mark.parametrize("shape", [(3, 4, 17, 19), (2, 4, 7, 8, 9)])
def test_agrees_with_monai(name, activation, shape, device):
    monai = pytest.importorskip("monai.losses")
    function, ours, theirs = AS_IN_MONAI[name]
    logits, labels = logits_and_labels(shape, torch.float32, device)
    labels = labels[:, None].masked_fill(
        labels[:, None] == 3, 1
    )  # an absent class, where eps counts
    input = (logits if activation else logits.sigmoid()).requires_grad_()
    theirs = theirs | ({activation: True} if activation else {})
    for target, options in [
        (labels, {}),
        (labels, {"include_background": False, "weight": [1.0, 2.0, 0.5], "reduction": "none"}),
        (labels, {"batch": True, "weight": 2.0, "reduction": "sum"}),
        (labels.masked_fill(labels == 2, 255), {"ignore_index": 255}),
        (labels, {"ignore_index": 0}),
        (torch.rand_like(logits), {}),
    ]:
        found = function(input, target, activation=activation, **ours, **options)
        criterion = monai.DiceLoss(to_onehot_y=target.shape[1] == 1, **theirs, **options)
        expected = criterion(input.double(), target.double()).reshape(found.shape)
        assert_accurate(found, expected)
        gradients = [torch.autograd.grad(each.sum(), input)[0] for each in (found, expected)]
        assert_accurate(gradients[0], gradients[1].double())


def test_void_positions_of_a_one_hot_target_as_in_monai(device):
    monai = pytest.importorskip("monai.losses")
    logits, labels = logits_and_labels((2, 3, 100), torch.float32, device)
    target = one_hot(labels, 3) * (torch.rand(2, 1, 100, device=device) < 0.7)
    filled = target.masked_fill(target.sum(1, keepdim=True) == 0, 255)
    assert_accurate(
        foldnorm.dice_loss(logits, filled, activation="softmax", ignore_index=255, eps=1e-5),
        monai.DiceLoss(softmax=True, ignore_index=255)(logits.double(), target.double()),
    )


@pytest.mark.slow
def test_the_example_learns_to_segment(device):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "segmentation.py"))
    losses = example["train"](device)
    assert losses[-1] < example["GOAL"] < losses[0] / 3
