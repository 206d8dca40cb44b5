"""Telling the user of skipped steps, and ending a run that no longer makes any."""

import math

from treadle.core.errors import DataError, NonFiniteError, warn
from treadle.training.position import Position
from treadle.training.step.result import MOST_IDLE, Skip, StepResult


class WatchSkips:
    """Warns of the first skipped step, and raises when too many in a row, or a whole epoch, were skipped."""

    def __init__(self, position: Position, window_size: int) -> None:
        self._position, self._window_size = position, window_size
        self._last_skip: Skip | None = None

    def after_step(self, result: StepResult) -> None:
        position = self._position
        if result.skip and result.skip is not Skip.NO_BATCHES:
            self._last_skip = result.skip
            if position.idle >= MOST_IDLE:
                raise self._stuck()
        if position.skipped == 1 and result.dropped_for is Skip.NON_FINITE:
            warn(
                "nonfinite-skipped",
                f"skipped the batches for step {result.window.step}, which gave a NaN or an infinity. The history's "
                '"skipped" column counts this and any later skips. If they are many, look at the data.',
            )
        if result.window.ends_epoch and self._epoch_was_wasted(batches=result.window.numbers.stop):
            raise self._stuck()

    def _epoch_was_wasted(self, batches: int) -> bool:
        if self._last_skip in (None, Skip.OVERFLOW):  # the fp16 loss scale needs some tries to settle
            return False
        idle, windows = self._position.idle, math.ceil(batches / self._window_size)
        return idle >= windows and (idle > 1 or self._position.step == 0)  # an epoch may be a single window

    def _stuck(self) -> Exception:
        tries = f"{self._position.idle} tries in a row at step {self._position.step + 1}"
        if self._last_skip is Skip.ZERO_COUNT:
            return DataError(f"{tries} had a count of 0, so nothing is learnt. Check the mask or ignore_index.")
        return NonFiniteError(
            f"{tries} met a NaN or an infinity, so skipping cannot help. Look for NaNs in the data, or lower "
            "the learning rate.",
            step=self._position.step + 1,
        )
