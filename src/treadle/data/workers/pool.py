"""A pool of worker processes: starting them, sending them tasks, explaining their failures, and ending them."""

import collections
import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.core.errors import DataError, note
from treadle.data.fetching.fetcher import NO_EXAMPLE, Fetcher
from treadle.data.fetching.skips import Skipped
from treadle.data.fetching.snapshot import Snapshot, differences, snapshot
from treadle.data.workers.child import FINISHED, GRACE_SECONDS, PROGRESS, WorkerConfig, WorkerState, serve
from treadle.data.workers.machine import Times
from treadle.data.workers.pickling import SpawnPayload, Unsendable
from treadle.data.workers.slots import Channel, not_inherited
from treadle.data.workers.transport import BatchMessage, Inbox, SlotLedger

Describe = Callable[[int], str]  # from a Fetcher's progress to what its task was doing, such as "reading example 5"

_OVERHEAD = 512  # bytes that the system adds to a message
_STALL_SECONDS = 300.0  # of waiting for one batch, after which the worker is asked where it is
_TRY_ALONE = "With num_workers=0 the same batches load in this process, where a debugger can follow."


@dataclass(frozen=True)
class WorkerOptions:
    """A Loader's arguments about workers. None of them changes a batch."""

    prefetch_factor: int
    persistent_workers: bool
    pin_memory: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any

    @property
    def context(self) -> Any:
        given = self.multiprocessing_context
        if given is None:  # asking for the default context outright would fix it for the whole program
            given = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
        return multiprocessing.get_context(given) if isinstance(given, str) else given

    @property
    def forks(self) -> bool:
        return bool(self.context.get_start_method() == "fork")


class WorkerStats:
    """What workers report along with their batches: skipped examples, timings, and a shortage of shared memory."""

    def __init__(self, skipped: list[Skipped]) -> None:
        self._skipped = skipped
        self._cost: Times | None = None
        self._has_noted_shortage = False

    def record(self, skipped: list[Skipped], cost: tuple[float, float] | None, shortage: str | None) -> None:
        self._skipped += skipped
        self._cost = None if cost is None else Times(*cost)
        if shortage is not None and not self._has_noted_shortage and os.name == "posix":
            self._has_noted_shortage = True
            note(f"Batches from workers take a slower path, through a pipe. {shortage}")

    def take_cost(self) -> Times | None:
        """The time that a worker spent on the latest batch, if it was timed and has not been taken yet."""
        cost, self._cost = self._cost, None
        return cost


