"""One optimizer, with all that belongs to it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.training.step.forward import Forward
from treadle.training.step.optimizers import group_names, load_optimizer
from treadle.training.step.schedules import Schedule, Unit


@dataclass(eq=False)
class PhaseState:
    """A Trainer has one of these for each `Phase`. With a single optimizer it has one, without a name."""

    optimizer: torch.optim.Optimizer
    forward: Forward
    schedule: Schedule | None = None
    clip_norm: float | None = None
    scaler: torch.amp.GradScaler | None = None
    name: str = ""
    every: int = 1
    index: int = 0  # among the Trainer's phases
    lr: float | None = None  # the learning rate that the last step used

    def note_learning_rate(self) -> None:
        self.lr = float(self.optimizer.param_groups[0].get("lr") or 0.0)

    def state_dict(self, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
        """`parameters` are the model's by name, so that groups which a callback added can be added again."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "schedule": None if self.schedule is None else self.schedule.state_dict(),
            "scaler": None if self.scaler is None else self.scaler.state_dict(),
            "groups": group_names(self.optimizer, parameters),
            "lr": self.lr,
        }

    def load_state_dict(self, state: Mapping[str, Any], parameters: Mapping[str, Tensor], keep_dtypes: bool) -> None:
        for names in state["groups"][len(self.optimizer.param_groups) :]:
            self.optimizer.add_param_group({"params": [parameters[name] for name in names]})
        load_optimizer(self.optimizer, state["optimizer"], keep_dtypes=keep_dtypes)
        self.lr = state["lr"]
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
