"""What a training step reports."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.data.sources.windows import Window, WindowInfo
from treadle.training.step.means import BatchMetrics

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

    @classmethod
    def without_batches(cls, window: WindowInfo) -> "StepResult":
        return cls(window, skip=Skip.NO_BATCHES)

    @property
    def dropped_for(self) -> Skip | None:
        """The reason, if gradients were computed and then thrown away."""
        reason = self.skip or self.phase_skip
        return reason if reason in (Skip.OVERFLOW, Skip.NON_FINITE) else None


NO_STEP = StepResult.without_batches(WindowInfo(step=0))  # for hooks, when they run though no window was read

Step = Callable[[Window], StepResult]  # a `TrainStep`, or anything that wraps one
