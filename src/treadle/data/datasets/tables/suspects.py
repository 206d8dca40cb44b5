"""What can be read as it stands, but is probably a mistake: identifiers, dates, spellings and decimal marks."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from treadle.core.errors import DataError, note
from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.cells import Cells
from treadle.data.datasets.tables.columns import LIKE_A_NUMBER, Column, read_column
from treadle.data.datasets.text import name_key

# These four match a name's words, as `_words` gives them.
_IDENTIFIER = re.compile(
    r"(.* )?(id|uuid|guid|identifier)( [0-9]+)?|id .*|unnamed [0-9]+.*|"
    r"(row|user|customer|patient|sample|record|item|order|product|object)id"
)
_COUNTER = re.compile(r"[#№]|(null dask )?(index|idx)|level 0|(s|sl|sr|lfd)? ?n[or]|num|row ?(names?|index|n[or])?")
_MAY_BE_SERIAL = re.compile(r"(.* )?(#|number|n[or]|num|code|key|serial)|.*nummer")
_MEASURE = re.compile(
    r"\b(time|timestep|t|x|age|year|month|week|day|hour|minute|second|step|epoch|period|cycle|rank|count|size)s?\b"
)
_MONTH = (
    "jan(uary?|v)?|feb(ruary?)?|f[ée]vr?|mar(ch|s)?|mrz|m[äa]rz?|apr(il)?|avr|ma[iy]|jun[ei]?|juin|jul[iy]?|juil|"
    "aug(ust)?|ao[uû]t|sep(t|tember)?|o[ck]t(ober)?|nov(ember)?|d[eé][cz](ember)?|ene|abr|ago|dic"
)
_DATE_IN_WORDS = (
    rf"(?i)^(\pL{{3,9}}\.?,? )?([0-9]{{1,2}}\.? )?({_MONTH})\.?[-/ '’]{{0,2}}[0-9]{{1,4}}($|[-/ ,])|"  # noqa: RUF001
    r"^(q[1-4][-/ ']{1,2}(fy)?|fy ?)(19|20)?[0-9]{2}$"
)
_YEARS = (1900, 2099)
_DATE_FORMS = ("YYYYMMDD", "YYYYMM", "YYYYMMDDhhmm", "YYYYMMDDhhmmss", "DDMMYYYY", "MMDDYYYY")
_DATE_FIELDS = {"Y": _YEARS, "M": (1, 12), "D": (1, 31), "h": (0, 23), "m": (0, 59), "s": (0, 59)}
_NAMED_AS_DATE = re.compile(r"date|datum|day|month|period|time|\bdt\b")
_FEW_ROWS = 20  # up to this many, values may all differ, or fit a pattern, by chance
_MANY_ROWS = 50


class Suspect(NamedTuple):
    """A likely mistake in a table. `code` is that of its warning, and of its finding in `check`."""

    code: str
    column: str
    problem: str
    remedy: str

    @property
    def message(self) -> str:
        return f"{self.problem} {self.remedy}"


def identifiers(cells: Cells, features: Sequence[Column], meant: Collection[str]) -> list[Suspect]:
    """Return the features that only tell rows apart. If that is all of them, they are what the user means to fit."""
    found = []
    for column in features:
        if column.name not in meant and (problem := _identifies(column, column.name in cells.unnamed)):
            harm = "A model can learn the rows' order from it, or learn them by heart, and its scores will mislead."
            remedy = f'{harm} Leave it out with exclude=["{column.name}"]. {_if_meant(column)}'
            found.append(Suspect("identifier", column.name, f'{cells.path}: column "{column.name}" {problem}.', remedy))
    return found if len(found) < len(features) else []


def read_loosely(cells: Cells, name: str) -> Column:
    """Parse a column as a Table would, or as categories where a Table would refuse it."""
    try:
        return read_column(cells, name, None)
    except DataError:
        return read_column(cells, name, "categorical")


def _identifies(column: Column, is_unnamed: bool) -> str | None:
    """Say why a column is an identifier, or return None."""
    words = "id" if is_unnamed else _words(column.name)
    values, rows = column.values, len(column.values)
    if column.categories is not None:
        is_identifier = _are_names(column.categories, rows, words)
        return (
            f"has {len(column.categories):,} different texts in {rows:,} rows, as identifiers do"
            if is_identifier
            else None
        )
    if _counts_rows(values, words):
        return f"counts the rows, from {values[0]:.0f} to {values[-1]:.0f}"
    if _are_serial_numbers(values, words):
        return f"has {len(np.unique(values)):,} different numbers in {rows:,} rows, as identifiers do"
    return None


def _are_names(texts: list[str], rows: int, words: str) -> bool:
    if _IDENTIFIER.fullmatch(words):
        return _tells_apart(len(texts), rows)
    is_nearly_unique = len(texts) > max(_MANY_ROWS, rows / 2) or len(texts) == rows >= _FEW_ROWS
    return is_nearly_unique and numerals.matches(pa.array(texts), f"{LIKE_A_NUMBER}|{_DATE_IN_WORDS}").mean() < 0.5


def _counts_rows(values: NDArray[Any], words: str) -> bool:
    """Whether the values go up by one in each row. So may a year or an age, so the name or the start must agree."""
    if len(values) < 2 or values[-1] - values[0] != len(values) - 1 or (np.diff(values) != 1).any():
        return False
    if _IDENTIFIER.fullmatch(words) or _COUNTER.fullmatch(words):
        return True
    return values[0] in (0, 1) and len(values) >= _MANY_ROWS and not _MEASURE.search(words)


def _are_serial_numbers(values: NDArray[Any], words: str) -> bool:
    """Whether whole numbers identify rows. Without a name that says so they may be counts, even if they are sorted."""
    is_named_so, is_counter = _IDENTIFIER.fullmatch(words), _COUNTER.fullmatch(words)
    may_be = _MAY_BE_SERIAL.fullmatch(words) and not _MEASURE.search(words)
    if not (is_named_so or is_counter or may_be) or (values != np.rint(values)).any():
        return False
    distinct, rows = len(np.unique(values)), len(values)
    if is_named_so:
        return _tells_apart(distinct, rows)
    # "Order number" is one, and "cell number" is not: serial numbers lie close together, or are all as long.
    are_close = np.ptp(values) < 2 * rows
    are_as_long = values.min() >= 10**4 and np.ptp(np.log10(values) // 1) == 0
    have_gaps = is_counter and (np.diff(values) > 0).all()  # as after rows were filtered out
    return distinct == rows >= _FEW_ROWS and bool(are_close or are_as_long or have_gaps)


def _tells_apart(distinct: int, rows: int) -> bool:
    """Whether an identifier is that of a row, or of a few, such as a patient's. Otherwise it is a category."""
    return distinct == rows >= 5 or distinct > max(_FEW_ROWS, rows / 10)


