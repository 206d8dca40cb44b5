"""The Fetcher, which turns a batch's indices into a collated, transformed batch."""

import contextlib
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, default_collate, default_convert

from treadle.core.batch import count_examples
from treadle.core.errors import DataError, TreadleError, note, warn
from treadle.core.seeds import RngStream, reseed
from treadle.data.collate import Mismatch, collate
from treadle.data.fetching.gather import whole_batches
from treadle.data.fetching.mixed import GatherMixed
from treadle.data.fetching.resident import UploadedRows, drawing_on_host, resident_data
from treadle.data.fetching.resources import MANY_GENERATORS, resources_of, seeded_generators
from treadle.data.fetching.skips import Skipped
from treadle.data.protocol import Unwrapped, as_rows, reads_as, walk, wrapped_by

Indices = Any  # of one batch: an array of rows, a list of a sampler's keys, `UploadedRows`, `Picks`, or a single key
Counted = tuple[Any, int]  # a batch, and the number of examples in it
Batches = Generator[Counted, None, None]

NOTHING: Counted = (None, 0)  # stands for a batch that is another rank's, or whose examples were all skipped
NO_EXAMPLE = -1  # a Fetcher's progress while it is not reading an example

# By a dataset's id: the token of the Fetcher that last called its `set_epoch`, and the epoch. Loaders share datasets.
_last_set_epoch: dict[int, tuple[object, int] | None] = {}


