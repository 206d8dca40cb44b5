"""Count-weighted means of losses and logged values, which are read off the device only when they are needed."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.training.step.forward import Output


@dataclass(slots=True)
class BatchMetrics:
    """The loss and the logs of one batch."""

    values: dict[str, Any]  # numbers, or scalar tensors that are still on the device
    count: float
    summed: bool  # whether the values are sums over the count, and not means
    step: int
    phase: str


def metrics_of(output: Output, count: float, summed: bool, step: int = 0, phase: str = "") -> BatchMetrics:
    values = {} if output.loss is None else {"loss": _detached(output.loss)}
    if output.logs is not None:
        if not isinstance(output.logs, Mapping) or "loss" in output.logs:
            raise ConfigError('Output\'s logs must be a dict of means, with no entry named "loss".')
        for name, value in output.logs.items():
            try:
                values[name] = _detached(value) if isinstance(value, Tensor) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(f'logs["{name}"] must be one number. Log its mean.') from None
    return BatchMetrics(values, count, summed, step, phase)


def read_off_device(metrics: Iterable[BatchMetrics]) -> None:
    """Replace the tensors in `metrics` by numbers, in one transfer. This waits for the device."""
    places = [(m.values, name) for m in metrics for name, value in m.values.items() if type(value) is not float]
    tensors = [values[name] for values, name in places]
    if tensors:
        dtype = torch.float32 if tensors[0].is_mps else torch.float64
        numbers = torch.stack([tensor.to(tensors[0].device, dtype) for tensor in tensors]).tolist()
        for (values, name), number in zip(places, numbers, strict=True):
            values[name] = number


class Means:
    """Running means by name. They are summed as Python floats, whatever the model's precision."""

    def __init__(self, sums: Mapping[str, Iterable[float]] | None = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}  # name: [total, count]

    def add(self, metrics: Iterable[BatchMetrics]) -> None:
        for batch in metrics:
            for name, value in batch.values.items():
                pair = self.sums.setdefault(f"{batch.phase}_{name}" if batch.phase else name, [0.0, 0.0])
                if batch.count:  # the mean of nothing is NaN, which must not reach the total
                    pair[0] += value if batch.summed else value * batch.count
                    pair[1] += batch.count

    def merge(self, other: "Means") -> None:
        for name, (total, count) in other.sums.items():
            pair = self.sums.setdefault(name, [0.0, 0.0])
            pair[0] += total
            pair[1] += count

    def values(self) -> dict[str, float]:
        return {name: total / count if count else math.nan for name, (total, count) in self.sums.items()}


def _detached(value: Tensor) -> float | Tensor:
    """A number on the CPU. On an accelerator it stays a tensor, since reading it would wait for all queued work."""
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()
