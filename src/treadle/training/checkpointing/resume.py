"""Resuming from a checkpoint: whether it may be done, and what each accepted change does.

Every refusal comes before the model or the optimizer is touched, so the user can take its advice in the same process.
"""

import copy
from collections.abc import Mapping
from typing import Any

from treadle.core.errors import ResumeError
from treadle.core.modules import bare_state
from treadle.runs.experiment import Change, changes_between, refuse_unaccepted, refuse_unforkable
from treadle.runs.fork import Fork
from treadle.runs.location import location_of
from treadle.training.checkpointing.data_position import data_after_changes
from treadle.training.checkpointing.own_shards import read_own_shards
from treadle.training.checkpointing.run_state import EPOCH_RESTARTS, RunState
from treadle.training.checkpointing.signature import Signature, prefix_of, setting_name
from treadle.training.mistakes.rates import check_schedule_length, overrun
from treadle.training.step.optimizers import group_names, progress_keys, saved_groups, unpruned
from treadle.training.step.phases import PhaseState
from treadle.training.step.schedules import differing_rate


def resume(run: RunState, signature: Signature, checkpoint: dict[str, Any], fork: Fork | None = None) -> list[Change]:
    """Load a checkpoint into the run, or refuse it. Returns the changes, which are allowed or accepted.

    With `fork`, the checkpoint is the parent's, and every change that can be accepted is.
    """
    changes = changes_between(checkpoint["experiment"], signature)
    if checkpoint["best"] is None or checkpoint["best"]["best"] is None:  # nothing depends on the rule yet
        changes = [change for change in changes if change.name != "best"]
    changes += _changed_rates(run, checkpoint, changes)
    data_entries = data_after_changes(run, checkpoint, changes)
    restarts = "position" in data_entries and checkpoint["position"]["batch"] > 0
    accepted = list(run.config.accept_changes)
    if fork is None:
        refuse_unaccepted(changes, accepted, str(run.config.run_dir), EPOCH_RESTARTS if restarts else "")
    else:
        refuse_unforkable(changes, str(location_of(fork.run_dir)))
        if fork.restart_schedule or any("schedule." in change.name for change in changes):
            accepted.append("schedule")
    checkpoint |= data_entries
    _refuse_other_groups(run, checkpoint)
    run.frozen.fill_in(checkpoint, best_is_whole=not run.saves_shards)
    read_own_shards(checkpoint, run.state, best_is_whole=not run.saves_shards)
    run.communicator.barrier()  # if one rank cannot read, none loads; and after this, the files may go
    changed = {change.name for change in changes}
    phases = list(zip(run.state.phases, checkpoint["updates"], strict=True))
    if fork is not None and fork.restart_schedule:
        for phase, saved in phases:
            _restart_schedule(phase, saved)
    accepts_schedule = "schedule" in accepted
    position = checkpoint["position"]
    replays = [_apply_new_settings(phase, saved, position, changed, accepts_schedule) for phase, saved in phases]
    if fork is not None:
        _refuse_used_schedules(run, fork, replays)
    _forget_outdated(run, checkpoint, changed)
    changes += run.state.micro_batch.changes_since(checkpoint.get("micro_batch"))  # which need no accepting

    run.load_progress(checkpoint)
    if run.is_over:
        run.load_users_objects(checkpoint)
        return changes
    for (phase, saved), ticks in zip(phases, replays, strict=True):
        _check_schedule(run, phase, saved, checkpoint["budget"], ticks, accepts_schedule)
    run.load_users_objects(checkpoint)
    for phase, ticks in zip(run.state.phases, replays, strict=True):
        if phase.schedule is not None:
            for _ in range(ticks):
                phase.schedule.tick(phase.schedule.unit)
    return changes


def _changed_rates(run: RunState, checkpoint: Mapping[str, Any], known: list[Change]) -> list[Change]:
    """A schedule that is a function has no settings to compare, so compare the rate that it gives at the saved step."""
    if any("schedule." in change.name or change.name == "phases" for change in known):
        return []

    def compare() -> list[Change]:
        pairs = zip(run.state.phases, checkpoint["updates"], strict=False)
        rates = {
            p: differing_rate(p.schedule, saved["schedule"]) for p, saved in pairs if p.schedule and saved["schedule"]
        }
        return [Change(f"{prefix_of(phase)}schedule.rate", *pair) for phase, pair in rates.items() if pair]

    if not compare():
        return []
    before = copy.deepcopy(run.callbacks.state_dict())
    run.callbacks.load_state_dict(copy.deepcopy(checkpoint["callbacks"]))  # the function may read a callback's state
    try:
        return compare()
    finally:
        run.callbacks.load_state_dict(before)


