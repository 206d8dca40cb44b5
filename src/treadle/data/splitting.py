"""Seeded splits of a dataset: plain, stratified or by group, in parts or in folds."""

import array
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset, TensorDataset

from treadle.core.errors import ConfigError, whole_number
from treadle.core.seeds import RngStream, checked_seed, derive
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.gather import Rows
from treadle.data.datasets.tables.table import Table, group_keys
from treadle.data.fingerprint import length_of

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly between 0 and 1, however many are taken


def split(
    dataset: Any, valid: float = 0.2, test: float = 0, *, stratify: Any = None, groups: Any = None, seed: int = 0
) -> list[Any]:
    """A training set and a validation set, and a test set if `test` is given. A Table is fitted to the first.

    Args:
        valid, test: Each a share of the examples, or a count.
        stratify: True to keep the classes' shares in each part; or a class for each example, or a column's name.
        groups: A group for each example, or a column's name. A group, such as one patient, stays in one part.
        seed: The split follows from it alone, so it stays the same under other seeds of the run.
    """
    length = _length(dataset)
    sizes = [_size("valid", valid, length), *([_size("test", test, length)] if test else [])]
    if sum(sizes) >= length:
        raise ConfigError(f"valid and test take {sum(sizes)} of the {length} examples, and leave none for training.")
    part = _assigned(dataset, [length - sum(sizes), *sizes], stratify, groups, seed)
    return _subsets(dataset, [np.flatnonzero(part == number) for number in range(1 + len(sizes))])


def folds(dataset: Any, k: int = 5, *, stratify: Any = None, groups: Any = None, seed: int = 0) -> list[list[Any]]:
    """`k` pairs of a training set and a validation set, which validate on each example once. See `split`."""
    length, k = _length(dataset), whole_number("k", k, least=2)
    part = _assigned(dataset, [(length + number) // k for number in range(k)], stratify, groups, seed)
    return [_subsets(dataset, [np.flatnonzero(part != fold), np.flatnonzero(part == fold)]) for fold in range(k)]


def _assigned(dataset: Any, sizes: list[int], stratify: Any, groups: Any, seed: int) -> Rows:
    """The part of each example.

    Units, which are groups or single examples, are shuffled and spread evenly along a line, each class by itself.
    The line is then cut, so that every stretch has its share of every class.
    """
    length, random = sum(sizes), np.random.RandomState(divmod(derive(checked_seed(seed), RngStream.SPLIT)[0], 2**32))
    unit_of = np.arange(length) if groups is None else _numbered("groups", groups, dataset)
    weights = np.bincount(unit_of)
    if len(weights) < len(sizes):
        units = "examples" if groups is None else "groups"
        raise ConfigError(f"{len(weights)} {units} cannot be split into {len(sizes)} parts.")
    line = random.permutation(len(weights))
    if stratify is not None and stratify is not False:
        classes = _commonest(_numbered("stratify", stratify, dataset), unit_of)
        if np.bincount(classes).max() == 1 and groups is None:
            raise ConfigError("stratify needs classes, and every example has a value of its own. Bin the values first.")
        by_class = line[np.argsort(classes[line], kind="stable")]
        totals, own = np.bincount(classes, weights), classes[by_class]
        # Each class starts at its own point, or small ones of one size would all fall on the same few places.
        phases = np.empty(len(totals))
        phases[np.lexsort((random.permutation(len(totals)), totals))] = (0.5 + _GOLDEN * np.arange(len(totals))) % 1
        before = weights[by_class].cumsum() - weights[by_class] - (totals.cumsum() - totals)[own]
        places = np.empty(len(line))
        places[by_class] = (before + phases[own] * weights[by_class]) / totals[own]
        line = line[np.argsort(places[line], kind="stable")]
    cuts = np.searchsorted(weights[line].cumsum() - weights[line] / 2, np.cumsum(sizes)[:-1])
    ranks = np.arange(1, len(sizes))  # no part is left empty, however large a group is
    cuts = np.maximum.accumulate(np.clip(cuts - ranks, 0, len(line) - len(sizes))) + ranks
    part = np.empty(len(line), np.int64)
    part[line] = np.searchsorted(cuts, np.arange(len(line)), side="right")
    return part[unit_of]


def _commonest(classes: Rows, unit_of: Rows) -> Rows:
    """The class that each unit has most of."""
    width = int(classes.max()) + 1
    pairs, counts = np.unique(unit_of * width + classes, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // width))]
    return pairs[np.unique(pairs // width, return_index=True)[1]] % width


def _numbered(name: str, given: Any, dataset: Any) -> Rows:
    values = _looked_up(dataset, given) if given is True or isinstance(given, str) else given
    if values is None:
        raise ConfigError(f"{name}={given!r} finds no such values in this dataset. Give one for each example.")
    values = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if values.shape != (len(dataset),):
        raise ConfigError(f"{name} must have one value for each of {len(dataset)} examples, not shape {values.shape}.")
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]


def _looked_up(dataset: Any, what: Any) -> NDArray[Any] | None:
    """A dataset's labels for True, or else a column by its name. No example is read."""
    if isinstance(dataset, Subset):
        inner = _looked_up(dataset.dataset, what)
        return None if inner is None else inner[np.asarray(dataset.indices)]
    if isinstance(dataset, Table):
        return dataset.labels if what is True else group_keys(dataset, what)
    name, found = "label" if what is True else what, None
    if name in (getattr(dataset, "column_names", None) or ()):  # Hugging Face's
        found = dataset.with_format("arrow")[name]
    elif isinstance(dataset, Arrays) and name in dataset.names:
        found = dataset.arrays[dataset.names.index(name)]
    elif what is True and isinstance(dataset, Arrays | TensorDataset) and len(arrays_of(dataset)) == 2:
        found = arrays_of(dataset)[1]
    elif what is True:
        found = getattr(dataset, "labels", getattr(dataset, "targets", None))
    return None if found is None else np.asarray(found.cpu() if isinstance(found, torch.Tensor) else found)


def _subsets(dataset: Any, parts: Sequence[Rows]) -> list[Any]:
    if isinstance(dataset, Table):
        return dataset.subsets(parts)
    # An array gives Python's own integers, as datasets expect, and forked workers do not come to copy it.
    return [Subset(dataset, array.array("q", rows.astype(np.int64).tobytes())) for rows in parts]


def _length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or not length_of(dataset):
        raise ConfigError(
            "only a dataset that is read by index, and has examples, can be split. Split a Stream's shards."
        )
    return len(dataset)


def _size(name: str, value: Any, length: int) -> int:
    if isinstance(value, numbers.Integral):
        return whole_number(name, value)
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ConfigError(f"{name} must be a share between 0 and 1, or a count of examples, but is {value!r}.")
    return max(round(float(value) * length), 1)
