"""What Treadle asks of a dataset, and how it looks inside torch's `Subset` and `ConcatDataset`.

A dataset needs only what `DataLoader` needs. Treadle's own datasets also describe themselves, through optional
methods whose underscore keeps them out of the public interface, as with a named tuple's `_asdict`:

    _fingerprint()    Bytes that identify the data, by kind. See `fingerprint`.
    _listed_files()   The paths of the files that it reads.
    _whole_batches()  A function from row numbers to a collated batch, or None. See `whole_batches`.
    _loader_reader()  The `Reader` with which a Loader is to read it.
    _once_in_order()  A copy that gives each example once, unshuffled, for `predict`.
    _place_of(index)  The file of an example, with its row or line, for `explain`.
    _shuffled()       A `Stream`, or a copy of it, that shuffles, for a `Mix`.
    _description()    A `Mix`'s whole fingerprint, with entries for each source.
    _mixed_sources()  A `Mix`'s sources.
    _mix_order()      The `MixOrder` of a `Mix` that is read by index.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

Rows = NDArray[np.int64]  # row numbers

MOST_LISTED = 2**31  # examples. The indices of more are never all held in memory
_LONG_RANGE = 2**20  # indices of a Subset, above which a range is not turned into an array


def ask(dataset: Any, method: str) -> Any:
    """Call one of the optional methods. Returns None if the dataset's class does not have it."""
    function = getattr(type(dataset), method, None)  # on the class, as a wrapper's __getattr__ may forward it
    return function(dataset) if callable(function) else None


def length_of(data: Any) -> int | None:
    """`len(data)`, or None for data that has no length."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def has_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def is_mix(dataset: Any) -> bool:
    return hasattr(type(dataset), "_mixed_sources")


def is_hugging_face(dataset: Any) -> bool:
    return type(dataset).__module__.startswith("datasets.")


def reads_as(dataset: Any, base: type) -> bool:
    """Whether `dataset` is an instance of `base` that does not override how examples are read."""
    methods = ("__getitem__", "__getitems__", "__len__")
    return isinstance(dataset, base) and all(getattr(type(dataset), m, None) is getattr(base, m, None) for m in methods)


def as_rows(indices: Any, length: int) -> Rows:
    """Check indices against a length, and return them as an array. Negative ones count from the end."""
    rows = as_array(indices)
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"indices must be whole numbers, not {rows.dtype}")
    if rows.size and not -length <= rows.min() <= rows.max() < length:
        raise IndexError(f"indices from {rows.min()} to {rows.max()} do not fit {length} examples")
    return np.where(rows < 0, rows + length, rows).astype(np.int64, copy=False)


def as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)


def wrapped_by(dataset: Any) -> list[Any]:
    """The datasets directly inside a `Subset`, a `ConcatDataset` or a `Mix`. Any other dataset has none."""
    if is_mix(dataset):
        return list(ask(dataset, "_mixed_sources"))
    if isinstance(dataset, ConcatDataset):
        return list(dataset.datasets)
    return [dataset.dataset] if isinstance(dataset, Subset) else []


def walk(dataset: Any, children: Callable[[Any], Any] = wrapped_by, parents: tuple[int, ...] = ()) -> Iterator[Any]:
    """A dataset and every dataset inside it, outermost first. A reference back to a parent is not followed."""
    yield dataset
    for child in children(dataset):
        if id(child) not in parents:
            yield from walk(child, children, (*parents, id(dataset)))


class Unwrapped:
    """The dataset, `base`, below a chain of `Subset`s and other wrappers, each of which `is_wrapper` accepts."""

    def __init__(
        self, dataset: Any, is_wrapper: Callable[[Any], bool], children: Callable[[Any], Any] = wrapped_by
    ) -> None:
        *self._wrappers, self.base = walk(dataset, lambda each: children(each) if is_wrapper(each) else [])

    def rows(self, rows: Rows | None = None) -> Any:
        """Map rows of the outermost dataset to rows of `base`. None stands for all rows, in and out.

        All rows of a `Subset` of a long range come as a range.
        """
        mapped: Any = rows
        for indices in self._indices:
            mapped = indices if mapped is None else _picked(indices, mapped)
        return mapped

    @functools.cached_property
    def _indices(self) -> list[Rows | range]:
        return [_indices_of(wrapper) for wrapper in self._wrappers if isinstance(wrapper, Subset)]


def _indices_of(subset: Subset[Any]) -> Rows | range:
    indices: Any = subset.indices
    length = length_of(subset.dataset)
    length = sys.maxsize if length is None else length
    is_long_range = type(indices) is range and len(indices) > _LONG_RANGE
    return indices if is_long_range and 0 <= indices[0] < indices[-1] < length else as_rows(indices, length)


def _picked(indices: Rows | range, rows: Any) -> Any:
    """`indices[rows]`, where either may be an ascending range."""
    if isinstance(rows, range):
        return indices[rows.start : rows.stop : rows.step]
    return indices.start + rows * indices.step if isinstance(indices, range) else indices[rows]
