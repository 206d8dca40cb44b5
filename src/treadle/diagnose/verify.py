"""`verify`: tests whether a recipe repeats and resumes exactly, and names the likely cause if it does not."""

import itertools
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from treadle.core.errors import TreadleError, whole_number
from treadle.diagnose.fresh import FreshProcesses, recipe_of
from treadle.diagnose.recording import Event, Recording, RunSpec, record_run
from treadle.diagnose.report import Report, entry, show
from treadle.training.recipe import Build

Variant = Literal["again", "resumed", "workers"]  # how a run is made differently from the first

_UNSEEDED = (
    "a generator without a seed, as np.random.default_rng() and random.Random() are, the clock, or the order of a set "
    "or of a folder's files. Draw from the global generators, and sort what has no order."
)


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
            label, detail = ("exact    ", ".") if each.exact else ("differs  ", difference)
            lines.append(entry(label, each.name + detail))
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
    spec = RunSpec(recipe_of(build, settings, seed, deterministic, "verify"), whole_number("steps", steps, least=2))
    with closing(FreshProcesses()) as processes:
        first = _run(spec, processes)
    # A new server has another hash seed, and so orders sets differently, as a real second run would.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, closing(FreshProcesses()) as processes:
        comparisons = list(_comparisons(spec, first, processes, Path(folder)))
    return show(Verification(all(each.exact for each in comparisons), max(first.unsaved), comparisons), quiet)


def _comparisons(spec: RunSpec, first: Recording, processes: FreshProcesses, folder: Path) -> Iterator[Comparison]:
    again = _compared("again", "Run again", first, _run(spec, processes))
    yield again
    if not again.exact:
        return
    stop = max(max(first.unsaved) * 5 // 12, 1)
    resumable = replace(spec, run_dir=folder / "run")
    before = _run(replace(resumable, stop_at=stop), processes)
    after = _run(resumable, processes)
    resumed = replace(after, events=before.events + after.events)
    yield _compared("resumed", f"Stopped after step {stop}, and resumed", first, resumed)
    if first.workers is not None:
        other = _run(replace(spec, other_workers=True), processes)
        yield _compared("workers", f"With {other.workers} workers in place of {first.workers}", first, other)


def _compared(variant: Variant, name: str, first: Recording, second: Recording) -> Comparison:
    for expected, actual in itertools.zip_longest(first.events, second.events, fillvalue=Event(0, "end", {})):
        if expected == actual:
            continue
        step = expected.step or actual.step
        if (expected.step, expected.kind) == (actual.step, actual.kind):
            keys = expected.digests | actual.digests
            what = next(key for key in keys if expected.digests.get(key) != actual.digests.get(key))
            kind = expected.kind
        else:
            what, kind = "the number of batches", "batch"
        cause = _likely_cause(variant, kind, first, _suspects(variant, kind, step, first, second))
        return Comparison(name, False, step, what, cause)
    return Comparison(name, True)


def _suspects(variant: Variant, kind: str, step: int, first: Recording, second: Recording) -> list[str]:
    """Name the attributes, of those that no checkpoint holds, that already differed before the runs parted."""
    if variant == "resumed":
        step = min(second.unsaved)  # where the second process began
    elif kind in ("batch", "loss"):  # these come before the step's state is recorded
        step = max(step - 1, 0)
    expected, actual = first.unsaved.get(step, {}), second.unsaved.get(step, {})
    names = [name for name in expected if expected[name] != actual.get(name)]
    if variant == "resumed":  # only what training changes can have been lost
        names = [name for name in names if expected[name] != first.unsaved[0].get(name)]
    blames_dataset = kind == "batch"
    return [name for name in names if name.startswith("dataset") == blames_dataset]


def _likely_cause(variant: Variant, kind: str, first: Recording, suspects: list[str]) -> str:
    """Explain a difference between runs that first shows in an event of this `kind`."""
    see = f" See {', '.join(suspects[:3])}." if suspects else ""
    if variant == "again" and first.has_nondeterministic_kernels and kind not in ("start", "batch"):
        return "An accelerator's kernels round freely. Pass --deterministic, or treadle.seed(0, deterministic=True)."
    if variant == "again":
        where = {"start": "Building the model", "batch": "Making or loading the data", "validation": "Validation"}
        return f"{where.get(kind, 'The model, the step or a callback')} likely depends on {_UNSEEDED}{see}"
    if kind == "batch" and first.is_data_loader and (variant == "workers" or first.workers):
        remedy = "Use treadle.Loader, which takes the same arguments."
        return f"A DataLoader's random draws depend on its workers. {remedy}{see}"
    if kind == "batch":
        lost = "a resumed run starts it afresh" if variant == "resumed" else "each worker has its own copy"
        return (
            f"The dataset likely has state that changes as it is read, such as a count or a generator, and {lost}. "
            f"Make each example depend only on its index, set_epoch and the global generators.{see}"
        )
    if variant == "workers":
        return "The batches agree, so the step likely reads what loading changes, which a worker keeps to itself."
    return (
        "Some state changes as the run goes, and is in no state_dict. Make it a persistent buffer, give its module "
        f"get_extra_state, or its callback a state_dict; and draw from the global generators.{see}"
    )


def _run(spec: RunSpec, processes: FreshProcesses) -> Recording:
    try:
        return processes.call(record_run, spec)
    except TreadleError as error:
        how = " with other workers" if spec.other_workers else ""
        if spec.run_dir and not spec.stop_at:
            how = " when resumed"
        raise TreadleError(f"in a fresh process, the recipe failed{how}:\n{error}") from None
