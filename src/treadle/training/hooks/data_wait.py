"""Noticing that a run mostly waits for its data, and saying what to try."""

import math
import time
from typing import NamedTuple

from torch.utils.data import DataLoader

from treadle.core.errors import warn
from treadle.data.loader import Loader
from treadle.data.sources.clone import workers_of
from treadle.data.workers.machine import usable_cores
from treadle.runs.history import History
from treadle.runs.usage import Usage
from treadle.training.position import RunLength
from treadle.training.step.meter import Meter
from treadle.training.step.result import StepResult

STARVED = 0.3  # the share of the time spent waiting from which data is the bottleneck

_INTERVAL = 1.0  # the least seconds between two samples
_INTERVALS = 3  # how many in a row must be starved
_WORTH_SAYING = 5.0  # seconds that the whole run would lose
_CHEAP_BATCH = 5e-4  # seconds; a worker would take about as long to hand it over


class Sample(NamedTuple):
    """A run's totals at one moment."""

    seconds: float
    waited: float
    step: int
    workers: int
    accelerator_busy: float | None


class WarnOfDataWait:
    """Takes a sample about every second, and warns once. The time before the first sample is start-up."""

    def __init__(self, meter: Meter, usage: Usage, length: RunLength, history: History, accumulate: int) -> None:
        self._meter, self._usage, self._length = meter, usage, length
        self._data, self._history, self._accumulate = length.source.data, history, accumulate
        self._due = time.perf_counter() + _INTERVAL
        self._samples: list[Sample] = []

    def after_step(self, result: StepResult) -> None:
        if time.perf_counter() >= self._due:
            self._due = time.perf_counter() + _INTERVAL
            self.take_sample()

    def take_sample(self) -> None:
        seconds, waited = self._meter.totals()
        now = Sample(
            seconds, waited, self._length.position.step, workers_of(self._data), self._usage.accelerator_busy()
        )
        if self._samples:
            last = self._samples[-1]
            if now.step - last.step < max(now.workers, 1) or now.seconds - last.seconds < _INTERVAL / 2:
                return  # too little to judge by: workers deliver in rounds, and validating is not counted
            if now.workers != last.workers or _share([last, now]) < STARVED:  # "auto" may be at work on it
                self._samples.clear()
        self._samples.append(now)
        if len(self._samples) > _INTERVALS:
            self._warn_if_worth_it(self._samples[0], now, _share(self._samples))

    def _warn_if_worth_it(self, first: Sample, last: Sample, share: float) -> None:
        steps, steps_left = last.step - first.step, self._length.left()["step"] or 0
        if last.waited + share * steps_left * (last.seconds - first.seconds) / steps < _WORTH_SAYING:
            return
        self._due = math.inf
        wait_per_batch = (last.waited - first.waited) / (steps * self._accumulate)
        warn(
            "data-wait",
            f"training spends {share:.0%} of its time waiting for data, and could be up to "
            f"{1 / max(1 - share, 0.001):.1f} times as fast. {self._remedy(wait_per_batch, last.workers)} "
            "`treadle profile`, or treadle.profile(job), measures what would help most.",
        )

    def _remedy(self, wait_per_batch: float, workers: int) -> str:
        data, once = self._data, "do the work that never changes once, with treadle.data.pack"
        if not isinstance(data, Loader | DataLoader):
            return 'Try reading it through treadle.Loader(dataset, num_workers="auto").'
        if isinstance(data, DataLoader):
            return 'Try treadle.Loader in place of DataLoader, with num_workers="auto".'
        if not workers and wait_per_batch < _CHEAP_BATCH:
            return "Its batches are too quick to give to workers. Try larger ones, or data in treadle.data.Arrays."
        if not data.persistent_workers and workers and len(self._history.get("step", ())) > _INTERVALS:
            return "Its epochs are short, and each starts workers again. Try persistent_workers=True."
        if data.num_workers == "auto" or (workers and self._usage.read()["cpu_cores"] > 0.8 * usable_cores()):
            return f"More workers would not help, so {once}, and augment whole batches."
        return 'Try num_workers="auto" on its Loader.'


def _share(samples: list[Sample]) -> float:
    """The share of the time that is lost. While an accelerator works off its queue, the host's wait costs nothing."""
    waited = (samples[-1].waited - samples[0].waited) / (samples[-1].seconds - samples[0].seconds)
    busy = [sample.accelerator_busy for sample in samples if sample.accelerator_busy is not None]
    return min(waited, 1 - sum(busy) / len(busy) if busy else 1)
