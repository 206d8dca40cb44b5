"""Starting a run from another run's checkpoint. It is a resume that accepts every change, and may skip data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, warn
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
    restarts_epoch: bool = False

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
        if skipped := self.parent["skip_batches"]:
            line += f" Skipping {skipped:,} {'batch' if skipped == 1 else 'batches'}."
        return line


def start_fork(run: RunState, fork: Fork, signature: Signature, seed_is_declared: bool) -> Forked:
    """Bring a new run to where `fork` says. If no seed is declared, `signature` gets the parent's."""
    if fork.restart_schedule and all(phase.schedule is None for phase in run.state.phases):
        raise ConfigError("restart_schedule needs a scheduler, and the Trainer has none. Give it one.")
    location, broadcast = location_of(fork.run_dir), run.communicator.broadcast
    directory = location.to_read() if run.communicator.rank == 0 else None
    if fork.step == 0:
        changes = _at_start(run, signature, broadcast(_beginning_of(directory) if directory else {}))
        restarts_epoch = False
    else:
        checkpoint = broadcast(_checkpoint_in(directory, fork.step, str(location)) if directory else {})
        if not seed_is_declared:
            signature["seed"] = checkpoint["experiment"]["seed"]
        saved_batch = checkpoint["position"]["batch"]
        changes = resume(run, signature, checkpoint, fork)
        restarts_epoch = saved_batch > run.position.batch
        if run.is_over and (changes or fork.skip_batches or fork.restart_schedule):
            raise ConfigError(
                f"a fork of {location} at step {run.position.step} has nothing to train. Raise "
                f"{'patience' if run.stopped_early else 'epochs or steps, which count from the start of the parent'}, "
                "or fork from an earlier step."
            )
    _skip_batches(run, fork.skip_batches)
    parent = _described(fork) | {"step": run.position.step}
    return Forked(parent, changes, directory.file("metrics.jsonl") if directory else None, restarts_epoch)


def warn_if_other_parent(run: RunState, parent: Mapping[str, Any] | None) -> None:
    """A run that has a checkpoint resumes, so say if that passes over a fork which it did not come from."""
    fork = run.config.start_from
    if fork is None:
        return
    asked = {name: value for name, value in _described(fork).items() if value is not None}
    if parent is None or not asked.items() <= parent.items():
        began = "from scratch" if parent is None else f"as {Fork(**parent)} of {parent['run_dir']}"
        warn(
            "fork-ignored",
            f"{run.config.run_dir} holds a run that began {began}. That run continues, and start_from has no effect. "
            "For a new fork, give another run_dir (--run-dir).",
        )


def _described(fork: Fork) -> dict[str, Any]:
    described: dict[str, Any] = plain(vars(fork) | {"run_dir": str(location_of(fork.run_dir))}, "start_from")
    return described


def _checkpoint_in(directory: RunDirectory, step: int | None, name: str) -> dict[str, Any]:
    checkpoint = directory.latest() if step is None else directory.checkpoint(step)
    if checkpoint is None:
        raise CheckpointError(f"{name} has no checkpoint yet. To start as it did, fork from step 0.")
    return checkpoint


def _beginning_of(directory: RunDirectory) -> dict[str, Any]:
    """How the parent began, as far as its oldest checkpoint tells, or else its run.json."""
    if steps := directory.steps():
        checkpoint = directory.checkpoint(steps[0])
        return {"experiment": checkpoint["experiment"], "stage": checkpoint["seeds"]["stage"]}
    path = directory.file("run.json")
    if path is None or (stored := read_run(path.parent)) is None:
        return {"experiment": {}, "stage": 0}
    experiment = flattened({"config": stored.section("config"), "seed": stored.record.get("seed")})
    return {"experiment": experiment, "stage": stored.record.get("stage", 0)}


def _at_start(run: RunState, signature: Signature, beginning: Mapping[str, Any]) -> list[Change]:
    """At step 0 there is nothing to load: the model starts as the user has built it."""
    if run.seeds.stage > beginning["stage"]:
        raise ConfigError(
            "a fork from step 0 starts with the weights that the model has now, and this Trainer has trained them. "
            "Call treadle.seed, and build the model, the optimizer and the Trainer afresh."
        )
    for phase in run.state.phases:
        check_schedule_length(phase, run.length)
    was = beginning["experiment"]
    sections = {name.partition(".")[0] for name in was} | {"config"}
    return changes_between(was, {name: now for name, now in signature.items() if name.partition(".")[0] in sections})


def _skip_batches(run: RunState, count: int) -> None:
    """Move the position on in the training data, into later epochs if need be, without making a step."""
    source, position = run.config.train, run.position
    while count > 0 and not run.is_over:
        pin = run.state.device.type == "cuda"
        skipped, ends_epoch = source.skip(run.seeds.of_training_data, position.epoch, position.batch, count, pin=pin)
        position.pass_over(skipped, ends_epoch)
        count -= skipped
        if ends_epoch:
            for schedule in schedules_of(run.state.phases, "epoch"):
                schedule.tick("epoch")
