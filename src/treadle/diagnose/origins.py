"""Where examples come from. Augmentation hides that two sets have the same ones, but their origins still show it."""

import itertools
import os
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from treadle.core.digests import digest
from treadle.data.arrays import Arrays, arrays_of
from treadle.data.files.images import ImageFolder
from treadle.data.fingerprint import length_of
from treadle.diagnose.samples import Sample
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.loaders import leak

Rows = Collection[int]

_COMPARED = 32  # rows, to tell whether two datasets hold the same examples
_MOST_ROWS = 2**20


def shared_origins(train: Sample, valid: Sample) -> Iterator[Finding]:
    if not (train.is_indexed and valid.is_indexed):
        return
    (ours, our_rows), (theirs, their_rows) = (_below(each.data.dataset, _rows(each.keys)) for each in (train, valid))
    if type(ours) is type(theirs) is ImageFolder:
        if files := _files(ours, our_rows) & _files(theirs, their_rows):
            yield leak(f"{len(files):,} files of {valid.name}, such as {min(files)}, are also in train")
    elif ours is theirs or _hold_the_same(ours, theirs):
        rows = [row for row in itertools.islice(their_rows, _MOST_ROWS) if row in our_rows]
        if rows:
            yield leak(f"{valid.name} and train share rows of one {type(ours).__name__}, such as row {min(rows)}")


def _below(dataset: Any, rows: Rows) -> tuple[Any, Rows]:
    """The dataset inside any subsets and wrappers, and the rows that these are of it."""
    is_all = len(rows) == length_of(dataset)
    if type(dataset) is Subset:
        return _below(dataset.dataset, _rows(dataset.indices if is_all else [dataset.indices[row] for row in rows]))
    inner = [each for each in _attributes(dataset).values() if isinstance(each, Dataset) and each is not dataset]
    if is_all and len(inner) == 1 and length_of(inner[0]) == len(rows):  # only of all, as a wrapper may reorder them
        return _below(inner[0], range(len(rows)))
    return dataset, rows


def _rows(keys: Any) -> Rows:
    """The keys that are row numbers."""
    if isinstance(keys, range):
        return keys
    keys = keys.tolist() if isinstance(keys, Tensor | np.ndarray) else keys
    return {int(key) for key in keys if isinstance(key, int | np.integer | Tensor)}


def _files(folder: ImageFolder, rows: Rows) -> set[str]:
    root = folder.root.resolve()
    return {f"{root}/{folder.paths[row]}" for row in rows}


def _hold_the_same(one: Any, other: Any) -> bool:
    """Whether two datasets agree on all that they have for each example, and that tells their examples apart."""
    if type(one) is not type(other) or not (length := length_of(one)) or length != length_of(other):
        return False
    ours, theirs = _columns(one, length), _columns(other, length)
    # A number that differs may be a seed or an offset, by which they make different examples of the same arrays.
    numbers = [[value for value in _attributes(each).values() if type(value) is int] for each in (one, other)]
    return numbers[0] == numbers[1] and any(map(_identifies, ours)) and digest(ours) == digest(theirs)


def _columns(dataset: Any, length: int) -> list[list[Any]]:
    """A few values from all over each array or list that has one for each example."""
    rows = np.linspace(0, length - 1, min(length, _COMPARED), dtype=int).tolist()
    held = (each for each in _attributes(dataset).values() if isinstance(each, Tensor | np.ndarray | list | tuple))
    return [[column[row] for row in rows] for column in held if length_of(column) == length]


def _attributes(dataset: Any) -> dict[Any, Any]:
    if isinstance(dataset, Arrays | TensorDataset):
        return dict(enumerate(arrays_of(dataset)))
    return getattr(dataset, "__dict__", {})


def _identifies(values: list[Any]) -> bool:
    """Labels, numbers and bare file names may be alike in two sets. Arrays and paths that open are not."""
    first = values[0][0] if isinstance(values[0], tuple | list) and values[0] else values[0]
    is_array = isinstance(first, Tensor | np.ndarray) and first.ndim > 0
    is_file = isinstance(first, str | os.PathLike) and os.path.isfile(first)
    return (is_array or is_file) and len(set(map(digest, values))) > 0.9 * len(values)
