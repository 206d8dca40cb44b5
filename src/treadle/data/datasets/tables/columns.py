"""Interpreting a column as numeric or categorical. If that is unclear, an error names the argument to decide it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from treadle.core.errors import DataError, note
from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.cells import Cells
from treadle.data.datasets.text import name_key, nfc

Kind = Literal["numeric", "categorical"]

LIKE_A_NUMBER = r"^[^\pL\pN]{0,3}[0-9]|^(?i:usd|eur|gbp|chf) ?[0-9]|^\pL{3,9}\.? [0-9]{1,2},? [0-9]{4}"
_FEW_VALUES = 20  # a target with at most this many distinct integers may be classes


@dataclass
class Column:
    """A parsed column. `values` are indices into `categories`, or else numbers with NaN in the cells to fill."""

    name: str
    values: NDArray[Any]
    categories: list[str] | None = None
    decimal: str | None = None  # the decimal mark, if it was a guess


def read_column(cells: Cells, name: str, kind: Kind | None, *, may_fill: bool = False) -> Column:
    """Parse a column as `kind`, or infer the kind from its cells. With `may_fill`, missing numbers are allowed."""
    arrow = cells.columns[name]
    is_number = pa.types.is_integer(arrow.type) or pa.types.is_floating(arrow.type) or pa.types.is_decimal(arrow.type)
    if kind == "categorical" or (kind is None and name in cells.declared):
        return _categories(name, *cells.distinct(name))
    if is_number:
        values = np.asarray(pc.cast(arrow, pa.float64(), safe=False).combine_chunks())
        column = _numbers(cells, name, values, np.isnan(values) if may_fill else None)
        return replace(column, decimal=cells.marks.decimal) if name in cells.marks.borrowing else column

    texts, codes = cells.distinct(name)
    guess = cells.marks.guess_for(texts)
    numbers = numerals.parse_numbers(texts, guess or cells.marks.decimal or ".")
    missing = numerals.matches(texts, numerals.MISSING)
    if kind is None and not _is_numeric(cells, name, texts, codes, ~np.isnan(numbers), missing):
        return _check_categories(cells, _categories(name, texts, codes))
    if cells.marks.ambiguous and (ambiguous := numerals.ambiguous(texts, cells.marks.ambiguous)).any():
        raise _cell_error(cells, name, ambiguous[codes], "may be a fraction or thousands", 'Give decimal="." or ",".')
    if kind is None and (padded := numerals.matches(texts, "^0[0-9]+$")).any():
        raise _cell_error(cells, name, padded[codes], "starts with a zero, as codes do", _ask_for_kind(name))
    # A cell such as "12 kg" holds a value with a unit or a typo, so it is never filled.
    fillable = missing | ~numerals.matches(texts, "[0-9]|(?i:^[-+]?inf(inity)?$)")
    return replace(_numbers(cells, name, numbers[codes], fillable[codes] if may_fill else None), decimal=guess)


def read_target(cells: Cells, name: str, kind: Kind | None) -> Column:
    """Parse a target column as classes or as numbers for regression. Integers could be either, so it says which."""
    column = read_column(cells, name, kind)
    if column.categories is not None:
        for number, category in enumerate(column.categories):
            if not category or (kind is None and numerals.NO_CLASS.fullmatch(category)):
                remedy = "Give the row its class, or remove it."
                if category:
                    remedy += f' If it is one, give categorical=["{name}"].'
                raise _cell_error(cells, name, column.values == number, "is no class", remedy)
        return column
    if kind is not None or (column.values != np.rint(column.values)).any():
        return column
    distinct = np.unique(column.values)
    is_consecutive = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    repeats = len(column.values) >= len(distinct) * (1 if len(distinct) <= _FEW_VALUES else 5)
    if (is_consecutive and repeats) or distinct.tolist() == [-1, 1]:
        remedy = f'For regression, give numeric=["{name}"].'
        note(f'{cells.path.name}: "{name}" is read as {len(distinct)} classes. {remedy}')
        return Column(name, np.searchsorted(distinct, column.values), [str(int(value)) for value in distinct])
    if len(distinct) <= _FEW_VALUES and len(column.values) >= 2 * len(distinct):
        raise DataError(
            f'{cells.path}: the target "{name}" has {len(distinct)} whole numbers from {distinct[0]:.0f} to '
            f"{distinct[-1]:.0f}, which may be classes or amounts. {_ask_for_kind(name)}"
        )
    note(f'{cells.path.name}: "{name}" is read as an amount, for regression. For classes, give categorical=["{name}"].')
    return column


def note_empty_categories(cells: Cells, features: Sequence[Column]) -> None:
    """Name the features with an empty category, in a format in which a cell that shows something may read as empty."""
    names = [column.name for column in features if "" in (column.categories or ())]
    if names and cells.why_empty:
        note(f"{cells.path.name}: in {names[:10]}, an empty cell is a category of its own.{cells.why_empty}")


def category_name(text: str) -> str:
    """Return a cell's category. 1.0 becomes 1, because pandas writes integers so in a column with missing values."""
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", nfc(text))


