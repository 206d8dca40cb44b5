"""The table of a run's results, and its learning curves."""

import math
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from treadle.runs.figures import figure_for, literal, written

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(dict[str, list[Any]]):
    """Columns of equal length, with a row for each validation. A missing value is None."""

    def __missing__(self, column: str) -> list[Any]:
        if self:
            raise KeyError(f"{column}: the history has {', '.join(self)}")
        return []  # there is no row yet

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the learning curves, a panel for each quantity, and return the figure.

        With `path` it writes that file and needs no display. Without, the figure is pyplot's: a notebook
        shows it, and in a script `matplotlib.pyplot.show()` does.
        """
        from matplotlib.ticker import MaxNLocator

        panels = self._panels()
        columns = min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        figure = figure_for(path, figsize=(4.2 * columns, 3.2 * rows))
        epochs = self.get("epoch", [])
        across = "epoch" if epochs == list(range(1, len(epochs) + 1)) else "step"
        colours: dict[str, str] = {"train": "C0"}
        for number, (quantity, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            for label, values in curves.items():
                points = [(x, y) for x, y in zip(self[across], values, strict=True) if y is not None]
                colour = colours.setdefault(label, f"C{len(colours)}")
                axes.plot(*zip(*points, strict=True), color=colour, marker=".", label=literal(label))
            axes.set(xlabel=across, title=literal(quantity))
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
    """Columns by quantity and label, so that `train_loss` and each validation set's loss share a panel."""
    named = [name[6:-5] for name in columns if name.startswith("valid_") and name.endswith("_loss")]
    sets = [] if "valid_loss" in columns else [name for name in named if f"train_{name}_loss" not in columns]
    prefixes = [*(f"valid_{name}_" for name in sorted(sets, key=len, reverse=True)), "valid_", "train_"]
    panels: dict[str, dict[str, str]] = {}
    for name in columns:
        if prefix := next((prefix for prefix in prefixes if name.startswith(prefix)), None):
            panels.setdefault(name.removeprefix(prefix), {})[prefix[:-1]] = name
    return panels


def add_row(history: History, row: Mapping[str, Any]) -> None:
    """Append a row, filling with None whatever it or the earlier rows lack."""
    length = len(history.get("step", ()))
    for name in {**history, **row}:
        history.setdefault(name, [None] * length).append(row.get(name))
