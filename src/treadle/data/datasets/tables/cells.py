"""Reading a table's file into Arrow columns of text or numbers."""

import collections
import contextlib
import csv
import difflib
import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core.errors import ConfigError, DataError, missing_extra, notes_to
from treadle.data.datasets.tables.layout import (
    QUOTED,
    FormatOptions,
    Layout,
    Row,
    RowNumbers,
    detect_layout,
    number_rows,
    parse_rows,
)
from treadle.data.datasets.text import binary_format, name_key, read_error

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
except ImportError:
    raise missing_extra("pyarrow", "tables") from None

from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.contents import DAMAGED, WORKBOOK, ZIP, arrow_file, as_utf8, read_bytes
from treadle.data.datasets.tables.numerals import Marks, find_marks
from treadle.data.datasets.tables.typed_files import Typed, is_json, read_json, read_parquet, read_parquet_parts

_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_SAMPLE_BYTES = 2**16  # the layout is detected from this much of the file, or more if rows are very long


@dataclass
class Cells:
    """A file's columns before they are interpreted, with what an error message needs to point at a cell."""

    path: Path
    columns: dict[str, Any]  # Arrow arrays
    find_rows: Callable[[], RowNumbers]  # called on first use, since a CSV file must be read again for it
    marks: Marks
    unnamed: Collection[str] = ()  # columns whose names were made up
    declared: Collection[str] = ()  # columns that a Parquet file stores as categorical
    parts: Sequence[tuple[int, str]] = ()  # the first row and the name of each file of a folder, or of the sheet
    why_empty: str = ""  # what else reads as an empty cell in this format, for messages
    is_like: bool = False  # whether like= decides how columns are read, so that a message cannot offer categorical=

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    @functools.cached_property
    def rows(self) -> RowNumbers:
        return self.find_rows()

    @functools.cached_property
    def _by_key(self) -> dict[str, list[str]]:
        alike = collections.defaultdict(list)
        for name in self.columns:
            alike[name_key(name)].append(name)
        return alike

    def find(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs from it in case or spacing."""
        alike = self._by_key.get(name_key(name), [])
        return name if name in self.columns else alike[0] if len(alike) == 1 else None

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f'Did you mean "{close[0]}"?' if close else f"It has {self.names[:30]}."
            raise DataError(f'{self.path} has no column "{name}". {hint}')
        return found

    def is_text(self, name: str) -> bool:
        return _is_text(self.columns[name])

    def cell(self, row: int, name: str) -> str:
        return str(self.text(name, slice(row, row + 1))[0].as_py())

    def text(self, name: str, rows: slice = slice(None)) -> Any:
        """Return a column as text, with an empty string for a missing value."""
        column = self.columns[name][rows]
        try:
            if pa.types.is_floating(column.type):
                column = pc.if_else(pc.is_nan(column), None, column)
            return _trimmed(pc.fill_null(pc.cast(column, pa.string()), ""))
        except pa.ArrowException:
            kind = self.columns[name].type
            raise DataError(f'{self.path}: column "{name}" holds {kind}, not numbers or text. Exclude it.') from None

    def distinct(self, name: str) -> tuple[Any, Any]:
        """Dictionary-encode a column. Returns its texts, which may repeat once trimmed, and each row's index."""
        column = self.columns[name]
        if column.type != _DICTIONARY or name in self.declared:
            column = self.text(name).dictionary_encode()
        encoded = column.combine_chunks()
        return _trimmed(encoded.dictionary), encoded.indices.to_numpy()

    def with_empty_rows(self) -> "Cells":
        """Return these cells with the rows of empty cells put back, other than those at the end of the file."""
        first, filled, empty = self.rows
        between = [number for number in empty if number < filled[-1]]
        if not between:
            return self
        numbers = np.union1d(filled, between)
        taken = pa.array(np.searchsorted(filled, numbers), mask=np.isin(numbers, between))
        columns = {name: column.take(taken) for name, column in self.columns.items()}
        find_rows = functools.partial(RowNumbers, first, numbers.tolist(), empty[len(between) :])
        return replace(self, columns=columns, find_rows=find_rows)

    def rows_left_out(self) -> list[int]:
        """The numbers of the blank rows below the header. Line breaks at the end of the file are no rows."""
        first, filled, empty = self.rows
        last = max([filled[-1], *empty])
        return [] if last - first < len(filled) else sorted(set(range(first, last + 1)).difference(filled))

    def place(self, row: int) -> str:
        """Name the file and the row of an index into the columns."""
        number = self.rows.filled[row]
        first, part = next((each for each in reversed(self.parts) if each[0] <= number), (1, self.path))
        return f"{part}, row {number - first + 1}"

    def location(self, row: int, name: str) -> str:
        return f'{self.place(row)}, column "{name}"'

    def error(self, row: int, name: str, message: str) -> DataError:
        return DataError(f"{self.location(row, name)}: {message}")


def read_cells(path: Path, options: FormatOptions, may_be_numeric: Callable[[str], bool]) -> Cells:
    """Read a table. Only columns that `may_be_numeric` are parsed as numbers or used to detect the decimal mark."""
    try:
        found = read_parquet_parts(path) if path.is_dir() else _read_file(path, options)
    except MemoryError:  # Arrow's own is among the errors below
        raise
    except DAMAGED as error:
        raise DataError(f"{path} is damaged or cut short: {error}. Copy it again.") from error
    except OSError as error:
        raise read_error(path, error) from error
    if isinstance(found, Typed):
        return _typed_cells(path, found, options, may_be_numeric)
    return _CsvReader(path, found, options).read(may_be_numeric)


def _read_file(path: Path, options: FormatOptions) -> Typed | bytes:
    """Read a file by what it holds, which its name may not say. A CSV file is returned as UTF-8."""
    data, suffix = read_bytes(path), path.suffix.lower()
    if binary_format(data) in (WORKBOOK, ZIP):
        from treadle.data.datasets.tables.workbook import read_workbook

        return read_workbook(data, path, options)
    if options.sheet is not None:
        raise ConfigError(f"sheet= is for a workbook, and {path} is none. Leave it out.")
    if suffix == ".parquet" or (data.startswith(b"PAR1") and not {".csv", ".tsv"} & set(map(str.lower, path.suffixes))):
        return read_parquet(data)
    data = as_utf8(data, options.encoding, path)
    return read_json(data.decode(), path, options.decimal) if is_json(data, path) else data


def _typed_cells(path: Path, typed: Typed, options: FormatOptions, may_be_numeric: Callable[[str], bool]) -> Cells:
    if not typed.rows.filled:
        raise DataError(f"{path} has no rows. Check the file.")
    names, unnamed = _column_names(typed.names, path)
    columns = _without_blank(dict(zip(names, typed.columns, strict=True)), unnamed)
    declared = {name for name in columns if pa.types.is_dictionary(columns[name].type)}
    find_rows = functools.partial(RowNumbers, *typed.rows)
    cells = Cells(path, columns, find_rows, Marks(None), unnamed, declared, typed.parts, typed.why_empty)
    textual = [name for name in columns if cells.is_text(name) and name not in declared and may_be_numeric(name)]
    return replace(cells, marks=find_marks(((name, cells.text(name)) for name in textual), options.decimal))


class _CsvReader:
    """Parses UTF-8 bytes with Arrow, after detecting their layout."""

    def __init__(self, path: Path, data: bytes, options: FormatOptions) -> None:
        self.path, self.data, self.options = path, data, options
        row_bytes = data.find(b"\n", _SAMPLE_BYTES) - data.rfind(b"\n", 0, _SAMPLE_BYTES)
        size = max(_SAMPLE_BYTES, 40 * row_bytes)
        start = data if len(data) <= size else data[: max(data.rfind(b"\n", 0, size), data.rfind(b"\r", 0, size))]
        self.layout: Layout = detect_layout(start.decode(errors="replace"), options, path)
        self.body = sum(map(len, start.splitlines(keepends=True)[: self.layout.header.end]))  # offset of the first row
        self.has_quotes = data.find(b'"', self.body) >= 0
        # Some programs end each row, or only the header, with a delimiter.
        names = self.layout.names
        width = len(self.layout.sample[0].cells)
        if not any(names[width:]) and not any(any(row.cells[len(names) :]) for row in self.layout.sample):
            names = names[:width] + [""] * (width - len(names))
        self.names, self.unnamed = _column_names(names, path)

    def read(self, may_be_numeric: Callable[[str], bool]) -> Cells:
        path, layout = self.path, self.layout
        candidates = list(filter(may_be_numeric, self.names))
        columns, marks = self._read_typed(candidates) or self._read_as_text(candidates)
        # An unclosed quote swallows the rows below it, so a line break in a cell calls for a strict check.
        texts = map(_distinct_texts, filter(_is_text, columns.values())) if self.has_quotes else ()
        if any(numerals.matches(text, "[\r\n]").any() for text in texts) and (error := self._malformed_row()):
            raise error
        count = len(columns[self.names[0]])
        find_rows = functools.partial(
            _number_rows, path, self.options.encoding, layout.delimiter, layout.header, len(self.names), count
        )
        return Cells(path, _without_blank(columns, self.unnamed), find_rows, marks, self.unnamed)

    def _find_marks(self, columns: dict[str, Any], names: list[str]) -> Marks:
        marks = find_marks(((name, _distinct_texts(columns[name])) for name in names), self.options.decimal)
        return marks._replace(between_commas=self.layout.delimiter == ",")

    def _read_typed(self, candidates: list[str]) -> tuple[dict[str, Any], Marks] | None:
        """The fast path, in which Arrow parses the columns that start with plain numbers. None if that fails."""
        rows = [row.cells for row in self.layout.sample if len(row.cells) == len(self.names)]
        sample = {name: pa.array([row[k] for row in rows], pa.string()) for k, name in enumerate(self.names)}
        marks = self._find_marks(sample, candidates)
        numeric = self._number_types({name: sample[name] for name in candidates}, marks)
        has_integers = pa.int64() in numeric.values()
        reads_hexadecimal = has_integers and (b"0x" in self.data or b"0X" in self.data)  # Arrow takes 0x10 for 16
        if not rows or not numeric or reads_hexadecimal:
            return None
        try:
            table = self._parse(dict.fromkeys(self.names, _DICTIONARY) | numeric, marks.decimal or ".")
        except pa.ArrowInvalid:
            return None
        columns = dict(zip(self.names, table.columns, strict=True))
        if marks.is_borrowed:
            return columns, marks._replace(borrowing={name for name in numeric if marks.guess_for(sample[name])})
        others = [name for name in candidates if name not in numeric]
        return columns, marks if marks.decimal else self._find_marks(columns, others)

    def _number_types(self, sample: dict[str, Any], marks: Marks) -> dict[str, Any]:
        """The Arrow types of the columns that it may parse. In an integer column, a late 1,234 ends the fast path."""
        plain = re.compile(numerals.pattern(marks.decimal, grouped=False) if marks.decimal else "-?[0-9]+")
        numeric = [name for name, cells in sample.items() if all(map(plain.fullmatch, cells.to_pylist()))]
        numeric = [name for name in numeric if not numerals.matches(sample[name], "^0[0-9]+$").any()]
        whole = {name for name in numeric if numerals.matches(sample[name], "^-?[0-9]+$").all()}
        if whole and self._has_leading_zero():  # Arrow would turn the code 01234 into a number
            numeric = [name for name in numeric if name not in whole]
        is_settled = marks.decimal and not marks.is_borrowed
        return {name: pa.int64() if name in whole and not is_settled else pa.float64() for name in numeric}

    def _has_leading_zero(self) -> bool:
        """Whether any cell starts with a zero and another digit. A regular expression would take longer than Arrow."""
        data = np.frombuffer(self.data, np.uint8)
        for first in range(max(self.body - 1, 0), len(data), 2**17):
            part = data[first : first + 2**17 + 2]
            before, zero, digit = part[:-2], part[1:-1], part[2:]
            starts_cell = (before == ord(self.layout.delimiter)) | (before <= ord('"'))  # or a newline, space or quote
            if (starts_cell & (zero == ord("0")) & (digit >= ord("0")) & (digit <= ord("9"))).any():
                return True
        return False

    def _read_as_text(self, candidates: list[str]) -> tuple[dict[str, Any], Marks]:
        """The slow path: every cell as trimmed text, without the blank rows."""
        try:
            table = self._parse({}, ".")
        except pa.ArrowInvalid as error:
            raise self._malformed_row() or DataError(f"cannot read {self.path}: {error}") from None
        columns = [_trimmed(column) for column in table.columns]
        filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        named = {name: column.filter(filled) for name, column in zip(self.names, columns, strict=True)}
        return named, self._find_marks(named, candidates)

    def _parse(self, types: dict[str, Any], decimal: str) -> Any:
        delimiter = self.layout.delimiter
        block = max(2**20, 400 * self.body)  # must hold a whole row, and a long header suggests long rows

        def skip_if_blank(row: Any) -> str:
            return "error" if row.text.replace(delimiter, "").strip() else "skip"

        is_typed = bool(types)
        parse = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=self.has_quotes,
            invalid_row_handler=None if is_typed else skip_if_blank,
        )
        read = pyarrow.csv.ReadOptions(
            column_names=self.names,
            block_size=min(block if is_typed else 64 * block, 2**30),
            use_threads=is_typed,  # Arrow's threads must not hold a Python callback: see `arrow_file`
        )
        return pyarrow.csv.read_csv(
            arrow_file(memoryview(self.data)[self.body :]),
            read,
            parse,
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self.names, pa.string()) | types, null_values=[], decimal_point=decimal
            ),
        )

    def _malformed_row(self) -> DataError | None:
        """Return an error for the first row with the wrong number of cells or an unclosed quote, if there is one."""
        last = 0
        delimiter = self.layout.delimiter
        try:
            for row in parse_rows(self.data.decode(), delimiter, strict=True):
                last = row.number
                if row.number > self.layout.header.number and len(row.cells) != len(self.names):
                    return DataError(
                        f"{self.path}, row {row.number}, has {len(row.cells)} cells, and the header has "
                        f"{len(self.names)}: {delimiter.join(row.cells)[:80]!r}. Mend or remove the row, and quote "
                        f"cells that hold {delimiter!r}. If that is not the delimiter, give delimiter=."
                    )
        except csv.Error:
            problem = "has a quote that is not closed where its cell ends"
            return DataError(f"{self.path}, row {last + 1}, {problem}. Mend it.")
        return None


