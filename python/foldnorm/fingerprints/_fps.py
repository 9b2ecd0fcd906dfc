"""Reads and writes FPS files."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from foldnorm import _binding
from foldnorm.fingerprints._text import Source, UnreadableError, name_of, text_blocks


class FpsError(ValueError):
    """A damaged FPS file. The message has the file, the line and the cause."""


@dataclass(frozen=True, eq=False)
class Fps:
    """The records of an FPS file, in its order."""

    packed: Tensor = field(repr=False)  # uint8 (n, ceil(num_bits / 8))
    ids: list[str] = field(repr=False)  # a record without one has its index
    num_bits: int  # 0 if there is neither a record nor a header that gives it
    metadata: dict[str, str]  # the values of a repeated key are on lines of their own

    def __len__(self) -> int:
        return len(self.ids)


def read_fps(path: Source) -> Fps:
    """Reads a plain or compressed FPS file, within the limits that docs/libraries.md states."""
    with closing(text_blocks(path)) as blocks:
        return parse_fps(blocks, name_of(path))


def parse_fps(blocks: Iterable[str], name: str) -> Fps:
    parser = _binding.load().FpsParser()
    records = bytearray()  # which grows in place
    try:
        for block in blocks:
            records += parser.feed(block.encode(errors="surrogateescape"))
    except UnreadableError as error:
        raise FpsError(error.at(name, parser.line)) from None
    except ValueError as error:
        raise FpsError(f"{name}, line {parser.line}: {error}") from None
    values: dict[str, list[str]] = {}
    for key, value in parser.headers:
        values.setdefault(key, []).append(value)
    metadata = {key: "\n".join(each) for key, each in values.items()}
    return Fps(as_rows(records, parser.num_bits), parser.ids, parser.num_bits, metadata)


def as_rows(records: bytearray, num_bits: int) -> Tensor:
    """Without a copy."""
    width = (num_bits + 7) // 8
    if not records:
        return torch.empty(0, width, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(records, dtype=torch.uint8).view(-1, width)


def fps_lines(fps: Fps) -> Iterator[str]:
    yield "#FPS1\n"
    declared = {"num_bits": str(fps.num_bits)} if fps.num_bits else {}
    for key, values in (declared | fps.metadata | declared).items():
        yield from (f"#{key}={value}\n" for value in values.splitlines())
    for row, name in zip(fps.packed.cpu().numpy(), fps.ids, strict=True):
        if not name or re.search(r"[\t\r\n]|^ | $", name):
            raise FpsError(
                f"FPS cannot hold the id {name!r}: it is empty, or has a tab, a line break or a "
                "space at its end. A library's own format can"
            )
        yield f"{row.tobytes().hex()}\t{name}\n"
