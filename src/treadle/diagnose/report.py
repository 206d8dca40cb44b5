"""What every tool returns: data that prints as a short report."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from treadle.runs.progress import Progress

_WIDTH = 100


@dataclass(frozen=True)
class Report:
    def as_dict(self) -> dict[str, Any]:
        """The report as JSON's values. A NaN or an infinity is None."""
        content: dict[str, Any] = _plain(dataclasses.asdict(self))
        return content

    def _shown(self, quiet: bool) -> Self:
        if not quiet:
            Progress().say(str(self))
        return self


def entry(label: str, text: str) -> str:
    """A paragraph that hangs from its label."""
    return textwrap.fill(text, _WIDTH, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False)


def columns(rows: Iterable[Sequence[str]]) -> list[str]:
    """The lines of a table, with its first column to the left and the others to the right."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
