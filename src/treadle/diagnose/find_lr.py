"""The learning-rate range test: a short run in which the rate grows until the loss turns up."""

import itertools
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle.core.errors import ConfigError, one_of, real_number, whole_number
from treadle.diagnose.report import Report, entry, show
from treadle.diagnose.trial import copy_loader, endless_batches, set_learning_rates, trial_of
from treadle.runs.figures import figure_for, written
from treadle.training.job import Job

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SMOOTHING = 2  # the moving average of the loss takes in this many steps on each side


@dataclass(frozen=True)
class RateTest(Report):
    """The loss at each rate, and the rate to try; None if the loss never fell. Rates are the first group's."""

    suggestion: float | None
    lowest: float | None  # the rate at the lowest loss
    current: float
    rates: list[float]
    losses: list[float]

    def __str__(self) -> str:
        tried = f"{len(self.rates)} steps at rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        if self.suggestion is None:
            return entry("", f"In {tried}, the loss did not fall by more than its noise. Try more steps, or check.")
        at_end = " That is the last rate tried, so raise end." if self.lowest == self.rates[-1] else ""
        advice = f"Try lr={self.suggestion:g}; the job has {self.current:g}."
        return entry("", f"{advice} In {tried}, the loss was lowest at {self.lowest:.2g}.{at_end}")

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the loss against the rate, and return the figure. `path` is as for `History.plot`."""
        figure, smooth = figure_for(path, figsize=(6, 4)), _smoothed(self.losses)
        axes = figure.add_subplot(xscale="log", xlabel="learning rate", ylabel="training loss")
        axes.plot(self.rates, self.losses, alpha=0.3)
        axes.plot(self.rates, smooth, color="C0")
        if (depth := smooth[0] - smooth.min()) > 0 and self.suggestion is not None:
            axes.set_ylim(smooth.min() - depth / 4, smooth[0] + depth / 2)
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"suggestion: {self.suggestion:g}")
            axes.legend()
        axes.grid(alpha=0.3)
        return written(figure, path)


def find_lr(
    job: Job, *, start: float = 1e-6, end: float = 10, steps: int = 100, phase: str | None = None, quiet: bool = False
) -> RateTest:
    """Train for `steps` while the learning rate grows from `start` to `end`, and suggest one.

    Parameter groups keep the proportions of their rates. The job's schedule takes no part. Of several phases, it
    trains only `phase`, by default the first.
    """
    start = real_number("start", start, "a learning rate above 0", least=1e-300)
    end = real_number("end", end, "a learning rate above start", least=math.nextafter(start, math.inf))
    rates = np.geomspace(start, end, whole_number("steps", steps, least=10)).tolist()
    losses: list[float] = []
    with trial_of(job, "find_lr") as trial, endless_batches(copy_loader(job.train)) as batches:
        phases = {each.name: each for each in trial.state.phases}
        one_of("phase", phase, [None, *filter(None, phases)])
        if phase is not None:
            trial.select(phases[phase])
        train_step = trial.train_step()
        _, job_rates = trial.learning_rates()
        if any(group.get("lr") is None for group in train_step.optimizer.param_groups):
            raise ConfigError(f"{type(train_step.optimizer).__name__} has no lr to vary. Give it one.")
        ratios = [rate / job_rates[0] if job_rates[0] else 1.0 for rate in job_rates]
        for step, rate in enumerate(rates):
            set_learning_rates(train_step.optimizer, [rate * ratio for ratio in ratios])
            loss = trial.loss_of_step(train_step, list(itertools.islice(batches, trial.accumulate)), step)
            if not math.isfinite(loss):
                break
            losses.append(loss)
            worst_early = max(losses[:10])
            if step >= 10 and min(losses[-3:]) > worst_early + 3 * abs(worst_early):  # it has diverged
                break
    if not losses:
        raise ConfigError("the loss of the first step is not finite. Run check, which looks for the cause.")
    rates = rates[: len(losses)]
    return show(RateTest(*_suggested(rates, losses), job_rates[0], rates, losses), quiet)


def _smoothed(losses: list[float]) -> NDArray[np.float64]:
    return np.array([np.mean(losses[max(k - _SMOOTHING, 0) : k + _SMOOTHING + 1]) for k in range(len(losses))])


def _suggested(rates: list[float], losses: list[float]) -> tuple[float | None, float | None]:
    """Return the rate to suggest and the rate at the lowest loss, or Nones if the loss fell by no more than noise.

    The suggestion is the rate at which the loss has made half of its fall, but at most a tenth of the other.
    """
    smooth, early = _smoothed(losses), losses[: max(len(losses) // 5, 3)]
    lowest, level = int(smooth.argmin()), float(np.median(early))
    noise = float(np.std(np.diff(early))) / math.sqrt(2 * (2 * _SMOOTHING + 1)) if len(early) > 2 else math.inf
    if not level - smooth[lowest] > max(4 * noise, 0.01 * abs(level)):
        return None, None
    halfway = max(k for k in range(lowest + 1) if k == 0 or smooth[k] > (level + smooth[lowest]) / 2)
    return float(f"{min(rates[halfway], rates[lowest] / 10):.1g}"), rates[lowest]
