"""Helpers for the datasets that read files: checking arguments, finding a text encoding, and comparing names."""

import codecs
import math
import os
import unicodedata
from pathlib import Path

from treadle.core.errors import ConfigError, DataError

PathLike = str | os.PathLike[str]

_BINARY_FORMATS = {
    b"\x1f\x8b": "compressed with gzip",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2" for level in range(1, 10)},
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1\x15": "a Parquet file",
}


def as_path(path: object, name: str = "path") -> Path:
    """Return the argument `name` as an absolute path, which stays valid if the working directory changes."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise ConfigError(f"{name} must be a path, but is {path!r}.")
    return Path(path).expanduser().absolute()


def check_transform(transform: object, hint: str = "") -> None:
    if not (transform is None or callable(transform)):
        raise ConfigError(f"transform must be a function or None, but is {transform!r}.{hint}")


def read_error(path: Path, error: OSError) -> DataError:
    return DataError(f"cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def binary_format(start: bytes) -> str | None:
    """Describe a file that starts with the signature of a binary format, for an error message."""
    return next((name for magic, name in _BINARY_FORMATS.items() if start.startswith(magic)), None)


def find_encoding(data: bytes, given: str | None, code_pages: tuple[str, ...] = (), *, is_partial: bool = False) -> str:
    """Return the codec for `data`: that of its byte-order mark, else `given`, else a detected one, else UTF-8."""
    from charset_normalizer import CharsetMatch, from_bytes

    # The library's own ranking takes "0,£12" for UTF-16, some UTF-8 for a code page, and "£ £" in UTF-16 for the
    # other byte order. So `preference` comes before that ranking. And since almost any bytes are valid UTF-16, a file
    # without a mark is taken for it only if it has many zero bytes: one stray zero must not turn text into garbage.
    start = data[:4096]
    may_be_utf16 = start.count(0) > len(start) / 8

    def preference(match: CharsetMatch) -> tuple[bool, bool]:
        # UTF-16 is often valid UTF-8 too, but is then full of zero bytes, for which `chaos` rises to 1 or more.
        is_utf8 = match.encoding == "utf_8" and (not may_be_utf16 or match.chaos < 1)
        return is_utf8, may_be_utf16 and (str(match).isascii() or any(space in str(match) for space in "\n\r "))

    candidates = ["utf_8", "utf_16", "utf_32", *(("utf_16_le", "utf_16_be") if may_be_utf16 else code_pages)]
    sample = _whole_characters(data) if is_partial else data
    matches = from_bytes(sample, cp_isolation=candidates, preemptive_behaviour=False, threshold=math.inf)
    best = max(matches, key=preference, default=None)
    name = best.encoding if best and (best.bom or given is None) else given
    try:
        codec = codecs.lookup("utf-8" if name is None else name).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise ConfigError(f'encoding must name an encoding, such as "cp1252", but is {given!r}.') from None
    if codec in ("utf-16", "utf-32"):  # a line from the middle of a file has no mark to give its byte order
        return codec + ("-be" if data.startswith((b"\0", codecs.BOM_UTF16_BE)) else "-le")
    return codec


def _whole_characters(start: bytes) -> bytes:
    """Trim the start of a file to end after ASCII, so that it cuts no UTF-8, UTF-16 or UTF-32 character in two."""
    ends = range(len(start) // 2 * 2, 0, -4)
    return next((start[:end] for end in ends if start[end - 2 : end].isascii()), start)


def nfc(text: str) -> str:
    """Return `text` with each accented letter as one character. macOS file names store the accent separately."""
    return unicodedata.normalize("NFC", text)


def name_key(text: str) -> str:
    """Return a key under which names are equal if they differ only in case or spacing."""
    return " ".join(nfc(text).casefold().split())
