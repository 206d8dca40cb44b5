"""The Reader interface, and the reader for map-style datasets, of which any worker can make any batch."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from treadle.data.fetching.fetcher import NO_EXAMPLE, NOTHING, Batches, Counted, Indices, keys_of
from treadle.data.readers.order import Order
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Pool, Worker

Task = tuple[int, Indices]  # a batch's number, and its indices
Epoch = tuple[int | None, Batches]  # the number of batches, if it is known, and the batches


class Reader:
    """Turns one kind of dataset into an epoch's batches."""

    keeps_position = False  # whether `state_dict` changes with each batch
    can_rewind = False  # whether `state_dict` is cheap enough to take before every step, and can always be loaded
    calls_dataset_iter = False  # whether the dataset's own `__iter__` decides which examples come
    replay_remedy: str | None = None  # if it resumes by replaying the epoch: how to avoid that

    def read(self, order: Order, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        """An epoch's length, if known, and its batches from number `start` on."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any] | None:
        """What the reader needs, besides the seed and the batch number, to continue after the last batch it gave."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Make the next `read` continue from a `state_dict`."""


class IndexedReader(Reader):
    def read(self, order: Order, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        length, indices = order.batches(seed, epoch, start)
        tasks: Iterator[Task] = enumerate(indices, start)
        share = order.share
        if share.count > 1:
            all_tasks, tasks = itertools.tee(tasks)
            tasks = (task for task in tasks if share.has(task[0]))
        batches = _Epoch(manager, seed, epoch, tasks, share.count).batches()
        if manager.requested == "auto":
            batches = manager.tuned(batches, length and length // share.count)
        if share.count > 1:
            batches = _with_placeholders(batches, (share.has(number) for number, _ in all_tasks))
        return length, batches


@dataclass
class _Epoch:
    manager: WorkerManager
    seed: int
    epoch: int
    tasks: Iterator[Task]
    ranks: int  # this rank has every `ranks`-th batch
    in_flight: collections.deque[tuple[Task, Worker]] = field(default_factory=collections.deque)

    def batches(self) -> Batches:
        """Load in this process or in workers. With "auto", the worker count can change between any two batches."""
        manager = self.manager
        while True:
            while not manager.count:
                if (task := next(self.tasks, None)) is None:
                    return
                yield manager.fetcher.fetch(self.seed, self.epoch, *task)
            try:
                yield from self._from_workers()
            except Unsendable as error:
                manager.fall_back_to_no_workers(error)
                self.tasks = itertools.chain([task for task, _ in self.in_flight], self.tasks)
            if manager.count:
                return

    def _from_workers(self) -> Batches:
        """Batches from workers, until the tasks run out or the worker count falls to 0."""
        with self.manager.pool() as pool:
            self._send_tasks(pool)
            while self.in_flight:
                _, worker = self.in_flight[0]
                item = worker.receive()
                self._send_tasks(pool, extra=1)  # before yielding, so that workers are busy while the consumer is
                self.in_flight.popleft()
                yield item
                self.manager.check_open(pool)
                if not self.in_flight:  # the count may have just risen from 0 again
                    self._send_tasks(pool)

    def _send_tasks(self, pool: Pool, extra: int = 0) -> None:
        manager, count = self.manager, self.manager.count
        if count != len(pool.workers) and not any(worker.pending for worker in pool.workers[count:]):
            manager.resize(pool, count, self.seed, self.epoch)
        room = max(manager.prefetch_depth(count) + extra - len(self.in_flight), 0) if count else 0
        for number, indices in itertools.islice(self.tasks, room):
            # A list, unlike an array, is checked against the worker's copy of the dataset, which may be out of date.
            keys = keys_of(indices) if manager.fetcher.batched else indices
            if manager.requested == "auto":
                worker = min(pool.workers[:count], key=lambda each: (each.unfinished, len(each.pending)))
            else:  # round-robin as in DataLoader, so that what worker_init_fn sets up meets the same batches each run
                worker = pool.workers[number // self.ranks % count]
            self.in_flight.append(((number, keys), worker))
            describe = functools.partial(_describe, number, keys if manager.fetcher.batched else [keys])
            worker.send(describe, _fetch, self.seed, self.epoch, number, keys)


def _with_placeholders(own_batches: Batches, are_own: Iterator[bool]) -> Batches:
    """This rank's batches, with `NOTHING` in the place of each of the other ranks'."""
    with contextlib.closing(own_batches):
        for is_own in are_own:
            yield next(own_batches) if is_own else NOTHING
        yield from own_batches  # none are left, but this lets the epoch end normally


def _fetch(worker_state: WorkerState, *arguments: Any) -> Counted:
    return worker_state.fetcher.fetch(*arguments)


def _describe(number: int, keys: Any, progress: int) -> str:
    if progress != NO_EXAMPLE and progress < len(keys):
        return f"reading example {keys[progress]!r}"
    more = ", ..." if len(keys) > 8 else ""
    return f"making batch {number}, of examples {', '.join(map(repr, keys[:8]))}{more}"
