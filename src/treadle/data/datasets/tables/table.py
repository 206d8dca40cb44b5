"""The `Table` dataset. Its encoding (categories, fills, means and deviations) is fitted once and then reused."""

import contextlib
import copy
import dataclasses
import itertools
import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.core.errors import ConfigError, DataError, note, notes_to, one_of, warn, whole_number
from treadle.data.datasets.arrays import Arrays
from treadle.data.datasets.tables.layout import FormatOptions
from treadle.data.datasets.text import PathLike, as_path, name_key
from treadle.data.encoding import FILE, FORMAT, Encoding, encoding_of, stored_encoding

if TYPE_CHECKING:
    from treadle.data.datasets.tables.cells import Cells
    from treadle.data.datasets.tables.columns import Column, Kind
    from treadle.data.datasets.tables.suspects import Suspect

Fill = float | Literal["mean", "median"]
Names = str | Sequence[str]


class Table(Arrays):
    """A table as a dataset of `(features, target)`, or of `(features,)` without a target.

    `path` is a CSV, TSV, Parquet or JSON Lines file, a workbook, or a folder of Parquet parts.
    Features are a float32 vector. The target is an index into `classes`, or for regression a float32 vector.

    Args:
        target: The column to predict, or several numeric columns.
        features: The input columns, in order. By default, all but the target and those in `exclude`.
        categorical, numeric: Columns to read as that kind, where it cannot be inferred from their cells.
        fill: What replaces a missing number: a number, "mean" or "median", or a dict of those by column.
        standardize: Whether to scale numeric features to a mean of 0 and a standard deviation of 1.
        one_hot: Whether categorical columns are one-hot encoded. If not, each holds an index, for an embedding.
        like: The training Table, or the directory of a run trained on it. Reuses its columns and fitted statistics.
            With `exclude`, the target is not read.
        delimiter, decimal, encoding: The file's delimiter, decimal mark and text encoding. Detected by default.
        header: The number of the header row, from 1, or the column names if the file has no header.
        sheet: The name of a workbook's sheet. By default, the one that has the columns.
    """

    def __init__(
        self,
        path: PathLike,
        target: Names | None = None,
        features: Names | None = None,
        *,
        exclude: Names = (),
        categorical: Names = (),
        numeric: Names = (),
        fill: Fill | Mapping[str, Fill] | None = None,
        standardize: bool = False,
        one_hot: bool = True,
        like: Any = None,
        delimiter: str | None = None,
        decimal: Literal[".", ","] | None = None,
        encoding: str | None = None,
        header: int | Sequence[str] | None = None,
        sheet: str | None = None,
    ) -> None:
        from treadle.data.datasets.tables.cells import read_cells
        from treadle.data.datasets.tables.columns import note_empty_categories

        self.path, self.standardize, self.one_hot = as_path(path), standardize, one_hot
        self._is_fitted_here = like is None
        targets, chosen, excluded = _names("target", target), _names("features", features), _names("exclude", exclude)
        kinds: dict[str, Kind] = dict.fromkeys(_names("numeric", numeric), "numeric")
        kinds |= dict.fromkeys(_names("categorical", categorical), "categorical")
        fitted = None if like is None else _load_encoding(like)
        if fitted is not None:
            other_target = targets and list(map(name_key, targets)) != list(map(name_key, fitted["targets"]))
            drops_feature = set(map(name_key, excluded)) & {name_key(each["name"]) for each in fitted["features"]}
            if other_target or chosen or drops_feature or kinds or fill is not None or standardize or not one_hot:
                raise ConfigError("like= decides the columns and how they are read. Leave out the other arguments.")
            chosen = [each["name"] for each in fitted["features"]]
            kinds = {each["name"]: "categorical" if "categories" in each else "numeric" for each in fitted["features"]}
            kinds |= dict.fromkeys(fitted["targets"], "categorical" if "classes" in fitted else "numeric")
        options = _read_options(delimiter, decimal, encoding, header, sheet)
        options = options._replace(required=(*targets, *chosen), optional=tuple(fitted["targets"] if fitted else ()))
        used = set(map(name_key, chosen + targets + (fitted["targets"] if fitted else [])))
        not_numeric = set(map(name_key, excluded + [name for name in kinds if kinds[name] == "categorical"]))

        def may_be_numeric(name: str) -> bool:
            return name_key(name) not in not_numeric and (not chosen or name_key(name) in used)

        self._cells = read_cells(self.path, options, may_be_numeric)
        if fitted is None:
            self._suspects = self._read_columns(targets, chosen, excluded, kinds, fill)
        else:
            self._suspects = self._read_columns_like(fitted, kinds, excluded)
        note_empty_categories(self._cells, self._features)
        for suspect in self._suspects:
            warn(suspect.code, suspect.message)
        self.indices: Any = range(len(self._features[0].values))  # which of the file's rows this table holds
        self._encode(fitted or self._fit())

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of their indices, or None for regression."""
        return self._encoding.get("classes")

    @property
    def feature_names(self) -> list[str]:
        """A name for each feature, such as `age` or `colour=red`."""
        return [name for each in self._encoding["features"] for name in self._feature_names_of(each)]

    @property
    def labels(self) -> NDArray[np.int64] | None:
        """The class index of each example, or None if the target is not a class."""
        return np.asarray(self.arrays[1]) if self.classes is not None and self._targets else None

    def column(self, name: str) -> NDArray[Any]:
        """Return any column of the file as text, with one value for each example."""
        return np.array(np.asarray(self._cells.text(self._cells.require(name)))[self._rows()])

    def _place_of(self, index: int) -> str:
        return self._cells.place(int(self.indices[index]))

    def _select(self, rows: Any, encoding: Encoding | None) -> Self:
        """Keep only `rows`, and encode them with `encoding`, or else with one that is fitted to them."""
        self.indices = np.asarray(self.indices)[rows]
        self._is_fitted_here = encoding is None
        self._encode(encoding or self._fit())
        return self

    def _read_columns(
        self, targets: list[str], chosen: list[str], exclude: list[str], kinds: Any, fill: Any
    ) -> list["Suspect"]:
        """Parse the features and targets, and return what is suspect in them."""
        from treadle.data.datasets.tables.columns import read_column, read_target
        from treadle.data.datasets.tables.stray_rows import refuse_stray_rows, refuse_units, summary_rows
        from treadle.data.datasets.tables.suspects import dates, decimal_marks, identifiers, spellings

        cells = self._cells
        targets = [cells.require(name) for name in targets]
        kinds = {cells.require(name): kinds[name] for name in kinds}
        left_out = {*targets, *map(cells.require, exclude)}
        names = [*map(cells.require, chosen)] or [name for name in cells.names if name not in left_out]
        if not names or left_out & set(names):
            raise ConfigError(f"features must be some columns of {self.path}, apart from the target and exclude.")
        if unnamed := [name for name in names if name in cells.unnamed and not chosen and name not in kinds]:
            raise DataError(
                f'{self.path} has a column without a name, which may be row numbers. Give exclude=["{unnamed[0]}"], '
                "or name it in the file."
            )
        fills = {cells.require(name): fill[name] for name in fill} if isinstance(fill, Mapping) else {}
        self._fills = fills if isinstance(fill, Mapping | None) else dict.fromkeys(names, fill)
        for each in self._fills.values():
            if each not in ("mean", "median") and not (isinstance(each, numbers.Real) and math.isfinite(each)):
                raise ConfigError(f'fill must be a number, "mean" or "median", but is {each!r}.')
        if len(targets) > 1 and any(kinds.get(name) == "categorical" for name in targets):
            raise ConfigError("several targets are amounts, for regression. For classes, give one target.")
        declared = {name for name in kinds if kinds[name] == "categorical"}
        refuse_stray_rows(cells, declared)
        self._features = [read_column(cells, name, kinds.get(name), may_fill=name in self._fills) for name in names]
        refuse_units(cells, [column.name for column in self._features if column.categories is None])
        if len(targets) > 1:
            kinds |= dict.fromkeys(targets, "numeric")
        self._targets = [read_target(cells, name, kinds.get(name)) for name in targets]
        columns = self._features + self._targets
        found = list(dates(cells, self._features, kinds))
        found += identifiers(cells, self._features, {*(names if chosen else kinds), *(each.column for each in found)})
        found += spellings(cells, columns, kinds)
        return [*found, *summary_rows(cells, columns, declared), *decimal_marks(cells, columns)]

    def _read_columns_like(self, fitted: Encoding, kinds: Any, exclude: list[str]) -> list["Suspect"]:
        """Parse the columns that `fitted` names, and return what is suspect in this file's rows."""
        from treadle.data.datasets.tables.columns import read_column, read_target
        from treadle.data.datasets.tables.stray_rows import refuse_stray_rows, summary_rows
        from treadle.data.datasets.tables.suspects import decimal_marks

        cells = self._cells = dataclasses.replace(self._cells, is_like=True)
        refuse_stray_rows(cells, {cells.find(name) or name for name in kinds if kinds[name] == "categorical"})
        targets = fitted["targets"] if _has_targets(cells, fitted["targets"], exclude) else []
        if not targets and _fills_an_empty_row(fitted):
            cells = self._cells = cells.with_empty_rows()
        if left_out := cells.rows_left_out():
            note(f"{self.path.name}: left out the blank {'rows' if left_out[1:] else 'row'} {_as_ranges(left_out)}.")
        fills = [(each["name"], "fill" in each) for each in fitted["features"]]
        self._features = [read_column(cells, cells.require(name), kinds[name], may_fill=fill) for name, fill in fills]
        self._targets = [read_target(cells, cells.require(name), kinds[name]) for name in targets]
        columns = self._features + self._targets
        known = [*(each.get("categories") for each in fitted["features"]), *[fitted.get("classes")] * len(targets)]
        declared = {
            column.name
            for column, seen in zip(columns, known, strict=True)
            if seen and {*seen} >= {*(column.categories or ())}
        }
        return [*summary_rows(cells, columns, declared), *decimal_marks(cells, columns)]

    def _rows(self) -> Any:
        return slice(None) if isinstance(self.indices, range) else self.indices

    def _fit(self) -> Encoding:
        """Fit an encoding to this table's rows. The classes come from the whole file, so that no split lacks one."""
        encoding = {"format": FORMAT, "one_hot": self.one_hot, "targets": [each.name for each in self._targets]}
        if self._targets and self._targets[0].categories is not None:
            encoding["classes"] = self._targets[0].categories
        return encoding | {"features": [self._fit_column(column) for column in self._features]}

    def _fit_column(self, column: "Column") -> dict[str, Any]:
        values = column.values[self._rows()]
        fitted: dict[str, Any] = {"name": column.name}
        if column.categories is not None:
            return fitted | {"categories": [column.categories[k] for k in np.flatnonzero(np.bincount(values))]}
        if (fill := self._fills.get(column.name)) is not None:
            known = values[~np.isnan(values)]
            if isinstance(fill, str) and not len(known):
                raise DataError(f'{self.path}: "{column.name}" has no {fill} in the training rows. Fill with a number.')
            fitted["fill"] = float(getattr(np, fill)(known) if isinstance(fill, str) else fill)
            values = np.where(np.isnan(values), fitted["fill"], values)
        if self.standardize:
            varies = values.min() < values.max()  # rounding gives a constant column a deviation just above 0
            fitted["mean"] = float(values.mean() if varies else values[0])
            fitted["std"] = float(values.std() if varies else 1)
        return fitted

    def _encode(self, encoding: Encoding) -> None:
        """Build this table's tensors from its parsed columns."""
        self._encoding = encoding
        features = self._zeros()
        start = 0
        for column, fitted in zip(self._features, encoding["features"], strict=True):
            values = self._column_values(column, fitted)
            if "categories" in fitted and encoding["one_hot"]:
                known = np.flatnonzero(values < len(fitted["categories"]))  # an unseen category stays all zeros
                features[known, start + values[known]] = 1
            else:
                features[:, start] = (values - fitted["mean"]) / fitted["std"] if "mean" in fitted else values
            start += len(self._feature_names_of(fitted))
        arrays: list[Any] = [features]
        if self._targets and "classes" in encoding:
            arrays.append(self._category_indices(self._targets[0], encoding["classes"], is_target=True))
        elif self._targets:
            arrays.append(np.stack([each.values[self._rows()] for each in self._targets], 1, dtype=np.float32))
        super().__init__(*map(torch.from_numpy, arrays))

    def _column_values(self, column: "Column", fitted: dict[str, Any]) -> NDArray[Any]:
        if "categories" in fitted:
            return self._category_indices(column, fitted["categories"], is_target=False)
        values: NDArray[Any] = column.values[self._rows()]
        return np.where(np.isnan(values), fitted["fill"], values) if "fill" in fitted else values

    def _category_indices(self, column: "Column", known: list[str], is_target: bool) -> NDArray[np.int64]:
        """Return each row's index in `known`, or `len(known)` for a category that training has not seen."""
        assert column.categories is not None
        exact = {name: number for number, name in enumerate(known)}
        loose = {name_key(name): number for name, number in exact.items()}
        if len(loose) < len(exact) or len(set(map(name_key, column.categories))) < len(column.categories):
            loose = {}  # two categories differ only in case or spacing, so those matter here
        lookup = [exact.get(name, loose.get(name_key(name), len(known))) for name in column.categories]
        values = column.values[self._rows()]
        indices: NDArray[np.int64] = np.array(lookup, np.int64)[values]
        if (unseen := indices == len(known)).any():
            first = int(unseen.argmax())
            location = self._cells.location(int(self.indices[first]), column.name)
            cell = f"{location}: {column.categories[values[first]]!r}"
            if is_target:
                raise DataError(f"{cell} is not among the training classes, {known[:20]}. Correct or remove the row.")
            meaning = "all zeros" if self._encoding["one_hot"] else f"the number {len(known)}"
            warn("unseen-category", f"{cell} is in no training row. {unseen.sum():,} such cells become {meaning}.")
        return indices

    def _feature_names_of(self, fitted: dict[str, Any]) -> list[str]:
        if "categories" in fitted and self._encoding["one_hot"]:
            return [f"{fitted['name']}={category}" for category in fitted["categories"]]
        return [fitted["name"]]

    def _zeros(self) -> NDArray[np.float32]:
        """Allocate the features, or say how to have fewer."""
        import psutil

        rows, width = len(self.indices), len(self.feature_names)
        size = 4 * rows * width
        with contextlib.suppress(MemoryError):  # a limit on the process, such as `ulimit -v`
            if size <= psutil.virtual_memory().total:
                return np.zeros((rows, width), np.float32)
        widest = max(self._encoding["features"], key=lambda each: len(self._feature_names_of(each)))
        remedy = "Use fewer rows or columns."
        if (count := len(self._feature_names_of(widest))) > 1:
            remedy = f'"{widest["name"]}" has {count:,} categories. Exclude such columns, or give one_hot=False.'
        raise DataError(
            f"{self.path} would have {rows:,} rows of {width:,} features, and their {size / 2**30:,.1f} GiB "
            f"are more than this machine's memory, or than this process may use. {remedy}"
        )


