"""Checks for rows that are not examples: a summary such as totals, a first row of units, or a repeated header."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from treadle.core.errors import DataError
from treadle.data.datasets.tables import numerals
from treadle.data.datasets.tables.cells import Cells
from treadle.data.datasets.tables.columns import Column
from treadle.data.datasets.tables.suspects import Suspect
from treadle.data.datasets.text import name_key

_TOTALS = ("total", "totals", "grand total", "sum", "summe", "gesamt", "totaal", "totale")
_MEANS = ("average", "averages", "avg", "mean", "means", "overall", "mittelwert", "durchschnitt", "moyenne", "promedio")
_SUMMARIES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((*_TOTALS, "insgesamt", "gesamtergebnis", "somme", "suma"), np.sum),
    **dict.fromkeys((*_MEANS, "gemiddelde", "média"), np.mean),
    "median": np.median,
}
_MAY_BE_SUMMARIES: dict[str, Callable[[Any], Any]] = {  # these are names and categories too
    **dict.fromkeys(("min", "minimum"), np.min),
    **dict.fromkeys(("max", "maximum"), np.max),
    **dict.fromkeys(("std", "stdev", "std dev", "sd", "standard deviation"), lambda values: np.std(values, ddof=1)),
    "count": len,
    "all": np.sum,
    "media": np.mean,
}
_STATISTICS = _SUMMARIES | _MAY_BE_SUMMARIES
_AROUND_LABEL = re.compile(r"^(grand|overall|column) | ?[:.(].*| (values?|all.*)$")  # as in "Grand mean (n=30)"
_SUBTOTAL = r"(?i)^(sub-? ?totals?|zwischensumme|sous-total)\b"
_RATING = r"(?i)\b(good|bad|poor|fair|excellent|high|low|above|below)\b"  # beside these, "Average" is a grade
_LAST_ROWS = 8  # which may all be summaries


def refuse_stray_rows(cells: Cells, declared: Collection[str]) -> None:
    """Raise on a repeated header, or on a last row like "Total" in a column that is not `declared` categorical."""
    texts = [name for name in cells.names if cells.is_text(name)]
    for name in [name for name in texts if name not in declared]:
        last = len(cells.columns[name]) - 1
        cell = cells.cell(last, name)
        if name_key(cell).rstrip(":") in _TOTALS and _rows_with(cells, name, cell).sum() == 1:
            remedy = _remove_row(cells, name)
            raise cells.error(last, name, f"{cell!r} marks a row of totals. {remedy}")
    named = [name for name in cells.names if name not in cells.unnamed]
    if len(named) > 1 and set(named) <= set(texts) and _rows_with(cells, named[0], named[0]).any():
        is_header = np.all([_rows_with(cells, name, name) for name in named], axis=0)
        if is_header.any():
            raise DataError(f"{cells.place(int(is_header.argmax()))}, is the header again. Remove it.")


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


def summary_rows(cells: Cells, columns: Sequence[Column], declared: Collection[str]) -> Iterator[Suspect]:
    """Yield the first row that seems to summarise others. In a `declared` column, only its numbers can show that."""
    amounts = [column.values for column in columns if column.categories is None]
    for name in filter(cells.is_text, cells.names):
        if (row := _summary_in(cells, name, amounts, name in declared)) is not None:
            problem = f"{cells.location(row, name)}: {cells.cell(row, name)!r} may mark a summary of other rows."
            remedy = f"It is read as an example. {_remove_row(cells, None if name in declared else name)}"
            yield Suspect("summary-row", name, problem, remedy)
            return
    if amounts and len(amounts[0]) > 5 and all(map(_ends_in_its_sum, amounts)):
        problem = f"{cells.place(len(amounts[0]) - 1)}, has the sums of the rows above it."
        yield Suspect("summary-row", columns[0].name, problem, "It is read as an example. Remove the row.")


def _summary_in(cells: Cells, name: str, amounts: list[NDArray[Any]], is_declared: bool) -> int | None:
    """Return a row whose label in this column marks a summary: the first row, one of the last, or a subtotal."""
    column = cells.columns[name]
    start = max(len(column) - _LAST_ROWS, 0)
    ends = {0: column[0].as_py(), **dict(enumerate(column[start:].to_pylist(), start))}
    labels = {row: _AROUND_LABEL.sub("", name_key(text or "")) for row, text in ends.items()}
    block = {0} if labels[0] in _STATISTICS else set()
    for row in range(len(column) - 1, start - 1, -1):
        if labels[row] not in _STATISTICS:
            break
        block.add(row)
    block = {row for row in block if _rows_with(cells, name, cells.cell(row, name)).sum() == 1}
    for row in sorted(block) if len(block) < len(column) - 1 else ():
        is_plain = labels[row] in _SUMMARIES or len(block) > 2
        if is_plain and not is_declared and not numerals.matches(cells.text(name), _RATING).any():
            return row
        agree = [_is_about(values[row], _STATISTICS[labels[row]], np.delete(values, [*block])) for values in amounts]
        if 2 * sum(agree) > len(agree):
            return row
    if name == next(iter(cells.columns)) and not is_declared:
        texts, codes = cells.distinct(name)
        if (is_subtotal := numerals.matches(texts, _SUBTOTAL)).any():
            return int(is_subtotal[codes].argmax())
    return None


def _is_about(value: float, statistic: Callable[[Any], Any], others: NDArray[Any]) -> bool:
    """Whether `value` is the statistic of the others, rounded to some number of decimals."""
    known = others[~np.isnan(others)]
    if len(known) < 2:
        return False
    exact = statistic(known)
    return any(np.isclose(value, round(exact, decimals), rtol=1e-7, atol=0) for decimals in range(10))


def _ends_in_its_sum(values: NDArray[Any]) -> bool:
    return bool((values[-1] > values[:-1]).all()) and _is_about(values[-1], np.sum, values[:-1])


def _remove_row(cells: Cells, undeclared: str | None) -> str:
    if undeclared is None or cells.is_like:
        return "Remove the row."
    return f'Remove the row. If it is meant, give categorical=["{undeclared}"].'


def _rows_with(cells: Cells, name: str, text: str) -> NDArray[np.bool_]:
    return np.array(pc.equal(cells.text(name), text), dtype=bool)
