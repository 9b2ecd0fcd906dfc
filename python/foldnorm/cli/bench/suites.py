"""The lists of cases."""

import math
import random

from foldnorm.cli.bench.cases import GROUPS, Case

GPU_CASES = [
    Case.parse(text)
    for text in (
        "tanimoto 32x64x56x56 float32",
        "ln 16x16384 float32",
        "tanimoto 2x14x96x96x96 float32",
        "tanimoto 65536x1024 bfloat16",
        "tanimoto 32x64x56x56 float32 exact",
        "tanimoto_loss 2x14x96x96x96 bfloat16",
        "tanimoto_loss 2x105x96x96x96 bfloat16",
        "ln 8x4096 bfloat16",
        "ln 401408x96 bfloat16",
        "ln 32768x768 bfloat16",
        "ln 16384x4096 bfloat16",
        "ln 16384x4099 bfloat16",
        "ln 4096x32768 bfloat16",
        "ln 1024x131072 bfloat16",
        "ln 16x64x256x256 float32",
        "rms 262144x128 bfloat16",
        "rms 16384x8192 bfloat16",
        "rms 512x262144 bfloat16 params32",
        "add_ln 16384x4096 bfloat16",
        "add_rms 16384x4096 bfloat16",
        "add_ln 16384x4096 bfloat16 residual32",
        "add_rms 16384x4096 bfloat16 residual32",
        "gn_silu 2x320x64x64 float16",
        "gn_silu 2x320x64x64 float16 nhwc",
        "gn_silu 1x128x1024x1024 bfloat16",
        "gn_silu 1x128x1024x1024 bfloat16 nhwc",
        "evoS0 32x64x56x56 float32",
        "evoS0 128x256x56x56 bfloat16 nhwc",
        "evoB0 32x64x56x56 float32",
        "evoB0 128x256x56x56 bfloat16 nhwc",
    )
]

CPU_CASES = [
    Case.parse(f"{operator} {shape} {dtype}")
    for operator in ("tanimoto", "ln", "rms")
    for shape in ("16x16384", "8192x96", "2048x768", "4096x4099", "4x1048576")
    for dtype in ("float32", "bfloat16")
] + [
    Case.parse(f"{operator} {shape} {dtype}{layout}")
    for operator in ("gn", "evoS0", "evoB0", "ln2d")
    for shape in ("2x64x56x56", "16x256x28x28", "16x1024x7x7")
    for dtype in ("float32", "bfloat16")
    for layout in ("", " nhwc")
]

_MODEL_WIDTHS = (
    96,
    192,
    320,
    384,
    768,
    1152,
    1280,
    1536,
    2560,
    3072,
    3584,
    5120,
    7168,
    12288,
    18432,
)


def width_sweep(operator: str, dtype: str, elements: int) -> list[Case]:
    """Widths at one total size: powers of two, their neighbours, and models'."""
    least, most = (8, 10_000_000) if operator == "tanimoto" else (16, 262_144)
    near_powers = {2**power + step for power in range(most.bit_length()) for step in (-1, 0, 1)}
    widths = sorted(w for w in near_powers.union(_MODEL_WIDTHS, [most]) if least <= w <= most)
    return [
        Case.parse(f"{operator} {max(1, elements // width)}x{width} {dtype}") for width in widths
    ]


def row_sweep(operator: str, dtype: str, elements: int, width: int) -> list[Case]:
    """Row counts from 1 up to that total size."""
    powers = max(1, elements // width).bit_length()
    return [Case.parse(f"{operator} {2**power}x{width} {dtype}") for power in range(powers)]


def model_sweep() -> list[Case]:
    """The image norms on the stages of ResNet-50, Stable Diffusion and ConvNeXt-T."""
    resnet = ("64x56x56", "256x56x56", "512x28x28", "1024x14x14", "2048x7x7")
    diffusion = ("320x64x64", "640x32x32", "1280x16x16", "2560x8x8")
    convnext = ("96x56x56", "192x28x28", "384x14x14", "768x7x7")
    texts = [
        *(f"{operator} 64x{stage} bfloat16" for operator in ("evoS0", "evoB0") for stage in resnet),
        *(f"gn_silu {batch}x{stage} float16" for batch in (2, 16) for stage in diffusion),
        *(f"ln2d 64x{stage} bfloat16" for stage in convnext),
    ]
    return [Case.parse(text + layout) for text in texts for layout in ("", " nhwc")]


def random_sweep(count: int, seed: int) -> list[Case]:
    """Operators, shapes, dtypes and layouts by chance, of 1 to 64 million elements."""
    chance = random.Random(seed)
    return [_random_case(chance) for _ in range(count)]


def _random_case(chance: random.Random) -> Case:
    def size(least: float, most: float, usual_multiple: int = 1) -> int:
        drawn = round(math.exp(chance.uniform(math.log(least), math.log(most))))
        multiple = chance.choice([1, usual_multiple, usual_multiple])
        return -(-drawn // multiple) * multiple

    operator = chance.choice(
        [
            *("ln", "rms", "add_ln", "add_rms", "tanimoto", "tanimoto", "tanimoto_loss"),
            *("gn", "gn_silu", "evoS0", "evoB0", "ln2d", "rms2d"),
        ]
    )
    dtype = chance.choice(["float32", "float16", "bfloat16"])
    layout = chance.choice(["", "nhwc"])
    parameters = chance.choice(["", "", "params32"]) if dtype != "float32" else ""
    side = size(5, 200, 2)
    if operator == "tanimoto_loss":
        sample = [size(2, 150), 2 * side, 2 * side]
        options = [layout, chance.choice(["", "", "labels8", "masks"])]
    elif operator == "tanimoto" and chance.random() < 0.4:
        sample, options = [size(2, 1024), side, side], [layout, "dim1"]
    elif operator == "tanimoto":
        sample, options = [size(8, 2**20, 8)], [chance.choice(["", "", "", "query", "exact"])]
    elif operator in ("ln", "rms", "add_ln", "add_rms"):
        is_wider = operator.startswith("add_") and dtype != "float32" and chance.random() < 0.3
        sample, options = [size(16, 2**17, 8)], [parameters, "residual32" if is_wider else ""]
    else:
        channels = size(16, 2048, 8) if operator.endswith("2d") else GROUPS * size(1, 64)
        sample, options = [channels, side, side], [layout, parameters]
    shape = [max(1, size(2**20, 2**26) // math.prod(sample)), *sample]
    return Case.parse(" ".join([operator, "x".join(map(str, shape)), dtype, *options]))
