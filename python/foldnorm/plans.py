"""Shows the launch plans that calls follow, and forces others for tests and tuning."""

from collections.abc import Iterator
from contextlib import contextmanager

from foldnorm import _binding


@contextmanager
def watch(forward: str = "", backward: str = "") -> Iterator[list[str]]:
    """Yields a list that holds, after the block, a line for each kernel call in the process.

    `forward` and `backward` force choices on CUDA plans, as in "packs=2 threads=128". Those names
    and the lines' wording follow the kernels, and may change. Blocks do not nest.
    """
    binding = _binding.load()
    seen: list[str] = []
    binding.start_plan_log(forward, backward)
    try:
        yield seen
    finally:
        seen += binding.stop_plan_log()
