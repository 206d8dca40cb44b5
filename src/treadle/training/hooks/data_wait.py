"""Noticing that a run mostly waits for its data, and saying what to try."""

import math
import time
from typing import NamedTuple

from torch.utils.data import DataLoader

from treadle.core.errors import warn
from treadle.data.loader import Loader
from treadle.data.sources.clone import workers_of
from treadle.data.workers.machine import usable_cores
from treadle.runs.usage import Usage
from treadle.training.checkpointing.run_state import Run

STARVED = 0.3  # of the time, spent waiting

_STRETCH, _STRETCHES = 1.0, 3  # the least seconds in one, and how many in a row must be starved
_WORTH_SAYING = 5.0  # seconds that the whole run would lose
_CHEAP_BATCH = 5e-4  # seconds; a worker would take about as long to hand it over


class Mark(NamedTuple):
    seconds: float
    waited: float
    step: int
    workers: int
    busy: float | None


class Starvation:
    """Warns once. The loop calls `look` when the clock has passed `due`; the first stretch is start-up."""

    def __init__(self, run: Run, usage: Usage) -> None:
        self.run, self.usage = run, usage
        self.due = math.inf if run.learner.ranks.rank else time.perf_counter() + _STRETCH
        self._marks: list[Mark] = []

    def look(self) -> None:
        run, self.due = self.run, time.perf_counter() + _STRETCH
        mark = Mark(
            *run.meter.totals(), run.position.step, workers_of(run.plan.train.data), self.usage.accelerator_busy()
        )
        if self._marks:
            last = self._marks[-1]
            if mark.step - last.step < max(mark.workers, 1) or mark.seconds - last.seconds < _STRETCH / 2:
                return  # workers deliver in rounds, and validating is not counted
            if mark.workers != last.workers or _share([last, mark]) < STARVED:  # "auto" may be at work on it
                self._marks.clear()
        self._marks.append(mark)
        if len(self._marks) > _STRETCHES:
            self._judge(self._marks[0], mark, _share(self._marks))

    def _judge(self, first: Mark, last: Mark, share: float) -> None:
        steps, left = last.step - first.step, self.run.left()["step"] or 0
        if last.waited + share * left * (last.seconds - first.seconds) / steps < _WORTH_SAYING:
            return
        self.due = math.inf
        for_a_batch = (last.waited - first.waited) / (steps * self.run.learner.accumulate)
        warn(
            "data-wait",
            f"training spends {share:.0%} of its time waiting for data, and could be up to "
            f"{1 / max(1 - share, 0.001):.1f} times as fast. {self._next_thing(for_a_batch, last.workers)} "
            "`treadle profile`, or treadle.profile(job), measures what would help most.",
        )

    def _next_thing(self, for_a_batch: float, workers: int) -> str:
        data, once = self.run.plan.train.data, "do the work that never changes once, with treadle.data.pack"
        if not isinstance(data, Loader | DataLoader):
            return 'Try reading it through treadle.Loader(dataset, num_workers="auto").'
        if isinstance(data, DataLoader):
            return 'Try treadle.Loader in place of DataLoader, with num_workers="auto".'
        if not workers and for_a_batch < _CHEAP_BATCH:
            return "Its batches are too quick to give to workers. Try larger ones, or data in treadle.data.Arrays."
        if not data.persistent_workers and workers and len(self.run.history.get("step", ())) > _STRETCHES:
            return "Its epochs are short, and each starts workers again. Try persistent_workers=True."
        if data.num_workers == "auto" or (workers and self.usage.read()["cpu_cores"] > 0.8 * usable_cores()):
            return f"More workers would not help, so {once}, and augment whole batches."
        return 'Try num_workers="auto" on its Loader.'


def _share(marks: list[Mark]) -> float:
    """An accelerator may be working off its queue while the host waits, and then nothing is lost."""
    waited = (marks[-1].waited - marks[0].waited) / (marks[-1].seconds - marks[0].seconds)
    busy = [mark.busy for mark in marks if mark.busy is not None]
    return min(waited, 1 - sum(busy) / len(busy) if busy else 1)
