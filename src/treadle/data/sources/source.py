"""One way for the Trainer to read any data: start at a position, and take batches with their counts."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from treadle.core.batch import count_examples
from treadle.core.errors import ConfigError, DataError, ResumeError, warn
from treadle.core.ranks import ranks
from treadle.core.seeds import RngStream, reseed
from treadle.data.encoding import Encoding, encoding_of
from treadle.data.fingerprint import fingerprint, length_of, sampler_fingerprint
from treadle.data.loader import WRAPPED_EPOCH, Loader, why_empty
from treadle.data.readers.fetch import Batches, Counted
from treadle.data.readers.iterable import has_state
from treadle.data.readers.order import generators_of, samplers_within
from treadle.data.readers.stream import StreamReader
from treadle.data.sources.clone import clone_loader, is_indexed
from treadle.distributed.communicator import Share

OF_EACH_RANK = "ranks"  # the key of a state in which each rank has a position of its own


class BatchSource:
    """Any iterable of batches. It resumes through its own `state_dict` if it has one, else by replay.

    A feed reseeds the global generators, and leaves preserving them to its caller.
    """

    share, may_be_empty = Share(), False  # for several ranks

    def __init__(self, data: Any, name: str) -> None:
        self.data = data
        self.name = name
        self.length = length_of(data)  # batches an epoch; an iterable dataset's may be a guess
        self._resumed: Mapping[str, Any] | None = None
        self._saved_before_peek: Any = None
        self._batches: Batches | None = None
        self._peeked: list[Counted] = []
        self._taken = 0
        self._stateful = data if has_state(data) else None  # what keeps the position, if anything does
        self._samplers = _samplers(data)
        self._generators = generators_of(data, *self._samplers)
        self._generator_states: list[torch.Tensor] = []

    @property
    def is_open(self) -> bool:
        """Whether an epoch is being read."""
        return self._batches is not None

    @property
    def survives_failure(self) -> bool:
        """Whether `state_dict` still describes the last whole step after `take` has failed."""
        return self._stateful is None

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        """What the numbers in its dataset stand for, if that is known."""
        return encoding_of(self.data.dataset) if isinstance(self.data, Loader | DataLoader) else None

    def seed_or(self, default: int) -> int:
        """The data's own seed, if it has one."""
        return default

    def open(self, seed: int, epoch: int, start: int = 0, *, ahead: int = 0, pin: bool = False) -> None:
        """Start reading at batch `start` of an epoch. `ahead` and `pin` are hints for workers."""
        self.close()
        self._taken = start
        self._batches = self._read(seed, epoch, start, ahead, pin)

    def take(self, count: int) -> tuple[list[Counted], bool]:
        """Up to `count` batches, and whether the epoch is known to have ended.

        Nothing is read ahead, as the next batch may depend on this update. So data of unknown length may
        end with an empty list.
        """
        assert self._batches is not None
        window, self._peeked = self._peeked, []
        window += itertools.islice(self._batches, count - len(window))
        self._taken += len(window)
        ended = len(window) < count
        if not ended and self._taken == self.length:  # a length is only a claim
            self._saved_before_peek = None if self._stateful is None else self._stateful.state_dict()
            self._peeked = list(itertools.islice(self._batches, 1))
            ended = not self._peeked
        if ended:
            self.close()
            if self._taken == 0 and not self.may_be_empty:
                raise DataError(why_empty(self.data, self.name))
        return window, ended

    def epoch(self, seed: int, *, pin: bool = False) -> Batches:
        """All of epoch 0, the same each time."""
        return self._epoch(seed, pin, 1)

    def _epoch(self, seed: int, pin: bool, at_a_time: int) -> Batches:
        states = [generator.get_state() for generator in self._generators]
        self.open(seed, 0, pin=pin)
        try:
            while self.is_open:
                yield from self.take(at_a_time)[0]
        finally:
            self.close()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)

    def close(self) -> None:
        """Stop reading the epoch."""
        if self._batches is not None:
            self._batches.close()
        self._batches, self._peeked = None, []

    def describe(self) -> dict[str, Any]:
        """What, of this data, defines the experiment."""
        if not isinstance(self.data, DataLoader):
            return {"loader": "iterable", **fingerprint(self.data)}
        return {
            "loader": "DataLoader",
            "batch_size": getattr(self.data.batch_sampler, "batch_size", None),
            "drop_last": self.data.drop_last,
            "order": ", ".join(map(sampler_fingerprint, self._samplers)),
            **fingerprint(self.data.dataset),
        }

    def state_dict(self) -> dict[str, Any]:
        if self._resumed is not None:
            return dict(self._resumed)
        # A replay starts at the epoch's beginning, so it needs private generators as they were there.
        states = self._generator_states if self.is_open else [each.get_state() for each in self._generators]
        if self._stateful is None:
            return {"generators": states}
        return {
            "generators": states,
            "own": self._saved_before_peek if self._peeked else self._stateful.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if OF_EACH_RANK in state:
            raise not_on_other_ranks(self.name)
        self._resumed = state

    def _read(self, seed: int, epoch: int, start: int, ahead: int, pin: bool) -> Batches:
        def announce() -> None:
            reseed(seed, RngStream.ORDER, epoch)
            for listener in (self.data, *self._samplers):
                if hasattr(listener, "set_epoch"):
                    listener.set_epoch(epoch)

        first = self._resume(epoch, start, announce)
        self._generator_states = [generator.get_state() for generator in self._generators]
        return self._replayed(seed, epoch, first, start)

    def _resume(self, epoch: int, start: int, announce: Callable[[], None]) -> int:
        """`_restore`, and call `set_epoch`, in the order in which the state was saved: that may rewind the data."""
        within = start > 0 and self._stateful is not None
        if within:
            announce()
        first = self._restore(epoch, start)
        if not within:
            announce()
        return first

    def _replayed(self, seed: int, epoch: int, first: int, start: int) -> Batches:
        scope, examples_in = contextvars.copy_context(), counter_for(self.data)
        scope.run(WRAPPED_EPOCH.set, epoch if self._stateful is None else None)
        batches = scope.run(iter, self.data)
        for number in itertools.count(first):
            reseed(seed, RngStream.LOAD, epoch, number)
            try:
                batch = scope.run(next, batches)
            except StopIteration:
                if number < start:
                    raise DataError(
                        f"{self.name} ended after {number} batches, but this run had already read {start} of "
                        "this epoch. Pass the data from its beginning, as when the run started."
                    ) from None
                return
            if number >= start:
                yield batch, examples_in(number, batch)

    def _restore(self, epoch: int, start: int) -> int:
        """Apply a loaded state, and return the number of the batch that the data will give first."""
        state, self._resumed = self._resumed, None
        if state is None:
            return 0
        if getattr(self.data, "persistent_workers", False) and epoch > 0 and "own" not in state:
            iter(self.data)  # a DataLoader's first pass draws differently from its later ones
            warn(
                "inexact-resume",
                f"{self.name} is a DataLoader with persistent workers, whose random state is not saved. The "
                "order resumes, but random augmentation will differ. treadle.Loader resumes exactly.",
            )
        for generator, saved in zip(self._generators, state.get("generators", ()), strict=False):
            generator.set_state(saved)
        if self._stateful is None or "own" not in state:
            return 0
        self._stateful.load_state_dict(state["own"])
        return start


class LoaderSource(BatchSource):
    """A Loader, which seeks to the position. Only an iterable dataset in it adds state."""

    data: Loader

    def __init__(self, data: Loader, name: str) -> None:
        super().__init__(data, name)
        self._source, self._generators = data._source, []
        self._stateful = None if self._source.state_dict() is None else self._source
        self._can_step_back = isinstance(self._source, StreamReader)  # its state is a few numbers, and its own

    @property
    def survives_failure(self) -> bool:
        return self._can_step_back or not self._source.keeps_position

    def seed_or(self, default: int) -> int:
        return self.data.seed

    def take(self, count: int) -> tuple[list[Counted], bool]:
        if not self._can_step_back:
            return super().take(count)
        before = self.state_dict()
        try:
            return super().take(count)
        except Exception:
            self._resumed = before
            raise

    def describe(self) -> dict[str, Any]:
        order = self.data._order
        return {
            "loader": "Loader",
            "batch_size": getattr(order.batch_sampler, "batch_size", self.data.batch_size),
            "drop_last": order.drop_last,
            "shuffle": order.shuffle,
            "seed": self.data.seed if self.data._seed_is_given else None,
            "order": ", ".join(map(sampler_fingerprint, self._samplers)) or None,
            **fingerprint(order.dataset),
        }

    def _read(self, seed: int, epoch: int, start: int, ahead: int, pin: bool) -> Batches:
        state, self._resumed = self._resumed, None
        if state is not None and "own" in state:
            self._source.load_state_dict(state["own"])
        length, batches = self.data._read(seed, epoch, start, ahead=ahead, pin=pin, share=self.share)
        self.length = self.length if length is None else length
        return batches


def source_for(data: Any, name: str) -> BatchSource:
    """The feed for the argument `name`, or a ConfigError if that is no source of batches."""
    check_batches(data, name)
    if any(isinstance(sampler, DistributedSampler) for sampler in _samplers(data)):
        raise ConfigError(
            f"{name} has a DistributedSampler, which repeats examples to even out ranks and hides the rest "
            "from the Trainer. Use shuffle=True in its place: splitting batches is the Trainer's job."
        )
    if length_of(data) == 0 and (ranks() == 1 or is_indexed(data)):  # another rank may have the batches
        raise ConfigError(why_empty(data, name))
    return LoaderSource(data, name) if isinstance(data, Loader) else BatchSource(data, name)


def not_on_other_ranks(name: str) -> ResumeError:
    return ResumeError(
        f"{name} gives each rank data of its own, and the run was saved on another number of ranks, so its position "
        "does not carry over. Continue on as many ranks as before."
    )


def check_batches(data: Any, name: str) -> None:
    """Refuse what is not an iterable of batches."""
    if isinstance(data, list | tuple) and any(isinstance(item, Loader | DataLoader) for item in data[:1]):
        raise ConfigError(
            f'{name} is a list of loaders. Only valid takes several, by name: {{"a": one, "b": another}}.'
        )
    examples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    arrays = isinstance(data, torch.Tensor | np.ndarray) or (
        type(data) is tuple and len(data) == 2 and all(hasattr(part, "shape") for part in data)
    )
    if examples or arrays or isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        dataset = "treadle.data.Arrays(x, y)" if arrays else "dataset"
        raise ConfigError(
            f"{name} must give batches, but is a {type(data).__name__}. "
            f"Pass treadle.Loader({dataset}, batch_size=64), or any iterable of batches."
        )


def counted(data: Any) -> Iterator[Counted]:
    """An ordinary pass over any iterable of batches, with the counts that it knows."""
    if isinstance(data, Loader):
        return data._next_epoch()
    examples_in = counter_for(data)
    return ((batch, examples_in(number, batch)) for number, batch in enumerate(data))


def for_prediction(data: Any) -> tuple[Any, NDArray[Any] | None]:
    """A loader that reads every example, and if a sampler chooses them, their keys as it gives them."""
    if not isinstance(data, Loader | DataLoader):
        return data, None
    if isinstance(data, DataLoader):
        if type(data).__iter__ is not DataLoader.__iter__ or isinstance(data.dataset, IterableDataset):
            return data, None
        data = clone_loader(data)
    loader = data._whole_and_unshuffled()
    if not _samplers(loader):
        return loader, None
    _, batches = loader._order.batches(loader.seed, 0)
    keys = np.asarray([key for batch in batches for key in (batch if loader._fetcher.batched else [batch])])
    return loader, keys if keys.ndim == 1 else None


def _samplers(data: Any) -> list[Any]:
    if not isinstance(data, Loader | DataLoader):
        return []
    return samplers_within(data.sampler if data.batch_sampler is None else data.batch_sampler)


def counter_for(data: Any) -> Callable[[int, Any], int]:
    """How to count a batch: from a stock DataLoader's arguments if they settle it, else by looking."""
    sampler = data.batch_sampler if isinstance(data, DataLoader) and data.in_order else None
    if type(sampler) is not BatchSampler or (examples := length_of(sampler.sampler)) is None:
        stacked = isinstance(data, DataLoader) and data.collate_fn is default_collate  # so a list holds fields
        return lambda _, batch: count_examples(tuple(batch) if stacked and type(batch) is list else batch)
    return lambda number, _: min(sampler.batch_size, examples - number * sampler.batch_size)
