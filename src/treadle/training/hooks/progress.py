"""Keeping the progress display up to date."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.runs.location import RunLocation
from treadle.runs.progress import Progress, duration
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.position import Position, RunLength
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult


@dataclass
class ShowProgress:
    """Shows the numbers of the last log line or, if `is_live` because reading them is free, the newest ones."""

    progress: Progress
    position: Position
    meter: Meter
    records: Records
    run_dir: RunLocation | None
    is_live: bool
    _latest: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def displayed(self, length: RunLength) -> Iterator[None]:
        left = length.left()["step"]
        last_step = None if left is None else self.position.step + left
        try:
            self.progress.start(self.records.position(), last_step, length.budget.epochs)
            yield
        finally:
            self.progress.close()

    def after_step(self, result: StepResult) -> None:
        if time.perf_counter() < self.progress.due:
            return
        if self.is_live:
            self.meter.flush()
            if self.meter.line.examples:
                self._latest = self.records.of_interval(self.meter.line, {})
        of_training = {name: value for name, value in self._latest.items() if not name.startswith("valid_")}
        self.progress.show(of_training | self.records.position())

    def after_log(self, line: Mapping[str, Any]) -> None:
        self._latest = dict(line)

    def while_validating(self) -> None:
        if time.perf_counter() >= self.progress.due:
            self.progress.show(self._latest | self.records.position(), "validating")

    def after_validation(self, validation: Validation) -> None:
        self.progress.row(validation.row, best=validation.is_best)

    def say_interrupted(self, *, is_saved: bool) -> None:
        saved = f" Saved in {self.run_dir}; run it again to continue." if self.run_dir else ""
        if not is_saved:
            saved = " The data failed in the middle of a step, so the run will continue from its last checkpoint."
        self.progress.say(f"Interrupted at step {self.position.step}.{saved}")

    def say_best_not_restored(self, step: int) -> None:
        kept = f" treadle.load_weights gives them, from {self.run_dir}." if self.run_dir else ""
        self.progress.say(
            f"The model keeps its last weights, of step {self.position.step}: its tensors have changed, as by pruning, "
            f"so the best weights, of step {step}, no longer fit it.{kept}"
        )

    def summarize(self, status: str, seconds: float, best: Mapping[str, Any] | None) -> None:
        line = f"{status.capitalize()} at step {self.position.step}, in {duration(seconds)}."
        if best is not None:
            line += f" Best {best['monitor']}: {best['score']:#.4g}, at step {best['step']}."
        if self.position.skipped:
            line += f" Updates skipped: {self.position.skipped}."
        if self.run_dir:
            line += f" Saved in {self.run_dir}."
        self.progress.summary(line)
