"""Defers the signals that end a process, so that the loop can finish its step and save first."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

_POLL_SECONDS = 0.2
_CLEAN_UP_SECONDS = 3.0  # for a wait that has been interrupted, before it is interrupted again


class Interrupted(BaseException):
    """Raised after a signal to abandon work that resuming will repeat, such as a validation."""


def ending_signals() -> list[signal.Signals]:
    """Ctrl-C and SIGTERM. Also SIGHUP and SIGUSR1, unless the program handles or ignores them, as under nohup."""
    others = [signal.SIGHUP, signal.SIGUSR1] if os.name == "posix" else []
    return [signal.SIGINT, signal.SIGTERM, *filter(_has_default_action, others)]


def _has_default_action(number: int) -> bool:
    """`signal.getsignal` would miss a handler that was set in C, as by `faulthandler.register`."""
    return not ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number)


def _is_main_thread() -> bool:
    """No other thread can have handlers."""
    return threading.current_thread() is threading.main_thread()


class Signals:
    """A context that records a signal in `received`, and on exit raises KeyboardInterrupt or SystemExit for it."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.has_interrupted = False
        self._previous: dict[int, Any] = {}
        self._process = os.getpid()
        self._is_stuck: Callable[[], bool] = lambda: False
        self._has_exited = False

    def __enter__(self) -> Self:
        if _is_main_thread():
            for number in ending_signals():
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._has_exited = True
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received is None or kind is not None:
            return
        if callable(previous := self._previous.get(self.received)):  # such as a cluster's hook to requeue the job
            previous(self.received, None)
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + self.received)

    def adopt(self, number: int | None) -> None:
        """Act as if this signal had come, because it has come to another rank."""
        self.received = number

    def interrupt_when(self, is_stuck: Callable[[], bool]) -> None:
        """Once a signal has come, raise Interrupted in the main thread whenever `is_stuck()`, even as it waits."""
        self._is_stuck = is_stuck

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child inherited this handler
            if number == signal.SIGTERM:
                os._exit(128 + number)
            return
        if number == self.received == signal.SIGINT:  # a second Ctrl-C
            raise KeyboardInterrupt
        is_first, self.received = self.received is None, number
        if not is_first or self._has_exited or os.name != "posix":
            return
        if callable(signal.getsignal(signal.SIGCHLD)):
            # A stock DataLoader's workers die of the same signal, and torch would raise that mid-step.
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        self._previous[signal.SIGURG] = signal.signal(signal.SIGURG, self._interrupt_if_stuck)
        threading.Thread(target=self._watch, args=(threading.get_ident(),), name="treadle-signal", daemon=True).start()

    def _watch(self, thread: int) -> None:
        while not self._has_exited:
            if self._is_stuck():
                signal.pthread_kill(thread, signal.SIGURG)  # which is ignored, should it come after the context's end
                time.sleep(_CLEAN_UP_SECONDS)
            time.sleep(_POLL_SECONDS)

    def _interrupt_if_stuck(self, *_: object) -> None:
        if self._is_stuck():  # the main thread may have moved on since the other looked
            self.has_interrupted = True
            raise Interrupted  # not an Exception, which a Loader might take for a bad example, and skip


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """A context in which a signal that would kill the process raises SystemExit, so that it can clean up."""

    def leave(number: int, _: FrameType | None) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in ending_signals() if _is_main_thread() else []:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, leave))
        yield


def end_with_parent(parent: int) -> None:
    """Kill this process once its parent, which has this id, has gone. Otherwise it would train on, and hold its run."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if os.name == "posix":  # on Windows, an orphan keeps its parent's id
        threading.Thread(target=watch, name="treadle-parent", daemon=True).start()
