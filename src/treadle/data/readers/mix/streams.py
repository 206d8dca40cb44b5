"""The reader for a `Mix` that has Streams.

Workers read each source's records. This process deals them into batches, and sends each batch to a worker again, to be
transformed and collated. So shares are right example by example, and any worker can make any batch.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from treadle.core.errors import DataError
from treadle.data.fetching.fetcher import NOTHING, Batches, Counted, Fetcher
from treadle.data.readers.indexed import Epoch, Reader
from treadle.data.readers.lanes import describe_progress
from treadle.data.readers.mix.feeds import Item, RowFeed, State, StreamFeed, example_of
from treadle.data.readers.mix.laps import source_seed
from treadle.data.readers.mix.replies import Reply, Requests
from treadle.data.readers.mix.schedule import Schedule
from treadle.data.readers.order import Order
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable

_AT_ONCE = 4096  # turns to work out at a time


class MixPosition(NamedTuple):
    """The place after a batch."""

    seed: int | None
    epoch: int
    batches: int  # of this epoch
    examples: int  # of this epoch
    feeds: Mapping[str, State]  # also of the sources that have been removed, which may come back


class StreamMixReader(Reader):
    keeps_position = can_rewind = True

    def __init__(self) -> None:
        self._position = MixPosition(None, 0, 0, 0, {})

    def state_dict(self) -> dict[str, Any]:
        return {"mixed_streams": self._position._asdict()}

    def load_state_dict(self, state: Any) -> None:
        self._position = MixPosition(**state["mixed_streams"])

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        latest = self._position
        feeds = latest.feeds if latest.seed == seed and (latest.epoch, latest.batches) <= (epoch, start) else {}
        if latest.epoch == epoch and latest.batches <= start:
            self._position = latest._replace(seed=seed, feeds=feeds)
        else:
            self._position = MixPosition(seed, epoch, 0, 0, feeds)
        length = None
        if (size := order.dataset.size) is not None:
            length = self._position.batches + order.batches_in(max(size - self._position.examples, 0))
        return length, manager.tuned(self._batches(order, manager, seed, start, length), length)

    def _batches(self, order: Order, manager: WorkerManager, seed: int, start: int, length: int | None) -> Batches:
        """The position can restore any worker, so their count may change at any batch."""
        position = self._position
        with manager.pool() as pool:
            manager.end_stale_workers(pool, seed, position.epoch)
            while True:
                count = manager.count
                try:
                    pool.drain()
                    manager.resize(pool, count, seed, position.epoch)
                    dealer = _Dealer(order, Requests(pool), seed, position, manager.prefetch_depth(count))
                    for item, after in dealer.batches(start, length):
                        if self._position is position:  # or else a later `read` has taken over
                            self._position = after
                        position = after
                        if position.batches > start:
                            yield item
                            manager.check_open(pool)
                        if manager.count != count:
                            break
                    else:
                        return
                except Unsendable as error:
                    manager.fall_back_to_no_workers(error)
                    pool.shrink()


@dataclass
class _Dealer:
    """Deals the sources' records into batches, `depth` of them ahead of the consumer."""

    order: Order
    requests: Requests
    seed: int
    position: MixPosition  # after the last batch that was dealt
    depth: int

    def __post_init__(self) -> None:
        self._mix = self.order.dataset
        self._feeds: dict[str, RowFeed | StreamFeed] = {}
        self._turns = self._names_from(self.position.examples)

    def batches(self, start: int, length: int | None) -> Iterator[tuple[Counted, MixPosition]]:
        """Each batch with the position after it. A source that fails does so after the batches dealt before."""
        in_flight: collections.deque[tuple[Reply, MixPosition]] = collections.deque()
        failure = None
        while True:
            while failure is None and len(in_flight) < self.depth and self.position.batches != length:
                number = self.position.batches
                try:
                    items = self._deal()
                except DataError as error:
                    failure = error
                else:
                    is_wanted = number >= start and self.order.share.has(number)
                    in_flight.append((self._send(number, items) if is_wanted else lambda: NOTHING, self.position))
            if not in_flight:
                break
            reply, position = in_flight.popleft()
            yield reply(), position
        if failure is not None:
            raise failure

    def _deal(self) -> list[Item]:
        seed, epoch, batches, examples, states = self.position
        size = min(self.order.batch_size or 1, (self._mix.size or math.inf) - examples)
        turns = list(itertools.islice(self._turns, int(size)))
        taken = {name: iter(self._feed(name).take(count)) for name, count in collections.Counter(turns).items()}
        states = {**states, **{name: self._feeds[name].state_dict() for name in taken}}
        self.position = MixPosition(seed, epoch, batches + 1, examples + len(turns), states)
        return [next(taken[name]) for name in turns]

    def _feed(self, name: str) -> RowFeed | StreamFeed:
        """A source's feed. It is made at the first turn, so that a source with no weight is never opened."""
        if name not in self._feeds:
            source, seed, state = self._mix.sources[name], source_seed(self.seed, name), self.position.feeds.get(name)
            if isinstance(source, IterableDataset):
                self._feeds[name] = StreamFeed(self._mix, name, seed, state, self.requests, self.depth)
            else:
                self._feeds[name] = RowFeed(name, len(source), seed, state)
        return self._feeds[name]

    def _names_from(self, position: int) -> Iterator[str]:
        schedule = Schedule(self._mix.stages, self._mix.size or 0)
        for first in itertools.count(position, _AT_ONCE):
            yield from map(schedule.names.__getitem__, schedule.turns(self.position.epoch, first, _AT_ONCE).tolist())

    def _send(self, number: int, items: list[Item]) -> Reply:
        worker = number // self.order.share.world_size
        arguments = (self.seed, self.position.epoch, number, items, bool(self.requests.pool.workers))
        return self.requests.send(worker, functools.partial(describe_progress, ()), _make_batch, *arguments)


def _make_batch(worker: WorkerState, seed: int, epoch: int, number: int, items: list[Item], was_sent: bool) -> Counted:
    """In errors, an example is named by its source, its shard if it has one, and its row."""
    fetcher = worker.fetcher
    sources = fetcher.dataset.sources
    keys = [(name, row) if shard is None else (name, sources[name].shards[shard], row) for name, shard, row, _ in items]
    fetcher.set_epoch(seed, epoch)
    with fetcher.seeded(seed, epoch, number):
        read = functools.partial(example_of, sources, was_sent)
        item = fetcher.collate(*fetcher.read_each(read, items, keys), number)
    fetcher.warn_of_new_generators()
    return item
