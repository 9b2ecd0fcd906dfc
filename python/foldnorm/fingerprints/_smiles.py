"""Reads SMILES files: a molecule on each line, perhaps in a table under a header."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from foldnorm.fingerprints._morgan import molecule_of, rdkit
from foldnorm.fingerprints._text import UnreadableError

_MOST_LINE = 1 << 20  # characters
_MOST_BLANK_LINES, _BLANK_LINES_FOR_RECORD = 1 << 20, 16
_MOST_TITLE_LINES = 30  # above a header
_MOST_WORDS = 100  # of a line that are tried as molecules, in looking for the header
_SMILES_NAME = re.compile(r"([a-z]+[ _.-]?)?smiles([ _.(-].*)?", re.IGNORECASE)
_ID_NAMES = [r"(?i)id", r"(?i)id_?number|.*[ _.-]id", r".*I[Dd]", r"(?i).*name|title"]  # best first
# SMILES has no comma, semicolon, quote or blank. Its CXSMILES extension may, between bars.
_SMILES = r'[^\s,;"]*(?: \|[^|]*\|)?'
_RECORD = re.compile(r" *(\S*(?: \|[^|]*\|)?) *\t?([^\t]*)")  # a SMILES, blanks, and an id to a tab

Lines = Iterator[tuple[int, str]]


class SmilesError(ValueError):
    """SMILES that cannot be read. The message has the place and the cause."""


class SkippedWarning(UserWarning):
    """Some molecules did not parse and were left out. `Library.skipped` has them all."""


class Record(NamedTuple):
    line: int
    smiles: str
    id: str


def read_smiles(
    blocks: Iterable[str], name: str, smiles_column: str | None, id_column: str | None
) -> Iterator[Record]:
    lines = _lines(blocks, name)
    head = list(islice(lines, _MOST_TITLE_LINES + 1))
    start = _header_place([text for _, text in head], smiles_column)
    if start is not None:
        rows = chain(head[start:], lines)
        records = _under_header(rows, head[start][1], name, smiles_column, id_column)
    elif smiles_column or id_column:
        raise SmilesError(f"{name} has no header with a column {smiles_column or 'SMILES'!r}")
    else:
        records = _without_header(chain(head, lines), name)
    for record in records:
        if not record.id.isascii() and re.search("[\ud800-\udfff]", record.id):
            raise SmilesError(
                f"{name}, line {record.line}: the id is not UTF-8; save the file as UTF-8"
            )
        yield record


def _lines(blocks: Iterable[str], name: str) -> Lines:
    """Those that are not blank, with their numbers."""
    number, filled, unfinished = 0, 0, ""
    blocks = iter(blocks)
    while True:
        try:
            *lines, unfinished = (unfinished + next(blocks)).split("\n")
        except StopIteration:
            return
        except UnreadableError as error:
            raise SmilesError(error.at(name, number + 1)) from None
        for line in lines:
            number += 1
            if "\0" in line:
                raise SmilesError(
                    f"{name}, line {number}: this is not text; save it as CSV in UTF-8"
                )
            if line.strip(" \t,;\ufeff"):
                filled += 1
                yield number, line.lstrip("\ufeff")  # which begins each file that was joined
        if len(unfinished) > _MOST_LINE:
            raise SmilesError(
                f"{name}, line {number + 1}: it is longer than {_MOST_LINE} characters"
            )
        if number - filled > _MOST_BLANK_LINES + _BLANK_LINES_FOR_RECORD * filled:
            raise SmilesError(
                f"{name}, line {number}: blank lines are over their limit of {_MOST_BLANK_LINES}, "
                f"plus {_BLANK_LINES_FOR_RECORD} for each record"
            )


def _header_place(lines: list[str], smiles_column: str | None) -> int | None:
    """The last line that names the column of SMILES, before the first that has a molecule."""
    place = None
    with rdkit().rdBase.BlockLogs():
        for index, line in enumerate(lines):
            words = re.split(r'[\s,;"]+', line.lstrip("#"))
            is_named = (
                smiles_column in line if smiles_column else any(map(_SMILES_NAME.fullmatch, words))
            )
            # A record's id may be "smiles", and a header may have a column "N" after its first.
            tried = words[:1] if is_named and place is None else words[:_MOST_WORDS]
            if not line.startswith("#") and any(not isinstance(molecule_of(w), str) for w in tried):
                break
            place = index if is_named else place
    return place


def _cells(lines: Lines, separator: str, name: str) -> Iterator[tuple[int, list[str]]]:
    def ended(line: str) -> str:
        return (line.strip().replace("\t", " ") if separator == " " else line) + "\n"

    for number, line in lines:
        # A quoted cell may go on in the next lines.
        texts = map(ended, chain([line], (text for _, text in lines)))
        try:
            yield (
                number,
                next(csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)),
            )
        except csv.Error as error:
            raise SmilesError(
                f"{name}, line {number}: a cell's quotes are wrong: {error}"
            ) from None


def _without_header(lines: Lines, name: str) -> Iterator[Record]:
    lines = (each for each in lines if not each[1].lstrip().startswith("#"))
    for first in lines:
        table = re.match(rf'\s*(?:"[^"]*"([,;\t ]|$)|{_SMILES} *([,;]|\t(?=")))', first[1])
        if table is None:
            smiles, label = _RECORD.match(first[1]).groups()  # type: ignore[union-attr]
            yield Record(first[0], smiles, label.strip())
        else:
            number, cells = next(_cells(chain([first], lines), table[1] or table[2] or ",", name))
            yield Record(number, cells[0], "".join(cells[1:2]).strip())


def _under_header(
    lines: Lines, header: str, name: str, smiles_column: str | None, id_column: str | None
) -> Iterator[Record]:
    separator = next((each for each in "\t;," if each in re.sub('"[^"]*"', "", header)), " ")
    number, _ = next(lines)
    _, first = next(_cells(iter([(number, header.lstrip("# "))]), separator, name))
    columns = [each.strip() for each in first]
    where = f"{name}, line {number}"
    smiles_at = _smiles_place(columns, smiles_column, where)
    id_at = _id_place(columns, smiles_at, id_column, where)
    for number, cells in _cells(lines, separator, name):
        if cells == first or (smiles_at == 0 and cells[0].startswith("#")):
            continue  # the header of a file that was joined, or a comment
        if any(cells[len(columns) :]):
            if separator != " " or id_at != len(columns) - 1:
                raise SmilesError(
                    f"{name}, line {number}: it has {len(cells)} cells and the header has "
                    f"{len(columns)}. A cell with {separator!r} in it needs quotes"
                )
            cells[id_at] = " ".join(cells[id_at:])
        cells += [""] * len(columns)
        yield Record(number, cells[smiles_at], cells[id_at].strip())


def _place_of(column: str, columns: list[str], where: str) -> int:
    if column not in columns:
        raise SmilesError(f"{where}: there is no column {column!r} among {columns}")
    return columns.index(column)


def _smiles_place(columns: list[str], column: str | None, where: str) -> int:
    if column:
        return _place_of(column, columns, where)
    found = [each for each in columns if each.lower() == "smiles"]
    found = found or list(filter(_SMILES_NAME.fullmatch, columns))
    if len(found) != 1:
        raise SmilesError(
            f"{where}: the SMILES may be in any of {found or columns}; name one with smiles_column="
        )
    return columns.index(found[0])


def _id_place(columns: list[str], smiles_at: int, column: str | None, where: str) -> int:
    """Just past the columns, if none has ids."""
    if column:
        return _place_of(column, columns, where)
    # A column without a name is the row numbers that pandas and R write.
    others = [index for index, each in enumerate(columns) if each and index != smiles_at]
    named = (index for name in _ID_NAMES for index in others if re.fullmatch(name, columns[index]))
    return next(chain(named, others), len(columns))
