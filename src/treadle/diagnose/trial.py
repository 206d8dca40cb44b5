"""A trial trains a job's model for a while, and then restores its weights, its data and the random generators."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, NonFiniteError, notes_to
from treadle.core.ranks import ranks
from treadle.core.seeds import preserved_generators
from treadle.data.fetching.fetcher import Batches, Counted, is_something
from treadle.data.fetching.resources import parts_of, resources_of, restoring
from treadle.data.loader import Loader
from treadle.data.sources.clone import clone_loader
from treadle.data.sources.factory import source_for
from treadle.data.sources.source import BatchSource
from treadle.data.sources.windows import Batch, Window, WindowInfo
from treadle.diagnose.snapshot import Snapshot, data_kept, modules_kept
from treadle.distributed.communicator import SingleProcess
from treadle.training.config import FitConfig, check_monitor
from treadle.training.engine import Engine
from treadle.training.job import Job
from treadle.training.mistakes.inspector import StepInspector
from treadle.training.mistakes.rates import coming_rates
from treadle.training.position import Position, RunLength
from treadle.training.step.closure import with_closure
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import Forward, ForwardPass, Output
from treadle.training.step.graphs.wrapper import ReplayGraphs
from treadle.training.step.micro_batch import WHOLE_BATCHES
from treadle.training.step.micro_step import with_micro_batches
from treadle.training.step.optimizer_modes import OptimizerModes
from treadle.training.step.optimizers import clone_optimizer
from treadle.training.step.phases import PhaseState, other_phases_frozen
from treadle.training.step.result import Means, Skip, StepResult, read_off_device
from treadle.training.step.train_step import GradientStep, TrainStep
from treadle.training.trainer import Trainer, engine_of

_MAX_WARMUP = 20_000  # scheduler steps in which to look for the peak learning rate
_MAX_OVERFLOWS = 30  # retries of an fp16 step, each with half the loss scale


class Trial:
    """Makes training steps as the job would, but with a copy of its optimizer, and no scheduler or callbacks."""

    def __init__(self, engine: Engine, config: FitConfig, has_budget: bool, snapshot: Snapshot) -> None:
        check_monitor(config, engine.state.phases, engine.evaluator)
        self.state, self.config, self.seed = engine.state, config, engine.seed
        self.model, self.device, self.accumulate = self.state.model, self.state.device, self.state.accumulate
        self.phase = self.state.phases[0]  # the phase that `train_step` trains
        self.micro_batch = copy.copy(self.state.micro_batch)  # if memory runs out, the job keeps its own size
        self.has_budget = has_budget  # whether the job says how long it trains
        self.length = RunLength(config.budget, Position(), config.train, self.accumulate)
        self._evaluator, self._snapshot = engine.evaluator, snapshot
        self.state.enter_training_mode()

    def reset(self) -> None:
        """Restore the model to its state before the trial."""
        self._snapshot.restore()
        self.state.enter_training_mode()

    def stop_splitting(self) -> None:
        """Make later steps take each batch whole, whatever the job's `micro_batch` is."""
        self.micro_batch = WHOLE_BATCHES

    def select(self, phase: PhaseState) -> None:
        self.phase = phase

    def phases(self) -> Iterator[PhaseState]:
        """Select each phase in turn."""
        try:
            for phase in self.state.phases:
                self.select(phase)
                yield phase
        finally:
            self.select(self.state.phases[0])

    def forward(self, *, evaluating: bool = False) -> Forward:
        return (self._evaluator.forward if evaluating else self.phase.forward).for_trial()

    def run_forward(
        self, item: Counted, *, evaluating: bool = False, inspector: StepInspector | None = None
    ) -> tuple[Output, float]:
        """Run one forward pass, on a batch or its first micro-batch. Returns the output and its count."""
        _, result = next(self.forward_passes(item, evaluating=evaluating, inspector=inspector))
        return result

    def forward_passes(
        self, item: Counted, *, evaluating: bool = False, inspector: StepInspector | None = None
    ) -> Iterator[tuple[Batch, tuple[Output, float]]]:
        """Yield each of a batch's micro-batches, or else the batch itself, with its output and its count."""
        forward = self.forward(evaluating=evaluating)

        def run(loaded: Batch) -> tuple[Output, float]:
            batch = loaded.to(self.device)
            return forward(self.model, batch) if inspector is None else inspector.run(forward, self.model, batch)

        return self.micro_batch.run_each(run, self.micro_batch.split(Batch(*item)))

    def train_step(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        average: WeightAverage | None = None,
        wrap_forward: Callable[[ForwardPass], ForwardPass] = lambda forward: forward,
        precision: str | None = None,
        cuda_graphs: bool = False,
    ) -> GradientStep:
        """Build a step for the selected phase, by default with a copy of its optimizer, and in its precision."""
        phase = dataclasses.replace(
            self.phase,
            optimizer=optimizer or clone_optimizer(self.phase.optimizer),
            forward=self.forward() if precision is None else self.forward().in_precision(precision),
            schedule=None,
            uses_closure=self.phase.uses_closure and optimizer is None,
            scaler=None if self.phase.scaler is None else torch.amp.GradScaler(self.device.type),
        )
        OptimizerModes([phase.optimizer]).train()
        graphs = ReplayGraphs(self.state.modules, wrap_forward) if cuda_graphs else None
        forward = wrap_forward(phase.forward)
        step = TrainStep(self.model, phase, forward=forward, forward_backward=graphs, average=average)
        return with_micro_batches(step, self.micro_batch)

    def zero_lr_step(
        self, optimizer: torch.optim.Optimizer | None = None, *, with_ema: bool = True, **options: Any
    ) -> GradientStep:
        """Build a step to be timed. Its learning rate is 0, since overfitting would change what a step costs."""
        average = None
        if with_ema and self.state.average is not None:
            average = WeightAverage(self.model, self.state.average.rule)
            average.start()
        step = self.train_step(optimizer, average=average, **options)
        set_learning_rates(step.optimizer, [0.0] * len(step.optimizer.param_groups))
        return step

    def run_step(self, step: GradientStep, items: Sequence[Counted], number: int = 0) -> StepResult:
        """Make a step on some batches, with the random seeds of step `number` of an epoch."""
        numbers = range(number * len(items), (number + 1) * len(items))
        with other_phases_frozen(step.phase, self.state.phases):
            window = Window.of(items, self.device, WindowInfo(1, self.seed, numbers=numbers))
            return with_closure(step, self.state.undo_for)(window)

    def loss_of_step(self, step: GradientStep, items: Sequence[Counted], number: int = 0) -> float:
        """Make a step, and retry it while fp16 overflows. Returns its loss, or NaN if it was skipped."""
        try:
            for _ in range(_MAX_OVERFLOWS):
                result = self.run_step(step, items, number)
                if result.skip is not Skip.OVERFLOW:
                    break
        except NonFiniteError:
            return math.nan
        if result.skip is not None:
            return math.nan
        read_off_device(result.metrics)
        means = Means()
        means.add(dataclasses.replace(batch, phase="") for batch in result.metrics)
        loss = means.values()["loss"]
        return loss if math.isfinite(loss) else math.nan

    def learning_rates(self) -> tuple[list[float], list[float]]:
        """Return each parameter group's learning rate at the first step, and at the peak of the schedule."""
        phase = self.phase
        first = [float(group.get("lr") or 0) for group in phase.optimizer.param_groups]
        if phase.schedule is None or phase.schedule.unit == "validation":
            return first, first
        peak = first
        left = self.length.left(phase.every)[phase.schedule.unit] or _MAX_WARMUP
        horizon = min(left, _MAX_WARMUP) if self.has_budget else 1000
        for rates in itertools.islice(coming_rates(phase.schedule, phase.optimizer), horizon):
            if sum(rates) < sum(peak):
                break
            peak = rates
        return first, peak


