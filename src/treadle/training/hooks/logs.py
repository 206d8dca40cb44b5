"""Writing a log line every `log_every` steps, and at each validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.runs.usage import Usage
from treadle.training.hooks.callbacks import CallbackRunner
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.position import Position
from treadle.training.step.logged import LoggedNumbers
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult


@dataclass
class WriteLog:
    """Gives each line to all `outputs`. Only the lines that `every` asks for go to the callbacks' `on_log`."""

    position: Position
    meter: Meter
    records: Records
    usage: Usage
    logged: LoggedNumbers
    outputs: Sequence[Callable[[Mapping[str, Any]], None]]
    show: Callable[[Mapping[str, Any]], None]
    callbacks: CallbackRunner
    every: int
    _written: int | None = None  # the step of the last line that this call of `fit` wrote

    def after_step(self, result: StepResult) -> None:
        if self._is_due():
            self.meter.flush()
            self._write({})
        self.position.mark_logged()
        if self._written == self.position.step:
            self.amend_line()

    def after_validation(self, validation: Validation) -> None:
        self.logged.add(validation.logged)
        self._write(validation.scores)
        self.position.mark_logged()

    def after_failure(self) -> None:
        """Keep what a callback logged for the present line before it raised."""
        if self._written == self.position.step:
            self.amend_line()

    def amend_line(self) -> None:
        """Add the waiting numbers to this step's line. The outputs merge records that are for the same step."""
        if self.logged:
            self._send(self.records.position() | self.logged.take())

    def _is_due(self) -> bool:
        return self.position.step % self.every == 0 and self.position.step > self.position.logged

    def _write(self, scores: dict[str, float]) -> None:
        only_in_lines = self.meter.line_columns() | self.meter.spikes.take_columns() | self.usage.read()
        line = self.records.of_interval(self.meter.take_line(), scores) | only_in_lines
        line |= self.logged.take(line)
        self._send(line)
        self._written = self.position.step
        self.show(line)
        if self._is_due():
            self.callbacks.call("on_log", line)

    def _send(self, record: Mapping[str, Any]) -> None:
        for output in self.outputs:
            output(record)