class InlineWorker:
    """A worker's interface without a process. It runs each task here, when its result is asked for."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.state = WorkerState(fetcher)
        self.pending: collections.deque[Any] = collections.deque()

    def send(self, describe: Describe, function: Callable[..., Any], *arguments: Any) -> None:
        self.pending.append((function, arguments))

    def receive(self) -> Any:
        function, arguments = self.pending.popleft()
        return function(self.state, *arguments)


class Worker:
    """The parent's handle on one worker process, which answers tasks in the order in which they were sent."""

    def __init__(self, pool: "Pool", config: WorkerConfig, still_to_start: int) -> None:
        options, context = pool.options, pool.options.context
        self.id = config.id
        self._stats, self._timeout = pool.stats, options.timeout
        self.pending: collections.deque[Describe] = collections.deque()
        self._status = context.RawArray("q", [NO_EXAMPLE, 0])
        work = (self._status, pool.fetcher, options.worker_init_fn)
        user_objects = pool.fetcher.user_objects() | {"worker_init_fn": options.worker_init_fn}
        self._payload = None if options.forks else SpawnPayload(work, user_objects)
        self._sent = 0
        self._unsent: collections.deque[bytes] = collections.deque()
        self._unanswered: collections.deque[int] = collections.deque()  # the bytes that each takes in the connection
        ours, theirs = context.Pipe()
        control, their_control = context.Pipe()
        self.channel, self.control = Channel(ours), not_inherited(control)
        arguments = (theirs, their_control, config, self._payload or work)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        try:
            with theirs, their_control:
                self.process.start()
        except BaseException:
            self.hang_up()
            raise
        self._spares = pool.ledger.spares.take_share(still_to_start)
        self.inbox = Inbox(pool.ledger, self._spares)

    @property
    def unfinished(self) -> int:
        return self._sent - int(self._status[FINISHED])

    def hang_up(self) -> None:
        self.channel.close()
        self.control.close()

    def send_dataset(self) -> None:
        """Send the dataset to a worker that was not forked, and wait until it has been unpickled."""
        if self._payload is None:
            return
        payload, self._payload = self._payload.file.getvalue(), None
        try:
            self.channel.send(payload)
            self._wait(0)
            failure = self.channel.receive()[0]
        except (EOFError, OSError):
            raise DataError(
                f"worker {self.id} {self._fate()} while it started; its own message is above. Workers that are not "
                'forked import the script again, so its training must stand under `if __name__ == "__main__":`.'
            ) from None
        if failure is not None:
            raise Unsendable(
                f"a worker cannot rebuild the dataset or one of the loader's functions: {failure}\n"
                "A worker that is not forked cannot see what a notebook, a prompt or an `if __name__` block defines. "
                "Move it to the top level of a module that you import, or use num_workers=0."
            )

    def send(self, describe: Describe, function: Callable[..., Any], *arguments: Any) -> None:
        """Have the worker call `function(worker_state, *arguments)`."""
        try:
            task = pickle.dumps((function, arguments), 5)
        except Exception as error:
            raise Unsendable(f"a key or a state cannot be sent to a worker: {error}\nUse num_workers=0.") from error
        self._sent += 1
        self.pending.append(describe)
        self._unsent.append(task)
        self._flush()

    def receive(self, *, discard: bool = False) -> Any:
        """The result of the oldest task. Its error is raised, unless the result is to be discarded."""
        try:
            self._wait_for_answer()
            (message, cost), slots = self.channel.receive()
        except (EOFError, OSError) as error:
            raise self._died(error) from None
        self.pending.popleft()
        self._unanswered.popleft()
        self._flush()
        message = BatchMessage(*message)
        try:
            result, skipped = self.inbox.unpack(message, slots)
        except Exception as error:
            raise Unsendable(f"a worker's batch cannot be rebuilt here: {error!r}\nUse num_workers=0.") from error
        if not discard:
            if isinstance(result, DataError):
                raise result
            self._stats.record(skipped, cost, message.shortage)
        return result

    def _flush(self) -> None:
        """Send the tasks that fit in the connection's buffer. Blocking here while the worker sends would deadlock."""
        while self._unsent:
            room = len(self._unsent[0]) + _OVERHEAD
            if self._unanswered and sum(self._unanswered) + room > self.channel.room:
                return
            self._unanswered.append(room)
            spares, self._spares = self._spares, []
            with contextlib.suppress(OSError):  # the worker has died, which `receive` will report
                self.channel.send((self._unsent.popleft(), *self.inbox.returns()), spares)

    def _wait_for_answer(self) -> None:
        """Wait up to the timeout, if there is one. If not, say at ever longer intervals what the worker is doing."""
        waited, patience = 0.0, self._timeout or _STALL_SECONDS
        while not self._wait(patience):
            if self._timeout:
                raise self._hung()
            patience = waited = waited + patience
            report = f"Worker {self.id} has not answered for {waited:g} s, while {self._doing()}.\n{self._stack()}"
            with contextlib.suppress(OSError):  # not a note, which only rank 0 would show
                print(report, end="", file=sys.stderr, flush=True)

    def _wait(self, timeout: float) -> bool:
        """Whether an answer came in time. A child of the worker may hold its connection open after its death."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while not self.channel.poll(min(1.0, max(deadline - time.monotonic(), 0))):
            if not self.process.is_alive() and not self.channel.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _doing(self) -> str:
        return self.pending[0](self._status[PROGRESS])

    def _stack(self) -> str:
        with contextlib.suppress(EOFError, OSError):
            self.control.send("where?")
            if self.control.poll(GRACE_SECONDS):  # unless it is in a C call that lets no thread run
                return f"It was at:\n{self.control.recv()}"
        return ""

    def _hung(self) -> DataError:
        doing, stack = self._doing(), self._stack()
        self.process.kill()
        return DataError(
            f"worker {self.id} timed out after {self._timeout:g} s, while {doing}.\n"
            f"{stack}If it was only slow, raise timeout. {_TRY_ALONE}"
        )

    def _died(self, error: Exception) -> DataError:
        self.process.join(GRACE_SECONDS)
        if self.process.is_alive():
            return DataError(f"a batch from worker {self.id} could not be received: {error}.")
        remedy = _TRY_ALONE
        if self.process.exitcode == -9:
            remedy = f"The system does that when memory runs out: lower num_workers or prefetch_factor. {remedy}"
        return DataError(f"worker {self.id} {self._fate()} while {self._doing()}.\n{remedy}")

    def _fate(self) -> str:
        self.process.join(GRACE_SECONDS)
        code = self.process.exitcode
        with contextlib.suppress(ValueError, TypeError):
            return f"was killed by {signal.Signals(-code).name} (exit code {code})"
        return f"ended with exit code {code}"


@dataclass(eq=False)
class Pool:
    """The workers of one epoch, or with persistent workers of several."""

    fetcher: Fetcher
    options: WorkerOptions
    stats: WorkerStats
    ledger: SlotLedger
    may_be_kept: bool  # for a later epoch

    def __post_init__(self) -> None:
        self.workers: list[Worker] = []
        self._copied: Snapshot = {}  # what the workers have a copy of
        self._inline = InlineWorker(self.fetcher)
        self.owner = os.getpid()
        # At exit, multiprocessing sends its children SIGTERM and waits for them, but workers ignore that signal.
        multiprocessing.util.Finalize(self, _stop, (self.workers, 0), exitpriority=0)

    def __getitem__(self, number: int) -> Worker | InlineWorker:
        """Worker `number` modulo their count, or this process if there are no workers."""
        return self.workers[number % len(self.workers)] if self.workers else self._inline

    def grow(self, count: int, config: WorkerConfig) -> None:
        """Start workers until there are `count`. All are started before any is waited for."""
        first = len(self.workers)
        try:
            for number in range(first, count):
                self.workers.append(Worker(self, config._replace(id=number), count - number))
            for worker in self.workers[first:]:
                worker.send_dataset()
        except BaseException:
            self.shrink(first)
            raise
        if self.may_be_kept and not first:
            self._copied = snapshot(self.fetcher.user_objects())

    def unseen_changes(self, seed: int, epoch: int, *, additions: bool) -> list[str]:
        """What has changed in this process since the last call, and is not changed in the workers by `set_epoch`."""
        if not self.workers:
            return []
        before, self._copied = self._copied, snapshot(self.fetcher.user_objects())
        changed = differences(before, self._copied, additions=additions)
        if changed:
            self.workers[0].send(lambda _: "calling set_epoch", _changes_by_set_epoch, seed, epoch)
            followed = set(self.workers[0].receive())
            changed = [name for name in changed if name not in followed]
        return changed

    def shrink(self, count: int = 0) -> None:
        """End workers until there are `count`."""
        if self.owner == os.getpid():  # a forked child may collect a copy of its parent's Loader
            _stop(self.workers, count)

    def drain(self) -> None:
        """Discard the batches that were prefetched for an epoch that has ended."""
        self._inline.pending.clear()
        for worker in self.workers:
            while worker.pending:
                worker.receive(discard=True)


def _changes_by_set_epoch(state: WorkerState, seed: int, epoch: int) -> list[str]:
    before = snapshot(state.fetcher.user_objects())
    state.fetcher.set_epoch(seed, epoch)
    return differences(before, snapshot(state.fetcher.user_objects()), additions=True)


def _stop(workers: list[Worker], keep: int) -> None:
    """End all but the first `keep` workers, and kill any that are still busy after the grace period."""
    leaving, workers[keep:] = workers[keep:], []
    deadline = time.monotonic() + GRACE_SECONDS
    try:
        for worker in leaving:
            worker.hang_up()
        for worker in leaving:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in leaving:
            worker.process.kill()
        for worker in leaving:
            worker.process.join()
            worker.process.close()
            worker.inbox.close()
