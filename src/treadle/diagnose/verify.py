"""`verify`: whether a recipe repeats and resumes exactly, shown by doing both."""

import contextlib
import dataclasses
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import TreadleError, whole_number
from treadle.diagnose.causes import AGAIN, RESUMED, WORKERS, Difference, cause_of
from treadle.diagnose.fresh import Starter, recipe_of
from treadle.diagnose.recording import Event, Order, Record, run
from treadle.diagnose.report import Report, entry
from treadle.training.recipe import Build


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
    order = Order(recipe_of(build, settings, seed, deterministic, "verify"), whole_number("steps", steps, least=2))
    with contextlib.closing(Starter()) as starter:
        first = _run(order, starter)
    # From another starter, whose processes have another order of sets, as a real second run would.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.closing(Starter()) as starter:
        comparisons = list(_comparisons(order, first, starter, Path(folder)))
    return Verification(all(each.exact for each in comparisons), max(first.unsaved), comparisons)._shown(quiet)


def _comparisons(order: Order, first: Record, starter: Starter, folder: Path) -> Iterator[Comparison]:
    again = _compared(AGAIN, "Run again", first, _run(order, starter))
    yield again
    if not again.exact:
        return
    stop = max(max(first.unsaved) * 5 // 12, 1)
    resumable = dataclasses.replace(order, run_dir=folder / "run")
    before, after = _run(dataclasses.replace(resumable, stop_at=stop), starter), _run(resumable, starter)
    resumed = dataclasses.replace(after, events=before.events + after.events)
    yield _compared(RESUMED, f"Stopped after step {stop}, and resumed", first, resumed)
    if first.workers is not None:
        other = _run(dataclasses.replace(order, other_workers=True), starter)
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


def _run(order: Order, starter: Starter) -> Record:
    try:
        return starter.call(run, order)
    except TreadleError as error:
        how = " when resumed" if order.run_dir and not order.stop_at else " with other workers" * order.other_workers
        raise TreadleError(f"in a fresh process, the recipe failed{how}:\n{error}") from None
