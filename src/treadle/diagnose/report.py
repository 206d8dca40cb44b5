"""The base class of the tools' results, which print as short reports, and helpers to lay them out."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.runs.progress import Progress

R = TypeVar("R", bound="Report")

_WIDTH = 100


@dataclass(frozen=True)
class Report:
    def as_dict(self) -> dict[str, Any]:
        """The report as JSON's values. A NaN or an infinity is None."""
        content: dict[str, Any] = _plain(dataclasses.asdict(self))
        return content


def show(report: R, quiet: bool = False) -> R:
    """Print a report unless `quiet`, and return it."""
    if not quiet:
        Progress().say(str(report))
    return report


def entry(label: str, text: str) -> str:
    """Wrap `text` as a paragraph that starts with `label`, and is indented by its width."""
    return textwrap.fill(text, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a table, with the first column aligned left and the others right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
