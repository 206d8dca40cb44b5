"""Stepping the learning-rate schedulers that count epochs or validations. `TrainStep` steps those that count steps."""

from collections.abc import Sequence

from treadle.training.evaluation.best import score_in
from treadle.training.hooks.validation import Validation
from treadle.training.step.phases import PhaseState, schedules_of
from treadle.training.step.result import StepResult


class StepSchedulers:
    """Steps schedulers at an epoch's end, and gives `ReduceLROnPlateau` the `monitor` of each validation."""

    def __init__(self, phases: Sequence[PhaseState], monitor: str) -> None:
        self._phases, self._monitor = phases, monitor

    def after_step(self, result: StepResult) -> None:
        if result.window.ends_epoch:
            for schedule in schedules_of(self._phases, "epoch"):
                schedule.tick("epoch")

    def after_validation(self, validation: Validation) -> None:
        if validation.is_scheduled:
            for schedule in schedules_of(self._phases, "validation"):
                schedule.tick("validation", score_in(validation.row, self._monitor))
