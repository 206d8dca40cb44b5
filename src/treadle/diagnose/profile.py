"""`profile`: measures where a job's time goes, and what would make it faster."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from treadle.core.batch import map_tensors, pinned
from treadle.core.errors import ConfigError, real_number
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.clone import workers_of
from treadle.diagnose.gpu import LAUNCH_BOUND, GpuRemedies, busy_share, is_gpu
from treadle.diagnose.remedies import Remedies, Remedy
from treadle.diagnose.report import Report, columns, entry, show
from treadle.diagnose.timing import (
    TimingTrainer,
    clock,
    measure_throughput,
    synchronize,
    time_loading_parts,
    time_step_parts,
)
from treadle.diagnose.trial import copy_loader, endless_batches, trial_of
from treadle.runs.progress import rounded
from treadle.training.hooks.data_wait import STARVED
from treadle.training.job import Job

_CACHED_BATCHES = 8
_TRACED_STEPS = 5
_MEASUREMENTS = 8  # `seconds` is shared between about this many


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
        step_bound: Whether the model alone waits for the host to "launch" kernels, or for the GPU to "compute".
        gpu_busy: The share of the model's time in which the GPU works. Both are None without a CUDA GPU.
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
    step_bound: Literal["launch", "compute"] | None = None
    gpu_busy: float | None = None

    def __str__(self) -> str:
        verdict = f"The bottleneck is the {self.bottleneck}. Training loses {self.data_wait:.0%} of its time to loading"
        verdict += f", and would be {self.speedup:.1f} times as fast without that." if self.speedup >= 1.05 else "."
        if self.data_wait >= 0.1:
            verdict += " Loading mostly " + ("waits for I/O." if self.loading == "io" else "computes.")
        if self.step_bound is not None:
            verdict += f" The step is {self.step_bound}-bound: the GPU works for {self.gpu_busy:.0%} of it"
            verdict += ", and waits for the host in the rest." if self.step_bound == "launch" else "."
        names = {"loader": f"Loader alone, {self.workers} workers", "model": "Model alone", "together": "Together"}
        rates = [(names[name], rounded(rate)) for name, rate in self.examples_per_s.items()]
        total = sum(self.seconds.values())
        parts = [(name, f"{1000 * each:,.2f}", f"{each / total:.0%}") for name, each in self.seconds.items()]
        lines = [entry("", verdict), "", *columns([("", "examples/s"), *rates])]
        lines += ["", *columns([("A batch, in one process", "ms", "share"), *parts]), ""]
        if self.startup:
            lines += [f"Beside that, starting and ending workers takes {self.startup:.2f} s in each epoch.", ""]
        lines += [entry(f"{number}. ", text) for number, text in enumerate(self.advice, 1)]
        if not self.advice:
            lines.append("No setting of the loader or the optimizer would gain a tenth.")
        return "\n".join(lines)


def profile(
    job: Job, *, seconds: float = 10, trace: str | os.PathLike[str] | None = None, quiet: bool = False
) -> Profile:
    """Time the loader alone, the model alone and both together, and try the remedies that might help.

    Args:
        seconds: About how long to measure for. More gives steadier figures.
        trace: A file for a `torch.profiler` trace of a few steps, to open in Perfetto or Chrome.
        quiet: Whether to leave the report unprinted.
    """
    budget = real_number("seconds", seconds, "a number above 0", least=1e-9) / _MEASUREMENTS
    if trace is not None and (Path(trace).is_dir() or not Path(trace).parent.is_dir()):
        raise ConfigError(f"trace must name a file in a folder that exists, as trace.json does, but is {trace}.")
    with trial_of(job, "profile") as trial:
        trainer = TimingTrainer(trial, cuda_graphs=trial.state.replays_graphs)
        data, cached = _warm_up(copy_loader(job.train), trainer, budget)
        if trial.state.replays_graphs:
            trainer.capture_graphs(cached)
        # The model alone is timed before and after, as a machine's speed drifts.
        model_before = trainer.time_cached(cached, budget / 2)
        together = measure_throughput(data, trainer, 2 * budget)
        model_after = trainer.time_cached(cached, budget / 2)
        cached_size = sum(max(count, 1) for _, count in cached) / len(cached)  # may differ from the mean size
        model_alone = (model_before + model_after) / 2 * together.batch_size / cached_size
        loader = measure_throughput(data, None, budget)
        parts, cpu_share = time_loading_parts(data, budget / 2)
        for _ in trial.phases():
            for part, spent in time_step_parts(trial, cached, budget / 2).items():
                parts[part] = parts.get(part, 0) + spent

        # On a CPU, the wait for data is timed directly. An accelerator keeps working while the host waits, so there
        # the wait is found by comparison with the model alone.
        lost = max(1 - model_alone / together.per_batch, 0.0)
        wait = together.data_wait / together.per_batch if trial.device.type == "cpu" else lost
        # Loading also slows the step itself: workers take its cores, and after a wait its caches are cold.
        speedup = 1 / (1 - (max(wait, lost) if wait >= 0.1 else wait))
        together = replace(together, data_wait=wait * together.per_batch)
        remedies = Remedies(trainer, data, cached, together, speedup, parts, cpu_share, budget).ranked()
        busy = None
        if is_gpu(trial.device):
            busy = busy_share(trainer, cached, (model_before + model_after) / 2)
            remedies += GpuRemedies(trainer, data, cached, together, budget).found(busy)
            remedies.sort(key=lambda remedy: -remedy.speedup)
        if trace is not None:
            _write_trace(data, trainer, Path(trace))
    report = Profile(
        bottleneck="data" if wait >= STARVED else "model",
        data_wait=wait,
        speedup=speedup,
        advice=list(map(str, remedies)),
        remedies=remedies,
        examples_per_s={
            "loader": loader.batch_size / loader.per_batch,
            "model": together.batch_size / model_alone,
            "together": together.batch_size / together.per_batch,
        },
        seconds=parts,
        workers=workers_of(data),
        startup=together.startup,
        loading="cpu" if cpu_share > 0.5 else "io",
        step_bound=None if busy is None else "launch" if busy < LAUNCH_BOUND else "compute",
        gpu_busy=busy,
    )
    return show(report, quiet)


def _warm_up(data: Any, trainer: TimingTrainer, seconds: float) -> tuple[Any, list[Counted]]:
    """Train for a moment. Returns the loader, with num_workers="auto" fixed at its choice, and some of its batches."""
    is_auto = getattr(data, "num_workers", 0) == "auto"
    cached: list[Counted] = []
    deadline = None
    with endless_batches(data) as batches:
        for number, (batch, count) in enumerate(batches):
            if len(cached) < _CACHED_BATCHES:
                copy = map_tensors(torch.clone, batch)
                cached.append((pinned(copy) if trainer.trial.device.type == "cuda" else copy, count))
            trainer.add_batch((batch, count))
            if number == 2 * trainer.trial.accumulate:  # only now, as the first steps may compile
                deadline = clock() + seconds * (3 if is_auto else 0.25)
            if deadline and clock() > deadline:
                break
    return copy_loader(data, num_workers=workers_of(data)) if is_auto else data, cached


def _write_trace(data: Any, trainer: TimingTrainer, path: Path) -> None:
    with endless_batches(data) as batches, torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(_TRACED_STEPS * trainer.trial.accumulate):
            with torch.profiler.record_function("load"):
                batch = next(batches)
            with torch.profiler.record_function("step"):
                trainer.add_batch(batch)
        synchronize(trainer.trial.device)
    profiler.export_chrome_trace(str(path))
