"""Starting workers, giving them tasks, saying what became of one that fails, and ending them for certain."""

import collections
import contextlib
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.core.errors import DataError, note
from treadle.data.readers.fetch import NOWHERE, Fetcher
from treadle.data.readers.skips import Skipped
from treadle.data.workers.child import FINISHED, GRACE_SECONDS, PLACE, WorkerConfig, WorkerState, serve
from treadle.data.workers.machine import Times
from treadle.data.workers.pickling import SpawnPayload, Unsendable
from treadle.data.workers.slots import Channel, not_inherited
from treadle.data.workers.transport import BatchMessage, Inbox, Loans

Doing = Callable[[int], str]  # from `Fetcher.place` to what a task was doing there, as in "reading example 5"

_OVERHEAD = 512  # bytes that the system adds to a message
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
    """What passes between a Loader and its workers beside tasks and batches."""

    def __init__(self, skipped: list[Skipped]) -> None:
        self.skipped, self.loans = skipped, Loans()
        self.window = 0  # the batches that the consumer uses together
        self.cost: Times | None = None  # of the last batch that a timed worker made
        self._told_of_shortage = False

    def hear(self, skipped: list[Skipped], cost: tuple[float, float] | None, shortage: str | None) -> None:
        self.skipped += skipped
        self.cost = None if cost is None else Times(*cost)
        if shortage is not None and not self._told_of_shortage and os.name == "posix":
            self._told_of_shortage = True
            note(f"Batches from workers take a slower path, through a pipe. {shortage}")


class InlineWorker:
    """Stands in for a worker, in this process. It runs a task only when the result is asked for."""

    def __init__(self, fetcher: Fetcher) -> None:
        self.desk = WorkerState(fetcher)
        self.pending: collections.deque[Any] = collections.deque()

    def send(self, doing: Doing, function: Callable[..., Any], *arguments: Any) -> None:
        self.pending.append((function, arguments))

    def receive(self) -> Any:
        function, arguments = self.pending.popleft()
        return function(self.desk, *arguments)


