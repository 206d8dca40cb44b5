"""Keeping a run in its directory: continuing what is there, and saving as it goes."""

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
from treadle.runs.experiment import Change, flattened
from treadle.runs.portable import portable
from treadle.runs.progress import Progress
from treadle.training.checkpointing.resume import check_schedules, resume
from treadle.training.checkpointing.run_state import Run
from treadle.training.checkpointing.signature import describe

_BETWEEN_REPORTS = 30.0  # seconds, while a run is under way


class Checkpointer:
    """Keeps nothing, for a run without a directory."""

    can_resume = False
    due = math.inf  # when, by the clock, the next save is

    def __init__(self, run: Run) -> None:
        self.run = run

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        """Load the run that is there, if any, and be ready to write."""
        check_schedules(self.run)
        yield

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to the log."""

    def save(self) -> None:
        """Start to write a checkpoint, unless the last one is up to date."""

    def check(self) -> None:
        """Raise if a save has failed in the background."""

    def wait(self) -> None:
        """Until the last save is durable."""

    def finish(self, status: str) -> None:
        """Record how the run ended."""


class DirectoryCheckpointer(Checkpointer):
    """Keeps a run in `run_dir`. Of several ranks, all take part in a save, and the first alone touches the files."""

    can_resume = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.plan.run_dir is not None
        self.directory = RunDirectory(run.plan.run_dir.absolute(), run.plan.keep_checkpoints)
        self._ranks, self._saver = run.learner.ranks, AsyncWriter()
        self._description = self._ranks.broadcast(describe(run))
        self._environment = environment(run.learner.device)
        self._warnings: dict[str, str] = {}
        self._report_due = time.perf_counter() + _BETWEEN_REPORTS
        self._saved_at: object = None
        self._saved_best: object = None
        portable({**run.learner.state_dict(), "callbacks": run.callbacks.state_dict()}, move=None)

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        with contextlib.nullcontext() if self._ranks.rank else self.directory.owned(), warnings_kept_in(self._warnings):
            self._open(progress, seed_is_declared)
            self._warnings |= self.directory.record.get("warnings") or {}
            try:
                yield
            except BaseException as error:
                with contextlib.suppress(CheckpointError):  # the first failure is the one to report
                    self._saver.wait()
                self.finish("failed" if isinstance(error, Exception) else "interrupted")
                raise
            finally:
                self._saver.close()

    def log(self, record: Mapping[str, Any]) -> None:
        if not self._ranks.rank:
            self.directory.log(record)

    def save(self) -> None:
        run = self.run
        if self._saved_at == self._place() or run.position.step == run.position.batch == run.position.epoch == 0:
            return
        with run.meter.paused():
            run.check_weights()
            self.wait()  # which is also where ranks learn of weights that are spoilt on one alone
            state = gathered(run.state_dict(), keep=not self._ranks.rank, made=(copies := set[int]()))
            if not self._ranks.rank:
                self._start_writing(state | {"experiment": self._description, "environment": self._environment}, copies)
        self._saved_at, self.due = self._place(), time.perf_counter() + run.plan.save_seconds

    def check(self) -> None:
        if self._saver.failure is not None:
            self._saver.wait()

    def wait(self) -> None:
        self._saver.wait()
        self._ranks.all_gather()

    def finish(self, status: str) -> None:
        before = self.directory.record
        self._note({"status": status, "warnings": dict(self._warnings)})
        self.directory.write_report(if_missing=self.directory.record is before)

    def _start_writing(self, state: dict[str, Any], copies: set[int]) -> None:
        step, best, standing = self.run.position.step, self.run.best, self._standing()
        standing["warnings"] = dict(self._warnings)
        # The best model is a copy already.
        state = self._saver.snapshot(state | {"best": None}, copies) | {"best": state["best"]}

        def write() -> None:
            _share_unchanged(best, state)
            self.directory.save(step, state)
            self._save_best(best)  # second, so that best.pt is never ahead of the checkpoint that can remake it
            self._note(standing)
            if time.perf_counter() >= self._report_due:
                self.directory.write_report()
                self._report_due = time.perf_counter() + _BETWEEN_REPORTS

        self._saver.start(write)

    def _note(self, changes: Mapping[str, Any]) -> None:
        """Update run.json. It is for people, and not worth ending a run for, as when one has it open on Windows."""
        if not self._ranks.rank:
            with contextlib.suppress(CheckpointError):
                self.directory.update_record(changes)

    def _open(self, progress: Progress, seed_is_declared: bool) -> None:
        run, directory, changes = self.run, self.directory, list[Change]()
        state = self._latest()
        if state is None:
            check_schedules(run)
            if directory.record:
                progress.say(f"{run.plan.run_dir} ended before its first checkpoint. Starting from step 0.")
        else:
            if not seed_is_declared:
                self._description["seed"] = state["experiment"]["seed"]
            changes = resume(run, self._description, state)
            progress.say(self._greeting(changes, state["environment"]))
            self._saved_at = None if changes and not run.is_over else self._place()
            if run.is_over:  # nothing will be trained, so the record stays that of what made the run
                self._description = state["experiment"]
        if not self._ranks.rank:
            self._begin(changes, is_resumed=state is not None)
        self.due = time.perf_counter() + run.plan.save_seconds

    def _latest(self) -> dict[str, Any] | None:
        """Rank 0's checkpoint. The other machines need not see its directory."""
        newest = self._ranks.all_gather_object(self.directory.newest())
        if max(newest) > newest[0]:
            raise ResumeError(
                f"rank {newest.index(max(newest))} finds {max(newest)} in {self.run.plan.run_dir}, and rank 0, which "
                "keeps the run, does not. Put run_dir where all machines share it, or copy it to that of rank 0."
            )
        return self._ranks.broadcast(None if self._ranks.rank else self.directory.latest())

    def _begin(self, changes: list[Change], *, is_resumed: bool) -> None:
        run, directory = self.run, self.directory
        record = {"status": "running", "config": run.plan.config, **self._environment, "git": git_state()}
        record |= {"seed": run.seeds.run, **(self._standing() if is_resumed else {})}
        if is_resumed and run.is_over:
            record = {} if directory.record else record
        elif changes:
            accepted = [{"step": run.position.step, **change._asdict()} for change in changes]
            record["changes"] = [*directory.record.get("changes", []), *accepted]
        directory.begin(run.position.step if is_resumed else -1, record)
        if run.best is not None and directory.holds_best(run.best["step"], run.best["score"]):
            self._saved_best = run.best
        self._save_best(run.best)
        if run.plan.train.encoding is not None and not (run.is_over and changes):
            directory.save_json(encoding.FILE, run.plan.train.encoding)

    def _greeting(self, changes: list[Change], before: Mapping[str, Any]) -> str:
        run, path = self.run, self.run.plan.run_dir
        place = f"step {run.position.step}, after {run.position.epoch} epoch{'s' * (run.position.epoch != 1)}"
        if run.stopped_early:
            return f"{path} stopped early at {place}: nothing to train. For a new run, use another directory."
        if run.is_over:
            return f"{path} finished at {place}: nothing to train. Ask for more, or use another directory."
        line = f"Resuming {path} from {place}."
        if changes:
            line += f" Accepted changes: {', '.join(change.name for change in changes)}."
        old, new = flattened(before), flattened(self._environment)
        if moved := [f"{k.rpartition('.')[2]} was {old[k]}" for k in new if old.get(k, new[k]) != new[k]]:
            line += f" Rounding may differ: {', '.join(moved)}."
        return line

    def _save_best(self, best: dict[str, Any] | None) -> None:
        if best is not None and best is not self._saved_best:
            self.directory.save_best(best)
            self._saved_best = best

    def _standing(self) -> dict[str, Any]:
        at, best = self.run.position, self.run.best
        summary = best and {key: best.get(key) for key in ("monitor", "mode", "score", "epoch", "step")}
        last = {name: column[-1] for name, column in self.run.history.items() if name.startswith(("train_", "valid_"))}
        return {
            "last": {name: value for name, value in last.items() if value is not None and math.isfinite(value)},
            "step": at.step,
            "epoch": at.epoch,
            "skipped": at.skipped,
            "best": summary,
            "analysis": best and best.get("analysis"),
        }

    def _place(self) -> object:
        return tuple(vars(self.run.position).values()), len(self.run.history.get("step", ()))


def keeper_for(run: Run) -> Checkpointer:
    return Checkpointer(run) if run.plan.run_dir is None else DirectoryCheckpointer(run)


def _share_unchanged(best: Mapping[str, Any] | None, state: dict[str, Any]) -> None:
    """Write a weight once if the best model and the last agree on it, as they do where it is frozen."""
    if best is None:
        return
    for name, live in state["model"].items():
        kept = best["model"].get(name)
        if type(live) is type(kept) is torch.Tensor and live.layout == torch.strided and live.dtype == kept.dtype:
            state["model"][name] = kept if _same_bits(live, kept) else live


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Stricter than `torch.equal`, which takes -0.0 for 0.0."""
    return a.shape == b.shape and torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (a, b)))
