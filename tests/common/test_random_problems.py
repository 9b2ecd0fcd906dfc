"""Draws an operator, a shape, each operand's dtype and strides, and the card to plan for.

FOLDNORM_TEST_SEED draws others. The CPU has no card, and ignores that choice.
"""

import math
import os
import random

import pytest
import torch

import foldnorm

from common.oracle import GATES, channels_last, padded, shifted
from image_norm.neighbours import KINDS, SIDES, check_operands, make_operands
from image_norm.oracle import FORMULAS, check_module, make_image, make_module
from loss.oracle import LOSSES, check_dice_ce, check_loss, logits_and_labels, one_hot
from row_norm.oracle import check_norm
from row_norm.sides import FORMS, check_sides
from tanimoto.oracle import check_sums, check_tanimoto, related_pair

CARDS = {
    "own": "",
    "A100": "hopper=0 sms=108 shared=163",
    "RTX 4090": "hopper=0 sms=128 shared=99",
    "T4": "ampere=0 sms=40 shared=64",
    "part of a card": "sms=8",
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MOST_ELEMENTS = {"cpu": 200_000, "cuda": 4_000_000}
LAYOUTS = [
    torch.Tensor.contiguous,
    torch.Tensor.contiguous,
    shifted,
    lambda t: padded(t, 8),
    lambda t: padded(t, 3, 1),
    lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    lambda t: channels_last(t) if t.dim() > 2 else t,
]


class Draw(random.Random):
    def start(self, device):
        self.device = device
        self.elements = self.size(MOST_ELEMENTS[device], least=100)
        self.usual_dtype = self.choice(DTYPES)
        self.is_tidy = self.random() < 0.35  # dense and of one dtype, as in most models

    def size(self, most, least=1):
        """Evenly in its logarithm, and often at or beside a whole number of packs."""
        size = round(math.exp(self.uniform(math.log(least), math.log(max(most, least)))))
        return max(
            self.choice([size, size // 8 * 8, size // 8 * 8, 1 << size.bit_length() - 1]), least
        )

    def dtype(self):
        return self.usual_dtype if self.is_tidy or self.random() < 0.5 else self.choice(DTYPES)

    def placed(self, tensor):
        return tensor if self.is_tidy else self.choice(LAYOUTS)(tensor)

    def operand(self, *shape):
        return self.placed(torch.randn(shape, device=self.device).to(self.dtype()))

    def frozen(self, *names):
        return [name for name in names if self.random() < 0.15]


def row_norm(draw):
    width = draw.size(draw.elements, least=draw.choice([1, max(draw.elements // 16, 1)]))
    rows = max(draw.elements // width, 1)
    heads = draw.size(min(rows, 8))
    shape = (rows // heads, heads, width)
    norm = draw.choice(["layer", "rms"])
    check_norm(
        norm,
        draw.operand(*shape),
        (width,),
        draw.operand(width) if draw.random() < 0.9 else None,
        draw.operand(width) if norm == "layer" and draw.random() < 0.9 else None,
        residual=draw.operand(*shape) if draw.random() < 0.5 else None,
        frozen=draw.frozen("x", "weight", "bias"),
        out_dtype=draw.dtype(),
        activation=draw.choice([None, None, None, *GATES]),
    )


def row_sides(draw):
    form = draw.choice(list(FORMS))
    width = draw.size(512 if form == "rotary" else min(draw.elements, 65536), least=8)
    samples, heads = draw.size(6), draw.size(4)
    shape = (samples, max(draw.elements // width // samples // heads, 1), heads, width)

    def side(width=width):
        return draw.operand(*(draw.choice([1, size]) for size in shape[:-1]), width)

    operands, options = {"x": draw.operand(*shape)}, {"out_dtype": draw.dtype()}
    if draw.random() < 0.8:
        operands["weight"] = draw.operand(*shape[draw.choice([2, 3, 3]) :])
    if form == "gated":
        operands["gate"], options["norm_before_gate"] = draw.operand(*shape), draw.random() < 0.5
    elif form == "rotary":
        rotated = draw.choice([width, draw.size(width, least=2)]) // 2 * 2
        operands |= {"cos": side(rotated), "sin": side(rotated)}
        options["interleaved"] = draw.random() < 0.5
    else:
        operands |= {name: side() for name in ("scale", "shift") if draw.random() < 0.8}
        if form.startswith("add"):
            operands |= {"residual": draw.operand(*shape), "gate": side()}
        else:
            options["activation"] = draw.choice([None, None, *GATES])
    check_sides(form, operands, draw.frozen("x", "weight", "scale"), draw.placed, **options)


def image_and_groups(draw):
    groups = draw.size(32)
    channels = groups * draw.size(
        32, least=4
    )  # in smaller groups, the gradient is all cancellation
    samples = draw.size(8)
    height = draw.size(math.isqrt(draw.elements // channels // samples), least=4)
    width = max(draw.elements // channels // samples // height, 4)
    x = make_image(
        (samples, channels, height, width), draw.dtype(), draw.device, draw.random() < 0.5
    )
    if not draw.is_tidy and x.is_contiguous():
        x = draw.choice(LAYOUTS[:5])(x)
    return x, groups


def image_norm(draw):
    formula, (x, groups) = draw.choice(FORMULAS), image_and_groups(draw)
    module = make_module(formula, x.shape[1], groups, draw.dtype(), draw.device)
    check_module(formula, module, x, arrange=draw.placed, frozen=draw.frozen("x", "weight", "bias"))


def image_neighbours(draw):
    kind, (x, groups) = draw.choice(KINDS), image_and_groups(draw)
    words = [draw.choice([name, name.upper(), "", ""]) for name in SIDES]
    words.append(draw.choice(["", "residual"]))
    operands = make_operands(kind, x, " ".join(words), draw.dtype())
    operands |= {name: draw.placed(each) for name, each in operands.items() if name != "input"}
    gate, frozen = draw.choice([*GATES, "leaky_relu"]), draw.frozen(*operands)
    check_operands(kind, operands, gate, groups, frozen, draw.placed)


def tanimoto(draw):
    first = draw.size(draw.elements // 8)
    second = draw.size(draw.elements // 8 // first)
    shape = [first, second, draw.elements // first // second]
    draw.shuffle(shape)
    x, y = (t.abs() for t in related_pair(shape, torch.float32, draw.device))
    y = 0.3 * x + 0.2 * y  # where the two are alike, the gradient is all cancellation
    dims = draw.choice([None, 0, 1, 2, (0, 2), (0, 1)])
    if draw.random() < 0.2:
        y = y.narrow(draw.randrange(3), 0, 1)
    check = check_sums if draw.random() < 0.25 else check_tanimoto
    x, y = (draw.placed(each.to(draw.dtype())) for each in (x, y))
    check(x, y, dims, frozen=draw.frozen("x", "y"))


def loss(draw):
    classes, samples = draw.size(200, least=2), draw.size(8)
    shape = (samples, classes, max(draw.elements // classes // samples, 16))
    logits, labels = logits_and_labels(shape, draw.dtype(), draw.device)
    target = labels.to(draw.choice([torch.int64, torch.int16, torch.uint8]))
    ignore_index = draw.choice([None, 0, 255])
    if draw.random() < 0.4:
        target, ignore_index = draw.placed(one_hot(labels, classes).to(draw.dtype())), None
    if draw.random() < 0.3:
        options = {"activation": draw.choice(["sigmoid", "softmax"]), "batch": draw.random() < 0.5}
        options |= {} if ignore_index is None else {"ignore_index": ignore_index}
        check_dice_ce(
            draw.placed(logits), target, class_weight=torch.rand(classes) + 0.5, **options
        )
        return
    check_loss(
        draw.choice(list(LOSSES)),
        draw.placed(logits),
        target,
        activation=draw.choice(["sigmoid", "softmax"]),
        ignore_index=ignore_index,
        include_background=draw.random() < 0.7,
        batch=draw.random() < 0.3,
        reduction=draw.choice(["sum", "none"]),
        frozen=["target"],
    )


@pytest.mark.parametrize("batch", range(4))
@pytest.mark.parametrize(
    "family",
    [row_norm, row_sides, image_norm, image_neighbours, tanimoto, loss],
    ids=lambda f: f.__name__,
)
def test_every_element_is_right(family, batch, device):
    for index in range(25):
        seed = f"{os.environ.get('FOLDNORM_TEST_SEED', '0')} {family.__name__} {batch} {index}"
        draw = Draw(seed)
        draw.start(device)
        torch.manual_seed(draw.getrandbits(32))
        card = draw.choice(list(CARDS))
        try:
            with foldnorm.plans.watch(CARDS[card], CARDS[card]) as plans:
                family(draw)
        except Exception as error:
            error.add_note(f"The seed was '{seed}', the card {card}, and the plans {plans}")
            raise
