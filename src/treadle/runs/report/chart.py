"""Line charts as SVG. Importing matplotlib would add a second to every run."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.runs.report.markup import Markup, tag

Point = tuple[float, float]

_COLOURS = ("#2f7ed8", "#e8710a", "#1a9e66", "#d6336c", "#8a63d2", "#a0762c", "#12a4b8", "#7d8590")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 440, 250, 58, 18, 12, 36
_FEW = 40  # points, each of which gets a dot


class Curve(NamedTuple):
    label: str
    points: list[Point]
    colour: int
    is_faint: bool = False
    best: Point | None = None


def chart(title: str, curves: Sequence[Curve], *, from_zero: bool = False, is_share: bool = False) -> Markup:
    xs, ys = ([point[k] for curve in curves for point in curve.points] for k in (0, 1))
    across = _ticks(0, max(*xs, 4))
    up = _ticks(0, 1) if is_share else _ticks(0 if from_zero else min(ys), max(ys))
    x, y = _scale(across, _LEFT, _WIDTH - _RIGHT), _scale(up, _HEIGHT - _BOTTOM, _TOP)
    parts = [tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y(tick), y2=y(tick)) for tick in up]
    parts += [
        tag("text", f"{k:.0%}" if is_share else _label(k), x=_LEFT - 6, y=y(k) + 4, text_anchor="end") for k in up
    ]
    parts += [tag("text", _label(k), x=x(k), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle") for k in across]
    parts.append(tag("text", "step", x=(_WIDTH + _LEFT - _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"))
    keys = []
    for curve in curves:
        colour, opacity = _COLOURS[curve.colour % len(_COLOURS)], 0.4 if curve.is_faint else 1
        path = " ".join(f"{x(step)},{y(value)}" for step, value in curve.points)
        parts.append(tag("polyline", tag("title", curve.label), points=path, stroke=colour, opacity=opacity))
        for step, value in curve.points if len(curve.points) <= _FEW else ():
            hint = tag("title", f"{curve.label}: {value:.5g} at step {step}")
            parts.append(tag("circle", hint, cx=x(step), cy=y(value), r=2.5, fill=colour, opacity=opacity))
        if curve.best is not None:
            hint = tag("title", f"best: {curve.best[1]:.5g} at step {curve.best[0]}")
            parts.append(
                tag("circle", hint, cx=x(curve.best[0]), cy=y(curve.best[1]), r=7, stroke=colour, class_="best")
            )
        if curve.label:
            keys.append(tag("span", tag("i", style=f"background:{colour};opacity:{opacity}"), curve.label))
    keys += [tag("span", "\u25ef best")] * any(curve.best for curve in curves)
    picture = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, tag("p", *keys))


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers that take in the range."""
    if most - least <= max(1e-9 * abs(most), 1e-300):
        least, most = least - (abs(least) / 10 or 1), most + (abs(most) / 10 or 1)
    power = 10 ** math.floor(math.log10((most - least) / 5))
    step = next(power * k for k in (1, 2, 5, 10) if (most - least) / (power * k) <= 6)
    return [k * step for k in range(math.floor(least / step + 1e-9), math.ceil(most / step - 1e-9) + 1)]


def _scale(ticks: list[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _label(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 and value == round(value) else f"{value:.6g}"
