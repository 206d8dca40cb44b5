"""Where examples come from. Augmentation hides that two sets have the same ones, but their origins still show it.

Nothing is known of a user's class but its attributes. Any setting might choose other examples, so a dataset is seen
through, or taken for another's copy, only if transforms are all that sets it apart.
"""

import itertools
import numbers
import os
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
from treadle.data.fingerprint import length_of, spread
from treadle.diagnose.samples import Sample
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.loaders import leak

Rows = Collection[int]

_COMPARED = 32  # rows, to tell whether two datasets hold the same examples
_MOST_ROWS = 2**20
_COLUMN = (Tensor, np.ndarray, list, tuple)
_VALUE = (*_COLUMN, numbers.Number, str, bytes, os.PathLike, dict, set)  # which a digest tells apart


def shared_origins(train: Sample, valid: Sample) -> Iterator[Finding]:
    if not (train.is_indexed and valid.is_indexed):
        return
    (ours, our_rows), (theirs, their_rows) = (_below(each.data.dataset, each.keys) for each in (train, valid))
    if type(ours) is type(theirs) is ImageFolder:
        if files := _files(ours, our_rows) & _files(theirs, their_rows):
            yield leak(f"{len(files):,} files of {valid.name}, such as {min(files)}, are also in train")
    elif ours is theirs or _are_copies(ours, theirs):
        rows = [row for row in itertools.islice(their_rows, _MOST_ROWS) if row in our_rows]
        if rows:
            yield leak(f"{valid.name} and train share rows of one {type(ours).__name__}, such as row {min(rows)}")


def _below(dataset: Any, keys: Any) -> tuple[Any, Rows]:
    """The dataset inside any subsets and wrappers, and the rows of it that these keys read."""
    rows, length, held = _rows(keys, dataset), length_of(dataset), _held(dataset)
    if isinstance(dataset, Subset) and held.keys() == {"dataset", "indices"} and length == len(dataset.indices):
        return _below(dataset.dataset, dataset.indices if len(rows) == length else [dataset.indices[k] for k in rows])
    match list(held.values()):
        case [Dataset() as inner] if length is not None and length_of(inner) == length:
            return _below(inner, rows)
    return dataset, rows


def _rows(keys: Any, dataset: Any) -> Rows:
    """The keys that are row numbers, counted from the start."""
    if isinstance(keys, range) and min(keys.start, keys.stop) >= 0:
        return keys
    keys, length = keys.tolist() if isinstance(keys, Tensor | np.ndarray) else keys, length_of(dataset) or 0
    rows = (key.tolist() if isinstance(key, Tensor | np.integer) else key for key in keys)
    return {row + length * (row < 0) for row in rows if isinstance(row, int)}


def _held(dataset: Any) -> dict[Any, Any]:
    """Its attributes, but for its transforms."""
    if getattr(type(dataset), "__getitem__", None) in (Arrays.__getitem__, TensorDataset.__getitem__):
        return dict(enumerate(arrays_of(dataset)))
    attributes = getattr(dataset, "__dict__", {})
    return {name: value for name, value in attributes.items() if not (value is None or callable(value))}


def _files(folder: ImageFolder, rows: Rows) -> set[str]:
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
    """Labels, numbers and bare file names may be alike in two sets. Arrays and paths that open are not."""
    first = values[0][0] if isinstance(values[0], tuple | list) and values[0] else values[0]
    is_array = isinstance(first, Tensor | np.ndarray) and first.ndim > 0
    is_file = isinstance(first, str | os.PathLike) and os.path.isfile(first)
    return (is_array or is_file) and len(set(map(digest, values))) > 0.9 * len(values)
