"""The numbers that callbacks have logged, while they wait for a log line or a row of the history."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.distributed.sharding import is_sharded
from treadle.runs.columns import is_result
from treadle.training.step.result import detached


class LoggedNumbers:
    """Holds the latest number of each name. One that is on an accelerator stays there until it is taken."""

    def __init__(self) -> None:
        self._numbers: dict[str, Any] = {}
        self._columns: set[str] = set()  # the losses and metrics seen so far, whose names are taken

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def add(self, values: Mapping[str, float | Tensor]) -> None:
        self._numbers |= values

    def take(self, columns: Iterable[str] = ()) -> dict[str, float]:
        """Remove and return the numbers, to join a record that has these columns. This waits for the device."""
        taken, self._numbers = self.state_dict(), {}
        self._columns.update(columns)
        for name in taken.keys() & self._columns:
            raise _name_is_taken(name)
        return taken

    def clear(self) -> None:
        self._numbers = {}

    def state_dict(self) -> dict[str, float]:
        return {name: float(value) if isinstance(value, Tensor) else value for name, value in self._numbers.items()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._numbers = dict(state)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ConfigError(f'trainer.log needs names of printable characters, such as "knn", but got {name!r}.')
    if not is_result(name):
        raise _name_is_taken(name)


def as_number(name: str, value: object) -> float | Tensor | None:
    """`value` as a plain number, or as a scalar tensor if reading it would wait for the device. None if it is none."""
    if is_sharded(value):
        raise ConfigError(f'trainer.log: "{name}" is sharded. Call its full_tensor() on all ranks, and log that.')
    if isinstance(value, Tensor):
        return detached(value) if value.numel() == 1 and not value.is_complex() else None
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def _name_is_taken(name: str) -> ConfigError:
    return ConfigError(f'trainer.log: the log has a column "{name}" of its own. Choose another name.')
