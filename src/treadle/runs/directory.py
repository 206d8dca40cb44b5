"""The run directory: its lock, its files, and which checkpoint to resume from."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, ResumeError, warn
from treadle.runs.checkpoint import FORMAT, DamagedFile, has_checksum, read_checkpoint, write_checkpoint
from treadle.runs.files import remove_unfinished, replacing, writing
from treadle.runs.log import MetricsLog
from treadle.runs.report import page
from treadle.runs.retention import Retention
from treadle.runs.shards.folders import remove_folders, remove_unnamed, set_aside
from treadle.runs.shards.reading import with_stored_tensors
from treadle.runs.stored import StoredRun, read_run

FINAL = "final.pt"  # the weights that a callback set in `on_end`

_MAX_LISTED = 12
_CHECKPOINT_NAME = re.compile(r"step-(\d{8}|[1-9]\d{8,})\.pt")


class RunDirectory:
    """The files of one run. Nothing in it changes before `begin`, so a refused resume leaves no trace."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record: dict[str, Any] = {}  # run.json
        self._folder = path / "checkpoints"
        self._damaged: list[Path] = []
        self._log: MetricsLog | None = None

    def __str__(self) -> str:
        """The run's name in messages."""
        return str(self.path)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Lock the directory against other processes. The operating system releases the lock if this one dies."""
        import filelock

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock")
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ResumeError(_in_use(self.path)) from None
        except OSError as error:
            raise ConfigError(
                f"run_dir {self.path} cannot be used: {error.strerror}. Choose a folder that you can write to."
            ) from error
        try:
            yield
        finally:
            if self._log is not None:
                self._log.close()
            lock.release()

    @property
    def saved_step(self) -> Any:
        """The step of the last checkpoint, according to `run.json`, whose "step" may be later after a failure."""
        return self.record.get("saved_step", self.record.get("step"))

    def latest(self) -> dict[str, Any] | None:
        """Load the newest intact checkpoint. Returns None if the run has never saved one."""
        stored = read_run(self.path)  # resuming needs only a checkpoint, and rewrites a damaged run.json
        self.record = _mended(stored.record) if stored and "versions" in stored.record else {}
        problems: list[str] = []
        for step in reversed(self.steps()):
            path = self._path_of(step)
            try:
                state = self._read(step)
            except DamagedFile as error:
                problems.append(str(error))
                self._damaged.append(path)
                continue
            if problems:
                warn("damaged-checkpoint", f"{'; '.join(problems)}. Continuing from {path}.")
            return state
        if problems or self.saved_step is not None:
            raise CheckpointError(
                f"{self} holds a run but no checkpoint to continue from: "
                f"{'; '.join(problems) or f'{self}/checkpoints is missing or empty'}. Restore one from a backup, "
                "or start over in another run_dir."
            )
        self._refuse_foreign_files()
        return None

    def checkpoint(self, step: int) -> dict[str, Any]:
        """Load the checkpoint of a step, or say which steps have one."""
        if step not in (steps := self.steps()):
            nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:_MAX_LISTED])
            kept = f"The nearest are of steps {', '.join(map(str, nearest))}" if steps else "It has none yet"
            raise CheckpointError(
                f"{self} has no checkpoint of step {step}. {kept}. To keep more, pass keep_every= to fit."
            )
        return self._read(step)

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, in order."""
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        return sorted(int(match[1]) for name in names if (match := _CHECKPOINT_NAME.fullmatch(name)))

    def file(self, name: str) -> Path | None:
        """Returns the path at which to read one of the run's files, or None if the run does not have it."""
        return self.path / name if (self.path / name).is_file() else None

    def begin(self, logged_step: int, record: Mapping[str, Any], parent_log: Path | None = None) -> None:
        """Clean up after any crash, write `run.json`, and open the log to continue after `logged_step`.

        A fork's log begins as a copy of `parent_log`.
        """
        page.prepare(self.path)  # not in the save thread: a worker forked during an import inherits its lock
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            remove_unfinished(self.path)
            remove_unfinished(self._folder)
            for path in self._damaged:
                set_aside(path)
            remove_unnamed(self._folder)
        self.update_record({"format": FORMAT, "started": self.record.get("started", _now()), **record})
        if parent_log is not None:
            with replacing(self.path / "metrics.jsonl") as copy, parent_log.open("rb") as original:
                shutil.copyfileobj(original, copy)
        self._log = MetricsLog(self.path / "metrics.jsonl", logged_step)

    def update_record(self, changes: Mapping[str, Any]) -> None:
        """Change entries of `run.json`."""
        if all(key in self.record and self.record[key] == value for key, value in changes.items()):
            return
        record = {**self.record, **changes, "updated": _now()}
        # Only the first write, which marks the directory as a run's, needs fsync. A checkpoint has the rest.
        with replacing(self.path / "run.json", durably=not self.record) as file:
            file.write(json.dumps(record, indent=2, allow_nan=False).encode() + b"\n")
        self.record = record

    def save_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write a file beside the checkpoints, unless it already has this content."""
        text = json.dumps(content, indent=2).encode() + b"\n"
        with contextlib.suppress(OSError):
            if (self.path / name).read_bytes() == text:
                return
        with replacing(self.path / name) as file:
            file.write(text)

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl`."""
        assert self._log is not None
        self._log.write(record)

    @property
    def logged_step(self) -> int:
        """The step of the log's last line, or 0."""
        assert self._log is not None
        return self._log.last_step

    def columns_logged_at(self, step: int) -> set[str]:
        assert self._log is not None
        return self._log.columns_at(step)

    def save(self, step: int, state: Mapping[str, Any], retention: Retention) -> None:
        """Write a checkpoint, and only then delete old ones."""
        assert self._log is not None
        self._log.sync()
        write_checkpoint(self._path_of(step), state)
        remove_folders(self._path_of(step), state)
        for old in self.outdated(retention):
            with contextlib.suppress(OSError):  # Windows refuses while another program has it open
                self._path_of(old).unlink()
                remove_folders(self._path_of(old))

    def outdated(self, retention: Retention) -> list[int]:
        """Returns the steps to delete. Files that Treadle did not write are neither counted nor deleted."""
        return retention.to_delete([step for step in self.steps() if has_checksum(self._path_of(step))])

    def save_best(self, best: Mapping[str, Any]) -> None:
        """Write `best.pt`."""
        write_checkpoint(self.path / "best.pt", best)

    def remove_best(self) -> None:
        with writing(self.path / "best.pt"):
            (self.path / "best.pt").unlink(missing_ok=True)

    def save_final(self, final: Mapping[str, Any]) -> None:
        write_checkpoint(self.path / FINAL, final)

    def remove_final(self) -> None:
        with writing(self.path / FINAL):
            (self.path / FINAL).unlink(missing_ok=True)

    def holds_best(self, best: Mapping[str, Any]) -> bool:
        """Returns True if `best.pt` is intact, and has the step and score of `best`, with the same left out."""
        try:
            held = read_checkpoint(self.path / "best.pt")
        except CheckpointError:
            return False
        return best_key(held) == best_key(best)

    def write_report(self, *, if_missing: bool = False) -> None:
        """Write `report.html`. A failure to write is ignored, since the report is not worth ending a run for."""
        path = self.path / page.FILE
        with contextlib.suppress(CheckpointError):
            if self.record and not (if_missing and path.exists()):
                page.write_page([self._as_stored()], path)

    def _as_stored(self) -> StoredRun:
        return StoredRun(self.path, self.record, is_open=True)

    def _path_of(self, step: int) -> Path:
        return self._folder / f"step-{step:08d}.pt"

    def _read(self, step: int) -> dict[str, Any]:
        state = read_checkpoint(self._path_of(step))
        if "position" not in state:
            raise DamagedFile(f"{self._path_of(step)} holds no run to continue")
        return with_stored_tensors(state, self._path_of(step))

    def _refuse_foreign_files(self) -> None:
        names = ("run.json", "metrics.jsonl", "best.pt", "encoding.json")
        found = [name for name in names if (self.path / name).exists()]
        if found and not self.record:
            raise ConfigError(
                f"run_dir {self} holds no Treadle run, but has {' and '.join(found)}, which a new run "
                "would overwrite. Choose another run_dir, or move the files."
            )


def best_key(best: Mapping[str, Any]) -> object:
    """A value that differs whenever `best.pt` must be written again."""
    return best.get("step"), best.get("score"), best.get("left_out")


def _in_use(path: Path) -> str:
    message = f"{path} is in use by another run. Wait for it, stop it, or choose another run_dir."
    with contextlib.suppress(OSError):
        if (path / ".lock").stat().st_size:  # where there is no flock, filelock writes the owner into the file
            message += (
                " Its file system has no locks, so a run that was killed on another machine looks the same. "
                f"If that run has ended, delete {path / '.lock'}."
            )
    return message


def _mended(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run.json without those entries to build on that an edit has given another type."""
    kinds = {"warnings": dict, "changes": list, "parent": dict}
    return {name: value for name, value in record.items() if isinstance(value, kinds.get(name, object))}


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
