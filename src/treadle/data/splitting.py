"""Seeded splits of a dataset into train, validation and test sets or into folds: plain, stratified or by group."""

import array
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, Subset, TensorDataset

from treadle.core.errors import ConfigError, whole_number
from treadle.core.seeds import RngStream, checked_seed, derive, numpy_generator
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.tables.table import Table, group_keys, split_table
from treadle.data.protocol import Rows, Unwrapped, as_array, is_mix, length_of

_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly between 0 and 1, however many are taken


def split(
    dataset: Any, valid: float = 0.2, test: float = 0, *, stratify: Any = None, groups: Any = None, seed: int = 0
) -> list[Any]:
    """Split into a training set, a validation set and, with `test`, a test set. A Table is fitted to the training set.

    Args:
        valid, test: Each a fraction of the examples, or a count.
        stratify: True to keep the classes' proportions in each part; or a class for each example, or a column's name.
        groups: A group for each example, or a column's name. A group, such as one patient, stays in one part.
        seed: The split depends on this alone, so it stays the same when the run's seed changes.
    """
    length = _length(dataset)
    sizes = [_size("valid", valid, length), *([_size("test", test, length)] if test else [])]
    if sum(sizes) >= length:
        raise ConfigError(f"valid and test take {sum(sizes)} of the {length} examples, and leave none for training.")
    part = _assigned(dataset, [length - sum(sizes), *sizes], stratify, groups, seed)
    return _subsets(dataset, [np.flatnonzero(part == number) for number in range(1 + len(sizes))])


def folds(dataset: Any, k: int = 5, *, stratify: Any = None, groups: Any = None, seed: int = 0) -> list[list[Any]]:
    """Cross-validation: `k` pairs of a training set and a validation set. The other arguments are those of `split`."""
    length = _length(dataset)
    k = whole_number("k", k, least=2)
    part = _assigned(dataset, [(length + number) // k for number in range(k)], stratify, groups, seed)
    return [_subsets(dataset, [np.flatnonzero(part != fold), np.flatnonzero(part == fold)]) for fold in range(k)]


def _assigned(dataset: Any, sizes: list[int], stratify: Any, groups: Any, seed: int) -> Rows:
    """The number of the part that each example goes to.

    The units, which are groups or single examples, are shuffled into a line, and the line is cut at `sizes`. To
    stratify, each class is first spread evenly along the line, so that every part gets its share of it.
    """
    random = numpy_generator(derive(checked_seed(seed), RngStream.SPLIT)[0])
    try:
        unit_of = np.arange(sum(sizes)) if groups is None else _numbered("groups", groups, dataset)
    except MemoryError:
        raise ConfigError(
            f"a split lists every index, and {sum(sizes):,} do not fit in memory. Take each part with "
            "Subset(dataset, range(start, stop))."
        ) from None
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
        totals = np.bincount(classes, weights)
        own = classes[by_class]
        # Each class gets its own offset, or small classes of equal size would all land in the same few places.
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
    values = as_array(values)
    if values.shape != (len(dataset),):
        raise ConfigError(f"{name} must have one value for each of {len(dataset)} examples, not shape {values.shape}.")
    return np.unique(values.astype(str) if values.dtype == object else values, return_inverse=True)[1]


def _looked_up(dataset: Any, what: Any) -> NDArray[Any] | None:
    """A dataset's labels if `what` is True, or else the column of that name. No example is loaded."""
    if isinstance(dataset, Subset):
        unwrapped = Unwrapped(dataset, lambda each: isinstance(each, Subset))
        values = _looked_up(unwrapped.base, what)
        return None if values is None else values[unwrapped.rows()]
    if isinstance(dataset, Table):
        return dataset.labels if what is True else group_keys(dataset, what)
    name = "label" if what is True else what
    found = None
    if name in (getattr(dataset, "column_names", None) or ()):  # Hugging Face's
        found = dataset.with_format("arrow")[name]
    elif isinstance(dataset, Arrays) and name in dataset.names:
        found = dataset.arrays[dataset.names.index(name)]
    elif what is True and isinstance(dataset, Arrays | TensorDataset) and len(arrays_of(dataset)) == 2:
        found = arrays_of(dataset)[1]
    elif what is True:
        found = getattr(dataset, "labels", getattr(dataset, "targets", None))
    return None if found is None else as_array(found)


def _subsets(dataset: Any, parts: Sequence[Rows]) -> list[Any]:
    if isinstance(dataset, Table):
        return split_table(dataset, parts)
    # An array.array yields Python ints, as datasets expect, and unlike a list is not copied by forked workers.
    return [Subset(dataset, array.array("q", rows.astype(np.int64).tobytes())) for rows in parts]


def _length(dataset: Any) -> int:
    if is_mix(dataset):
        raise ConfigError(
            "a Mix repeats examples, so its parts would share some. Split each source, and mix the parts."
        )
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
