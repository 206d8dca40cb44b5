"""What a step reports. Its losses stay on the device until they are needed, and are then averaged by count."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.data.sources.windows import Window, WindowInfo
from treadle.training.step.forward import Output


@dataclass(slots=True)
class BatchMetrics:
    """The loss and the logs of one batch."""

    values: dict[str, Any]  # numbers, or scalar tensors that are still on the device
    count: float
    summed: bool  # whether the values are sums over the count, and not means
    step: int
    phase: str


@dataclass(slots=True)
class WindowLosses:
    """The losses of a window's batches so far."""

    step: int
    are_checked: bool = True
    are_finite: bool = True
    metrics: list[BatchMetrics] = field(default_factory=list)


def metrics_of(output: Output, count: float, summed: bool, step: int = 0, phase: str = "") -> BatchMetrics:
    values = {} if output.loss is None else {"loss": detached(output.loss)}
    if output.logs is not None:
        if not isinstance(output.logs, Mapping) or "loss" in output.logs:
            raise ConfigError('Output\'s logs must be a dict of means, with no entry named "loss".')
        for name, value in output.logs.items():
            try:
                values[name] = detached(value) if isinstance(value, Tensor) else float(value)
            except (TypeError, ValueError, RuntimeError):
                raise ConfigError(f'logs["{name}"] must be one number. Log its mean.') from None
    return BatchMetrics(values, count, summed, step, phase)


def read_off_device(metrics: Iterable[BatchMetrics], *others: Tensor) -> list[float]:
    """Replace the tensors in `metrics` by numbers, and return `others` as numbers. This waits for the device once."""
    places = [(m.values, name) for m in metrics for name, value in m.values.items() if type(value) is not float]
    tensors = [*(values[name] for values, name in places), *others]
    if not tensors:
        return []
    dtype = torch.float32 if tensors[0].is_mps else torch.float64
    numbers: list[float] = torch.stack([tensor.to(tensors[0].device, dtype) for tensor in tensors]).tolist()
    for (values, name), number in zip(places, numbers, strict=False):
        values[name] = number
    return numbers[len(places) :]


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


def detached(value: Tensor) -> float | Tensor:
    """A number on the CPU. On an accelerator it stays a tensor, since reading it would wait for all queued work."""
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()


MOST_IDLE = 100  # windows in a row that may make no step before a run gives up


class Skip(enum.Enum):
    """Why a window made no step."""

    NO_BATCHES = enum.auto()
    ZERO_COUNT = enum.auto()  # every target was masked or ignored
    OVERFLOW = enum.auto()  # the fp16 loss scale was too large, and has been lowered
    NON_FINITE = enum.auto()  # a NaN or an infinity, with on_nonfinite="skip"


class StepResult(NamedTuple):
    """What became of one window. The losses in `metrics` may still be on the device."""

    window: WindowInfo
    metrics: Sequence[BatchMetrics] = ()
    skip: Skip | None = None  # None if the weights were updated
    phase_skip: Skip | None = None  # why one phase made no update, though another did
    grad_norms: Sequence[tuple[str, Tensor]] = ()  # before clipping, with the phase's name, where one was taken

    @classmethod
    def without_batches(cls, window: WindowInfo) -> "StepResult":
        return cls(window, skip=Skip.NO_BATCHES)

    @property
    def stepped(self) -> bool:
        """Whether the weights were updated."""
        return self.skip is None

    @property
    def dropped_for(self) -> Skip | None:
        """The reason, if gradients were computed and then thrown away."""
        reason = self.skip or self.phase_skip
        return reason if reason in (Skip.OVERFLOW, Skip.NON_FINITE) else None


NO_STEP = StepResult.without_batches(WindowInfo(step=0))  # for hooks, when they run though no window was read

Step = Callable[[Window], StepResult]  # a `TrainStep`, or anything that wraps one