@contextlib.contextmanager
def trial_of(job: Job, tool: str) -> Iterator[Trial]:
    """Start a trial, and afterwards restore the job's model, data and generators. `tool` is named in errors."""
    check_job(job, tool)
    engine, config = engine_of(job.trainer), _fit_config(job)
    for source in (config.train, *config.valid.values()):
        if isinstance(source.data, Iterator):
            raise ConfigError(
                f"{source.name} is an iterator, which {tool} would use up. Give the job a Loader, a list, or an object "
                "whose __iter__ starts again."
            )
    has_budget = bool(job.options.get("epochs") or job.options.get("steps"))
    with job_kept(job) as snapshot:
        yield Trial(engine, config, has_budget, snapshot)


def check_job(job: Job, tool: str) -> None:
    if not isinstance(job, Job):
        hint = "Call the function, as in build()." if callable(job) else "Make one: treadle.Job(trainer, train, valid)."
        raise ConfigError(f"{tool} takes a treadle.Job, but got a {type(job).__name__}. {hint}")
    if engine_of(job.trainer).running is not None or ranks() > 1:
        raise ConfigError(f"{tool} cannot run during fit, or on several ranks. Call it outside fit, in one process.")


@contextlib.contextmanager
def job_kept(job: Job) -> Iterator[Snapshot]:
    """A context after which the job's modules, data and generators are as they were."""
    engine = engine_of(job.trainer)
    state = engine.state
    valid = job.valid if isinstance(job.valid, Mapping) else {"": job.valid}
    sources = {"train": job.train} | {f"valid {name}": data for name, data in valid.items() if data is not None}
    steps = {"step": [phase.forward.function for phase in state.phases], "eval_step": engine.evaluator.forward.function}
    ema_is_current = state.average is not None and state.average.is_current()
    try:
        with (
            preserved_generators(),
            restoring(resources_of(state.modules | steps | sources).generators.values()),
            data_kept(sources.values()),
            modules_kept([*state.modules.values(), *_modules_in(steps)]) as snapshot,
            notes_to(lambda _: None),
            torch.enable_grad(),
        ):
            yield snapshot
    finally:
        if ema_is_current:  # otherwise the EMA would take the trial's steps for weights that the user loaded
            assert state.average is not None
            state.average.finish()


