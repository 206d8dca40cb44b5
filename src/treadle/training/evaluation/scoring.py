"""Feeding metrics over one pass."""

import contextlib
from collections.abc import Iterator
from typing import Any


class Scoring:
    """In one process. `SharedScoring` is the same over several ranks."""

    def __init__(self, metrics: list[Any]) -> None:
        self.metrics = metrics

    @contextlib.contextmanager
    def begun(self) -> Iterator[None]:
        for metric in self.metrics:
            metric.reset()
        yield

    def add(self, number: int, preds: Any, targets: Any) -> None:
        for metric in self.metrics:
            metric.update(preds, targets)

    def catch_up(self) -> None:
        """Now and then, hear from the other ranks."""

    def finish(self) -> None:
        """Make the metrics ready to compute."""
