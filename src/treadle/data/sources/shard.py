"""Sharding a source among ranks. Every rank counts every batch, and gets `NOTHING` in place of the others'."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from treadle.core.digests import digest
from treadle.core.errors import ConfigError, DataError
from treadle.core.seeds import RngStream, reseed
from treadle.core.torch_compat import copy_data_loader
from treadle.data.datasets.stream import is_stream
from treadle.data.fetching.fetcher import NOTHING, Batches, Fetcher
from treadle.data.fetching.retries import is_transient
from treadle.data.protocol import is_mix, wrapped_by
from treadle.data.readers.lanes import Plan, read_chunks
from treadle.data.readers.order import generators_of
from treadle.data.sources.clone import is_map_style
from treadle.data.sources.loaders import DataLoaderSource, LoaderSource
from treadle.data.sources.shard_iterable import ShardedIterableSource
from treadle.data.sources.source import BatchSource
from treadle.distributed.communicator import Communicator, Share

_COMPARED_RECORDS = 1000  # of a Stream's first shard


def shard_source(source: BatchSource, communicator: Communicator) -> BatchSource:
    """A source that gives this rank its share of `source`'s batches."""
    if communicator.world_size == 1:
        return source
    data = source.data
    is_loader = isinstance(source, LoaderSource)
    streams = _streams_of(data.dataset) if is_loader else []
    is_shardable_stream = bool(streams)
    if not (is_map_style(data) or is_shardable_stream):
        return ShardedIterableSource(source, communicator)
    shards = _digests_of(streams, communicator) if is_shardable_stream else None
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


def _streams_of(dataset: Any) -> list[Any]:
    return list(filter(is_stream, wrapped_by(dataset) if is_mix(dataset) else [dataset]))


def _digests_of(streams: list[Any], communicator: Communicator) -> list[bytes]:
    """All ranks raise if one cannot reach a shard. Otherwise they would take it that their data differs."""
    digests, failure = [], None
    try:
        digests = list(map(_stream_digest, streams))
    except DataError as error:
        failure = str(error)
    if failures := list(filter(None, communicator.all_gather_object(failure))):
        raise DataError(failures[0])
    return digests


def _stream_digest(stream: Any) -> bytes:
    """A hash of the shards and the first records. `read` may shard by rank, or machines hold different files."""
    chunks = read_chunks(Fetcher(stream, batched=False), stream, (0, 0, 0), Plan(), 0)
    first: list[bytes] = []
    try:
        for record in itertools.islice(itertools.chain.from_iterable(chunks), _COMPARED_RECORDS):
            first.append(digest(record.value))
    except Exception as error:
        if isinstance(error, DataError) and is_transient(error):  # any other error, the real read will report
            raise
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
