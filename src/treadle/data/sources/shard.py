"""Dividing a feed among ranks. Each sees every batch's place, and has NOTHING in those of the others."""

import contextlib
import copy
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from treadle.core.digests import digest
from treadle.core.errors import ConfigError, DataError, note
from treadle.core.seeds import RngStream, reseed
from treadle.data.datasets.stream import is_stream
from treadle.data.loader import Loader, why_empty
from treadle.data.readers.fetch import NOTHING, Batches, Counted
from treadle.data.readers.order import generators_of
from treadle.data.sources.clone import can_clone
from treadle.data.sources.source import OF_EACH_RANK, BatchSource, counter_for, not_on_other_ranks
from treadle.distributed.communicator import Communicator, Share


def shard_source(feed: BatchSource, ranks: Communicator) -> BatchSource:
    if ranks.count == 1:
        return feed
    data = feed.data
    is_indexed = can_clone(data) and not isinstance(data.dataset, IterableDataset)
    if not is_indexed and not (isinstance(data, Loader) and is_stream(data.dataset)):
        return Compared(feed, ranks)
    described = ranks.all_gather_object(
        feed.describe() | {"seed": None, "shards": None if is_indexed else _glimpse(data.dataset)}
    )
    differing = [name for name in described[0] if any(each.get(name) != described[0][name] for each in described)]
    if differing and not is_indexed:
        return Compared(feed, ranks)
    if differing:
        raise ConfigError(
            f"{feed.name} is not the same on all ranks: it differs in {', '.join(differing)}. Call treadle.seed before "
            "making or splitting the data, and give every rank all of it: dividing it is the Trainer's job."
        )
    feed = feed if isinstance(data, Loader) else DataLoaderSource(data, feed.name)
    generators = generators_of(*feed._samplers, *([] if isinstance(data, Loader) else [data]))
    for generator, state in zip(generators, ranks.broadcast([each.get_state() for each in generators]), strict=True):
        generator.set_state(state)
    feed.share = Share(ranks.rank, ranks.count, functools.partial(_confirm, feed.name, ranks))
    return feed


def _confirm(name: str, ranks: Communicator, order: Any) -> None:
    if len(set(ranks.all_gather_object(digest(order)))) > 1:
        raise ConfigError(
            f"the sampler of {name} gives each rank another order, so dividing it would drop and repeat examples. Make "
            "it give all examples alike on every rank: seed it, or use the global generators, and ignore the rank."
        )


def _glimpse(stream: Any) -> bytes:
    """Its shards, and the first record: `read` may divide them itself, or machines have other files of one name."""
    reseed(0, RngStream.SHARD)
    first = []
    with contextlib.suppress(Exception):  # which reading proper will report
        first = list(itertools.islice(stream.read(stream.shards[0]), 1))
    return digest([[os.fspath(each) if isinstance(each, os.PathLike) else each for each in stream.shards], first])


class DataLoaderSource(BatchSource):
    """A DataLoader on a dataset that is read by index. Every rank runs its sampler, and loads its own batches."""

    _copy: Any = None  # kept, as its workers may persist

    def _replayed(self, seed: int, epoch: int, first: int, start: int) -> Batches:
        data: DataLoader[Any] = self.data
        name = "sampler" if data.batch_sampler is None else "batch_sampler"
        if self._copy is None:
            self._copy = copy.copy(data)
            vars(self._copy).update({name: _Strided(getattr(data, name)), "_iterator": None})
        strided, examples_in = getattr(self._copy, name), counter_for(data)
        strided.share, strided.reseed = (
            self.share,
            None if data.num_workers else functools.partial(reseed, seed, RngStream.LOAD, epoch),
        )
        number = 0
        for batch in self._copy:
            while not self.share.has(number):
                yield from [NOTHING] * (number >= start)
                number += 1
            yield from [(batch, examples_in(number, batch))] * (number >= start)
            number += 1
        yield from [NOTHING] * (strided.listed - max(number, start))


class _Strided:
    def __init__(self, sampler: Any) -> None:
        self.sampler, self.listed = sampler, 0
        self.share: Any = None
        self.reseed: Any = None

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.sampler)
        for self.listed in itertools.count():
            if self.reseed is not None:  # the batch is loaded next, in this process
                self.reseed(self.listed)
            batch = list(itertools.islice(batches, 1))
            if not self.listed:
                self.share.confirm(batch)
            if not batch:
                return
            yield from batch * self.share.has(self.listed)


