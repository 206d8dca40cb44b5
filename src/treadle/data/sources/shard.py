"""Sharding a source among ranks. Every rank counts every batch, and gets `NOTHING` in place of the others'."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from treadle.core.digests import digest
from treadle.core.errors import ConfigError, DataError, note
from treadle.core.seeds import RngStream, reseed
from treadle.core.torch_compat import copy_data_loader
from treadle.data.datasets.stream import is_stream
from treadle.data.encoding import Encoding
from treadle.data.fetching.fetcher import NOTHING, Batches, Counted
from treadle.data.readers.order import generators_of
from treadle.data.sources.clone import is_map_style
from treadle.data.sources.loaders import DataLoaderSource, LoaderSource
from treadle.data.sources.source import PER_RANK, BatchSource, rank_count_changed
from treadle.distributed.communicator import Communicator, Share


def shard_source(source: BatchSource, communicator: Communicator) -> BatchSource:
    """A source that gives this rank its share of `source`'s batches."""
    if communicator.world_size == 1:
        return source
    data = source.data
    is_loader = isinstance(source, LoaderSource)
    is_shardable_stream = is_loader and is_stream(data.dataset)
    if not (is_map_style(data) or is_shardable_stream):
        return ShardedIterableSource(source, communicator)
    shards = _stream_digest(data.dataset) if is_shardable_stream else None
    described = communicator.all_gather_object(source.describe() | {"seed": None, "shards": shards})
    differing = [name for name in described[0] if any(each.get(name) != described[0][name] for each in described)]
    if differing and is_shardable_stream:
        return ShardedIterableSource(source, communicator)
    if differing:
        raise ConfigError(
            f"{source.name} is not the same on all ranks: it differs in {', '.join(differing)}. Call treadle.seed "
            "before making or splitting the data, and give every rank all of it: dividing it is the Trainer's job."
        )
    generators = generators_of(*source.samplers, *([] if is_loader else [data]))
    states = communicator.broadcast([each.get_state() for each in generators])
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)
    check_order = functools.partial(_check_same_order, source.name, communicator)
    share = Share(communicator.rank, communicator.world_size, check_order)
    return (LoaderSource if is_loader else ShardedDataLoaderSource)(data, source.name, share)


def _check_same_order(name: str, communicator: Communicator, order: Any) -> None:
    if len(set(communicator.all_gather_object(digest(order)))) > 1:
        raise ConfigError(
            f"the sampler of {name} gives each rank another order, so dividing it would drop and repeat examples. Make "
            "it give all examples alike on every rank: seed it, or use the global generators, and ignore the rank."
        )


def _stream_digest(stream: Any) -> bytes:
    """A hash of the shards and the first record. `read` may shard by rank, or machines hold different files."""
    reseed(0, RngStream.SHARD)
    first = []
    with contextlib.suppress(Exception):  # the real read will report it
        first = list(itertools.islice(stream.read(stream.shards[0]), 1))
    return digest([[os.fspath(each) if isinstance(each, os.PathLike) else each for each in stream.shards], first])


class ShardedDataLoaderSource(DataLoaderSource):
    """A DataLoader on a map-style dataset. Every rank runs the whole sampler, and loads only its own batches."""

    @functools.cached_property
    def _sharded(self) -> tuple[DataLoader[Any], "_ShardedSampler"]:
        """A copy of the DataLoader, and its sampler. It is made once, because its workers may be persistent."""
        name = "sampler" if self.data.batch_sampler is None else "batch_sampler"
        sampler = _ShardedSampler(getattr(self._loader, name), self.share)
        return copy_data_loader(self.data, **{name: sampler}), sampler

    def _iterable(self) -> Any:
        return self._sharded[0]

    def _replay(self, seed: int, epoch: int, first: int, start: int) -> Batches:
        loader, sampler = self._sharded
        sampler.call_before_each(None if loader.num_workers else functools.partial(reseed, seed, RngStream.LOAD, epoch))
        count_batch = self._batch_counter()
        next_number = start
        for number, batch in zip(itertools.count(self.share.rank, self.share.world_size), self._iterate(loader)):
            if self._replay_check is not None:
                self._replay_check.see(number, batch)
            if number >= start:
                yield from itertools.repeat(NOTHING, number - next_number)
                yield batch, count_batch(number, batch)
                next_number = number + 1
        yield from itertools.repeat(NOTHING, sampler.seen - next_number)


class _ShardedSampler:
    """Yields this rank's share of a sampler's items."""

    def __init__(self, sampler: Any, share: Share) -> None:
        self.sampler, self.share = sampler, share
        self.seen = 0  # items of this epoch, for all ranks
        self._before_each: Callable[[int], None] | None = None

    def call_before_each(self, function: Callable[[int], None] | None) -> None:
        """Without workers a batch is loaded right after it is sampled, so this is where it can be seeded."""
        self._before_each = function

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.sampler)
        for number in itertools.count():
            self.seen = number
            if self._before_each is not None:
                self._before_each(number)
            upcoming = list(itertools.islice(items, 1))
            if number == 0:
                self.share.confirm(upcoming)
            if not upcoming:
                return
            if self.share.has(number):
                yield upcoming[0]


