"""Parsing numbers from text, with a decimal point or comma and with or without thousands separators."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING = "(?i)^(|n/?a|nan|none|null|nil|missing|[-?.\u2013\u2014]+|#.*)$"
NO_CLASS = re.compile(r"|#?N/?A|n/a|nan|NaN|null|NULL|\?")  # narrower, since "none" and "-" can be real classes

_SIGN = "[-+\u2212]?"
_THOUSANDS = {".": ",", ",": "."}  # for each decimal mark
_SPACES = " '\u00a0\u202f\u2019"  # thousands separators that are never a decimal mark
_PAIR = "^[0-9]{1,2},[1-9][0-9]?$"  # such as "1,2", which may be a list of two answers and no fraction


class Marks(NamedTuple):
    """What is known of a file's decimal mark."""

    decimal: str | None  # None if nothing in the file shows it
    shown_by: str | None = None  # a column that shows it, unless the user gave it
    is_doubtful: bool = False  # whether all cells that show it could be something else
    between_commas: bool = False  # whether commas are the delimiter, which makes a point likely to be a decimal point
    borrowing: Collection[str] = ()  # columns that Arrow parsed with this mark, which their first rows do not show

    @property
    def ambiguous(self) -> str:
        """The marks of which the file leaves open whether they separate thousands."""
        return "" if self.decimal else "," if self.between_commas else ",."

    @property
    def is_borrowed(self) -> bool:
        """Whether one column's mark decides what 1.234 is in another."""
        return self.shown_by is not None and not (self.between_commas and self.decimal == ".")

    def guess_for(self, cells: Any) -> str | None:
        """The decimal mark for a column, if the user should hear of it: it is another column's, or not the file's."""
        if self.shown_by is None:
            return None
        if self.between_commas and self.decimal == "," and self._has_decimal_point(cells):
            return "."
        is_open = ambiguous(cells, ",." if self.is_borrowed else ",").any() and not _own_mark(cells)
        return self.decimal if is_open else None

    def _has_decimal_point(self, cells: Any) -> bool:
        """Whether a column's points are decimal points, though the file's other numbers have decimal commas."""
        if matches(cells, ",").any():
            return False
        has_hundreds = matches(cells, "^[1-9][0-9]{2}$").any()  # 987 beside 1.234 speaks for thousands
        return _own_mark(cells) == "." or bool(self.is_doubtful and ambiguous(cells, ".").any() and not has_hundreds)


def pattern(decimal: str, *, grouped: bool = True) -> str:
    """A regular expression for a cell that is a number. Without `grouped`, only the forms that Arrow can parse."""
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}([{_THOUSANDS[decimal]}{_SPACES}][0-9]{{3}})+)" if grouped else "[0-9]+"
    return f"^{_SIGN if grouped else '-?'}({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?$"


def matches(cells: Any, expression: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, expression), dtype=bool)


def find_marks(columns: Iterable[tuple[str, Any]], given: str | None = None) -> Marks:
    """Find the decimal mark that most cells of these named columns use. 1.234 shows none: it may be a thousand."""
    if given:
        return Marks(given)
    points, commas, is_doubtful = {}, {}, True
    for name, cells in columns:
        point = matches(cells, pattern("."))
        comma = matches(cells, pattern(","))
        if (point | comma).sum() * 2 >= matches(cells, "[0-9]").sum():  # a column of text or dates does not count
            points[name] = (point & ~comma).sum()
            commas[name] = (comma & ~point).sum()
            is_doubtful = is_doubtful and (not commas[name] or commas[name] == matches(cells, _PAIR).sum())
    decimal, counts = (".", points) if sum(points.values()) >= sum(commas.values()) else (",", commas)
    if not any(counts.values()):
        return Marks(None)
    return Marks(decimal, max(counts, key=counts.__getitem__), is_doubtful and decimal == ",")


def _own_mark(cells: Any) -> str | None:
    return find_marks([("", cells)]).decimal


def written(number: float, decimal: str | None) -> str:
    """Return a number as text that is read back as the same number."""
    text = repr(number)
    if decimal is None and re.fullmatch(r"-?[1-9][0-9]{0,2}\.[0-9]{3}", text):
        return text + "0"
    return text.replace(".", decimal or ".")


def ambiguous(cells: Any, marks: str) -> NDArray[np.bool_]:
    """A mask of the cells like 1.234, in which one of `marks` could be the decimal mark or a thousands separator."""
    return matches(cells, f"^{_SIGN}[1-9][0-9]{{0,2}}[{marks}][0-9]{{3}}$")


def parse_numbers(cells: Any, decimal: str) -> NDArray[np.float64]:
    """Parse each cell as a number, with NaN for a cell that is not one."""
    plain = pc.if_else(pc.match_substring_regex(cells, pattern(decimal)), cells, pa.scalar(None, cells.type))
    plain = pc.replace_substring_regex(plain, f"^[+]|[{_THOUSANDS[decimal]}{_SPACES}]", "")
    plain = pc.replace_substring(pc.replace_substring(plain, "\u2212", "-"), decimal, ".")
    return np.array(pc.cast(plain, pa.float64()), dtype=np.float64)