class Compared(BatchSource):
    """Data that has an order of its own, and may or may not have divided itself.

    If all ranks begin with the same batch, each reads all and keeps its share. If not, each uses all of its own.
    """

    def __init__(self, inner: BatchSource, ranks: Communicator) -> None:
        super().__init__(inner.data, inner.name)
        self.inner, self.ranks = inner, ranks
        self._is_own: bool | None = None  # until the first batch shows
        inner.may_be_empty = True
        self._lengths = ranks.all_gather_object(inner.length)
        self._is_open, self._number, self._own_taken, self._own_ended = False, 0, 0, False
        self._knows_own_place = False
        self.length = None if len(set(self._lengths)) > 1 else inner.length

    @property
    def is_open(self) -> bool:
        return self._is_open

    def seed_or(self, default: int) -> int:
        return self.inner.seed_or(default)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe()

    def open(self, seed: int, epoch: int, start: int = 0, *, ahead: int = 0, pin: bool = False) -> None:
        self._is_open, self._number = True, start
        if not start:
            self._own_taken, self._own_ended = 0, False
        elif self._is_own and not self._knows_own_place:
            raise not_on_other_ranks(self.name)
        if not self._own_ended:
            self.inner.open(seed, epoch, self._own_taken if self._is_own else start, ahead=ahead, pin=pin)

    def take(self, count: int) -> tuple[list[Counted], bool]:
        share, first = self.ranks.share, self._decide() if self._is_own is None else []
        own = first + self._more(max(count // share.count if self._is_own else count, 1) - len(first))
        sizes, ends = zip(*self.ranks.all_gather(len(own), self._own_ended), strict=True)
        if self._is_own:
            own += [NOTHING] * (int(max(sizes)) - len(own))
            window = [item if rank == share.rank else NOTHING for item in own for rank in range(share.count)]
        elif len(set(sizes)) > 1:
            raise DataError(
                f"{self.name} began with the same batch on all ranks, so it was divided among them, but it ends sooner "
                "on one. Give all ranks the same data, or each different data."
            )
        else:
            window = [item if share.has(number) else NOTHING for number, item in enumerate(own, self._number)]
        self._number, self._knows_own_place = self._number + len(window), False
        if all(ends):
            self.close()
            if not self._number:
                raise DataError(why_empty(self.data, self.name))
        return window, all(ends)

    def epoch(self, seed: int, *, pin: bool = False) -> Batches:
        return self._epoch(seed, pin, self.ranks.count)

    def close(self) -> None:
        self.inner.close()
        self._is_open = False

    def state_dict(self) -> dict[str, Any]:
        if not self._is_own or (not self._is_open and not self._knows_own_place and self.inner.survives_failure):
            return self.inner.state_dict()
        own = {"taken": self._own_taken, "ended": self._own_ended, "state": self.inner.state_dict()}
        return {OF_EACH_RANK: self.ranks.all_gather_object(own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if OF_EACH_RANK in state:
            if len(state[OF_EACH_RANK]) != self.ranks.count:
                raise not_on_other_ranks(self.name)
            own = state[OF_EACH_RANK][self.ranks.rank]
            self._own_taken, self._own_ended, state = own["taken"], own["ended"], own["state"]
            self._is_own = self._knows_own_place = True
            self.length = None
        self.inner.load_state_dict(state)

    def _decide(self) -> list[Counted]:
        first = self._more(1)
        self._is_own = len(set(self._lengths)) > 1 or len(set(self.ranks.all_gather_object(digest(first)))) > 1
        if self._is_own and self._number:
            raise not_on_other_ranks(self.name)
        if self._is_own and not self.ranks.rank:
            note(f"{self.name} gives each rank other batches, so each uses all of its own.")
        if self._is_own:
            self.length = None
        return first

    def _more(self, count: int) -> list[Counted]:
        if self._own_ended or not count:
            return []
        window, self._own_ended = self.inner.take(count)
        self._own_taken += len(window)
        return window
