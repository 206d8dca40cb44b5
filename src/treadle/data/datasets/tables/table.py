"""A table as a dataset: its columns, turned into tensors in a way that is fitted once and then reused."""

import copy
import json
import math
import numbers
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.core.errors import ConfigError, DataError, one_of, warn, whole_number
from treadle.data.datasets.arrays import Arrays
from treadle.data.datasets.tables.layout import Hints
from treadle.data.datasets.text import PathLike, as_path, name_key
from treadle.data.encoding import FILE, FORMAT, Encoding, encoding_of

if TYPE_CHECKING:
    from treadle.data.datasets.tables.cells import Cells
    from treadle.data.datasets.tables.columns import Column, Kind

Fill = float | Literal["mean", "median"]
Names = str | Sequence[str]

_BLOCK = 2**16  # values of the matrix that are written while they are in the cache


class Table(Arrays):
    """Examples of `(features, target)` from a CSV, TSV or Parquet file. Without a target, `(features,)`.

    Features are float32. A target is a position in `classes`, or for regression a float32 vector.

    Args:
        target: A column, or several of numbers.
        features: The columns to use, in order. By default, all but the target and those in `exclude`.
        categorical, numeric: Columns whose meaning their cells do not settle.
        fill: For cells without a number: a number, "mean" or "median", or one of those for each column.
        standardize: Whether to give numeric features a mean of 0 and a deviation of 1.
        one_hot: Whether a category is a feature of its own. If not, its column has its number, for an embedding.
        like: The training Table, or the directory of a run on it. Its columns and all that was fitted are reused.
        delimiter, decimal, encoding: As the file has them. By default they are worked out.
        header: The number of the row with the names, or the names if the file has none.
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
    ) -> None:
        from treadle.data.datasets.tables.cells import read_cells

        self.path, self._is_fitted_here = as_path(path), like is None
        self.standardize, self.one_hot = standardize, one_hot
        targets, chosen = _names("target", target), _names("features", features)
        kinds: dict[str, Kind] = dict.fromkeys(_names("numeric", numeric), "numeric")
        kinds |= dict.fromkeys(_names("categorical", categorical), "categorical")
        fitted = None if like is None else _encoding_from(like)
        if fitted is not None:
            is_other = targets and list(map(name_key, targets)) != list(map(name_key, fitted["targets"]))
            if is_other or chosen or exclude or kinds or fill is not None or standardize or not one_hot:
                raise ConfigError("like= decides the columns and how they are read. Leave out the other arguments.")
            chosen = [each["name"] for each in fitted["features"]]
            kinds = {each["name"]: _kind(each) for each in fitted["features"]}
            kinds |= dict.fromkeys(fitted["targets"], "categorical" if "classes" in fitted else "numeric")
        hints = _hints(delimiter, decimal, encoding, header, (*targets, *chosen))
        used = {*map(name_key, [*chosen, *targets, *(fitted["targets"] if fitted else ())])}
        no_numbers = {*map(name_key, [*_names("exclude", exclude), *(k for k in kinds if kinds[k] == "categorical")])}
        self._cells = read_cells(
            self.path, hints, lambda name: name_key(name) not in no_numbers and (not chosen or name_key(name) in used)
        )
        if fitted is None:
            self._read(self._cells, targets, chosen, _names("exclude", exclude), kinds, fill)
        else:
            self._read_like(self._cells, fitted, kinds)
        self.indices: Any = range(len(self._features[0].values))  # its rows among the file's
        self._encode(fitted or self._fitted())

    @property
    def classes(self) -> list[str] | None:
        """The target's classes in the order of their numbers, or None for regression."""
        return self._encoding.get("classes")

    @property
    def feature_names(self) -> list[str]:
        """A name for each feature, such as `age` or `colour=red`."""
        return [name for each in self._encoding["features"] for name in self._names_for(each)]

    @property
    def labels(self) -> NDArray[np.int64] | None:
        """The class of each example, as a number."""
        return np.asarray(self.arrays[1]) if self.classes is not None and self._targets else None

    def column(self, name: str) -> NDArray[Any]:
        """Any column of the file as text, for this table's rows."""
        return np.array(np.asarray(self._cells.text(self._cells.named(name)))[self._rows()])

    def _values_of(self, name: str) -> NDArray[Any]:
        """A column to split by, in which Ann is ann, and 1.0 is 1."""
        from treadle.data.datasets.tables.columns import category_name

        texts, positions = np.unique(self.column(name).astype(str), return_inverse=True)
        return np.array([name_key(category_name(text)) for text in texts])[positions]

    def _parts(self, parts: Sequence[Any]) -> list[Self]:
        """A table for each set of rows. All are encoded as the first requires."""
        tables = [copy.copy(self) for _ in parts]
        for table, rows in zip(tables, parts, strict=True):
            table.indices = np.asarray(self.indices)[rows]
        encoding = tables[0]._fitted() if self._is_fitted_here else self._encoding
        for table in tables:
            table._is_fitted_here = self._is_fitted_here and table is tables[0]
            table._encode(encoding)
        return tables

    def _read(
        self, cells: "Cells", targets: list[str], chosen: list[str], exclude: list[str], kinds: Any, fill: Any
    ) -> None:
        from treadle.data.datasets.tables.columns import read_column, read_target
        from treadle.data.datasets.tables.stray_rows import refuse_stray_rows, refuse_units

        targets, kinds = [*map(cells.named, targets)], {cells.named(name): kinds[name] for name in kinds}
        left_out = {*targets, *map(cells.named, exclude)}
        names = [*map(cells.named, chosen)] or [name for name in cells.names if name not in left_out]
        if not names or left_out & set(names):
            raise ConfigError(f"features must be some columns of {self.path}, apart from the target and exclude.")
        if unnamed := [name for name in names if name in cells.unnamed and not chosen and name not in kinds]:
            raise DataError(
                f'{self.path} has a column without a name, which may be row numbers. Give exclude=["{unnamed[0]}"], '
                "or name it in the file."
            )
        fills = {cells.named(name): fill[name] for name in fill} if isinstance(fill, Mapping) else {}
        self._fills = fills if isinstance(fill, Mapping | None) else dict.fromkeys(names, fill)
        for each in self._fills.values():
            if each not in ("mean", "median") and not (isinstance(each, numbers.Real) and math.isfinite(each)):
                raise ConfigError(f'fill must be a number, "mean" or "median", but is {each!r}.')
        if targets[1:] and any(kinds.get(name) == "categorical" for name in targets):
            raise ConfigError("several targets are amounts, for regression. For classes, give one target.")
        refuse_stray_rows(cells, [name for name in kinds if kinds[name] == "categorical"])
        self._features = [read_column(cells, name, kinds.get(name), may_fill=name in self._fills) for name in names]
        refuse_units(cells, [column.name for column in self._features if column.categories is None])
        self._targets = [read_target(cells, name, "numeric" if targets[1:] else kinds.get(name)) for name in targets]

    def _read_like(self, cells: "Cells", fitted: Encoding, kinds: Any) -> None:
        from treadle.data.datasets.tables.columns import read_column, read_target
        from treadle.data.datasets.tables.stray_rows import refuse_stray_rows

        refuse_stray_rows(cells, [cells.find(name) or name for name in kinds if kinds[name] == "categorical"])
        self._features = [
            read_column(cells, cells.named(each["name"]), _kind(each), may_fill="fill" in each)
            for each in fitted["features"]
        ]
        # A file to predict lacks the targets, or has them empty.
        found = filter(None, map(cells.find, fitted["targets"]))
        targets = fitted["targets"] if any(np.asarray(cells.text(name)).any() for name in found) else []
        self._targets = [read_target(cells, cells.named(name), kinds[name]) for name in targets]

    def _rows(self) -> Any:
        return slice(None) if isinstance(self.indices, range) else self.indices

    def _fitted(self) -> Encoding:
        """What this table's rows make of each column. The classes are those of the whole file."""
        encoding = {"format": FORMAT, "one_hot": self.one_hot, "targets": [each.name for each in self._targets]}
        if self._targets and self._targets[0].categories is not None:
            encoding["classes"] = self._targets[0].categories
        return encoding | {"features": [self._fitted_to(column) for column in self._features]}

    def _fitted_to(self, column: "Column") -> dict[str, Any]:
        values, fitted = column.values[self._rows()], dict[str, Any](name=column.name)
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
            fitted |= {
                "mean": float(values.mean() if varies else values[0]),
                "std": float(values.std() if varies else 1),
            }
        return fitted

    def _encode(self, encoding: Encoding) -> None:
        self._encoding, rows = encoding, self._rows()
        features = _zeros(len(self.indices), len(self.feature_names), self.path)
        columns = [
            self._encoded(column, each) for column, each in zip(self._features, encoding["features"], strict=True)
        ]
        starts = np.cumsum([0, *(len(self._names_for(each)) for each in encoding["features"])])
        step = max(_BLOCK // features.shape[1], 1024)
        for first in range(0, len(features), step):
            block = features[first : first + step]
            for values, start, each in zip(columns, starts, encoding["features"], strict=False):
                part = values[first : first + step]
                if "categories" in each and encoding["one_hot"]:
                    known = part < len(each["categories"])
                    block.reshape(-1)[(np.arange(start, block.size, block.shape[1]) + part)[known]] = 1
                else:
                    block[:, start] = (part - each["mean"]) / each["std"] if "mean" in each else part
        arrays: list[Any] = [features]
        if self._targets and "classes" in encoding:
            arrays.append(self._numbered(self._targets[0], encoding["classes"], is_target=True))
        elif self._targets:
            arrays.append(np.stack([each.values[rows] for each in self._targets], 1, dtype=np.float32))
        super().__init__(*map(torch.from_numpy, arrays))

    def _encoded(self, column: "Column", fitted: dict[str, Any]) -> NDArray[Any]:
        if "categories" in fitted:
            return self._numbered(column, fitted["categories"], is_target=False)
        values: NDArray[Any] = column.values[self._rows()]
        return np.where(np.isnan(values), fitted["fill"], values) if "fill" in fitted else values

    def _numbered(self, column: "Column", known: list[str], is_target: bool) -> NDArray[np.int64]:
        """Each row's position among the known categories, or their count for one that is not among them."""
        assert column.categories is not None
        exact = {name: number for number, name in enumerate(known)}
        loose = {name_key(name): number for name, number in exact.items()}
        loose = (
            loose
            if len(loose) == len(exact) and len(set(map(name_key, column.categories))) == len(column.categories)
            else {}
        )
        table = [exact.get(name, loose.get(name_key(name), len(known))) for name in column.categories]
        values = column.values[self._rows()]
        numbered: NDArray[np.int64] = np.array(table, np.int64)[values]
        if (unseen := numbered == len(known)).any():
            first = int(unseen.argmax())
            cell = f"{self._cells.place(int(self.indices[first]), column.name)}: {column.categories[values[first]]!r}"
            if is_target:
                raise DataError(f"{cell} is not among the training classes, {known[:20]}. Correct or remove the row.")
            meaning = "all zeros" if self._encoding["one_hot"] else f"the number {len(known)}"
            warn("unseen-category", f"{cell} is in no training row. {unseen.sum():,} such cells become {meaning}.")
        return numbered

    def _names_for(self, fitted: dict[str, Any]) -> list[str]:
        if "categories" in fitted and self._encoding["one_hot"]:
            return [f"{fitted['name']}={category}" for category in fitted["categories"]]
        return [fitted["name"]]


def _zeros(rows: int, width: int, path: Path) -> NDArray[np.float32]:
    import psutil

    if 4 * rows * width > psutil.virtual_memory().total:
        raise DataError(
            f"{path} would have {rows:,} rows of {width:,} features, which is more than this machine's memory. "
            "Exclude columns with many categories, or give one_hot=False."
        )
    return np.zeros((rows, width), np.float32)


def _kind(fitted: dict[str, Any]) -> "Kind":
    return "categorical" if "categories" in fitted else "numeric"


def _encoding_from(like: Any) -> Encoding:
    if isinstance(like, str | Path):
        file = as_path(like, "like") / FILE
        try:
            found = json.loads(file.read_bytes())
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read {file}: {error}. like= takes the directory of a run on a Table.") from None
    else:
        found = encoding_of(like)
    if not isinstance(found, dict) or "features" not in found:
        raise ConfigError(f"like must be a Table, or the directory of a run on one, but is {like!r}.")
    if found.get("format") != FORMAT:
        raise DataError(f"{like} has an encoding of format {found.get('format')}. Upgrade Treadle to read it.")
    return found


def _names(argument: str, value: Names | None) -> list[str]:
    names = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{argument} must be the name of a column, or a list of names, but is {value!r}.")
    return list(names)


def _hints(delimiter: Any, decimal: Any, encoding: Any, header: Any, wanted: tuple[str, ...]) -> Hints:
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter.encode()) == 1):
        raise ConfigError(f"delimiter must be one ASCII character, but is {delimiter!r}.")
    one_of("decimal", decimal, (None, ".", ","))
    if header is not None:
        header = _names("header", header) if isinstance(header, list | tuple) else whole_number("header", header)
    return Hints(delimiter, decimal, encoding, header, wanted)
