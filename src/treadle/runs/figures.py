"""Making a matplotlib figure for a file, a window or a notebook."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def figure_for(path: str | os.PathLike[str] | None, figsize: tuple[float, float]) -> "Figure":
    """Returns a pyplot figure or, if it is to be saved to `path`, a standalone one that needs no display."""
    from matplotlib.figure import Figure

    if path is not None:
        return Figure(figsize=figsize, layout="constrained")
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=figsize, layout="constrained")
    if "inline" in pyplot.get_backend():
        # Jupyter would draw it twice: as the cell's value, and as an open figure when the cell ends.
        def show_once() -> None:
            pyplot.close(figure)
            delattr(figure, "_ipython_display_")
            sys.modules["IPython.display"].display(figure)

        figure._ipython_display_ = show_once  # type: ignore[attr-defined]
    return figure


def written(figure: "Figure", path: str | os.PathLike[str] | None) -> "Figure":
    """Save the figure if there is a `path`, and return it."""
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=120)
    return figure


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would read text between dollar signs as a formula
