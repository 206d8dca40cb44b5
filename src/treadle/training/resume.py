"""Continuing from a checkpoint: whether it is the same experiment, and what an accepted change does."""

import copy
import weakref
from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError, ResumeError, warn
from treadle.core.modules import bare_name
from treadle.runs.experiment import Change, changes_between, flattened, plain, refuse_unaccepted
from treadle.training.learner import Learner
from treadle.training.plan import Budget
from treadle.training.run import Run

Description = dict[str, Any]

# For each optimizer that a run has used: the settings that it started with, and those that it left.
_SETTINGS: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Description, Description]]
_SETTINGS = weakref.WeakKeyDictionary()


def describe(run: Run) -> Description:
    """What defines the experiment, as it stands before a checkpoint is loaded."""
    learner, plan, update = run.learner, run.plan, run.learner.update
    parameters = {
        f"{'' if part == 'model' else 'loss_fn.'}{bare_name(module, name)}": parameter
        for part, module in learner.modules.items()
        for name, parameter in module.named_parameters()
    }
    valid = {prefix[:-1].replace("_", ".", 1): feed.describe() for prefix, feed in plan.valid.items()}
    description = {
        "config": plan.config,
        "seed": run.seeds.run,
        **{part: _shapes(module) for part, module in learner.modules.items()},
        "trainable": {name: parameter.requires_grad for name, parameter in parameters.items()},
        "optimizer": {"class": type(update.optimizer).__name__, "parameters": _layout(learner, parameters)},
        "accumulate": learner.accumulate,
        "precision": learner.precision,
        "clip_norm": update.clip_norm,
        "ema": None if update.average is None else update.average.decay,
        "train": plan.train.describe(),
        "valid.sets": list(valid),
        # How a validation set is batched does not change its score.
        **{name: {k: v for k, v in data.items() if k in _CONTENT} for name, data in valid.items()},
        "best": None if run.tracker is None else f"{run.tracker.mode} {run.tracker.monitor}",
    }
    return flattened(description) | initial_settings(learner)


def initial_settings(learner: Learner) -> Description:
    """The optimizer's and scheduler's settings as the user made them, without what a run did to them."""
    initial, left = _SETTINGS.get(learner.update.optimizer, ({}, {}))
    now = _settings(learner)
    return {k: initial[k] if k in initial and k in left and left[k] == v else v for k, v in now.items()}


def remember_settings(learner: Learner, initial: Description) -> None:
    """Note what a run did to the settings, so that a later `fit` in this process is not refused for it."""
    _SETTINGS[learner.update.optimizer] = initial, _settings(learner)


def resume(run: Run, description: Description, state: dict[str, Any], where: Path) -> list[Change]:
    """Load a checkpoint into the run, or refuse it. Returns the changes, all of which the user accepted."""
    changes = changes_between(state["experiment"], description)
    if state["best"] is None or state["best"]["best"] is None:  # nothing depends on it yet
        changes = [change for change in changes if change.name != "best"]
    refuse_unaccepted(changes, run.plan.accept_changes, where)

    def changed(*parts: str) -> bool:
        return any(change.name.partition(".")[0] in parts for change in changes)

    if changed("seed") or any(change.name == "train.seed" for change in changes):
        state["seeds"] = None
    if changed("seed", "train"):  # the position in the epoch meant other batches
        state["position"]["batch"], state["data"] = 0, None
    if changed("valid", "best"):  # the old scores say nothing about the new ones
        state["best"] = None
    ticks = _retune(run, state, changes)
    run.load_state_dict(state)
    if (schedule := run.learner.update.schedule) is not None:
        if (left := schedule.left()) is not None and schedule.fails_at_end():
            ticks = min(ticks, left)  # `check_schedule` has the words for this
        for _ in range(ticks):
            schedule.tick(schedule.unit)
        _refuse_spent_schedule(run, Budget(**state["budget"]), where)
    return changes


def check_schedule(run: Run) -> None:
    """Say before training if the run will outlast its schedule."""
    schedule = run.learner.update.schedule
    if schedule is None or run.is_over or not (overrun := _overrun(run)):
        return
    message = (
        f"scheduler: the {type(schedule.scheduler).__name__} ends {overrun} {schedule.unit}s before the run "
        f"does. Give it the run's length in {schedule.unit}s"
        + (", which is epochs * ceil(len(train) / accumulate)." if schedule.unit == "step" else ".")
    )
    if schedule.fails_at_end():
        raise ConfigError(message)
    if overrun > 1:  # the rate at its very end is still the schedule's
        warn("schedule-length", message)


