"""Making a matplotlib figure for a file, a window or a notebook."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_for(path: str | os.PathLike[str] | None, figsize: tuple[float, float]) -> "Figure":
    """Pyplot's, unless it is for a file, which needs no display."""
    from matplotlib.figure import Figure

    if path is not None:
        return Figure(figsize=figsize, layout="constrained")
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=figsize, layout="constrained")
    if "inline" in pyplot.get_backend():
        # A notebook shows a figure for being a cell's value, and at the cell's end for being open. Once is enough.
        def show_once() -> None:
            pyplot.close(figure)
            delattr(figure, "_ipython_display_")
            sys.modules["IPython.display"].display(figure)

        figure._ipython_display_ = show_once  # type: ignore[attr-defined]
    return figure


def written(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """The figure, once it is in its file, if it is for one."""
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
    return figure


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # or matplotlib reads a user's name as a formula
