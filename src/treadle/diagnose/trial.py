"""A job on loan: its model can be trained for a while, and is then as it was."""

import contextlib
import copy
import inspect
import itertools
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from treadle.core.errors import ConfigError, NonFiniteError, notes_to
from treadle.core.ranks import ranks
from treadle.core.seeds import preserved_generators
from treadle.data.readers.fetch import Counted
from treadle.data.readers.resources import kept, parts_of, resources_of
from treadle.diagnose.snapshot import Snapshot, data_kept, modules_kept
from treadle.training.checkpointing.run_state import Run
from treadle.training.config import FitConfig
from treadle.training.job import Job
from treadle.training.mistakes.rates import coming_rates
from treadle.training.step.forward import Forward
from treadle.training.step.means import Means
from treadle.training.step.optimizers import copy_of
from treadle.training.step.train_step import Skip, TrainStep
from treadle.training.trainer import Trainer

U = TypeVar("U", bound=TrainStep)

_LONGEST_WARM_UP = 20_000
_OVERFLOWS = 30  # fp16 halves its scale at each


class Trial:
    """Makes updates as the job would, but with copies of its optimizer, and without its schedule or callbacks."""

    def __init__(self, job: Job, snapshot: Snapshot) -> None:
        self.learner, self._snapshot = job.trainer._learner, snapshot
        self.model, self.device = self.learner.update.model, self.learner.device
        self.own = self.learner.update.parts[0]  # the phase that is on trial
        self.has_budget = bool(job.options.get("epochs") or job.options.get("steps"))
        self.run = Run(self.learner, plan_of(job), job.trainer._callbacks, job.trainer._seed, 0)
        self.learner.enter_training_mode()

    def reset(self) -> None:
        """Go back to the weights that the job has."""
        self._snapshot.restore()
        self.learner.enter_training_mode()

    def objective(self, *, evaluating: bool = False) -> Forward:
        objective: Any = copy.copy(self.learner.evaluator.objective if evaluating else self.own.objective)
        if hasattr(objective, "loss"):  # which warns only once
            objective.loss = copy.copy(objective.loss)
        return objective  # type: ignore[no-any-return]

    def update(self, optimizer: torch.optim.Optimizer | None = None) -> TrainStep:
        return self.update_of(TrainStep, optimizer)

    def update_of(self, kind: type[U], optimizer: torch.optim.Optimizer | None = None) -> U:
        own = self.own
        scaler = None if own.scaler is None else torch.amp.GradScaler(self.device.type)
        optimizer = optimizer or copy_of(own.optimizer)
        update = kind(self.model, optimizer, self.objective(), clip_norm=own.clip_norm, scaler=scaler)
        update.every, update.others = own.every, own.others
        return update

    def phases(self) -> Iterator[TrainStep]:
        """Put each phase on trial in turn."""
        try:
            for self.own in self.learner.update.parts:  # noqa: B020
                yield self.own
        finally:
            self.own = self.learner.update.parts[0]

    def rates(self) -> tuple[list[float], list[float]]:
        """The learning rate of each parameter group: at the first step, and at the peak of the schedule."""
        own = self.own
        first = [float(group.get("lr") or 0) for group in own.optimizer.param_groups]
        if own.schedule is None or own.schedule.unit == "validation":
            return first, first
        peak = first
        ticks = min(self.run.left(own)[own.schedule.unit] or _LONGEST_WARM_UP, _LONGEST_WARM_UP)
        for rates in itertools.islice(coming_rates(own.schedule, own.optimizer), ticks if self.has_budget else 1000):
            if sum(rates) < sum(peak):
                break
            peak = rates
        return first, peak

    def step(self, update: TrainStep, window: Sequence[Counted], draw: int) -> float:
        """Make a step, with the random draws of batch number `draw`. Returns its loss, or NaN if it made none."""
        key = (self.run.seeds.run, 0, range(draw * len(window), (draw + 1) * len(window)))
        try:
            with update.others_resting():
                for _ in range(_OVERFLOWS):
                    if (skip := update(window, 1, key)) is not Skip.OVERFLOW:
                        break
            means = Means()
            means.add(update.take_readings())
        except NonFiniteError:
            return math.nan
        return means.values()["loss"] if skip is None else math.nan


@contextlib.contextmanager
def on_loan(job: Job, tool: str) -> Iterator[Trial]:
    check_job(job, tool)
    learner, plan = job.trainer._learner, plan_of(job)
    sources = {feed.name: feed.data for feed in (plan.train, *plan.valid.values())}
    for name, data in sources.items():
        if isinstance(data, Iterator):
            raise ConfigError(
                f"{name} is an iterator, which {tool} would use up. Give the job a Loader, a list, or an object "
                "whose __iter__ starts again."
            )
    steps = {
        "step": [part.objective.function for part in learner.update.parts],
        "eval_step": learner.evaluator.objective.function,
    }
    average = learner.update.average
    is_current = average is not None and average.is_current()
    try:
        with (
            preserved_generators(),
            kept(resources_of(learner.modules | steps | sources).generators),
            data_kept(sources.values()),
            modules_kept([*learner.modules.values(), *_modules_in(steps)]) as snapshot,
            notes_to(lambda _: None),
            torch.enable_grad(),
        ):
            yield Trial(job, snapshot)
    finally:
        if average is not None and is_current:  # or it would take the steps for the user's loading other weights
            average.finish()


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
    if job.trainer._loop is not None or ranks() > 1:
        raise ConfigError(f"{tool} cannot run during fit, or on several ranks. Call it beforehand, in one process.")


def plan_of(job: Job) -> FitConfig:
    """The job's own plan. If its length is left for `fit` to say, one epoch stands in."""
    parameters = inspect.signature(Trainer.fit).parameters.values()
    options = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY} | job.options
    if options["epochs"] is None and options["steps"] is None:
        options["epochs"] = 1
    return FitConfig(job.train, job.valid, **options)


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
