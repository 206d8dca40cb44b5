"""A trial: training a job's own model for a while, and then putting everything back as it was."""

import contextlib
import dataclasses
import inspect
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from treadle.core.errors import ConfigError, NonFiniteError, notes_to
from treadle.core.ranks import ranks
from treadle.core.seeds import preserved_generators
from treadle.data.fetching.fetcher import Counted
from treadle.data.fetching.resources import parts_of, resources_of, restoring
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
from treadle.training.step.optimizer_modes import OptimizerModes
from treadle.training.step.optimizers import clone_optimizer
from treadle.training.step.phases import PhaseState, other_phases_frozen
from treadle.training.step.result import Means, Skip, StepResult, read_off_device
from treadle.training.step.train_step import TrainStep
from treadle.training.trainer import Trainer, engine_of

_LONGEST_WARM_UP = 20_000
_OVERFLOWS = 30  # fp16 halves its loss scale at each


class Trial:
    """Makes steps as the job would, but with copies of its optimizer, and without its schedule or callbacks."""

    def __init__(self, engine: Engine, config: FitConfig, has_budget: bool, snapshot: Snapshot) -> None:
        check_monitor(config, engine.state.phases, engine.evaluator)
        self.state, self.config, self.seed = engine.state, config, engine.seed
        self.model, self.device = self.state.model, self.state.device
        self.phase = self.state.phases[0]  # the one that is on trial
        self.has_budget = has_budget  # whether the job says how long it trains
        self.length = RunLength(config.budget, Position(), config.train, self.state.accumulate)
        self._evaluator, self._snapshot = engine.evaluator, snapshot
        self.state.enter_training_mode()

    def reset(self) -> None:
        """Go back to the weights that the job has."""
        self._snapshot.restore()
        self.state.enter_training_mode()

    def select(self, phase: PhaseState) -> None:
        self.phase = phase

    def phases(self) -> Iterator[PhaseState]:
        """Put each phase on trial in turn."""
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
        """One forward pass on a batch. Returns the output and its count."""
        forward, batch = self.forward(evaluating=evaluating), Batch(*item).to(self.device)
        return forward(self.model, batch) if inspector is None else inspector.run(forward, self.model, batch)

    def train_step(
        self,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        average: WeightAverage | None = None,
        wrap_forward: Callable[[ForwardPass], ForwardPass] = lambda forward: forward,
    ) -> TrainStep:
        """A step of the phase on trial, by default with a copy of its optimizer."""
        phase = dataclasses.replace(
            self.phase,
            optimizer=optimizer or clone_optimizer(self.phase.optimizer),
            forward=self.forward(),
            schedule=None,
            uses_closure=self.phase.uses_closure and optimizer is None,
            scaler=None if self.phase.scaler is None else torch.amp.GradScaler(self.device.type),
        )
        OptimizerModes([phase.optimizer]).train()
        return TrainStep(self.model, phase, forward=wrap_forward(phase.forward), average=average)

    def run_step(self, step: TrainStep, items: Sequence[Counted], draw: int = 0) -> StepResult:
        """Make a step on some batches, with the random draws that window number `draw` of a run has."""
        numbers = range(draw * len(items), (draw + 1) * len(items))
        with other_phases_frozen(step.phase, self.state.phases):
            window = Window.of(items, self.device, WindowInfo(1, self.seed, numbers=numbers))
            return with_closure(step, self.state.forward_state)(window)

    def loss_of_step(self, step: TrainStep, items: Sequence[Counted], draw: int) -> float:
        """The same, again while fp16 overflows. Returns the step's loss, or NaN if it made no update."""
        try:
            for _ in range(_OVERFLOWS):
                result = self.run_step(step, items, draw)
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

    def rates(self) -> tuple[list[float], list[float]]:
        """The learning rate of each parameter group: at the first step, and at the peak of the schedule."""
        phase = self.phase
        first = [float(group.get("lr") or 0) for group in phase.optimizer.param_groups]
        if phase.schedule is None or phase.schedule.unit == "validation":
            return first, first
        peak = first
        ticks = min(self.length.left(phase.every)[phase.schedule.unit] or _LONGEST_WARM_UP, _LONGEST_WARM_UP)
        for rates in itertools.islice(
            coming_rates(phase.schedule, phase.optimizer), ticks if self.has_budget else 1000
        ):
            if sum(rates) < sum(peak):
                break
            peak = rates
        return first, peak


@contextlib.contextmanager
def trial_of(job: Job, tool: str) -> Iterator[Trial]:
    """A context that ends with the job's model, data and generators as they were. `tool` is named in errors."""
    check_job(job, tool)
    engine, config = engine_of(job.trainer), config_of(job)
    state = engine.state
    sources = {source.name: source.data for source in (config.train, *config.valid.values())}
    for name, data in sources.items():
        if isinstance(data, Iterator):
            raise ConfigError(
                f"{name} is an iterator, which {tool} would use up. Give the job a Loader, a list, or an object "
                "whose __iter__ starts again."
            )
    steps = {"step": [phase.forward.function for phase in state.phases], "eval_step": engine.evaluator.forward.function}
    has_budget = bool(job.options.get("epochs") or job.options.get("steps"))
    average_applies = state.average is not None and state.average.is_current()
    try:
        with (
            preserved_generators(),
            restoring(resources_of(state.modules | steps | sources).generators.values()),
            data_kept(sources.values()),
            modules_kept([*state.modules.values(), *_modules_in(steps)]) as snapshot,
            notes_to(lambda _: None),
            torch.enable_grad(),
        ):
            yield Trial(engine, config, has_budget, snapshot)
    finally:
        if average_applies:  # or the trial's steps would look as if the user had loaded other weights
            assert state.average is not None
            state.average.finish()


def _modules_in(value: Any, depth: int = 4) -> Iterator[nn.Module]:
    """Those that step functions hold or name, such as a teacher."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and not isinstance(value, types.ModuleType | type | torch.Tensor):
        named = map(value.__globals__.get, value.__code__.co_names) if isinstance(value, types.FunctionType) else ()
        yield from (each for each in named if isinstance(each, nn.Module))
        for _, part in itertools.islice(parts_of(value), 100):
            yield from _modules_in(part, depth - 1)


def check_job(job: object, tool: str) -> None:
    if not isinstance(job, Job):
        hint = "Call the function, as in build()." if callable(job) else "Make one: treadle.Job(trainer, train, valid)."
        raise ConfigError(f"{tool} takes a treadle.Job, but got a {type(job).__name__}. {hint}")
    if engine_of(job.trainer).running is not None or ranks() > 1:
        raise ConfigError(f"{tool} cannot run during fit, or on several ranks. Call it beforehand, in one process.")


def config_of(job: Job) -> FitConfig:
    """The job's arguments for `fit`, checked. If its length is left for `fit` to say, one epoch stands in."""
    parameters = inspect.signature(Trainer.fit).parameters.values()
    options = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY} | job.options
    if options["epochs"] is None and options["steps"] is None:
        options["epochs"] = 1
    return FitConfig(job.train, job.valid, SingleProcess(), **options)


def set_rates(optimizer: torch.optim.Optimizer, rates: Sequence[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        if isinstance(group.get("lr"), torch.Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
