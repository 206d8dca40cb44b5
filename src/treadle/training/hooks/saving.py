"""When to save: after each validation, as `save_every` asks, and after an error that has left the run whole."""

from collections.abc import Iterable

from treadle.distributed.communicator import Communicator
from treadle.runs.history import History
from treadle.training.checkpointing.checkpointer import Checkpointer
from treadle.training.hooks.stop_requests import StopRequests
from treadle.training.step.result import StepResult

# A checkpoint holds the history, so with a long one, validations in quick succession share a save.
_LONG_HISTORY = 1000  # rows
_SECONDS_FOR_A_ROW = 0.0005  # between two such saves


class SaveCheckpoints:
    """Saves when the history has a new row, at each of the `intervals` in steps, and when `requests` wants it."""

    def __init__(
        self, checkpointer: Checkpointer, history: History, requests: StopRequests, intervals: Iterable[int | None]
    ) -> None:
        self._checkpointer, self._history, self._requests = checkpointer, history, requests
        self._intervals = [every for every in intervals if every]
        self._rows = len(history["step"])

    def after_step(self, result: StepResult) -> None:
        rows = len(self._history.get("step", ()))
        is_due = rows > self._rows
        self._rows = rows
        if is_due and rows > _LONG_HISTORY:
            self._checkpointer.save_within(rows * _SECONDS_FOR_A_ROW)
            is_due = False
        if self._intervals and result.stepped:
            is_due = is_due or any(result.window.step % every == 0 for every in self._intervals)
        if is_due or self._requests.wants_save:
            self._checkpointer.save()
        self._checkpointer.raise_if_failed()

    def save_before_failing(self, communicator: Communicator) -> None:
        """Keep the work done so far, after loading or validation has failed."""
        try:
            with communicator.together():
                self._checkpointer.save()
                self._checkpointer.wait()
        except Exception:
            if self._requests.signal is not None:  # otherwise the first failure is the one to report
                raise
        self._requests.raise_if_signalled()  # a signal also reaches the workers, and is then the real cause
