"""Deciding what went wrong in a step, by making it again: on other batches, in fp32, and without some examples."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.data.sources.windows import Window
from treadle.diagnose.explain.batches import Batches
from treadle.diagnose.explain.layers import Origin, origin_in
from treadle.diagnose.explain.readings import Reading
from treadle.diagnose.explain.scene import Scene, Seen
from treadle.diagnose.explain.search import Search
from treadle.diagnose.explain.values import NO_ROW, OddValue, Place, odd_values

_BLOWN_UP = 4  # times the weights' norm of a few steps ago
_STANDS_OUT = 1.4  # times the error of any other example


class Cause(enum.StrEnum):
    NON_FINITE_INPUT = "non-finite input"
    NON_FINITE_TARGET = "non-finite target"
    EXTREME_INPUT = "extreme input"
    EXTREME_TARGET = "extreme target"
    WRONG_LABEL = "wrong label"
    LARGE_GRADIENT = "large gradient"
    BAD_BATCH = "bad batch"
    NON_FINITE_GRADIENT = "non-finite gradient"
    NON_FINITE_OUTPUT = "non-finite output"
    FP16_OVERFLOW = "fp16 overflow"
    LEARNING_RATE = "learning rate too high"
    NON_FINITE_UPDATE = "non-finite update"


@dataclass(frozen=True)
class Finding:
    """What an examination has found. `cause` is None if the step was an ordinary one.

    Attributes:
        culprits: Worst first, each with any odd value that it holds.
        without: How the step went without them, if any example was left.
        control: An earlier step, and how its batches go with this step's weights.
        hardest: In an ordinary step, the name of the example with the highest loss, and about what that is.
    """

    scene: Scene
    cause: Cause | None
    origin: Origin = field(default_factory=Origin)
    batches: Batches | None = None
    culprits: dict[Place, OddValue | None] = field(default_factory=dict)
    without: Reading | None = None
    control: tuple[Seen, Reading] | None = None
    hardest: tuple[str, float] | None = None

    @property
    def blames_weights(self) -> bool:
        return self.cause in (Cause.LEARNING_RATE, Cause.NON_FINITE_UPDATE)


class Examination:
    """Examines one scene. `is_marked` says that the log has a spike there."""

    def __init__(self, scene: Scene, *, is_marked: bool = False) -> None:
        self._scene, self._is_marked = scene, is_marked
        self._began_finite = scene.restore()
        self._readings: dict[tuple[frozenset[Place], frozenset[Place]], Reading] = {}
        self._odd = odd_values(scene.window, [each.window for each in scene.calm])
        self._reading = scene.reading
        if scene.phase.scaler is not None and not scene.reading.is_finite:
            self._reading = scene.run_passes(scene.window)  # without the loss scale

    def finding(self) -> Finding:
        scene, reading = self._scene, self._reading
        if not self._began_finite:
            return self._found(Cause.NON_FINITE_UPDATE)
        is_usual = scene.levels.allow(reading) and not scene.levels.has_diverged(reading.loss)
        if is_usual and not scene.reading.is_finite:  # only the loss scale was too large
            return Finding(scene, Cause.FP16_OVERFLOW)
        if is_usual and not self._is_marked and (scene.calm or not self._odd):
            return self._of_usual_step()
        non_finite = [place for place, odd in self._odd.items() if not math.isfinite(odd.value)]
        if not reading.is_finite and (culprits := self._confirmed(non_finite)):
            return self._found(self._cause_of(culprits), culprits)
        if self._weights_are_at_fault():
            return self._found(Cause.LEARNING_RATE)
        culprits = self._confirmed(list(self._odd)) or self._searched()
        if not culprits and is_usual:
            return Finding(scene, None)
        if self._is_noise(culprits):
            return self._of_usual_step()
        if not culprits and reading.is_finite:
            return self._found(Cause.BAD_BATCH, self._batches.places)
        return self._found(self._cause_of(culprits), culprits)

    def _is_noise(self, culprits: list[Place]) -> bool:
        """Whether a step that the log does not mark has only strayed as some steps of any run do."""
        levels = self._scene.levels
        if self._is_marked or not self._reading.is_finite or not self._is_loss_spike:
            return False
        if not culprits:
            return levels.loss.margins_above(self._reading.loss) < 3
        is_label = self._cause_of(culprits) is Cause.WRONG_LABEL and self._can_leave_out(culprits)
        return is_label and self._own_loss(culprits) < (levels.first_loss or 0)

    def _of_usual_step(self) -> Finding:
        """One wrong label may hide in the noise of the mean. Its own loss is then far above an untrained model's."""
        level, _, first_loss = self._scene.levels
        if not (first_loss and 0 < level.usual < first_loss / 2 and self._can_search):
            return Finding(self._scene, None)
        errors = {} if self._batches.are_recollated else self._scene.errors_in(self._scene.window)
        worst = max(errors, key=errors.__getitem__) if errors else self._search.worst()
        own_loss = self._own_loss([worst])
        is_rare = self._stands_out(worst, errors) if errors else self._reading.loss > level.high
        if own_loss > 3 * first_loss and is_rare:
            return self._found(self._cause_of([worst]), [worst])
        if own_loss <= first_loss or self._batches.may_be_misnamed:
            return Finding(self._scene, None)
        return Finding(self._scene, None, hardest=(self._batches.name_of(worst), own_loss))

    def _stands_out(self, worst: Place, errors: dict[Place, float]) -> bool:
        """Whether no other example comes near this one, in its step or in those before."""
        others = [error for place, error in errors.items() if place != worst]
        others += [error for each in self._scene.calm for error in self._scene.errors_in(each.window).values()]
        return errors[worst] > _STANDS_OUT * max(others, default=math.inf)

    def _own_loss(self, places: list[Place]) -> float:
        """About the mean loss of some examples, from how far the step's falls without them."""
        rest = self._reading_without(frozenset(places)).loss
        return rest + (self._reading.loss - rest) * len(self._batches.places) / len(places)

    def _found(self, cause: Cause, culprits: list[Place] | None = None) -> Finding:
        if cause is Cause.WRONG_LABEL and self._scene.growth > _BLOWN_UP:  # every small mistake is then a confident one
            return Finding(self._scene, Cause.LEARNING_RATE)
        origin = Origin() if self._reading.is_finite else self._origin
        if not culprits:
            control = self._control if cause is Cause.LEARNING_RATE else None
            return Finding(self._scene, cause, origin, control=control)
        odd = self._odd_values_of(culprits)
        if self._can_leave_out(culprits):
            return Finding(self._scene, cause, origin, self._batches, odd, self._reading_without(frozenset(culprits)))
        return Finding(self._scene, cause, origin, self._batches, odd, control=self._control)

    def _cause_of(self, culprits: list[Place]) -> Cause:
        odd = next(iter(self._odd_values_of(culprits).values()), None)
        if odd is not None and not math.isfinite(odd.value):
            return Cause.NON_FINITE_TARGET if odd.is_target else Cause.NON_FINITE_INPUT
        if not self._reading.is_finite and self._is_fp16 and self._in_full(self._scene.window).is_finite:
            return Cause.FP16_OVERFLOW
        if odd is not None:
            return Cause.EXTREME_TARGET if odd.is_target else Cause.EXTREME_INPUT
        if self._reading.is_finite:
            return Cause.WRONG_LABEL if self._is_loss_spike else Cause.LARGE_GRADIENT
        is_in_backward = math.isfinite(self._reading.loss) and not math.isfinite(self._reading.norm)
        return Cause.NON_FINITE_GRADIENT if is_in_backward else Cause.NON_FINITE_OUTPUT

    def _odd_values_of(self, culprits: list[Place]) -> dict[Place, OddValue | None]:
        if not (culprits and self._odd and self._batches.are_recollated):
            return {place: self._odd.get(place) or self._odd.get((place[0], NO_ROW)) for place in culprits}
        # Rows may have moved, so a culprit's odd value is one that goes when it does.
        calm = [each.window for each in self._scene.calm]

        def gone_without(place: Place) -> OddValue | None:
            left = odd_values(self._batches.without([place]), calm)
            gone = Counter(repr(odd.value) for odd in self._odd.values()) - Counter(
                repr(o.value) for o in left.values()
            )
            return next((odd for odd in self._odd.values() if repr(odd.value) in gone), None)

        return {place: gone_without(place) for place in culprits}

    def _weights_are_at_fault(self) -> bool:
        """Whether batches that went well a few steps ago go badly now."""
        if self._control is None:
            return False
        levels, (then, now) = self._scene.levels, self._control
        if not math.isfinite(now.loss):
            return self._scene.was_unsettled or levels.has_diverged(then.reading.loss)
        is_steep = self._reading.is_finite and not self._is_loss_spike and now.norm > levels.norm.limit
        has_doubled = now.loss > 2 * then.reading.loss > 0
        has_risen = has_doubled or now.loss - then.reading.loss > (self._reading.loss - levels.loss.usual) / 4
        return (now.loss > levels.loss.limit and has_risen) or levels.has_diverged(now.loss) or is_steep

    @functools.cached_property
    def _control(self) -> tuple[Seen, Reading] | None:
        """The calm step that goes worst now. The last update has fitted the latest, so that alone would not do."""
        controls = [(each, self._in_full(each.window)) for each in self._scene.calm]
        return max(controls, key=lambda pair: _or_infinite(pair[1].loss), default=None)

    def _confirmed(self, suspects: list[Place]) -> list[Place]:
        if not (suspects := [place for place in suspects if place[1] != NO_ROW]):
            return []
        if self._can_leave_out(suspects):
            return self._search.confirmed(suspects)
        return suspects if self._control is None or self._control[1].is_finite else []

    def _can_leave_out(self, places: Sequence[Place]) -> bool:
        """If not, only the control can confirm that they are to blame."""
        return len(places) < len(self._batches.places) and self._batches.can_be_divided

    def _searched(self) -> list[Place]:
        if self._control is not None and not self._reading.is_finite:
            _, now = self._control
            if not (now.is_finite and self._scene.run_passes(self._control[0].window).is_finite):
                return []  # it happens with other batches too
        if self._can_search:
            return self._search.culprits()
        is_whole_to_blame = len(self._batches.places) == 1 or not self._reading.is_finite
        return self._batches.places if self._control is not None and is_whole_to_blame else []

    @property
    def _can_search(self) -> bool:
        return self._can_leave_out(self._batches.places[:1])

    @functools.cached_property
    def _search(self) -> Search:
        def measure(removed: frozenset[Place], suspects: frozenset[Place]) -> float:
            return self._measure(self._reading_without(removed, suspects))

        level = self._scene.levels.loss if self._is_loss_spike else self._scene.levels.norm
        return Search(self._batches.places, measure, self._measure(self._reading), level)

    def _measure(self, reading: Reading) -> float:
        if not reading.is_finite:
            return math.inf
        if not self._reading.is_finite:
            return 0.0
        return reading.loss if self._is_loss_spike else reading.norm

    def _reading_without(self, removed: frozenset[Place], suspects: frozenset[Place] = frozenset()) -> Reading:
        if (removed, suspects) not in self._readings:
            self._readings[removed, suspects] = self._scene.run_passes(self._batches.without(removed, suspects))
        return self._readings[removed, suspects]

    def _in_full(self, window: Window) -> Reading:
        """The passes, in fp32 if the run is in fp16."""
        return self._scene.run_passes(window, precision="fp32" if self._is_fp16 else None)

    @property
    def _is_loss_spike(self) -> bool:
        levels = self._scene.levels
        return self._reading.loss > levels.loss.limit or self._reading.norm <= levels.norm.limit

    @property
    def _is_fp16(self) -> bool:
        return self._scene.phase.scaler is not None

    @functools.cached_property
    def _batches(self) -> Batches:
        return Batches(self._scene)

    @functools.cached_property
    def _origin(self) -> Origin:
        return origin_in(self._scene)


def _or_infinite(value: float) -> float:
    return math.inf if math.isnan(value) else value