_CONTENT = ("length", "indices", "values", "files")
_BOOKKEEPING = ("params", "param_names", "initial_lr")


def _overrun(run: Run) -> int:
    schedule = run.learner.update.schedule
    assert schedule is not None
    needed, left = run.left().get(schedule.unit), schedule.left()
    return 0 if needed is None or left is None else max(needed - left, 0)


def _refuse_spent_schedule(run: Run, before: Budget, where: Path) -> None:
    now = run.plan.budget
    pairs = [(before.epochs, now.epochs), (before.steps, now.steps)]
    extended = any(old is not None and (new is None or new > old) for old, new in pairs)
    if not extended or run.is_over or "schedule" in run.plan.accept_changes:
        return
    if _overrun(run) or not any(group.get("lr", 1) for group in run.learner.update.optimizer.param_groups):
        raise ResumeError(
            f"extending {where} would take it past the end of its learning-rate schedule, where the rate "
            "stays at zero, climbs back or fails.\nGive the scheduler the new length, and pass "
            "accept_changes=['schedule'] (--accept-changes schedule) to follow that from here. Or start a new "
            "run in another run_dir (--run-dir)."
        )


def _retune(run: Run, state: dict[str, Any], changes: list[Change]) -> int:
    """Edit a checkpoint so that accepted settings take effect, and return the scheduler ticks to replay.

    A scheduler's state is tied to its settings. So the one that the user built now is kept, and is stepped
    up to where the run is.
    """
    update, [saved] = run.learner.update, state["updates"]
    schedule, names = update.schedule, {change.name for change in changes}
    rescheduled = any(name.startswith("schedule.") for name in names)
    retuned = any(name.startswith("optimizer.") for name in names) or "schedule" in run.plan.accept_changes
    replays = schedule is not None and schedule.unit != "validation" and (rescheduled or retuned)
    groups = saved["optimizer"]["param_groups"]
    for number, (group, live) in enumerate(zip(groups, update.optimizer.param_groups, strict=True)):
        for key in live.keys() - {"params", "param_names"}:
            if replays or "schedule.class" in names or _setting_name(key, number, len(groups)) in names:
                group[key] = copy.copy(live[key])
    if not (replays or rescheduled):
        return 0
    old, saved["schedule"] = saved["schedule"], None
    if schedule is None or not replays:
        return 0
    same_unit = old is not None and old["unit"] == schedule.unit
    return int((old["ticks"] if same_unit else state["position"][schedule.unit]) - schedule.ticks)


def _settings(learner: Learner) -> Description:
    update = learner.update
    groups, settings = update.optimizer.param_groups, Description()
    for number, group in enumerate(groups):
        values = {**group, "lr": group.get("initial_lr", group.get("lr"))}
        settings |= {_setting_name(k, number, len(groups)): v for k, v in values.items() if k not in _BOOKKEEPING}
    schedule = {"class": None} if update.schedule is None else update.schedule.settings()
    described = {}
    for name, value in (settings | flattened(schedule, "schedule.")).items():
        try:
            described[name] = plain(value, name)
        except ConfigError:
            described[name] = type(value).__name__
    return described


def _setting_name(key: str, group: int, groups: int) -> str:
    return f"optimizer.{key}" if groups == 1 else f"optimizer.{group}.{key}"


def _shapes(module: nn.Module) -> Mapping[str, list[int] | None]:
    return {
        bare_name(module, name): None if nn.parameter.is_lazy(value) else list(value.shape)
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }


def _layout(learner: Learner, parameters: Mapping[str, Tensor]) -> str:
    """Which parameters the optimizer has, in its order, since its state is matched by position."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    groups = [[names.get(id(p)) for p in group["params"]] for group in learner.update.optimizer.param_groups]
    sizes = "+".join(str(len(group)) for group in groups)
    return f"{sizes} tensors ({blake2b(repr(groups).encode(), digest_size=4).hexdigest()})"
