"""Keeping the progress display up to date."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.runs.progress import Progress, duration
from treadle.training.evaluation.best import BestTracker
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.position import Position, RunLength
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult


class ShowProgress:
    """Shows the numbers of the last log line or, if `is_live` because reading them is free, the newest ones."""

    def __init__(
        self,
        progress: Progress,
        position: Position,
        meter: Meter,
        records: Records,
        best: BestTracker | None,
        run_dir: Path | None,
        *,
        is_live: bool,
    ) -> None:
        self._progress, self._position, self._meter, self._records = progress, position, meter, records
        self._best, self._run_dir, self._is_live = best, run_dir, is_live
        self._latest: dict[str, Any] = {}

    @contextlib.contextmanager
    def displayed(self, length: RunLength) -> Iterator[None]:
        left = length.left()["step"]
        last_step = None if left is None else self._position.step + left
        try:
            self._progress.start(self._records.position(), last_step, length.budget.epochs)
            yield
        finally:
            self._progress.close()

    def after_step(self, result: StepResult) -> None:
        if time.perf_counter() < self._progress.due:
            return
        if self._is_live:
            self._meter.flush()
            if self._meter.line.examples:
                self._latest = self._records.of_interval(self._meter.line, {})
        of_training = {name: value for name, value in self._latest.items() if not name.startswith("valid_")}
        self._progress.show(of_training | self._records.position())

    def after_log(self, line: Mapping[str, Any]) -> None:
        self._latest = dict(line)

    def while_validating(self) -> None:
        if time.perf_counter() >= self._progress.due:
            self._progress.show(self._latest | self._records.position(), "validating")

    def after_validation(self, validation: Validation) -> None:
        self._progress.row(validation.row, best=self._best is not None and self._best.last_was_best)

    def say_interrupted(self) -> None:
        saved = f" Saved in {self._run_dir}; run it again to continue." if self._run_dir else ""
        self._progress.say(f"Interrupted at step {self._position.step}.{saved}")

    def summarize(self, status: str, seconds: float) -> None:
        line = f"{status.capitalize()} at step {self._position.step}, in {duration(seconds)}."
        if self._best is not None and (best := self._best.best) is not None:
            line += f" Best {best['monitor']}: {best['score']:#.4g}, at step {best['step']}."
        if self._position.skipped:
            line += f" Updates skipped: {self._position.skipped}."
        if self._run_dir:
            line += f" Saved in {self._run_dir}."
        self._progress.summary(line)
