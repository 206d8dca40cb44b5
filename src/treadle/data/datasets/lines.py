"""A file of text or JSON Lines as a dataset, through an index of where each line is."""

import json
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.core.errors import ConfigError, DataError, note, whole_number
from treadle.data.datasets.text import PathLike, as_path, binary_kind, encoding_of_text, unreadable

_CHUNK = 4 * 2**20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LF, _CR, _SPACE = 10, 13, 32


class Lines(Dataset[Any]):
    """One example a line: its text without the line end, or what it holds as JSON. Only the index is in memory.

    Args:
        transform: A function from that to the example, such as a tokenizer.
        json: Whether lines are JSON. By default, if the name ends in .jsonl, .ndjson or .json.
        encoding: Needed only if the file is in neither UTF-8 nor UTF-16.
        keep_blank: Whether a blank line is an example, as it must be in files that are aligned line by line.
        max_line_bytes: A longer line is refused, as the sign of a file that is not made of lines.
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
        self._most = whole_number("max_line_bytes", max_line_bytes)
        if not (transform is None or callable(transform)):
            raise ConfigError(f"transform must be a function or None, but is {transform!r}.")
        try:
            self._stamp = self._stamp_now()
            with self.path.open("rb") as file:
                start = file.read(4096)
                if kind := binary_kind(start):
                    raise DataError(f"{self.path} is {kind}, not text. Unpack it, or read it with treadle.data.Stream.")
                self._encoding, mark = encoding_of_text(start, encoding)
                self._checksum = 0
                parts = list(self._scan(file, mark))
        except OSError as error:
            raise unreadable(self.path, error) from error
        if not any(filled.any() for *_, filled in parts):
            raise DataError(f"{self.path} has no lines with anything in them. Check the path.")
        kept = np.concatenate([filled | keep_blank for *_, filled in parts])
        self._starts, self._sizes = (np.concatenate([part[k] for part in parts])[kept] for k in (0, 1))
        blank = np.flatnonzero(~kept)
        self._before_blank = blank - np.arange(len(blank))  # the examples above each blank line
        if inner := int(np.count_nonzero(self._before_blank < len(self))):
            note(f"{self.path.name}: left out {inner:,} blank line{'s' * (inner > 1)}. keep_blank=True keeps them.")
        if self.json:
            self._check_json()

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        return Lines.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        values = self._values([range(len(self))[operator.index(index)] for index in indices])
        return values if self.transform is None else [self.transform(value) for value in values]

    def _fingerprint(self) -> dict[str, bytes]:
        return {"values": b"%d" % self._checksum}

    def _values(self, indices: list[int]) -> list[Any]:
        """The file is opened for each call, so that there is no handle for workers to share."""
        try:
            with self.path.open("rb", buffering=0) as file:
                if self._stamp_now() != self._stamp:
                    raise DataError(f"{self.path} has changed since it was indexed. Make the Lines again.")
                return [self._value(file, index) for index in indices]
        except OSError as error:
            raise unreadable(self.path, error) from error

    def _value(self, file: Any, index: int) -> Any:
        file.seek(self._starts[index])
        text = file.read(self._sizes[index]).decode(self._encoding).removesuffix("\r").removeprefix("\ufeff")
        try:
            return json.loads(text) if self.json else text
        except (ValueError, RecursionError) as error:
            line = 1 + index + int(np.searchsorted(self._before_blank, index, side="right"))
            why = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")
            raise DataError(
                f"{self.path}, line {line}, is not JSON: {why} in {text[:60]!r}. "
                "Give each line one whole value, or pass json=False for the text."
            ) from None

    def _check_json(self) -> None:
        """A document that is one array would fail on every line, or pass as one example."""
        [first] = self._values([0])
        if len(self) == 1 and isinstance(first, list) and self.path.suffix.lower() == ".json":
            raise DataError(
                f"{self.path} is one JSON array, not JSON Lines. json.load gives a list, which is a dataset."
            )

    def _scan(self, file: BinaryIO, offset: int) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any]]]:
        """For each stretch of whole lines: their starts, their sizes, and which have more than white space."""
        width = len("\n".encode(self._encoding))
        unit = np.dtype(f"{'>' if self._encoding.endswith('-be') else '<'}u{width}")
        file.seek(offset)
        rest, line, end = b"", 1, None
        while data := rest + (more := file.read(max(_CHUNK, min(len(rest), self._most) // 4 * 4))):
            self._checksum = zlib.crc32(more, self._checksum)
            units = np.frombuffer(data, unit, len(data) // width)
            end = end or (_LF if _LF in units else _CR if _CR in units[: -1 if more else None] else None)
            stops = np.flatnonzero(units == (end or _LF))
            if not more and (not len(stops) or (stops[-1] + 1) * width < len(data)):
                stops = np.append(stops, len(units))  # the last line has no end
            starts = np.concatenate([[0], stops + 1])
            sizes = (np.append(stops, len(units)) - starts) * width
            if sizes.max() > self._most:
                raise DataError(
                    f"{self.path}, line {line + int((sizes > self._most).argmax())}, is longer than {self._most:,} "
                    "bytes. If the file is really made of such lines, raise max_line_bytes."
                )
            used = int(starts[-1]) * width
            if len(stops):
                self._check_text(data[: used if more else None], line)
                filled = np.logical_or.reduceat(np.append(units[: starts[-1]] > _SPACE, False), starts[:-1])
                yield offset + starts[:-1] * width, sizes[:-1].astype(np.min_scalar_type(self._most)), filled
            rest, offset, line = data[used:], offset + used, line + len(stops)

    def _check_text(self, data: bytes, line: int) -> None:
        try:
            text = data.decode(self._encoding)
            if "\0" not in text:
                return
            before, problem = text.partition("\0")[0], "has a zero byte, so it is not text, or not in"
        except UnicodeDecodeError as error:
            before, problem = data[: error.start].decode(self._encoding, "replace"), "is not in"
        line += before.count("\n") or before.count("\r")
        raise DataError(
            f"{self.path}, line {line}, {problem} {self._encoding}. Save the file as UTF-8, or give its encoding, "
            'such as encoding="cp1252".'
        )

    def _stamp_now(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns
