"""The `Packed` dataset, which reads a pack's memory-mapped columns a batch at a time."""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from treadle.core.errors import DataError
from treadle.data.datasets.packs.format import read_manifest, unflatten
from treadle.data.datasets.text import PathLike, as_path, check_transform
from treadle.data.fetching.gather import Gather, copied
from treadle.data.protocol import Rows, as_rows


class Packed(Dataset[Any]):
    """A dataset of the examples that `pack` wrote. Arrays and lists of numbers come back as tensors.

    Args:
        transform: A function applied to each example, such as augmentation. A Loader's `batch_transform` is faster.
        verify: Whether to read the whole pack now and compare its checksums. File sizes are always checked.
    """

    def __init__(self, path: PathLike, transform: Callable[[Any], Any] | None = None, *, verify: bool = False) -> None:
        check_transform(transform)
        self.path, self.transform = as_path(path), transform
        self._manifest = read_manifest(self.path)
        self._encoding = self._manifest.get("encoding")
        self._open(verify)

    @property
    def classes(self) -> list[str] | None:
        """The class names of the dataset that was packed, or None if it had none."""
        return (self._encoding or {}).get("classes")

    @property
    def labels(self) -> NDArray[Any] | None:
        """All labels, if the examples are `(input, label)` with an integer label. Otherwise None."""
        values = self._columns[-1].values
        is_label = self._manifest["structure"] == [None, None] and values.shape == (len(self),)
        return np.asarray(values) if is_label and values.dtype.kind in "iub" and self._columns[-1].is_fixed else None

    def __len__(self) -> int:
        return int(self._manifest["length"])

    def __getitem__(self, index: int) -> Any:
        return Packed.__getitems__(self, [index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        rows = as_rows(indices, len(self))
        fields = zip(*(column.as_list(rows) for column in self._columns), strict=True)
        examples = [unflatten(self._manifest["structure"], iter(values)) for values in fields]
        return examples if self.transform is None else [self.transform(example) for example in examples]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": None}  # pickling would copy the data, so each worker maps the files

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
        fields = (column.stacked(rows) if column.is_fixed else column.as_list(rows) for column in self._columns)
        return unflatten(self._manifest["structure"], fields, list)

    def _fingerprint(self) -> dict[str, bytes]:
        return {"values": repr(self._manifest["files"]).encode()}

    def _open(self, verify: bool) -> None:
        try:
            files = self._manifest["files"]
            arrays = {name: _memory_map(self.path / name, stats, verify) for name, stats in files.items()}
            self._columns = [_ColumnReader(column, arrays, len(self)) for column in self._manifest["columns"]]
        except (OSError, ValueError, KeyError, TypeError, IndexError) as error:
            remedy = "Copy the pack again, or make it again with treadle.data.pack."
            raise DataError(f"the pack {self.path} is damaged: {error}. {remedy}") from error


class _ColumnReader:
    """Reads one field. If `is_fixed`, it has the same shape in every example, and a batch is one tensor."""

    def __init__(self, entry: dict[str, Any], arrays: dict[str, NDArray[Any]], length: int) -> None:
        self.kind, self.values = entry["kind"], arrays[entry["values"]]
        self.is_fixed = "offsets" not in entry
        if self.is_fixed:
            self._gather = Gather(self.values)
        else:
            self.offsets = arrays[entry["offsets"]]
            self.shapes = arrays.get(entry.get("shapes", ""))
        rows = len(self.values) if self.is_fixed else len(self.offsets) - 1
        if rows != length:
            raise ValueError(f"{entry['values']} has {rows} rows, not {length}")

    def stacked(self, rows: Rows) -> torch.Tensor:
        tensor = self._gather(rows)
        return tensor.view(torch.bfloat16) if self.kind == "bfloat16" else tensor

    def as_list(self, rows: Rows) -> list[Any]:
        if self.is_fixed:
            return self.values[rows].tolist() if self.kind == "number" else list(self.stacked(rows))
        starts, stops = self.offsets[rows].tolist(), self.offsets[rows + 1].tolist()
        parts = [self.values[start:stop] for start, stop in zip(starts, stops, strict=True)]
        if self.kind == "text":
            return [part.tobytes().decode(errors="surrogatepass") for part in parts]
        if self.kind == "bytes":
            return [part.tobytes() for part in parts]
        joined = copied(np.concatenate(parts)) if parts else torch.empty(0)
        tensors = (joined.view(torch.bfloat16) if self.kind == "bfloat16" else joined).split(list(map(len, parts)))
        if self.shapes is None:
            return list(tensors)
        return [tensor.view(shape) for tensor, shape in zip(tensors, self.shapes[rows].tolist(), strict=True)]


def _memory_map(file: Path, stats: dict[str, int], verify: bool) -> NDArray[Any]:
    if (size := file.stat().st_size) != stats["bytes"]:
        raise ValueError(f"{file.name} has {size:,} bytes, and was written with {stats['bytes']:,}")
    array = np.load(file, mmap_mode="r", allow_pickle=False)
    if verify and zlib.crc32(array.reshape(-1).view(np.uint8)) != stats["crc32"]:
        raise ValueError(f"{file.name} has other values than were written")
    return np.asarray(array)
