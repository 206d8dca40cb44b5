"""Updating the user's metrics over one pass. On several ranks they get the result that one process would."""

import contextlib
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.core.batch import map_tensors, to_device
from treadle.distributed.communicator import Communicator
from treadle.metrics.sums import load_sums, own_syncing_off, sums_of


class MetricUpdates:
    """For one process."""

    def __init__(self, metrics: list[Any]) -> None:
        self._metrics = metrics

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """The context of a pass, up to and including the metrics' `compute`."""
        for metric in self._metrics:
            metric.reset()
        yield

    def add(self, batch_number: int, preds: Any, targets: Any) -> None:
        for metric in self._metrics:
            metric.update(preds, targets)

    def exchange(self) -> None:
        """Called now and then, on all ranks."""

    def finish(self) -> None:
        """Make the metrics ready to compute."""


class DistributedMetricUpdates(MetricUpdates):
    """A metric whose state is only sums sees its own rank's batches, and the sums are added. Others see all batches."""

    def __init__(self, metrics: list[Any], communicator: Communicator, device: torch.device) -> None:
        super().__init__(metrics)
        self._communicator, self._device = communicator, device
        self._summed = [metric for metric in metrics if sums_of(metric)]
        self._others = [metric for metric in metrics if not sums_of(metric)]
        self._unsent: list[tuple[Any, ...]] = []

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with own_syncing_off(self._metrics), super().started():
            yield

    def add(self, batch_number: int, preds: Any, targets: Any) -> None:
        for metric in self._summed:
            metric.update(preds, targets)
        if self._others:
            self._unsent.append((batch_number, *map_tensors(lambda t: t.to("cpu", copy=True), (preds, targets))))

    def exchange(self) -> None:
        batches = [batch for of_rank in self._communicator.all_gather_object(self._unsent) for batch in of_rank]
        self._unsent = []
        for _, preds, targets in sorted(batches, key=operator.itemgetter(0)):
            for metric in self._others:
                metric.update(*to_device((preds, targets), self._device))

    def finish(self) -> None:
        self.exchange()
        own = map_tensors(Tensor.cpu, [sums_of(metric) for metric in self._summed])
        for metric, *of_ranks in zip(self._summed, *self._communicator.all_gather_object(own), strict=True):
            totals = {name: functools.reduce(operator.add, (sums[name] for sums in of_ranks)) for name in of_ranks[0]}
            load_sums(metric, to_device(totals, self._device))
