"""A run's seeds and position, which together decide all that it does next, and the budget at which it ends."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.core.seeds import RngStream, derive
from treadle.data.sources.source import BatchSource
from treadle.training.step.result import Skip, StepResult


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0  # optimizer steps made
    epoch: int = 0  # epochs completed
    batch: int = 0  # batches consumed of the present epoch
    logged: int = 0  # the last step for which any log line that was due has been written
    skipped: int = 0  # updates dropped for an fp16 overflow or a non-finite value
    idle: int = 0  # windows in a row that made no step

    def advance(self, result: StepResult) -> None:
        """Move past a window of batches."""
        self.pass_over(len(result.window.numbers), result.window.ends_epoch)
        if result.stepped:
            self.step += 1
            self.idle = 0
        elif result.skip is not Skip.NO_BATCHES:
            self.idle += 1
        if result.dropped_for:
            self.skipped += 1

    def pass_over(self, batches: int, ends_epoch: bool) -> None:
        """Move on in the data."""
        self.batch += batches
        if ends_epoch:
            self.epoch += 1
            self.batch = 0

    def mark_logged(self) -> None:
        self.logged = self.step

    def state_dict(self) -> dict[str, int]:
        return {
            "step": self.step,
            "epoch": self.epoch,
            "batch": self.batch,
            "logged": self.logged,
            "skipped": self.skipped,
            "idle": self.idle,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.step, self.epoch, self.batch = state["step"], state["epoch"], state["batch"]
        self.logged, self.skipped, self.idle = state["logged"], state["skipped"], state["idle"]


@dataclass(frozen=True)
class Budget:
    """`fit`'s `epochs` and `steps`. A run ends at the first of them that it reaches."""

    epochs: int | None
    steps: int | None

    def reached(self, position: Position) -> bool:
        return position.epoch >= (self.epochs or math.inf) or position.step >= (self.steps or math.inf)

    def state_dict(self) -> dict[str, int | None]:
        return {"epochs": self.epochs, "steps": self.steps}


@dataclass(frozen=True)
class RunLength:
    """Works out how much of a run is left, for the progress bar and for checking learning-rate schedules."""

    budget: Budget
    position: Position
    source: BatchSource
    window_size: int

    def left(self, every: int = 1) -> dict[str, int | None]:
        """The number of each unit to come, "step" and "epoch", or None where it cannot be known.

        With `every`, only the steps whose number it divides are counted, as for a `Phase`.
        """
        budget, position = self.budget, self.position
        steps = math.inf if budget.steps is None else budget.steps - position.step
        epochs = math.inf if budget.epochs is None else budget.epochs - position.epoch
        if self.source.length:
            steps_per_epoch = math.ceil(self.source.length / self.window_size)
            batches_left = (self.source.epoch_length or self.source.length) - position.batch
            steps_into_epoch = steps_per_epoch - math.ceil(batches_left / self.window_size)
            steps = min(steps, epochs * steps_per_epoch - steps_into_epoch)
            epochs = math.ceil((steps + steps_into_epoch) / steps_per_epoch)
        elif budget.steps is not None and budget.epochs is not None:
            steps = epochs = math.inf  # either may come first
        if steps != math.inf:
            steps = (position.step + steps) // every - position.step // every
        return {unit: None if n == math.inf else max(int(n), 0) for unit, n in [("step", steps), ("epoch", epochs)]}


@dataclass
class RunSeeds:
    """The seeds of a run: its own, and those of its training and validation data."""

    run: int
    train: int
    valid: dict[str, int]
    stage: int  # how many runs its Trainer made before it

    @property
    def of_steps(self) -> int:
        return self._for_this_stage(self.run)

    @property
    def of_training_data(self) -> int:
        return self._for_this_stage(self.train)

    def state_dict(self) -> dict[str, Any]:
        return {"run": self.run, "train": self.train, "valid": dict(self.valid), "stage": self.stage}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.run, self.train, self.stage = state["run"], state["train"], state["stage"]
        self.valid = self.valid | state["valid"]

    def _for_this_stage(self, seed: int) -> int:
        """A second `fit` on one Trainer must not repeat the order and the draws of the first."""
        return derive(seed, RngStream.STAGE, self.stage)[0] if self.stage else seed
