"""The geometry of the report's line charts, which are SVG because importing matplotlib adds a second to a run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

Point = tuple[float, float]  # a step, and the value there

_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e66", "#d6336c", "#8a63d2", "#a0762c", "#12a4b8", "#7d8590")


class Curve(NamedTuple):
    label: str
    points: list[Point]
    colour: str
    opacity: float = 1
    best: Point | None = None


class Chart:
    """Curves and axis labels, placed in pixels for the template to draw."""

    width, height = 440, 250
    left, right, top, bottom = 58, 422, 12, 214  # the edges of the plotting area
    max_dots = 40  # a curve with more points than this is only a line

    def __init__(self, title: str, curves: Sequence[Curve], *, from_zero: bool = False, is_share: bool = False) -> None:
        self.title = title
        self.curves = curves
        steps, values = zip(*(point for curve in curves for point in curve.points), strict=True)
        self._x_ticks = _ticks(0, max(*steps, 4))
        self._y_ticks = _ticks(0, 1) if is_share else _ticks(0 if from_zero else min(values), max(values))
        self.x_axis = [(self.x(tick), _label(tick)) for tick in self._x_ticks]
        self.y_axis = [(self.y(tick), f"{tick:.0%}" if is_share else _label(tick)) for tick in self._y_ticks]

    def x(self, step: float) -> float:
        return _pixel(step, self._x_ticks, self.left, self.right)

    def y(self, value: float) -> float:
        return _pixel(value, self._y_ticks, self.bottom, self.top)

    def polyline(self, curve: Curve) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in curve.points)


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that cover the range."""
    if high - low <= max(1e-9 * abs(high), 1e-300):  # a flat curve
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    spacing = next(power * k for k in (1, 2, 5, 10) if (high - low) / (power * k) <= 6)
    return [k * spacing for k in range(math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9) + 1)]


def _pixel(value: float, ticks: list[float], start: float, end: float) -> float:
    return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 and value == round(value) else f"{value:.6g}"
