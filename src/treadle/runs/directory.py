"""The run directory: who owns it, what is in it, and which checkpoint to continue from."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, ResumeError, warn
from treadle.runs.checkpoint import FORMAT, DamagedFile, is_sealed, read_checkpoint, write_checkpoint
from treadle.runs.files import remove_unfinished, replacing, writing
from treadle.runs.log import MetricsLog

_CHECKPOINT_NAME = re.compile(r"step-(\d{8,})\.pt")


class RunDirectory:
    """The files of one run. Nothing in it changes before `begin`, so a refused resume leaves no trace."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self.keep = keep
        self.record: dict[str, Any] = {}  # run.json
        self._folder = path / "checkpoints"
        self._damaged: list[Path] = []
        self._log: MetricsLog | None = None

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the directory against other processes. The system lets go if this one dies."""
        import filelock

        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / ".lock")
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ResumeError(
                f"{self.path} is in use by another run. Wait for it, stop it, or choose another run_dir."
            ) from None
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

    def latest(self) -> dict[str, Any] | None:
        """The newest sound checkpoint, or None if the run has never saved one."""
        self.record = self._read_record()
        faults: list[str] = []
        for path in reversed(self._checkpoints()):
            try:
                state = read_checkpoint(path)
                if "position" not in state:
                    raise DamagedFile(f"{path} holds no run to continue")
            except DamagedFile as error:
                faults.append(str(error))
                self._damaged.append(path)
                continue
            if faults:
                warn("damaged-checkpoint", f"{'; '.join(faults)}. Continuing from {path}.")
            return state
        if faults or self.record.get("step") is not None:
            raise CheckpointError(
                f"{self.path} holds a run but no checkpoint to continue from: "
                f"{'; '.join(faults) or f'{self._folder} is missing or empty'}. Restore one from a backup, "
                "or start over in another run_dir."
            )
        self._refuse_others_files()
        return None

    def begin(self, logged_step: int, record: Mapping[str, Any]) -> None:
        """Clear up after any crash, and start writing."""
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            remove_unfinished(self.path)
            remove_unfinished(self._folder)
            for path in self._damaged:  # set aside, or pruning would keep them in place of sound ones
                path.replace(path.with_name(f"{path.name}.damaged"))
        self.update_record({"format": FORMAT, "started": self.record.get("started", _now()), **record})
        self._log = MetricsLog(self.path / "metrics.jsonl", logged_step)

    def update_record(self, changes: Mapping[str, Any]) -> None:
        """Change entries of `run.json`."""
        if all(key in self.record and self.record[key] == value for key, value in changes.items()):
            return
        record = {**self.record, **changes, "updated": _now()}
        # The first write marks the directory as a run's. A checkpoint can remake what later ones add.
        with replacing(self.path / "run.json", durably=not self.record) as file:
            file.write(json.dumps(record, indent=2, allow_nan=False).encode() + b"\n")
        self.record = record

    def save_json(self, name: str, content: Mapping[str, Any]) -> None:
        """Write a file beside the checkpoints, unless it is there already."""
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

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Write a checkpoint, and only then delete old ones."""
        assert self._log is not None
        self._log.sync()
        write_checkpoint(self._folder / f"step-{step:08d}.pt", state)
        for path in [path for path in self._checkpoints() if is_sealed(path)][: -self.keep]:
            with contextlib.suppress(OSError):  # Windows refuses while another program has it open
                path.unlink()

    def save_best(self, best: Mapping[str, Any]) -> None:
        """Write `best.pt`."""
        write_checkpoint(self.path / "best.pt", best)

    def holds_best(self, step: int, score: float) -> bool:
        """Whether `best.pt` is sound, and is this one."""
        try:
            best = read_checkpoint(self.path / "best.pt")
        except CheckpointError:
            return False
        return (best.get("step"), best.get("score")) == (step, score)

    def write_report(self, *, if_missing: bool = False) -> None:
        """It is for people, and not worth ending a run for."""
        from treadle.runs.report.page import FILE, write_page
        from treadle.runs.stored import StoredRun

        with contextlib.suppress(CheckpointError):
            if self.record and not (if_missing and (self.path / FILE).exists()):
                write_page([StoredRun(self.path, self.record, is_open=True)], self.path / FILE)

    def newest(self) -> str:
        """The name of the newest checkpoint that this machine sees, if any."""
        return max((path.name for path in self._checkpoints()), default="")

    def _checkpoints(self) -> list[Path]:
        """From oldest to newest."""
        names = os.listdir(self._folder) if self._folder.is_dir() else []
        steps = {name: int(match[1]) for name in names if (match := _CHECKPOINT_NAME.fullmatch(name))}
        return [self._folder / name for name in sorted(steps, key=steps.__getitem__)]

    def _read_record(self) -> dict[str, Any]:
        """`run.json` is for people and tools. Resuming needs only a checkpoint, and writes it afresh."""
        try:
            record = json.loads((self.path / "run.json").read_bytes(), parse_constant=str)
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and {"format", "versions", "status"} <= set(record) else {}

    def _refuse_others_files(self) -> None:
        found = [
            name for name in ("run.json", "metrics.jsonl", "best.pt", "encoding.json") if (self.path / name).exists()
        ]
        if found and not self.record:
            raise ConfigError(
                f"run_dir {self.path} holds no Treadle run, but has {' and '.join(found)}, which a new run "
                "would overwrite. Choose another run_dir, or move the files."
            )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
