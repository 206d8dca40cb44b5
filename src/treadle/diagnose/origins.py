"""Finding leaks between train and validation by the rows and files that they read, which augmentation cannot hide.

A user's dataset is known only by its attributes, and any of them might select other examples. So a dataset counts as a
wrapper or a copy of another only if transforms are all that sets it apart.
"""

import itertools
import numbers
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from treadle.core.digests import digest
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.images.folder import ImageFolder
from treadle.data.datasets.lines import Lines
from treadle.data.datasets.packs.packed import Packed
from treadle.data.fingerprint import spread
from treadle.data.protocol import Unwrapped, as_rows, length_of, wrapped_by
from treadle.diagnose.samples import Sample
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.loaders import leak

_COMPARED = 32  # rows, to tell whether two datasets hold the same examples
_MOST_ROWS = 2**20
_COLUMN = (Tensor, np.ndarray, list, tuple)
_VALUE = (*_COLUMN, numbers.Number, str, bytes, os.PathLike, dict, set)  # the types that a digest can compare


def shared_origins(train: Sample, valid: Sample) -> Iterator[Finding]:
    if not (train.is_indexed and valid.is_indexed):
        return
    train_set, valid_set = (Unwrapped(each.data.dataset, _is_wrapper, _inner_datasets) for each in (train, valid))
    ours, theirs = train_set.base, valid_set.base
    if type(ours) is type(theirs) is ImageFolder:
        if files := _files(ours, _rows(train, train_set)) & _files(theirs, _rows(valid, valid_set)):
            yield leak(f"{len(files):,} files of {valid.name}, such as {min(files)}, are also in train")
    elif ours is theirs or _are_copies(ours, theirs):
        our_rows = _rows(train, train_set)
        if shared := [row for row in itertools.islice(_rows(valid, valid_set), _MOST_ROWS) if row in our_rows]:
            yield leak(f"{valid.name} and train share rows of one {type(ours).__name__}, such as row {min(shared)}")


def _is_wrapper(dataset: Any) -> bool:
    """Whether a dataset adds nothing but transforms, or a Subset's indices, to the one inside it."""
    held, length = _held(dataset), length_of(dataset)
    if isinstance(dataset, Subset):
        return held.keys() == {"dataset", "indices"} and length == len(dataset.indices)
    match list(held.values()):
        case [Dataset() as inner]:
            return length is not None and length_of(inner) == length
    return False


def _inner_datasets(wrapper: Any) -> list[Any]:
    return wrapped_by(wrapper) or list(_held(wrapper).values())


def _rows(sample: Sample, dataset: Unwrapped) -> Collection[int]:
    """The rows of `dataset.base` that the sample's loader reads. There are none if its keys are not row numbers."""
    try:
        is_complete = isinstance(sample.keys, range)
        rows = dataset.rows(
            None if is_complete else as_rows(sample.keys, length_of(sample.data.dataset) or sys.maxsize)
        )
    except (TypeError, IndexError, ValueError):
        return ()
    if rows is None:
        return sample.keys
    if isinstance(rows, range):
        return rows
    return set(rows.tolist()) if rows.ndim == 1 else ()


def _held(dataset: Any) -> dict[Any, Any]:
    """A dataset's attributes, without its transforms."""
    if getattr(type(dataset), "__getitem__", None) in (Arrays.__getitem__, TensorDataset.__getitem__):
        return dict(enumerate(arrays_of(dataset)))
    attributes = getattr(dataset, "__dict__", {})
    return {name: value for name, value in attributes.items() if not (value is None or callable(value))}


def _files(folder: ImageFolder, rows: Collection[int]) -> set[str]:
    root = folder.root.resolve()
    return {f"{root}/{folder.paths[row]}" for row in rows}


def _are_copies(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or not (length := length_of(one)) or length != length_of(other):
        return False
    if type(one) in (Packed, Lines):
        return bool(one.path.samefile(other.path))
    ours, theirs = _held(one), _held(other)
    columns = [name for name, value in ours.items() if isinstance(value, _COLUMN) and length_of(value) == length]
    if ours.keys() != theirs.keys() or any(length_of(theirs[name]) != length for name in columns):
        return False
    rows = spread(length, _COMPARED)
    for held, name in itertools.product((ours, theirs), columns):
        held[name] = [held[name][row] for row in rows]
    return any(_identifies(ours[name]) for name in columns) and all(_agree(ours[name], theirs[name]) for name in ours)


def _agree(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, _VALUE) and digest(one) == digest(other))


def _identifies(values: list[Any]) -> bool:
    """Whether equal values prove equal examples. Arrays and real paths do; labels and bare file names do not."""
    first = values[0][0] if isinstance(values[0], tuple | list) and values[0] else values[0]
    is_array = isinstance(first, Tensor | np.ndarray) and first.ndim > 0
    is_file = isinstance(first, str | os.PathLike) and os.path.isfile(first)
    return (is_array or is_file) and len(set(map(digest, values))) > 0.9 * len(values)
