"""Reading the table on one sheet of a workbook: .xlsx, .xls, .xlsb or .ods."""

import io
import itertools
from pathlib import Path
from typing import Any, NamedTuple

from treadle.core.errors import DataError, missing_extra, note, warn
from treadle.data.datasets.tables.layout import (
    SAMPLE_ROWS,
    FormatOptions,
    Layout,
    Row,
    RowNumbers,
    check_header,
    has_required,
    layout_of,
)
from treadle.data.datasets.tables.typed_files import Typed, column_of
from treadle.data.datasets.text import name_key

try:
    import python_calamine as calamine
except ImportError:
    raise missing_extra("python-calamine", "tables") from None

_WHY_EMPTY = " So is a cell with an error such as #DIV/0!, or with a formula that no spreadsheet has calculated yet."


class _Sheet(NamedTuple):
    name: str
    rows: dict[int, list[Any]]  # those that are not blank, by their numbers
    layout: Layout


def read_workbook(data: bytes, path: Path, options: FormatOptions) -> Typed:
    try:
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            sheet = _chosen_sheet(book, path, options)
    except calamine.CalamineError as error:
        remedy = "If it has a password, or is damaged, save it again from the spreadsheet."
        raise DataError(f"cannot read {path} as a workbook: {error}. {remedy}") from error
    layout, place = sheet.layout, f'{path}, sheet "{sheet.name}"'
    check_header(layout, options, path)
    rows = {number: row for number, row in sheet.rows.items() if number > layout.header.number}
    columns = list(zip(*rows.values(), strict=True))
    if len(columns) != len(layout.names):
        remedy = "Name each column that has values, and no other."
        raise DataError(f"{place} has {len(columns)} columns, and header= has {len(layout.names)}. {remedy}")
    if isinstance(options.header, list) and len(columns) < len(options.header):
        note(f"{path.name} has {len(columns)} columns with values, which are read as {layout.names}.")
    first = layout.header.number + 1
    empty = [number for number in range(first, max(rows)) if number not in rows] if layout.header.number else []
    arrays = [column_of(column, options.decimal) for column in columns]
    return Typed(layout.names, arrays, RowNumbers(first, list(rows), empty), [(1, place)], _WHY_EMPTY)


def _chosen_sheet(book: Any, path: Path, options: FormatOptions) -> _Sheet:
    """Return the sheet that the user named, or else the first visible one that has the required columns."""
    names = _sheet_names(book, path, options.sheet)
    sheets = [sheet for name in names if (sheet := _read_sheet(book.get_sheet_by_name(name), options))]
    if not sheets:
        raise DataError(f"{path} has no rows of data below a header, on the sheets {names}. Check the file.")
    fitting = [sheet for sheet in sheets if has_required(sheet.layout.names, options)]
    if not fitting and options.required and len(sheets) > 1:
        found = "; ".join(f'"{sheet.name}" has {sheet.layout.names[:10]}' for sheet in sheets[:10])
        raise DataError(f"{path} has no sheet with the columns {list(options.required[:10])}: {found}.")
    first, *others = fitting or [sheet for sheet in sheets if sum(map(bool, sheet.layout.names)) > 1] or sheets
    if others:
        listed = [sheet.name for sheet in (first, *others)]
        remedy = f'Only "{first.name}" is read. Say which with sheet=.'
        warn("several-sheets", f"{path} has such a table on each of the sheets {listed}. {remedy}")
    elif len(sheets) > 1:
        note(f'{path.name}: the table is read from the sheet "{first.name}".')
    return first


def _sheet_names(book: Any, path: Path, wanted: str | None) -> list[str]:
    if wanted is None:
        shown = (calamine.SheetTypeEnum.WorkSheet, calamine.SheetVisibleEnum.Visible)
        return [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]
    alike = [name for name in book.sheet_names if name_key(name) == name_key(wanted)]
    if not alike:
        raise DataError(f'{path} has no sheet "{wanted}". It has {book.sheet_names}.')
    return [wanted] if wanted in alike else alike[:1]


def _read_sheet(sheet: Any, options: FormatOptions) -> _Sheet | None:
    """Return a sheet's values and layout, or None if it has no table."""
    grid = sheet.to_python(skip_empty_area=False)
    merged = [(top, left, bottom) for (top, left), (bottom, _) in sheet.merged_cell_ranges or ()]
    rows = {number: list(map(_value, row)) for number, row in enumerate(grid, 1) if row.count("") < len(row)}
    rows = {number: row for number, row in rows.items() if row.count(None) < len(row)}
    continued = _fill_merged(rows, merged)
    if isinstance(options.header, list):  # the names are those of the columns that are in use
        in_use = [column.count(None) < len(column) for column in zip(*rows.values(), strict=True)]
        rows = {number: list(itertools.compress(row, in_use)) for number, row in rows.items()}
        if (True, False) in itertools.pairwise(in_use):  # the name that is left over may be that of the gap
            options = options._replace(optional=())
    most = SAMPLE_ROWS + (options.header if isinstance(options.header, int) else 0)
    sample = [Row(number, number, list(map(_text, rows[number]))) for number in itertools.islice(rows, most)]
    layout = layout_of(sample, "", options)
    # In a header of two rows, the upper one names groups of columns, and the names outside groups span both.
    while layout and options.header is None and layout.header.number + 1 in continued:
        layout = layout_of(
            [row for row in sample if row.number > layout.header.number],
            "",
            options._replace(header=layout.header.number + 1),
        )
    return layout and _Sheet(sheet.name, rows, layout)


def _fill_merged(rows: dict[int, list[Any]], merged: list[tuple[int, int, int]]) -> set[int]:
    """Give a merged cell's value to each row that it spans. Returns the rows that took a value from above."""
    continued = set()
    for top, left, bottom in merged:  # counted from 0
        if left < len(first := rows.get(top + 1, [])):
            for number in filter(rows.__contains__, range(top + 2, bottom + 2)):
                rows[number][left] = first[left]
                continued.add(number)
    return continued


def _value(cell: Any) -> Any:
    """Return a cell as a number, as the text that a CSV file would have, or as None if it is empty."""
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    return cell if isinstance(cell, int) else str(cell).strip() or None


def _text(value: Any) -> str:
    return "" if value is None else str(value)
