"""Starting a run from another run's checkpoint. It is a resume that accepts every change, and may skip data."""

import contextlib
import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, warn
from treadle.runs.checkpoint import DamagedFile
from treadle.runs.directory import RunDirectory
from treadle.runs.experiment import Change, changes_between, flattened, plain
from treadle.runs.fork import Fork
from treadle.runs.location import location_of
from treadle.runs.stored import read_run
from treadle.training.checkpointing.resume import resume
from treadle.training.checkpointing.run_state import EPOCH_RESTARTS, RunState
from treadle.training.checkpointing.signature import Signature
from treadle.training.mistakes.rates import check_schedule_length
from treadle.training.step.phases import schedules_of

_MAX_LISTED = 8


@dataclasses.dataclass
class Forked:
    """A fork that has been made."""

    parent: dict[str, Any]  # for run.json: the Fork's fields, with the step that it came to
    changes: list[Change]
    log: Path | None  # the parent's metrics.jsonl, on rank 0
    restarts_epoch: bool
    is_over: bool

    def __str__(self) -> str:
        line = f"Forking {self.parent['run_dir']} at step {self.parent['step']}."
        if self.changes:
            listed = [f"{name} was {old}, is now {new}" for name, old, new in self.changes[:_MAX_LISTED]]
            more = [f"and {len(self.changes) - _MAX_LISTED} more"] if self.changes[_MAX_LISTED:] else []
            line += f" Changes: {'; '.join(listed + more)}."
        if self.restarts_epoch:
            line += f" {EPOCH_RESTARTS}"
        if self.parent["restart_schedule"]:
            line += " The learning-rate schedule starts here."
        elif self.parent["step"] and any(name.endswith("schedule.class") and new for name, _, new in self.changes):
            line += " The new schedule is joined midway. To start it here, pass restart_schedule (--restart-schedule)."
        if skipped := self.parent["skip_batches"]:
            line += f" Skipping {skipped:,} {'batch' if skipped == 1 else 'batches'}."
        if self.is_over:
            line += " Nothing is left to train."
        return line


def start_fork(run: RunState, fork: Fork, signature: Signature, seed_is_declared: bool) -> Forked:
    """Bring a new run to where `fork` says. If no seed is declared, `signature` gets the parent's."""
    if fork.restart_schedule and all(phase.schedule is None for phase in run.state.phases):
        raise ConfigError("restart_schedule needs a scheduler, and the Trainer has none. Give it one.")
    location, broadcast = location_of(fork.run_dir), run.communicator.broadcast
    directory = location.to_read() if run.communicator.rank == 0 else None
    if fork.step == 0:
        changes = _at_start(run, signature, fork, broadcast(_beginning_of(directory) if directory else {}))
        restarts_epoch = False
    else:
        checkpoint = broadcast(_checkpoint_in(directory, fork.step, str(location)) if directory else {})
        if not seed_is_declared:
            signature["seed"] = checkpoint["experiment"]["seed"]
        saved_batch = checkpoint["position"]["batch"]
        changes = resume(run, signature, checkpoint, fork)
        restarts_epoch = saved_batch > run.position.batch
        has_other_budget = checkpoint["budget"] != run.config.budget.state_dict()
        if run.is_over and (changes or has_other_budget or fork.skip_batches or fork.restart_schedule):
            raise ConfigError(
                f"a fork of {location} at step {run.position.step} has nothing to train. Raise "
                f"{'patience' if run.stopped_early else 'epochs or steps, which count from the start of the parent'}, "
                "or fork from an earlier step."
            )
    _skip_batches(run, fork.skip_batches)
    parent = _described(fork) | {"step": run.position.step}
    log = directory.file("metrics.jsonl") if directory else None
    return Forked(parent, changes, log, restarts_epoch, run.is_over)


def warn_if_other_parent(run: RunState, parent: Mapping[str, Any] | None) -> None:
    """A run that has a checkpoint resumes, so say if that passes over a fork which it did not come from."""
    fork = run.config.start_from
    if fork is None:
        return
    if parent is None or not _leads_to(fork, Fork(**parent)):
        began = "from scratch" if parent is None else f"as {Fork(**parent)} of {parent['run_dir']}"
        warn(
            "fork-ignored",
            f"{run.config.run_dir} holds a run that began {began}. That run continues, and start_from has no effect. "
            "For a new fork, give another run_dir (--run-dir).",
        )


