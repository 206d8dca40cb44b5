"""The loss and the gradient norm of a step, and what was usual for them just before it."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from treadle.core.errors import NonFiniteError
from treadle.training.step.nonfinite import NonFiniteGuard
from treadle.training.step.optimizers import gradient_norm, parameters_of
from treadle.training.step.phases import PhaseState
from treadle.training.step.result import BatchMetrics, read_off_device
from treadle.training.step.spikes import mean_losses

_RECENT, _FEW = 20, 5  # values
_LEAST_LOSS_RISE, _LEAST_NORM_RISE = 0.05, 4.0  # as shares of the usual value


class Reading(NamedTuple):
    loss: float
    norm: float  # of the gradient
    has_finite_tensors: bool = True  # whether the model's weights and buffers are finite

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.norm) and self.has_finite_tensors


def reading_of(metrics: Sequence[BatchMetrics], phase: PhaseState, guard: NonFiniteGuard) -> Reading:
    """Call it after the backward passes, and before the update."""
    parameters = parameters_of(phase.optimizer)
    [norm] = read_off_device(metrics, gradient_norm(parameters))
    if norm == math.inf and all(p.grad.to_dense().isfinite().all() for p in parameters if p.grad is not None):
        norm = torch.finfo(torch.float32).max  # only the sum of squares has overflowed
    scale = 1.0 if phase.scaler is None else phase.scaler.get_scale()
    loss, _ = mean_losses(metrics).get(phase.name, (0.0, 0.0))
    return Reading(loss, norm / scale if scale else math.nan, has_finite_tensors(guard))


def has_finite_tensors(guard: NonFiniteGuard) -> bool:
    try:
        guard.check_weights(0)
    except NonFiniteError:
        return False
    return True


@dataclass(frozen=True)
class Level:
    """Where a number has lately been. Its limit is lower than the log's, as the user has named the step already."""

    least_rise: float
    values: tuple[float, ...] = ()

    def with_values(self, values: Iterable[float]) -> Self:
        recent = (*self.values, *values)[-_RECENT:]
        while (half := len(recent) // 2) >= _FEW and max(recent[half:]) < statistics.median(recent[:half]):
            recent = recent[half:]  # it is falling, so the older values no longer say what is usual
        return type(self)(self.least_rise, recent)

    @property
    def usual(self) -> float:
        return self._quantile(0.5)

    @property
    def high(self) -> float:
        return self._quantile(0.85)

    @property
    def limit(self) -> float:
        if len(self.values) < _FEW:
            return self.usual + 10 * max(map(abs, self.values), default=math.inf)
        return self.usual + max(3 * (self.high - self.usual), self.least_rise * abs(self.usual))

    def margins_above(self, value: float) -> float:
        """How far a value is above the usual, in units of the way from there to the limit."""
        return (value - self.usual) / (self.limit - self.usual or math.inf)

    def _quantile(self, share: float) -> float:
        return sorted(self.values)[int(share * len(self.values))] if self.values else math.inf


class Levels(NamedTuple):
    """The levels of one phase."""

    loss: Level = Level(_LEAST_LOSS_RISE)
    norm: Level = Level(_LEAST_NORM_RISE)
    first_loss: float | None = None  # at the start of the run

    def after(self, readings: Sequence[Reading]) -> "Levels":
        loss = self.loss.with_values(reading.loss for reading in readings)
        norm = self.norm.with_values(reading.norm for reading in readings)
        return Levels(loss, norm, readings[0].loss if self.first_loss is None else self.first_loss)

    def allow(self, reading: Reading) -> bool:
        return reading.is_finite and reading.loss <= self.loss.limit and reading.norm <= self.norm.limit

    def has_diverged(self, loss: float) -> bool:
        """Whether a loss is far worse than that of the untrained model. A slow climb takes the levels with it."""
        return self.first_loss is not None and loss > 10 * self.first_loss > 0
