"""`verify`: whether a recipe repeats and resumes exactly, shown by doing both."""

import dataclasses
import functools
import inspect
import itertools
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError, TreadleError, whole_number
from treadle.core.seeds import checked_seed
from treadle.diagnose.causes import AGAIN, RESUMED, WORKERS, Difference, cause_of
from treadle.diagnose.report import Report, entry
from treadle.diagnose.stretch import ORDER, RECORD, Event, Named, Order, Record
from treadle.training.recipe import Build, settings_of

_INSIDE = "TREADLE_VERIFYING"
_COMMAND = "import sys; from treadle.diagnose.stretch import Path, main; main(Path(sys.argv[1]))"


@dataclass(frozen=True)
class Comparison:
    """One way of running, against the first run. If it is not exact: the first step and thing that differ, and why."""

    name: str
    exact: bool
    step: int | None = None
    what: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class Verification(Report):
    """Whether all was exact, and each comparison. If a plain second run differs, it is the only one."""

    exact: bool
    steps: int
    comparisons: list[Comparison]

    def __str__(self) -> str:
        lines = []
        for each in self.comparisons:
            place = f"at step {each.step}" if each.step else "before the first step"
            difference = f": {each.what} differs {place}. {each.cause}"
            lines.append(
                entry("exact    ", f"{each.name}.") if each.exact else entry("differs  ", each.name + difference)
            )
        verdict = f"Exact, bit for bit, over {self.steps} steps." if self.exact else "Runs of this recipe differ."
        return "\n".join([*lines, "", verdict])


def verify(
    build: Build,
    settings: Mapping[str, Any] | None = None,
    *,
    steps: int = 12,
    seed: int = 0,
    deterministic: bool = False,
    quiet: bool = False,
) -> Verification:
    """Run a recipe's first steps in fresh processes: twice, then interrupted, then on another worker count.

    Args:
        build: The recipe's function, which returns a Job.
        settings: Keywords for it.
        seed, deterministic: As for `treadle.seed`.
    """
    if os.environ.get(_INSIDE):
        raise ConfigError('verify imports this file again. Put the call under `if __name__ == "__main__":`.')
    if not callable(build):
        raise ConfigError(f"verify takes the function that builds a job, not a {type(build).__name__}: verify(build).")
    settings = dict(settings or {})
    while isinstance(build, functools.partial) and not build.args:
        settings = build.keywords | settings
        build = build.func
    if any(each.name == "seed" for each in settings_of(build)):
        settings.setdefault("seed", seed)
    path = [os.path.abspath(folder) for folder in sys.path]
    order = Order(
        _sendable(build), path, settings, checked_seed(seed), deterministic, whole_number("steps", steps, least=2)
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        first = _run(order, Path(folder))
        comparisons = list(_comparisons(order, first, Path(folder)))
    return Verification(all(each.exact for each in comparisons), max(first.unsaved), comparisons)._shown(quiet)


def _comparisons(order: Order, first: Record, folder: Path) -> Iterator[Comparison]:
    again = _compared(AGAIN, "Run again", first, _run(order, folder))
    yield again
    if not again.exact:
        return
    stop = max(max(first.unsaved) * 5 // 12, 1)
    resumable = dataclasses.replace(order, run_dir=folder / "run")
    before, after = _run(dataclasses.replace(resumable, stop_at=stop), folder), _run(resumable, folder)
    resumed = dataclasses.replace(after, events=before.events + after.events)
    yield _compared(RESUMED, f"Stopped after step {stop}, and resumed", first, resumed)
    if first.workers is not None:
        other = _run(dataclasses.replace(order, other_workers=True), folder)
        yield _compared(WORKERS, f"With {other.workers} workers in place of {first.workers}", first, other)


def _compared(way: str, name: str, first: Record, second: Record) -> Comparison:
    for ours, theirs in itertools.zip_longest(first.events, second.events, fillvalue=Event(0, "end", {})):
        if ours != theirs:
            names = (
                name for name in ours.digests | theirs.digests if ours.digests.get(name) != theirs.digests.get(name)
            )
            is_alike = ours[:2] == theirs[:2]
            what = next(names) if is_alike else "the number of batches"
            difference = Difference(way, ours.step or theirs.step, ours.kind if is_alike else "batch")
            return Comparison(name, False, difference.step, what, cause_of(difference, first, second))
    return Comparison(name, True)


def _run(order: Order, folder: Path) -> Record:
    (folder / ORDER).write_bytes(pickle.dumps(order))
    # Each process takes its own order of sets, as a real second run would.
    result = subprocess.run(
        [sys.executable, "-c", _COMMAND, folder],
        env=os.environ | {_INSIDE: "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if result.returncode:
        how = "when resumed" if order.run_dir and not order.stop_at else "with other workers" * order.other_workers
        last = "\n".join(result.stderr.splitlines()[-15:])
        raise TreadleError(
            f"in a fresh process, the recipe ended with status {result.returncode} {how}".strip() + f":\n{last}"
        )
    record: Record = pickle.loads((folder / RECORD).read_bytes())
    return record


def _sendable(build: Build) -> Named | bytes:
    """By name where it has a file, so that all of that file runs afresh. From a notebook or a closure, by value."""
    module, name = inspect.getmodule(build), getattr(build, "__name__", "")
    file = getattr(module, "__file__", None)
    if module is not None and file is not None and os.path.isfile(file) and getattr(module, name, None) is build:
        in_package = module.__spec__ is not None and bool(module.__spec__.parent)
        return Named(Path(file).resolve(), name, module.__spec__.name if module.__spec__ and in_package else None)
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(build))
    except Exception as error:
        raise ConfigError(f"build cannot be sent to a fresh process: {error}. Put it at the top of a file.") from error