def _leads_to(asked: Fork, made: Fork) -> bool:
    """Whether a fork is the one that was made, however its parent's path is spelled."""
    is_same_run = location_of(asked.run_dir).path.resolve() == location_of(made.run_dir).path.resolve()
    is_same_start = (asked.skip_batches, asked.restart_schedule) == (made.skip_batches, made.restart_schedule)
    return is_same_run and is_same_start and asked.step in (None, made.step)


def _described(fork: Fork) -> dict[str, Any]:
    described: dict[str, Any] = plain(vars(fork) | {"run_dir": str(location_of(fork.run_dir))}, "start_from")
    return described


def _checkpoint_in(directory: RunDirectory, step: int | None, name: str) -> dict[str, Any]:
    checkpoint = directory.latest() if step is None else directory.checkpoint(step)
    if checkpoint is None:
        raise CheckpointError(f"{name} has no checkpoint yet. To start as it did, fork from step 0.")
    return checkpoint


def _beginning_of(directory: RunDirectory) -> dict[str, Any]:
    """How the parent began, as far as its oldest intact checkpoint tells, or else its run.json."""
    for step in directory.steps():
        with contextlib.suppress(DamagedFile):
            checkpoint = directory.checkpoint(step)
            return {name: checkpoint.get(name) for name in ("experiment", "seeds", "parent")}
    path = directory.file("run.json")
    if path is None or (stored := read_run(path.parent)) is None:
        return {"experiment": {}, "seeds": {"stage": 0}, "parent": None}
    experiment = flattened({"config": stored.section("config"), "seed": stored.record.get("seed")})
    seeds = {"stage": stored.record.get("stage", 0)}
    return {"experiment": experiment, "seeds": seeds, "parent": stored.section("parent")}


def _at_start(run: RunState, signature: Signature, fork: Fork, beginning: Mapping[str, Any]) -> list[Change]:
    """At step 0 there is nothing to load: the model starts as the user has built it."""
    origin = beginning["parent"] or {}
    if origin.get("step"):
        raise CheckpointError(
            f"{location_of(fork.run_dir)} has no step 0, as it began at step {origin['step']} of {origin['run_dir']}. "
            "Fork that run instead."
        )
    if run.seeds.stage > beginning["seeds"]["stage"]:
        raise ConfigError(
            "a fork from step 0 starts with the weights that the model has now, and this Trainer has trained them. "
            "Call treadle.seed, and build the model, the optimizer and the Trainer afresh."
        )
    for phase in run.state.phases:
        check_schedule_length(phase, run.length)
    was = beginning["experiment"]
    sections = {name.partition(".")[0] for name in was} | {"config"}
    known = {name: now for name, now in signature.items() if name.partition(".")[0] in sections}
    changes = changes_between(was, known)
    if not any(change.name in ("seed", "train.seed") for change in changes):  # a Loader may have drawn another
        run.seeds.load_state_dict(run.seeds.state_dict() | beginning["seeds"])
    if origin.get("skip_batches", 0) not in (0, fork.skip_batches):  # this fork does not inherit them
        changes.append(Change("skip_batches", origin["skip_batches"], fork.skip_batches))
    return changes


def _skip_batches(run: RunState, count: int) -> None:
    """Move the position on in the training data, into later epochs if need be, without making a step."""
    source, position, history = run.config.train, run.position, run.history
    pin = run.state.device.type == "cuda"
    while count > 0 and not run.is_over:
        skipped, ends_epoch = source.skip(run.seeds.of_training_data, position.epoch, position.batch, count, pin=pin)
        position.pass_over(skipped, ends_epoch)
        count -= skipped
        if not ends_epoch:
            continue
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not made a step
            for schedule in schedules_of(run.state.phases, "epoch"):
                schedule.tick("epoch")
        if not count and history.get("step", [])[-1:] == [position.step]:
            history["epoch"][-1] = position.epoch  # or the same weights would be validated again, and cost patience
