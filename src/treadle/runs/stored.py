"""Read-only access to run directories, for reports, listings and comparisons."""

import json
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, note
from treadle.runs.experiment import flattened

Line = dict[str, float]

_MAX_LINES = 600  # of a log to draw, not counting validations


@dataclass(frozen=True)
class StoredRun:
    path: Path
    record: dict[str, Any]  # run.json
    is_open: bool = False  # True if this process is training it

    @property
    def name(self) -> str:
        return self.path.as_posix()

    @property
    def best(self) -> dict[str, Any]:
        """The monitor, score, epoch and step of the best model; empty if there is none."""
        best = self.section("best")
        return best if all(type(best.get(name)) in (int, float) for name in ("score", "step")) else {}

    @property
    def best_text(self) -> str:
        return f"{self.best.get('monitor')} {self.best['score']:#.4g}" if self.best else ""

    @property
    def settings(self) -> dict[str, Any]:
        return flattened(self.section("config")) | {"seed": self.record.get("seed")}

    @property
    def status(self) -> str:
        """The recorded status, or "killed" if that is "running" but no process holds the run's lock."""
        status = str(self.record.get("status"))
        return "killed" if status == "running" and not (self.is_open or _is_locked(self.path / ".lock")) else status

    def section(self, name: str) -> dict[str, Any]:
        return found if isinstance(found := self.record.get(name), dict) else {}

    def lines(self) -> list[Line]:
        """Returns the log's lines. A long log is thinned to every validation, and evenly spaced lines between."""
        try:
            texts = (self.path / "metrics.jsonl").read_bytes().splitlines()
        except OSError:
            return []
        # Lines are chosen by their text, because parsing all of a long log would be slow.
        best = f'"step": {self.best.get("step")},'.encode()
        validations = [k for k, text in enumerate(texts) if b'"valid_' in text or best in text]
        widths = [text.count(b'":') for text in texts]
        usual_width = statistics.median(widths or [0])
        wider = [k for k, width in enumerate(widths) if width > usual_width]  # with what a callback logs now and then
        chosen = sorted({*_thinned(range(len(texts))), *_thinned(wider), *validations})
        return [line for k in chosen if "step" in (line := _numbers_in(texts[k]))]


def read_run(path: Path) -> StoredRun | None:
    try:
        record = json.loads((path / "run.json").read_bytes(), parse_constant=str)
    except (OSError, ValueError, RecursionError):
        return None
    return StoredRun(path, record) if isinstance(record, dict) and {"format", "status"} <= set(record) else None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[StoredRun]:
    """Returns the runs at these paths, or in any folder below them."""
    found: dict[Path, StoredRun] = {}
    for path in map(Path, paths):
        if not (runs := list(_runs_in(path.expanduser()))):
            remedy = "Give a run_dir, or a folder that has some."
            if (path / "run.json").exists():
                remedy = "Its run.json is damaged; continuing the run writes it again."
            raise ConfigError(f"there is no run in {path}. {remedy}")
        found |= {run.path.resolve(): run for run in runs}
    return list(found.values())


def differing_settings(runs: Sequence[StoredRun]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    return [name for name in names if len({json.dumps(run.settings.get(name)) for run in runs}) > 1]


def overview(runs: Sequence[StoredRun]) -> list[list[str]]:
    """Returns a header and a row for each run, with its status, best score and the settings that differ."""
    names = differing_settings(runs)
    rows = [["run", "status", "step", "best", *names]]
    for run in runs:
        values = [run.name, run.status, run.record.get("step"), run.best_text, *map(run.settings.get, names)]
        rows.append([as_text(value) for value in values])
    return rows


def as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _runs_in(path: Path) -> Iterator[StoredRun]:
    for folder, subfolders, _ in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "checkpoints")
        if (run := read_run(Path(folder))) is not None:
            yield run
        elif os.path.isfile(os.path.join(folder, "run.json")) and os.path.isdir(os.path.join(folder, "checkpoints")):
            note(f"{folder} is left out: its run.json is damaged. Continuing the run writes it again.")


def _thinned(indices: Sequence[int]) -> list[int]:
    """Returns evenly spaced indices, and the last."""
    every = math.ceil(len(indices) / _MAX_LINES) or 1
    return [*indices[every - 1 :: every], *indices[-1:]]


def _numbers_in(text: bytes) -> Line:
    try:
        line = json.loads(text)
    except ValueError:  # a crash left the line incomplete
        return {}
    items = line.items() if isinstance(line, dict) else ()
    return {name: value for name, value in items if type(value) in (int, float) and abs(value) < 1e300}


def _is_locked(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except OSError:  # another process holds it, or this user may not open it
        return True
