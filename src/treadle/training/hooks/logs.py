"""Writing a log line every `log_every` steps, and at each validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle.runs.usage import Usage
from treadle.training.hooks.callbacks import CallbackRunner
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.position import Position
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult


class WriteLog:
    """Gives each line to all `outputs`. Only the lines that `every` asks for go to the callbacks' `on_log`."""

    def __init__(
        self,
        position: Position,
        meter: Meter,
        records: Records,
        usage: Usage,
        outputs: Sequence[Callable[[Mapping[str, Any]], None]],
        callbacks: CallbackRunner,
        every: int,
    ) -> None:
        self._position, self._meter, self._records, self._usage = position, meter, records, usage
        self._outputs, self._callbacks, self._every = outputs, callbacks, every

    def after_step(self, result: StepResult) -> None:
        if self._is_due():
            self._meter.flush()
            self._write({})
        self._position.mark_logged()

    def after_validation(self, validation: Validation) -> None:
        self._write(validation.scores.values)
        self._position.mark_logged()

    def _is_due(self) -> bool:
        return self._position.step % self._every == 0 and self._position.step > self._position.logged

    def _write(self, scores: dict[str, float]) -> None:
        line = self._records.of_interval(self._meter.take_line(), scores) | self._usage.read()
        for output in self._outputs:
            output(line)
        if self._is_due():
            self._callbacks.call("on_log", line)
