"""Numbers as people write them, with either decimal mark and with or without grouping."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = "(?i)^(|n/?a|nan|none|null|nil|missing|[-?.\u2013\u2014]+|#.*)$"
NO_CLASS = re.compile(r"|#?N/?A|n/a|nan|NaN|null|NULL|\?")  # narrower, as "none" and "-" may well be classes

_SIGN, _EXPONENT = "[-+\u2212]?", "([eE][-+]?[0-9]+)?"
_SPACES = " '\u00a0\u202f\u2019"  # which only ever group digits


def pattern(decimal: str, *, grouped: bool = True) -> str:
    """A regular expression for a whole cell that is a number."""
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}([{_other(decimal)}{_SPACES}][0-9]{{3}})+)" if grouped else "[0-9]+"
    return f"^{_SIGN if grouped else '-?'}({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+){_EXPONENT}$"


def matches(cells: Any, expression: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, expression), dtype=bool)


def is_missing(cell: str) -> bool:
    return re.match(MISSING, cell) is not None


def decimal_mark(columns: Iterable[Any]) -> str | None:
    """The mark that most cells show to be the decimal one, if any does. 1.234 shows nothing: it may be a thousand."""
    votes: Any = 0, 0
    for cells in columns:
        point, comma = matches(cells, pattern(".")), matches(cells, pattern(","))
        if np.count_nonzero(point | comma) * 2 >= np.count_nonzero(matches(cells, "[0-9]")):
            votes = votes[0] + np.count_nonzero(point & ~comma), votes[1] + np.count_nonzero(comma & ~point)
    return None if not any(votes) else "." if votes[0] >= votes[1] else ","


def two_faced(cells: Any, marks: str) -> NDArray[np.bool_]:
    """Which cells are one number with a decimal point, and another with a decimal comma."""
    return matches(cells, f"^{_SIGN}[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}$")


def numbers_in(cells: Any, decimal: str) -> NDArray[np.float64]:
    """Each cell as a number, or NaN."""
    plain = pc.if_else(pc.match_substring_regex(cells, pattern(decimal)), cells, pa.scalar(None, cells.type))
    plain = pc.replace_substring_regex(plain, f"^[+]|[{_other(decimal)}{_SPACES}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, "\u2212", "-"), decimal, ".")
    return np.array(pc.cast(plain, pa.float64()), dtype=np.float64)


def _other(decimal: str) -> str:
    return "," if decimal == "." else "."
