"""The reader for an `IterableDataset`, which gives each example once whatever the number of workers.

A dataset that shards itself gets an iterator in each worker, and their batches alternate. Any other gets one iterator.
"""

import copy
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe

from treadle.core.errors import warn
from treadle.core.seeds import RngStream
from treadle.data.fetching.fetcher import NO_EXAMPLE, Batches, Counted, Fetcher, wrap_error
from treadle.data.fetching.resources import resources_of
from treadle.data.fetching.snapshot import warn_of_stale_workers
from treadle.data.hugging_face import is_shuffled_stream
from treadle.data.protocol import has_state
from treadle.data.readers.indexed import Epoch, Reader
from treadle.data.readers.order import Order
from treadle.data.readers.replay import Replay, remedy_for
from treadle.data.readers.sharding import ShardingProbe, asked_so_far, describe, goes_by_id_alone
from treadle.data.readers.sizes import EarlierSizes, size_of_batch
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Pool


@dataclass
class IteratorPosition:
    """How much of one iterator the consumer has taken."""

    batches: int = 0  # in this epoch
    ended: bool = False
    state: Any = None  # the dataset's `state_dict`, if it has one and a worker holds the dataset

    def advance(self, item: Counted | None, ended: bool, state: Any) -> None:
        """Move past an answer of the iterator: its batch if it had one, whether it has ended, and its state."""
        if item is not None:
            self.batches += 1
        self.ended = ended
        self.state = state


class EpochSpec(NamedTuple):
    """What all iterators of an epoch have in common."""

    seed: int
    epoch: int
    batch_size: int
    drop_last: bool
    sends_state: bool = False  # whether the dataset's state comes back with each batch
    earlier: Sequence[EarlierSizes] = ()  # for each iterator, if a resume has changed the batch size


Positions = list[IteratorPosition]


class _ShardsLate(Exception):
    """The only worker that reads the dataset has found, in mid-epoch, that it goes by the worker's id."""


