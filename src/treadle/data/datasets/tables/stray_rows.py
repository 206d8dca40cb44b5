"""Rows that are not examples: totals at the foot of a table, units below its header, and the header again."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from treadle.core.errors import DataError
from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.cells import Cells
from treadle.data.datasets.text import name_key

_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale")


def refuse_stray_rows(cells: Cells, declared: Collection[str]) -> None:
    """In any column, used or not, unless the user has `declared` it to be categories."""
    texts = [name for name in cells.names if cells.is_text(name)]
    for name in (name for name in texts if name not in declared):
        last = len(cells.columns[name]) - 1
        cell = cells.cell(last, name)
        if name_key(cell).rstrip(":") in _TOTALS and _rows_with(cells, name, cell).sum() == 1:
            raise DataError(
                f"{cells.place(last, name)}: {cell!r} marks a row of totals. Remove the row. If it is meant, give "
                f'categorical=["{name}"].'
            )
    named = [name for name in cells.names if name not in cells.unnamed]
    if len(named) > 1 and set(named) <= set(texts) and (again := _rows_with(cells, named[0], named[0])).any():
        for name in named[1:]:
            again &= _rows_with(cells, name, name)
        if again.any():
            raise DataError(
                f"{cells.path}, row {cells.row_number(int(again.argmax()))}, is the header again. Remove it."
            )


def refuse_units(cells: Cells, numeric: Sequence[str]) -> None:
    """A fill would make an example of a first row with a word, found nowhere else, in each column of numbers."""
    if not numeric or not all(map(cells.is_text, numeric)):
        return
    firsts = [cells.cell(0, name) for name in numeric]
    if any(numerals.is_missing(cell) or any(map(str.isdigit, cell)) for cell in firsts):
        return
    if all(_rows_with(cells, name, cell).sum() == 1 for name, cell in zip(numeric, firsts, strict=True)):
        raise DataError(
            f"{cells.place(0, numeric[0])}: {firsts[0]!r} looks like part of a row of units. Remove the row, or if it "
            "is an example, empty such cells."
        )


def _rows_with(cells: Cells, name: str, text: str) -> NDArray[np.bool_]:
    return np.array(pc.equal(cells.text(name), text), dtype=bool)
