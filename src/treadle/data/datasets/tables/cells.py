"""A CSV, TSV or Parquet file as named columns of text or numbers, which know where in the file each cell was."""

import contextlib
import csv
import difflib
import functools
import gzip
import itertools
import operator
import re
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core.errors import DataError, missing_extra, note, notes_to
from treadle.data.datasets.tables.layout import Hints, Layout, layout_of, rows_of
from treadle.data.datasets.text import binary_format, find_encoding, name_key, read_error

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
except ImportError:
    raise missing_extra("pyarrow", "tables") from None

from treadle.data.datasets.tables import numerals

_PADDED = re.compile("0[0-9]+")
_TEXT = pa.dictionary(pa.int32(), pa.string())
_START = 2**16  # bytes from which the layout is judged, unless rows are very long


@dataclass
class Cells:
    path: Path
    columns: dict[str, Any]  # Arrow's
    row_number: Callable[[int], int]
    decimal: str | None = "."  # None if nothing in the file shows it
    unnamed: Collection[str] = ()
    declared: Collection[str] = ()  # columns that the file itself says are categories
    doubtful_marks: str = ""  # those in which a cell like 1.234 could be read in two ways

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def find(self, name: str) -> str | None:
        """The column that a user means by a name."""
        alike = [each for each in self.columns if name_key(each) == name_key(name)]
        return name if name in self.columns else alike[0] if len(alike) == 1 else None

    def named(self, name: str) -> str:
        if (found := self.find(name)) is None:
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f'Did you mean "{close[0]}"?' if close else f"It has {self.names[:30]}."
            raise DataError(f'{self.path} has no column "{name}". {hint}')
        return found

    def is_text(self, name: str) -> bool:
        kind = self.columns[name].type
        return getattr(kind, "value_type", kind) in (pa.string(), pa.large_string())

    def cell(self, row: int, name: str) -> str:
        return str(self.text(name, slice(row, row + 1))[0].as_py())

    def text(self, name: str, rows: slice = slice(None)) -> Any:
        """A column as text, in which a missing value is empty."""
        column = self.columns[name][rows]
        try:
            if pa.types.is_floating(column.type):
                column = pc.if_else(pc.is_nan(column), None, column)
            return _trimmed(pc.fill_null(pc.cast(column, pa.string()), ""))
        except pa.ArrowException:
            kind = self.columns[name].type
            raise DataError(f'{self.path}: column "{name}" holds {kind}, not numbers or text. Exclude it.') from None

    def distinct(self, name: str) -> tuple[Any, Any]:
        """The texts in a column, not many times each, and which of them each row has."""
        column = self.columns[name]
        if column.type != _TEXT or name in self.declared:
            column = self.text(name).dictionary_encode()
        encoded = column.combine_chunks()
        return _trimmed(encoded.dictionary), encoded.indices.to_numpy()

    def place(self, row: int, name: str) -> str:
        return f'{self.path}, row {self.row_number(row)}, column "{name}"'


