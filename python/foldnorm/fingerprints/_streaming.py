"""Brings targets from host memory to the GPU in pieces."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Long enough for a copy to reach the bus's rate, and short enough for the first to go unnoticed.
PIECE_BYTES = 64 << 20


def pieces_on(device: torch.device, targets: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yields (first row, rows on the device). Each is copied while the last is searched."""
    if targets.device == device or len(targets) == 0:
        yield 0, targets.to(device)
        return
    rows = max(PIECE_BYTES // targets.shape[1], 1)
    searching, copying = torch.cuda.current_stream(device), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    searched: list[torch.cuda.Event] = []
    for first in range(0, len(targets), rows):
        if len(searched) == 2:
            searched.pop(0).synchronize()  # so that no more than two pieces are under way
        piece = targets[first : first + rows]
        # Pinning, and leaving a stream, would each make a context on the current card.
        with torch.cuda.device(device), torch.cuda.stream(copying):
            if not (piece.is_pinned() and piece.is_contiguous()):
                pinned = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
                piece = pinned.copy_(piece)
            piece = piece.to(device, non_blocking=True)
        searching.wait_stream(copying)
        piece.record_stream(searching)
        yield first, piece
        searched.append(searching.record_event())
    copying.synchronize()  # the caller may now change its targets
