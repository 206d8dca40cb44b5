"""A step on micro-batches, which starts again with smaller ones if memory runs out."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from treadle.core.errors import note
from treadle.data.sources.windows import Window
from treadle.training.step.micro_batch import MicroBatch
from treadle.training.step.reducer import AbandonedElsewhere
from treadle.training.step.result import BatchMetrics, StepResult
from treadle.training.step.train_step import GradientStep

T = TypeVar("T")


def with_micro_batches(step: GradientStep, micro_batch: MicroBatch) -> GradientStep:
    """Wrap a step if its batches may be split."""
    return MicroBatchStep(step, micro_batch) if micro_batch.is_on else step


class MicroBatchStep:
    """Gives a step a window of micro-batches, which its reducer weights by their counts as it would any batches.

    Only the passes are ever tried again. The update is not: it cannot be undone, and needs no less memory for them.
    """

    def __init__(self, step: GradientStep, micro_batch: MicroBatch) -> None:
        self._step, self._micro_batch = step, micro_batch
        self.phase, self.optimizer, self.reducer = step.phase, step.optimizer, step.reducer

    def __call__(self, window: Window) -> StepResult:
        return self.apply_gradients(self.compute_gradients(window))

    def compute_gradients(self, window: Window) -> StepResult:
        return self._in_parts(self._step.compute_gradients, window)

    def recompute_gradients(self, window: Window) -> list[BatchMetrics]:
        return self._in_parts(self._step.recompute_gradients, window)

    def apply_gradients(self, result: StepResult, closure: Callable[[], Tensor] | None = None) -> StepResult:
        return self._step.apply_gradients(result, closure)

    def _in_parts(self, passes: Callable[[Window], T], window: Window) -> T:
        """`passes` begins by clearing the gradients and seeding, so those need no undoing."""
        if not self._micro_batch.is_auto:
            return passes(self._split(window))
        undo = self._micro_batch.undo_for(window.batches)
        while True:
            parts = self._split(window)
            largest = max(part.examples for part in parts.batches)
            try:
                return passes(parts)
            except AbandonedElsewhere as abandoned:
                too_many = abandoned.examples
            except Exception as error:
                if not (self._micro_batch.can_recover(error, largest) and self.reducer.can_abandon):
                    raise
                too_many = self.reducer.abandon(largest)
            self.optimizer.zero_grad()
            self._micro_batch.halve(too_many)
            undo()
            note(f"Step {window.info.step} ran out of memory. Going on with micro_batch={self._micro_batch.size}.")

    def _split(self, window: Window) -> Window:
        parts = [part for batch in window.batches for part in self._micro_batch.split(batch)]
        return dataclasses.replace(window, batches=parts)