def _has_targets(cells: "Cells", targets: list[str], exclude: list[str]) -> bool:
    """A file for prediction may lack the target columns, or have them empty, or the user may exclude them."""
    if set(map(name_key, exclude)) & set(map(name_key, targets)):
        return False
    return any(np.asarray(cells.text(name)).any() for name in filter(None, map(cells.find, targets)))


def _fills_an_empty_row(fitted: Encoding) -> bool:
    """Whether a row of empty cells is an example: every number has a fill, and training allowed for empty cells."""
    numeric = [each for each in fitted["features"] if "categories" not in each]
    if numeric:
        return all("fill" in each for each in numeric)
    return all("" in each["categories"] for each in fitted["features"])


def _as_ranges(numbers: list[int], most: int = 20) -> str:
    """Write ascending numbers as in `3, 7 to 9`."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:most])
    return f"{listed} and {sum(map(len, runs[most:])):,} more" if runs[most:] else listed


def _load_encoding(like: Any) -> Encoding:
    is_run = isinstance(like, str | os.PathLike)
    found = stored_encoding(like) if is_run else encoding_of(like)
    if is_run and found is None:
        raise DataError(f"{like} has no {FILE}. like= takes the directory of a run on a Table.")
    if found is None or "features" not in found:
        raise ConfigError(f"like must be a Table, or the directory of a run on one, but is {like!r}.")
    return found


def _names(argument: str, value: Names | None) -> list[str]:
    if value is None:
        return []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{argument} must be the name of a column, or a list of names, but is {value!r}.")
    return list(names)


def _read_options(delimiter: Any, decimal: Any, encoding: Any, header: Any, sheet: Any) -> FormatOptions:
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter.encode()) == 1):
        raise ConfigError(f"delimiter must be one ASCII character, but is {delimiter!r}.")
    one_of("decimal", decimal, (None, ".", ","))
    if header is not None:
        header = _names("header", header) if isinstance(header, list | tuple) else whole_number("header", header)
    if not isinstance(sheet, str | None):
        raise ConfigError(f"sheet must be the name of a sheet, but is {sheet!r}.")
    return FormatOptions(delimiter, decimal, encoding, header, sheet=sheet)


def file_rows(table: Table) -> NDArray[np.int64]:
    """Return the number in the file of each example's row, as a spreadsheet shows it."""
    numbers: NDArray[np.int64] = np.asarray(table._cells.rows.filled, np.int64)[table._rows()]
    return numbers


