"""A pack as a dataset: memory-mapped columns, read a batch at a time."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.core.errors import ConfigError, DataError
from treadle.data.datasets.arrays import as_rows
from treadle.data.datasets.gather import Gather, Rows, copied
from treadle.data.datasets.packs.format import put_together, read_manifest
from treadle.data.datasets.text import PathLike, as_path

_AGAIN = "Copy the pack again, or make it again with treadle.data.pack."


class Packed(Dataset[Any]):
    """The examples that `pack` wrote. Arrays and lists of numbers come back as tensors.

    Args:
        transform: A function of each example, for what is random. A Loader's `batch_transform` is far quicker.
        verify: Whether to read every byte now and check it. The sizes of the files are always checked.
    """

    def __init__(self, path: PathLike, transform: Callable[[Any], Any] | None = None, *, verify: bool = False) -> None:
        if not (transform is None or callable(transform)):
            raise ConfigError(f"transform must be a function or None, but is {transform!r}.")
        self.path, self.transform = as_path(path), transform
        self._manifest = read_manifest(self.path)
        self._encoding = self._manifest.get("encoding")
        self._open(verify)

    @property
    def classes(self) -> list[str] | None:
        """The source's classes, if it had any."""
        return (self._encoding or {}).get("classes")

    @property
    def labels(self) -> NDArray[Any] | None:
        """The second field of `(input, label)` examples, if it is a whole number."""
        values = self._columns[-1].values
        is_label = self._manifest["structure"] == [None, None] and values.shape == (len(self),)
        return np.asarray(values) if is_label and values.dtype.kind in "iub" and self._columns[-1].is_fixed else None

    def __len__(self) -> int:
        return int(self._manifest["length"])

    def __getitem__(self, index: int) -> Any:
        return Packed.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows, structure = as_rows(indices, len(self)), self._manifest["structure"]
        fields = zip(*(column.each(rows) for column in self._columns), strict=True)
        examples = [put_together(structure, iter(values)) for values in fields]
        return examples if self.transform is None else [self.transform(example) for example in examples]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": None}  # a worker maps the files for itself

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if read_manifest(self.path)["files"] != self._manifest["files"]:
            raise DataError(f"{self.path} has been packed again since it was opened. Open it again.")
        self._open(verify=False)

    def _whole_batches(self) -> Callable[[Rows], Any] | None:
        if self.transform is None and all(each.is_fixed or each.kind in ("text", "bytes") for each in self._columns):
            return self._batch
        return None

    def _batch(self, rows: Rows) -> Any:
        fields = (column.stacked(rows) if column.is_fixed else column.each(rows) for column in self._columns)
        return put_together(self._manifest["structure"], fields, list)

    def _fingerprint(self) -> dict[str, bytes]:
        return {"values": repr(self._manifest["files"]).encode()}

    def _open(self, verify: bool) -> None:
        try:
            arrays = {name: _mapped(self.path / name, facts, verify) for name, facts in self._manifest["files"].items()}
            self._columns = [_Column(column, arrays, len(self)) for column in self._manifest["columns"]]
        except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
            raise DataError(f"the pack {self.path} is damaged: {error}. {_AGAIN}") from error


class _Column:
    def __init__(self, described: dict[str, Any], arrays: dict[str, NDArray[Any]], length: int) -> None:
        self.kind, self.values = described["kind"], arrays[described["values"]]
        self.is_fixed = "offsets" not in described
        if self.is_fixed:
            self._gather, rows = Gather(self.values), len(self.values)
        else:
            self.offsets, self.shapes = arrays[described["offsets"]], arrays.get(described.get("shapes", ""))
            rows = len(self.offsets) - 1
        if rows != length:
            raise ValueError(f"{described['values']} has {rows} rows, not {length}")

    def stacked(self, rows: Rows) -> torch.Tensor:
        tensor = self._gather(rows)
        return tensor.view(torch.bfloat16) if self.kind == "bfloat16" else tensor

    def each(self, rows: Rows) -> list[Any]:
        if self.is_fixed:
            return self.values[rows].tolist() if self.kind == "number" else list(self.stacked(rows))
        starts, stops = self.offsets[rows].tolist(), self.offsets[rows + 1].tolist()
        parts = [self.values[start:stop] for start, stop in zip(starts, stops, strict=True)]
        if self.kind in ("text", "bytes"):
            return [
                part.tobytes().decode(errors="surrogatepass") if self.kind == "text" else part.tobytes()
                for part in parts
            ]
        joined = copied(np.concatenate(parts)) if parts else torch.empty(0)
        tensors = (joined.view(torch.bfloat16) if self.kind == "bfloat16" else joined).split(list(map(len, parts)))
        if self.shapes is None:
            return list(tensors)
        return [tensor.view(shape) for tensor, shape in zip(tensors, self.shapes[rows].tolist(), strict=True)]


def _mapped(file: Path, facts: dict[str, int], verify: bool) -> NDArray[Any]:
    if (size := file.stat().st_size) != facts["bytes"]:
        raise ValueError(f"{file.name} has {size:,} bytes, and was written with {facts['bytes']:,}")
    array = np.load(file, mmap_mode="r", allow_pickle=False)
    if verify and zlib.crc32(array.reshape(-1).view(np.uint8)) != facts["crc32"]:
        raise ValueError(f"{file.name} has other values than were written")
    return np.asarray(array)