def sorted_categories(names: set[str]) -> list[str]:
    """Sort categories: integers by value, and then the rest alphabetically."""
    integers = {name for name in names if re.fullmatch(r"-?[0-9]{1,30}", name)}
    words = sorted(names - integers, key=lambda name: (name_key(name), name))
    return sorted(integers, key=lambda name: (int(name), name)) + words


def _categories(name: str, texts: Any, codes: NDArray[Any]) -> Column:
    names = list(map(category_name, texts.to_pylist()))
    categories = sorted_categories(set(names))
    numbers = {category: number for number, category in enumerate(categories)}
    return Column(name, np.array([numbers[each] for each in names], np.int32)[codes], categories)


def _is_numeric(cells: Cells, name: str, texts: Any, codes: NDArray[Any], parsed: Any, missing: Any) -> bool:
    """Whether at least half of the cells that are not missing are numbers. The last two arguments mask `texts`."""
    counts = np.bincount(codes, minlength=len(texts))
    if missing.all():
        raise DataError(
            f'{cells.path}: column "{name}" has no values.{cells.why_empty} Leave it out with exclude=["{name}"].'
        )
    if 2 * counts[parsed].sum() >= counts[~missing].sum():
        return True
    if parsed.any():
        raise _cell_error(cells, name, parsed[codes], "is a number in a column of text", _ask_for_kind(name))
    alike = numerals.matches(texts, LIKE_A_NUMBER)
    if 2 * counts[alike].sum() >= counts[~missing].sum():
        remedy = f'Write plain numbers there, or give exclude=["{name}"] or categorical=["{name}"].'
        raise _cell_error(cells, name, alike[codes], "looks like a date or an amount, but is no number", remedy)
    return False


def _check_categories(cells: Cells, column: Column) -> Column:
    """Return a column inferred as categorical, unless it has two spellings of a category or looks like IDs."""
    assert column.categories is not None
    remedy = f'If it is meant, give categorical=["{column.name}"].'
    seen: dict[str, str] = {}
    for number, category in enumerate(column.categories):
        if (spelling := seen.setdefault(name_key(category), category)) != category:
            rows = column.values == number
            raise _cell_error(cells, column.name, rows, f"is {spelling!r} elsewhere", f"Spell them alike. {remedy}")
    if len(column.categories) > max(50, len(column.values) / 2):
        raise DataError(
            f'{cells.path}: column "{column.name}" has {len(column.categories):,} different texts in '
            f'{len(column.values):,} rows, as names do. Leave it out with exclude=["{column.name}"]. {remedy}'
        )
    return column


def _numbers(cells: Cells, name: str, values: NDArray[np.float64], fillable: NDArray[np.bool_] | None) -> Column:
    """Return a numeric column, after checking that each value fits in a float32 or is `fillable`."""
    limit = np.finfo(np.float32).max
    invalid = ~(np.abs(values) <= limit)  # NaN is invalid too
    refused = invalid if fillable is None else invalid & ~fillable
    if refused.any():
        problem = "is too large" if abs(values[refused][0]) > limit else "is no number"
        remedy = f'Correct it, remove the row, or give categorical=["{name}"].'
        filling = f'For a feature, fill={{"{name}": "median"}} stands in for cells without digits.'
        if cells.is_like:
            remedy = "Correct it, or remove the row."
            filling = "To have a feature's cells without digits filled, train with fill=."
        if fillable is None:
            remedy += f" {filling}"
        raise _cell_error(cells, name, refused, problem, remedy)
    if invalid.any():
        note(f'{cells.path.name}: filling {invalid.sum():,} of the {len(values):,} cells in "{name}".')
    return Column(name, values)


def _cell_error(cells: Cells, name: str, rows: NDArray[np.bool_], problem: str, remedy: str) -> DataError:
    """Return an error that shows the first cell in the mask `rows`, and counts the others."""
    row = int(rows.argmax())
    text = cells.cell(row, name)
    cell = f"{text[:60]!r} {problem}" if text else "the cell is empty"
    more = f" The column has {rows.sum() - 1:,} more like it." if rows.sum() > 1 else ""
    why = _other_mark(cells, text) if text else cells.why_empty
    return cells.error(row, name, f"{cell}.{why}{more} {remedy}")


def _other_mark(cells: Cells, text: str) -> str:
    """Explain that a cell is no number only because of the decimal mark that the rest of the file has."""
    marks = cells.marks
    fitting = [mark for mark in ".," if re.fullmatch(numerals.pattern(mark), text)]
    if marks.shown_by is None or not fitting or marks.decimal in fitting:
        return ""
    return f' The file\'s decimal mark is "{marks.decimal}", as in column "{marks.shown_by}".'


def _ask_for_kind(name: str) -> str:
    return f'Say which with categorical=["{name}"] or numeric=["{name}"].'
