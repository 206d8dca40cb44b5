"""What all readers of text files share: finding the file, and telling what its bytes are."""

import codecs
import os
import unicodedata
from pathlib import Path

from treadle.core.errors import ConfigError, DataError

PathLike = str | os.PathLike[str]

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY = {
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1\x15": "a Parquet file",
}


def as_path(path: object, name: str = "path") -> Path:
    """A user's path, which will still be right after a change of directory."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ConfigError(f"{name} must be a path, but is {path!r}.")
    return Path(path).expanduser().absolute()


def unreadable(path: Path, error: OSError) -> DataError:
    return DataError(f"cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def binary_kind(start: bytes) -> str | None:
    """What a file is that begins with these bytes, if it is known not to be text."""
    return next((kind for magic, kind in _BINARY.items() if start.startswith(magic)), None)


def encoding_of_text(start: bytes, given: str | None) -> tuple[str, int]:
    """The encoding of a file that begins with these bytes, and the length of its byte-order mark."""
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding, len(mark)
    try:
        name = None if given is None else codecs.lookup(given).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise ConfigError(f'encoding must name an encoding, such as "cp1252", but is {given!r}.') from None
    even, odd = start[0:4096:2].count(0), start[1:4096:2].count(0)
    if name in ("utf-16", "utf-32"):
        return name + ("-be" if start[:1] == b"\0" else "-le"), 0
    if name is None and max(even, odd) > min(len(start), 4096) / 8 > min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le", 0
    return name or "utf-8", 0


def composed(text: str) -> str:
    """Text with accents as single characters. macOS stores them apart."""
    return unicodedata.normalize("NFC", text)


def folded(text: str) -> str:
    """A name as people mean it: without regard to case, or to the spaces in and round it."""
    return " ".join(composed(text).casefold().split())
