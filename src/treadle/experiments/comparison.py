"""The statistics of `compare`: each setting's difference from the baseline, with a confidence interval."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from treadle.diagnose.report import Report, columns, entry
from treadle.runs.figures import figure_for, literal, written
from treadle.runs.stored import Line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["baseline", "better", "worse", "noise", "unknown"]

_ALPHA = 0.05  # the chance of calling any setting different when none is


class Result(NamedTuple):
    """One run's score and log, or why it failed."""

    score: float | None
    failure: str | None = None
    lines: Sequence[Line] = ()


@dataclass(frozen=True)
class Setting:
    """One setting's results. `difference` and its `interval` are relative to the first setting, paired by seed."""

    name: str
    settings: dict[str, Any]
    scores: dict[int, float]
    failures: dict[int, str]
    mean: float | None
    std: float | None
    difference: float | None
    interval: tuple[float, float] | None
    verdict: Verdict
    curve: dict[str, list[float]]  # the steps that all seeds reached, with the mean, minimum and maximum at each


@dataclass(frozen=True)
class Compared(Report):
    """What `compare` returns. `metric` is the column compared, and `confidence` is the level of each interval."""

    metric: str
    mode: str
    confidence: float
    results: list[Setting]

    def __str__(self) -> str:
        head = ("", "seeds", self.metric, "spread", "difference", f"{100 * self.confidence:.3g}% interval")
        lines = [*columns([head, *map(_row, self.results)]), ""]
        lines += [entry("", _sentence(each, self.results[0])) for each in self.results[1:]]
        for each in self.results:
            lines += [entry("Failed: ", f"{each.name}, seed {seed}: {why}") for seed, why in each.failures.items()]
        return "\n".join(lines).rstrip()

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw each setting's mean curve, in a band from its lowest seed to its highest, and each seed's score."""
        figure = figure_for(path, figsize=(10, 4))
        curves, scores = figure.subplots(1, 2, width_ratios=[2, 1])
        for number, each in enumerate(self.results):
            colour, curve = f"C{number}", each.curve
            curves.plot(curve["step"], curve["mean"], color=colour, marker=".", label=literal(each.name))
            curves.fill_between(curve["step"], curve["least"], curve["most"], color=colour, alpha=0.2, linewidth=0)
            scores.plot(list(each.scores.values()), [number] * len(each.scores), "o", color=colour, alpha=0.6)
        curves.set(xlabel="step", ylabel=literal(self.metric))
        curves.legend()
        scores.set_yticks(range(len(self.results)), [literal(each.name) for each in self.results])
        scores.set(xlabel="score of each seed", ylim=(len(self.results) - 0.5, -0.5))
        for axes in (curves, scores):
            axes.grid(alpha=0.3)
        return written(figure, path)


def compared(results: Sequence[tuple[str, dict[str, Any], dict[int, Result]]], metric: str, mode: str) -> Compared:
    """Compare settings, given each one's name, values and results by seed. The first is the baseline."""
    confidence = 1 - _ALPHA / max(len(results) - 1, 1)  # Bonferroni's correction
    settings: list[Setting] = []
    for name, values, runs in results:
        scores = {seed: run.score for seed, run in runs.items() if run.score is not None}
        first = settings[0].scores if settings else {}
        differences = [score - first[seed] for seed, score in scores.items() if seed in first]
        bounds = confidence_interval(differences, confidence) if len(differences) > 1 else None
        setting = Setting(
            name,
            values,
            scores,
            failures={seed: run.failure for seed, run in runs.items() if run.failure},
            mean=statistics.fmean(scores.values()) if scores else None,
            std=statistics.stdev(scores.values()) if len(scores) > 1 else None,
            difference=statistics.fmean(differences) if differences else None,
            interval=bounds,
            verdict=_verdict(bounds, mode) if settings else "baseline",
            curve=_curve([runs[seed].lines for seed in scores], metric),
        )
        settings.append(setting)
    return Compared(metric, mode, confidence, settings)


def confidence_interval(values: Sequence[float], confidence: float) -> tuple[float, float]:
    """Returns Student's t interval for the mean of two or more values."""
    from scipy.stats import t

    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    margin = float(t.ppf((1 + confidence) / 2, df=len(values) - 1)) * standard_error
    return statistics.fmean(values) - margin, statistics.fmean(values) + margin


def _verdict(bounds: tuple[float, float] | None, mode: str) -> Verdict:
    if bounds is None:
        return "unknown"
    if bounds[0] <= 0 <= bounds[1]:
        return "noise"
    return "better" if (bounds[0] > 0) == (mode == "max") else "worse"


def _curve(logs: Sequence[Sequence[Line]], metric: str) -> dict[str, list[float]]:
    curves = [{line["step"]: line[metric] for line in lines if metric in line} for lines in logs]
    steps = [step for step in (curves[0] if curves else ()) if all(step in curve for curve in curves)]
    values = [[float(curve[step]) for curve in curves] for step in steps]
    means = [statistics.fmean(at_step) for at_step in values]
    return {"step": steps, "mean": means, "least": list(map(min, values)), "most": list(map(max, values))}


def _row(each: Setting) -> list[str]:
    numbers = [(each.mean, "#.4g"), (each.std, ".2g"), (each.difference, "+.3g")]
    bounds = "" if each.interval is None else "{:+.3g} to {:+.3g}".format(*each.interval)
    return [each.name, str(len(each.scores)), *("" if x is None else format(x, how) for x, how in numbers), bounds]


def _sentence(each: Setting, first: Setting) -> str:
    if each.verdict == "unknown":
        return f"{each.name} cannot be compared with {first.name}: that takes two seeds on which both finished."
    if each.verdict == "noise":
        return f"{each.name} is within seed noise of {first.name}. More seeds would show a smaller difference."
    return f"{each.name} is {each.verdict} than {first.name}, by more than seed noise."
