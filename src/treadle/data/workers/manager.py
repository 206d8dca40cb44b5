"""WorkerManager: how many workers a Loader has, which are kept between epochs, and whether it is safe to start them."""

import contextlib
import dataclasses
import math
import multiprocessing
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from treadle.core.batch import leaves_of
from treadle.core.errors import DataError, note, warn
from treadle.data.fetching.descriptors import descriptor_limit, noting_new, open_descriptors, positions_of
from treadle.data.fetching.fetcher import Batches, Counted, Fetcher
from treadle.data.fetching.gather import is_dense
from treadle.data.fetching.resources import resources_of
from treadle.data.workers.child import WorkerConfig
from treadle.data.workers.machine import Times, busy_times, usable_cores, usable_memory
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Pool, WorkerOptions, WorkerStats
from treadle.data.workers.transport import SlotLedger
from treadle.data.workers.tuner import BatchTiming, Limits, Tuner

_FORK_SECONDS, _SPAWN_SECONDS = 0.02, 1.0  # what a worker costs to start and to end
_FORK_BYTES = 64 * 2**20  # the memory to allow for a forked worker
_DESCRIPTORS = 32  # to allow for each worker, with room left for the program's own
_MOST_WORKERS = 128  # for I/O-bound loading, unless there are more cores than that