@dataclass(eq=False)
class Fetcher:
    """Reads, collates and transforms the examples of one batch, with the generators seeded for that batch."""

    dataset: Any
    batched: bool  # False for batch_size=None
    collate_fn: Any = None
    batch_transform: Callable[[Any], Any] | None = None
    skips_errors: bool = False
    seeds_dataset: bool = True  # False if a generator that the dataset holds may be part of its own saved state

    def __post_init__(self) -> None:
        self.collate_fn = self.collate_fn or (default_collate if self.batched else default_convert)
        self.skipped: list[Skipped] = []
        self._progress: Any = [NO_EXAMPLE]
        self._epoch_listeners = _epoch_listeners(self.dataset)
        self._token = object()
        self._has_noted = self._has_rescanned = False
        self.refresh()

    def fetch(self, seed: int, epoch: int, number: int, indices: Indices) -> Counted:
        """Make batch `number` of an epoch. This reseeds the global generators, and does not restore them."""
        if not self.runs_user_code:  # so there is nothing to seed
            return self._read_whole_batch(indices), len(indices)
        already_skipped = len(self.skipped)
        item = self._fetch_seeded(seed, epoch, number, indices)
        if self._find_new_generators():  # that batch created a generator, and drew from it unseeded
            del self.skipped[already_skipped:]
            return self._fetch_seeded(seed, epoch, number, indices)
        return item

    def _fetch_seeded(self, seed: int, epoch: int, number: int, indices: Indices) -> Counted:
        self.set_epoch(seed, epoch)
        with self.seeded(seed, epoch, number):
            if self.whole_batches is not None:
                return self._transform(self._read_whole_batch(indices), number), len(indices)
            keys = keys_of(indices) if self.batched else [indices]
            if self._uses_getitems:
                return self.collate(*self._read_with_getitems(keys), number)
            return self.collate(*self.read_each(self.dataset.__getitem__, keys, keys), number)

    def read_each(self, read: Callable[[Any], Any], items: Any, keys: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """Call `read` on each item. Returns the examples and their keys, without any that were skipped."""
        examples, kept_keys = [], []
        for position, (item, key) in enumerate(zip(items, keys, strict=True)):
            self._progress[0] = position
            try:
                examples.append(read(item))
                kept_keys.append(key)
            except Exception as error:
                if not self.skips_errors or isinstance(error, MemoryError):  # which is not the example's fault
                    raise wrap_error(f"reading example {key!r}", error) from error
                self.skipped.append(Skipped(key, f"example {key!r} failed with {type(error).__name__}: {error}"))
        self._progress[0] = NO_EXAMPLE
        return examples, kept_keys

    def collate(self, examples: Any, keys: Sequence[Any], number: int) -> Counted:
        """Run `collate_fn` and `batch_transform`. The keys and the batch's number are for error messages."""
        if self.skips_errors and not len(keys):
            return NOTHING
        collate_fn = collate if self.collate_fn is default_collate else self.collate_fn
        try:
            collated = collate_fn(examples if self.batched else examples[0])
        except Mismatch as error:
            raise DataError(error.naming(keys) if error.examples is examples else str(error)) from None
        except Exception as error:
            raise wrap_error(f"collating batch {number}", error) from error
        batch = self._transform(collated, number)
        return batch, len(keys) if self.batched else count_examples(batch)

    @contextlib.contextmanager
    def seeded(
        self, seed: int, epoch: int, number: int, stream: RngStream = RngStream.LOAD, part: int = 0
    ) -> Iterator[None]:
        """Run the user's code seeded, and on one torch thread as in a worker: large sums round differently on more."""
        key = (seed, stream, epoch, number, part)
        reseed(*key)
        if (threads := torch.get_num_threads()) > 1:
            torch.set_num_threads(1)
        try:
            with seeded_generators(self._generators, *key) if self._generators else contextlib.nullcontext():
                yield
        finally:
            if threads > 1:
                torch.set_num_threads(threads)

    def set_epoch(self, seed: int, epoch: int, *, force: bool = False) -> None:
        """Call the dataset's `set_epoch` once an epoch, and again if another Loader has called it since."""
        for listener in self._epoch_listeners:
            if force or _last_set_epoch.get(id(listener)) != (self._token, epoch):
                with self.seeded(seed, epoch, 1, RngStream.ORDER):  # so that it draws the same in every process
                    listener.set_epoch(epoch)
                _last_set_epoch[id(listener)] = (self._token, epoch)

    def refresh(self) -> None:
        """Inspect the dataset again. Between epochs, users edit a Subset's indices and swap tensors."""
        collates_by_default = self.batched and self.collate_fn is default_collate
        self.whole_batches = whole_batches(self.dataset) if collates_by_default else None
        self.resident = resident_data(self.whole_batches, self.dataset)
        has_callbacks = self.batch_transform is not None or bool(self._epoch_listeners)
        self.runs_user_code = self.whole_batches is None or has_callbacks
        self._uses_getitems = self.batched and uses_getitems(self.dataset)
        self._generators = self._find_generators()
        if len(self._generators) > MANY_GENERATORS and not self._has_noted:
            self._has_noted = True
            note(f"The dataset holds {len(self._generators)} generators, each seeded for every batch. One is quicker.")

    def user_objects(self) -> dict[str, Any]:
        return {"dataset": self.dataset, "collate_fn": self.collate_fn, "batch_transform": self.batch_transform}

    def share_progress(self, shared: memoryview) -> None:
        """Write the progress to `shared[0]` from now on, so that a worker's parent can tell where it died."""
        self._progress = shared

    def set_progress(self, position: int) -> None:
        self._progress[0] = position

    def warn_of_new_generators(self) -> None:
        """Warn if the first batch created a generator. This is for readers that cannot make a batch twice."""
        if names := self._find_new_generators():
            warn(
                "private-generator",
                f"{names[0]} is made on first use, so each process's first batch draws from it unseeded, and a resume "
                "is not exact. Make it in __init__, or draw from the global generators.",
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_epochs_set": [_last_set_epoch.get(id(each)) for each in self._epoch_listeners]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker's copy of the dataset is already at its original's epoch, and needs no second `set_epoch`."""
        vars(self).update(state)
        _last_set_epoch.update(zip(map(id, self._epoch_listeners), state["_epochs_set"], strict=True))

    def _find_new_generators(self) -> list[str]:
        """The names of generators that have appeared since `refresh`. Only the first call looks."""
        if self._has_rescanned:
            return []
        self._has_rescanned = True
        known = self._generators
        self._generators = self._find_generators()
        return [name for name in self._generators if name not in known]

    def _find_generators(self) -> dict[str, Any]:
        objects = self.user_objects() | ({} if self.seeds_dataset else {"dataset": None})
        return resources_of(objects).generators if self.runs_user_code else {}

    def _read_whole_batch(self, indices: Indices) -> Any:
        if isinstance(indices, UploadedRows):
            return indices.gather()
        assert self.whole_batches is not None
        try:
            if isinstance(self.whole_batches, GatherMixed):  # which checks its own keys
                return self.whole_batches(indices)
            is_checked = isinstance(indices, np.ndarray)  # only the Loader's own order comes as an array
            return self.whole_batches(indices if is_checked else as_rows(indices, len(self.dataset)))
        except (IndexError, TypeError) as error:
            raise wrap_error("reading a batch by the indices of the sampler or subset", error) from error

    def _read_with_getitems(self, keys: Sequence[Any], *, is_retry: bool = False) -> tuple[Any, Sequence[Any]]:
        try:
            return self.dataset.__getitems__(keys), keys
        except Exception as error:  # read them one at a time, to find which fail
            good = keys if is_retry else self.read_each(lambda key: self.dataset.__getitems__([key]), keys, keys)[1]
            if len(good) == len(keys):
                raise wrap_error(f"reading examples {keys}", error) from error
        return self._read_with_getitems(good, is_retry=True) if good else ([], [])

    def _transform(self, batch: Any, number: int) -> Any:
        if self.batch_transform is None:
            return batch
        try:
            with contextlib.nullcontext() if self.resident is None else drawing_on_host():
                transformed = self.batch_transform(batch)
        except Exception as error:
            raise wrap_error(f"batch_transform on batch {number}", error) from error
        if transformed is None:
            raise DataError("batch_transform returned None. Make it return the batch.")
        return transformed


def keys_of(indices: Indices) -> Any:
    """A batch's indices as datasets expect them: Python ints, not NumPy's."""
    return indices.tolist() if type(indices) is np.ndarray else indices


def is_something(item: Counted) -> bool:
    """Whether `item` holds a batch, and is not the placeholder `NOTHING`."""
    return item[1] > 0 or item[0] is not None


def wrap_error(what: str, error: Exception) -> DataError:
    """A DataError that has the original's traceback in its text, since a traceback cannot leave a worker."""
    if isinstance(error, TreadleError):
        return DataError(f"{what} failed: {error}")
    frames = "".join(traceback.format_tb(error.__traceback__)[1:])
    return DataError(f"{what} failed with {type(error).__name__}: {error}\n{frames}".rstrip())


def uses_getitems(dataset: Any) -> bool:
    """Whether to call `__getitems__`. Not if that would bypass a subclass's `__getitem__`."""
    base = Unwrapped(dataset, lambda each: reads_as(each, Subset)).base
    for kind in type(base).__mro__:  # on the class, because a wrapper's __getattr__ forwards by accident
        if "__getitems__" in vars(kind) or "__getitem__" in vars(kind):
            return callable(vars(kind).get("__getitems__"))
    return False


def _epoch_listeners(dataset: Any) -> list[Any]:
    """The outermost datasets that have `set_epoch`."""
    parts = walk(dataset, lambda part: [] if hasattr(part, "set_epoch") else wrapped_by(part))
    return [part for part in parts if hasattr(part, "set_epoch")]