def _number_rows(path: Path, encoding: str | None, delimiter: str, header: Row, width: int, count: int) -> RowNumbers:
    """Number the `count` rows that were read from a CSV file. Training does not need it, so the file is read again."""
    first = (header.number or header.end) + 1
    with contextlib.suppress(OSError, DataError, *DAMAGED), notes_to(lambda _: None):
        data = as_utf8(read_bytes(path), encoding, path)
        lines = data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") + (not data.endswith((b"\n", b"\r")))
        if lines != header.end + count:
            rows = number_rows(data.decode(), delimiter, header, width)
            if len(rows.filled) == count:  # or else the file has changed
                return rows
    return RowNumbers(first, range(first, first + count))


def _column_names(names: list[str], path: Path) -> tuple[list[str], set[str]]:
    """Return a unique name for each column, and the names that were made up for columns without one."""
    filled = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if twice := [name for name, count in collections.Counter(filled).items() if count > 1]:
        raise DataError(f'{path} has two columns named "{twice[0]}". Rename one, or give the right row as header=.')
    return filled, {name for name, own in zip(filled, names, strict=True) if not own}


def _without_blank(columns: dict[str, Any], unnamed: Collection[str]) -> dict[str, Any]:
    """Leave out the columns that have neither a name nor a value."""

    def is_blank(column: Any) -> bool:
        return _is_text(column) and not pc.any(pc.not_equal(_distinct_texts(column), "")).as_py()

    return {name: column for name, column in columns.items() if not (name in unnamed and is_blank(column))}


def _is_text(column: Any) -> bool:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string())


def _distinct_texts(column: Any) -> Any:
    """Return all the texts that occur in a column. For a dictionary column that is far fewer than one a row."""
    if column.type != _DICTIONARY:
        return column
    return _trimmed(pa.chunked_array([chunk.dictionary for chunk in column.chunks]).combine_chunks())


def _trimmed(column: Any) -> Any:
    column = pc.utf8_trim_whitespace(column)
    if pc.any(pc.starts_with(column, '"')).as_py():
        return pc.replace_substring_regex(column, QUOTED.pattern, r"\1")
    return column