@dataclass(eq=False)
class WorkerManager:
    """Gives each epoch a pool of workers. `count` is how many there should be now, which with "auto" can change."""

    fetcher: Fetcher
    options: WorkerOptions
    requested: int | Literal["auto"]
    ledger: SlotLedger = field(default_factory=SlotLedger)
    _busy: set[Pool] = field(default_factory=set)
    _has_warned: bool = False
    _has_noted_restart: bool = False

    def __post_init__(self) -> None:
        self._stats = WorkerStats(self.fetcher.skipped)
        # Only a worker can be timed out, and a dataset may rely on its worker_init_fn.
        self._least = 1 if self.options.timeout or self.options.worker_init_fn else 0
        self.count = self._least if self.requested == "auto" else self.requested
        self._tuner = Tuner(self._least) if self.requested == "auto" else None
        self._measure_at = 0.0  # the time at which the tuner wants measurements again
        self._reported_count: int | None = None
        self._opened: set[int] = set()  # descriptors that loading in this process has left open
        self._idle: Pool | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, (self.fetcher, self.options, self.requested)  # a copy starts workers of its own

    @property
    def wants_no_workers(self) -> bool:
        """With num_workers=0, and for data on an accelerator, which this process gathers there."""
        return self.requested == 0 or self.fetcher.resident is not None

    def with_count(self, requested: int | Literal["auto"]) -> "WorkerManager":
        """A manager to replace this one. An epoch under way keeps its workers, which the new one can still close."""
        if self._idle is not None:
            self._idle.shrink()
        return dataclasses.replace(self, requested=requested)

    @contextlib.contextmanager
    def pool(self, *, holds_state: bool = False) -> Iterator[Pool]:
        """The kept pool, or an empty one. Workers that hold a dataset's state are kept only after a complete epoch."""
        may_be_kept = self.options.persistent_workers or holds_state
        pool, self._idle = self._idle, None  # a second iterator at the same time needs workers of its own
        if pool is None or pool.owner != os.getpid():
            pool = Pool(self.fetcher, self.options, self._stats, self.ledger, may_be_kept)
        self._busy.add(pool)
        keep = False
        try:
            pool.drain()
            yield pool
            keep = may_be_kept
        except GeneratorExit:  # the consumer broke off
            keep = self.options.persistent_workers and not holds_state
            raise
        finally:
            if keep and self._idle is None and pool in self._busy:
                self._idle = pool
            else:
                pool.shrink()
            self._busy.discard(pool)

    def end_stale_workers(self, pool: Pool, seed: int, epoch: int) -> None:
        """End kept workers whose copy of the dataset is out of date, so that the epoch starts new ones."""
        if changed := pool.unseen_changes(seed, epoch, additions=True):
            pool.shrink()
            if not self._has_noted_restart:
                self._has_noted_restart = True
                note(f"Workers start again, as {changed[0]} has changed. A change made in set_epoch keeps them.")

    def resize(self, pool: Pool, count: int, seed: int, epoch: int, *, reported_count: int | None = None) -> None:
        """Give a pool `count` workers. New ones see `reported_count`, if given, in `get_worker_info()`."""
        pool.shrink(count)
        if count > len(pool.workers):
            self._warn_of_resources()
            total = reported_count or count
            # Share out most of the free descriptors. A worker takes five in this process, and each of its slots two.
            descriptors = 0.75 * (descriptor_limit() - len(open_descriptors())) / (total - len(pool.workers))
            slots = int(min(max(descriptors - 5, 0) / 2, 2**20))
            fields = slots // (self.options.prefetch_factor + 2) - 1
            reopened = positions_of(self._opened) if self.options.forks else None
            is_timed = self._tuner is not None
            dtype = torch.get_default_dtype()
            pool.grow(count, WorkerConfig(0, total, seed, epoch, is_timed, (slots, fields), reopened or {}, dtype))

    def check_open(self, pool: Pool) -> None:
        if pool not in self._busy:
            raise DataError("the Loader was closed during this epoch. Call iter() for another.")

    def prefetch_depth(self, count: int) -> int:
        """How many batches to keep in flight with `count` workers."""
        return max(count * self.options.prefetch_factor, self.ledger.window) if count else 1

    def close(self) -> None:
        for pool in filter(None, [*self._busy, self._idle]):
            pool.shrink()
        self._idle = None
        self._busy.clear()
        self.ledger.spares.forget()

    def fall_back_to_no_workers(self, error: Unsendable) -> None:
        """With "auto", go on in this process. Raises `error` if the user asked for workers, or needs them."""
        if self.requested != "auto" or self._least or not self.count:
            raise error
        self._fix_count(0, str(error).splitlines()[0].rstrip("."))

    def fix_count_at_one(self, reason: str) -> None:
        """Make "auto" mean one worker, or none if workers are unsafe."""
        if self._tuner is not None:
            obstacle = None if self._least else self._obstacle()
            self._fix_count(0 if obstacle else 1, obstacle or reason)

    def tuned(self, batches: Batches, length: int | None, most: tuple[float, str] = (math.inf, "")) -> Batches:
        """Yield `batches`, timing them to adjust `count`. `most` is an upper bound, with the reason to report."""
        return batches if self._tuner is None else self._measured(batches, length, most)

    def _measured(self, batches: Batches, length: int | None, most: tuple[float, str]) -> Batches:
        clock = time.perf_counter
        with contextlib.closing(batches):
            while True:
                is_due = clock() >= self._measure_at
                item, waited, cost = self._timed_next(batches) if is_due else (next(batches, None), 0.0, None)
                if item is None:
                    break
                yielded_at = clock()
                yield item
                if self._tuner and cost and self._tuner.add(BatchTiming(waited, clock() - yielded_at, *cost)):
                    self._decide(self._tuner, self._limits(item[0], length, most))
        if self._reported_count is None and self.count == self._least:
            self._report("loading has taken too little time to repay starting workers")

    def _timed_next(self, batches: Batches) -> tuple[Counted | None, float, Times | None]:
        """The next batch, the seconds waited for it, and what it cost to make."""
        may_fork_later = not self.count and self.options.forks
        with noting_new(self._opened) if may_fork_later else contextlib.nullcontext():
            self._stats.take_cost()  # discards that of an earlier batch
            before = None if self.count else busy_times()
            asked_at = time.perf_counter()
            item = next(batches, None)
            waited = time.perf_counter() - asked_at
            return item, waited, self._stats.take_cost() or (before and busy_times().since(before))

    def _decide(self, tuner: Tuner, limits: Limits) -> None:
        self._measure_at = time.perf_counter() + tuner.decide(limits)
        if tuner.count and not self.count and (obstacle := self._obstacle()):
            return self._fix_count(0, obstacle)
        self.count = tuner.count
        if tuner.reason:
            self._report(tuner.reason)

    def _fix_count(self, count: int, reason: str) -> None:
        self.count = count
        self._tuner, self._measure_at = None, math.inf
        self._report(reason)

    def _limits(self, batch: Any, length: int | None, most: tuple[float, str]) -> Limits:
        forks, cores = self.options.forks, usable_cores()
        tensors = [leaf for _, leaf in leaves_of(batch) if isinstance(leaf, torch.Tensor)]
        batch_bytes = sum(tensor.nbytes for tensor in tensors if is_dense(tensor))
        free, held = usable_memory()
        worker_bytes = (_FORK_BYTES if forks else held) + (self.options.prefetch_factor + 3) * batch_bytes
        count, why = min(
            (max(_MOST_WORKERS, cores), "that is the most that it starts"),
            (max(self.count + free / worker_bytes, 0) / 2, "more would not fit in memory"),
            (descriptor_limit() / _DESCRIPTORS, "more would need a higher ulimit -n"),
            most,
        )
        batches = math.inf if self.options.persistent_workers or length is None else length
        return Limits(cores, self._least, int(count), why, _FORK_SECONDS if forks else _SPAWN_SECONDS, batches)

    def _obstacle(self) -> str | None:
        """The reason why "auto" must not start workers, or None if it may."""
        if multiprocessing.current_process().daemon:
            return "a daemon process cannot have workers"
        resources = resources_of(self.fetcher.user_objects())
        if resources.handles:
            return f"{resources.handles[0]} is open, and workers cannot share it. Open it with treadle.data.per_worker"
        if positions_of(self._opened) is None:
            return "loading left open what workers cannot share. Open it with treadle.data.per_worker"
        return f"{resources.on_accelerator[0]} is on an accelerator" if resources.on_accelerator else None

    def _report(self, reason: str) -> None:
        if self._reported_count != self.count:
            self._reported_count = self.count
            note(f'num_workers="auto" chose {self.count}: {reason}.')

    def _warn_of_resources(self) -> None:
        if self._has_warned or not self.options.forks:
            return
        self._has_warned = True
        resources = resources_of(self.fetcher.user_objects())
        if resources.handles:
            warn(
                "open-handle",
                f"{', '.join(resources.handles[:3])} is an open file or connection, which forked workers would share, "
                "mixing up each other's reads. Open it in each process, with treadle.data.per_worker(function).",
            )
        if resources.long_lists:
            note(
                f"{resources.long_lists[0]} is a long list, which each worker will gradually copy. "
                "As a treadle.data.Compact(list) it stays shared."
            )
