"""Metrics over all ranks, with the result that one process would get."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import map_tensors, to_device
from treadle.distributed.communicator import Communicator
from treadle.metrics import MAE, Accuracy
from treadle.training.evaluation.scoring import Scoring


class SharedScoring(Scoring):
    """A metric that only adds up is fed by each rank, and its sums are added. Any other is fed all ranks' batches."""

    def __init__(self, metrics: list[Any], ranks: Communicator, device: torch.device) -> None:
        super().__init__([metric for metric in metrics if _sums_of(metric)])
        self._all, self._ranks, self._device = metrics, ranks, device
        self._others = [metric for metric in metrics if not _sums_of(metric)]
        self._waiting: list[tuple[Any, ...]] = []

    @contextlib.contextmanager
    def begun(self) -> Iterator[None]:
        """Torchmetrics would add the ranks' states once more, and hang if one has had no batch."""
        parts = [part for metric in self._all if isinstance(metric, nn.Module) for part in metric.modules()]
        names = ("sync_on_compute", "_to_sync")
        before = [(part, name, getattr(part, name)) for part in parts for name in names if hasattr(part, name)]
        try:
            for part, name, _ in before:
                setattr(part, name, False)
            for metric in self._all:
                metric.reset()
            yield
        finally:
            for part, name, value in before:
                setattr(part, name, value)

    def add(self, number: int, preds: Any, targets: Any) -> None:
        super().add(number, preds, targets)
        if self._others:
            self._waiting.append((number, *map_tensors(lambda t: t.to("cpu", copy=True), (preds, targets))))

    def catch_up(self) -> None:
        batches = [batch for each in self._ranks.all_gather_object(self._waiting) for batch in each]
        self._waiting = []
        for _, *pair in sorted(batches, key=operator.itemgetter(0)):
            for metric in self._others:
                metric.update(*to_device(pair, self._device))

    def finish(self) -> None:
        self.catch_up()
        places = [(metric, name) for metric in self.metrics for name in _sums_of(metric)]
        own = map_tensors(Tensor.cpu, [getattr(metric, name) for metric, name in places])
        for (metric, name), parts in zip(places, zip(*self._ranks.all_gather_object(own), strict=True), strict=True):
            setattr(metric, name, to_device(functools.reduce(operator.add, parts), self._device))


def _sums_of(metric: Any) -> list[str]:
    """The attributes in which a metric adds up, if that is all the state that it has."""
    if type(metric) in (Accuracy, MAE):
        return ["_sums"] if type(metric) is Accuracy else ["_total", "_count"]
    if not type(metric).__module__.startswith("torchmetrics.") or next(metric.children(), None) is not None:
        return []
    reductions = getattr(metric, "_reductions", {})
    adds = all(getattr(each, "__name__", "") == "dim_zero_sum" for each in reductions.values())
    starts_at_zero = all(
        isinstance(each, Tensor) and not each.any() for each in getattr(metric, "_defaults", {}).values()
    )
    return [*reductions, "_update_count"] if reductions and adds and starts_at_zero else []
