"""What defines an experiment, as `{dotted name: plain value}`."""

import weakref
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError
from treadle.core.modules import bare_name
from treadle.runs.experiment import flattened, plain
from treadle.training.checkpointing.run_state import Run
from treadle.training.state import TrainState
from treadle.training.step.losses import is_torchs_module, settings_of
from treadle.training.step.optimizers import group_names
from treadle.training.step.train_step import TrainStep

Description = dict[str, Any]

_CONTENT = ("length", "indices", "values", "files")  # how a validation set is batched does not change its score

# For each optimizer that a run has used: the settings that it started with, and those that it left.
_SETTINGS: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Description, Description]]
_SETTINGS = weakref.WeakKeyDictionary()


def describe(run: Run) -> Description:
    """The experiment as it stands before a checkpoint is loaded."""
    learner, plan, update = run.learner, run.plan, run.learner.update
    valid = {prefix[:-1].replace("_", ".", 1): feed.describe() for prefix, feed in plan.valid.items()}
    description = {
        "config": plan.config,
        "seed": run.seeds.run,
        "model": _shapes(update.model),
        "loss_fn": {} if is_torchs_module(loss := learner.modules.get("loss_fn")) or loss is None else _shapes(loss),
        "phases": [part.name for part in update.parts if part.name],
        "accumulate": learner.window,
        "precision": learner.precision,
        "clip_norm": update.clip_norm,
        "ema": None if update.average is None else update.average.decay,
        "train": plan.train.describe(),
        "valid.sets": list(valid),
        **{name: {k: v for k, v in data.items() if k.startswith(_CONTENT)} for name, data in valid.items()},
        "best": None if run.tracker is None else f"{run.tracker.mode} {run.tracker.monitor}",
    }
    return flattened(description) | initial_settings(learner)


def initial_settings(learner: TrainState) -> Description:
    """The settings that a run may change, as the user made them and without what a run did to them."""
    initial, left = _SETTINGS.get(learner.update.optimizer, ({}, {}))
    return {k: initial[k] if k in initial and k in left and left[k] == v else v for k, v in _settings(learner).items()}


def remember_settings(learner: TrainState, initial: Description) -> None:
    """Note what a run did to the settings, so that a later `fit` in this process is not refused for it."""
    _SETTINGS[learner.update.optimizer] = initial, _settings(learner)


def prefix_of(update: TrainStep) -> str:
    """Of the names of its settings."""
    return f"phase.{update.name}." if update.name else ""


def setting_name(key: str, group: int) -> str:
    """The name of a setting of one of the optimizer's parameter groups."""
    return f"optimizer.{group}.{key}" if group else f"optimizer.{key}"


def _settings(learner: TrainState) -> Description:
    parameters = learner.parameters()
    settings = flattened({"trainable": {name: parameter.requires_grad for name, parameter in parameters.items()}})
    for part in learner.update.parts:
        settings |= {prefix_of(part) + name: value for name, value in _settings_of(part, parameters).items()}
    return {name: _recordable(value) for name, value in settings.items()}


def _settings_of(update: TrainStep, parameters: Mapping[str, Tensor]) -> Description:
    groups = group_names(update.optimizer, parameters)
    digest = blake2b(repr(groups).encode(), digest_size=4).hexdigest()  # its state is matched by position
    settings = flattened(
        {
            "loss": settings_of(update.objective.function),
            "optimizer.class": type(update.optimizer).__name__,
            "optimizer.parameters": f"{'+'.join(str(len(group)) for group in groups)} tensors ({digest})",
            "schedule": {"class": None} if update.schedule is None else update.schedule.settings(),
            **({"every": update.every, "clip_norm": update.clip_norm} if update.name else {}),
        }
    )
    for number, group in enumerate(update.optimizer.param_groups):
        chosen = _chosen(group, scheduled=update.schedule is not None)
        settings |= {setting_name(key, number): value for key, value in chosen.items()}
    return settings


def _chosen(group: Mapping[str, Any], scheduled: bool) -> dict[str, Any]:
    """A parameter group's settings, without what a scheduler derived from them."""
    chosen = {key: value for key, value in group.items() if key not in ("params", "param_names", "initial_lr")}
    if scheduled and "initial_lr" in group:
        base, now = (f"{float(group[key]):.6g}" for key in ("initial_lr", "lr"))
        chosen["lr"] = group["initial_lr"] if base == now else f"{base} (starting at {now})"
    if scheduled and "max_momentum" in group:
        chosen.pop("momentum", None)
        chosen["betas"] = chosen.get("betas", ())[1:]
    return chosen


def _recordable(value: Any) -> Any:
    try:
        return plain(value, "")
    except ConfigError:
        return type(value).__name__


def _shapes(module: nn.Module) -> dict[str, list[int] | None]:
    return {
        bare_name(module, name): None if nn.parameter.is_lazy(value) else list(value.shape)
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }
