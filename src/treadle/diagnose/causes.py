"""The likely reason why two runs of a recipe differ."""

from typing import NamedTuple

from treadle.diagnose.recording import Record

AGAIN, RESUMED, WORKERS = "again", "resumed", "workers"

_UNSEEDED = (
    "a generator without a seed, as np.random.default_rng() and random.Random() are, the clock, or the order of a set "
    "or of a folder's files. Draw from the global generators, and sort what has no order."
)


class Difference(NamedTuple):
    way: str  # in which the second run was made
    step: int
    kind: str  # of the first event that differs


def cause_of(difference: Difference, first: Record, second: Record) -> str:
    way, step, kind = difference
    if kind not in ("start", "batch") and first.may_round_freely and way == AGAIN:
        return "An accelerator's kernels round freely. Pass --deterministic, or treadle.seed(0, deterministic=True)."
    # Where they were last known to agree: as the second process began.
    began = min(second.unsaved) if way == RESUMED else max(step - (kind in ("batch", "loss")), 0)
    ours, theirs = first.unsaved.get(began, {}), second.unsaved.get(began, {})
    names = [
        name for name in ours if ours[name] != theirs.get(name) and name.startswith("dataset") == (kind == "batch")
    ]
    if way == RESUMED:  # and of those, what the run changes
        names = [name for name in names if ours[name] != first.unsaved[0].get(name)]
    suspect = f" See {', '.join(names[:3])}." if names else ""
    if way == AGAIN:
        where = {"start": "Building the model", "batch": "Making or loading the data", "validation": "Validation"}
        return f"{where.get(kind, 'The model, the step or a callback')} likely depends on {_UNSEEDED}{suspect}"
    if kind == "batch":
        return _of_data(way, first) + suspect
    if way == WORKERS:
        return "The batches agree, so the step likely reads what loading changes, which a worker keeps to itself."
    return (
        "Some state changes as the run goes, and is in no state_dict. Make it a persistent buffer, give its module "
        f"get_extra_state, or its callback a state_dict; and draw from the global generators.{suspect}"
    )


def _of_data(way: str, first: Record) -> str:
    if first.is_stock and (way == WORKERS or first.workers):
        return "A DataLoader's random draws depend on its workers. Use treadle.Loader, which takes the same arguments."
    lost = "a resumed run starts it afresh" if way == RESUMED else "each worker has its own copy"
    return (
        f"The dataset likely has state that changes as it is read, such as a count or a generator, and {lost}. "
        "Make each example depend only on its index, set_epoch and the global generators."
    )