def _modules_in(value: Any, depth: int = 4) -> Iterator[nn.Module]:
    """Find the modules that step functions hold or refer to as globals, such as a teacher model."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, types.ModuleType | type | torch.Tensor):
        named = map(value.__globals__.get, value.__code__.co_names) if isinstance(value, types.FunctionType) else ()
        yield from (each for each in named if isinstance(each, nn.Module))
        for _, part in itertools.islice(parts_of(value), 100):
            yield from _modules_in(part, depth - 1)


def _fit_config(job: Job) -> FitConfig:
    """Check the job's arguments for `fit`. A job that gives neither epochs nor steps counts as one epoch long."""
    parameters = inspect.signature(Trainer.fit).parameters.values()
    options = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY} | job.options
    if options["epochs"] is None and options["steps"] is None:
        options["epochs"] = 1
    return FitConfig(job.train, job.valid, SingleProcess(), engine_of(job.trainer).callbacks_score, **options)


def set_learning_rates(optimizer: torch.optim.Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group.get("lr"), torch.Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate


def copy_loader(data: Any, **changes: Any) -> Any:
    """Return a loader of the same class with some arguments changed, which can be read without moving the job's."""
    if isinstance(data, Loader):
        return clone_loader(data, **changes)
    if not isinstance(data, DataLoader):
        return data
    if changes.get("num_workers", data.num_workers):
        changes["prefetch_factor"] = data.prefetch_factor or 2
    else:
        changes |= {"prefetch_factor": None, "persistent_workers": False}
    return torch_compat.copy_data_loader(data, **changes)


@contextlib.contextmanager
def reading(data: Any) -> Iterator[BatchSource]:
    """Open `data` as `fit` does, and afterwards stop its workers, even persistent ones."""
    try:
        with contextlib.closing(source_for(data, "train")) as source:
            yield source
    finally:
        if isinstance(data, Loader):
            data.close()
        elif isinstance(data, DataLoader):
            torch_compat.end_persistent_workers(data)


@contextlib.contextmanager
def endless_batches(data: Any) -> Iterator[Batches]:
    """Give an iterator over the batches of `data`, epoch after epoch."""

    def batches(source: BatchSource) -> Batches:
        for epoch in itertools.count():
            source.open(source.seed_or(0), epoch)
            while source.is_open:
                yield from filter(is_something, source.take(1)[0])

    with reading(data) as source:
        yield batches(source)
