"""Detecting the header row of a CSV file or a sheet, and a CSV file's delimiter, from the first rows."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.core.errors import DataError, note
from treadle.data.datasets.text import name_key, nfc

QUOTED = re.compile(r'^"\s*([^"]*?)\s*"$')  # CSV parsers leave the quotes in a cell if a space precedes them
SAMPLE_ROWS = 300

_DELIMITERS = "\t;|,"  # in order of preference, since a comma may be a decimal mark
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


class FormatOptions(NamedTuple):
    """What the user specified about a file's format. None means that it is detected."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | Sequence[str] | None = None
    required: tuple[str, ...] = ()  # column names that the user asked for, which help to find the header
    optional: tuple[str, ...] = ()  # names in `header` that the file may lack, all together
    sheet: str | None = None


class RowNumbers(NamedTuple):
    """The numbers of the rows below the header, from 1 at the top of the file, as a spreadsheet shows them."""

    first: int
    filled: Sequence[int]
    empty: Sequence[int] = ()  # rows that have all their cells, with nothing in them. Any other row is a blank line


class Row(NamedTuple):
    number: int  # from 1, as a spreadsheet shows it
    end: int  # the number of its last line, which is larger if quoted cells contain line breaks
    cells: list[str]


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    header: Row  # numbered 0 if the names were given
    title: list[Row]  # the rows above the header
    sample: list[Row]  # the first rows of data


def parse_rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[Row]:
    """Yield the rows that are not blank, with spaces stripped from their cells."""
    for number, end, cells in _raw_rows(text, delimiter, strict):
        if "".join(cells).strip():
            yield Row(number, end, list(map(_trimmed, cells)))


def number_rows(text: str, delimiter: str, header: Row, width: int) -> RowNumbers:
    """Sort the rows below the header by whether they are filled."""
    filled, empty = [], []
    for number, end, cells in _raw_rows(text, delimiter, strict=False):
        if end > header.end and any(map(_trimmed, cells)):
            filled.append(number)
        elif end > header.end and max(len(cells), 1) >= width:
            empty.append(number)
    return RowNumbers(header.number + 1 if header.number else header.end + 1, filled, empty)


def _raw_rows(text: str, delimiter: str, strict: bool) -> Iterator[tuple[int, int, list[str]]]:
    limit = csv.field_size_limit(2**31 - 1)
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=strict)
        for number, cells in enumerate(reader, 1):
            yield number, reader.line_num, cells
    finally:
        csv.field_size_limit(limit)


def _trimmed(cell: str) -> str:
    cell = cell.strip()
    return QUOTED.sub(r"\1", cell) if cell.startswith('"') else cell


def detect_layout(start: str, options: FormatOptions, path: Path) -> Layout:
    """Try each delimiter on `start`, the first rows of the file, and return the most plausible layout."""
    declared = re.match(r'"?sep=(.)"?[\r\n]', start)  # a line that Excel understands
    delimiters = options.delimiter or (declared[1] if declared else _DELIMITERS)
    layouts = [_layout_with(start, delimiter, options, 1 if declared else 0) for delimiter in delimiters]
    if not any(layouts):
        raise DataError(f"{path} has no rows of data below a header. Check the file.")
    layout = max(filter(None, layouts), key=lambda layout: _score(layout, options))
    check_header(layout, options, path)
    return layout


def check_header(layout: Layout, options: FormatOptions, path: Path) -> None:
    """Refuse a detected header that looks like data, and say so if there are rows above it."""
    if options.header is None and not has_required(layout.names, options):
        numbers = [name for name in layout.names if _NUMBER.fullmatch(name)]
        if numbers and numbers != [str(number) for number in range(len(numbers))]:
            raise DataError(
                f"{path} seems to have no header: row {layout.header.number} has the number {numbers[0]}. Give the "
                "columns' names as header=[...], or the number of the row that has them as header=."
            )
    if layout.title:
        note(f"{path.name}: the header is in row {layout.header.number}. The rows above it are left out.")


def _layout_with(text: str, delimiter: str, options: FormatOptions, sep_lines: int) -> Layout | None:
    """The layout under one delimiter, or None if it leaves no data. `sep_lines` is 1 after a sep= line, else 0."""
    header_row = options.header if isinstance(options.header, int) else 0
    rows = list(itertools.islice(parse_rows(text, delimiter), sep_lines, SAMPLE_ROWS + header_row))
    return layout_of(rows, delimiter, options, sep_lines)


def layout_of(rows: list[Row], delimiter: str, options: FormatOptions, sep_lines: int = 0) -> Layout | None:
    """Find the header among a table's first rows. Returns None if there is no data below it."""
    if not rows:
        return None
    if isinstance(options.header, Sequence):
        fewer = [name for name in options.header if name_key(name) not in map(name_key, options.optional)]
        names = fewer if len(rows[0].cells) == len(fewer) else list(options.header)
        return Layout(delimiter, names, Row(0, sep_lines, []), [], rows)
    header_row = options.header
    if header_row:
        index = next((index for index, row in enumerate(rows) if row.number == header_row), len(rows))
    else:
        index = _header_index(rows, options)
    if index >= len(rows) - 1:
        return None
    names = [" ".join(nfc(name).split()) for name in rows[index].cells]
    return Layout(delimiter, names, rows[index], [] if header_row else rows[:index], rows[index + 1 :])


def _header_index(rows: list[Row], options: FormatOptions) -> int:
    """The first row with the required names, or else the first about as full as the data. A title has few cells."""
    filled = [sum(map(bool, row.cells)) for row in rows]
    usual = statistics.mode(reversed(filled))  # on a tie the later row counts, since titles come first
    width = statistics.mode(len(row.cells) for row in reversed(rows))
    named = (k for k, row in enumerate(rows) if filled[k] > usual / 2 and has_required(row.cells, options))
    enough = max(usual - 1, min(usual, 2))
    full = [k for k, row in enumerate(rows) if filled[k] >= enough and len(row.cells) >= width - 1]
    return next(named, full[0] if full else 0)


def _score(layout: Layout, options: FormatOptions) -> tuple[float, ...]:
    """How plausible a layout is, as criteria in order of importance."""
    names = layout.names
    same_width = round(sum(len(row.cells) == len(names) for row in layout.sample) / len(layout.sample), 1)
    has_words = not any(_NUMBER.fullmatch(name) for name in names)
    # The wrong delimiter gives one column, so all rows have the same width. The real delimiter is then in its name.
    is_split = len(names) > 1 or not any(delimiter in names[0] for delimiter in _DELIMITERS)
    return has_required(names, options), is_split, same_width, has_words, len(names) > 1, -layout.header.number


def has_required(cells: list[str], options: FormatOptions) -> bool:
    return bool(options.required) and set(map(name_key, options.required)) <= set(map(name_key, cells))
