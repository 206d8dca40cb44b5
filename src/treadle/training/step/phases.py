"""Several optimizers: a step is then their updates, one after the other, on the same batches."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

import torch

from treadle.core.errors import ConfigError, whole_number
from treadle.data.readers.fetch import Counted
from treadle.training.step.forward import StepFunction
from treadle.training.step.means import BatchMetrics
from treadle.training.step.nonfinite import non_finite
from treadle.training.step.train_step import MOST_IDLE, Key, Skip, TrainStep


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


class Phases(TrainStep):
    """It counts as a step if any phase that is due makes its update."""

    def __init__(self, phases: Sequence[Phase], parts: list[TrainStep]) -> None:
        first = parts[0]
        options: dict[str, Any] = {"scaler": first.scaler, "skip_nonfinite": first.skip_nonfinite}
        super().__init__(first.model, first.optimizer, first.objective, **options)
        self.parts = parts
        self._idle = dict.fromkeys(parts, 0)
        for place, (phase, part) in enumerate(zip(phases, parts, strict=True)):
            part.name, part.every, part.place = phase.name, phase.every, place
            part.others = [other.optimizer for other in parts if other is not part]

    def __call__(self, window: Sequence[Counted], step: int, key: Key | None = None) -> Skip | None:
        skips = []
        for part in (part for part in self.parts if step % part.every == 0):
            part.watch = self.watch
            with part.others_resting():
                skips.append(skip := part(window, step, key))
            self._idle[part] = self._idle[part] + 1 if skip is Skip.NON_FINITE else 0
            if self._idle[part] >= MOST_IDLE:
                raise non_finite(f'the phase "{part.name}" met a NaN or an infinity {MOST_IDLE} times in a row')
        if None not in skips:
            return skips[0]
        self.lr, self.left_out = self.parts[0].lr, next((s for s in skips if s not in (None, Skip.EMPTY)), None)
        if self.average is not None:
            self.average.update()
        return None

    def take_readings(self) -> list[BatchMetrics]:
        readings = []
        for part in self.parts:
            for reading in part.take_readings():
                reading.terms = {f"{part.name}_{name}": value for name, value in reading.terms.items()}
                readings.append(reading)
        return readings

    def forget_readings(self) -> None:
        for part in self.parts:
            part.forget_readings()