def rows_left_out(table: Table) -> list[int]:
    """Return the numbers of the file's blank rows, which are no examples."""
    return table._cells.rows_left_out()


def suspects_of(table: Table) -> list["Suspect"]:
    """Return the likely mistakes of which a Table warned when it was read."""
    return table._suspects


def identifiers_in(path: PathLike, target: Names | None, **options: Any) -> list["Suspect"]:
    """Return the identifiers among the features of `Table(path, target, **options)`, even if it would refuse them."""
    from treadle.data.datasets.tables.cells import read_cells
    from treadle.data.datasets.tables.suspects import identifiers, read_loosely

    if options.get("features"):
        return []
    targets = _names("target", target)
    left_out = set(map(name_key, targets + _names("exclude", options.get("exclude"))))
    meant = _names("numeric", options.get("numeric")) + _names("categorical", options.get("categorical"))
    formats = _read_options(*map(options.get, ("delimiter", "decimal", "encoding", "header", "sheet")))
    with notes_to(lambda _: None), warnings.catch_warnings(action="ignore"):  # the Table itself will say these
        cells = read_cells(
            as_path(path), formats._replace(required=tuple(targets)), lambda name: name_key(name) not in left_out
        )
        features = [read_loosely(cells, name) for name in cells.names if name_key(name) not in left_out]
    return identifiers(cells, features, set(map(cells.require, meant)))


def group_keys(table: Table, name: str) -> NDArray[Any]:
    """Return a column as keys to group or stratify by, in which Ann equals ann, and 1.0 equals 1."""
    from treadle.data.datasets.tables.columns import category_name

    texts, codes = np.unique(table.column(name).astype(str), return_inverse=True)
    return np.array([name_key(category_name(text)) for text in texts])[codes]


def split_table(table: Table, parts: Sequence[Any]) -> list[Table]:
    """Return a Table for each array of indices, all with statistics fitted to the first."""
    first = copy.copy(table)._select(parts[0], None if table._is_fitted_here else table._encoding)
    return [first, *(copy.copy(table)._select(rows, first._encoding) for rows in parts[1:])]
