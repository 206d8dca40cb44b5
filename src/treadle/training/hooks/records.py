"""Records: the dicts that become log lines and rows of the history, and that callbacks are given."""

from typing import Any

from treadle.training.position import Position
from treadle.training.state import TrainState
from treadle.training.step.meter import IntervalStats
from treadle.training.step.phases import loss_columns


class Records:
    """Makes records of where the run is now."""

    def __init__(self, position: Position, state: TrainState) -> None:
        self._position, self._phases = position, state.phases
        self._may_skip = state.skips_nonfinite or state.precision == "fp16"

    def position(self) -> dict[str, Any]:
        return {"epoch": self._position.epoch, "step": self._position.step}

    def of_step(self) -> dict[str, Any]:
        return self.position() | {"lr": self._phases[0].lr}

    def of_interval(self, stats: IntervalStats, scores: dict[str, float]) -> dict[str, Any]:
        """The record of the steps that `stats` covers, with the scores of any validation at their end."""
        losses = dict.fromkeys(loss_columns(self._phases)) | stats.losses()
        record = self.position() | losses | scores | self.of_step() | stats.throughput()
        return record | {"skipped": self._position.skipped} if self._may_skip else record
