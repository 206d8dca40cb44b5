"""Keeping the weights that have scored best, and giving them to the model at the end."""

from typing import Any

from treadle.training.evaluation.best import BestTracker
from treadle.training.hooks.validation import Validation
from treadle.training.state import TrainState


class KeepBestModel:
    """Does nothing without a tracker: with `best=None`, or with no validation set."""

    def __init__(self, tracker: BestTracker | None, state: TrainState) -> None:
        self._tracker, self._state = tracker, state

    def after_validation(self, validation: Validation) -> None:
        def contents() -> dict[str, Any]:
            return self._state.weights() | validation.scores.for_report()

        if self._tracker is not None:
            self._tracker.observe(validation.row, contents, counts_for_patience=validation.is_scheduled)

    def restore(self) -> None:
        if self._tracker is not None and self._tracker.best is not None and self._tracker.rule.restore:
            self._state.load_weights(self._tracker.best)
