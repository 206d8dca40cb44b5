"""Reading a CSV, TSV or Parquet file into Arrow columns of text or numbers."""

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
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.core.errors import DataError, missing_extra, note, notes_to
from treadle.data.datasets.tables.layout import QUOTED, FormatOptions, Layout, detect_layout, parse_rows
from treadle.data.datasets.text import binary_format, find_encoding, name_key, read_error

try:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv
except ImportError:
    raise missing_extra("pyarrow", "tables") from None

from treadle.data.datasets.tables import numerals

_DICTIONARY = pa.dictionary(pa.int32(), pa.string())
_SAMPLE_BYTES = 2**16  # the layout is detected from this much of the file, or more if rows are very long


@dataclass
class Cells:
    """A file's columns before they are interpreted, with what an error message needs to point at a cell."""

    path: Path
    columns: dict[str, Any]  # Arrow arrays
    row_number: Callable[[int], int]  # from an index into the columns to the row's number in the file
    decimal: str | None = "."  # None if nothing in the file shows it
    unnamed: Collection[str] = ()  # columns whose names were made up
    declared: Collection[str] = ()  # columns that a Parquet file stores as categorical
    ambiguous_marks: str = ""  # marks that could be a decimal mark or a thousands separator in this file

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def find(self, name: str) -> str | None:
        """Return the column called `name`, or else the only one that differs from it in case or spacing."""
        alike = [each for each in self.columns if name_key(each) == name_key(name)]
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

    def location(self, row: int, name: str) -> str:
        return f'{self.path}, row {self.row_number(row)}, column "{name}"'

    def error(self, row: int, name: str, message: str) -> DataError:
        return DataError(f"{self.location(row, name)}: {message}")


def read_cells(path: Path, options: FormatOptions, may_be_numeric: Callable[[str], bool]) -> Cells:
    """Read a table. Only columns that `may_be_numeric` are parsed as numbers or used to detect the decimal mark."""
    try:
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" and path.suffix.lower() not in (".csv", ".tsv")
        if is_parquet or path.suffix.lower() == ".parquet":
            return _read_parquet(path, options, may_be_numeric)
        data = _read_utf8(path, options.encoding)
    except (pa.ArrowException, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is damaged or cut short: {error}. Copy it again.") from error
    except OSError as error:
        raise read_error(path, error) from error
    return _CsvReader(path, data, options).read(may_be_numeric)


def _read_parquet(path: Path, options: FormatOptions, may_be_numeric: Callable[[str], bool]) -> Cells:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(_arrow_file(path.read_bytes())).read()
    if not table.num_rows:
        raise DataError(f"{path} has no rows. Check the file.")
    header = ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names]  # pandas' index
    names, unnamed = _column_names(header, path)
    columns = dict(zip(names, table.columns, strict=True))
    declared = [name for name in names if pa.types.is_dictionary(columns[name].type)]
    cells = Cells(path, columns, functools.partial(operator.add, 1), unnamed=unnamed, declared=declared)
    textual = [name for name in names if cells.is_text(name) and name not in declared and may_be_numeric(name)]
    decimal = options.decimal or numerals.decimal_mark(map(cells.text, textual))
    return replace(cells, decimal=decimal, ambiguous_marks="" if decimal else ",.")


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
        columns, decimal = self._read_typed(candidates)
        if columns is None:
            columns = self._read_as_text()
            decimal = self.options.decimal or numerals.decimal_mark(columns[name] for name in candidates)
        # An unclosed quote swallows the rows below it, so a line break in a cell calls for a strict check.
        texts = map(_distinct_texts, filter(_is_text, columns.values())) if self.has_quotes else ()
        if any(numerals.matches(text, "[\r\n]").any() for text in texts) and (error := self._malformed_row()):
            raise error
        for name in self.unnamed:
            if _is_text(columns[name]) and not pc.any(pc.not_equal(_distinct_texts(columns[name]), "")).as_py():
                del columns[name]
        if layout.title:
            note(f"{path.name}: the header is in row {layout.header.number}. The rows above it are left out.")
        marks = "," if layout.delimiter == "," else ",."  # between commas, a point is a decimal point
        row_number = functools.partial(_row_number, path, self.options.encoding, layout.delimiter, layout.header.end)
        return Cells(path, columns, row_number, decimal, self.unnamed, ambiguous_marks="" if decimal else marks)

    def _read_typed(self, candidates: list[str]) -> tuple[dict[str, Any] | None, str | None]:
        """The fast path, in which Arrow parses numbers. Returns the columns and decimal mark, or Nones if it fails."""
        rows = [row.cells for row in self.layout.sample if len(row.cells) == len(self.names)]
        sample = {name: pa.array([row[k] for row in rows], pa.string()) for k, name in enumerate(self.names)}
        decimal = self.options.decimal or numerals.decimal_mark(sample[name] for name in candidates)
        plain = re.compile(numerals.pattern(decimal, grouped=False) if decimal else "-?[0-9]+")
        numeric = [name for name in candidates if all(map(plain.fullmatch, sample[name].to_pylist()))]
        numeric = [name for name in numeric if not numerals.matches(sample[name], "^0[0-9]+$").any()]
        whole = [name for name in numeric if numerals.matches(sample[name], "^-?[0-9]+$").all()]
        if whole and self._has_leading_zero():  # Arrow would turn the code 01234 into a number
            numeric = [name for name in numeric if name not in whole]
        reads_hexadecimal = not decimal and (b"0x" in self.data or b"0X" in self.data)  # Arrow takes 0x10 for 16
        if not rows or not numeric or reads_hexadecimal:
            return None, None
        types = dict.fromkeys(self.names, _DICTIONARY) | dict.fromkeys(numeric, pa.float64() if decimal else pa.int64())
        try:
            table = self._parse(types, decimal or ".")
        except pa.ArrowInvalid:
            return None, None
        columns = dict(zip(self.names, table.columns, strict=True))
        texts = (_distinct_texts(columns[name]) for name in candidates if name not in numeric)
        return columns, decimal or numerals.decimal_mark(texts)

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

    def _read_as_text(self) -> dict[str, Any]:
        """The slow path: every cell as trimmed text, without the blank rows."""
        try:
            table = self._parse({}, ".")
        except pa.ArrowInvalid as error:
            raise self._malformed_row() or DataError(f"cannot read {self.path}: {error}") from None
        columns = [_trimmed(column) for column in table.columns]
        filled = functools.reduce(pc.or_, (pc.not_equal(column, "") for column in columns))
        return {name: column.filter(filled) for name, column in zip(self.names, columns, strict=True)}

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
            use_threads=is_typed,  # Arrow's threads must not hold a Python callback: see `_arrow_file`
        )
        return pyarrow.csv.read_csv(
            _arrow_file(memoryview(self.data)[self.body :]),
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


def _arrow_file(data: bytes | memoryview) -> Any:
    """Return a file on a copy of `data` in Arrow's own memory.

    Arrow's threads may drop their input after a read has returned. Dropping a Python object takes the GIL, and a
    thread that asks for it while the interpreter exits aborts the process.
    """
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)


