"""The best model so far, and early stopping."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from treadle.core.errors import ConfigError, one_of, real_number, whole_number
from treadle.distributed.sharding import gathered
from treadle.runs.columns import is_result


@dataclass(frozen=True)
class Best:
    """Which validation counts as the best, and what follows from it.

    Attributes:
        monitor: A column of the history. By default it is the loss on the first validation set.
        mode: "min" or "max". It is required unless the monitor ends in "loss".
        patience: Stop after this many validations in a row that are not the best.
        min_delta: How much better than the best a score must be to replace it.
        restore: Whether `fit` leaves the model with the best weights, in place of the last.
    """

    monitor: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: int | None = None
    min_delta: float = 0.0
    restore: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str | None):
            raise ConfigError(f'monitor must name a column, as "valid_accuracy" does, but is {self.monitor!r}.')
        one_of("mode", self.mode, ("min", "max", None))
        if self.mode is None and self.monitor is not None and not self.monitor.endswith("loss"):
            raise ConfigError(
                f'Best("{self.monitor}") needs a mode: mode="max" if higher is better, mode="min" if lower is.'
            )
        if self.patience is not None:
            whole_number("patience", self.patience, least=0)
        real_number("min_delta", self.min_delta, "a number, 0 or more")


class BestTracker:
    """Follows a column of the history, and keeps the weights that scored best on it: whole, or this rank's shards."""

    def __init__(self, rule: Best, monitor: str, keeps_shards: bool = False) -> None:
        self.rule = rule
        self.monitor = monitor
        self.mode = rule.mode or "min"
        self.best: dict[str, Any] | None = None  # what best.pt holds
        self._level: float | None = None  # the best score of the rows that count for patience
        self._stale = 0  # how many such rows have come since
        self._keeps_shards = keeps_shards
        self._wait: Callable[[], None] = lambda: None

    def before_replacing(self, wait: Callable[[], None]) -> None:
        """Call `wait` before new weights are copied, so that whatever still uses the old ones can finish."""
        self._wait = wait

    @property
    def out_of_patience(self) -> bool:
        return self.rule.patience is not None and self._stale >= max(self.rule.patience, 1)

    def observe(self, row: Mapping[str, Any], weights: Callable[[], Any], *, counts_for_patience: bool = True) -> bool:
        """Return whether a row is the best so far, and if so keep what `weights()` gives."""
        score = score_in(row, self.monitor)
        if counts_for_patience and self._beats(score, self._level):
            self._level, self._stale = score, 0
        elif counts_for_patience:
            self._stale += 1
        is_best = self._beats(score, None if self.best is None else self.best["score"])
        if is_best:
            self._wait()
            self.best = None  # frees the old weights first
            about = {"epoch": row["epoch"], "step": row["step"], "monitor": self.monitor, "score": score}
            self.best = (weights() if self._keeps_shards else gathered(weights())) | about | {"mode": self.mode}
        return is_best

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "level": self._level, "stale": self._stale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self._level, self._stale = state["best"], state["level"], state["stale"]

    def _beats(self, score: float, other: float | None) -> bool:
        sign = 1 if self.mode == "max" else -1
        return math.isfinite(score) and (other is None or sign * (score - other) > self.rule.min_delta)


def score_in(row: Mapping[str, Any], monitor: str) -> float:
    """The monitored value of a row."""
    if monitor not in row:
        raise unknown_monitor(monitor, row)
    return math.nan if row[monitor] is None else float(row[monitor])


def unknown_monitor(monitor: str, columns: Collection[str]) -> ConfigError:
    names = ", ".join(name for name in columns if is_result(name))
    return ConfigError(
        f'the monitor "{monitor}" is not a column of the history. There are: {names}. '
        "Give one as best=Best(monitor=...), or pass best=None. A score from a callback must be logged in every "
        "on_evaluate."
    )
