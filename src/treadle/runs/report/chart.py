"""The geometry of the report's line charts, which are SVG because importing matplotlib adds a second to a run."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]  # a step, and the value there

_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e66", "#d6336c", "#8a63d2", "#a0762c", "#12a4b8", "#7d8590")
_MARK_WIDTH = 6  # pixels. Of the marks that are closer, only the largest is drawn


class Curve(NamedTuple):
    label: str
    points: list[Point]
    colour: str
    opacity: float = 1
    best: Point | None = None


class Mark(NamedTuple):
    """Something that happened at a step."""

    kind: str  # "spike", "failure" or "fork"
    step: float
    text: str
    size: float = 0


class Chart:
    """Curves, marks and axis labels, placed in pixels for the template to draw."""

    width, height = 440, 250
    left, right, top, bottom = 58, 414, 12, 214  # the edges of the plotting area
    max_dots = 40  # a curve with more points than this is only a line

    def __init__(
        self,
        title: str,
        curves: Sequence[Curve],
        marks: Sequence[Mark] = (),
        *,
        from_zero: bool = False,
        is_share: bool = False,
        is_log: bool = False,
    ) -> None:
        self.title, self.curves, self._is_log = title, curves, is_log
        steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
        self._x_ticks = _ticks(0, max(*steps, *(mark.step for mark in marks), 4))
        if is_log:
            self._y_ticks = _log_ticks(min(values), max(values))
        else:
            self._y_ticks = _ticks(0, 1) if is_share else _ticks(0 if from_zero else min(values), max(values))
        self.x_axis = [(self.x(tick), _step_label(tick)) for tick in self._x_ticks]
        self.y_axis = [(self.y(tick), f"{tick:.0%}" if is_share else _label(tick)) for tick in self._y_ticks]
        by_size = sorted(marks, key=lambda mark: mark.size)
        self.marks = list({(mark.kind, self.x(mark.step) // _MARK_WIDTH): mark for mark in by_size}.values())

    def x(self, step: float) -> float:
        return _pixel(step, self._x_ticks[0], self._x_ticks[-1], self.left, self.right)

    def y(self, value: float) -> float:
        place = value, self._y_ticks[0], self._y_ticks[-1]
        value, low, high = map(math.log10, place) if self._is_log else place
        return _pixel(value, low, high, self.bottom, self.top)

    def polyline(self, curve: Curve, most: int) -> str:
        """Returns about `most` points at most. Of those that are side by side, the highest and the lowest stay."""
        points = curve.points
        if len(points) > most:
            columns = itertools.groupby(points, lambda point: point[0] * most // (2 * self._x_ticks[-1]))
            kept = [point for _, column in columns for point in _extremes(list(column))]
            points = [points[0], *kept[: most + 2], points[-1]]  # there are more only if the steps are out of order
        return " ".join(f"{self.x(step):g},{self.y(value):g}" for step, value in points)


def log_chart(title: str, curves: Sequence[Curve], marks: Sequence[Mark]) -> Chart | None:
    """Returns the curves on a log scale, without any zeros, or None if they have a negative value or only zeros."""
    if any(value < 0 for curve in curves for _, value in curve.points):
        return None
    positive = [
        curve._replace(points=points, best=curve.best if curve.best and curve.best[1] > 0 else None)
        for curve in curves
        if (points := [point for point in curve.points if point[1] > 1e-300])
    ]
    return Chart(f"{title}, log scale", positive, marks, is_log=True) if positive else None


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _extremes(points: list[Point]) -> list[Point]:
    return sorted({extreme(points, key=lambda point: point[1]) for extreme in (min, max)})


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that cover the range."""
    if high - low <= max(1e-9 * abs(high), 1e-300):  # a flat curve
        margin = abs(high) / 10 if abs(high) > 1e-290 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    spacing = next(power * k for k in (1, 2, 5, 10) if (high - low) / (power * k) <= 6)
    return [k * spacing for k in range(math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Returns positive round numbers that cover the range: powers of ten, and over a short range some between."""
    if high < 3 * low and (ticks := _ticks(low, high))[0] > 0:
        return ticks
    first, last = math.floor(math.log10(low)), math.floor(math.log10(high)) + 1
    if high > 300 * low:
        every = math.ceil((last - first) / 6)
        return [10.0 ** min(exponent, 300) for exponent in range(first, last + every, every)]
    ticks = [k * 10.0**exponent for exponent in range(first - 1, last + 1) for k in (1, 2, 5)]
    start = max(k for k, tick in enumerate(ticks) if tick <= low)
    return ticks[start : next(k for k, tick in enumerate(ticks) if tick >= high and k > start) + 1]


def _pixel(value: float, low: float, high: float, start: float, end: float) -> float:
    return round(start + (end - start) * min(max((value - low) / (high - low), 0), 1), 1)


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 and value == round(value) else f"{value:.6g}"


def _step_label(step: float) -> str:
    return f"{step / 1e6:.6g}M" if step >= 1e6 else f"{step / 1000:.6g}k" if step >= 10_000 else _label(step)
