"""Noticing that a run will outlast its learning-rate schedule."""

from treadle.core.errors import ConfigError, warn
from treadle.core.ranks import rank
from treadle.training.position import RunLength
from treadle.training.step.phase_state import PhaseState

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
