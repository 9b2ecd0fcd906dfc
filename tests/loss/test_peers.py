"""The manual's equivalents of MONAI's and nnU-Net's losses, read from the manual itself."""

import re
from pathlib import Path

import pytest
import torch
from torch import distributed, multiprocessing

import foldnorm

from common.oracle import assert_accurate
from loss.oracle import logits_and_labels, one_hot

MANUAL = (Path(__file__).parents[2] / "docs" / "losses.md").read_text()
ROWS = re.findall(r"^\| `(Dice\w*Loss\(.*?\))` \| `(.*?)` \|", MANUAL, re.MULTILINE)


@pytest.fixture
def monai():
    if not hasattr(torch.jit, "interface"):
        pytest.skip("MONAI needs TorchScript")
    return pytest.importorskip("monai.losses")


@pytest.fixture
def nnunet():
    return pytest.importorskip("nnunetv2.training.loss.compound_losses")


def assert_same_loss(ours, theirs, inputs, offset=0):
    wide = [each.detach().double().requires_grad_() for each in inputs]
    found, expected = ours(*inputs), theirs(*wide) + offset
    assert_accurate(found, expected.reshape(found.shape).double())
    gradients = torch.autograd.grad(found.sum(), inputs), torch.autograd.grad(expected.sum(), wide)
    for own, exact in zip(*gradients, strict=True):
        assert_accurate(own, exact)


def test_the_manual_has_its_table():
    assert len(ROWS) >= 18


@pytest.mark.parametrize(("theirs", "ours"), ROWS)
def test_each_row_of_the_table(theirs, ours, monai, device):
    classes = (
        1
        if "one channel" in MANUAL.partition(f"`{theirs}` | `{ours}`")[2].partition("\n")[0]
        else 3
    )
    logits, labels = logits_and_labels((2, 3, 9, 11), torch.float32, device)
    target = (
        labels[:, None].masked_fill(labels[:, None] == 2, 255 if "255" in theirs else 1).float()
    )
    if "to_onehot_y" not in theirs:
        target = torch.rand_like(logits)[:, :classes]
    x = logits[:, :classes] if re.search("softmax|sigmoid|other_act", theirs) else logits.sigmoid()
    names = {"w": torch.tensor([0.5, 2.0, 1.5], device=device)[:classes], "f": torch.sigmoid}
    criterion = eval(theirs, vars(monai) | {"w": names["w"].double(), "f": names["f"]})

    def found(x):
        return eval(ours, vars(foldnorm) | names | {"x": x, "t": target})

    assert_same_loss(found, lambda x: criterion(x, target.double()), [x.requires_grad_()])


def test_the_manuals_line_for_monai(monai):
    old, new = re.search(r"# was: (.*)\n(criterion = .*)", MANUAL).groups()
    names = {"monai": pytest.importorskip("monai"), "foldnorm": foldnorm}
    exec(new, names)
    logits, labels = logits_and_labels((2, 4, 6, 7, 8), torch.float32, "cpu")
    target, theirs = labels[:, None].float(), eval(old, names)
    assert_same_loss(
        lambda x: names["criterion"](x, target),
        lambda x: theirs(x, target),
        [logits.requires_grad_()],
    )


@pytest.mark.parametrize("ignore_label", [None, 4])
@pytest.mark.parametrize("batch_dice", [False, True])
def test_the_manuals_line_for_nnunet_with_deep_supervision(
    batch_dice, ignore_label, nnunet, device
):
    from nnunetv2.training.loss.deep_supervision import DeepSupervisionWrapper

    dice = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": False, "ddp": False}
    theirs = nnunet.DC_and_CE_loss(dice, {}, 1, 1, ignore_label, nnunet.MemoryEfficientSoftDiceLoss)
    names = {
        "foldnorm": foldnorm,
        "batch_dice": batch_dice,
        "ignore_label": ignore_label,
        "group": None,
    }
    exec(
        re.search(r"^loss = foldnorm.nn.DiceCELoss\(.*?\)$", MANUAL, re.MULTILINE | re.DOTALL)[0],
        names,
    )
    pairs = [
        logits_and_labels((2, 4, size, size, size), torch.float32, device) for size in (16, 8, 2)
    ]
    targets = [labels[:, None].short() for _, labels in pairs]
    targets[0][0, 0, :5] = targets[2][:] = ignore_label or 0
    weights = (4 / 7, 2 / 7, 1 / 7)
    ours, theirs = (DeepSupervisionWrapper(each, weights) for each in (names["loss"], theirs))
    inputs = [logits.requires_grad_() for logits, _ in pairs]
    assert_same_loss(lambda *x: ours(x, targets), lambda *x: theirs(x, targets), inputs, offset=1)


