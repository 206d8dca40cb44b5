"""Stopping a call of `fit` when its `time_limit` has passed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from treadle.training.step.result import StepResult


@dataclass
class TimeLimit:
    """Stops only after a step, so that a run gets on even if starting takes all of the time."""

    deadline: float  # on the clock of `time.monotonic`
    stop: Callable[[], None]

    def after_step(self, result: StepResult) -> None:
        if result.stepped and time.monotonic() >= self.deadline:
            self.stop()
