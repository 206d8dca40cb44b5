"""Stopwatches for the parts of training: loading, the step, and both together."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from treadle.core.errors import DataError
from treadle.core.torch_compat import copy_data_loader, end_persistent_workers
from treadle.data.fetching.fetcher import Batches, Counted, is_something
from treadle.data.loader import Loader, pipeline_of
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader, relies_on_workers, workers_of
from treadle.data.sources.factory import source_for
from treadle.data.sources.windows import Batch, Window, WindowInfo
from treadle.data.workers.machine import busy_times
from treadle.diagnose.trial import Trial, set_rates, synchronize
from treadle.runs.usage import worker_processes
from treadle.training.step.closure import with_closure
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import ForwardPass, Output
from treadle.training.step.phases import other_phases_frozen
from treadle.training.step.train_step import TrainStep

clock = time.perf_counter

STEP_PARTS = ("transfer", "forward", "backward", "optimizer")
_FEWEST = 3  # batches to judge by, however slow they are


@dataclass(frozen=True)
class Pace:
    """Seconds for a batch once workers are running, the wait among them, and what each epoch takes before that."""

    period: float
    waited: float
    startup: float
    examples: float  # in a batch

    def over(self, batches: int | None) -> float:
        """Seconds for a batch, with its part of the start-up of an epoch of so many."""
        return self.period + (self.startup / batches if batches else 0)


def idle_step(
    trial: Trial, optimizer: torch.optim.Optimizer | None = None, *, averages: bool = True, **options: Any
) -> TrainStep:
    """A step with all the work of the job's own, but a learning rate of 0: overfitting would change what it costs."""
    average = None
    if averages and trial.state.average is not None:
        average = WeightAverage(trial.model, trial.state.average.rule)
        average.start()
    step = trial.train_step(optimizer, average=average, **options)
    set_rates(step.optimizer, [0.0] * len(step.optimizer.param_groups))
    return step


class Stepping:
    """Takes batches one at a time, and makes a step whenever it has a window."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.steps = [idle_step(trial, averages=phase.index == 0) for phase in trial.phases()]
        self._window: list[Counted] = []
        self._made = 0

    def __call__(self, item: Counted) -> None:
        self._window.append(item)
        if len(self._window) == self.trial.state.accumulate:
            window, self._window = self._window, []
            self._made += 1
            self.step(window, self.due(self._made))

    def due(self, number: int) -> list[TrainStep]:
        return [step for step in self.steps if number % step.phase.every == 0]

    def step(self, window: Sequence[Counted], due: Sequence[TrainStep]) -> None:
        for step in due:
            self.trial.run_step(step, window)

    def finish(self) -> None:
        """Wait for the device."""
        synchronize(self.trial.device)


def model_alone(stepping: Stepping, batches: Sequence[Counted], seconds: float) -> float:
    """Seconds for a batch that is already loaded."""
    size = stepping.trial.state.accumulate
    stepping.finish()
    count, began = 0, clock()
    for count, item in enumerate(itertools.cycle(batches), 1):
        stepping(item)
        if count % size == 0 and count >= _FEWEST and clock() - began >= seconds:
            break
    stepping.finish()
    return (clock() - began) / count


def pace_of(data: Any, stepping: Stepping | None, seconds: float) -> Pace:
    """Of training on `data`, or without `stepping`, of reading it.

    Each worker's first batch of an epoch is start-up. Workers deliver in rounds, so whole rounds are timed.
    """
    source, workers, starts = source_for(data, "train"), workers_of(data), list[float]()
    size = 1 if stepping is None else stepping.trial.state.accumulate
    pin = stepping is not None and stepping.trial.device.type == "cuda"
    is_short = source.length is not None and source.length < 2 * workers + 2  # so that start-up cannot be told apart
    count, leading, examples, spent, waited, a_round = 0, 0, 0, 0.0, 0.0, max(workers, size)
    with contextlib.closing(source), closing_workers(data):
        while count < _FEWEST or spent + sum(starts[1:]) < seconds:
            asked, taken = clock(), 0
            source.open(source.seed_or(0), len(starts), ahead=size, pin=pin)
            starts.append(0.0)
            while source.is_open and (spent < seconds or count < _FEWEST * a_round or count % a_round):
                window, _ = source.take(1)
                wait, taken = clock() - asked, taken + len(window)
                if stepping is not None and window and is_something(window[0]):
                    stepping(window[0])
                used, asked = clock() - asked, clock()
                if workers and not is_short and (taken <= workers or not source.is_open):
                    starts[-1] += used  # the last has the workers' ending in it
                    leading += len(window)
                else:
                    count, examples = count + len(window), examples + sum(max(item[1], 1) for item in window)
                    spent, waited = spent + used, waited + wait
            is_short = is_short or not count
        asked = clock()
        source.close()
        starts[-1] += clock() - asked
        began = clock()
        if stepping is not None:
            stepping.finish()
        period = (spent + clock() - began) / count
    is_once = is_short or not workers or getattr(data, "persistent_workers", False)
    startup = 0.0 if is_once else max(sum(starts) - leading * period, 0) / len(starts)
    return Pace(period, waited / count, startup, examples / count)


class TimedStep:
    """Wraps a step, waits for the device between its parts, and adds up the seconds of each."""

    def __init__(self, trial: Trial, optimizer: torch.optim.Optimizer | None = None) -> None:
        self._trial, self._step = trial, idle_step(trial, optimizer, wrap_forward=self._timed)

    def __call__(self, items: Sequence[Counted]) -> dict[str, float]:
        window = Window.of(items, self._trial.device, WindowInfo(step=1))
        self._seconds, self._since = dict.fromkeys(STEP_PARTS, 0.0), clock()
        window = Window(list(window), window.device, window.info)
        self._lap("transfer")
        self._before_forward = "optimizer"  # its zero_grad
        with other_phases_frozen(self._step.phase, self._trial.state.phases):
            if self._step.phase.uses_closure:  # its last backward pass counts as the optimizer's
                with_closure(self._step, self._trial.state.forward_state)(window)
            else:
                result = self._step.compute_gradients(window)
                self._lap("backward")
                self._step.apply_gradients(result)
        self._lap("optimizer")
        return self._seconds

    def _timed(self, forward: ForwardPass) -> ForwardPass:
        def timed(model: nn.Module, batch: Batch) -> tuple[Output, float]:
            self._lap(self._before_forward)
            result = forward(model, batch)
            self._lap("forward")
            self._before_forward = "backward"
            return result

        return timed

    def _lap(self, part: str) -> None:
        synchronize(self._trial.device)
        now = clock()
        self._seconds[part] += now - self._since
        self._since = now


def step_parts(
    trial: Trial, batches: Sequence[Counted], seconds: float, optimizer: torch.optim.Optimizer | None = None
) -> dict[str, float]:
    """Seconds for a batch in transfer, forward, backward and optimizer."""
    timed_step, size, endless_batches = TimedStep(trial, optimizer), trial.state.accumulate, itertools.cycle(batches)
    times, began = list[dict[str, float]](), clock()
    while len(times) <= _FEWEST or clock() - began < seconds:
        times.append(timed_step(list(itertools.islice(endless_batches, size))))
    # The first step makes the optimizer's state.
    return {part: statistics.fmean(each[part] for each in times[1:]) / size / trial.phase.every for part in STEP_PARTS}


class _Stopwatch:
    """A function that adds up the time that it takes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function, self.seconds = function, 0.0

    def __call__(self, value: Any) -> Any:
        began = clock()
        try:
            return self.function(value)
        finally:
            self.seconds += clock() - began


