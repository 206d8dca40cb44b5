"""The reader for an `IterableDataset`, which gives each example once whatever the number of workers.

A dataset that shards itself gets an iterator in each worker, and their batches alternate. Any other gets one iterator.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, IterDataPipe, get_worker_info

from treadle.core.errors import note, warn
from treadle.core.seeds import RngStream
from treadle.data.fetching.fetcher import NO_EXAMPLE, Batches, Counted, Fetcher, wrap_error
from treadle.data.fetching.resources import resources_of
from treadle.data.hugging_face import is_shuffled_stream
from treadle.data.protocol import has_state
from treadle.data.readers.indexed import Epoch, Reader
from treadle.data.readers.order import Order
from treadle.data.readers.replay import Replay, remedy_for
from treadle.data.readers.sizes import EarlierSizes, size_of_batch
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable, dumps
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

    def state_dict(self) -> dict[str, Any]:
        stored = [{"given": each.batches, "ended": each.ended, "state": each.state} for each in self._positions]
        if self.keeps_position and self._reads_in_process:
            stored[0]["state"] = self.dataset.state_dict()
        sizes = {"sizes": self._earlier} if self._earlier else {}
        return {"readers": stored, **sizes, **self._replay.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._positions = [IteratorPosition(each["given"], each["ended"], each["state"]) for each in state["readers"]]
        self._earlier = state.get("sizes", ())
        self._replay.load_state_dict(state)
        self._is_resuming = True
        self._reads_in_process = False

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        manager.fix_count_at_one("an IterableDataset's batches could depend on the count. Give a number for more")
        self._earlier = self._earlier if start else ()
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
        """The epoch without its first `replay` batches. If "auto" has to give up its worker, it replays up to there."""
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
                replay = max(made, replay)

    def _interleave(self, manager: WorkerManager, spec: EpochSpec, positions: Positions, must_load: bool) -> Batches:
        with manager.pool(holds_state=self.keeps_position or manager.requested == "auto") as pool:
            self._positions = positions = self._open(manager, pool, spec, positions, must_load)
            self._reads_in_process = not pool.workers
            depth = math.ceil(manager.prefetch_depth(len(pool.workers)) / len(positions))

            def prefetch(index: int) -> None:
                while len(pool[index].pending) < depth and not positions[index].ended:
                    pool[index].send(_describe, _next_batch)

            for index in range(len(positions)):
                prefetch(index)
            while unfinished := [index for index, position in enumerate(positions) if not position.ended]:
                index = min(unfinished, key=lambda index: positions[index].batches)
                item, ended, state = pool[index].receive()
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
            iterators, are_open = self._detect_sharding(manager, pool, spec._replace(sends_state=self.keeps_position))
            self._iterators_for[manager.count] = iterators
            if are_open:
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
            pool[index].send(_describe, _open_iterator, spec, index, start_at)
        for index in range(iterators):
            pool[index].receive()
        return positions

    def _detect_sharding(self, manager: WorkerManager, pool: Pool, spec: EpochSpec) -> tuple[int, bool]:
        """How many workers should iterate, and whether their iterators are already open.

        A dataset shards itself if it can tell its workers apart, and gives them different first examples.
        """
        count, has_init_fn = manager.count, bool(manager.options.worker_init_fn)
        asked: set[str] = set()  # the attributes of `get_worker_info()` that the dataset read
        first_examples: set[bytes] = set()
        pool.shrink()
        if not isinstance(self.dataset, ChainDataset):  # some of whose parts may shard, and others not
            for indices in (range(1), range(1, count)):  # the first worker alone may settle it
                manager.resize(pool, indices.stop, spec.seed, spec.epoch, reported_count=count)
                for index in indices:
                    pool[index].send(_describe, _probe, spec, index, index == 0 and not has_init_fn)
                for attributes, first in [pool[index].receive() for index in indices]:
                    asked |= attributes
                    first_examples.add(first)
                if not (asked or has_init_fn):  # so every worker would do the same
                    break
        if len(first_examples) > 1:
            if "num_workers" not in asked:
                warn(
                    "unsharded-iterable",
                    "this IterableDataset gives each worker other examples, so all of them read it, as in DataLoader. "
                    "But it never asks get_worker_info() for num_workers. Unless it shares out its examples in another "
                    f"way, each comes {count} times: then pass num_workers=1.",
                )
            return count, True
        note(f"One worker reads this IterableDataset, not {count}, as all begin with the same example.")
        if len(pool.workers) > 1:
            pool.shrink()
        return 1, bool(pool.workers)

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
            size = (
                size_of_batch(self.number, spec.earlier[self.index], spec.batch_size)
                if spec.earlier
                else spec.batch_size
            )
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
    earlier = state.get("sizes") or [()] * len(given)
    return state | {"sizes": [[*sizes, (until, size)] for sizes, until in zip(earlier, given, strict=True)]}


def _open_iterator(worker_state: WorkerState, spec: EpochSpec, index: int, position: IteratorPosition) -> None:
    worker_state.keep(0, _BatchIterator(worker_state.fetcher, spec, index, position))


def _probe(worker_state: WorkerState, spec: EpochSpec, index: int, may_read_alone: bool) -> tuple[set[str], bytes]:
    """Open an iterator. Returns what the dataset read of `get_worker_info()`, and a hash of its first example."""
    _open_iterator(worker_state, spec, index, IteratorPosition())
    info: Any = get_worker_info()
    if may_read_alone and not info.asked:  # the dataset may yet ask later in the epoch
        info.become_only_worker()
    try:
        return set(info.asked), blake2b(dumps(worker_state.iterators[0].first)).digest()
    except Exception:  # examples that cannot be compared count as different
        return set(info.asked), str(index).encode()


def _next_batch(worker_state: WorkerState) -> Any:
    return worker_state.iterators[0].next()


def _describe(progress: int) -> str:
    return "making a batch" if progress == NO_EXAMPLE else f"reading example {progress} of the dataset"
