"""Turning a metric's result into columns: a dict by its keys, and a vector by its positions."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle.core.errors import ConfigError, warn

Columns = list[tuple[str, float]]

_MOST_COLUMNS = 200  # of one metric, in a run's history


def columns_of(name: str, value: Any) -> Columns:
    if isinstance(value, Tensor | np.ndarray):
        value = value.item() if all(size == 1 for size in value.shape) else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return [column for key, part in parts for column in columns_of(f"{name}_{key}", part)]
    if hasattr(value, "__float__"):
        return [(name, float(value))]
    raise ConfigError(f'the metric "{name}" gave {value!r}. Make compute() return a number or a dict of them.')


class NarrowColumns:
    """Keeps a result with very many numbers, such as a ROC curve, out of the history, but for the monitored one."""

    def __init__(self, monitor: str, warns: bool) -> None:
        self._monitor = monitor
        self._warns = warns
        self._warned: set[str] = set()

    def of_metric(self, prefix: str, name: str, value: Any) -> Columns:
        """The columns of one metric, on the validation set whose columns begin with `prefix`."""
        if isinstance(value, Mapping):  # its scalars are kept, though a curve stands beside them
            columns = [each for key, part in value.items() for each in self.of_metric(prefix, f"{name}_{key}", part)]
        else:
            columns = columns_of(name, value)
        if len(columns) <= _MOST_COLUMNS:
            return columns
        if self._warns and name not in self._warned:
            self._warned.add(name)
            warn(
                "wide-metric",
                f'the metric "{name}" gives {len(columns):,} numbers, and the history takes at most {_MOST_COLUMNS} '
                "from one, so it is left out. Follow a summary of it, such as AUROC for a ROC curve. "
                "trainer.evaluate returns all its numbers.",
            )
        return [(column, number) for column, number in columns if prefix + column == self._monitor]
