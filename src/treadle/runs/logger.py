"""The base of the tracker callbacks. Each has a thread, so that one which fails or is slow never holds up a run."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from treadle.core.errors import TreadleWarning, warn
from treadle.runs.backlog import Backlog, Entry
from treadle.runs.media import Media

T = TypeVar("T")

_RETRY_SECONDS = 60.0  # how long to wait before trying a failed tracker again
_SILENT_SECONDS = 60.0  # how long a tracker may take to answer before the user is told
_WAIT_SECONDS = 15.0  # the longest that the end of a run waits for all its trackers


class Start(NamedTuple):
    run_dir: Path | None
    config: Mapping[str, Any]
    step: int  # the step that the run resumes from, or 0
    logged: Collection[str] = ()  # the names that were logged at that step before


class Logger:
    """Sends numbers, text and pictures to a tracker, each name at most once a step.

    Subclasses implement the last six methods. `_open`, `_write` and `_close` run on the tracker's thread, where they
    must not draw from the global random generators, which training is using. Nor may they run a program: a worker that
    is forked at that moment keeps its pipes open, and the thread then waits until that worker ends.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._first_try = threading.Event()  # set once `_open` has returned or failed
        self._open_by = 0.0
        self._problem = ""  # the first. It is kept for the training thread, whose warnings run.json records
        self._has_warned = False
        self._busy_since: float | None = None

    def begin(self, start: Start) -> None:
        self._backlog = Backlog()
        self._first_try = threading.Event()
        self._open_by = time.monotonic() + _WAIT_SECONDS
        self._status = "failed"
        with self._errors_noted():
            self._prepare()
        arguments = (start, self._backlog, self._thread)
        self._thread = threading.Thread(target=self._run, args=arguments, name="treadle-tracker", daemon=True)
        self._thread.start()

    def send(self, line: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in line.items() if name != "step" and value is not None}
        self._enqueue(Entry(line["step"], numbers, {}))

    def send_media(self, step: int, name: str, media: Media) -> None:
        self._enqueue(Entry(step, {}, {name: media}))

    def _enqueue(self, entry: Entry) -> None:
        busy_since = self._busy_since
        if not self._backlog.put(entry):
            self._note("is too far behind, so some of the log is not sent to it")
        elif busy_since is not None and time.monotonic() - busy_since > _SILENT_SECONDS:
            self._note(f"has not answered for {_SILENT_SECONDS:.0f} seconds")
        self._warn_once()

    def end(self, status: str) -> None:
        """Have the thread send the rest, and close the tracker."""
        if self._thread is not None:
            self._status = status
            self._backlog.close()

    def wait(self, deadline: float) -> None:
        if self._thread is not None:
            self._thread.join(max(deadline - time.monotonic(), 0))
            if self._thread.is_alive():
                self._note(f"had not taken the whole log {_WAIT_SECONDS:.0f} seconds after the run ended")
                self._abandon()
        self._warn_once()

    def _wait_until_open(self) -> None:
        self._first_try.wait(max(self._open_by - time.monotonic(), 0))

    def _run(self, start: Start, backlog: Backlog, earlier: threading.Thread | None) -> None:
        if earlier is not None:  # an earlier `fit` may have given up waiting for it
            earlier.join()
        self._is_open = False
        self._retry_at = 0.0
        self._sent = {self._key(name): start.step for name in start.logged}  # the last step of each name
        self._deliver(start, [])
        self._first_try.set()
        while entries := backlog.take_all():
            self._deliver(start, entries)
        if self._is_open:
            with self._errors_noted():
                self._close(self._status)

    def _deliver(self, start: Start, entries: list[Entry]) -> None:
        if time.monotonic() < self._retry_at:
            return
        self._busy_since = time.monotonic()
        with self._errors_noted():
            if not self._is_open:
                self._open(start)
                self._is_open = True
            entries = [
                Entry(step, self._new(step, numbers), self._new(step, media)) for step, numbers, media in entries
            ]
            if entries := [entry for entry in entries if entry.numbers or entry.media]:
                self._write(entries)
        self._busy_since = None

    def _new(self, step: int, values: Mapping[str, T]) -> dict[str, T]:
        """Returns those values that have not been sent for this step, under the tracker's names, and marks them."""
        renamed = {self._key(name): value for name, value in values.items()}
        new = {name: value for name, value in renamed.items() if self._sent.get(name, -1) < step}
        self._sent |= dict.fromkeys(new, step)
        return new

    @contextlib.contextmanager
    def _errors_noted(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            self._note(f"failed with {type(error).__name__}: {str(error)[:300]}. It is tried again each minute")

    def _note(self, problem: str) -> None:
        self._problem = self._problem or problem

    def _warn_once(self) -> None:
        if self._problem and not self._has_warned:
            self._has_warned = True
            with contextlib.suppress(TreadleWarning):  # even where warnings are errors
                warn(
                    "logger-failed",
                    f"{type(self).__name__} {self._problem}. Training is not affected, and with a run_dir, what the "
                    "tracker misses is in metrics.jsonl and media/.",
                )

    def _key(self, name: str) -> str:
        return name

    def _prepare(self) -> None:
        """Do, on the training thread, what needs no server and must not overlap with the forking of workers."""

    def _abandon(self) -> None:
        """Called when the run ends while the tracker's thread is still busy."""

    def _open(self, start: Start) -> None:
        raise NotImplementedError

    def _write(self, entries: list[Entry]) -> None:
        raise NotImplementedError

    def _close(self, status: str) -> None:
        raise NotImplementedError


class Loggers:
    """All the trackers of one run."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.loggers = list(dict.fromkeys(loggers))

    def begin(self, start: Start) -> None:
        for logger in self.loggers:
            logger.begin(start)

    def send(self, line: Mapping[str, Any]) -> None:
        for logger in self.loggers:
            logger.send(line)

    def send_media(self, step: int, name: str, media: Media) -> None:
        for logger in self.loggers:
            logger.send_media(step, name, media)

    def close(self, status: str) -> None:
        """Wait for the trackers, for a limited time. A thread that is still busy then does not delay the exit."""
        deadline = time.monotonic() + _WAIT_SECONDS
        for logger in self.loggers:
            logger.end(status)
        for logger in self.loggers:
            logger.wait(deadline)