def read_cells(path: Path, hints: Hints, may_be_numbers: Callable[[str], bool]) -> Cells:
    """Read a table. Only the columns that `may_be_numbers` are converted, or have a say in the decimal mark."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv")
        if is_parquet or path.suffix.lower() == ".parquet":
            return _parquet(path, hints, may_be_numbers)
        data = _bytes_of(path)
    except (pa.ArrowException, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is damaged or cut short: {error}. Copy it again.") from error
    except OSError as error:
        raise read_error(path, error) from error
    return _Delimited(path, _in_utf8(data, hints.encoding, path), hints).cells(may_be_numbers)


def _bytes_of(path: Path) -> bytes:
    data = path.read_bytes()
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def _parquet(path: Path, hints: Hints, may_be_numbers: Callable[[str], bool]) -> Cells:
    import pyarrow.parquet

    with path.open("rb") as file:
        table = pyarrow.parquet.ParquetFile(file).read()
    if not table.num_rows:
        raise DataError(f"{path} has no rows. Check the file.")
    names, unnamed = _named(
        ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names], path
    )
    columns = dict(zip(names, table.columns, strict=True))
    declared = [name for name in names if pa.types.is_dictionary(columns[name].type)]
    cells = Cells(path, columns, functools.partial(operator.add, 1), unnamed=unnamed, declared=declared)
    written = [name for name in names if cells.is_text(name) and name not in declared and may_be_numbers(name)]
    cells.decimal = hints.decimal or numerals.decimal_mark(map(cells.text, written))
    cells.doubtful_marks = "" if cells.decimal else ",."
    return cells


class _Delimited:
    def __init__(self, path: Path, data: bytes, hints: Hints) -> None:
        self.path, self.data, self.hints = path, data, hints
        size = max(_START, 40 * (data.find(b"\n", _START) - data.rfind(b"\n", 0, _START)))  # forty rows at least
        start = data if len(data) <= size else data[: max(data.rfind(b"\n", 0, size), data.rfind(b"\r", 0, size))]
        self.layout: Layout = layout_of(start.decode(errors="replace"), hints, path)
        self.body = sum(map(len, start.splitlines(keepends=True)[: self.layout.header.end]))
        self.has_quotes = data.find(b'"', self.body) >= 0
        # Some programs end each row, or only the header, with a delimiter.
        names, width = self.layout.names, len(self.layout.sample[0].cells)
        if not any(names[width:]) and not any(any(row.cells[len(names) :]) for row in self.layout.sample):
            names = [*names, *[""] * width][:width]
        self.names, self.unnamed = _named(names, path)

    def cells(self, may_be_numbers: Callable[[str], bool]) -> Cells:
        path, layout = self.path, self.layout
        voters = list(filter(may_be_numbers, self.names))
        columns, decimal = self._quickly(voters)
        if columns is None:
            columns = self._as_text()
            decimal = self.hints.decimal or numerals.decimal_mark(columns[name] for name in voters)
        self._check_quotes(columns)
        for name in self.unnamed:
            if _is_text(columns[name]) and not pc.any(pc.not_equal(_texts_in(columns[name]), "")).as_py():
                del columns[name]
        if layout.title:
            note(f"{path.name}: the header is in row {layout.header.number}. The rows above it are left out.")
        doubtful = "" if decimal else "," if layout.delimiter == "," else ",."
        row_number = functools.partial(_row_number, path, self.hints.encoding, layout.delimiter, layout.header.end)
        return Cells(path, columns, row_number, decimal, self.unnamed, doubtful_marks=doubtful)

    def _quickly(self, voters: list[str]) -> tuple[dict[str, Any] | None, str | None]:
        """Have Arrow convert the columns that start as plain numbers. None if the file is not clean all through."""
        rows = [row.cells for row in self.layout.sample if len(row.cells) == len(self.names)]
        sample = {name: pa.array([row[k] for row in rows], pa.string()) for k, name in enumerate(self.names)}
        decimal = self.hints.decimal or numerals.decimal_mark(sample[name] for name in voters)
        plain = re.compile(numerals.pattern(decimal, grouped=False) if decimal else "-?[0-9]+")
        numeric = [
            name
            for k, name in enumerate(self.names)
            if name in voters and all(plain.fullmatch(row[k]) and not _PADDED.fullmatch(row[k]) for row in rows)
        ]
        whole = [name for name in numeric if numerals.matches(sample[name], "^-?[0-9]+$").all()]
        if whole and self._has_padded_cell():  # which Arrow would read as a number
            numeric = [name for name in numeric if name not in whole]
        reads_hexadecimal = not decimal and (b"0x" in self.data or b"0X" in self.data)  # as Arrow's integers do
        if not rows or not numeric or reads_hexadecimal:
            return None, None
        try:
            number = pa.float64() if decimal else pa.int64()
            table = self._parsed({name: number if name in numeric else _TEXT for name in self.names}, decimal or ".")
        except pa.ArrowInvalid:
            return None, None
        columns = dict(zip(self.names, table.columns, strict=True))
        return columns, decimal or numerals.decimal_mark(_texts_in(columns[k]) for k in voters if k not in numeric)

    def _has_padded_cell(self) -> bool:
        """Whether any cell starts with a zero and another digit. A regular expression would take longer than Arrow."""
        data, delimiter = np.frombuffer(self.data, np.uint8), ord(self.layout.delimiter)
        for first in range(max(self.body - 1, 0), len(data), 2**17):
            part = data[first : first + 2**17 + 2]
            starts = (part[:-2] == delimiter) | (part[:-2] <= ord('"'))  # a line end, a space or a quote
            if (starts & (part[1:-1] == ord("0")) & (part[2:] - np.uint8(ord("0")) < 10)).any():
                return True
        return False

    def _as_text(self) -> dict[str, Any]:
        try:
            table = self._parsed({}, ".")
        except pa.ArrowInvalid as error:
            raise self._ragged() or DataError(f"cannot read {self.path}: {error}") from None
        columns = [_trimmed(column) for column in table.columns]
        filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        return {name: column.filter(filled) for name, column in zip(self.names, columns, strict=True)}

    def _parsed(self, types: dict[str, Any], decimal: str) -> Any:
        delimiter, block = self.layout.delimiter, max(2**20, 400 * self.body)
        parse = pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=self.has_quotes)
        if not types:  # a call into Python keeps the quick reading to itself
            parse.invalid_row_handler = lambda row: "error" if row.text.replace(delimiter, "").strip() else "skip"
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(self.data).slice(self.body)),
            pyarrow.csv.ReadOptions(column_names=self.names, block_size=min(block if types else 64 * block, 2**30)),
            parse,
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self.names, pa.string()) | types, null_values=[], decimal_point=decimal
            ),
        )

    def _check_quotes(self, columns: dict[str, Any]) -> None:
        """A quote that is never closed takes the rows below it into one cell."""
        texts = map(_texts_in, filter(_is_text, columns.values())) if self.has_quotes else ()
        if any(pc.any(pc.match_substring_regex(text, "[\r\n]")).as_py() for text in texts) and (
            error := self._ragged()
        ):
            raise error

    def _ragged(self) -> DataError | None:
        last, delimiter = 0, self.layout.delimiter
        try:
            for row in rows_of(self.data.decode(), delimiter, strict=True):
                last = row.number
                if row.number > self.layout.header.number and len(row.cells) != len(self.names):
                    return DataError(
                        f"{self.path}, row {row.number}, has {len(row.cells)} cells, and the header has "
                        f"{len(self.names)}: {delimiter.join(row.cells)[:80]!r}. Mend or remove the row, and quote "
                        f"cells that hold {delimiter!r}. If that is not the delimiter, give delimiter=."
                    )
        except csv.Error:
            return DataError(
                f"{self.path}, row {last + 1}, has a quote that is not closed where its cell ends. Mend it."
            )
        return None


def _row_number(path: Path, encoding: str | None, delimiter: str, header_end: int, row: int) -> int:
    """Only messages need it, so the file is read again for it."""
    with contextlib.suppress(OSError, DataError), notes_to(lambda _: None):
        rows = rows_of(_in_utf8(_bytes_of(path), encoding, path).decode(), delimiter)
        return next(itertools.islice((each.number for each in rows if each.end > header_end), row, None), row + 1)
    return header_end + row + 1


def _in_utf8(data: bytes, given: str | None, path: Path) -> bytes:
    """Convert a file's bytes to UTF-8 without a byte-order mark, which is what Arrow parses."""
    if kind := binary_format(data):
        raise DataError(f"{path} is {kind}. Save the table as CSV, TSV or Parquet.")
    codec = find_encoding(data, given, code_pages=("cp1252",))
    if codec == "cp1252" and given is None:
        note(f"{path.name} is not in UTF-8, so it is read as Windows-1252. If its names look wrong, give encoding=.")
    if codec != "utf-8" or not data.isascii():
        try:
            data = data.decode(codec).lstrip("\ufeff").encode()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise DataError(
                f"{path}, line {line}, is not in {codec}. Save it as UTF-8, or give its encoding=."
            ) from None
    if b"\0" in data[:_START]:
        raise DataError(f"{path} is not text. Save the table as CSV, TSV or Parquet, or give its encoding=.")
    return data.removesuffix(b"\x1a")  # the end-of-file mark of DOS programs


def _named(names: list[str], path: Path) -> tuple[list[str], list[str]]:
    """A name for each column, and those of them that had to be made up."""
    filled = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if len(set(filled)) < len(filled):
        twice = next(name for name in filled if filled.count(name) > 1)
        raise DataError(f'{path} has two columns named "{twice}". Rename one, or give the right row as header=.')
    return filled, [name for name, own in zip(filled, names, strict=True) if not own]


def _is_text(column: Any) -> bool:
    return column.type in (pa.string(), _TEXT)


def _texts_in(column: Any) -> Any:
    """Every text that a column has, though not row by row."""
    return (
        _trimmed(pa.chunked_array([chunk.dictionary for chunk in column.chunks]).combine_chunks())
        if column.type == _TEXT
        else column
    )


def _trimmed(column: Any) -> Any:
    column = pc.utf8_trim_whitespace(column)
    if pc.any(pc.starts_with(column, '"')).as_py():  # quotes after a space were not seen as quotes
        return pc.replace_substring_regex(column, '^"\\s*([^"]*?)\\s*"$', "\\1")
    return column
