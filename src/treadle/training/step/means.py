"""Count-weighted means of losses and logged terms, read off the device only when they are needed."""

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
    """What one batch reported."""

    step: int
    terms: dict[str, Any]  # numbers, or scalar tensors that are still on the device
    count: float
    summed: bool


def reading_of(output: Output, count: float, summed: bool, step: int = 0) -> BatchMetrics:
    """The loss and logs of an output, detached, and as numbers wherever that is free."""
    terms = {} if output.loss is None else {"loss": _kept(output.loss)}
    if output.logs is not None:
        if not isinstance(output.logs, Mapping) or "loss" in output.logs:
            raise ConfigError('Output\'s logs must be a dict of means, with no entry named "loss".')
        for name, value in output.logs.items():
            try:
                terms[name] = _kept(value) if isinstance(value, Tensor) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(f'logs["{name}"] must be one number. Log its mean.') from None
    return BatchMetrics(step, terms, count, summed)


def read_off_device(readings: list[BatchMetrics]) -> None:
    """Replace the tensors in `readings` by numbers, in one transfer."""
    places = [(r.terms, name) for r in readings for name, value in r.terms.items() if type(value) is not float]
    if places:
        first = places[0][0][places[0][1]]
        wide = torch.float32 if first.is_mps else torch.float64
        values = torch.stack([terms[name].to(first.device, wide) for terms, name in places]).tolist()
        for (terms, name), value in zip(places, values, strict=True):
            terms[name] = value


class Means:
    """Running means by name. They are summed as Python floats, whatever the model's precision."""

    def __init__(self, sums: Mapping[str, Iterable[float]] | None = None) -> None:
        self.sums = {name: list(pair) for name, pair in (sums or {}).items()}  # name: [total, count]

    @classmethod
    def of_all(cls, parts: Iterable["Means"]) -> "Means":
        whole = cls()
        for name, pair in (item for part in parts for item in part.sums.items()):
            whole.sums[name] = [a + b for a, b in zip(whole.sums.get(name, (0.0, 0.0)), pair, strict=True)]
        return whole

    def add(self, readings: Iterable[BatchMetrics]) -> None:
        for reading in readings:
            for name, value in reading.terms.items():
                pair = self.sums.setdefault(name, [0.0, 0.0])
                if reading.count:  # the mean of nothing is NaN, and must not spoil the rest
                    pair[0] += value if reading.summed else value * reading.count
                    pair[1] += reading.count

    def values(self) -> dict[str, float]:
        return {name: total / count if count else math.nan for name, (total, count) in self.sums.items()}


def _kept(value: Tensor) -> float | Tensor:
    """Reading a value on an accelerator waits for all the work before it, so that is put off."""
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()
