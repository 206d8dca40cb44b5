"""How a call of `fit` begins in a run directory: it resumes the run there, forks another, or starts from step 0."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from treadle.core.errors import ResumeError, warn
from treadle.data import encoding
from treadle.runs.directory import RunDirectory
from treadle.runs.environment import git_state
from treadle.runs.experiment import Change
from treadle.runs.fork import Fork
from treadle.runs.media import drop_media_after
from treadle.runs.progress import Progress
from treadle.runs.retention import Retention
from treadle.training.checkpointing.forking import start_fork, warn_if_other_parent
from treadle.training.checkpointing.resume import resume
from treadle.training.checkpointing.run_state import RunState, resume_line, summary_of
from treadle.training.checkpointing.signature import Signature
from treadle.training.mistakes.rates import check_schedule_length


@dataclass(frozen=True)
class Opened:
    """What the saves of a run need to know of its beginning."""

    signature: Signature
    retention: Retention
    parent: dict[str, Any] | None = None  # if the run is a fork
    is_unsaved: bool = False  # whether a checkpoint would differ from the last, even before any step
    saves_at_once: bool = False


@dataclass
class Opener:
    """Loads the run on all ranks. Only if that succeeds does rank 0 change any file."""

    run: RunState
    directory: RunDirectory
    signature: Signature
    environment: dict[str, Any]
    progress: Progress
    seed_is_declared: bool

    def open(self) -> Opened:
        checkpoint = self._latest()
        is_new_run = checkpoint is None and self.run.config.start_from is None
        self.run.frozen.start(self.directory.path, is_new_run=is_new_run)
        if checkpoint is not None:
            return self._resume(checkpoint)
        if self.run.config.start_from is not None:
            return self._fork(self.run.config.start_from)
        check_new_run(self.run)
        if self.directory.record:
            self.progress.say(f"{self.run.config.run_dir} ended before its first checkpoint. Starting from step 0.")
        if self._writes:
            self._begin_writing(-1, self._record_of_unsaved(None, []))
        return Opened(self.signature, self._retention([]))

    @property
    def _writes(self) -> bool:
        return self.run.communicator.rank == 0

    def _latest(self) -> dict[str, Any] | None:
        """The newest checkpoint, which rank 0 sends to the others, since their machines need not see its directory."""
        communicator = self.run.communicator
        newest = communicator.all_gather_object(max(self.directory.steps(), default=-1))
        if max(newest) > newest[0]:
            raise ResumeError(
                f"rank {newest.index(max(newest))} finds step-{max(newest):08d}.pt in {self.run.config.run_dir}, and "
                "rank 0, which keeps the run, does not. Put run_dir where all machines share it, or copy it to that "
                "of rank 0."
            )
        return communicator.broadcast(self.directory.latest() if self._writes else None)

    def _resume(self, checkpoint: dict[str, Any]) -> Opened:
        run, directory = self.run, self.directory
        if not self.seed_is_declared:
            self.signature["seed"] = checkpoint["experiment"]["seed"]
        saved_batch, parent = checkpoint["position"]["batch"], checkpoint.get("parent")
        changes = resume(run, self.signature, checkpoint)
        self.progress.say(resume_line(run, changes, saved_batch, checkpoint["environment"], self.environment))
        retention = self._retention(checkpoint.get("milestones", [])).with_saved(directory.steps())
        if self._writes:
            warn_if_other_parent(run, parent)
            record = summary_of(run)  # a kill may have come between the checkpoint and run.json
            if not (run.is_over and directory.record):
                record |= self._record_of_start(parent)
            if changes and not run.is_over:
                record["changes"] = [*directory.record.get("changes", []), *self._recorded(changes)]
            self._begin_writing(run.position.step, record, keeps_encoding=run.is_over and bool(changes))
            self._warn_of_lost_lines(checkpoint.get("log_reaches", max(run.history["step"], default=0)))
            self._warn_of_deletions(retention)
        if run.is_over:  # nothing will be trained, so the signature stays that of what made the run
            return Opened(checkpoint["experiment"], retention, parent)
        return Opened(self.signature, retention, parent, is_unsaved=bool(changes))

    def _fork(self, fork: Fork) -> Opened:
        """A fork saves its start as a milestone, so that it can be resumed and replayed without its parent."""
        run = self.run
        forked = start_fork(run, fork, self.signature, self.seed_is_declared)
        self.progress.say(str(forked))
        if self._writes:
            record = self._record_of_unsaved(forked.parent, forked.changes)
            self._begin_writing(run.position.step or -1, record, forked.log)
        can_save = not any(map(torch.nn.parameter.is_lazy, run.state.model.state_dict().values()))
        retention = self._retention([run.position.step])
        return Opened(self.signature, retention, forked.parent, is_unsaved=can_save, saves_at_once=can_save)

    def _retention(self, milestones: list[int]) -> Retention:
        return Retention(self.run.config.keep_checkpoints, frozenset(milestones), self.run.config.keep_every)

    def _record_of_start(self, parent: dict[str, Any] | None) -> dict[str, Any]:
        run = self.run
        record = {"status": "running", "config": run.config.config, **self.environment, "git": git_state()}
        record["seed"] = run.seeds.run
        rare = {"stage": run.seeds.stage, "parent": parent, "failed_step": None}
        return record | {name: value for name, value in rare.items() if value or name in self.directory.record}

    def _record_of_unsaved(self, parent: dict[str, Any] | None, changes: list[Change]) -> dict[str, Any]:
        """The start of a run that has no checkpoint. It takes back what an earlier attempt has written."""
        record, before = self._record_of_start(parent), self.directory.record
        if before.get("step") is not None:
            record |= summary_of(self.run) | {"step": None, "saved_step": None}
        if changes or "changes" in before:
            record["changes"] = self._recorded(changes)
        return record

    def _recorded(self, changes: list[Change]) -> list[dict[str, Any]]:
        return [{"step": self.run.position.step, **change._asdict()} for change in changes]

    def _begin_writing(
        self, last_step: int, record: Mapping[str, Any], parent_log: Path | None = None, *, keeps_encoding: bool = False
    ) -> None:
        """Make the directory's files those of the run as it is now, with nothing from after `last_step`."""
        run, directory, best = self.run, self.directory, self.run.best_file()
        # A best.pt without its checkpoint is left by `record_unsaved`, or by a fork that was killed as it began.
        if best is None and (directory.record.get("step") != directory.saved_step or not directory.steps()):
            directory.remove_best()
        if not run.is_over:  # it trains on, so those weights are out of date
            directory.remove_final()
            if run.saves_shards:  # and it will not replace a best.pt from before it did
                directory.remove_best()
        directory.begin(last_step, record, parent_log)
        drop_media_after(directory.path, last_step)
        if best is not None and not directory.holds_best(best):
            directory.save_best(best)
        if run.config.train.encoding is not None and not keeps_encoding:
            directory.save_json(encoding.FILE, run.config.train.encoding)

    def _warn_of_lost_lines(self, expected: int) -> None:
        if (found := self.directory.logged_step) < expected:
            warn(
                "log-cut",
                f"metrics.jsonl in {self.run.config.run_dir} has lost its lines from step {found + 1} to {expected}, "
                "so the report lacks them. Training and the history are not affected.",
            )

    def _warn_of_deletions(self, retention: Retention) -> None:
        steps = self.directory.outdated(retention)
        if len(steps) > 1 and not self.run.is_over:  # a kill in a save can leave one too many
            warn(
                "checkpoints-deleted",
                f"{self.run.config.run_dir} has {len(steps)} more checkpoints than keep_checkpoints="
                f"{retention.newest}, and the next save deletes them: steps {steps[0]} to {steps[-1]}. To keep them, "
                "kill this run now, and raise keep_checkpoints or set keep_every.",
            )


def check_new_run(run: RunState) -> None:
    for phase in run.state.phases:
        check_schedule_length(phase, run.length)
