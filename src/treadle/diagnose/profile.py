"""`profile`: where a job's time goes, and what would win some back."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from treadle.core.batch import map_tensors, pinned
from treadle.core.errors import ConfigError, real_number
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.clone import workers_of
from treadle.diagnose.remedies import Remedies, Remedy
from treadle.diagnose.report import Report, columns, entry
from treadle.diagnose.timing import Stepping, clock, endless, like, load_parts, model_alone, pace_of, step_parts
from treadle.diagnose.trial import trial_of
from treadle.runs.progress import rounded
from treadle.training.hooks.data_wait import STARVED
from treadle.training.job import Job

_CACHED, _TRACED = 8, 5  # batches, and steps
_MEASUREMENTS = 8


@dataclass(frozen=True)
class Profile(Report):
    """How a job spends its time once it is under way.

    Attributes:
        data_wait: The share of the time that is lost to loading, from 0 to 1.
        speedup: How many times as fast training would be if loading cost nothing.
        advice: The remedies as sentences, the best first.
        examples_per_s: Of the "loader" alone, the "model" alone, and both "together".
        seconds: For one batch in each part, with loading done in one process.
        startup: The seconds that each epoch takes to start and end its workers.
        loading: Whether it mostly computes, or waits for I/O.
    """

    bottleneck: Literal["data", "model"]
    data_wait: float
    speedup: float
    advice: list[str]
    remedies: list[Remedy]
    examples_per_s: dict[str, float]
    seconds: dict[str, float]
    workers: int
    startup: float
    loading: Literal["cpu", "io"]

    def __str__(self) -> str:
        verdict = f"The bottleneck is the {self.bottleneck}. Training loses {self.data_wait:.0%} of its time to loading"
        verdict += f", and would be {self.speedup:.1f} times as fast without that." if self.speedup >= 1.05 else "."
        if self.data_wait >= 0.1:
            verdict += " Loading mostly " + ("waits for I/O." if self.loading == "io" else "computes.")
        names = {"loader": f"Loader alone, {self.workers} workers", "model": "Model alone", "together": "Together"}
        rates = [(names[name], rounded(rate)) for name, rate in self.examples_per_s.items()]
        total = sum(self.seconds.values())
        parts = [(name, f"{1000 * each:,.2f}", f"{each / total:.0%}") for name, each in self.seconds.items()]
        lines = [entry("", verdict), "", *columns([("", "examples/s"), *rates])]
        lines += ["", *columns([("A batch, in one process", "ms", "share"), *parts]), ""]
        if self.startup:
            lines += [f"Beside that, starting and ending workers takes {self.startup:.2f} s in each epoch.", ""]
        lines += [entry(f"{number}. ", text) for number, text in enumerate(self.advice, 1)]
        return "\n".join(
            lines if self.advice else [*lines, "No setting of the loader or the optimizer would gain a tenth."]
        )


def profile(
    job: Job, *, seconds: float = 10, trace: str | os.PathLike[str] | None = None, quiet: bool = False
) -> Profile:
    """Time the loader alone, the model alone and both together, and try the remedies that might help.

    Args:
        seconds: About how long to measure for. More gives steadier figures.
        trace: A file for a `torch.profiler` trace of a few steps, to open in Perfetto or Chrome.
        quiet: Whether to leave the report unprinted.
    """
    each = real_number("seconds", seconds, "a number above 0", least=1e-9) / _MEASUREMENTS
    if trace is not None and (Path(trace).is_dir() or not Path(trace).parent.is_dir()):
        raise ConfigError(f"trace must name a file in a folder that exists, as trace.json does, but is {trace}.")
    with trial_of(job, "profile") as trial:
        stepping = Stepping(trial)
        data, cached = _warmed_up(like(job.train), stepping, each)
        alone = model_alone(stepping, cached, each / 2)
        together = pace_of(data, stepping, 2 * each)
        # Before and after, as a machine's speed drifts. Cached batches may be of other sizes than the average.
        alone = (alone + model_alone(stepping, cached, each / 2)) / 2 * together.examples / _mean_size(cached)
        loader = pace_of(data, None, each)
        loading, computing = load_parts(data, each / 2)
        phases = [step_parts(trial, cached, each / 2) for _ in trial.phases()]
        parts = loading | {part: sum(phase[part] for phase in phases) for part in phases[0]}

        # On a CPU, the wait is timed as it happens. An accelerator works on meanwhile, so only a comparison tells.
        by_comparison = max(1 - alone / together.period, 0.0)
        wait = together.waited / together.period if trial.device.type == "cpu" else by_comparison
        # Loading also slows the step itself: workers take its cores, and after a wait its caches are cold.
        speedup = 1 / (1 - max(wait, by_comparison if wait >= 0.1 else 0))
        pace = replace(together, waited=wait * together.period)
        remedies = Remedies(trial, stepping, data, cached, pace, pace.period / speedup, parts, computing, each).ranked()
        if trace is not None:
            _trace(data, stepping, Path(trace))
    rates = {"loader": loader.examples / loader.period, "model": pace.examples / alone}
    return Profile(
        bottleneck="data" if wait >= STARVED else "model",
        data_wait=wait,
        speedup=speedup,
        advice=list(map(str, remedies)),
        remedies=remedies,
        examples_per_s=rates | {"together": pace.examples / pace.period},
        seconds=parts,
        workers=workers_of(data),
        startup=pace.startup,
        loading="cpu" if computing > 0.5 else "io",
    )._shown(quiet)


def _warmed_up(data: Any, stepping: Stepping, seconds: float) -> tuple[Any, list[Counted]]:
    """The data with the worker count that it has settled on, and some batches to use again."""
    is_auto, cached = getattr(data, "num_workers", 0) == "auto", list[Counted]()
    steps, began = 2 * stepping.trial.state.accumulate, None  # the first may compile
    pin = pinned if stepping.trial.device.type == "cuda" else lambda batch: batch
    with contextlib.closing(endless(data)) as batches:
        for number, (batch, count) in enumerate(batches):
            if len(cached) < _CACHED:
                cached.append((pin(map_tensors(torch.clone, batch)), count))
            stepping((batch, count))
            began = began or (clock() if number >= steps else None)
            if began and clock() - began > seconds * (3 if is_auto else 0.25):
                break
    return like(data, num_workers=workers_of(data)) if is_auto else data, cached


def _mean_size(batches: list[Counted]) -> float:
    return sum(max(count, 1) for _, count in batches) / len(batches)


def _trace(data: Any, stepping: Stepping, path: Path) -> None:
    with contextlib.closing(endless(data)) as batches, torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(_TRACED * stepping.trial.state.accumulate):
            with torch.profiler.record_function("load"):
                item = next(batches)
            with torch.profiler.record_function("step"):
                stepping(item)
        stepping.finish()
    profiler.export_chrome_trace(str(path))