@pytest.mark.parametrize("has_ignore_label", [False, True])
def test_nnunets_regions(has_ignore_label, nnunet, device):
    dice = {"batch_dice": True, "smooth": 1e-5, "do_bg": True, "ddp": False}
    theirs = nnunet.DC_and_BCE_loss({}, dice, use_ignore_label=has_ignore_label)
    logits = torch.randn(2, 3, 8, 8, 8, device=device, requires_grad=True)
    target = torch.rand(2, 3 + has_ignore_label, 8, 8, 8, device=device) < 0.3
    ours = foldnorm.nn.DiceCELoss(
        activation="sigmoid", batch=True, ce_weight=3 if has_ignore_label else 1
    )
    arguments = (target[:, :-1], ~target[:, -1:]) if has_ignore_label else (target,)
    assert_same_loss(lambda x: ours(x, *arguments), lambda x: theirs(x, target), [logits], offset=1)


@pytest.mark.parametrize("weight", [2.0, [0.5, 2.0, 1.5]])
def test_monais_checkpoints_load(weight, monai):
    logits, labels = logits_and_labels((2, 3, 50), torch.float32, "cpu")
    target, ones = one_hot(labels, 3), torch.ones_like(torch.tensor(weight))
    pairs = [
        (
            monai.DiceLoss(softmax=True, weight=weight),
            foldnorm.nn.DiceLoss(activation="softmax", eps=1e-5, weight=ones),
        )
    ]
    if ones.dim():
        pairs += [
            (
                monai.DiceCELoss(softmax=True, weight=torch.tensor(weight)),
                foldnorm.nn.DiceCELoss(weight=ones, class_weight=ones.clone()),
            )
        ]
    for theirs, ours in pairs:
        expected = (
            theirs(logits.double(), target.double()) if not ones.dim() else theirs(logits, target)
        )
        torch.nn.Sequential(ours).load_state_dict(torch.nn.Sequential(theirs).state_dict())
        assert_accurate(ours(logits, target), expected.double())


def _share_a_batch(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    net, images = torch.nn.Conv2d(2, 4, 3, padding=1), torch.randn(5, 2, 8, 8)
    labels = torch.randint(4, (5, 8, 8))
    labels[0, :6] = 255
    own = slice(0, 2) if rank == 0 else slice(2, 5)
    parallel = torch.nn.parallel.DistributedDataParallel(net)
    options = {
        "activation": "softmax",
        "batch": True,
        "ignore_index": 255,
        "include_background": False,
        "weight": [1, 2, 0.5],
    }
    for make, more in (
        (foldnorm.nn.DiceCELoss, {"class_weight": [1, 3, 2, 1], "ce_weight": 0.7}),
        (foldnorm.nn.DiceLoss, {"eps": (0, 0.1)}),
        (foldnorm.nn.TanimotoLoss, {"complement": True, "reduction": "sum"}),
    ):
        expected = make(**options, **more)(net(images).double(), labels)
        gradients = torch.autograd.grad(expected, list(net.parameters()))
        net.zero_grad()
        found = make(**options, **more, process_group=distributed.group.WORLD)(
            parallel(images[own]), labels[own]
        )
        found.backward()
        assert_accurate(found, expected)
        for parameter, exact in zip(net.parameters(), gradients, strict=True):
            assert_accurate(parameter.grad, exact.double())
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_the_loss_and_gradients_of_their_whole_batch(tmp_path):
    multiprocessing.spawn(_share_a_batch, (tmp_path / "store",), nprocs=2)
