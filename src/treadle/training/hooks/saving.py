"""When to save: after each validation, as `save_every` asks, and after an error that has left the run whole."""

import contextlib

from treadle.runs.history import History
from treadle.training.checkpointing.checkpointer import Checkpointer
from treadle.training.hooks.stop_requests import StopRequests
from treadle.training.step.result import StepResult


class SaveCheckpoints:
    """Saves when the history has a new row, every so many steps, and when `requests` wants it."""

    def __init__(self, checkpointer: Checkpointer, history: History, requests: StopRequests, every: int | None) -> None:
        self._checkpointer, self._history, self._requests, self._every = checkpointer, history, requests, every
        self._rows = len(history["step"])

    def after_step(self, result: StepResult) -> None:
        rows = len(self._history.get("step", ()))
        is_due_by_step = self._every and result.stepped and result.window.step % self._every == 0
        if rows > self._rows or is_due_by_step or self._requests.wants_save:
            self._rows = rows
            self._checkpointer.save()
        self._checkpointer.raise_if_failed()

    def save_before_failing(self) -> None:
        """Keep the work done so far, after loading or validation has failed."""
        self._requests.raise_if_signalled()  # a signal also reaches the workers, and is then the real cause
        with contextlib.suppress(Exception):  # the first failure is the one to report
            self._checkpointer.save()
            self._checkpointer.wait()
