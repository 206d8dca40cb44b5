"""Phases: an optimizer with its step function. A GAN has two, which update in turn on the same batches."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from treadle.core.errors import ConfigError, whole_number
from treadle.data.sources.windows import Window
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import Forward, StepFunction
from treadle.training.step.nonfinite import non_finite_error
from treadle.training.step.optimizers import group_names, inner_optimizers, load_optimizer, parameters_of
from treadle.training.step.result import MOST_IDLE, Skip, Step, StepResult, detached
from treadle.training.step.schedules import Schedule, Unit


@dataclass(frozen=True)
class Phase:
    """One optimizer's part in a step.

    Attributes:
        name: For its columns, as in `train_<name>_loss`.
        step: `step(model, batch)`, which returns a mean loss or an `Output`.
        every: It runs in the steps whose number this divides.
        scheduler, clip_norm: As for a Trainer, but of this optimizer. `per_step` counts this phase's own updates.
    """

    name: str
    step: StepFunction
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    every: int = 1
    scheduler: Any = None
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[\w-]+", self.name):
            raise ConfigError(f'a Phase\'s name comes first, and is a word such as "critic", but is {self.name!r}.')
        whole_number("every", self.every)


def check_phases(phases: Sequence[Any], **others: object) -> None:
    if not phases or not all(isinstance(phase, Phase) for phase in phases):
        raise ConfigError("for several optimizers, give a list of treadle.Phase(name, step, optimizer), one for each.")
    if given := [name for name, value in others.items() if value is not None]:
        raise ConfigError(f"with phases, the Trainer takes no {given[0]}: each Phase has its own step and settings.")
    if len({phase.name for phase in phases}) < len(phases):
        raise ConfigError("two phases have one name. Give each its own.")
    if len({id(phase.optimizer) for phase in phases}) < len(phases):
        raise ConfigError("two phases have one optimizer. Give each its own, or add their losses in one step.")
    if all(phase.every > 1 for phase in phases):
        raise ConfigError("some steps would run no phase. Give one of them every=1.")


def no_eval_step(model: Any, batch: Any) -> NoReturn:
    raise ConfigError("with phases, say how to evaluate: give the Trainer an eval_step(model, batch).")


@dataclass(eq=False)
class PhaseState:
    """A Trainer has one of these for each `Phase`. With a single optimizer it has one, without a name."""

    optimizer: torch.optim.Optimizer
    forward: Forward
    schedule: Schedule | None = None
    clip_norm: float | None = None
    scaler: torch.amp.GradScaler | None = None
    uses_closure: bool = False
    name: str = ""
    every: int = 1
    index: int = 0  # among the Trainer's phases
    _lr: float | Tensor | None = None

    @property
    def lr(self) -> float | None:
        """The learning rate that the last step used. If it is a tensor on the device, this waits for that."""
        if isinstance(self._lr, Tensor):
            self._lr = float(self._lr)
        return self._lr

    def note_learning_rate(self) -> None:
        lr = self.optimizer.param_groups[0].get("lr")
        self._lr = detached(lr) if isinstance(lr, Tensor) else float(lr or 0.0)

    def state_dict(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """`parameters` are the model's by name, so that groups which a callback added can be added again."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "groups": group_names(self.optimizer, parameters),
            "lr": self.lr,
            "inner": {name: inner.state_dict() for name, inner in inner_optimizers(self.optimizer).items()},
        }

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor], keep_dtypes: bool) -> None:
        for names in state["groups"][len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group({"params": [parameters[name] for name in names]})
        inner = inner_optimizers(self.optimizer)
        sharing_groups = [each for each in inner.values() if each.param_groups is self.optimizer.param_groups]
        for name, saved in state.get("inner", {}).items():
            load_optimizer(inner[name], saved, keep_dtypes=keep_dtypes)
        load_optimizer(self.optimizer, state["optimizer"], keep_dtypes=keep_dtypes)
        for each in sharing_groups:  # loading has given each its own
            each.param_groups = self.optimizer.param_groups
        self._lr = state["lr"]
        if self.schedule is not None and state["schedule"] is not None:
            self.schedule.load_state_dict(state["schedule"])
        if self.scaler is not None and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def schedules_of(phases: Iterable[PhaseState], unit: Unit) -> list[Schedule]:
    """The schedules that count in `unit`."""
    return [phase.schedule for phase in phases if phase.schedule is not None and phase.schedule.unit == unit]


def loss_columns(phases: Iterable[PhaseState]) -> list[str]:
    """The names of the training losses in the history."""
    return [f"train_{phase.name}_loss" if phase.name else "train_loss" for phase in phases]


@dataclass
class PhasedStep:
    """Runs the `TrainStep` of each phase that is due. It counts as a step if any of them makes its update."""

    steps: Mapping[PhaseState, Step]
    average: WeightAverage | None
    _non_finite_in_a_row: Counter[str] = field(default_factory=Counter)

    def __call__(self, window: Window) -> StepResult:
        results = [self._run(phase, window) for phase in self.steps if window.info.step % phase.every == 0]
        metrics = [batch for result in results for batch in result.metrics]
        if all(result.skip for result in results):
            return StepResult(window.info, metrics, results[0].skip)
        if self.average is not None:
            self.average.update()
        phase_skip = next((result.dropped_for for result in results if result.dropped_for), None)
        grad_norms = [norm for result in results for norm in result.grad_norms]
        return StepResult(window.info, metrics, phase_skip=phase_skip, grad_norms=grad_norms)

    def _run(self, phase: PhaseState, window: Window) -> StepResult:
        with other_phases_frozen(phase, self.steps):
            result = self.steps[phase](window)
        name, in_a_row = phase.name, self._non_finite_in_a_row
        in_a_row[name] = in_a_row[name] + 1 if result.skip is Skip.NON_FINITE else 0
        if in_a_row[name] >= MOST_IDLE:
            what = f'the phase "{name}" met a NaN or an infinity {MOST_IDLE} times in a row'
            what += f", up to step {window.info.step}"
            raise non_finite_error(what, window.info.step)
        return result


@contextlib.contextmanager
def other_phases_frozen(phase: PhaseState, phases: Iterable[PhaseState]) -> Iterator[None]:
    """A context in which the parameters that only other phases train get no gradient."""
    own = {id(parameter) for parameter in parameters_of(phase.optimizer)}
    others = [p for other in phases if other.index != phase.index for p in parameters_of(other.optimizer)]
    frozen = [parameter for parameter in others if parameter.requires_grad and id(parameter) not in own]
    for parameter in frozen:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(True)
