"""Parsing numbers from text, with a decimal point or comma and with or without thousands separators."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = "(?i)^(|n/?a|nan|none|null|nil|missing|[-?.\u2013\u2014]+|#.*)$"
NO_CLASS = re.compile(r"|#?N/?A|n/a|nan|NaN|null|NULL|\?")  # narrower, since "none" and "-" can be real classes

_SIGN = "[-+\u2212]?"
_THOUSANDS = {".": ",", ",": "."}  # for each decimal mark
_SPACES = " '\u00a0\u202f\u2019"  # thousands separators that are never a decimal mark


def pattern(decimal: str, *, grouped: bool = True) -> str:
    """A regular expression for a cell that is a number. Without `grouped`, only the forms that Arrow can parse."""
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}([{_THOUSANDS[decimal]}{_SPACES}][0-9]{{3}})+)" if grouped else "[0-9]+"
    return f"^{_SIGN if grouped else '-?'}({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"


def matches(cells: Any, expression: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, expression), dtype=bool)


def decimal_mark(columns: Iterable[Any]) -> str | None:
    """The decimal mark that most cells use, or None if no cell shows it. 1.234 does not: it may be a thousand."""
    points = commas = 0
    for cells in columns:
        point = matches(cells, pattern("."))
        comma = matches(cells, pattern(","))
        if (point | comma).sum() * 2 >= matches(cells, "[0-9]").sum():  # a column of text or dates does not count
            points += (point & ~comma).sum()
            commas += (comma & ~point).sum()
    if not points and not commas:
        return None
    return "." if points >= commas else ","


def ambiguous(cells: Any, marks: str) -> NDArray[np.bool_]:
    """A mask of the cells like 1.234, in which one of `marks` could be the decimal mark or a thousands separator."""
    return matches(cells, f"^{_SIGN}[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}$")


def parse_numbers(cells: Any, decimal: str) -> NDArray[np.float64]:
    """Parse each cell as a number, with NaN for a cell that is not one."""
    plain = pc.if_else(pc.match_substring_regex(cells, pattern(decimal)), cells, pa.scalar(None, cells.type))
    plain = pc.replace_substring_regex(plain, f"^[+]|[{_THOUSANDS[decimal]}{_SPACES}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, "\u2212", "-"), decimal, ".")
    return np.array(pc.cast(plain, pa.float64()), dtype=np.float64)
