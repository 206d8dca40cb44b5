"""Reading a dataset by index: any worker can make any batch."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from treadle.data.readers.fetch import NOTHING, NOWHERE, Batches, Counted
from treadle.data.readers.order import Indices, Order
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Worker

Task = tuple[int, int, int, Indices]  # the arguments of `Fetcher.fetch`


class Reader:
    """One way to turn a dataset into an epoch's batches."""

    keeps_position = False  # whether its state moves with each batch

    def read(self, order: Order, crew: WorkerManager, seed: int, epoch: int, start: int) -> tuple[int | None, Batches]:
        """An epoch's length, if known, and its batches from `start` on."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any] | None:
        """What it needs, beside the seed and the position, to continue after the last batch that it gave."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Make the next `read` continue from a `state_dict`."""


class IndexedReader(Reader):
    def read(self, order: Order, crew: WorkerManager, seed: int, epoch: int, start: int) -> tuple[int | None, Batches]:
        length, indices = order.batches(seed, epoch, start)
        tasks = zip(itertools.repeat(seed), itertools.repeat(epoch), itertools.count(start), indices)
        if (share := order.share).count == 1:
            return length, crew.tuned(_fetched(crew, tasks, seed, epoch, 1), length)
        every, some = itertools.tee(tasks)
        own = _fetched(crew, (task for task in some if share.has(task[2])), seed, epoch, share.count)
        return length, _spaced(
            crew.tuned(own, length and length // share.count), (share.has(task[2]) for task in every)
        )


def _spaced(own: Batches, places: Iterator[bool]) -> Batches:
    with contextlib.closing(own):
        for is_own in places:
            yield next(own) if is_own else NOTHING
        yield from own  # no more, but the pass ends as a whole one


def _fetched(crew: WorkerManager, tasks: Iterator[Task], seed: int, epoch: int, stride: int) -> Batches:
    """In this process or in workers, whichever the count is at each moment."""
    fetch = crew.fetcher.fetch
    while True:
        if not crew.count:
            for task in tasks:
                yield fetch(*task)
                if crew.count:
                    break
            else:
                return
        asked: collections.deque[tuple[Task, Worker]] = collections.deque()
        try:
            yield from _served(crew, tasks, asked, stride, seed, epoch)
        except Unsendable as error:
            crew.do_without(error)
            tasks = itertools.chain([task for task, _ in asked], tasks)
        if crew.count:
            return


def _served(
    crew: WorkerManager, tasks: Iterator[Task], asked: collections.deque[tuple[Task, Worker]], stride: int, *key: int
) -> Batches:
    """Batches from workers, until the tasks run out or the count falls to 0."""
    batched = crew.fetcher.batched

    def ask(after: int = 0) -> None:
        count = crew.count
        if count != len(pool.workers) and not any(worker.pending for worker in pool.workers[count:]):
            crew.staff(pool, count, *key)
        room = max(crew.depth(count) + after - len(asked), 0) if count else 0
        for seed, epoch, number, indices in itertools.islice(tasks, room):
            # As a list, rows are checked against the worker's copy of the dataset, which may be older than they are.
            task = seed, epoch, number, indices.tolist() if batched and type(indices) is np.ndarray else indices
            # With a fixed count, in strict turn as torch does, so that what worker_init_fn sets up repeats.
            in_turn = pool.workers[number // stride % count]
            worker = min(pool.workers[:count], key=_backlog) if crew.wanted == "auto" else in_turn
            asked.append((task, worker))
            worker.send(functools.partial(_doing, number, task[3] if batched else [indices]), _fetch, *task)

    with crew.pool() as pool:
        ask()
        while asked:
            item = asked[0][1].receive()
            ask(after=1)  # so that workers are busy while the consumer is
            asked.popleft()
            yield item
            crew.check_open(pool)
            if not asked:  # the count may have just risen from 0 again
                ask()


def _backlog(worker: Worker) -> tuple[int, int]:
    return worker.unfinished, len(worker.pending)


def _fetch(desk: WorkerState, *task: Any) -> Counted:
    return desk.fetcher.fetch(*task)


def _doing(number: int, keys: Any, place: int) -> str:
    if place != NOWHERE and place < len(keys):
        return f"reading example {keys[place]!r}"
    return f"making batch {number}, of examples {', '.join(map(repr, keys[:8]))}{', ...' * (len(keys) > 8)}"
