"""Requests from outside the steps: to stop, by a signal or by `Trainer.stop`, and to save, by the clock."""

import time
from collections.abc import Callable
from typing import TypeVar

from treadle.core.errors import DataError
from treadle.distributed.communicator import Communicator
from treadle.runs.signals import Interrupted, Signals

T = TypeVar("T")

_SIGNAL, _STOP, _SAVE = range(3)
_STUCK_SECONDS = 3.0  # after a signal, loading that has taken this long is given up


class StopRequests:
    """On several ranks, a request counts only from the next sync, so that all act on it at the same step."""

    def __init__(self, signals: Signals, communicator: Communicator, save_is_overdue: Callable[[], bool]) -> None:
        self._signals, self._communicator, self._flags = signals, communicator, communicator.flags
        self._stop = False
        self._loading_since: float | None = None
        signals.interrupt_when(self._is_stuck)
        communicator.share_flags(lambda: (signals.received or 0, self._stop, save_is_overdue()))

    def stop(self) -> None:
        """Make `fit` return after the present step."""
        self._stop = True

    @property
    def is_stopping(self) -> bool:
        return bool(self._flags()[_STOP])

    def any_to_stop(self) -> bool:
        """Whether `stop` has been called, or a signal has come."""
        flags = self._flags()
        return bool(flags[_STOP] or flags[_SIGNAL])

    @property
    def signal(self) -> int | None:
        """The number of the signal that has come to any rank."""
        return int(self._flags()[_SIGNAL]) or None

    @property
    def wants_save(self) -> bool:
        return bool(self._flags()[_SAVE])

    @property
    def has_given_up(self) -> bool:
        """Whether loading has been interrupted on this rank."""
        return self._signals.has_interrupted

    def raise_if_signalled(self) -> None:
        if self.signal is not None:
            raise Interrupted

    def exit_by_signal(self) -> None:
        """Have this process end as the signal asks once `fit` is done, even if only another rank received it."""
        self._signals.adopt(self.signal)

    def unless_stuck(self, load: Callable[[], T]) -> T:
        """Return `load()`. If it hangs after a signal, make it fail, which the other ranks hear of as of any error."""
        self._loading_since = time.monotonic()
        try:
            loaded = load()
            if self.has_given_up:  # a bare `except:` in the dataset has caught that, and may have put in a substitute
                raise Interrupted
            return loaded
        except Interrupted as error:
            raise DataError("loading was given up, since a signal has asked the run to end.") from error
        finally:
            self._loading_since = None

    def _is_stuck(self) -> bool:
        """A rank that is in an exchange, or has just made one, must not drop out of step with the others."""
        since = self._loading_since
        if since is None or self._communicator.is_waiting:
            return False
        return time.monotonic() - max(since, self._communicator.last_exchange) >= _STUCK_SECONDS
