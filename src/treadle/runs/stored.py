"""Reading what runs have left on disk, without owning them."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, note
from treadle.runs.experiment import flattened

Line = dict[str, float]

_MOST_LINES = 600  # to draw, beside those of validations


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: dict[str, Any]  # run.json
    is_open: bool = False  # in this process

    @property
    def best(self) -> dict[str, Any]:
        """The monitor, score, epoch and step of the best model; empty if there is none."""
        best = self.section("best")
        return best if all(type(best.get(name)) in (int, float) for name in ("score", "step")) else {}

    @property
    def settings(self) -> dict[str, Any]:
        return flattened(self.section("config")) | {"seed": self.record.get("seed")}

    @property
    def status(self) -> str:
        """A run that was killed outright still says that it is running, but has let go of its lock."""
        status = str(self.record.get("status"))
        return "killed" if status == "running" and not (self.is_open or _is_locked(self.path / ".lock")) else status

    def section(self, name: str) -> dict[str, Any]:
        return found if isinstance(found := self.record.get(name), dict) else {}

    def lines(self) -> list[Line]:
        """The log's numbers. Of a long one: every validation, and lines spread evenly between them."""
        try:
            texts = (self.path / "metrics.jsonl").read_bytes().splitlines()
        except OSError:
            return []
        every = -(-len(texts) // _MOST_LINES)
        chosen = (text for k, text in enumerate(texts, 1) if k % every == 0 or k == len(texts) or b'"valid_' in text)
        return [line for line in map(_numbers_in, chosen) if "step" in line]


def read_run(path: Path) -> StoredRun | None:
    try:
        record = json.loads((path / "run.json").read_bytes(), parse_constant=str)
    except (OSError, ValueError, RecursionError):
        return None
    return StoredRun(path, record) if isinstance(record, dict) and {"format", "status"} <= set(record) else None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[StoredRun]:
    """Those at these paths, or in any folder below them."""
    found: dict[Path, StoredRun] = {}
    for path in map(Path, paths):
        if not (runs := list(_runs_in(path.expanduser()))):
            damaged = " Its run.json is damaged; continuing the run writes it again." * (path / "run.json").exists()
            raise ConfigError(f"there is no run in {path}.{damaged or ' Give a run_dir, or a folder that has some.'}")
        found |= {run.path.resolve(): run for run in runs}
    return list(found.values())


def differing_settings(runs: Sequence[StoredRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({json.dumps(run.settings.get(name)) for run in runs}) > 1]


def _runs_in(path: Path) -> Iterator[StoredRun]:
    for folder, inner, _ in os.walk(path):
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name != "checkpoints")
        if (run := read_run(Path(folder))) is not None:
            yield run
        elif os.path.isfile(os.path.join(folder, "run.json")) and os.path.isdir(os.path.join(folder, "checkpoints")):
            note(f"{folder} is left out: its run.json is damaged. Continuing the run writes it again.")


def _numbers_in(text: bytes) -> Line:
    try:
        line = json.loads(text)
    except ValueError:  # torn by a crash
        return {}
    items = line.items() if isinstance(line, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float) and abs(value) < 1e300}


def _is_locked(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except OSError:  # held, or not ours to try
        return True
