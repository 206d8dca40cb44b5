"""Resuming a run from its directory, and saving it there in the background.

What a checkpoint holds is in `run_state.py`, and when one is saved in `hooks/saving.py`. The file format, the rule for
which are kept and the directory itself are in `treadle.runs`.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from treadle.core.errors import CheckpointError, ResumeError, warnings_kept_in
from treadle.data import encoding
from treadle.distributed.sharding import gathered
from treadle.runs.async_writer import AsyncWriter
from treadle.runs.directory import RunDirectory
from treadle.runs.environment import environment, git_state
from treadle.runs.experiment import Change
from treadle.runs.media import Media, drop_media_after, media_files, save_media
from treadle.runs.portable import portable
from treadle.runs.progress import Progress
from treadle.runs.retention import Retention
from treadle.training.checkpointing.final_weights import changed_weights_saved
from treadle.training.checkpointing.resume import resume
from treadle.training.checkpointing.run_state import RunState, resume_line, summary_of
from treadle.training.checkpointing.signature import signature_of
from treadle.training.mistakes.rates import check_schedule_length

_BETWEEN_REPORTS = 30.0  # seconds, while a run is under way


class Checkpointer:
    """Keeps a run in a directory. All ranks take part in a save, and only rank 0 touches the files."""

    can_resume = True

    def __init__(self, run: RunState, directory: RunDirectory) -> None:
        self._run, self._directory, self._communicator = run, directory, run.communicator
        self._writes = run.communicator.rank == 0
        self._writer = AsyncWriter()
        self._signature = self._communicator.broadcast(signature_of(run))
        self._environment = environment(run.state.device)
        self._warnings: dict[str, str] = {}
        self._save_due = math.inf
        self._report_due = time.perf_counter() + _BETWEEN_REPORTS
        self._saved_at: object = None
        self._saved_best: object = None
        self._has_unreported = False  # whether anything has been logged since `finish` wrote the report
        # Refuse now, and not at the first save, any state that a checkpoint cannot hold.
        portable({**run.state.state_dict(), "callbacks": run.callbacks.state_dict()}, move=None)
        run.step_states()

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        """A context in which the directory is locked, and the run that was there, if any, has been loaded."""
        with self._directory.owned() if self._writes else contextlib.nullcontext(), warnings_kept_in(self._warnings):
            self._open(progress, seed_is_declared)
            self._warnings |= self._directory.record.get("warnings") or {}
            try:
                yield
            except BaseException as error:
                with contextlib.suppress(CheckpointError):  # the first failure is the one to report
                    self._writer.wait()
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

    def save(self) -> None:
        """Start to write a checkpoint, unless the last one is up to date."""
        run, position = self._run, self._run.position
        if self._saved_at == self._place() or position.step == position.batch == position.epoch == 0:
            return
        with run.meter.paused():
            run.guard.check_weights(position.step)
            self.wait()  # its sync also tells the other ranks if this one's weights are not finite
            copies: set[int] = set()
            checkpoint = gathered(run.state_dict(), keep=self._writes, copies=copies)
            if self._writes:
                checkpoint |= {"experiment": self._signature, "environment": self._environment}
                self._start_writing(checkpoint, copies)
        self._saved_at = self._place()
        self._save_due = time.perf_counter() + run.config.save_seconds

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
                self._save_best(self._run.best_model)

    def _start_writing(self, checkpoint: dict[str, Any], copies: set[int]) -> None:
        step, best = self._run.position.step, self._run.best_model
        summary = summary_of(self._run) | {"warnings": dict(self._warnings)}
        retention = Retention(self._run.config.keep_checkpoints)
        # The best model is a copy already.
        checkpoint = self._writer.snapshot(checkpoint | {"best": None}, copies) | {"best": checkpoint["best"]}

        def write() -> None:
            if best is not None:
                _share_equal_weights(best["model"], checkpoint["model"])
            self._directory.save(step, checkpoint, retention)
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

    def _open(self, progress: Progress, seed_is_declared: bool) -> None:
        run, changes = self._run, list[Change]()
        checkpoint = self._latest()
        if checkpoint is None:
            _check_new_run(run)
            if self._directory.record:
                progress.say(f"{run.config.run_dir} ended before its first checkpoint. Starting from step 0.")
        else:
            if not seed_is_declared:
                self._signature["seed"] = checkpoint["experiment"]["seed"]
            saved_batch = checkpoint["position"]["batch"]
            changes = resume(run, self._signature, checkpoint)
            progress.say(resume_line(run, changes, saved_batch, checkpoint["environment"], self._environment))
            self._saved_at = None if changes and not run.is_over else self._place()
            if run.is_over:  # nothing will be trained, so the signature stays that of what made the run
                self._signature = checkpoint["experiment"]
        if self._writes:
            self._begin_writing(changes, is_resumed=checkpoint is not None)
        self._save_due = time.perf_counter() + run.config.save_seconds

    def _latest(self) -> dict[str, Any] | None:
        """The newest checkpoint, which rank 0 sends to the others, since their machines need not see its directory."""
        newest = self._communicator.all_gather_object(max(self._directory.steps(), default=-1))
        if max(newest) > newest[0]:
            raise ResumeError(
                f"rank {newest.index(max(newest))} finds step-{max(newest):08d}.pt in {self._run.config.run_dir}, and "
                "rank 0, which keeps the run, does not. Put run_dir where all machines share it, or copy it to that "
                "of rank 0."
            )
        return self._communicator.broadcast(self._directory.latest() if self._writes else None)

    def _begin_writing(self, changes: list[Change], *, is_resumed: bool) -> None:
        run, directory, best = self._run, self._directory, self._run.best_model
        record = {"status": "running", "config": run.config.config, **self._environment, "git": git_state()}
        record |= {"seed": run.seeds.run, **(summary_of(run) if is_resumed else {})}
        if is_resumed and run.is_over:
            record = {} if directory.record else record
        elif changes:
            accepted = [{"step": run.position.step, **change._asdict()} for change in changes]
            record["changes"] = [*directory.record.get("changes", []), *accepted]
        if directory.record.get("step") != directory.saved_step:  # take back what `record_unsaved` wrote
            record |= summary_of(run) | dict.fromkeys(["step", "saved_step"], run.position.step if is_resumed else None)
            if best is None:
                directory.remove_best()
        if not run.is_over:  # it trains on, so those weights are out of date
            directory.remove_final()
        last_step = run.position.step if is_resumed else -1
        directory.begin(last_step, record)
        drop_media_after(directory.path, last_step)
        if best is not None and directory.holds_best(best["step"], best["score"]):
            self._saved_best = best
        self._save_best(best)
        if run.config.train.encoding is not None and not (run.is_over and changes):
            directory.save_json(encoding.FILE, run.config.train.encoding)

    def _save_best(self, best: dict[str, Any] | None) -> None:
        if best is not None and best is not self._saved_best:
            self._directory.save_best(best)
            self._saved_best = best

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
        _check_new_run(self._run)
        yield

    def is_overdue(self) -> bool:
        return False

    def logged_at(self, step: int) -> set[str]:
        return set()

    def log(self, line: Mapping[str, Any]) -> None: ...

    def save_media(self, step: int, name: str, media: Media) -> None: ...

    def save(self) -> None: ...

    def raise_if_failed(self) -> None: ...

    def wait(self) -> None: ...

    def finish(self, status: str) -> None: ...

    def record_unsaved(self) -> None: ...


def checkpointer_for(run: RunState) -> Checkpointer:
    if run.config.run_dir is None:
        return NoCheckpointer(run)
    return Checkpointer(run, run.config.run_dir.to_write())


def _check_new_run(run: RunState) -> None:
    for phase in run.state.phases:
        check_schedule_length(phase, run.length)


def _share_equal_weights(best: Mapping[str, Any], last: dict[str, Any]) -> None:
    """Make the last weights refer to the best ones where they are equal, as frozen ones are, to write them once."""
    for name, weight in last.items():
        other = best.get(name)
        are_dense = type(weight) is type(other) is torch.Tensor and weight.layout == torch.strided
        if are_dense and _same_bits(weight, other):
            last[name] = other


def _same_bits(a: torch.Tensor, b: Any) -> bool:
    """Stricter than `torch.equal`, which takes -0.0 for 0.0."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (a, b)))
