"""Fingerprints with their ids and the way they were made."""

import copy
import os
import re
import warnings
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from foldnorm._files import replacing
from foldnorm.fingerprints import _storage
from foldnorm.fingerprints._forms import Bits, items_of
from foldnorm.fingerprints._fps import Fps, FpsError, as_rows, fps_lines, parse_fps
from foldnorm.fingerprints._morgan import Morgan
from foldnorm.fingerprints._operands import as_bits, operands
from foldnorm.fingerprints._progress import progress_bar
from foldnorm.fingerprints._scoring import Metric, as_count, as_threshold, raise_to, scoring_of
from foldnorm.fingerprints._search import best_pairs
from foldnorm.fingerprints._smiles import SkippedWarning, SmilesError, read_smiles
from foldnorm.fingerprints._text import Source, UnreadableError, name_of, text_blocks

DEFAULT_K = 10
_MOST_NAMED = 10  # molecules in one message
_COMPRESSED = r"(?:\.(gz|bz2|xz|zst))?$"
_FPS_NAME = re.compile(rf"\.fps{_COMPRESSED}", re.IGNORECASE)
_SMILES_NAME = re.compile(rf"\.(?:smi|smiles|cxsmiles|ism|can|csv){_COMPRESSED}", re.IGNORECASE)
# An FPS header, or a first record of hex digits that is not SMILES as c1ccccc1 is.
_FPS_START = re.compile(
    r"(?:\s*#.*\n)*?\s*(?:#FP[A-Z]\d|#num_bits|(?![BCFbc][BCFbc1-9]*\s)(?:[0-9a-fA-F]{2})+\s|\Z)"
)


class Skipped(NamedTuple):
    """A molecule that did not parse."""

    place: str  # its file and line, or its index
    smiles: str
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.smiles!r:.80}: {self.cause}"


@dataclass(frozen=True, eq=False)
class Hits:
    """An entry for each match, by query and then best first. The tensors are on the CPU."""

    query_ids: list[str]
    target_ids: list[str]
    scores: Tensor
    query_indices: Tensor
    target_indices: Tensor

    def __len__(self) -> int:
        return len(self.scores)


