"""Watching the steps of a replay, and keeping the few that may have to be examined."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from treadle.data.sources.windows import Window
from treadle.diagnose.explain.keys import has_keys
from treadle.diagnose.explain.readings import Levels, Reading
from treadle.diagnose.explain.scene import Scene, Seen
from treadle.diagnose.explain.values import odd_values
from treadle.diagnose.snapshot import Snapshot
from treadle.training.checkpointing.run_state import RunState
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.phases import PhaseState

_RECOVERED_AFTER = 5  # usual steps in a row
_NEW_LEVEL_AFTER = 20  # unusual steps in a row
_LEAP = 10  # margins of the loss's level
_GROWTH_STEPS = 20
_SUDDEN_GROWTH = 1.5  # of the weights' norm, in one update


@dataclass
class _Course:
    """How one phase has gone lately."""

    levels: Levels
    calm: tuple[Seen, ...] = ()
    unusual: list[Reading] = field(default_factory=list)  # since the last usual step
    usual_in_a_row: int = _RECOVERED_AFTER
    weights_norms: tuple[float, ...] = (math.inf,)  # at the last few steps

    def add(self, seen: Seen) -> None:
        is_usual = self.levels.allow(seen.reading)
        self.usual_in_a_row = self.usual_in_a_row + 1 if is_usual else 0
        if is_usual:
            self.levels, self.calm, self.unusual = self.levels.after([seen.reading]), (*self.calm[-1:], seen), []
        elif seen.reading.is_finite:
            self.unusual.append(seen.reading)
        if len(self.unusual) == _NEW_LEVEL_AFTER:
            self.levels, self.unusual = self.levels.after(self.unusual), []


class Watch:
    """Sees each step between its backward pass and its update.

    Attributes:
        scene: Of the step in question, once the replay has reached it.
        first_non_finite: An earlier step that left a NaN or an infinity in the model.
        first_odd: An earlier step with extreme values in its batch, or a leap of the loss, from which the run had
            not recovered.
        last_sound: The last step before the trouble, or 0 if the replay has seen none.
        batches_read: How many the replay had read after each step.
    """

    def __init__(self, run: RunState, target: int) -> None:
        self._run, self._target = run, target
        self._courses = {phase.name: _Course(_levels_of(run, phase.name)) for phase in run.state.phases}
        self.scene: Scene | None = None
        self.first_non_finite: Scene | None = None
        self.first_odd: Scene | None = None
        self.last_sound = 0
        self.batches_read = {run.position.step: 0}
        self._severity, self._recovered = -1, 0
        self._place: object = None
        self._read = 0
        self._data_state, self._next_data_state = None, self._state_of_data()

    def see(self, phase: PhaseState, seen: Seen, undo: Callable[[], None]) -> None:
        window, reading = seen
        if window.info.step > self._target:
            return
        self.move_to(window)
        course = self._courses[phase.name]
        weights_norm = float(nn.utils.get_total_norm([p.detach() for p in parameters_of(phase.optimizer)]))
        was_unsettled = bool(course.unusual) or weights_norm > _SUDDEN_GROWTH * course.weights_norms[-1]
        is_young = window.info.step <= _GROWTH_STEPS + 10  # when weights that began at zero grow by any factor
        growth = 1.0 if is_young else weights_norm / (min(course.weights_norms) or math.inf)

        def scene() -> Scene:
            weights = Snapshot(self._run.state.modules.values())
            weights.restore_gradients()
            before = course.levels, course.calm, was_unsettled, growth, phase.lr, self._read, self._data_state
            return Scene(self._run, phase, window, reading, *before, weights, undo)

        is_overflow = phase.scaler is not None and math.isfinite(reading.loss) and not math.isfinite(reading.norm)
        is_skipped = is_overflow or (self._run.state.skips_nonfinite and not reading.is_finite)
        is_usual = course.levels.allow(reading)
        if window.info.step == self._target:  # which has several phases, or tries, of which the worst counts
            is_harmless = is_overflow and reading.loss <= course.levels.loss.limit
            severity = 0 if is_usual else 1 if is_harmless else 2 if reading.is_finite or is_overflow else 3
            if severity > self._severity:
                self.scene, self._severity = scene(), severity
        elif not is_skipped:
            self._look_for_suspect(phase, seen, course, scene)
        if is_usual and course.usual_in_a_row >= _RECOVERED_AFTER and not course.levels.has_diverged(reading.loss):
            self.last_sound = window.info.step
        course.add(seen)
        course.weights_norms = (*course.weights_norms, weights_norm)[-_GROWTH_STEPS:]

    def _look_for_suspect(self, phase: PhaseState, seen: Seen, course: _Course, scene: Callable[[], Scene]) -> None:
        if not seen.reading.is_finite:
            self.first_non_finite = self.first_non_finite or scene()
        elif (odd := self.first_odd) is None:
            is_notable = not (course.calm and course.levels.allow(seen.reading))
            has_leapt = course.levels.loss.margins_above(seen.reading.loss) > _LEAP
            if has_leapt or (is_notable and odd_values(seen.window, [each.window for each in course.calm])):
                self.first_odd, self._recovered = scene(), 0
        elif odd.phase is phase:
            limit = odd.levels.loss.limit if odd.levels.loss.values else odd.reading.loss
            self._recovered = self._recovered + 1 if seen.reading.loss <= limit else 0
            if self._recovered == _RECOVERED_AFTER:
                self.first_odd = None

    def move_to(self, window: Window) -> None:
        """Count a window once, though each phase sees it."""
        if self._place != (place := (window.info.epoch, window.info.numbers)):
            self._place = place
            self._read += len(window.info.numbers)
            self.batches_read[window.info.step] = self._read
            self._data_state, self._next_data_state = self._next_data_state, self._state_of_data()

    def _state_of_data(self) -> Any:
        source = self._run.config.train
        return source.state_dict() if has_keys(source.data) else None


def _levels_of(run: RunState, phase: str) -> Levels:
    """The levels at the checkpoint, from what the run itself kept to notice spikes."""
    losses, norms = run.meter.spikes.loss_baseline(phase), run.meter.spikes.norm_baseline(phase)
    first_loss = losses.initial or next(iter(losses.recent), None)
    return Levels(Levels().loss.with_values(losses.recent), Levels().norm.with_values(norms.recent), first_loss)
