"""Settings that do not fit the run's length: a learning-rate schedule that ends too soon, or too slow an EMA."""

import contextlib
import copy
import itertools
import types
import warnings
from collections.abc import Iterator
from typing import Any

from treadle.core.errors import ConfigError, warn
from treadle.core.ranks import rank, ranks
from treadle.training.mistakes.finding import Finding
from treadle.training.position import RunLength
from treadle.training.step.ema import WeightAverage
from treadle.training.step.optimizers import clone_optimizer
from treadle.training.step.phases import PhaseState
from treadle.training.step.schedules import Schedule

STEPS_OF_A_RUN = "epochs * ceil(len(train) / (accumulate * treadle.ranks()))"


def overrun(phase: PhaseState, length: RunLength, ticks_done: int) -> int:
    """By how many ticks the run will go past the end of the phase's schedule. It is 0 if that is not known."""
    if phase.schedule is None:
        return 0
    needed, available = length.left(phase.every).get(phase.schedule.unit), phase.schedule.length()
    return 0 if needed is None or available is None else max(ticks_done + needed - available, 0)


def short_schedule(phase: PhaseState, length: RunLength, ticks_done: int) -> str | None:
    """What to say if the run will outlast the phase's schedule."""
    schedule, ticks = phase.schedule, overrun(phase, length, ticks_done)
    # One tick more is harmless, unless it raises: the rate at a schedule's very end is still the schedule's.
    if schedule is None or ticks < (1 if schedule.fails_at_end() else 2):
        return None
    units = f"{schedule.unit}s"
    return (
        f"scheduler: the {type(schedule.scheduler).__name__} ends {ticks} {units if ticks > 1 else schedule.unit} "
        f"before the run does. Give it the run's length in {units}"
        + (f", which is {STEPS_OF_A_RUN}." if schedule.unit == "step" else ".")
    )


def check_schedule_length(phase: PhaseState, length: RunLength, ticks_done: int | None = None) -> None:
    """Refuse a schedule that would raise before the run's end, and warn of any other that ends too soon."""
    if phase.schedule is None:
        return
    message = short_schedule(phase, length, phase.schedule.done() if ticks_done is None else ticks_done)
    if message and phase.schedule.fails_at_end():
        raise ConfigError(message)
    if message and rank() == 0:
        warn("schedule-length", message)


_COLLAPSED = 0.0101  # of the peak: two cuts to a tenth
_HORIZON = 3000  # ticks to look ahead


def coming_rates(schedule: Schedule, optimizer: Any) -> Iterator[list[float]]:
    """The rate of each parameter group, now and after each tick, until the schedule ends or cannot be followed."""
    clone = clone_optimizer(optimizer, with_state=False)
    shared = [each for each in getattr(schedule.scheduler, "lr_lambdas", ()) if isinstance(each, types.MethodType)]
    with contextlib.suppress(Exception):
        schedule = copy.deepcopy(schedule, {id(optimizer): clone} | {id(each): each for each in shared})
        while True:
            yield [float(group["lr"]) for group in clone.param_groups]
            with warnings.catch_warnings(action="ignore"):  # that the optimizer has not made a step
                schedule.tick(schedule.unit)


def rate_findings(phase: PhaseState, run_length: RunLength) -> Iterator[Finding]:
    """The signs that a per-step schedule was built to count epochs, or for another number of ranks."""
    schedule, left = phase.schedule, run_length.left(phase.every)
    if schedule is None or schedule.unit != "step" or schedule.done() or not schedule.is_torchs():
        return
    steps, name = left["step"] or _HORIZON, type(schedule.scheduler).__name__
    remedy = "If its settings count epochs, pass it as treadle.per_epoch(scheduler)."
    length, world_size = schedule.length(), ranks()
    if length and left["step"] and world_size > 1 and 0.75 * world_size < length / steps <= world_size:
        yield Finding(
            "schedule-length",
            f"scheduler: the {name} lasts {length:,} steps, and on {world_size} ranks the run has {steps:,}, so the "
            f"rate never comes down. Give it {STEPS_OF_A_RUN}.",
        )
    last_cut = max(getattr(schedule.scheduler, "milestones", None) or [0])
    course = length or last_cut
    fits_the_epochs = course == left["epoch"] or 0 < last_cut <= (left["epoch"] or 0) <= (left["step"] or 0) / 5
    if course and 3 * course <= steps and fits_the_epochs:
        fate = f"runs its whole course in {course} of the run's {steps:,} steps"
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so it {fate}. {remedy}")
        return
    horizon = min(steps, _HORIZON)
    rates = list(itertools.islice(map(max, coming_rates(schedule, phase.optimizer)), horizon))
    if at := _collapse(rates, horizon):
        fate = f"is down to 1% of its peak by step {at}" + (f" of {steps:,}" if left["step"] else "")
        yield Finding("lr-collapses", f"the {name} is stepped after every update, so the rate {fate}. {remedy}")
    elif length is None and len(rates) == horizon >= 8 and any(rates) and not any(rates[3 * horizon // 4 :]):
        end = max(step for step, rate in enumerate(rates, 1) if rate)
        yield Finding("schedule-length", f"scheduler: the rate is 0 after step {end}. Give it {STEPS_OF_A_RUN} steps.")


def ema_findings(average: WeightAverage | None, run_length: RunLength) -> Iterator[Finding]:
    """Whether a weight average will still be mostly the initial weights when the run ends."""
    steps = run_length.left()["step"]
    if average is None or steps is None or average.rule.warmup or callable(decay := average.rule.decay):
        return
    if (steps := steps + average.updates) < round(1 / (1 - decay)):
        yield Finding(
            "ema-too-slow",
            f"ema={decay:g} averages over about {1 / (1 - decay):,.0f} steps, and the run has {steps:,}, so the "
            f"weights that are scored stay {decay**steps:.0%} the initial ones. Use "
            f"ema=treadle.EMA({decay:g}, warmup=True), or a lower decay.",
        )


def _collapse(rates: list[float], horizon: int) -> int | None:
    """The step at which the rate falls to next to nothing, if that is early and for good."""
    least = _COLLAPSED * max(rates, default=0)
    last = max((step for step, rate in enumerate(rates, 1) if rate > least), default=horizon)
    return last + 1 if last <= horizon // 3 and last < len(rates) else None
