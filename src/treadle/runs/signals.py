"""Defers SIGTERM and Ctrl-C, so that the loop can finish its step and save first."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupted(BaseException):
    """Raised after a signal to abandon work that resuming will repeat, such as a validation."""


class Signals:
    """A context that records a signal in `received`, and on exit raises KeyboardInterrupt or SystemExit for it."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread can have handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received is None or kind is not None:
            return
        if callable(previous := self._previous[self.received]):  # such as a cluster's hook to requeue the job
            previous(self.received, None)
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def adopt(self, number: int | None) -> None:
        """Act as if this signal had come, because it has come to another rank."""
        self.received = number

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == self.received == signal.SIGINT:  # a second Ctrl-C
            raise KeyboardInterrupt
        if self.received is None and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A stock DataLoader's workers die of the same signal, and torch would raise that mid-step.
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        self.received = number
