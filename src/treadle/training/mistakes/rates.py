"""What a schedule will do to the learning rate, found by stepping a copy of it."""

import contextlib
import copy
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

from treadle.training.checkpointing.resume import STEPS_OF_A_RUN
from treadle.training.checkpointing.run_state import Run
from treadle.training.mistakes.finding import Finding
from treadle.training.step.optimizers import copy_of
from treadle.training.step.schedules import Schedule
from treadle.training.step.train_step import TrainStep

_COLLAPSED = 0.0101  # of the peak: two cuts to a tenth
_HORIZON = 3000  # ticks to look ahead


def coming_rates(schedule: Schedule, optimizer: Any) -> Iterator[list[float]]:
    """The rate of each parameter group, now and after each tick, until the schedule ends or cannot be followed."""
    stand_in = copy_of(optimizer, with_state=False)
    shared = [each for each in getattr(schedule.scheduler, "lr_lambdas", ()) if isinstance(each, types.MethodType)]
    with contextlib.suppress(Exception):
        scheduler = copy.deepcopy(schedule.scheduler, {id(optimizer): stand_in} | {id(each): each for each in shared})
        yield [float(group["lr"]) for group in stand_in.param_groups]
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not made a step
            scheduler.step()
        while True:
            yield [float(group["lr"]) for group in stand_in.param_groups]
            scheduler.step()


def rate_findings(run: Run, update: TrainStep) -> Iterator[Finding]:
    schedule, left = update.schedule, run.left(update)
    if schedule is None or schedule.unit != "step" or schedule.done() or not schedule.is_torchs():
        return
    steps, name = left["step"] or _HORIZON, type(schedule.scheduler).__name__
    remedy = "If its settings count epochs, pass it as treadle.per_epoch(scheduler)."
    length, ranks = schedule.length(), run.learner.ranks.count
    if length and left["step"] and ranks > 1 and 0.75 * ranks < length / steps <= ranks:
        yield Finding(
            "schedule-length",
            f"scheduler: the {name} lasts {length:,} steps, and on {ranks} ranks the run has {steps:,}, so the rate "
            f"never comes down. Give it {STEPS_OF_A_RUN}.",
        )
    last_cut = max(getattr(schedule.scheduler, "milestones", None) or [0])
    if (
        (course := length or last_cut)
        and 3 * course <= steps
        and (course == left["epoch"] or _cuts_epochs(last_cut, left))
    ):
        fate = f"runs its whole course in {course} of the run's {steps:,} steps"
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so it {fate}. {remedy}")
        return
    horizon = min(steps, _HORIZON)
    rates = list(itertools.islice(map(max, coming_rates(schedule, update.optimizer)), horizon))
    if at := _collapse(rates, horizon):
        fate = f"is down to 1% of its peak by step {at}" + (f" of {steps:,}" if left["step"] else "")
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so the rate {fate}. {remedy}")
    elif length is None and len(rates) == horizon >= 8 and any(rates) and not any(rates[3 * horizon // 4 :]):
        end = max(step for step, rate in enumerate(rates, 1) if rate)
        yield Finding("schedule-length", f"scheduler: the rate is 0 after step {end}. Give it {STEPS_OF_A_RUN} steps.")


def _cuts_epochs(last_cut: int, left: dict[str, int | None]) -> bool:
    return 0 < last_cut <= (left["epoch"] or 0) <= (left["step"] or 0) / 5


def _collapse(rates: list[float], horizon: int) -> int | None:
    """The step at which the rate falls to next to nothing, if that is early and for good."""
    least = _COLLAPSED * max(rates, default=0)
    last = max((step for step, rate in enumerate(rates, 1) if rate > least), default=horizon)
    return last + 1 if last <= horizon // 3 and last < len(rates) else None
