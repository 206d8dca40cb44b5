"""Keeping a run in its directory: continuing what is there, and saving as it goes."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from treadle.core.errors import CheckpointError
from treadle.data import encoding
from treadle.runs.directory import RunDirectory
from treadle.runs.environment import environment, git_state
from treadle.runs.experiment import Change, flattened
from treadle.runs.portable import portable
from treadle.runs.progress import Progress
from treadle.training.description import describe
from treadle.training.resume import check_schedule, resume
from treadle.training.run import Run


class Keeper:
    """Keeps nothing, for a run without a directory."""

    can_resume = False
    due = math.inf  # when, by the clock, the next save is

    def __init__(self, run: Run) -> None:
        self.run = run

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        """Load the run that is there, if any, and be ready to write."""
        check_schedule(self.run)
        yield

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to the log."""

    def save(self) -> None:
        """Write a checkpoint, unless the last one is up to date."""

    def finish(self, status: str) -> None:
        """Record how the run ended."""


class DirectoryKeeper(Keeper):
    """Keeps a run in `run_dir`."""

    can_resume = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.plan.run_dir is not None
        self.directory = RunDirectory(run.plan.run_dir.absolute(), run.plan.keep_checkpoints)
        self._description = describe(run)
        self._environment = environment(run.learner.device)
        self._saved_at: object = None
        self._saved_best: object = None
        portable({**run.learner.state_dict(), "callbacks": run.callbacks.state_dict()}, move=False)

    @contextlib.contextmanager
    def opened(self, progress: Progress, seed_is_declared: bool) -> Iterator[None]:
        with self.directory.owned():
            self._open(progress, seed_is_declared)
            try:
                yield
            except BaseException as error:
                self.finish("failed" if isinstance(error, Exception) else "interrupted")
                raise

    def log(self, record: Mapping[str, Any]) -> None:
        self.directory.log(record)

    def save(self) -> None:
        run = self.run
        if self._saved_at == self._place() or run.position.step == run.position.batch == run.position.epoch == 0:
            return
        with run.meter.paused():
            run.check_weights()
            state = run.state_dict() | {"experiment": self._description, "environment": self._environment}
            _share_unchanged(run.best, state)
            self.directory.save(run.position.step, state)
            self._save_best()  # second, so that best.pt is never ahead of the checkpoint that can remake it
            self._note(self._standing())
        self._saved_at, self.due = self._place(), time.perf_counter() + run.plan.save_seconds

    def finish(self, status: str) -> None:
        self._note({"status": status})

    def _note(self, changes: Mapping[str, Any]) -> None:
        """Update run.json. It is for people, and not worth ending a run for, as when one has it open on Windows."""
        with contextlib.suppress(CheckpointError):
            self.directory.update_record(changes)

    def _open(self, progress: Progress, seed_is_declared: bool) -> None:
        run, directory = self.run, self.directory
        state = directory.latest()
        record = {"status": "running", "config": run.plan.config, **self._environment, "git": git_state()}
        if state is None:
            check_schedule(run)
            if directory.record:
                progress.say(f"{run.plan.run_dir} ended before its first checkpoint. Starting from step 0.")
            directory.begin(-1, record | {"seed": run.seeds.run})
        else:
            if not seed_is_declared:
                self._description["seed"] = state["experiment"]["seed"]
            changes = resume(run, self._description, state)
            progress.say(self._greeting(changes, state["environment"]))
            record |= {"seed": run.seeds.run, **self._standing()}
            self._saved_at = self._place()
            if run.is_over:  # nothing will be trained, so the record stays that of what made the run
                self._description, record = state["experiment"], {} if directory.record else record
            elif changes:
                accepted = [{"step": run.position.step, **change._asdict()} for change in changes]
                record["changes"], self._saved_at = [*directory.record.get("changes", []), *accepted], None
            directory.begin(run.position.step, record)
        if run.best is not None and directory.holds_best(run.best["step"], run.best["score"]):
            self._saved_best = run.best
        self._save_best()
        if run.plan.train.encoding is not None and not (state is not None and run.is_over and changes):
            directory.save_json(encoding.FILE, run.plan.train.encoding)
        self.due = time.perf_counter() + run.plan.save_seconds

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

    def _save_best(self) -> None:
        if self.run.best is not None and self.run.best is not self._saved_best:
            self.directory.save_best(self.run.best)
            self._saved_best = self.run.best

    def _standing(self) -> dict[str, Any]:
        at, best = self.run.position, self.run.best
        summary = best and {key: best[key] for key in ("monitor", "score", "epoch", "step")}
        return {"step": at.step, "epoch": at.epoch, "skipped": at.skipped, "best": summary}

    def _place(self) -> object:
        return tuple(vars(self.run.position).values()), len(self.run.history.get("step", ()))


def keeper_for(run: Run) -> Keeper:
    return Keeper(run) if run.plan.run_dir is None else DirectoryKeeper(run)


def _share_unchanged(best: Mapping[str, Any] | None, state: dict[str, Any]) -> None:
    """Write a weight once if the best model and the last agree on it, as they do where it is frozen."""
    if best is None:
        return
    for name, live in state["model"].items():
        kept = best["model"].get(name)
        if type(live) is type(kept) is torch.Tensor and live.layout == torch.strided and live.dtype == kept.dtype:
            state["model"][name] = kept if _same_bits(live.cpu(), kept) else live


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Stricter than `torch.equal`, which takes -0.0 for 0.0."""
    return a.shape == b.shape and torch.equal(*(t.contiguous().view(-1).view(torch.uint8) for t in (a, b)))
