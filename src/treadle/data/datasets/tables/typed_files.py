"""Reading the formats whose cells have types, other than workbooks: Parquet, a folder of its parts, and JSON."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from treadle.core.errors import DataError, note
from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.contents import DAMAGED, arrow_file
from treadle.data.datasets.tables.layout import RowNumbers

_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')  # an object, or an array of them


class Typed(NamedTuple):
    """A file's columns as Arrow arrays. The fields after `columns` are those of `Cells`."""

    names: list[str]  # empty for a column without a name
    columns: list[Any]
    rows: RowNumbers
    parts: Sequence[tuple[int, str]] = ()
    why_empty: str = ""


def read_parquet(data: bytes) -> Typed:
    return _typed(_parquet_table(data))


def read_parquet_parts(folder: Path) -> Typed:
    """Read the Parquet files below a folder as one table, as Spark, Dask and pandas write them."""
    files = sorted(filter(_is_parquet, _visible_files(folder)), key=_natural_order)
    if not files:
        raise DataError(f"{folder} is a folder without Parquet files. Give the path of the table's own file.")
    tables = [_read_part(file, folder) for file in files]
    for file, table in zip(files, tables, strict=True):
        if differing := set(table.column_names) ^ set(tables[0].column_names):
            problem = f'only one has the column "{min(differing)}"'
            raise DataError(f"{files[0]} and {file} are not parts of one table: {problem}. Give a single file.")
    try:
        whole = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"the files in {folder} are not parts of one table: {error}. Give a single file.") from None
    if len(files) > 1:
        note(f"{folder.name}: {len(files):,} files, from {files[0].name} to {files[-1].name}, are read as one table.")
    firsts = np.cumsum([1, *map(len, tables[:-1])]).tolist()
    return _typed(whole)._replace(parts=list(zip(firsts, map(str, files), strict=True)))


def _visible_files(folder: Path) -> Iterator[Path]:
    """The files below a folder, without those that writers keep for themselves, such as `_metadata` and `.crc`."""
    for path in folder.iterdir():
        if not path.name.startswith((".", "_")) or "=" in path.name:
            yield from _visible_files(path) if path.is_dir() else [path]


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".parquet" or file.read(4) == b"PAR1"


def _natural_order(path: Path) -> list[str]:
    """A key that puts part-2 before part-10."""
    return [re.sub("[0-9]+", lambda digits: digits[0].zfill(20), part) for part in path.parts]


def _read_part(file: Path, folder: Path) -> Any:
    """Read one part. A folder above it that is named like `year=2024` gives it a column."""
    try:
        table = _parquet_table(file.read_bytes())
    except DAMAGED as error:
        raise DataError(f"{file} is damaged or cut short: {error}. Copy it again.") from error
    for level in file.parent.relative_to(folder).parts:
        name, is_key, value = map(unquote, level.partition("="))
        if is_key and name not in table.column_names:
            table = table.append_column(name, pa.repeat(value.replace("__HIVE_DEFAULT_PARTITION__", ""), len(table)))
    return table


def _parquet_table(data: bytes) -> Any:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(arrow_file(data)).read()
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}  # few functions take views
    columns = [column.cast(plain[column.type]) if column.type in plain else column for column in table.columns]
    return pa.table(columns, names=table.column_names)


def _typed(table: Any) -> Typed:
    names = ["" if name.startswith("__index_level_") else name.strip() for name in table.column_names]  # pandas' index
    return Typed(names, table.columns, RowNumbers(1, range(1, len(table) + 1)))


def is_json(data: bytes, path: Path) -> bool:
    is_named_so = {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes))
    return bool(_JSON_START.match(data) or (is_named_so and re.search(rb"(?m)^\s*[{\[]", data[:4096])))


def read_json(text: str, path: Path, decimal: str | None) -> Typed:
    """Read objects, one on each line or all in one array. A key that an object lacks is an empty cell."""
    if text.lstrip().startswith("["):
        records = dict(enumerate(_parse_json(text, path, 1), 1))
    else:
        lines = enumerate(re.split("\r*\n|\r", text), 1)
        records = {number: _parse_json(line, path, number) for number, line in lines if line.strip()}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise DataError(f"{path}, row {number}, is no JSON object: {record!r:.60}. Mend or remove it.")
    if len(records) == 1 and record and all(isinstance(value, list | dict) for value in record.values()):
        raise DataError(
            f'{path} has nested values, and no rows. Save an object for each row, as orient="records" does.'
        )
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    columns = [column_of([record.get(key) for record in records.values()], decimal) for key in keys]
    return Typed([key.strip() for key in keys], columns, RowNumbers(1, list(records)))


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        remedy = "Give each line one whole object, or put all objects in one array."
        raise DataError(f"{path}, line {line}, is not JSON: {getattr(error, 'msg', error)}. {remedy}") from None


def column_of(values: Sequence[Any], decimal: str | None) -> Any:
    """Return Python values as an Arrow column: of numbers if all are numbers or None, and otherwise of text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds & {list, dict}:
        return pa.chunked_array([pa.nulls(len(values), pa.list_(pa.null()) if list in kinds else pa.struct([]))])
    if kinds and kinds <= {int, float}:
        try:
            return pa.chunked_array([pa.array(values, pa.float64() if float in kinds else pa.int64())])
        except (OverflowError, pa.ArrowInvalid):
            pass  # whole numbers too long for either type keep their digits as text
    return pa.chunked_array([pa.array([_as_text(value, decimal) for value in values], pa.large_string())])


def _as_text(value: Any, decimal: str | None) -> str:
    if isinstance(value, float):
        return numerals.written(value, decimal)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else str(value).encode(errors="replace").decode()  # JSON allows half a surrogate pair
