"""Read-only access to run directories, for reports, listings and comparisons."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, note
from treadle.runs.experiment import flattened

Line = dict[str, float]

_MAX_LINES = 1000  # of each kind in a log
_MAX_KINDS = 8  # with more, each keeps fewer lines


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
        return best if all(_is_number(best.get(name)) for name in ("score", "step")) else {}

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
        """Returns the log's lines. A long log is thinned evenly, but keeps the best step and every spike."""
        try:
            with (self.path / "metrics.jsonl").open("rb") as file:
                texts = _thinned(file, self.best.get("step"))
        except OSError:
            return []
        return [line for text in texts if "step" in (line := _numbers_in(text))]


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


def _thinned(texts: Iterable[bytes], best_step: float | None) -> list[bytes]:
    """Choose lines by their text, because parsing all of a long log would be slow.

    Each kind of line is thinned by itself, so that validations, and what a callback logs now and then, are not lost
    among the others.
    """
    best = f'"step": {best_step},'.encode()
    kept: dict[int, bytes] = {}
    kinds = defaultdict[tuple[int, bool], _Sample](_Sample)
    for number, text in enumerate(texts):
        has_spike = b'"spike_step"' in text
        if has_spike or best in text:
            kept[number] = text
        columns = text.count(b'":') - (2 if has_spike else 0)  # so that runs which are compared keep the same steps
        kinds[columns, b'"valid_' in text].add(number, text)
    every = math.ceil(len(kinds) / _MAX_KINDS)
    for sample in kinds.values():
        kept.update([*sample.lines[::every], sample.last])
    return [kept[number] for number in sorted(kept)]


class _Sample:
    """Evenly spaced lines, from the first on, of any number that are added."""

    def __init__(self) -> None:
        self.lines: list[tuple[int, bytes]] = []
        self._added, self._every = 0, 1

    def add(self, number: int, text: bytes) -> None:
        self.last = number, text
        if self._added % self._every == 0:
            self.lines.append(self.last)
            if len(self.lines) > _MAX_LINES:
                self.lines, self._every = self.lines[::2], 2 * self._every
        self._added += 1


def _numbers_in(text: bytes) -> Line:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):  # a crash left the line incomplete
        return {}
    items = line.items() if isinstance(line, dict) else ()
    return {name: value for name, value in items if _is_number(value)}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300


def _is_locked(path: Path) -> bool:
    import filelock

    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except OSError:  # another process holds it, or this user may not open it
        return True
