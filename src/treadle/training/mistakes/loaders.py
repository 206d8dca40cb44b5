"""Mistakes that show in the loaders' arguments, before any example is read."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import RandomSampler, SequentialSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from treadle.core.torch_compat import BatchNormBase
from treadle.data.protocol import Rows, Unwrapped, as_rows, is_mix, length_of
from treadle.data.samplers import Weighted
from treadle.data.sources.clone import arguments_of, is_indexed
from treadle.data.sources.source import BatchSource
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.random_examples import ignores_index

_FEW_BATCHES = 4  # with fewer in an epoch, their order hardly matters


def loader_findings(train: BatchSource, valid_sets: Iterable[BatchSource], model: nn.Module) -> Iterator[Finding]:
    if is_in_order(train.data) and (train.length or 0) >= _FEW_BATCHES and not ignores_index(train.data):
        yield Finding(
            "unshuffled",
            "train is read in the order of its dataset, so every epoch makes the same batches, and any pattern in "
            "that order steers the model. Give its loader shuffle=True.",
        )
    yield from _batch_of_one(train, model)
    for valid in valid_sets:
        yield from _shuffled(valid)
        yield from _shared_rows(train, valid)


def is_in_order(data: Any) -> bool:
    """Whether a loader reads a dataset by index, from first to last."""
    if not is_indexed(data) or is_mix(data.dataset):
        return False
    given = arguments_of(data)
    is_plain = type(given["sampler"]) in (type(None), SequentialSampler, range)
    return is_plain and not given["shuffle"] and given["batch_sampler"] is None


def _batch_of_one(train: BatchSource, model: nn.Module) -> Iterator[Finding]:
    norms = [part for part in model.modules() if isinstance(part, BatchNormBase) and part.training]
    if not norms or not is_indexed(train.data) or (given := arguments_of(train.data))["batch_sampler"] is not None:
        return
    size = given["batch_size"]
    examples = length_of(given["dataset"] if given["sampler"] is None else given["sampler"])
    trouble = f"from which {type(norms[0]).__name__} cannot take sound statistics"
    if size == 1:
        yield Finding("batch-of-one", f"each batch has one example, {trouble}. Raise batch_size, or use GroupNorm.")
    elif examples and examples % size == 1 and not given["drop_last"]:
        yield Finding(
            "batch-of-one",
            f"{examples:,} examples at batch_size={size} leave a last batch of one, {trouble}. "
            "Give the training loader drop_last=True.",
        )


def _shuffled(valid: BatchSource) -> Iterator[Finding]:
    if not is_indexed(valid.data):
        return
    given = arguments_of(valid.data)
    if isinstance(given["sampler"], Weighted | WeightedRandomSampler):
        yield Finding(
            "valid-shuffled",
            f"{valid.name} is drawn by weight, so its scores repeat some examples and miss others. "
            "Keep the sampler for training only.",
        )
    elif given["shuffle"] or type(given["sampler"]) is RandomSampler:
        yield Finding(
            "valid-shuffled",
            f"{valid.name} is shuffled. Nothing is learnt from it, so that only slows reading, and may mean that it "
            "has other settings meant for training. Give its loader shuffle=False.",
        )


def _shared_rows(train: BatchSource, valid: BatchSource) -> Iterator[Finding]:
    if not (is_indexed(train.data) and is_indexed(valid.data)):
        return
    train_set, valid_set = (Unwrapped(each.data.dataset, lambda part: type(part) is Subset) for each in (train, valid))
    if train_set.base is not valid_set.base or length_of(train_set.base) is None:
        return
    if isinstance(train_set.base, range) and train.data.collate_fn is not valid.data.collate_fn:
        return  # the examples are numbers, which each collate_fn looks up in its own way
    ours, theirs = _rows(train.data, train_set), _rows(valid.data, valid_set)
    if ours is None or theirs is None:
        return
    if shared := _count_shared(ours, theirs):
        yield leak(f"{shared:,} of the {len(theirs):,} examples of {valid.name} are rows that train also has")


def _count_shared(ours: Rows | range, theirs: Rows | range) -> int:
    """How many rows the two have in common. A range ascends, and may be far too long to list."""
    if not isinstance(ours, range):
        return _count_shared(theirs, ours) if isinstance(theirs, range) else int(np.isin(theirs, ours).sum())
    if not isinstance(theirs, range):
        return int(((ours.start <= theirs) & (theirs < ours.stop) & ((theirs - ours.start) % ours.step == 0)).sum())
    overlap = theirs[bisect_left(theirs, ours.start) : bisect_left(theirs, ours.stop)]
    # Whether a row of `overlap` is in `ours` repeats with the period `ours.step`.
    return sum(len(overlap[k :: ours.step]) for k, row in enumerate(overlap[: ours.step]) if row in ours)


def leak(what: str) -> Finding:
    return Finding(
        "leak",
        f"{what}, so its scores flatter the model. Split the data once, with treadle.data.split, and if it has "
        "copies of examples, remove them first or split by group.",
    )


def _rows(loader: Any, dataset: Unwrapped) -> Rows | range | None:
    """The rows of `dataset.base` that a loader reads, or None if only running its sampler would tell."""
    given = arguments_of(loader)
    keys = given["sampler"].indices if type(given["sampler"]) is SubsetRandomSampler else given["sampler"]
    if given["batch_sampler"] is not None or not isinstance(keys, list | range | np.ndarray | None):
        return None
    try:
        rows = dataset.rows(None if keys is None else as_rows(keys, len(loader.dataset)))
    except (TypeError, IndexError):  # keys that are not row numbers
        return None
    return range(len(dataset.base)) if rows is None else rows
