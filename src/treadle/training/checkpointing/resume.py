"""Continuing from a checkpoint: whether it may be done, and what an accepted change does.

Every refusal comes before the model or the optimizer is touched, so the user can take its advice in the same process.
"""

import copy
from collections.abc import Mapping
from typing import Any

from treadle.core.errors import ConfigError, ResumeError, warn
from treadle.core.modules import bare_state
from treadle.runs.experiment import Change, changes_between, refuse_unaccepted
from treadle.training.checkpointing.run_state import Run
from treadle.training.checkpointing.signature import Description, prefix_of, setting_name
from treadle.training.step.optimizers import group_names
from treadle.training.step.train_step import TrainStep

STEPS_OF_A_RUN = "epochs * ceil(len(train) / (accumulate * treadle.ranks()))"


def resume(run: Run, description: Description, state: dict[str, Any]) -> list[Change]:
    """Load a checkpoint into the run, or refuse it. Returns the changes, all of which the user accepted."""
    changes = changes_between(state["experiment"], description)
    if state["best"] is None or state["best"]["best"] is None:  # nothing depends on it yet
        changes = [change for change in changes if change.name != "best"]
    refuse_unaccepted(changes, run.plan.accept_changes, str(run.plan.run_dir))
    _refuse_other_groups(run, state)
    names = {change.name for change in changes}
    pairs = list(zip(run.learner.update.parts, state["updates"], strict=True))
    replays = [_retune(run, part, saved, state["position"], names) for part, saved in pairs]
    _forget_outdated(run, state, names)

    run.load_progress(state)
    for (part, saved), ticks in zip(pairs, replays, strict=True):
        if part.schedule is not None:
            kept = saved["schedule"]
            done = part.schedule.done() + ticks if kept is None else kept["scheduler"].get("last_epoch", 0)
            _refuse_spent_schedule(run, part, saved, state["budget"], done)
            _check_schedule(run, part, done)
    run.load_learning(state)
    for (part, _), ticks in zip(pairs, replays, strict=True):
        for _ in range(0 if run.is_over else ticks):
            assert part.schedule is not None
            part.schedule.tick(part.schedule.unit)
    return changes


def check_schedules(run: Run) -> None:
    for part in run.learner.update.parts:
        if part.schedule is not None:
            _check_schedule(run, part, part.schedule.done())


def _check_schedule(run: Run, update: TrainStep, done: int) -> None:
    """Say before training if the run will outlast its schedule, which has made `done` ticks."""
    schedule = update.schedule
    if schedule is None or (message := short_schedule(run, update, done)) is None:
        return
    if schedule.fails_at_end():
        raise ConfigError(message)
    if not run.learner.ranks.rank:
        warn("schedule-length", message)


def short_schedule(run: Run, update: TrainStep, done: int) -> str | None:
    """What to say if the run will outlast its schedule."""
    schedule = update.schedule
    # The rate at its very end is still the schedule's.
    if (
        schedule is None
        or run.is_over
        or (overrun := _overrun(run, update, done)) < (1 if schedule.fails_at_end() else 2)
    ):
        return None
    return (
        f"scheduler: the {type(schedule.scheduler).__name__} ends {overrun} {schedule.unit}{'s' * (overrun > 1)} "
        f"before the run does. Give it the run's length in {schedule.unit}s"
        + (f", which is {STEPS_OF_A_RUN}." if schedule.unit == "step" else ".")
    )


def _overrun(run: Run, update: TrainStep, done: int) -> int:
    schedule = update.schedule
    assert schedule is not None
    needed, length = run.left(update).get(schedule.unit), schedule.length()
    return 0 if needed is None or length is None else max(done + needed - length, 0)


def _refuse_spent_schedule(run: Run, update: TrainStep, saved: Any, budget: Mapping[str, Any], done: int) -> None:
    totals = [(old, getattr(run.plan.budget, unit)) for unit, old in budget.items()]
    extended = any(old is not None and (new is None or new > old) for old, new in totals)
    if not extended or run.is_over or "schedule" in run.plan.accept_changes:
        return
    at_zero = saved["schedule"] is not None and not any(g.get("lr", 1) for g in saved["optimizer"]["param_groups"])
    if at_zero or _overrun(run, update, done):
        raise ResumeError(
            f"extending {run.plan.run_dir} would take it past the end of its learning-rate schedule, where the rate "
            "stays at zero, climbs back or fails.\nGive the scheduler the new length, and pass "
            "accept_changes=['schedule'] (--accept-changes schedule) to follow that from here. Or start a new "
            "run in another run_dir (--run-dir)."
        )


def _refuse_other_groups(run: Run, state: Mapping[str, Any]) -> None:
    """Groups that the run had added are added again on loading. Any other difference cannot be mended."""
    live = [group_names(part.optimizer, run.learner.parameters()) for part in run.learner.update.parts]
    if len(live) != len(state["updates"]) or any(
        groups != saved["groups"][: len(groups)] for groups, saved in zip(live, state["updates"], strict=True)
    ):
        raise ResumeError(
            f"the optimizer has parameter groups that it lacked when {run.plan.run_dir} was saved. "
            "Build it afresh, as at the start of the run."
        )


def _forget_outdated(run: Run, state: dict[str, Any], names: set[str]) -> None:
    """Take out of a checkpoint what the accepted changes have made meaningless."""
    parts = {name.partition(".")[0] for name in names}
    if names & {"seed", "train.seed"}:
        state["seeds"] = None
    if parts & {"seed", "train"}:  # the position in the epoch meant other batches
        state["position"]["batch"], state["data"] = 0, None
    if "trainable" in parts:
        state["frozen"] = None
    if "loss" in parts and "loss_fn" in run.learner.modules:  # its buffers are among its settings
        state["loss_fn"] = bare_state(run.learner.modules["loss_fn"])
    if parts & {"valid", "best", "loss"}:  # the old scores say nothing about the new ones
        state["best"] = None
        for schedule in (saved["schedule"] for saved in state["updates"]):
            if schedule is not None and schedule["unit"] == "validation":
                plateau = schedule["scheduler"]
                plateau |= {"best": plateau["mode_worse"], "num_bad_epochs": 0}


def _retune(run: Run, update: TrainStep, saved: Any, position: Mapping[str, int], changed: set[str]) -> int:
    """Edit a checkpoint so that accepted settings take effect, and return the scheduler ticks to replay.

    A scheduler's state is tied to its settings. So the one that the user built now is kept, and is stepped
    up to where the run is.
    """
    names = {name.removeprefix(prefix_of(update)) for name in changed}
    schedule = update.schedule
    rescheduled = any(name.startswith("schedule.") for name in names)
    retuned = any(name.startswith("optimizer.") for name in names) or "schedule" in run.plan.accept_changes
    replays = schedule is not None and schedule.unit != "validation" and (rescheduled or retuned)
    for number, live in enumerate(update.optimizer.param_groups):
        for key in live.keys() - {"params", "param_names"}:
            if replays or "schedule.class" in names or setting_name(key, number) in names:
                saved["optimizer"]["param_groups"][number][key] = copy.copy(live[key])
    if not (replays or rescheduled):
        return 0
    old, saved["schedule"] = saved["schedule"], None
    if schedule is None or not replays:
        return 0
    same_unit = old is not None and old["unit"] == schedule.unit
    passed = position[schedule.unit] // (update.every if schedule.unit == "step" else 1)
    return int((old["ticks"] if same_unit else passed) - schedule.ticks)
