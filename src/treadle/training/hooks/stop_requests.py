"""Requests from outside the steps: to stop, by a signal or by `Trainer.stop`, and to save, by the clock."""

from collections.abc import Callable

from treadle.distributed.communicator import Communicator
from treadle.runs.signals import Interrupted, Signals

_SIGNAL, _STOP, _SAVE = range(3)


class StopRequests:
    """On several ranks, a request counts only from the next sync, so that all act on it at the same step."""

    def __init__(self, signals: Signals, communicator: Communicator, save_is_overdue: Callable[[], bool]) -> None:
        self._signals, self._flags = signals, communicator.flags
        self._stop = False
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

    def raise_if_signalled(self) -> None:
        if self.signal is not None:
            raise Interrupted

    def exit_by_signal(self) -> None:
        """Have this process end as the signal asks once `fit` is done, even if only another rank received it."""
        self._signals.adopt(self.signal)
