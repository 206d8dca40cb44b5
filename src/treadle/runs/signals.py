"""SIGTERM and Ctrl-C as requests that the loop answers between steps."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupted(BaseException):
    """Leaves work that can be done again, such as a validation, when a signal has come."""


class Signals:
    """While entered, notes a signal; on leaving, ends the program as that signal asked."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other thread can have handlers
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received is None or kind is not None:
            return
        if callable(theirs := self._previous[self.received]):  # as a cluster's hook to requeue the job
            theirs(self.received, None)
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def adopt(self, number: int | None) -> None:
        """Act as if this signal had come, because it has come to another rank."""
        self.received = number

    def _note(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        if self.received is None and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            # A stock DataLoader's workers die of the same signal, and torch would raise that mid-step.
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        self.received = number
