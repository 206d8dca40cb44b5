"""A table's file as bytes: decompressed, and if it is text, in UTF-8."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import pyarrow as pa

from treadle.core.errors import DataError, note
from treadle.data.datasets.text import binary_format, find_encoding

DAMAGED = (pa.ArrowException, EOFError, zlib.error, lzma.LZMAError)  # what a broken file raises
WORKBOOK, ZIP = "a workbook", "a workbook or a zip archive"

_MARKUP = re.compile(rb"(?i)\s*<(\?xml|!doctype|html|table)[\s>]")  # some programs export these under the name .xls
_REMEDY = "Save the table as CSV, Parquet, JSON Lines or a workbook"


def read_bytes(path: Path) -> bytes:
    """Return a file's bytes, or if it is compressed, those of the file inside."""
    data = path.read_bytes()
    kind = binary_format(data)
    if kind == ZIP:
        try:
            return _unzipped(data, path)
        except zipfile.BadZipFile:
            raise DataError(f"{path} is {ZIP}, but is damaged or cut short. Copy it again.") from None
    decompress = {
        "compressed with gzip": gzip.decompress,
        "compressed with bzip2": bz2.decompress,
        "compressed with xz": lzma.decompress,
        "compressed with zstd": _decompress_zstd,
    }.get(kind or "")
    try:
        return data if decompress is None else decompress(data)
    except (OSError, ValueError) as error:  # how some of these report damage
        raise EOFError(error) from error


def _decompress_zstd(data: bytes) -> bytes:
    return bytes(pa.input_stream(pa.py_buffer(data), compression="zstd").read())


def _unzipped(data: bytes, path: Path) -> bytes:
    """Return the only file in a zip archive. A workbook is a zip archive too, and stays as it is."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        if {"[Content_Types].xml", "mimetype"} & set(names):
            return data
        names = [name for name in names if not Path(name).name.startswith(".")]  # macOS adds such files
        if len(names) != 1:
            raise DataError(f"{path} is a zip archive of {len(names)} files, {names[:5]}. Unpack it, and give one.")
        try:
            return archive.read(names[0])
        except RuntimeError as error:  # a password, or a method that Python lacks
            raise DataError(f"cannot unpack {path}: {error}. Unpack it with another program.") from error


def as_utf8(data: bytes, given: str | None, path: Path) -> bytes:
    """Return text as UTF-8 without a byte-order mark, which is what Arrow parses."""
    if kind := binary_format(data):
        raise DataError(f"{path} is {kind}. {_REMEDY}.")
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
    if b"\0" in data[: 2**16]:
        raise DataError(f"{path} is not text. {_REMEDY}, or give its encoding=.")
    if _MARKUP.match(data):
        raise DataError(f"{path} is HTML or XML. Open it in a spreadsheet. {_REMEDY}.")
    return data.removesuffix(b"\x1a")  # the end-of-file mark of DOS programs


def arrow_file(data: bytes | memoryview) -> Any:
    """Return a file on a copy of `data` in Arrow's own memory.

    Arrow's threads may drop their input after a read has returned. Dropping a Python object takes the GIL, and a
    thread that asks for it while the interpreter exits aborts the process.
    """
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    return pa.BufferReader(buffer)
