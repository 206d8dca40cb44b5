"""A Loader's workers over its life: how many, which are kept between epochs, and what to warn of first."""

import contextlib
import math
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any, Literal

import torch

from treadle.core.batch import map_tensors
from treadle.core.errors import DataError, note, warn
from treadle.data.readers.fetch import Batches, Fetcher
from treadle.data.workers.child import WorkerConfig
from treadle.data.workers.descriptors import descriptor_limit, noting_new, open_descriptors, positions_of
from treadle.data.workers.machine import busy_times, usable_cores, usable_memory
from treadle.data.workers.pickling import Unsendable
from treadle.data.workers.pool import Pool, WorkerOptions, WorkerStats
from treadle.data.workers.tuner import Limits, Pace, Tuner

_FORK_SECONDS, _SPAWN_SECONDS = 0.02, 1.0  # what a worker costs to start and to end
_FORK_BYTES = 64 * 2**20
_DESCRIPTORS = 32  # to allow for each worker, with room left for the program's own
_MOST_WORKERS = 128  # for reads that wait, unless there are more cores than that


class WorkerManager:
    """Lends each pass a pool of workers."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, wanted: int | Literal["auto"]) -> None:
        self.fetcher, self.options, self.wanted = fetcher, options, wanted
        self.news = WorkerStats(fetcher.skipped)
        # Only a worker can be timed out, and a dataset may rely on its worker_init_fn.
        self.least = int(bool(options.timeout or options.worker_init_fn))
        self.count = self.least if wanted == "auto" else wanted
        self._tuner = Tuner(self.least) if wanted == "auto" else None
        self._due = 0.0  # when the tuner wants measurements again
        self._said: object = None
        self._has_warned = False
        self._opened: set[int] = set()  # by loading in this process, as a dataset that opens its file on first use does
        self._idle: Pool | None = None
        self._busy: set[Pool] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerManager, (self.fetcher, self.options, self.wanted)  # a copy starts workers of its own

    def succeeded_by(self, wanted: int | Literal["auto"]) -> "WorkerManager":
        """A crew for another count. A pass that is under way keeps its workers, which `close` still reaches."""
        crew = WorkerManager(self.fetcher, self.options, wanted)
        crew._busy, crew.news, crew._has_warned = self._busy, self.news, self._has_warned
        if self._idle is not None:
            self._idle.shrink()
        return crew

    @contextlib.contextmanager
    def pool(self, *, holds_state: bool = False) -> Iterator[Pool]:
        """Workers that were kept, or else none yet. Those that hold a dataset's state are kept after a whole pass."""
        pool, self._idle = self._idle, None  # a second pass at the same time needs workers of its own
        if pool is None or pool.owner != os.getpid():
            pool = Pool(self.fetcher, self.options, self.news)
        self._busy.add(pool)
        keep = False
        try:
            pool.drain()
            yield pool
            keep = self.options.persistent_workers or holds_state
        except GeneratorExit:  # the consumer broke off
            keep = self.options.persistent_workers and not holds_state
            raise
        finally:
            if keep and self._idle is None and pool in self._busy:
                self._idle = pool
            else:
                pool.shrink()
            self._busy.discard(pool)

    def staff(self, pool: Pool, count: int, seed: int, epoch: int, *, told: int | None = None) -> None:
        """Give a pool `count` workers. New ones are told that they are among `told`, or else `count`."""
        pool.shrink(count)
        if count > len(pool.workers):
            self._warn_of_holdings()
            # A slot takes two descriptors here, and a worker five.
            room = 0.75 * (descriptor_limit() - len(open_descriptors())) / (max(count, told or 0) - len(pool.workers))
            slots = int(min(max(room - 5, 0) / 2, 2**20))
            fields = slots // (self.options.prefetch_factor + 2) - 1
            reopened = self.options.forks and positions_of(self._opened)
            role = WorkerConfig(0, told or count, seed, epoch, self._tuner is not None, (slots, fields), reopened or {})
            pool.grow(count, role)

    def check_open(self, pool: Pool) -> None:
        if pool not in self._busy:
            raise DataError("the Loader was closed during this epoch. Call iter() for another.")

    def depth(self, count: int) -> int:
        """The batches to have asked for at any time."""
        return max(count * self.options.prefetch_factor, self.news.window) if count else 1

    def close(self) -> None:
        for pool in [*self._busy, *([] if self._idle is None else [self._idle])]:
            pool.shrink()
        self._idle = None
        self._busy.clear()
        self.news.loans.spares.forget()

    def do_without(self, error: Unsendable) -> None:
        """Carry on in this process, if the count is ours to choose."""
        if self.wanted != "auto" or self.least or not self.count:
            raise error
        self.settle(0, str(error).splitlines()[0].rstrip("."))

    def settle(self, count: int, reason: str) -> None:
        """Fix the count that "auto" stands for."""
        self.count, self._tuner = count, None
        self._say(reason)

    def settle_on_one(self, reason: str) -> None:
        """The same, for data whose batches could depend on the count."""
        if self._tuner is not None:
            obstacle = None if self.least else self._obstacle()
            self.settle(0 if obstacle else 1, obstacle or reason)

    def tuned(self, batches: Batches, length: int | None, most: tuple[float, str] = (math.inf, "")) -> Batches:
        """An epoch's batches, with `count` following what is measured of them."""
        return batches if self._tuner is None else self._measured(batches, length, most)

    def _measured(self, batches: Batches, length: int | None, most: tuple[float, str]) -> Batches:
        clock, news = time.perf_counter, self.news
        with contextlib.closing(batches):
            while True:
                if clock() < self._due:
                    for item in batches:
                        yield item
                        if clock() >= self._due:
                            break
                    else:
                        break
                is_here = not self.count and self.options.forks
                with noting_new(self._opened) if is_here else contextlib.nullcontext():
                    before, news.cost, asked = None if self.count else busy_times(), None, clock()
                    measured = next(batches, None)
                    waited = clock() - asked
                    cost = news.cost or (before and busy_times().since(before))
                if measured is None:
                    break
                given = clock()
                yield measured
                if self._tuner is None:
                    self._due = math.inf
                elif cost and self._tuner.add(Pace(waited, clock() - given, *cost)):
                    self._decide(self._tuner, self._limits(measured[0], length, most))
        if self._said is None and self.count == self.least:
            self._say("loading has taken too little time to repay starting workers")

    def _decide(self, tuner: Tuner, limits: Limits) -> None:
        self._due = time.perf_counter() + tuner.decide(limits)
        if tuner.count and not self.count and (obstacle := self._obstacle()):
            return self.settle(0, obstacle)
        self.count = tuner.count
        if tuner.reason:
            self._say(tuner.reason)

    def _limits(self, batch: Any, length: int | None, most: tuple[float, str]) -> Limits:
        sizes, forks, cores = list[int](), self.options.forks, usable_cores()
        with contextlib.suppress(Exception):  # a container that cannot be rebuilt, or a sparse tensor
            map_tensors(lambda tensor: sizes.append(tensor.nbytes) or torch.empty(0), batch)  # type: ignore[func-returns-value]
        free, held = usable_memory()
        each = (_FORK_BYTES if forks else held) + (self.options.prefetch_factor + 3) * sum(sizes)
        count, why = min(
            (max(_MOST_WORKERS, cores), "that is the most that it starts"),
            (max(self.count + free / each, 0) / 2, "more would not fit in memory"),
            (descriptor_limit() / _DESCRIPTORS, "more would need a higher ulimit -n"),
            most,
        )
        batches = math.inf if self.options.persistent_workers or length is None else length
        return Limits(cores, self.least, int(count), why, _FORK_SECONDS if forks else _SPAWN_SECONDS, batches)

    def _obstacle(self) -> str | None:
        """Why workers would be unsafe to start unasked, if they would."""
        if multiprocessing.current_process().daemon:
            return "a daemon process cannot have workers"
        holdings = self.fetcher.holdings()
        if holdings.handles:
            return f"{holdings.handles[0]} is open, and workers cannot share it. Open it with treadle.data.per_worker"
        if positions_of(self._opened) is None:
            return "loading left open what workers cannot share. Open it with treadle.data.per_worker"
        return f"{holdings.on_accelerator[0]} is on an accelerator" if holdings.on_accelerator else None

    def _say(self, reason: str) -> None:
        if self._said != self.count:
            self._said = self.count
            note(f'num_workers="auto" chose {self.count}: {reason}.')

    def _warn_of_holdings(self) -> None:
        if self._has_warned or not self.options.forks:
            return
        self._has_warned, holdings = True, self.fetcher.holdings()
        if holdings.handles:
            warn(
                "open-handle",
                f"{', '.join(holdings.handles[:3])} is an open file or connection, which forked workers would share, "
                "mixing up each other's reads. Open it in each process, with treadle.data.per_worker(function).",
            )
        if holdings.long_lists:
            note(
                f"{holdings.long_lists[0]} is a long list, which each worker will gradually copy. "
                "As a treadle.data.Compact(list) it stays shared."
            )
