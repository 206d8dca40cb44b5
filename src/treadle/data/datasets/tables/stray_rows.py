"""Checks for rows that are not examples: a last row of totals, a first row of units, or a repeated header."""

import re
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
    """Raise on a repeated header, or on a last row like "Total" in a column that is not `declared` categorical."""
    texts = [name for name in cells.names if cells.is_text(name)]
    for name in [name for name in texts if name not in declared]:
        last = len(cells.columns[name]) - 1
        cell = cells.cell(last, name)
        if name_key(cell).rstrip(":") in _TOTALS and _rows_with(cells, name, cell).sum() == 1:
            remedy = f'Remove the row. If it is meant, give categorical=["{name}"].'
            raise cells.error(last, name, f"{cell!r} marks a row of totals. {remedy}")
    named = [name for name in cells.names if name not in cells.unnamed]
    if len(named) > 1 and set(named) <= set(texts) and _rows_with(cells, named[0], named[0]).any():
        is_header = np.all([_rows_with(cells, name, name) for name in named], axis=0)
        if is_header.any():
            row = cells.row_number(int(is_header.argmax()))
            raise DataError(f"{cells.path}, row {row}, is the header again. Remove it.")


def refuse_units(cells: Cells, numeric: Sequence[str]) -> None:
    """Raise if each numeric column starts with a unique word, such as "kg". `fill` would make that row an example."""
    if not numeric or not all(map(cells.is_text, numeric)):
        return
    firsts = [cells.cell(0, name) for name in numeric]
    if any(re.match(numerals.MISSING, cell) or any(map(str.isdigit, cell)) for cell in firsts):
        return
    if all(_rows_with(cells, name, cell).sum() == 1 for name, cell in zip(numeric, firsts, strict=True)):
        remedy = "Remove the row, or if it is an example, empty such cells."
        raise cells.error(0, numeric[0], f"{firsts[0]!r} looks like part of a row of units. {remedy}")


def _rows_with(cells: Cells, name: str, text: str) -> NDArray[np.bool_]:
    return np.array(pc.equal(cells.text(name), text), dtype=bool)