class ShardedIterableSource(BatchSource):
    """Data with an order of its own, which may or may not already be sharded by rank.

    If all ranks start with the same batch, each reads everything and keeps its share. If not, each uses all it reads.
    """

    def __init__(self, source: BatchSource, communicator: Communicator) -> None:
        super().__init__(source.data, source.name)
        self.inner = type(source)(source.data, source.name, may_be_empty=True)  # another rank may have the batches
        self.communicator = communicator
        self._lengths_differ = len(set(communicator.all_gather_object(self.inner.length))) > 1
        self.length = None if self._lengths_differ else self.inner.length
        self._is_presharded: bool | None = None  # unknown until the first batch
        self._number = 0  # of the next batch, counted over all ranks
        self._local_taken = 0
        self._is_open = self._local_ended = self._has_local_position = False

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def encoding(self) -> Encoding | None:
        return self.inner.encoding

    @property
    def epoch_length(self) -> int | None:
        return None if self.length is None else self.inner.epoch_length

    @property
    def replay_remedy(self) -> str | None:
        return self.inner.replay_remedy

    def prepare_for_saves(self) -> None:
        self.inner.prepare_for_saves()

    def seed_or(self, default: int) -> int:
        return self.inner.seed_or(default)

    def describe(self) -> dict[str, Any]:
        return self.inner.describe()

    def open(self, seed: int, epoch: int, start: int = 0, *, ahead: int = 0, pin: bool = False) -> None:
        self._is_open = True
        self._number = start
        if not start:
            self._local_taken, self._local_ended = 0, False
        elif self._is_presharded and not self._has_local_position:
            raise rank_count_changed(self.name)
        if not self._local_ended:
            self.inner.open(seed, epoch, self._local_taken if self._is_presharded else start, ahead=ahead, pin=pin)

    def take(self, count: int) -> tuple[list[Counted], bool]:
        share = self.communicator.share
        local = self._detect_sharding() if self._is_presharded is None else []
        wanted = max(count // share.world_size if self._is_presharded else count, 1)
        local += self._take_local(wanted - len(local))
        sizes, ends = zip(*self.communicator.all_gather(len(local), self._local_ended), strict=True)
        if self._is_presharded:
            local += [NOTHING] * (int(max(sizes)) - len(local))
            window = [item if rank == share.rank else NOTHING for item in local for rank in range(share.world_size)]
        elif len(set(sizes)) > 1:
            raise DataError(
                f"{self.name} began with the same batch on all ranks, so it was divided among them, but it ends sooner "
                "on one. Give all ranks the same data, or each different data."
            )
        else:
            window = [item if share.has(number) else NOTHING for number, item in enumerate(local, self._number)]
        self._number += len(window)
        self._has_local_position = False
        if all(ends):
            self.close()
            if not self._number:
                raise DataError(self.inner.why_empty())
        return window, all(ends)

    def epoch(self, seed: int, *, pin: bool = False) -> Batches:
        generators = generators_of(self.data, *self.inner.samplers)
        return self._whole_epoch(seed, pin, self.communicator.world_size, generators)

    def close(self) -> None:
        self.inner.close()
        self._is_open = False

    def state_dict(self) -> dict[str, Any]:
        is_between_epochs = not self._is_open and not self._has_local_position
        if not self._is_presharded or (is_between_epochs and self.inner.survives_failure):
            return self.inner.state_dict()
        local = {"taken": self._local_taken, "ended": self._local_ended, "state": self.inner.state_dict()}
        return {PER_RANK: self.communicator.all_gather_object(local)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if PER_RANK in state:
            if len(state[PER_RANK]) != self.communicator.world_size:
                raise rank_count_changed(self.name)
            local = state[PER_RANK][self.communicator.rank]
            self._local_taken, self._local_ended, state = local["taken"], local["ended"], local["state"]
            self._is_presharded = self._has_local_position = True
            self.length = None
        self.inner.load_state_dict(state)

    def _detect_sharding(self) -> list[Counted]:
        """Read the first batch, compare it across ranks, and return it."""
        first = self._take_local(1)
        self._is_presharded = self._lengths_differ or len(set(self.communicator.all_gather_object(digest(first)))) > 1
        if self._is_presharded:
            if self._number:
                raise rank_count_changed(self.name)
            if self.communicator.rank == 0:
                note(f"{self.name} gives each rank other batches, so each uses all of its own.")
            self.length = None
        return first

    def _take_local(self, count: int) -> list[Counted]:
        if self._local_ended or not count:
            return []
        window, self._local_ended = self.inner.take(count)
        self._local_taken += len(window)
        return window
