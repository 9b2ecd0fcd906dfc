"""The progress bar of a long job."""

from typing import Any

_DELAY_SECONDS = 0.5  # a job that is done by then shows none


def progress_bar(what: str, total: int | None, shown: bool, unit: str = "") -> Any:
    """It shows only on a terminal or in a notebook, and leaves no trace."""
    from tqdm.auto import tqdm

    hidden = None if shown else True
    return tqdm(
        desc=what,
        total=total,
        unit=unit,
        unit_scale=True,
        leave=False,
        delay=_DELAY_SECONDS,
        disable=hidden,
    )
