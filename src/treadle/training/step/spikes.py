"""Noticing steps whose loss or gradient norm is far above the usual, from numbers that are read for the log anyway."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from treadle.training.step.result import BatchMetrics

_RECENT = 50  # values that say what is usual
_UPDATE_EVERY = 10  # values, so that a climb over several steps does not raise its own limit
_LEAST_LOSS_SPIKE, _LEAST_NORM_SPIKE = 1.5, 10.0  # times the usual value
_NORMS_STRAY = 3.0  # times as far as losses do, for their size at the start of a run
_CALM_AFTER = 10  # steps without a spike, after which the next is a new event


@dataclass
class Baseline:
    """What is usual for one number, such as the loss, and the limit above which it is a spike."""

    least_size: float
    leeway: float = 1.0
    recent: list[float] = field(default_factory=list)
    initial: float = 0.0  # the usual value at the start of the run
    usual: float = 0.0
    limit: float = math.inf

    def size_of(self, value: float, share: float = 1.0) -> float | None:
        """How many times the usual value this is, if it is a spike. A batch with a `share` below 1 may stray more."""
        return value / self.usual if self.usual + (value - self.usual) * share > self.limit else None

    def add(self, value: float) -> None:
        self.recent.append(value)
        if len(self.recent) % _UPDATE_EVERY == 0:
            self.recent = self.recent[-_RECENT:]
            self._update(sorted(self.recent))

    def _update(self, values: list[float]) -> None:
        usual, high, highest = (values[int(len(values) * quantile)] for quantile in (0.5, 0.75, 0.95))
        self.usual, self.initial = usual, self.initial or abs(usual)
        if values[0] < 0 or not 0 < usual < math.inf:  # "times the usual value" means nothing
            self.limit = math.inf
            return
        # A loss near zero jumps by large factors in a healthy run, so a rise must also matter beside the first losses.
        scale = self.initial * self.leeway
        out_of_a_steady_run = max(usual * min(highest / usual, 1e6) ** 5, usual + scale / 10)
        out_of_any_run = usual + max(min(50 * (high - usual), 12 * highest), 2 * scale)
        self.limit = max(min(out_of_a_steady_run, out_of_any_run), usual * self.least_size)


class SpikeWatch:
    """Judges each step once, in order, so what it finds does not depend on when the numbers are read.

    Attributes:
        began, last: The first and the last step of the latest spikes that came close together, or 0.
    """

    def __init__(self) -> None:
        self.began = self.last = 0
        self._baselines: dict[str, Baseline] = {}
        self._counts: dict[str, list[float]] = {}  # of the last few steps, by phase
        self._worst: tuple[float, int] | None = None  # the size and the step, since the last log line

    def add_loss(self, step: int, phase: str, loss: float, count: float) -> None:
        counts = self._counts.setdefault(phase, [])
        baseline = self.loss_baseline(phase)
        if loss > baseline.limit:
            self._note(step, baseline.size_of(loss, self._share(phase, count)))
        baseline.add(loss)
        counts.append(count)
        del counts[:-_UPDATE_EVERY]

    def add_norm(self, step: int, phase: str, norm: float) -> None:
        """Call it after `add_loss` for the same step."""
        baseline = self.norm_baseline(phase)
        if math.isfinite(norm):
            if norm > baseline.limit:
                self._note(step, baseline.size_of(norm, self._share(phase, self._counts[phase][-1])))
            baseline.add(norm)

    def add_step(self, metrics: Sequence[BatchMetrics], norms: Iterable[tuple[str, float]]) -> None:
        """Judge a step by the losses of its batches on all ranks, and by any gradient norms, with their phases."""
        losses = mean_losses(metrics)
        for phase, (loss, count) in losses.items():
            self.add_loss(metrics[0].step, phase, loss, count)
        for phase, norm in norms:
            if phase in losses:
                self.add_norm(metrics[0].step, phase, norm)

    def loss_baseline(self, phase: str) -> Baseline:
        return self._baseline(f"loss.{phase}", _LEAST_LOSS_SPIKE)

    def norm_baseline(self, phase: str) -> Baseline:
        return self._baseline(f"norm.{phase}", _LEAST_NORM_SPIKE, _NORMS_STRAY)

    def is_unsettled(self, step: int) -> bool:
        """Whether a spike at this step would belong to those before it."""
        return bool(self.last) and step - self.last <= _CALM_AFTER

    def take_columns(self) -> dict[str, float]:
        """The worst spike since the last call, for a log line. Without one there are no columns."""
        worst, self._worst = self._worst, None
        return {} if worst is None else {"spike_step": worst[1], "spike_size": worst[0]}

    def state_dict(self) -> dict[str, Any]:
        return {
            "baselines": {name: asdict(baseline) for name, baseline in self._baselines.items()},
            "counts": {phase: list(counts) for phase, counts in self._counts.items()},
            "worst": self._worst,
            "began": self.began,
            "last": self.last,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state["baselines"].items()
        self._baselines = {name: Baseline(**each | {"recent": list(each["recent"])}) for name, each in saved}
        self._counts = {phase: list(counts) for phase, counts in state["counts"].items()}
        self._worst, self.began, self.last = state["worst"], state["began"], state["last"]

    def _baseline(self, name: str, least_size: float, leeway: float = 1.0) -> Baseline:
        if name not in self._baselines:
            self._baselines[name] = Baseline(least_size, leeway)
        return self._baselines[name]

    def _share(self, phase: str, count: float) -> float:
        """A step's count over the usual one, or 1. The short last batch of an epoch has a noisier mean."""
        return min(count / statistics.median(self._counts[phase]), 1.0)

    def _note(self, step: int, size: float | None) -> None:
        if size is None:
            return
        if not self.is_unsettled(step):
            self.began = step
        self.last = step
        if self._worst is None or size > self._worst[0]:
            self._worst = min(size, 1e200), step


def mean_losses(metrics: Iterable[BatchMetrics]) -> dict[str, tuple[float, float]]:
    """The mean loss of some batches and its count, for each phase. The losses have been read off the device."""
    sums: dict[str, tuple[float, float]] = {}
    for batch in metrics:
        total, count = sums.get(batch.phase, (0.0, 0.0))
        loss = batch.values["loss"]
        sums[batch.phase] = total + (loss if batch.summed else loss * batch.count), count + batch.count
    return {phase: (total / count, count) for phase, (total, count) in sums.items() if count}