class IterableReader(Reader):
    calls_dataset_iter = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.keeps_position = has_state(dataset) and not is_shuffled_stream(dataset)
        self.replay_remedy = None if self.keeps_position else remedy_for(dataset)
        self._replay = Replay("the IterableDataset", remedy_for(dataset))
        self._earlier: Sequence[EarlierSizes] = ()
        self._positions: Positions = []
        self._is_resuming = self._reads_in_process = self._has_warned = False
        self._iterators_for = {0: 1, 1: 1}  # the number of iterators for each worker count, once it is known
        self._compared = {0, 1}  # the worker counts at which the workers' examples need no further comparing
        self._lead = 0  # the batches that the first iterator gave in this epoch before others joined it

    def state_dict(self) -> dict[str, Any]:
        stored = [{"given": each.batches, "ended": each.ended, "state": each.state} for each in self._positions]
        if self.keeps_position and self._reads_in_process:
            stored[0]["state"] = self.dataset.state_dict()
        sizes = {"sizes": self._earlier} if self._earlier else {}
        lead = {"lead": self._lead} if self._lead else {}
        return {"readers": stored, **sizes, **lead, **self._replay.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._positions = [IteratorPosition(each["given"], each["ended"], each["state"]) for each in state["readers"]]
        self._earlier = state.get("sizes", ())
        self._lead = state.get("lead", 0)
        self._replay.load_state_dict(state)
        self._is_resuming = True
        self._reads_in_process = False

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        manager.fix_count_at_one("an IterableDataset's batches could depend on the count. Give a number for more")
        self._earlier = self._earlier if start else ()
        self._lead = self._lead if start else 0
        spec = EpochSpec(seed, epoch, order.batch_size or 1, order.drop_last, earlier=self._earlier)
        return None, self._batches(manager, spec, *self._starting_point(start))

    def _starting_point(self, start: int) -> tuple[Positions, bool, int]:
        """Where the iterators start, if known; whether to load their states; and how many batches to replay."""
        positions, is_resuming = self._positions, self._is_resuming
        self._is_resuming = False
        if is_resuming and start and positions:
            if self.keeps_position and start == sum(each.batches for each in positions):
                return positions, True, 0
            return [IteratorPosition() for _ in positions], False, start
        # Workers whose epoch was broken off have read ahead, so their state cannot carry over to this one.
        is_state_current = is_resuming or all(each.ended for each in positions)
        if self.keeps_position and not self._reads_in_process and is_state_current:
            return [IteratorPosition(state=each.state) for each in positions], is_resuming, start
        return [], is_resuming, start

    def _batches(
        self, manager: WorkerManager, spec: EpochSpec, positions: Positions, must_load: bool, replay: int
    ) -> Batches:
        """The epoch without its first `replay` batches. If other workers must take over, it replays up to there."""
        self._replay.begin(replay)
        while True:
            made = 0
            try:
                for item in self._interleave(manager, spec, list(map(copy.copy, positions)), must_load):
                    if replay or not self.keeps_position:
                        self._replay.see(made, item[0])
                    made += 1
                    if made > replay:
                        yield item
                    else:
                        manager.fetcher.skipped.clear()
                if made < replay:
                    self._replay.warn_of(f"it ended after {made} batches, and the run had read {replay}")
                return
            except Unsendable as error:
                manager.fall_back_to_no_workers(error)
            except _ShardsLate:
                self._lead = max(self._positions[0].batches, replay)
                positions = self._with_all_workers(manager, spec, positions)
            replay = max(made, replay)

    def _with_all_workers(self, manager: WorkerManager, spec: EpochSpec, positions: Positions) -> Positions:
        """The epoch's starting positions, with those of the other workers if they have examples of their own."""
        with manager.pool() as pool:
            iterators = self._probe(manager, pool, spec).compare_all({"id"})
        if iterators == 1:  # otherwise each epoch begins with one worker, as it does after a resume
            self._compared.add(manager.count)
        return [*positions, *(IteratorPosition() for _ in range(iterators - len(positions)))]

    def _probe(self, manager: WorkerManager, pool: Pool, spec: EpochSpec) -> ShardingProbe:
        start = functools.partial(_start, spec._replace(sends_state=self.keeps_position))
        return ShardingProbe(manager, pool, spec.seed, spec.epoch, spec.batch_size, start)

    def _interleave(self, manager: WorkerManager, spec: EpochSpec, positions: Positions, must_load: bool) -> Batches:
        with manager.pool(holds_state=self.keeps_position or manager.requested == "auto") as pool:
            # Kept workers are not replaced, since their copies of the dataset may hold the state of its passes.
            if changed := pool.unseen_changes(spec.seed, spec.epoch, additions=False):
                remedy = "Make the change in the dataset's set_epoch(epoch), or call loader.close() after it."
                warn_of_stale_workers(changed[0], remedy)
            self._positions = positions = self._open(manager, pool, spec, positions, must_load)
            self._reads_in_process = not pool.workers
            depth = math.ceil(manager.prefetch_depth(len(pool.workers)) / len(positions))

            def prefetch(index: int) -> None:
                while len(pool[index].pending) < depth and not positions[index].ended:
                    pool[index].send(describe, _next_batch)

            for index in range(len(positions)):
                prefetch(index)
            while unfinished := [index for index, position in enumerate(positions) if not position.ended]:
                index = min(unfinished, key=lambda index: positions[index].batches)
                if positions[0].batches < self._lead and not positions[0].ended:
                    index = 0
                item, ended, state, goes_by_id = pool[index].receive()
                if goes_by_id and len(positions) == 1 and manager.count not in self._compared:
                    raise _ShardsLate
                positions[index].advance(item, ended, state)
                prefetch(index)
                if item is not None:
                    yield item
                    manager.check_open(pool)

    def _open(
        self, manager: WorkerManager, pool: Pool, spec: EpochSpec, positions: Positions, must_load: bool
    ) -> Positions:
        """Start the iterators. Saved positions fix how many there are, whatever the worker count is now."""
        iterators = len(positions) or self._iterators_for.get(manager.count)
        if manager.count and not self._has_warned:
            self._warn_of_generators(manager)
        if iterators is None:
            probe = self._probe(manager, pool, spec)
            iterators = self._iterators_for[manager.count] = probe.detect()
            if probe.has_compared:
                self._compared.add(manager.count)
            if pool.workers:  # whose iterators are open
                return [IteratorPosition() for _ in range(iterators)]
        workers = iterators if manager.count or iterators > 1 else 0
        if workers != len(pool.workers) or not workers:  # then no worker still holds the last epoch's state
            pool.shrink()
            manager.resize(pool, workers, spec.seed, spec.epoch)
            must_load = True
        positions = positions or [IteratorPosition() for _ in range(iterators)]
        spec = spec._replace(sends_state=self.keeps_position and workers > 0)
        for index, position in enumerate(positions):
            start_at = position if must_load else IteratorPosition(position.batches)
            pool[index].send(describe, _open_iterator, spec, index, start_at)
        for index in range(iterators):
            pool[index].receive()
        return positions

    def _warn_of_generators(self, manager: WorkerManager) -> None:
        self._has_warned = True
        generators = resources_of({"dataset": self.dataset}).generators
        is_seeded = isinstance(self.dataset, IterDataPipe)  # whose shuffler seeds its generator from torch's
        varies_by_epoch = self.keeps_position or is_seeded or hasattr(self.dataset, "set_epoch")
        if generators and not (varies_by_epoch or manager.options.persistent_workers or manager.requested == "auto"):
            warn(
                "private-generator",
                f"{next(iter(generators))} is a generator of the dataset's own. Each epoch's workers get a new copy "
                "of it, so its draws repeat. Draw from the global generators, or pass persistent_workers=True.",
            )


class _BatchIterator:
    """One pass over the dataset, in the process that reads it."""

    def __init__(self, fetcher: Fetcher, spec: EpochSpec, index: int, position: IteratorPosition) -> None:
        self.fetcher, self.spec, self.index = fetcher, spec, index
        self.number, self.ended = position.batches, position.ended
        # `set_epoch` may rewind the dataset, so it comes before a mid-epoch state and after an end-of-epoch one.
        if position.batches:
            fetcher.set_epoch(spec.seed, spec.epoch)
        if position.state is not None:
            fetcher.dataset.load_state_dict(position.state)
        fetcher.set_epoch(spec.seed, spec.epoch, force=position.state is not None and not position.batches)
        self._examples = self._read(self.number * spec.batch_size)
        # All workers share a seed up to their first example, so a dataset may shuffle and then shard.
        with fetcher.seeded(spec.seed, spec.epoch, 2, RngStream.ORDER):
            self.first = [] if position.batches or position.ended else list(itertools.islice(self._examples, 1))

    def next(self) -> tuple[Counted | None, bool, Any]:
        """The next batch if there is one, whether the pass has ended, and the dataset's state."""
        fetcher, spec = self.fetcher, self.spec
        item = None
        if not self.ended:
            earlier = spec.earlier[self.index] if self.index < len(spec.earlier) else ()
            size = size_of_batch(self.number, earlier, spec.batch_size)
            with fetcher.seeded(spec.seed, spec.epoch, self.number, part=self.index):
                examples = [*self.first, *itertools.islice(self._examples, size - len(self.first))]
                self.first = []
                self.ended = len(examples) < size
                fetcher.set_progress(NO_EXAMPLE)
                if examples and not (self.ended and spec.drop_last):
                    first = self.number * spec.batch_size
                    item = fetcher.collate(examples, range(first, first + len(examples)), self.number)
            self.number += 1
            fetcher.warn_of_new_generators()
        return item, self.ended, fetcher.dataset.state_dict() if spec.sends_state else None

    def ahead(self) -> Iterator[Any]:
        """The examples from the first on, for a probe. Taking more than one spoils the iterator."""
        return itertools.chain(self.first, self._examples) if self.first else iter(())

    def _read(self, position: int) -> Iterator[Any]:
        self.fetcher.set_progress(position)
        try:
            for example in self.fetcher.dataset:
                yield example
                position += 1
                self.fetcher.set_progress(position)
        except Exception as error:
            raise wrap_error(f"reading example {position} of the dataset", error) from error


def with_earlier_size(state: dict[str, Any], batches: int, size: int) -> dict[str, Any]:
    """An IterableReader's state, which also says that the epoch's batches before number `batches` had `size`."""
    given = [each["given"] for each in state["readers"]]
    while sum(given) > batches:  # loading failed in the middle of a step, whose batches are made again
        given[max(reversed(range(len(given))), key=given.__getitem__)] -= 1
    earlier = itertools.chain(state.get("sizes", ()), itertools.repeat(()))
    return state | {"sizes": [[*sizes, (until, size)] for sizes, until in zip(earlier, given, strict=False)]}


def _open_iterator(worker_state: WorkerState, spec: EpochSpec, index: int, position: IteratorPosition) -> None:
    worker_state.keep(0, _BatchIterator(worker_state.fetcher, spec, index, position))


def _start(spec: EpochSpec, worker_state: WorkerState, index: int) -> Iterator[Any]:
    _open_iterator(worker_state, spec, index, IteratorPosition())
    iterator: _BatchIterator = worker_state.iterators[0]
    return iterator.ahead()


def _next_batch(worker_state: WorkerState) -> tuple[Counted | None, bool, Any, bool]:
    """The iterator's answer, and whether the dataset has taken a worker's share without asking of how many."""
    item, has_ended, state = worker_state.iterators[0].next()
    return item, has_ended, state, goes_by_id_alone(asked_so_far())
