"""What a schedule will do to the learning rate, found by stepping a copy of it."""

import contextlib
import copy
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

from treadle.training.mistakes.finding import Finding
from treadle.training.optimizers import copy_of
from treadle.training.resume import STEPS_OF_A_RUN
from treadle.training.run import Run
from treadle.training.schedules import Schedule
from treadle.training.update import Update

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


def rate_findings(run: Run, update: Update) -> Iterator[Finding]:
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
    if length and length == left["epoch"] and steps >= 3 * length:
        fate = f"runs its whole course in {length} of the run's {steps:,} steps"
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so it {fate}. {remedy}")
    elif at := _collapse(map(max, coming_rates(schedule, update.optimizer)), min(steps, _HORIZON)):
        fate = f"is down to 1% of its peak by step {at}" + (f" of {steps:,}" if left["step"] else "")
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so the rate {fate}. {remedy}")


def _collapse(rates: Iterator[float], horizon: int) -> int | None:
    """The step at which the rate falls to next to nothing, if that is early and for good."""
    early = list(itertools.islice(rates, horizon // 3 + 1))
    least = _COLLAPSED * max(early, default=0)
    if not least or early[-1] > least or any(rate > least for rate in itertools.islice(rates, horizon - len(early))):
        return None
    return max(step for step, rate in enumerate(early, 1) if rate > least) + 1
