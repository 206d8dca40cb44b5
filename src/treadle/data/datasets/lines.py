"""A file of text or JSON Lines as a dataset, read through an index of byte offsets."""

import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.core.errors import DataError, note, whole_number
from treadle.data.datasets.text import PathLike, as_path, binary_format, check_transform, find_encoding, read_error

_CHUNK = 4 * 2**20  # bytes read at a time while indexing
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LF, _CR, _SPACE = 10, 13, 32


class Lines(Dataset[Any]):
    """A text file with one example on each line: the line's text, or its JSON value. Only an index is kept in memory.

    Args:
        transform: A function that turns the text or JSON value into the example, such as a tokenizer.
        json: Whether to parse each line as JSON. By default, True if the name ends in .jsonl, .ndjson or .json.
        encoding: The text encoding. Needed only if the file is in neither UTF-8 nor UTF-16.
        keep_blank: Whether blank lines are examples too. Use it for files that are aligned line by line.
        max_line_bytes: A longer line is an error, because it suggests that the file is not made of lines.
    """

    def __init__(
        self,
        path: PathLike,
        transform: Callable[[Any], Any] | None = None,
        *,
        json: bool | None = None,
        encoding: str | None = None,
        keep_blank: bool = False,
        max_line_bytes: int = 64 * 2**20,
    ) -> None:
        self.path, self.transform = as_path(path), transform
        self.json = self.path.suffix.lower() in _JSON_SUFFIXES if json is None else json
        self._max_bytes = whole_number("max_line_bytes", max_line_bytes)
        check_transform(transform)
        self._checksum = 0
        try:
            self._stamp = self._size_and_mtime()
            with self.path.open("rb") as file:
                start = file.read(4096)
                if kind := binary_format(start):
                    raise DataError(f"{self.path} is {kind}, not text. Unpack it, or read it with treadle.data.Stream.")
                self._codec = find_encoding(start, encoding, is_partial=True)
                bom = "\ufeff".encode(self._codec) if self._codec.startswith("utf") else b""
                chunks = list(self._scan(file, len(bom) if start.startswith(bom) else 0))
        except OSError as error:
            raise read_error(self.path, error) from error
        if not any(has_text.any() for _, _, has_text in chunks):
            raise DataError(f"{self.path} has no lines with anything in them. Check the path.")
        starts, sizes, has_text = zip(*chunks, strict=True)
        kept = np.concatenate(has_text) | keep_blank
        self._starts = np.concatenate(starts)[kept]
        self._sizes = np.concatenate(sizes)[kept]
        blank = np.flatnonzero(~kept)
        self._before_blank = blank - np.arange(len(blank))  # for each dropped line, the number of examples above it
        if dropped := int(np.count_nonzero(self._before_blank < len(self))):  # not counting those at the end
            noun = "line" if dropped == 1 else "lines"
            note(f"{self.path.name}: left out {dropped:,} blank {noun}. keep_blank=True keeps them.")
        if self.json:
            [first] = self._read_lines([0])  # fails early on a file that is one JSON document over many lines
            if len(self) == 1 and isinstance(first, list) and self.path.suffix.lower() == ".json":
                remedy = "json.load gives a list, which is a dataset."
                raise DataError(f"{self.path} is one JSON array, not JSON Lines. {remedy}")

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        return Lines.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = range(len(self))  # indexing a range checks the bounds and resolves negative indices
        values = self._read_lines([positions[index] for index in indices])
        return values if self.transform is None else [self.transform(value) for value in values]

    def _fingerprint(self) -> dict[str, bytes]:
        return {"values": b"%d" % self._checksum}

    def _place_of(self, index: int) -> str:
        line = 1 + index + int(np.searchsorted(self._before_blank, index, side="right"))
        return f"{self.path}, line {line}"

    def _read_lines(self, indices: list[int]) -> list[Any]:
        """Read and parse some lines. Each call opens the file, so that workers never share a file handle."""
        try:
            with self.path.open("rb", buffering=0) as file:
                if self._size_and_mtime() != self._stamp:
                    raise DataError(f"{self.path} has changed since it was indexed. Make the Lines again.")
                return [self._read_line(file, index) for index in indices]
        except OSError as error:
            raise read_error(self.path, error) from error

    def _read_line(self, file: Any, index: int) -> Any:
        file.seek(self._starts[index])
        text = file.read(self._sizes[index]).decode(self._codec).removesuffix("\r").removeprefix("\ufeff")
        try:
            return json.loads(text) if self.json else text
        except (ValueError, RecursionError) as error:
            why = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
            raise DataError(
                f"{self._place_of(index)}, is not JSON: {why} in {text[:60]!r}. "
                "Give each line one whole value, or pass json=False for the text."
            ) from None

    def _scan(self, file: BinaryIO, offset: int) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]:
        """Index the file from `offset` on. Yields, for each chunk, its lines' offsets, sizes and which have text."""
        width = len("\n".encode(self._codec))  # bytes in a code unit: 1, 2 or 4
        unit = np.dtype(f"u{width}").newbyteorder(">" if self._codec.endswith("-be") else "<")
        file.seek(offset)
        rest = b""  # the unfinished last line of the previous chunk
        line = 1
        newline = None  # LF, or CR in a file without LF. The first chunk that has either decides
        while True:
            more = file.read(max(_CHUNK, min(len(rest), self._max_bytes) // 4 * 4))  # grows with a very long line
            if not (data := rest + more):
                return
            self._checksum = zlib.crc32(more, self._checksum)
            units = np.frombuffer(data, unit, len(data) // width)
            if newline is None and _LF in units:
                newline = _LF
            elif newline is None and _CR in (units[:-1] if more else units):  # a final CR may be half of a CRLF
                newline = _CR
            stops = np.flatnonzero(units == (newline or _LF))
            if not more and (not len(stops) or (stops[-1] + 1) * width < len(data)):
                stops = np.append(stops, len(units))  # the file ends without a newline
            starts = np.concatenate([[0], stops + 1])
            sizes = (np.append(stops, len(units)) - starts) * width  # the last is that of the unfinished line
            if sizes.max() > self._max_bytes:
                raise DataError(
                    f"{self.path}, line {line + int((sizes > self._max_bytes).argmax())}, is longer than "
                    f"{self._max_bytes:,} bytes. If the file is really made of such lines, raise max_line_bytes."
                )
            used = int(starts[-1]) * width
            if len(stops):
                self._check_text(data[:used] if more else data, line)
                has_text = np.logical_or.reduceat(np.append(units[: starts[-1]] > _SPACE, False), starts[:-1])
                yield offset + starts[:-1] * width, sizes[:-1].astype(np.min_scalar_type(self._max_bytes)), has_text
            rest = data[used:]
            offset += used
            line += len(stops)

    def _check_text(self, data: bytes, line: int) -> None:
        """Raise an error that names the line if `data`, which starts at `line`, is not text in the file's codec."""
        try:
            text = data.decode(self._codec)
            if "\0" not in text:
                return
            before, problem = text.partition("\0")[0], "has a zero byte, so it is not text, or not in"
        except UnicodeDecodeError as error:
            before, problem = data[: error.start].decode(self._codec, "replace"), "is not in"
        line += before.count("\n") or before.count("\r")
        raise DataError(
            f"{self.path}, line {line}, {problem} {self._codec}. Save the file as UTF-8, or give its encoding, "
            'such as encoding="cp1252".'
        )

    def _size_and_mtime(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns
