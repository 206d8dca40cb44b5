"""Finding the examples without which a step goes well, by halving."""

import math
from collections.abc import Callable, Sequence

from treadle.diagnose.explain.readings import Level
from treadle.diagnose.explain.values import Place

# How bad the step is without some examples. The second set are suspects too, which should not stand in for them.
Measure = Callable[[frozenset[Place], frozenset[Place]], float]

MOST_CULPRITS = 16  # that are looked for one by one
_NONE = frozenset[Place]()


class Search:
    """Looks among `places` for the few that raise a measure from its `level` to `value`, which may be infinite."""

    def __init__(self, places: Sequence[Place], measure: Measure, value: float, level: Level) -> None:
        self._places, self._measure, self._value = places, measure, value
        self._usual, self._margin = (level.usual, level.limit - level.usual) if level.values else (0.0, 0.0)

    def confirmed(self, suspects: Sequence[Place]) -> list[Place]:
        """Those of the suspects that matter, worst first, if the step goes well without them. Otherwise none."""
        if not suspects or not self._is_cured(rest := self._without(suspects)):
            return []
        if len(suspects) == 1 or len(suspects) > MOST_CULPRITS:
            return list(suspects)
        rises = {each: self._without(set(suspects) - {each}) - rest for each in suspects}
        least = self._least_effect(max(rises.values()))
        culprits = sorted((each for each in suspects if rises[each] >= least), key=lambda each: -rises[each])
        return culprits if culprits and self._is_cured(self._without(culprits)) else list(suspects)

    def culprits(self) -> list[Place]:
        """Take out the worst example until the rest are usual. Returns none if that takes too many."""
        found: list[Place] = []
        rest, first_drop = self._value, 0.0
        while len(found) < min(MOST_CULPRITS, max(len(self._places) // 2, 1)):
            worst = self.worst(frozenset(found))
            before, rest = rest, self._without([*found, worst])
            first_drop = first_drop or before - rest
            if math.isfinite(before) and before - rest < self._least_effect(first_drop) and self._is_cured(before):
                break
            found.append(worst)
            if math.isfinite(rest) and (math.isinf(self._value) or rest - self._usual <= self._margin):
                break
        return self.confirmed(found)

    def worst(self, removed: frozenset[Place] = _NONE) -> Place:
        suspects = [place for place in self._places if place not in removed]
        while len(suspects) > 1:
            halves = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            without_first, without_second = (self._measure(removed | set(h), frozenset(suspects)) for h in halves)
            if without_first == without_second == math.inf:  # each half has a culprit, so one is set aside for now
                removed |= set(halves[1])
            suspects = halves[0] if without_first <= without_second else halves[1]
        return suspects[0]

    def _without(self, places: Sequence[Place] | set[Place]) -> float:
        return self._measure(frozenset(places), _NONE)

    def _is_cured(self, rest: float) -> bool:
        if math.isinf(self._value):
            return math.isfinite(rest)
        excess = self._value - self._usual
        leeway = min(excess / 3, max(10 * self._margin, excess / 100)) if self._margin else excess / 3
        return rest - self._usual <= max(min(self._margin, excess / 2), leeway)

    def _least_effect(self, worst: float) -> float:
        """What a further example must add to be blamed: about as much as the worst, or a clear spike of its own."""
        return min(worst / 2, max(3 * self._margin, worst / 10))
