"""The base of the TensorBoard and MLflow callbacks. A tracker that fails gives a warning, and never ends a run."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from treadle.core.errors import TreadleWarning, warn

_RETRY_SECONDS = 60.0  # how long to wait before trying a failed tracker again


class Start(NamedTuple):
    run_dir: Path | None
    config: Mapping[str, Any]
    step: int  # the step that the run resumes from, or 0


class Logger:
    """Sends log lines to a tracker, each column at most once a step. Subclasses implement the last three methods."""

    def __init__(self) -> None:
        self._is_open = self._has_warned = False

    def begin(self, start: Start) -> None:
        self._start = start
        self._retry_at = 0.0
        self._sent: dict[str, int] = {}  # the last step of each column
        self.send({"step": start.step})

    def send(self, line: Mapping[str, Any]) -> None:
        if time.monotonic() < self._retry_at:
            return
        with self._errors_as_warnings():
            if not self._is_open:
                self._open(self._start)
                self._is_open = True
            step = line["step"]
            given = {self._key(k): v for k, v in line.items() if k != "step" and v is not None}
            if values := {name: value for name, value in given.items() if self._sent.get(name, -1) < step}:
                self._write(step, values)
                self._sent |= dict.fromkeys(values, step)

    def end(self, status: str) -> None:
        if self._is_open:
            self._is_open = False
            with self._errors_as_warnings():
                self._close(status)

    @contextlib.contextmanager
    def _errors_as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if not self._has_warned:
                self._has_warned = True
                with contextlib.suppress(TreadleWarning):  # even where warnings are errors
                    warn(
                        "logger-failed",
                        f"{type(self).__name__} failed with {type(error).__name__}: {str(error)[:300]}. The run "
                        "goes on, and tries it again each minute. What it misses is in metrics.jsonl.",
                    )

    def _key(self, name: str) -> str:
        return name

    def _open(self, start: Start) -> None:
        raise NotImplementedError

    def _write(self, step: int, values: dict[str, float]) -> None:
        raise NotImplementedError

    def _close(self, status: str) -> None:
        raise NotImplementedError


class Loggers:
    """All those of one run."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.loggers = loggers

    def begin(self, start: Start) -> None:
        for logger in self.loggers:
            logger.begin(start)

    def send(self, line: Mapping[str, Any]) -> None:
        for logger in self.loggers:
            logger.send(line)

    def close(self, status: str) -> None:
        for logger in self.loggers:
            logger.end(status)
