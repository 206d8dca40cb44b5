"""Timing the parts of training: loading, the step, and both together."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from treadle.core.errors import DataError
from treadle.data.fetching.fetcher import Counted, is_something
from treadle.data.loader import Loader, pipeline_of
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader, relies_on_workers, workers_of
from treadle.data.sources.windows import Window, WindowInfo
from treadle.data.workers.machine import busy_times
from treadle.diagnose.trial import Trial, endless_batches, reading
from treadle.runs.usage import worker_processes
from treadle.training.step.closure import with_closure
from treadle.training.step.graphs.wrapper import BATCHES_TO_REPLAY
from treadle.training.step.phases import other_phases_frozen

clock = time.perf_counter

_MIN_BATCHES = 3  # to measure, however slow they are
_CPU = torch.device("cpu")


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def repeat_for(
    seconds: float, function: Callable[[], Any], device: torch.device = _CPU, min_calls: int = _MIN_BATCHES
) -> tuple[int, float]:
    """Call `function` again and again for about `seconds`. Returns the number of calls, and the time they took."""
    synchronize(device)
    calls, began = 0, clock()
    while calls < min_calls or clock() - began < seconds:
        function()
        calls += 1
    synchronize(device)
    return calls, clock() - began


@contextlib.contextmanager
def _timed(totals: dict[str, float], part: str, device: torch.device = _CPU) -> Iterator[None]:
    """Add the time of a block to `totals[part]`. As a decorator, it adds the time of every call."""
    synchronize(device)
    began = clock()
    try:
        yield
    finally:
        synchronize(device)
        totals[part] += clock() - began


class TimingTrainer:
    """Does all the work of the job's training steps, at a learning rate of 0, on the batches that it is given.

    The options are those of `Trial.train_step`.
    """

    def __init__(self, trial: Trial, **options: Any) -> None:
        self.trial = trial
        self.steps = [trial.zero_lr_step(with_ema=phase.index == 0, **options) for phase in trial.phases()]
        self._window: list[Counted] = []
        self._step_number = 0

    def add_batch(self, batch: Counted) -> None:
        """Accumulate a batch, and make a step once there are enough."""
        self._window.append(batch)
        if len(self._window) == self.trial.accumulate:
            self.step(self._window)
            self._window = []

    def step(self, window: Sequence[Counted]) -> None:
        self._step_number += 1
        for step in self.steps:
            if self._step_number % step.phase.every == 0:
                self.trial.run_step(step, window)

    def capture_graphs(self, cached: Sequence[Counted]) -> None:
        """Train on these batches until any graphs for them are in use. A first pass may make them start again."""
        rounds = (BATCHES_TO_REPLAY + 1) * max(step.phase.every for step in self.steps)
        for batch in list(cached) * rounds:
            self.step([batch])

    def time_cached(self, cached: Sequence[Counted], seconds: float) -> float:
        """Return the seconds per batch of training on batches that are already loaded."""
        batches, size = itertools.cycle(cached), self.trial.accumulate
        min_steps = math.ceil(_MIN_BATCHES / size)
        steps, elapsed = repeat_for(
            seconds, lambda: self.step(list(itertools.islice(batches, size))), self.trial.device, min_steps
        )
        return elapsed / steps / size


@dataclass(frozen=True)
class Throughput:
    """The speed of a pass over the data, in seconds."""

    per_batch: float  # once the workers are running
    data_wait: float  # the part of `per_batch` that goes in waiting for the loader
    startup: float  # for each epoch, to start and stop the workers
    batch_size: float  # the mean number of examples

    def with_startup(self, epoch_length: int | None) -> float:
        """Return the seconds per batch, with the start-up spread over an epoch of so many batches."""
        return self.per_batch + (self.startup / epoch_length if epoch_length else 0)


def measure_throughput(data: Any, trainer: TimingTrainer | None, seconds: float) -> Throughput:
    """Time training on `data`, or without a `trainer`, only loading it.

    Each worker's first batch of an epoch counts as start-up. Workers deliver in rounds, so whole rounds are timed.
    """
    workers = workers_of(data)
    accumulate, device = (trainer.trial.accumulate, trainer.trial.device) if trainer else (1, _CPU)
    round_size = max(workers, accumulate)
    startups: list[float] = []  # seconds, for each epoch
    batches = startup_batches = examples = 0
    elapsed = waited = 0.0
    with reading(data) as source:
        is_short = source.length is not None and source.length < 2 * workers + 2  # too short to tell start-up apart
        while batches < _MIN_BATCHES or elapsed + sum(startups[1:]) < seconds:
            began, taken = clock(), 0
            source.open(source.seed_or(0), len(startups), ahead=accumulate, pin=device.type == "cuda")
            startups.append(0.0)
            while source.is_open and (elapsed < seconds or batches < _MIN_BATCHES * round_size or batches % round_size):
                loaded, _ = source.take(1)
                wait = clock() - began
                taken += len(loaded)
                if trainer is not None and loaded and is_something(loaded[0]):
                    trainer.add_batch(loaded[0])
                duration, began = clock() - began, clock()
                starts_or_stops_workers = workers and (taken <= workers or not source.is_open)
                if starts_or_stops_workers and not is_short:
                    startups[-1] += duration
                    startup_batches += len(loaded)
                else:
                    batches += len(loaded)
                    examples += sum(max(count, 1) for _, count in loaded)
                    elapsed += duration
                    waited += wait
            is_short = is_short or not batches
        began = clock()
        source.close()
        startups[-1] += clock() - began
        began = clock()
        synchronize(device)
        per_batch = (elapsed + clock() - began) / batches
    restarts_workers = workers and not is_short and not getattr(data, "persistent_workers", False)
    startup = max(sum(startups) - startup_batches * per_batch, 0) / len(startups) if restarts_workers else 0.0
    return Throughput(per_batch, waited / batches, startup, examples / batches)


def time_step_parts(
    trial: Trial, cached: Sequence[Counted], seconds: float, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, float]:
    """Return the seconds per batch in transfer, forward, backward and optimizer."""
    totals = defaultdict[str, float](float)
    batches, device = itertools.cycle(cached), trial.device
    step = trial.zero_lr_step(optimizer, wrap_forward=_timed(totals, "forward", device))

    def timed_step() -> None:
        window = Window.of(list(itertools.islice(batches, trial.accumulate)), device, WindowInfo(step=1))
        with _timed(totals, "transfer", device):
            window = Window(list(window), device, window.info)
        with _timed(totals, "optimizer", device):
            step.optimizer.zero_grad()
        if step.phase.uses_closure:  # the optimizer makes the passes, so its own work counts as backward
            with _timed(totals, "backward", device):
                with_closure(step, trial.state.undo_for)(window)
            return
        with _timed(totals, "backward", device):
            result = step.compute_gradients(window)
        with _timed(totals, "optimizer", device):
            step.apply_gradients(result)

    with other_phases_frozen(step.phase, trial.state.phases):
        timed_step()  # not counted, as it creates the optimizer's state
        totals.clear()
        steps, _ = repeat_for(seconds, timed_step)
    totals["backward"] -= totals["forward"]  # compute_gradients does both
    count = steps * trial.accumulate * trial.phase.every
    return {part: totals[part] / count for part in ("transfer", "forward", "backward", "optimizer")}


def time_loading_parts(data: Any, seconds: float) -> tuple[dict[str, float], float]:
    """Return the seconds per batch in read, collate and batch_transform, and the share of them spent on the CPU."""
    try:
        return _time_loading_without_workers(data, seconds)
    except DataError:
        if not relies_on_workers(data):
            raise
    # In a worker the parts cannot be told apart, so everything counts as reading.
    with endless_batches(clone_loader(data, num_workers=1, persistent_workers=True, pin_memory=False)) as batches:
        next(batches)
        workers = worker_processes()
        cpu_before = sum(sum(each.cpu_times()[:2]) for each in workers)
        count, elapsed = repeat_for(seconds, lambda: next(batches))
        cpu = sum(sum(each.cpu_times()[:2]) for each in workers) - cpu_before
    return {"read": elapsed / count, "collate": 0.0}, min(cpu / elapsed, 1.0)


def _time_loading_without_workers(data: Any, seconds: float) -> tuple[dict[str, float], float]:
    totals = defaultdict[str, float](float)
    if can_clone(data):
        changes: dict[str, Any] = {"num_workers": 0, "pin_memory": False}
        plain = clone_loader(data, **changes)
        # Arrays that are read a whole batch at a time are never collated.
        is_collated = not isinstance(data, Loader) or pipeline_of(plain).fetcher.whole_batches is None
        if is_collated and plain.collate_fn is not None:
            changes["collate_fn"] = _timed(totals, "collate")(plain.collate_fn)
        if (transform := arguments_of(data).get("batch_transform")) is not None:
            changes["batch_transform"] = _timed(totals, "batch_transform")(transform)
        data = clone_loader(data, **changes)
    with endless_batches(data) as batches:
        next(batches)
        totals.clear()
        before = busy_times()
        count, elapsed = repeat_for(seconds, lambda: next(batches))
        times = busy_times().since(before)
    parts = {"read": elapsed - sum(totals.values()), "collate": 0.0} | totals
    return {part: total / count for part, total in parts.items()}, min(times.cpu / times.busy, 1.0)