def _words(name: str) -> str:
    """Return `PassengerId` or `passenger_id` as `passenger id`."""
    return " ".join(re.findall(r"[^\W_]+|[#№]", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def dates(cells: Cells, features: Sequence[Column], meant: Collection[str]) -> Iterator[Suspect]:
    """Yield the features that are dates, and were read as categories or as numbers."""
    for column in features:
        if column.name in meant:
            continue
        if column.categories is None:
            rows = _dates_in_digits(column)
            effect = "as numbers, which jump at the end of a month or a year, and may lose their last digit in float32"
        else:
            rows = _dates_in_words(column.categories, column.values)
            effect = "as categories, which have no order, and no later date is among them"
        if len(rows):
            example = cells.cell(int(rows[0]), column.name)
            problem = f'{cells.path}: column "{column.name}" has dates, such as {example!r}. They are read {effect}.'
            remedy = f'Write days since a fixed date, or a year and a month, or give exclude=["{column.name}"].'
            yield Suspect("date-column", column.name, problem, f"{remedy} {_if_meant(column)}")


def _dates_in_words(categories: list[str], codes: NDArray[Any]) -> Sequence[int] | NDArray[Any]:
    """Return the rows with a date like Jan-24, if nearly all that have a value do. A month alone is a category."""
    texts = pa.array(categories)
    is_date = numerals.matches(texts, _DATE_IN_WORDS)
    if not is_date.any():
        return ()
    rows = np.flatnonzero(is_date[codes])
    return rows if len(rows) >= 0.9 * np.count_nonzero(~numerals.matches(texts, numerals.MISSING)[codes]) else ()


def _dates_in_digits(column: Column) -> Sequence[int] | NDArray[Any]:
    """Return the rows with a value, if all of them are dates in one form, such as 20240131. 0 stands for no date."""
    if (np.abs(column.values[:_FEW_ROWS] - 50_000) < 50_000).any():  # the quick way out, for most columns
        return ()
    rows = np.flatnonzero(np.nan_to_num(column.values))
    values = column.values[rows]
    if not len(rows) or (values != np.rint(values)).any():
        return ()
    is_named_so = _NAMED_AS_DATE.search(_words(column.name))
    forms = _DATE_FORMS if is_named_so or len(np.unique(values)) >= 6 else ["YYYYMMDD"]
    return rows if any(_fits(values, form) for form in forms) else ()


def _fits(values: NDArray[Any], form: str) -> bool:
    """Whether the digits of all values are the fields of `form`, such as YYYYMM."""
    for field in reversed(re.findall("Y+|M+|D+|h+|m+|s+", form)):
        values, part = np.divmod(values, 10 ** len(field))
        least, most = _DATE_FIELDS[field[0]]
        if not least <= part.min() <= part.max() <= most:
            return False
    return not values.any()


def spellings(cells: Cells, columns: Sequence[Column], meant: Collection[str]) -> Iterator[Suspect]:
    """Yield the columns in which two categories differ only in a full stop, or in the form of their letters."""
    for column in columns:
        seen: dict[str, str] = {}
        for number, category in enumerate(() if column.name in meant else column.categories or ()):
            key = name_key(unicodedata.normalize("NFKC", category)).rstrip(".")
            if key and (other := seen.setdefault(key, category)) != category:
                cell = cells.location(int((column.values == number).argmax()), column.name)
                problem = f"{cell}: {category!r} and {other!r} are read as two categories."
                yield Suspect("two-spellings", column.name, problem, f"Spell them alike. {_if_meant(column)}")
                break


def decimal_marks(cells: Cells, columns: Sequence[Column]) -> Iterator[Suspect]:
    """Yield a suspect if the columns differ in their decimal mark. Note where one column decided for another."""
    marks = cells.marks
    if borrowing := [column for column in columns if column.decimal and column.decimal == marks.decimal]:
        more = f" and {len(borrowing) - 1:,} more" if len(borrowing) > 1 else ""
        note(
            f'{cells.path.name}: numbers like 1.234 or 1,234 in "{borrowing[0].name}"{more} are read with the decimal '
            f'mark "{marks.decimal}" that "{marks.shown_by}" has. If that is wrong, give decimal=.'
        )
    if differing := [column for column in columns if column.decimal and column.decimal != marks.decimal]:
        name, other = differing[0].name, marks.shown_by
        problem = f'{cells.path}: column "{name}" is read with a decimal point, and "{other}" with a decimal comma.'
        remedy = f'If "{other}" has no numbers, give categorical=["{other}"]. If 1.234 is 1234, give decimal=",".'
        yield Suspect("decimal-mark", name, problem, remedy)


def _if_meant(column: Column) -> str:
    return f'If it is meant, give {"numeric" if column.categories is None else "categorical"}=["{column.name}"].'