def _row_number(path: Path, encoding: str | None, delimiter: str, header_end: int, row: int) -> int:
    """Return the number in the file of the data row `row`. Only messages need it, so it reads the file again."""
    with contextlib.suppress(OSError, DataError), notes_to(lambda _: None):
        rows = parse_rows(_read_utf8(path, encoding).decode(), delimiter)
        return next(itertools.islice((each.number for each in rows if each.end > header_end), row, None), row + 1)
    return header_end + row + 1


def _read_utf8(path: Path, given: str | None) -> bytes:
    """Return a text file, gzipped or not, as UTF-8 without a byte-order mark, which is what Arrow parses."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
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
            remedy = "Save it as UTF-8, or give its encoding=."
            raise DataError(f"{path}, line {line}, is not in {codec}. {remedy}") from None
    if b"\0" in data[:_SAMPLE_BYTES]:
        raise DataError(f"{path} is not text. Save the table as CSV, TSV or Parquet, or give its encoding=.")
    return data.removesuffix(b"\x1a")  # the end-of-file mark of DOS programs


def _column_names(names: list[str], path: Path) -> tuple[list[str], list[str]]:
    """Return a unique name for each column, and the names that were made up for columns without one."""
    filled = [name or f"column {number}" for number, name in enumerate(names, 1)]
    if len(set(filled)) < len(filled):
        twice = next(name for name in filled if filled.count(name) > 1)
        raise DataError(f'{path} has two columns named "{twice}". Rename one, or give the right row as header=.')
    return filled, [name for name, own in zip(filled, names, strict=True) if not own]


def _is_text(column: Any) -> bool:
    return getattr(column.type, "value_type", column.type) in (pa.string(), pa.large_string())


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
