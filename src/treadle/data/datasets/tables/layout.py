"""How a delimited file is laid out, from its first rows: the delimiter, and where the header is."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.core.errors import DataError
from treadle.data.datasets.text import name_key, nfc

_DELIMITERS = "\t;|,"  # in order of preference, since a comma may be a decimal mark
_SAMPLE_ROWS = 300
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


class Hints(NamedTuple):
    """What the user has said of a file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | Sequence[str] | None = None
    wanted: tuple[str, ...] = ()  # names that the header must have


class Row(NamedTuple):
    number: int  # as a spreadsheet shows it
    end: int  # the lines up to here, which are more if a cell has several
    cells: list[str]


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    header: Row  # numbered 0 if the names were given
    title: list[Row]
    sample: list[Row]  # the first rows of data


def rows_of(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """The rows that have anything in them."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict)
        for number, cells in enumerate(reader, 1):
            if "".join(cells).strip():
                yield Row(number, reader.line_num, [_unquoted(cell.strip()) for cell in cells])
    finally:
        csv.field_size_limit(limit)


def layout_of(start: str, hints: Hints, path: Path) -> Layout:
    """The reading of the first rows under which most agree in width, with the header as high as it can be."""
    declared = re.match(r'"?sep=(.)"?[\r\n]', start)  # a line that Excel understands
    delimiters = hints.delimiter or (declared[1] if declared else _DELIMITERS)
    readings = [_reading(start, delimiter, hints, bool(declared)) for delimiter in delimiters]
    if not any(readings):
        raise DataError(f"{path} has no rows of data below a header. Check the file.")
    layout = max(filter(None, readings), key=lambda layout: _merit(layout, hints))
    if hints.header is None and not _has_wanted(layout.names, hints):
        numbers = [name for name in layout.names if _NUMBER.fullmatch(name)]
        if numbers and numbers != [str(number) for number in range(len(numbers))]:
            raise DataError(
                f"{path} seems to have no header: row {layout.header.number} has the number {numbers[0]}. Give the "
                "columns' names as header=[...], or the number of the row that has them as header=."
            )
    return layout


def _reading(text: str, delimiter: str, hints: Hints, is_declared: bool) -> Layout | None:
    skip = hints.header if isinstance(hints.header, int) else 0
    rows = list(itertools.islice(rows_of(text, delimiter), is_declared, _SAMPLE_ROWS + skip))
    if hints.header is not None and not isinstance(hints.header, int):
        return Layout(delimiter, list(hints.header), Row(0, is_declared, []), [], rows) if rows else None
    if skip:
        place = next((place for place, row in enumerate(rows) if row.number == skip), len(rows))
    else:
        place = _header_among(rows, hints)
    if place >= len(rows) - 1:
        return None
    names = [" ".join(nfc(name).split()) for name in rows[place].cells]
    return Layout(delimiter, names, rows[place], [] if skip else rows[:place], rows[place + 1 :])


def _header_among(rows: list[Row], hints: Hints) -> int:
    """The first row that is about as full as the rows of data. A title has few cells."""
    if not rows:
        return 0
    filled = [sum(map(bool, row.cells)) for row in rows]
    usual = collections.Counter(reversed(filled)).most_common(1)[0][0]
    full = [place for place, count in enumerate(filled) if count >= max(usual - 1, min(usual, 2))]
    width = collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    named = (place for place in range(len(rows)) if _has_wanted(rows[place].cells, hints) and filled[place] > usual / 2)
    return next(named, next((place for place in full if len(rows[place].cells) >= width - 1), 0))


def _merit(layout: Layout, hints: Hints) -> tuple[float, ...]:
    agreeing = sum(len(row.cells) == len(layout.names) for row in layout.sample) / len(layout.sample)
    named = not any(_NUMBER.fullmatch(name) for name in layout.names)
    several = len(layout.names) > 1
    # Under another delimiter, a file is one column with every row in agreement. Its header gives that away.
    hides = not several and any(delimiter in layout.names[0] for delimiter in _DELIMITERS)
    return _has_wanted(layout.names, hints), not hides, round(agreeing, 1), named, several, -layout.header.number


def _has_wanted(cells: list[str], hints: Hints) -> bool:
    return bool(hints.wanted) and set(map(name_key, hints.wanted)) <= set(map(name_key, cells))


def _unquoted(cell: str) -> str:
    """A cell whose quotes came after a space, and so were not seen as quotes."""
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1] else cell