class Worker:
    """One process. It answers tasks in the order in which they were sent."""

    def __init__(self, pool: "Pool", role: WorkerConfig, among: int) -> None:
        options, context = pool.options, pool.options.context
        self.id, self.news, self.timeout = role.id, pool.news, options.timeout
        self.pending: collections.deque[Doing] = collections.deque()
        self._status = context.RawArray("q", [NOWHERE, 0])
        work = (self._status, pool.fetcher, options.worker_init_fn)
        parts = pool.fetcher.user_parts() | {"worker_init_fn": options.worker_init_fn}
        self._luggage = None if options.forks else SpawnPayload(work, parts)
        self._asked = 0
        self._unsent: collections.deque[bytes] = collections.deque()
        self._unanswered: collections.deque[int] = collections.deque()  # the room that each takes in the connection
        (ours, theirs), (control, their_control) = context.Pipe(), context.Pipe()
        self.channel, self.control = Channel(ours), not_inherited(control)
        arguments = (theirs, their_control, role, self._luggage or work)
        self.process = context.Process(target=serve, args=arguments, daemon=True)
        try:
            with theirs, their_control:
                self.process.start()
        except BaseException:
            self.hang_up()
            raise
        self._spares = self.news.loans.spares.share(among)
        self.inbox = Inbox(self.news.loans, self._spares)

    @property
    def unfinished(self) -> int:
        return self._asked - int(self._status[FINISHED])

    def hang_up(self) -> None:
        self.channel.close()
        self.control.close()

    def settle_in(self) -> None:
        """Give a worker that was not forked its dataset, and wait until it has been understood."""
        if self._luggage is None:
            return
        luggage, self._luggage = self._luggage.file.getvalue(), None
        try:
            self.channel.send(luggage)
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

    def send(self, doing: Doing, function: Callable[..., Any], *arguments: Any) -> None:
        """Have the worker call `function(desk, *arguments)`."""
        try:
            task = pickle.dumps((function, arguments), 5)
        except Exception as error:
            raise Unsendable(f"a key or a state cannot be sent to a worker: {error}\nUse num_workers=0.") from error
        self._asked += 1
        self.pending.append(doing)
        self._unsent.append(task)
        self._flush()

    def receive(self, *, wanted: bool = True) -> Any:
        """The result of the oldest task."""
        try:
            if not self._wait(self.timeout):
                raise self._hung()
            (parcel, cost), slots = self.channel.receive()
        except (EOFError, OSError) as error:
            raise self._died(error) from None
        self.pending.popleft()
        self._unanswered.popleft()
        self._flush()
        parcel = BatchMessage(*parcel)
        try:
            result, skipped = self.inbox.unpack(parcel, slots, self.news.window)
        except Exception as error:
            raise Unsendable(f"a worker's batch cannot be rebuilt here: {error!r}\nUse num_workers=0.") from error
        if wanted:
            if isinstance(result, DataError):
                raise result
            self.news.hear(skipped, cost, parcel.shortage)
        return result

    def _flush(self) -> None:
        """Send the tasks that surely fit. To wait on a worker that is waiting to answer would be for ever."""
        while self._unsent:
            room = len(self._unsent[0]) + _OVERHEAD
            if self._unanswered and sum(self._unanswered) + room > self.channel.room:
                return
            self._unanswered.append(room)
            spares, self._spares = self._spares, []
            with contextlib.suppress(OSError):  # it has died, which its answers will show in their turn
                self.channel.send((self._unsent.popleft(), *self.inbox.returns()), spares)

    def _wait(self, timeout: float) -> bool:
        """Whether an answer came in time. A child of the worker may hold its connection open after its death."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while not self.channel.poll(min(1.0, max(deadline - time.monotonic(), 0))):
            if not self.process.is_alive() and not self.channel.poll():
                raise EOFError
            if time.monotonic() >= deadline:
                return False
        return True

    def _hung(self) -> DataError:
        doing, stack = self.pending[0](self._status[PLACE]), ""
        with contextlib.suppress(EOFError, OSError):
            self.control.send("where?")
            if self.control.poll(GRACE_SECONDS):  # unless it is in a C call that lets no thread run
                stack = f"It was at:\n{self.control.recv()}"
        self.process.kill()
        return DataError(
            f"worker {self.id} timed out after {self.timeout:g} s, while {doing}.\n"
            f"{stack}If it was only slow, raise timeout. {_TRY_ALONE}"
        )

    def _died(self, error: Exception) -> DataError:
        self.process.join(GRACE_SECONDS)
        if self.process.is_alive():
            return DataError(f"a batch from worker {self.id} could not be received: {error}.")
        killed = self.process.exitcode == -9
        remedy = "The system does that when memory runs out: lower num_workers or prefetch_factor. " * killed
        return DataError(
            f"worker {self.id} {self._fate()} while {self.pending[0](self._status[PLACE])}.\n{remedy}{_TRY_ALONE}"
        )

    def _fate(self) -> str:
        self.process.join(GRACE_SECONDS)
        code = self.process.exitcode
        with contextlib.suppress(ValueError, TypeError):
            return f"was killed by {signal.Signals(-code).name} (exit code {code})"
        return f"ended with exit code {code}"


class Pool:
    """Workers that end together."""

    def __init__(self, fetcher: Fetcher, options: WorkerOptions, news: WorkerStats) -> None:
        self.fetcher, self.options, self.news = fetcher, options, news
        self.workers: list[Worker] = []
        self.here = InlineWorker(fetcher)
        self.owner = os.getpid()
        # At exit, multiprocessing sends its children SIGTERM and waits. These would ignore it.
        multiprocessing.util.Finalize(self, _stop, (self.workers, 0), exitpriority=0)

    def __getitem__(self, number: int) -> Worker | InlineWorker:
        """A worker by any number, or this process if there is none."""
        return self.workers[number % len(self.workers)] if self.workers else self.here

    def grow(self, count: int, role: WorkerConfig) -> None:
        """Start workers until there are `count`. All are started before any is waited for."""
        first = len(self.workers)
        try:
            for number in range(first, count):
                self.workers.append(Worker(self, role._replace(id=number), count - number))
            for worker in self.workers[first:]:
                worker.settle_in()
        except BaseException:
            self.shrink(first)
            raise

    def shrink(self, count: int = 0) -> None:
        """End workers until there are `count`."""
        if self.owner == os.getpid():  # a forked child may collect a copy of its parent's Loader
            _stop(self.workers, count)

    def drain(self) -> None:
        """Throw away what was prefetched for a pass that has ended."""
        self.here.pending.clear()
        for worker in self.workers:
            while worker.pending:
                worker.receive(wanted=False)


def _stop(workers: list[Worker], keep: int) -> None:
    """Ask all but the first `keep` to leave, and kill any that are still busy a moment later."""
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
