"""Loading a map-style dataset's batches ahead of time, in workers."""

import collections
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from treadle.data.fetching.fetcher import NO_EXAMPLE, Batches, Counted, Indices, keys_of
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Pool, Worker

Task = tuple[int, Indices]  # a batch's number, and its indices


@dataclass
class Prefetcher:
    """Hands one epoch's tasks to workers, and gives their batches in the order of the tasks."""

    manager: WorkerManager
    seed: int
    epoch: int
    tasks: Iterator[Task]
    world_size: int  # this rank has every `world_size`-th batch
    in_flight: collections.deque[tuple[Task, Worker]] = field(default_factory=collections.deque)

    def batches(self) -> Batches:
        """With "auto", the worker count can change between any two batches, and may be 0."""
        while True:
            if self.manager.count == 0:
                task = next(self.tasks, None)
                if task is None:
                    return
                yield self.manager.fetcher.fetch(self.seed, self.epoch, *task)
                continue
            try:
                yield from self._from_workers()
            except Unsendable as error:
                self.manager.fall_back_to_no_workers(error)
                self.tasks = itertools.chain([task for task, _ in self.in_flight], self.tasks)
            if self.manager.count > 0:  # so it was the tasks that ran out
                return

    def _from_workers(self) -> Batches:
        """Batches from workers, until the tasks run out or the worker count falls to 0."""
        with self.manager.pool() as pool:
            self.manager.end_stale_workers(pool, self.seed, self.epoch)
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
                worker = pool.workers[number // self.world_size % count]
            self.in_flight.append(((number, keys), worker))
            describe = functools.partial(_describe, number, keys if manager.fetcher.batched else [keys])
            worker.send(describe, _fetch, self.seed, self.epoch, number, keys)


def _fetch(worker_state: WorkerState, *arguments: Any) -> Counted:
    return worker_state.fetcher.fetch(*arguments)


def _describe(number: int, keys: Any, progress: int) -> str:
    if progress != NO_EXAMPLE and progress < len(keys):
        return f"reading example {keys[progress]!r}"
    more = ", ..." if len(keys) > 8 else ""
    return f"making batch {number}, of examples {', '.join(map(repr, keys[:8]))}{more}"
