"""The Reader interface, and the reader for map-style datasets, of which any worker can make any batch."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from treadle.data.fetching.fetcher import NOTHING, Batches, Fetcher
from treadle.data.readers.order import Order
from treadle.data.readers.prefetch import Prefetcher, Task
from treadle.data.workers.manager import WorkerManager

Epoch = tuple[int | None, Batches]  # the number of batches, if it is known, and the batches


class Reader:
    """Turns one kind of dataset into an epoch's batches."""

    keeps_position = False  # whether `state_dict` changes with each batch
    can_rewind = False  # whether `state_dict` is cheap enough to take before every step, and can always be loaded
    calls_dataset_iter = False  # whether the dataset's own `__iter__` decides which examples come
    replay_remedy: str | None = None  # if it resumes by replaying the epoch: how to avoid that

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        """An epoch's length, if known, and its batches from number `start` on."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any] | None:
        """What the reader needs, besides the seed and the batch number, to continue after the last batch it gave."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """Make the next `read` continue from a `state_dict`."""


class IndexedReader(Reader):
    """Reads a dataset by index: the order gives each batch its indices, and the fetcher makes it from them.

    No batch depends on another, so an epoch can start anywhere, and there is no state to save.
    """

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        length, indices = order.batches(seed, epoch, start)
        tasks: Iterator[Task] = enumerate(indices, start)
        share = order.share
        if share.world_size > 1:
            all_tasks, tasks = itertools.tee(tasks)
            tasks = (task for task in tasks if share.has(task[0]))
        if fetcher.resident is not None:  # the dataset is on an accelerator
            tasks = fetcher.resident.uploaded(tasks, is_finite=length is not None)
        if manager.wants_no_workers:
            batches = (fetcher.fetch(seed, epoch, number, rows) for number, rows in tasks)
        else:
            batches = Prefetcher(manager, seed, epoch, tasks, share.world_size).batches()
            batches = manager.tuned(batches, length and length // share.world_size)
        if share.world_size > 1:
            batches = _with_placeholders(batches, (share.has(number) for number, _ in all_tasks))
        return length, batches


def _with_placeholders(own_batches: Batches, are_own: Iterator[bool]) -> Batches:
    """This rank's batches, with `NOTHING` in the place of each of the other ranks'."""
    with contextlib.closing(own_batches):
        for is_own in are_own:
            yield next(own_batches) if is_own else NOTHING
        yield from own_batches  # none are left, but this lets the epoch end normally
