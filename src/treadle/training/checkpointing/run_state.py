"""The state of one run. Each piece has its own `state_dict`, and a checkpoint is their union."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.core.errors import ConfigError
from treadle.core.seeds import RngStream, derive
from treadle.runs.history import History
from treadle.training.config import FitConfig, Position
from treadle.training.evaluation.best import BestTracker, unknown_monitor
from treadle.training.hooks.callbacks import Callbacks
from treadle.training.state import TrainState
from treadle.training.step.forward import LossForward
from treadle.training.step.meter import Meter
from treadle.training.step.nonfinite import non_finite
from treadle.training.step.phases import no_eval_step
from treadle.training.step.train_step import TrainStep


@dataclass
class Seeds:
    """The seeds of a run."""

    run: int
    train: int
    valid: dict[str, int]
    stage: int  # how many runs its Trainer made before it

    def staged(self, seed: int) -> int:
        """A seed of training, changed so that a later run does not repeat an earlier one's draws."""
        return derive(seed, RngStream.STAGE, self.stage)[0] if self.stage else seed


class Run:
    """A learner and a plan, with all that they have produced so far."""

    def __init__(self, learner: TrainState, plan: FitConfig, callbacks: Callbacks, seed: int, stage: int) -> None:
        self.learner = learner
        self.plan = plan
        self.callbacks = callbacks
        valid = {prefix: feed.seed_or(seed) for prefix, feed in plan.valid.items()}
        self.seeds = learner.ranks.broadcast(Seeds(seed, plan.train.seed_or(seed), valid, stage))
        self.position = Position()
        self.history = History()
        self.meter = Meter(learner.update, learner.ranks)
        self.tracker = None if plan.best is None else BestTracker(plan.best, plan.monitor)
        self._check_monitor()

    @property
    def stopped_early(self) -> bool:
        return self.tracker is not None and self.tracker.out_of_patience

    @property
    def is_over(self) -> bool:
        at, budget = self.position, self.plan.budget
        return at.epoch >= (budget.epochs or math.inf) or at.step >= (budget.steps or math.inf) or self.stopped_early

    @property
    def best(self) -> dict[str, Any] | None:
        return None if self.tracker is None else self.tracker.best

    def last_row(self, column: str) -> int:
        """The step or the epoch of the history's last row, or 0."""
        return int(self.history[column][-1]) if self.history else 0

    def left(self, part: TrainStep | None = None) -> dict[str, int | None]:
        """The steps and the epochs to come, where known; or of the steps, those of one phase."""
        left = self.plan.budget.left(self.position, self.plan.train.length, self.learner.window)
        done = self.position.step
        if part is not None and left["step"] is not None:
            left["step"] = (done + left["step"]) // part.every - done // part.every
        return left

    def loss_columns(self) -> list[str]:
        return [f"train_{part.name}_loss" if part.name else "train_loss" for part in self.learner.update.parts]

    def check_weights(self) -> None:
        """Raise if a weight is no longer finite, which a finite loss does not rule out."""
        watch = self.learner.update.watch
        if watch is not None and (name := watch.first_non_finite()) is not None:
            raise non_finite(f'"{name}" is not finite after step {self.position.step}, though the loss was')

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.learner.state_dict(),
            "position": dataclasses.asdict(self.position),
            "budget": dataclasses.asdict(self.plan.budget),
            "seeds": dataclasses.asdict(self.seeds),
            "data": self.plan.train.state_dict(),
            "encoding": self.plan.train.encoding,
            "history": dict(self.history),
            "meter": self.meter.state_dict(),
            "best": None if self.tracker is None else self.tracker.state_dict(),
            "callbacks": self.callbacks.state_dict(),
        }

    def load_progress(self, state: Mapping[str, Any]) -> None:
        """Load the part of a checkpoint that is the run's own. A piece that is None in it stays as it was built."""
        self.position = Position(**state["position"])
        self.history.update(state["history"])
        self.meter.load_state_dict(state["meter"])
        if (seeds := state["seeds"]) is not None:
            self.seeds = Seeds(**seeds | {"valid": self.seeds.valid | seeds["valid"]})
        if state["data"] is not None:
            self.plan.train.load_state_dict(state["data"])
        if self.tracker is not None and state["best"] is not None:
            self.tracker.load_state_dict(state["best"])

    def load_learning(self, state: Mapping[str, Any]) -> None:
        """Load the rest, which goes into the user's own objects."""
        self.learner.load_state_dict(state)
        self.callbacks.load_state_dict(state["callbacks"])

    def _check_monitor(self) -> None:
        """Refuse now what is sure to fail at the first validation."""
        plan, evaluator = self.plan, self.learner.evaluator
        if plan.valid and evaluator.objective.function is no_eval_step:
            no_eval_step(None, None)
        for plateau in (schedule.scheduler for schedule in self.learner.update.schedules("validation")):
            if not plan.valid:
                raise ConfigError("scheduler: ReduceLROnPlateau follows a validation score. Pass valid to fit.")
            if plateau.mode != (mode := self.tracker.mode if self.tracker else "min"):
                raise ConfigError(
                    f'scheduler has mode="{plateau.mode}", but follows "{plan.monitor}", whose mode is "{mode}". '
                    "Make them agree, or choose what both follow with best=Best(monitor, mode)."
                )
        if self.tracker is None:
            return
        known = [
            *self.loss_columns(),
            *(prefix + name for prefix in plan.valid for name in ["loss", *evaluator.metrics]),
        ]
        # A metric may give a dict, and a step function may log anything.
        possible = [f"{prefix}{name}_" for prefix in plan.valid for name in evaluator.metrics]
        possible += [] if isinstance(evaluator.objective, LossForward) else list(plan.valid)
        possible += [] if isinstance(self.learner.update.objective, LossForward) else ["train_"]
        if plan.monitor not in known and not plan.monitor.startswith(tuple(possible)):
            raise unknown_monitor(plan.monitor, known)
