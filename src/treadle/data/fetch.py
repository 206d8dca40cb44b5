"""Making one batch from its key. The same code runs in the training process and in workers."""

import contextlib
import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, default_convert

from treadle.core.batch import count_examples
from treadle.core.errors import DataError, TreadleError
from treadle.core.seeds import Stream, reseed
from treadle.data.arrays import as_rows, reads_as, whole_batches
from treadle.data.order import Indices

Counted = tuple[Any, int]  # a batch, and the number of examples in it

_told: dict[int, tuple[object, int]] = {}  # for each dataset, who last called its `set_epoch`, and with what


class Fetcher:
    """Reads, collates and transforms examples, seeded by the batch's key."""

    def __init__(
        self,
        dataset: Any,
        batched: bool,
        collate_fn: Callable[[Any], Any] | None,
        batch_transform: Callable[[Any], Any] | None,
    ) -> None:
        self.dataset = dataset
        self.batched = batched
        self.collate_fn = collate_fn or (default_collate if batched else default_convert)
        self.batch_transform = batch_transform
        self._listeners = _epoch_listeners(dataset)
        self._token = object()
        self.refresh()

    def refresh(self) -> None:
        """Look at the dataset again: between epochs, users edit a subset's indices and swap tensors."""
        self._gather = whole_batches(self.dataset) if self.batched and self.collate_fn is default_collate else None
        self.runs_user_code = self._gather is None or self.batch_transform is not None or bool(self._listeners)

    def fetch(self, seed: int, epoch: int, number: int, indices: Indices) -> Counted:
        """Batch `number` of an epoch. The global generators are the caller's to preserve."""
        if not self.runs_user_code:  # so nothing can draw
            return self._whole(indices), len(indices)
        with _one_thread():
            self.announce(seed, epoch)
            reseed(seed, Stream.LOAD, epoch, number)
            if not self.batched:
                batch = self._transformed(self._collated(self._example(indices), number), number)
                return batch, count_examples(batch)
            batch = self._whole(indices) if self._gather else self._collated(self._examples(indices), number)
            return self._transformed(batch, number), len(indices)

    def stream(self, seed: int, epoch: int, size: int | None, drop_last: bool, first: int = 0) -> Iterator[Counted]:
        """The batches of an iterable dataset, which is about to give batch `first` of an epoch."""
        source = None
        for number in itertools.count(first):
            with _one_thread():
                self.announce(seed, epoch)
                reseed(seed, Stream.LOAD, epoch, number)
                try:
                    source = iter(self.dataset) if source is None else source
                    examples = list(itertools.islice(source, size or 1))
                except Exception as error:
                    raise _failed(f"reading batch {number} of the dataset", error) from error
                if not examples or (drop_last and len(examples) != size):
                    return
                batch = self._collated(examples if self.batched else examples[0], number)
                batch = self._transformed(batch, number)
            yield batch, len(examples) if self.batched else count_examples(batch)
            if len(examples) < (size or 1):
                return

    def announce(self, seed: int, epoch: int) -> None:
        """Call `set_epoch` once an epoch, and again if another loader may have changed it meanwhile."""
        for listener in self._listeners:
            if _told.get(id(listener)) != (self._token, epoch):
                reseed(seed, Stream.ORDER, epoch, 1)  # every process must draw alike in there
                listener.set_epoch(epoch)
                _told[id(listener)] = (self._token, epoch)

    def _whole(self, indices: Indices) -> Any:
        assert self._gather is not None
        try:
            own = isinstance(indices, np.ndarray)
            return self._gather(indices if own else as_rows(indices, len(self.dataset)))
        except (IndexError, TypeError) as error:
            raise _failed("reading a batch by the indices of the sampler or subset", error) from error

    def _examples(self, indices: Indices) -> Any:
        keys = indices.tolist() if isinstance(indices, np.ndarray) else indices
        if not _reads_batches(self.dataset):
            return [self._example(key) for key in keys]
        try:
            return self.dataset.__getitems__(keys)
        except Exception as error:
            raise _failed(f"reading examples {keys}", error) from error

    def _example(self, key: Any) -> Any:
        try:
            return self.dataset[key]
        except Exception as error:
            raise _failed(f"reading example {key!r}", error) from error

    def _collated(self, examples: Any, number: int) -> Any:
        try:
            return self.collate_fn(examples)
        except Exception as error:
            remedy = "Examples of different shapes or types need a collate_fn that pads or lists them."
            default = self.collate_fn is default_collate
            raise _failed(f"collating batch {number}", error, remedy if default else "") from error

    def _transformed(self, batch: Any, number: int) -> Any:
        if self.batch_transform is None:
            return batch
        try:
            transformed = self.batch_transform(batch)
        except Exception as error:
            raise _failed(f"batch_transform on batch {number}", error) from error
        if transformed is None:
            raise DataError("batch_transform returned None. Make it return the batch.")
        return transformed


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """Workers run torch on one thread, and a large sum rounds differently on several."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def _reads_batches(dataset: Any) -> bool:
    """Whether to call `__getitems__`: not if that would bypass a `__getitem__` written later."""
    if reads_as(dataset, Subset):
        return _reads_batches(dataset.dataset)
    for kind in type(dataset).__mro__:  # on the class, because a wrapper's __getattr__ forwards by accident
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


def _epoch_listeners(dataset: Any) -> list[Any]:
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    if isinstance(dataset, Subset):
        return _epoch_listeners(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [listener for part in dataset.datasets for listener in _epoch_listeners(part)]
    return []


def _failed(what: str, error: Exception, remedy: str = "") -> DataError:
    """An error that holds its own traceback as text, since no other kind leaves a worker."""
    if isinstance(error, TreadleError):
        return DataError(f"{what} failed: {error}")
    frames = "".join(traceback.format_tb(error.__traceback__)[1:])
    return DataError(f"{what} failed with {type(error).__name__}: {error}\n{frames}{remedy}".rstrip())