def _check_schedule(
    run: RunState, phase: PhaseState, saved: Any, old_budget: Mapping[str, Any], replayed: int, is_accepted: bool
) -> None:
    """Refuse to extend a run past the end of its schedule, and check the schedule's length as for a new run."""
    if phase.schedule is None:
        return
    is_loaded = saved["schedule"] is not None
    done = saved["schedule"]["scheduler"].get("last_epoch", 0) if is_loaded else phase.schedule.done() + replayed
    totals = [(old_budget[unit], new) for unit, new in run.config.budget.state_dict().items()]
    is_extended = any(old is not None and (new is None or new > old) for old, new in totals)
    if is_extended and not is_accepted:
        is_at_zero = is_loaded and {bool(group.get("lr", 1)) for group in saved_groups(saved["optimizer"])} == {False}
        if is_at_zero or overrun(phase, run.length, done):
            raise ResumeError(
                f"extending {run.config.run_dir or 'the run'} would take it past the end of its learning-rate "
                "schedule, where the rate stays at zero, climbs back or fails.\nGive the scheduler the new "
                "length, and pass "
                "accept_changes=['schedule'] (--accept-changes schedule) to follow that from here. Or start a new "
                "run in another run_dir (--run-dir)."
            )
    check_schedule_length(phase, run.length, done)


def _refuse_other_groups(run: RunState, checkpoint: Mapping[str, Any]) -> None:
    """Parameter groups that the run had added are added again on loading. Any other difference cannot be mended."""
    live = [unpruned(group_names(phase.optimizer, run.state.parameters())) for phase in run.state.phases]
    saved = [unpruned(phase["groups"]) for phase in checkpoint["updates"]]
    if len(live) != len(saved) or any(now != then[: len(now)] for now, then in zip(live, saved, strict=True)):
        raise ResumeError(
            f"the optimizer has parameter groups that it lacked when {run.config.run_dir} was saved. "
            "Build it afresh, as at the start of the run. If a callback has renamed or replaced parameters since, "
            "end the run there, and begin another with the changed model."
        )


def _refuse_used_schedules(run: RunState, fork: Fork, replays: list[int]) -> None:
    """A scheduler that is kept as the user has built it can be stepped on, but not back."""
    is_used = any(phase.schedule is not None and phase.schedule.ticks for phase in run.state.phases)
    if min(replays) < 0 or (fork.restart_schedule and is_used):
        raise ResumeError(
            "this fork changes or restarts the learning-rate schedule, and the Trainer's scheduler has been stepped by "
            "an earlier fit. Build the optimizer, the scheduler and the Trainer afresh."
        )


def _forget_outdated(run: RunState, checkpoint: dict[str, Any], changed: set[str]) -> None:
    """Take out of a checkpoint what the accepted changes have made meaningless."""
    sections = {name.partition(".")[0] for name in changed}
    if "trainable" in sections:
        checkpoint["frozen"] = None
    if "loss" in sections and "loss_fn" in run.state.modules:  # its buffers are among its settings
        checkpoint["loss_fn"] = bare_state(run.state.modules["loss_fn"])
    if sections & {"valid", "best", "loss"}:  # the old scores say nothing about the new ones
        checkpoint["best"] = None
        for schedule in (saved["schedule"] for saved in checkpoint["updates"]):
            if schedule is not None and schedule["unit"] == "validation":
                plateau = schedule["scheduler"]
                plateau |= {"best": plateau["mode_worse"], "num_bad_epochs": 0}


def _restart_schedule(phase: PhaseState, saved: Any) -> None:
    """Edit a phase's saved state so that its scheduler, and the rates, are as the user has built them."""
    if phase.schedule is None:
        return
    saved["schedule"] = phase.schedule.state_dict()
    for group, saved_group in zip(phase.optimizer.param_groups, saved_groups(saved["optimizer"]), strict=False):
        for key in group.keys() - {"params", "param_names", *progress_keys(phase.optimizer)}:
            saved_group[key] = copy.copy(group[key])


def _apply_new_settings(
    phase: PhaseState, saved: Any, position: Mapping[str, int], changed: set[str], accepts_schedule: bool
) -> int:
    """Edit a phase's saved state so that accepted settings take effect. Returns the scheduler ticks to replay.

    Loading a scheduler's state would bring back its old settings. So after a change, the scheduler that the user has
    built is kept, and is stepped up to where the run is.
    """
    names = {name.removeprefix(prefix_of(phase)) for name in changed}
    schedule = phase.schedule
    has_new_schedule = any(name.startswith("schedule.") for name in names)
    has_new_rates = any(name.startswith("optimizer.") for name in names) or accepts_schedule
    replays = schedule is not None and schedule.unit != "validation" and (has_new_schedule or has_new_rates)
    starts_afresh, progress = replays or "schedule.class" in names, progress_keys(phase.optimizer)
    pairs = zip(phase.optimizer.param_groups, saved_groups(saved["optimizer"]), strict=False)
    for number, (group, saved_group) in enumerate(pairs):
        for key in group.keys() - {"params", "param_names"}:
            if (starts_afresh and key not in progress) or setting_name(key, number) in names:
                saved_group[key] = copy.copy(group[key])
    old_schedule = saved["schedule"]
    if replays or has_new_schedule:
        saved["schedule"] = None
    if schedule is None or not replays:
        return 0
    if old_schedule is not None and old_schedule["unit"] == schedule.unit:
        return int(old_schedule["ticks"] - schedule.ticks)
    passed = position["step"] // phase.every if schedule.unit == "step" else position["epoch"]
    return passed - schedule.ticks