class Library:
    """Fingerprints with their ids and the way they were made.

    `fingerprints` is anything that a search takes. Without `ids`, each has its index. The
    `metadata` are those of an FPS file, whose "type" says how the fingerprints were made.
    """

    def __init__(
        self,
        fingerprints: Any,
        ids: Iterable[Any] | None = None,
        *,
        metadata: dict[str, str] | None = None,
    ) -> None:
        if isinstance(fingerprints, Fps | Library):
            ids = fingerprints.ids if ids is None else ids
            metadata = fingerprints.metadata if metadata is None else metadata
        bits = as_bits({"fingerprints": fingerprints})["fingerprints"]
        self.packed = bits.packed
        self.num_bits = bits.num_bits or 8 * bits.packed.shape[1]
        self.metadata: dict[str, str] = {
            str(key): str(value) for key, value in (metadata or {}).items()
        }
        self.skipped: list[Skipped] = []
        self._ids = _as_ids(ids, len(bits.packed))

    @classmethod
    def from_smiles(
        cls,
        smiles: Iterable[Any],
        ids: Iterable[Any] | None = None,
        *,
        radius: int = 2,
        num_bits: int = 2048,
        strict: bool = True,
        workers: int | None = None,
        progress: bool = True,
    ) -> Self:
        """RDKit's Morgan fingerprints of SMILES or Mols, made by `workers` processes.

        Those that do not parse are an error, or without `strict` are left out with a warning.
        """
        molecules = [smiles] if _is_molecule(smiles) else list(items_of(smiles))
        morgan, names = Morgan.checked(radius, num_bits), _as_ids(ids, len(molecules))
        return cls._made(molecules, names, "smiles[{}]".format, morgan, strict, workers, progress)

    @classmethod
    def open(
        cls,
        path: Source,
        *,
        radius: int = 2,
        num_bits: int = 2048,
        like: "Library | None" = None,
        smiles_column: str | None = None,
        id_column: str | None = None,
        strict: bool = False,
        workers: int | None = None,
        progress: bool = True,
    ) -> Self:
        """Maps what `save` wrote, or reads FPS or SMILES from a path or a binary stream.

        The other arguments are for SMILES, as in `from_smiles`. With `like`, they are made into
        fingerprints as that library's were.
        """
        name = name_of(path)
        if not hasattr(path, "read") and _storage.is_stored(Path(name)):
            packed, stored_ids, bits, metadata = _storage.mapped(Path(name))
            return cls(Bits(packed, bits), stored_ids, metadata=metadata)
        is_smiles = _SMILES_NAME.search(name)
        with closing(text_blocks(path, progress)) as blocks:
            try:
                start = next(blocks)
            except UnreadableError as error:
                raise (SmilesError if is_smiles else FpsError)(error.at(name, 1)) from None
            text = chain([start], blocks)
            is_fps = _FPS_NAME.search(name) or (not is_smiles and _FPS_START.match(start + "\n"))
            if is_fps:
                return cls(parse_fps(text, name))
            morgan = Morgan.checked(radius, num_bits) if like is None else like._morgan()
            lines, molecules, ids = array("q"), [], list[str]()
            for record in read_smiles(text, name, smiles_column, id_column):
                lines.append(record.line)
                molecules.append(record.smiles)
                ids.append(record.id or str(len(ids)))
        return cls._made(
            molecules, ids, lambda i: f"{name}, line {lines[i]}", morgan, strict, workers, progress
        )

    @classmethod
    def _made(
        cls,
        molecules: list[Any],
        ids: Sequence[str],
        place_of: Callable[[int], str],
        morgan: Morgan,
        strict: bool,
        workers: int | None,
        progress: bool,
    ) -> Self:
        workers = torch.get_num_threads() if workers is None else as_count("workers", workers)
        records, kept, skipped = bytearray(), [], []
        with progress_bar("fingerprints", len(molecules), progress, " molecules") as bar:
            for index, found in enumerate(morgan.fingerprints(molecules, workers)):
                if isinstance(found, str):
                    skipped.append(Skipped(place_of(index), str(molecules[index]), found))
                else:
                    records += found
                    kept.append(ids[index])
                bar.update()
        if skipped:
            named = "; ".join(map(str, skipped[:_MOST_NAMED]))
            told = f"foldnorm: {len(skipped)} of {len(molecules)} molecules do not parse: {named}"
            told += "; and more" * (len(skipped) > _MOST_NAMED)
            if not kept:
                hint = "A file's SMILES must come first on each line, or under the header SMILES"
                raise SmilesError(told if strict else f"{told}. {hint}")
            if strict:
                raise SmilesError(f"{told}. With strict=False they are left out")
            warnings.warn(f"{told}. They were left out", SkippedWarning, stacklevel=3)
        bits = Bits(as_rows(records, morgan.num_bits), morgan.num_bits)
        library = cls(bits, kept, metadata=morgan.metadata())
        library.skipped = skipped
        return library

    @property
    def ids(self) -> list[str]:
        if not isinstance(self._ids, list):
            self._ids = list(self._ids)
        return self._ids

    def ids_at(self, indices: Tensor) -> list[str]:
        """It reads only these ids from a saved library."""
        return [self._ids[index] for index in (indices % max(len(self), 1)).tolist()]

    def __len__(self) -> int:
        return len(self.packed)

    def __repr__(self) -> str:
        kind = self.metadata.get("type", "unknown")
        return f"<Library of {len(self):,} x {self.num_bits} bits on {self.packed.device}: {kind}>"

    def to(self, device: torch.device | str | int) -> Self:
        """This library with its fingerprints on `device`."""
        moved = copy.copy(self)
        moved.packed = self.packed.to(device)
        return moved

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `open` maps, or FPS if it is named so. A failure changes no file."""
        check_destination(path := Path(path))
        with replacing(path) as draft:
            if named := _FPS_NAME.search(path.name):
                from xopen import xopen

                with xopen(draft, "wt", threads=0, format=named[1] and named[1].lower()) as file:
                    file.writelines(
                        fps_lines(Fps(self.packed, self.ids, self.num_bits, self.metadata))
                    )
            else:
                _storage.store(draft, self.packed, self._ids, self.num_bits, self.metadata)

    def search(
        self,
        queries: Any,
        k: int | None = None,
        threshold: float | None = None,
        *,
        metric: Metric = "tanimoto",
        allow_mixed_types: bool = False,
    ) -> Hits:
        """Each query's `k` best that reach `threshold`. With neither, its 10 best.

        Queries are SMILES or Mols, which are made as this library was; another Library; or
        anything that `top_k` takes. None searches the library itself, each one's own row left out.
        """
        k = as_count("k", k) if k is not None else DEFAULT_K if threshold is None else None
        threshold = None if threshold is None else as_threshold(threshold)
        scoring, items = scoring_of(metric), items_of(queries)
        if _is_molecule(items) or (isinstance(items, list) and any(map(_is_molecule, items))):
            morgan = self._morgan()
            queries = Library.from_smiles(items, radius=morgan.radius, num_bits=morgan.num_bits)
        given = {"queries": self if queries is None else queries, "the library": self}
        asked, own = as_bits(given).values()
        if self.packed.is_cuda:  # else queries on a GPU have the library streamed to them
            asked = asked._replace(packed=asked.packed.to(self.packed.device))
        both = operands(asked, own, ("queries", "the library"), allow_mixed_types)
        found = best_pairs(*both, k, threshold, scoring, 0 if queries is None else -1)
        rows, columns, scores = (each.cpu() for each in found)
        if isinstance(named := given["queries"], Fps | Library):
            query_ids = (named if isinstance(named, Library) else Library(named)).ids_at(rows)
        else:
            query_ids = list(map(str, rows.tolist()))
        return Hits(
            query_ids, self.ids_at(columns), raise_to(scores, threshold or 0), rows, columns
        )

    def _morgan(self) -> Morgan:
        kind = self.metadata.get("type", "")
        if (morgan := Morgan.named_by(kind, self.num_bits)) is None:
            raise ValueError(
                f"foldnorm: the library's #type is {repr(kind) if kind else 'not recorded'}, so "
                "SMILES cannot be made into its kind of fingerprint. Give fingerprints or, if "
                "it is RDKit's default Morgan, make the queries' with radius= and num_bits="
            )
        return Morgan.checked(morgan.radius, morgan.num_bits)


def check_destination(path: Path) -> None:
    if _SMILES_NAME.search(path.name) or (path.exists() and not path.is_file()):
        raise ValueError(
            f"foldnorm: cannot save a library as {path}: it must be an ordinary file, and not "
            "named as SMILES are"
        )


def _is_molecule(value: Any) -> bool:
    return isinstance(value, str) or type(value).__module__ == "rdkit.Chem.rdchem"


def _as_ids(ids: Iterable[Any] | None, count: int) -> Sequence[str]:
    if isinstance(ids, _storage.StoredIds):
        return ids
    listed = range(count) if ids is None else [ids] if isinstance(ids, str) else ids
    texts = list(map(str, listed.tolist() if hasattr(listed, "tolist") else listed))
    if len(texts) != count:
        raise ValueError(f"foldnorm: there are {len(texts)} ids for {count} molecules")
    return texts
