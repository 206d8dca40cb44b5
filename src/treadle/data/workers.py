"""Worker processes: torch's own, given whole batches to make, and stopped for certain."""

import contextlib
import itertools
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from treadle.core.errors import DataError
from treadle.data.fetch import Counted, Fetcher
from treadle.data.order import Indices

Task = tuple[int, int, int, Indices]  # the arguments of `Fetcher.fetch`

_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class WorkerOptions:
    """A Loader's arguments about workers. None of them changes a batch."""

    num_workers: int
    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any


class Unsendable(DataError):
    """Workers could not be started, so none has taken a task."""


class Workers:
    """A set of workers that serves one epoch at a time."""

    def __init__(self, source: "Tasks | Streamed", options: WorkerOptions, seed: int) -> None:
        self.options = options
        self._tasks = _Refillable()
        arguments: dict[str, Any] = vars(options) | {"worker_init_fn": _Start(options.worker_init_fn)}
        self._loader = DataLoader(
            source,
            batch_size=None,
            sampler=None if isinstance(source, Streamed) else self._tasks,
            collate_fn=_unchanged,
            generator=torch.Generator().manual_seed(seed),  # or starting would draw from the global one
            **arguments,
        )
        self._running: list[Any] = []  # torch's iterator, once there is one
        # At exit, multiprocessing sends its children SIGTERM and waits. These would ignore it.
        multiprocessing.util.Finalize(self, _stop, (self._running,), exitpriority=0)

    def run(self, tasks: Iterable[Task] = ()) -> Generator[Counted, None, None]:
        """The batches for `tasks`, in order."""
        self._tasks.items = tasks
        try:
            self._running[:] = [iter(self._loader)]
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise Unsendable(
                f"the dataset or one of the loader's functions cannot be sent to a worker: {error}\n"
                "Define it at the top level of a module, or use num_workers=0."
            ) from error
        try:
            while (batch := next(self._running[0], None)) is not None:
                if isinstance(batch, DataError):
                    raise batch
                yield batch[0], batch[1]
        except RuntimeError as error:
            raise DataError(
                f"a worker gave no batch: {error}\nIt died, ran out of memory or hung. "
                "With num_workers=0 the same batches load in this process, where the cause is easier to see."
            ) from error

    def close(self) -> None:
        """End the processes."""
        _stop(self._running)


class Tasks(Dataset[Any]):
    """What a worker holds for a dataset that is read by index."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.fetcher = fetcher

    def __getitem__(self, task: Task) -> Counted | DataError:
        seed, epoch, number, indices = task
        try:
            # As a list, rows are checked against this copy of the dataset, which may be older than they are.
            return self.fetcher.fetch(
                seed, epoch, number, indices.tolist() if isinstance(indices, np.ndarray) else indices
            )
        except DataError as error:
            return error  # raised, it would come back buried in torch's own report


class Streamed(IterableDataset[Any]):
    """What a worker holds for one epoch of an iterable dataset."""

    def __init__(self, fetcher: Fetcher, epoch: tuple[int, int, int | None, bool], start: int) -> None:
        self.fetcher, self.epoch, self.start = fetcher, epoch, start

    def __iter__(self) -> Iterator[Counted | DataError]:
        try:
            yield from itertools.islice(self.fetcher.stream(*self.epoch), self.start, None)
        except DataError as error:
            yield error


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Refillable:
    """A sampler whose contents can change under workers that persist."""

    items: Iterable[Task] = ()

    def __iter__(self) -> Iterator[Task]:
        return iter(self.items)


@dataclass
class _Start:
    """Runs first in each worker."""

    worker_init_fn: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Workers get the signal too; they must outlive the final save. A handler, unlike SIG_IGN, is not
        # passed on to the programs that a dataset starts.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        info: Any = get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.fetcher.dataset)  # users look for their own here
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)


def _exit_with_parent() -> None:
    """Torch looks for a dead parent only between batches, and a worker may hang in one."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(0)


def _stop(running: list[Any]) -> None:
    """Ask the workers of torch's iterator to leave, and kill any that are still busy a moment later."""
    if not running:
        return
    iterator = running.pop()
    processes = iterator._workers

    def kill() -> None:
        for process in processes:
            process.kill()

    deadline = threading.Timer(_GRACE_SECONDS, kill)
    with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
        deadline.start()
    try:
        with contextlib.suppress(RuntimeError):  # torch reports a killed worker as an error
            iterator._shutdown_workers()
    finally:
        deadline.cancel()
        kill()
        for process in processes:
            process.join()


def _unchanged(batch: Any) -> Any:
    return batch
