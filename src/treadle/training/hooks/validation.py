"""When to validate. Each validation adds a row to the history, even in a run that has no validation set."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from treadle.runs.history import History, add_row
from treadle.training.hooks.records import Records
from treadle.training.hooks.validator import Scores, Validator
from treadle.training.position import Position
from treadle.training.step.meter import Meter
from treadle.training.step.result import Skip, StepResult


class Validation(NamedTuple):
    """A validation that has just been added to the history."""

    row: dict[str, Any]
    scores: Scores
    # False if it is only there because the run ends. It then moves neither patience nor the learning rate, so that a
    # run which is extended goes on as if it had not ended.
    is_scheduled: bool


class ValidationListener(Protocol):
    def after_validation(self, validation: Validation) -> None: ...


class Validate:
    """Validates `every` so many steps, or with None at the end of each epoch, and when the run `is_ending()`."""

    def __init__(
        self,
        validator: Validator,
        position: Position,
        history: History,
        meter: Meter,
        records: Records,
        listeners: Sequence[ValidationListener],
        every: int | None,
        is_ending: Callable[[], bool],
    ) -> None:
        self._validator, self._position, self._history = validator, position, history
        self._meter, self._records, self._listeners = meter, records, listeners
        self._every, self._is_ending = every, is_ending

    def after_step(self, result: StepResult) -> None:
        if result.window.ends_epoch and (result.skip is Skip.NO_BATCHES or self._every is not None):
            self._correct_last_row()
        is_scheduled = self._is_scheduled()
        if is_scheduled or (self._is_ending() and self._position.step > self._last("step")):
            with self._meter.paused():
                self._validate(is_scheduled)

    def _validate(self, is_scheduled: bool) -> None:
        def row_with(scores: dict[str, float]) -> dict[str, Any]:
            return self._records.of_interval(self._meter.row, scores)

        scores = self._validator.validate(self._position.step, row_with)
        row = self._records.of_interval(self._meter.take_row(), scores.values)
        add_row(self._history, row)
        for listener in self._listeners:
            listener.after_validation(Validation(row, scores, is_scheduled))

    def _is_scheduled(self) -> bool:
        position = self._position
        if self._every is None:
            return position.batch == 0 and position.epoch > self._last("epoch")
        return position.step % self._every == 0 and position.step > self._last("step")

    def _correct_last_row(self) -> None:
        """An epoch's end may show only after its last step has been validated. That row then gets the new epoch."""
        if self._history and self._last("step") == self._position.step:
            self._history["epoch"][-1] = self._position.epoch

    def _last(self, column: str) -> int:
        """The step or the epoch of the history's last row, or 0."""
        return int(self._history[column][-1]) if self._history else 0
