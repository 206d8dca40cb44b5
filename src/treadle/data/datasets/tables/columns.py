"""What a column means: numbers or categories. Where its cells leave a doubt, the user is asked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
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

_LIKE_A_NUMBER = r"^[^\pL\pN]{0,3}[0-9]|^(?i:usd|eur|gbp|chf) ?[0-9]|^\pL{3,9}\.? [0-9]{1,2},? [0-9]{4}"
_FEW = 20  # distinct whole numbers, of which a target may well be classes


@dataclass
class Column:
    """One column. `values` are numbers, with NaN where a fill is due, or else positions in `categories`."""

    name: str
    values: NDArray[Any]
    categories: list[str] | None = None


def read_column(cells: Cells, name: str, kind: Kind | None, *, may_fill: bool = False) -> Column:
    """A column of the given kind, or else of the kind that its cells all agree on."""
    arrow = cells.columns[name]
    is_number = pa.types.is_integer(arrow.type) or pa.types.is_floating(arrow.type) or pa.types.is_decimal(arrow.type)
    if kind == "categorical" or (kind is None and name in cells.declared):
        return _categories(name, *cells.distinct(name))
    if is_number:
        values = np.asarray(pc.cast(arrow, pa.float64(), safe=False).combine_chunks())
        return _numbers(cells, name, values, np.isnan(values) if may_fill else None)

    texts, positions = cells.distinct(name)
    numbers = numerals.numbers_in(texts, cells.decimal or ".")
    missing = numerals.matches(texts, numerals.MISSING)
    if kind is None and not _is_numeric(cells, name, texts, positions, ~np.isnan(numbers), missing):
        return _plain_categories(cells, _categories(name, texts, positions))
    if cells.doubtful_marks and (doubtful := numerals.two_faced(texts, cells.doubtful_marks)).any():
        raise _refusal(cells, name, doubtful[positions], "may be a fraction or thousands", 'Give decimal="." or ",".')
    if kind is None and (padded := numerals.matches(texts, "^0[0-9]+$")).any():
        raise _refusal(cells, name, padded[positions], "starts with a zero, as codes do", _choose(name))
    # A cell with digits that is no number may be one with a unit or a slip, so it is never filled.
    fillable = missing | ~numerals.matches(texts, "[0-9]|(?i:^[-+]?inf(inity)?$)")
    return _numbers(cells, name, numbers[positions], fillable[positions] if may_fill else None)


def read_target(cells: Cells, name: str, kind: Kind | None) -> Column:
    """Classes, or numbers to regress on. Whole numbers could be either."""
    column = read_column(cells, name, kind)
    if column.categories is not None:
        for number, category in enumerate(column.categories):
            if not category or (kind is None and numerals.NO_CLASS.fullmatch(category)):
                remedy = (
                    "Give the row its class, or remove it."
                    + f' If it is one, give categorical=["{name}"].' * bool(category)
                )
                raise _refusal(cells, name, column.values == number, "is no class", remedy)
        return column
    if kind is not None or (column.values != np.rint(column.values)).any():
        return column
    distinct = np.unique(column.values)
    counted = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    repeats = len(column.values) >= len(distinct) * (1 if len(distinct) <= _FEW else 5)
    if (counted and repeats) or distinct.tolist() == [-1, 1]:
        note(
            f'{cells.path.name}: "{name}" is read as {len(distinct)} classes. For regression, give numeric=["{name}"].'
        )
        return Column(name, np.searchsorted(distinct, column.values), [str(int(value)) for value in distinct])
    if len(distinct) <= _FEW and len(column.values) >= 2 * len(distinct):
        raise DataError(
            f'{cells.path}: the target "{name}" has {len(distinct)} whole numbers from {distinct[0]:.0f} to '
            f"{distinct[-1]:.0f}, which may be classes or amounts. {_choose(name)}"
        )
    note(f'{cells.path.name}: "{name}" is read as an amount, for regression. For classes, give categorical=["{name}"].')
    return column


def category_name(text: str) -> str:
    """A cell as a category. A column of whole numbers with a gap in it is often written as 1.0, 2.0."""
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", nfc(text))


def sorted_categories(names: Iterable[str]) -> list[str]:
    """Whole numbers by their value, then the rest by the alphabet."""
    return sorted(
        names,
        key=lambda name: (0, int(name), name) if re.fullmatch(r"-?[0-9]{1,30}", name) else (1, name_key(name), name),
    )


def _categories(name: str, texts: Any, positions: NDArray[Any]) -> Column:
    names = list(map(category_name, texts.to_pylist()))
    categories = sorted_categories(set(names))
    numbers = {category: number for number, category in enumerate(categories)}
    return Column(name, np.array([numbers[each] for each in names], np.int32)[positions], categories)


def _is_numeric(cells: Cells, name: str, texts: Any, positions: NDArray[Any], parsed: Any, missing: Any) -> bool:
    counts = np.bincount(positions, minlength=len(texts))
    if missing.all():
        raise DataError(f'{cells.path}: column "{name}" has no values. Leave it out with exclude=["{name}"].')
    if 2 * counts[parsed].sum() >= counts[~missing].sum():
        return True
    if parsed.any():
        raise _refusal(cells, name, parsed[positions], "is a number in a column of text", _choose(name))
    if not numerals.matches(texts, "[0-9]").any():
        return False
    alike = numerals.matches(texts, _LIKE_A_NUMBER)
    if 2 * counts[alike].sum() >= counts[~missing].sum():
        remedy = f'Write plain numbers there, or give exclude=["{name}"] or categorical=["{name}"].'
        raise _refusal(cells, name, alike[positions], "looks like a date or an amount, but is no number", remedy)
    return False


def _plain_categories(cells: Cells, column: Column) -> Column:
    """Refuse text that the user has not declared, if it is likelier to be a slip than a category."""
    assert column.categories is not None
    remedy, seen = f'If it is meant, give categorical=["{column.name}"].', dict[str, str]()
    for number, category in enumerate(column.categories):
        if (twin := seen.setdefault(name_key(category), category)) != category:
            raise _refusal(
                cells, column.name, column.values == number, f"is {twin!r} elsewhere", f"Spell them alike. {remedy}"
            )
    if len(column.categories) > max(50, len(column.values) / 2):
        raise DataError(
            f'{cells.path}: column "{column.name}" has {len(column.categories):,} different texts in '
            f'{len(column.values):,} rows, as names do. Leave it out with exclude=["{column.name}"]. {remedy}'
        )
    return column


def _numbers(cells: Cells, name: str, values: NDArray[np.float64], fillable: NDArray[np.bool_] | None) -> Column:
    limit = np.finfo(np.float32).max
    if not -limit <= values.min() <= values.max() <= limit:
        wrong = ~(np.abs(values) <= limit)
        if (stray := wrong if fillable is None else wrong & ~fillable).any():
            fill = f' For a feature, fill={{"{name}": "median"}} stands in for cells without digits.' * (
                fillable is None
            )
            remedy = f'Correct it, remove the row, or give categorical=["{name}"].{fill}'
            raise _refusal(
                cells, name, stray, "is too large" if abs(values[stray][0]) > limit else "is no number", remedy
            )
        note(f'{cells.path.name}: filling {wrong.sum():,} of the {len(values):,} cells in "{name}".')
    return Column(name, values)


def _refusal(cells: Cells, name: str, rows: NDArray[np.bool_], problem: str, remedy: str) -> DataError:
    row, count = int(rows.argmax()), int(rows.sum())
    text = cells.cell(row, name)
    cell = f"{text[:60]!r} {problem}" if text else "the cell is empty"
    more = f" The column has {count - 1:,} more like it." * (count > 1)
    return DataError(f"{cells.place(row, name)}: {cell}.{more} {remedy}")


def _choose(name: str) -> str:
    return f'Say which with categorical=["{name}"] or numeric=["{name}"].'
