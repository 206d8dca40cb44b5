"""The table of a run's results, and its learning curves."""

import math
import os
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from treadle.runs.columns import is_result
from treadle.runs.figures import figure_for, literal, written

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[Any]]):
    """A run's results: a dict of equal-length lists, with one row for each validation. A missing value is None."""

    def __missing__(self, column: str) -> list[Any]:
        if self:
            raise KeyError(f"{column}: the history has {', '.join(self)}")
        return []  # there is no row yet

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the learning curves, a panel for each quantity, and return the figure.

        With `path` it writes that file and needs no display. Without `path` it is a pyplot figure: a notebook
        shows it, and a script can call `matplotlib.pyplot.show()`.
        """
        from matplotlib.ticker import MaxNLocator

        panels = self._panels()
        columns = min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = figure_for(path, figsize=(4.2 * columns, 3.2 * rows))
        epochs = self.get("epoch", [])
        x_column = "epoch" if epochs == list(range(1, len(epochs) + 1)) else "step"
        colours: dict[str, str] = {"train": "C0"}
        for number, (quantity, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            for label, values in curves.items():
                points = [(x, y) for x, y in zip(self[x_column], values, strict=True) if y is not None]
                colour = colours.setdefault(label, f"C{len(colours)}")
                axes.plot(*zip(*points, strict=True), color=colour, marker=".", label=literal(label))
            axes.set(xlabel=x_column, title=literal(quantity))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            if axes.lines and quantity != "learning rate":
                axes.legend()
        return written(figure, path)

    def _panels(self) -> dict[str, dict[str, list[Any]]]:
        panels = {
            quantity: {label: self[name] for label, name in each.items()} for quantity, each in panels_of(self).items()
        }
        if len(set(self.get("lr", ()))) > 1:
            panels["learning rate"] = {"train": self["lr"]}
        return panels or {"loss": {}}


def panels_of(columns: Collection[str]) -> dict[str, dict[str, str]]:
    """Group columns as `{quantity: {data set: column}}`, so that training and validation losses share a panel."""
    matches = [re.fullmatch("valid_(.*)_loss", name, re.DOTALL) for name in columns if "valid_loss" not in columns]
    set_names = [match[1] for match in matches if match and f"train_{match[1]}_loss" not in columns]
    prefixes = [*(f"valid_{name}_" for name in sorted(set_names, key=len, reverse=True)), "valid_", "train_"]
    panels: dict[str, dict[str, str]] = {}
    for name in columns:
        if prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None):
            panels.setdefault(name.removeprefix(prefix), {})[prefix[:-1]] = name
        elif is_result(name):
            panels.setdefault(name, {})["logged"] = name
    return panels


def add_row(history: History, row: Mapping[str, Any]) -> None:
    """Append a row, filling with None whatever it or the earlier rows lack."""
    length = len(history.get("step", ()))
    for name in {**history, **row}:
        history.setdefault(name, [None] * length).append(row.get(name))
