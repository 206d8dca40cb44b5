"""Gradient accumulation: making the gradients of a window's batches add up to that of its mean loss."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from treadle.data.sources.windows import Batch, Window
from treadle.training.step.forward import Output
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.phases import PhaseState
from treadle.training.step.result import BatchMetrics

_NOTHING_TO_DO = contextlib.nullcontext()


class AbandonedElsewhere(Exception):
    """Raised by `finish` if another rank has called `abandon`. `examples` is what that call returns."""

    def __init__(self, examples: int) -> None:
        super().__init__(examples)
        self.examples = examples


class GradientReducer:
    """Weights each batch by its count, in one process. `all_reduce.py` has the reducers for several ranks.

    A batch's weight is its count over the window's, but later counts are not known at the first `backward`. So the
    losses are divided by an estimate, and the gradients are corrected once if that was off. With equal counts, this
    is exactly the `loss / n` of a hand-written loop.
    """

    needs_every_batch = False  # whether the rest of a window must still be run after a loss that is not finite
    can_abandon = True  # whether the step can still be begun again

    def __init__(self, phase: PhaseState) -> None:
        self._optimizer, self._summed = phase.optimizer, phase.forward.summed
        self._sizes: dict[tuple[int, int], int] = {}  # of the window's batches, by number and first row
        self._count = 0.0  # so far
        self._divisor = 0.0  # the estimate of the window's count, once there is one

    def start(self, window: Window) -> Iterable[Batch]:
        """Begin a step, and return the batches that this process is to run."""
        self._sizes = {(batch.number, batch.first_row): batch.examples or 1 for batch in window.batches}
        self._count = self._divisor = 0.0
        return window

    def weighted_loss(self, batch: Batch, output: Output, count: float) -> Tensor | None:
        """What to call `backward` on, or None if the batch counts for nothing."""
        if not count or output.loss is None:
            return None
        self._count += count
        if self._summed:
            return output.loss
        self._divisor = self._divisor or self._estimate_count(batch, count)
        return output.loss if count == self._divisor else output.loss * (count / self._divisor)

    def during_backward(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """The context for a batch's backward pass."""
        return _NOTHING_TO_DO

    def finish(self, is_finite: bool) -> tuple[float, bool]:
        """Complete the gradients. Returns the window's count, and whether all ranks have found it finite."""
        if self._divisor not in (0, self._count):
            for parameter in parameters_of(self._optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(self._divisor / self._count)
        return self._count, is_finite

    def on_all_ranks(self, is_true: bool) -> bool:
        return is_true

    def abandon(self, examples: int) -> int:
        """Give up a step, in place of `finish`, because passes of this many examples do not fit in memory.

        Returns the least such number of any rank.
        """
        return examples

    def mean_loss(self, metrics: Sequence[BatchMetrics]) -> Tensor:
        """The loss whose gradient `finish` has completed, the same on all ranks. This waits for the device."""
        losses = self._of_all_ranks([(float(batch.values["loss"]), batch.count) for batch in metrics])
        total = sum(count for _, count in losses)
        weighted = sum(loss if self._summed else loss * (count / total) for loss, count in losses)
        return torch.tensor(weighted, dtype=torch.float64, device="cpu")

    def _of_all_ranks(self, values: list[tuple[float, float]]) -> list[tuple[float, float]]:
        return values

    def _estimate_count(self, batch: Batch, count: float) -> float:
        """Assume that the batches to come have the same count for each example as this one."""
        place = batch.number, batch.first_row
        if place == max(self._sizes):
            return count
        remaining = sum(size for other, size in self._sizes.items() if other >= place)
        return count / self._sizes[place] * remaining
