"""Making one batch from its key. The same code runs in the training process and in workers."""

import contextlib
import traceback
from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, default_convert

from treadle.core.batch import count_examples
from treadle.core.errors import DataError, TreadleError, note, warn
from treadle.core.seeds import RngStream, reseed
from treadle.data.collate import Mismatch, collate
from treadle.data.datasets.arrays import as_rows, reads_as, whole_batches
from treadle.data.readers.order import Indices
from treadle.data.readers.resources import MANY_GENERATORS, DatasetResources, resources_of, seeded_privately
from treadle.data.readers.skips import Skipped

Counted = tuple[Any, int]  # a batch, and the number of examples in it
Batches = Generator[Counted, None, None]

NOTHING: Counted = (None, 0)  # holds the place of a batch whose examples were all skipped
NOWHERE = -1

_told: dict[int, tuple[object, int] | None] = {}  # for each dataset, who last called its `set_epoch`, and with what


class Fetcher:
    """Reads, collates and transforms examples, seeded by the batch's key."""

    def __init__(
        self,
        dataset: Any,
        batched: bool,
        collate_fn: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        *,
        skips: bool = False,
        keeps_own_order: bool = False,  # so a generator in the dataset may be part of its state, and is left alone
    ) -> None:
        self.dataset = dataset
        self.batched = batched
        self.collate_fn = collate_fn or (default_collate if batched else default_convert)
        self.batch_transform = batch_transform
        self.skips, self.keeps_own_order = skips, keeps_own_order
        self.skipped: list[Skipped] = []
        self.place: Any = [NOWHERE]  # which example is being read. A worker shares it, in case it dies there
        self._listeners = _epoch_listeners(dataset)
        self._token = object()
        self._has_noted = self._has_looked_again = False
        self.refresh()

    def refresh(self) -> None:
        """Look at the dataset again: between epochs, users edit a subset's indices and swap tensors."""
        self._gather = whole_batches(self.dataset) if self.batched and self.collate_fn is default_collate else None
        self.runs_user_code = self._gather is None or self.batch_transform is not None or bool(self._listeners)
        self._reads_batches = self.batched and _reads_batches(self.dataset)
        self._generators = self._held_generators()
        if len(self._generators) > MANY_GENERATORS and not self._has_noted:
            self._has_noted = True
            note(f"The dataset holds {len(self._generators)} generators, each seeded for every batch. One is quicker.")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_heard": [_told.get(id(listener)) for listener in self._listeners]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the dataset has heard of the same epoch as its original."""
        vars(self).update(state)
        _told.update(zip(map(id, self._listeners), state["_heard"], strict=True))

    def user_parts(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "batch_transform": self.batch_transform}

    def holdings(self) -> DatasetResources:
        return resources_of(self.user_parts())

    def fetch(self, seed: int, epoch: int, number: int, indices: Indices) -> Counted:
        """Batch `number` of an epoch. The global generators are the caller's to preserve."""
        if not self.runs_user_code:  # so nothing can draw
            return self._whole(indices), len(indices)
        skipped = len(self.skipped)
        item = self._fetched(seed, epoch, number, indices)
        if not self._has_looked_again and self._new_generators():  # which that batch drew from unseeded
            del self.skipped[skipped:]
            return self._fetched(seed, epoch, number, indices)
        return item

    def look_again(self) -> None:
        """After a batch that cannot be made twice, find any generators that it has made."""
        if not self._has_looked_again and (names := self._new_generators()):
            warn(
                "private-generator",
                f"{names[0]} is made on first use, so each process's first batch draws from it unseeded, and a resume "
                "is not exact. Make it in __init__, or draw from the global generators.",
            )

    def _new_generators(self) -> list[str]:
        before, self._generators, self._has_looked_again = self._generators, self._held_generators(), True
        return [name for name in self._generators if name not in before]

    def _held_generators(self) -> dict[str, Any]:
        parts = self.user_parts() | ({"dataset": None} if self.keeps_own_order else {})
        return resources_of(parts).generators if self.runs_user_code else {}

    def _fetched(self, seed: int, epoch: int, number: int, indices: Indices) -> Counted:
        self.announce(seed, epoch)
        with self.seeded(seed, epoch, number):
            if self._gather is not None:
                return self._transformed(self._whole(indices), number), len(indices)
            keys = [indices] if not self.batched else indices.tolist() if type(indices) is np.ndarray else indices
            if self._reads_batches:
                return self.batch_of(*self._read_together(keys), number)
            return self.batch_of(*self.read_each(self.dataset.__getitem__, keys, keys), number)

    def seeded(self, seed: int, epoch: int, number: int, stream: RngStream = RngStream.LOAD, part: int = 0) -> Any:
        """A context for users' code. Workers run torch on one thread, and a large sum rounds differently on several."""
        reseed(seed, stream, epoch, number, part)
        if not self._generators:
            return _one_thread()
        context = contextlib.ExitStack()
        context.enter_context(seeded_privately(self._generators, seed, stream, epoch, number, part))
        context.enter_context(_one_thread())
        return context

    def announce(self, seed: int, epoch: int, *, again: bool = False) -> None:
        """Call `set_epoch` once an epoch, and again if another loader may have changed it meanwhile."""
        for listener in self._listeners:
            if again or _told.get(id(listener)) != (self._token, epoch):
                with self.seeded(seed, epoch, 1, RngStream.ORDER):  # every process must draw alike in there
                    listener.set_epoch(epoch)
                _told[id(listener)] = (self._token, epoch)

    def read_each(self, read: Callable[[Any], Any], items: Any, keys: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The example for each item, and their keys, less any that are skipped."""
        examples, lost, place = [], set(), self.place
        for place[0], item in enumerate(items):
            try:
                examples.append(read(item))
            except Exception as error:
                key = keys[place[0]]
                if not self.skips or isinstance(error, MemoryError):  # which is no fault of the example's
                    raise failed(f"reading example {key!r}", error) from error
                self.skipped.append(Skipped(key, f"example {key!r} failed with {type(error).__name__}: {error}"))
                lost.add(place[0])
        place[0] = NOWHERE
        return examples, [key for position, key in enumerate(keys) if position not in lost] if lost else keys

    def batch_of(self, examples: Any, keys: Sequence[Any], number: int) -> Counted:
        """Collate and transform the examples with these keys."""
        if self.skips and not len(keys):
            return NOTHING
        try:
            collated = (collate if self.collate_fn is default_collate else self.collate_fn)(
                examples if self.batched else examples[0]
            )
        except Mismatch as error:
            raise DataError(error.naming(keys) if error.examples is examples else str(error)) from None
        except Exception as error:
            raise failed(f"collating batch {number}", error) from error
        batch = self._transformed(collated, number)
        return batch, len(keys) if self.batched else count_examples(batch)

    def _whole(self, indices: Indices) -> Any:
        assert self._gather is not None
        try:
            own = isinstance(indices, np.ndarray)
            return self._gather(indices if own else as_rows(indices, len(self.dataset)))
        except (IndexError, TypeError) as error:
            raise failed("reading a batch by the indices of the sampler or subset", error) from error

    def _read_together(self, keys: Sequence[Any], *, sound: bool = False) -> tuple[Any, Sequence[Any]]:
        try:
            return self.dataset.__getitems__(keys), keys
        except Exception as error:
            # One at a time, to find which fail.
            good = keys if sound else self.read_each(lambda key: self.dataset.__getitems__([key]), keys, keys)[1]
            if len(good) == len(keys):
                raise failed(f"reading examples {keys}", error) from error
        return self._read_together(good, sound=True) if good else ([], [])

    def _transformed(self, batch: Any, number: int) -> Any:
        if self.batch_transform is None:
            return batch
        try:
            transformed = self.batch_transform(batch)
        except Exception as error:
            raise failed(f"batch_transform on batch {number}", error) from error
        if transformed is None:
            raise DataError("batch_transform returned None. Make it return the batch.")
        return transformed


class _one_thread:
    __slots__ = ("_threads",)

    def __enter__(self) -> None:
        self._threads = torch.get_num_threads()
        if self._threads > 1:
            torch.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        if self._threads > 1:
            torch.set_num_threads(self._threads)


def is_something(item: Counted) -> bool:
    """Whether an item has a batch, and is not the place of one."""
    return item[1] > 0 or item[0] is not None


def failed(what: str, error: Exception) -> DataError:
    """An error that holds its own traceback as text, since no other kind leaves a worker."""
    if isinstance(error, TreadleError):
        return DataError(f"{what} failed: {error}")
    frames = "".join(traceback.format_tb(error.__traceback__)[1:])
    return DataError(f"{what} failed with {type(error).__name__}: {error}\n{frames}".rstrip())


def _reads_batches(dataset: Any) -> bool:
    """Whether to call `__getitems__`: not if that would bypass a `__getitem__` written later."""
    if isinstance(dataset, Subset) and reads_as(dataset, Subset):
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
