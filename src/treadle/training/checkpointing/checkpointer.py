"""Saving a run in its directory, in the background.

How it is loaded is in `opening.py`, what a checkpoint holds in `run_state.py`, and when one is saved in
`hooks/saving.py`. The file format, the rule for which are kept and the directory itself are in `treadle.runs`.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from treadle.core.errors import CheckpointError, NonFiniteError, warnings_kept_in
from treadle.runs.async_writer import AsyncWriter
from treadle.runs.directory import RunDirectory, best_key
from treadle.runs.environment import environment
from treadle.runs.media import Media, media_files, save_media
from treadle.runs.portable import portable
from treadle.runs.progress import Progress
from treadle.runs.retention import Retention
from treadle.training.checkpointing.final_weights import changed_weights_saved
from treadle.training.checkpointing.forking import start_fork
from treadle.training.checkpointing.opening import Opened, Opener, check_new_run
from treadle.training.checkpointing.run_state import RunState, summary_of
from treadle.training.checkpointing.signature import signature_of
from treadle.training.checkpointing.staging import GatheredSaves, ShardedSaves

_BETWEEN_REPORTS = 30.0  # seconds, while a run is under way


class Checkpointer:
    """Keeps a run in a directory. All ranks take part in a save, and only rank 0 touches files other than shards."""

    can_resume = True

    def __init__(self, run: RunState, directory: RunDirectory) -> None:
        self._run, self._directory, self._communicator = run, directory, run.communicator
        self._writes = run.communicator.rank == 0
        self._writer = AsyncWriter()
        self._saves = (
            ShardedSaves(directory.path / "checkpoints", run.communicator)
            if run.saves_shards
            else GatheredSaves(run.communicator)
        )
        if run.saves_shards and run.best is not None:  # the save that follows a new best would wait anyway
            run.best.before_replacing(self._writer.join)
        self._signature = self._communicator.broadcast(signature_of(run))
        self._environment = environment(run.state.device)
        self._warnings: dict[str, str] = {}
        self._save_due = math.inf
        self._report_due = time.perf_counter() + _BETWEEN_REPORTS
        self._saved_time = -math.inf
        self._saved_at: object = None
        self._saved_best: object = None
        self._retention = Retention(run.config.keep_checkpoints)
        self._parent: dict[str, Any] | None = None  # if the run is a fork
        self._has_unreported = False  # whether anything has been logged since `finish` wrote the report
        # Refuse now, and not at the first save, any state that a checkpoint cannot hold.
        portable({**run.state.state_dict(), "callbacks": run.callbacks.state_dict()}, move=None)
        run.step_states()

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        """A context in which the directory is locked, and the run that was there, if any, has been loaded."""
        owned = self._directory.owned() if self._writes else contextlib.nullcontext()
        with owned, self._saves.opened(), warnings_kept_in(self._warnings):
            opened = self._open(progress, seed_is_declared)
            self._warnings |= self._directory.record.get("warnings") or {}
            try:
                if opened.saves_at_once:
                    self.save()
                yield
            except BaseException as error:
                with contextlib.suppress(CheckpointError):  # the first failure is the one to report
                    self._writer.wait()
                if isinstance(error, NonFiniteError):
                    self._update_record({"failed_step": getattr(error, "step", None)})
                self.finish("failed" if isinstance(error, Exception) else "interrupted")
                raise
            finally:
                self._writer.close()

    def log(self, line: Mapping[str, Any]) -> None:
        """Add a line to metrics.jsonl."""
        if self._writes:
            self._directory.log(line)
            self._has_unreported = True

    def save_media(self, step: int, name: str, media: Media) -> None:
        """Write a text or a picture under media/."""
        if self._writes:
            save_media(self._directory.path, step, name, media)
            self._has_unreported = True

    def logged_at(self, step: int) -> set[str]:
        """The names that an earlier call of `fit` logged at the step which this one resumes from."""
        if not self._writes:
            return set()
        media = {file.name for file in media_files(self._directory.path) if file.step == step}
        return media | self._directory.columns_logged_at(step)

    def is_overdue(self) -> bool:
        """Whether the duration in `save_every` has passed since the last save, by this rank's clock."""
        return time.perf_counter() >= self._save_due

    def save_within(self, seconds: float) -> None:
        """Make a save overdue once the last is so many seconds old."""
        self._save_due = min(self._save_due, self._saved_time + seconds)

    def save(self) -> None:
        """Start to write a checkpoint, unless the last one is up to date."""
        run, position = self._run, self._run.position
        if self._saved_at == self._place():
            return
        with run.meter.paused():
            run.guard.check_weights(position.step)
            self.wait()  # its sync also tells the other ranks if this one's weights are not finite
            run.frozen.update(run.best_model)
            self._start_writing(run.frozen.without(run.state_dict()))
        self._saved_at = self._place()
        self._saved_time = time.perf_counter()
        self._save_due = self._saved_time + run.config.save_seconds

    def raise_if_failed(self) -> None:
        """Raise the error of a save that has failed in the background."""
        if self._writer.failure is not None:
            self._writer.wait()

    def wait(self) -> None:
        """Wait, on all ranks, until the last save is durable."""
        self._writer.wait()
        self._communicator.barrier()

    def finish(self, status: str) -> None:
        """Record how the run ended, and write its report."""
        before = self._directory.record
        self._update_record({"status": status, "warnings": dict(self._warnings)})
        self._directory.write_report(if_missing=self._directory.record is before and not self._has_unreported)
        self._has_unreported = False

    def final_weights_saved(self) -> contextlib.AbstractContextManager[None]:
        """The context of `on_end`, which may change the model's weights."""
        return changed_weights_saved(self._run, self._directory)

    def record_unsaved(self) -> None:
        """Put the last validation in run.json and best.pt, though a callback has raised before it could be saved.

        That is how a hyperparameter search prunes a trial. A checkpoint would be wrong, as the callbacks have not all
        been called: a resumed run goes back to the last one, and makes this validation again.
        """
        if self._writes:
            with contextlib.suppress(CheckpointError):  # the first failure is the one to report
                self._writer.wait()
                self._directory.update_record(summary_of(self._run) | {"saved_step": self._directory.saved_step})
                self._save_best(self._run.best_file(verify=True))

    def _start_writing(self, checkpoint: dict[str, Any]) -> None:
        step, best = self._run.position.step, self._run.best_file()
        summary = summary_of(self._run) | {"warnings": dict(self._warnings)}
        retention = self._retention = self._retention.with_saved([step])
        checkpoint |= {"milestones": sorted(retention.milestones), "parent": self._parent}
        checkpoint |= {"experiment": self._signature, "environment": self._environment}
        if self._writes:
            checkpoint |= {"log_reaches": self._directory.logged_step}
        if self._run.config.save_sharded:
            checkpoint |= {"format": 3, "shards": None}
        if (staged := self._saves.stage(checkpoint, self._writer)) is None:
            return

        def write() -> None:
            content = staged()
            if not self._writes:
                return
            self._directory.save(step, content, retention)
            self._save_best(best)  # second, so that best.pt is never ahead of the checkpoint that can remake it
            self._update_record(summary)
            if time.perf_counter() >= self._report_due:
                self._directory.write_report()
                self._report_due = time.perf_counter() + _BETWEEN_REPORTS

        self._writer.start(write)

    def _update_record(self, changes: Mapping[str, Any]) -> None:
        """run.json is only for people, so a failure to write it, as when it is open on Windows, ends no run."""
        if self._writes:
            with contextlib.suppress(CheckpointError):
                self._directory.update_record(changes)

    def _open(self, progress: Progress, seed_is_declared: bool) -> Opened:
        run = self._run
        opened = Opener(run, self._directory, self._signature, self._environment, progress, seed_is_declared).open()
        self._signature, self._retention, self._parent = opened.signature, opened.retention, opened.parent
        self._saved_at = None if opened.is_unsaved else self._place()
        self._saved_best = best_key(run.best_file() or {})
        self._save_due = time.perf_counter() + run.config.save_seconds
        return opened

    def _save_best(self, best: dict[str, Any] | None) -> None:
        if best is not None and best_key(best) != self._saved_best:
            self._directory.save_best(best)
            self._saved_best = best_key(best)

    def _place(self) -> object:
        """A value that changes whenever there is something new to save."""
        return self._run.position.state_dict(), len(self._run.history.get("step", ()))


class NoCheckpointer(Checkpointer):
    """For a run without a directory. It saves nothing."""

    can_resume = False

    def __init__(self, run: RunState) -> None:
        self._run = run

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        run = self._run
        if run.config.start_from is None:
            check_new_run(run)
        else:
            signature = run.communicator.broadcast(signature_of(run))
            progress.say(str(start_fork(run, run.config.start_from, signature, seed_is_declared)))
        run.frozen.note_unsaved()
        try:
            yield
        finally:
            run.frozen.note_unsaved()  # again, for what callbacks have unfrozen

    def is_overdue(self) -> bool:
        return False

    def logged_at(self, step: int) -> set[str]:
        return set()

    def log(self, line: Mapping[str, Any]) -> None: ...

    def save_media(self, step: int, name: str, media: Media) -> None: ...

    def save_within(self, seconds: float) -> None: ...

    def save(self) -> None: ...

    def raise_if_failed(self) -> None: ...

    def wait(self) -> None: ...

    def finish(self, status: str) -> None: ...

    def record_unsaved(self) -> None: ...


def checkpointer_for(run: RunState) -> Checkpointer:
    if run.config.run_dir is None:
        return NoCheckpointer(run)
    return Checkpointer(run, run.config.run_dir.to_write())
