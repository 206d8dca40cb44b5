"""Writing a log line every `log_every` steps, and at each validation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.runs.usage import Usage
from treadle.training.hooks.callbacks import CallbackRunner
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.position import Position
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult


@dataclass
class WriteLog:
    """Gives each line to all `outputs`. Only the lines that `every` asks for go to the callbacks' `on_log`."""

    position: Position
    meter: Meter
    records: Records
    usage: Usage
    outputs: Sequence[Callable[[Mapping[str, Any]], None]]
    callbacks: CallbackRunner
    every: int

    def after_step(self, result: StepResult) -> None:
        if self._is_due():
            self.meter.flush()
            self._write({})
        self.position.mark_logged()

    def after_validation(self, validation: Validation) -> None:
        self._write(validation.scores)
        self.position.mark_logged()

    def _is_due(self) -> bool:
        return self.position.step % self.every == 0 and self.position.step > self.position.logged

    def _write(self, scores: dict[str, float]) -> None:
        line = self.records.of_interval(self.meter.take_line(), scores) | self.usage.read()
        for output in self.outputs:
            output(line)
        if self._is_due():
            self.callbacks.call("on_log", line)
