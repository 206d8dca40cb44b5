"""Data held in arrays, which gives a whole batch in one operation a field."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from treadle.core.errors import ConfigError
from treadle.data.datasets.gather import Array, Gather, Rows, copied


class Arrays(Dataset[Any]):
    """Tensors, NumPy arrays or memory maps with one row an example.

    `Arrays(x, y)` gives tuples, and `Arrays(image=x, label=y)` gives dicts. The arrays are not copied.
    """

    def __init__(self, *arrays: Array, **named: Array) -> None:
        if bool(arrays) == bool(named):
            raise ConfigError("Arrays takes arrays by position, Arrays(x, y), or by name, Arrays(x=x, y=y).")
        self.arrays = arrays or tuple(named.values())
        self.names = tuple(named)
        labels = [f'"{name}"' for name in named] or [f"array {number}" for number in range(len(arrays))]
        for label, array in zip(labels, self.arrays, strict=True):
            numeric = isinstance(array, np.ndarray) and array.dtype.kind in "biufc"
            if not (numeric or isinstance(array, Tensor)) or array.ndim == 0:
                raise ConfigError(
                    f"Arrays: {label} must be a tensor or a NumPy array of numbers, with one row an example, "
                    f"but is a {type(array).__name__} of {getattr(array, 'dtype', 'objects')}. Convert it "
                    "with torch.as_tensor, after numbering any text labels."
                )
            if len(array) != len(self):
                raise ConfigError(
                    f"Arrays: {labels[0]} has {len(self)} rows and {label} has {len(array)}. "
                    "Give each array one row an example, along its first dimension."
                )

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, index: int) -> Any:
        fields = [a[index] if isinstance(a, Tensor) else copied(a[index]) for a in self.arrays]
        return dict(zip(self.names, fields, strict=True)) if self.names else tuple(fields)


def whole_batches(dataset: Any) -> Callable[[Rows], Any] | None:
    """A function from rows to the batch that default collation would give, if the dataset has a fast one."""
    if reads_as(dataset, Subset):
        inner = whole_batches(dataset.dataset)
        return None if inner is None else _SubsetRows(inner, dataset)
    if reads_as(dataset, Arrays):
        return _ArrayRows(dataset)
    if reads_as(dataset, TensorDataset) and all(tensor.layout == torch.strided for tensor in dataset.tensors):
        return _ArrayRows(dataset)
    if type(dataset) is Tensor and dataset.layout == torch.strided and dataset.ndim:
        return Gather(dataset)
    if type(dataset) in (np.ndarray, np.memmap) and dataset.dtype.kind in "biufc" and dataset.ndim:
        return Gather(dataset)
    owner = next((kind for kind in type(dataset).__mro__ if "_whole_batches" in vars(kind)), None)
    return dataset._whole_batches() if owner is not None and reads_as(dataset, owner) else None


def reads_as(dataset: Any, base: type) -> bool:
    """Whether the dataset is a `base` that has not changed how examples are read."""
    return isinstance(dataset, base) and all(
        getattr(type(dataset), method, None) is getattr(base, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )


def arrays_of(dataset: Arrays | TensorDataset) -> Sequence[Array]:
    """The fields of a dataset that is held in arrays."""
    return dataset.arrays if isinstance(dataset, Arrays) else dataset.tensors


class _ArrayRows:
    def __init__(self, dataset: Arrays | TensorDataset) -> None:
        self.names = dataset.names if isinstance(dataset, Arrays) else ()
        self.gathers = [Gather(array) for array in arrays_of(dataset)]

    def __call__(self, rows: Rows) -> Any:
        fields = [gather(rows) for gather in self.gathers]
        return dict(zip(self.names, fields, strict=True)) if self.names else fields


class _SubsetRows:
    def __init__(self, inner: Callable[[Rows], Any], subset: Subset[Any]) -> None:
        self.inner, self.subset = inner, subset

    @functools.cached_property
    def rows(self) -> Rows:
        return as_rows(self.subset.indices, len(self.subset.dataset))  # type: ignore[arg-type]

    def __call__(self, rows: Rows) -> Any:
        return self.inner(self.rows[rows])


def as_rows(indices: Any, length: int) -> Rows:
    """Indices as an array, with negative ones counted from the end as in Python."""
    rows = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"indices must be whole numbers, not {rows.dtype}")
    if rows.size and not -length <= rows.min() <= rows.max() < length:
        raise IndexError(f"indices from {rows.min()} to {rows.max()} do not fit {length} examples")
    return np.where(rows < 0, rows + length, rows).astype(np.int64, copy=False)