def load_parts(data: Any, seconds: float) -> tuple[dict[str, float], float]:
    """Seconds for a batch in read, collate and batch_transform, in one process; and the share that computes."""
    try:
        return _load_parts_here(data, seconds)
    except DataError:
        if not relies_on_workers(data):
            raise
    return _load_in_a_worker(clone_loader(data, num_workers=1, persistent_workers=True, pin_memory=False), seconds)


def _load_in_a_worker(data: Loader, seconds: float) -> tuple[dict[str, float], float]:
    """There the parts cannot be told apart, so all counts as reading."""
    with contextlib.closing(endless(data)) as batches:
        next(batches)
        workers = worker_processes()
        before = sum(sum(each.cpu_times()[:2]) for each in workers)
        count, total = _taken(batches, seconds)
        computed = sum(sum(each.cpu_times()[:2]) for each in workers) - before
    return {"read": total / count, "collate": 0.0}, min(computed / total, 1.0)


def _taken(batches: Batches, seconds: float) -> tuple[int, float]:
    """Take batches for about so long. Returns how many, and how long it was."""
    count, began = 0, clock()
    while count < _FEWEST or clock() - began < seconds:
        next(batches)
        count += 1
    return count, clock() - began


def _load_parts_here(data: Any, seconds: float) -> tuple[dict[str, float], float]:
    watches: dict[str, _Stopwatch] = {}
    if can_clone(data):
        given = arguments_of(data)
        reader = clone_loader(data, num_workers=0, pin_memory=False)
        # Arrays that are read a whole batch at a time are never collated.
        is_whole = isinstance(data, Loader) and pipeline_of(reader).fetcher.whole_batches is not None
        functions = {
            "collate_fn": None if is_whole else reader.collate_fn,
            "batch_transform": given.get("batch_transform"),
        }
        watches = {name: _Stopwatch(function) for name, function in functions.items() if function is not None}
        data = clone_loader(data, num_workers=0, pin_memory=False, **watches)
    with contextlib.closing(endless(data)) as batches:
        next(batches)
        for watch in watches.values():
            watch.seconds = 0.0
        before = busy_times()
        count, total = _taken(batches, seconds)
        times = busy_times().since(before)
    parts = {name.removesuffix("_fn"): watch.seconds / count for name, watch in watches.items()}
    return {"read": total / count - sum(parts.values()), "collate": 0.0} | parts, min(times.cpu / times.busy, 1.0)


def endless(data: Any) -> Batches:
    """Batches, epoch after epoch."""
    source = source_for(data, "train")
    with contextlib.closing(source), closing_workers(data):
        for epoch in itertools.count():
            source.open(source.seed_or(0), epoch)
            while source.is_open:
                yield from filter(is_something, source.take(1)[0])


def like(data: Any, **changes: Any) -> Any:
    """Data of the same class that can be read in place of the job's, with some of its arguments changed."""
    if isinstance(data, Loader):
        return clone_loader(data, **changes)
    if not isinstance(data, DataLoader):
        return data
    stock = copy_data_loader(data, **changes)
    if stock.num_workers:
        return copy_data_loader(stock, prefetch_factor=stock.prefetch_factor or 2)
    return copy_data_loader(stock, prefetch_factor=None, persistent_workers=False)


@contextlib.contextmanager
def closing_workers(data: Any) -> Iterator[None]:
    try:
        yield
    finally:
        if isinstance(data, Loader):
            data.close()
        elif isinstance(data, DataLoader):
            end_persistent_workers(data)
