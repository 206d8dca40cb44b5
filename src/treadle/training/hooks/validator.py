"""Scoring all validation sets in the course of a run, without changing the run."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from treadle.distributed.models import broadcast_buffers
from treadle.training.config import FitConfig
from treadle.training.evaluation.analysis import ClassifierResults
from treadle.training.evaluation.best import score_in
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.mistakes.loaders import is_in_order
from treadle.training.position import RunSeeds
from treadle.training.state import TrainState
from treadle.training.step.memory import add_advice, is_out_of_memory
from treadle.training.step.nonfinite import NonFiniteGuard
from treadle.training.step.phase_state import schedules_of


class Scores(NamedTuple):
    values: dict[str, float]  # by their columns, as in "valid_loss"
    for_report: Callable[[], dict[str, Any]]  # gives what is kept with the best model. All ranks must call it


class Validator:
    """Runs the `Evaluator` on each validation set, with the weights that are scored.

    Args:
        between_batches: Called often, so that a long validation can show progress and be interrupted.
        on_failure: Called when validation fails, before the error goes on.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        state: TrainState,
        config: FitConfig,
        seeds: RunSeeds,
        guard: NonFiniteGuard,
        *,
        between_batches: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        self._evaluator, self._state, self._config, self._seeds, self._guard = evaluator, state, config, seeds, guard
        self._communicator = evaluator.communicator
        self._between_batches, self._on_failure = between_batches, on_failure
        self._has_report = config.run_dir is not None and config.best is not None
        self._needs_monitor = config.best is not None or bool(schedules_of(state.phases, "validation"))

    def validate(self, step: int, row_with: Callable[[dict[str, float]], Mapping[str, Any]]) -> Scores:
        """Score the sets. `row_with` gives the row that the scores will make, which must have the monitored column."""
        self._guard.check_weights(step)
        broadcast_buffers(self._state.modules.values(), self._communicator)
        results = ClassifierResults() if self._has_report else None
        try:
            with self._communicator.together(), self._state.averaged():
                values = self._score_sets(results)
            if self._needs_monitor:
                score_in(row_with(values), self._config.monitor)
        except Exception as error:
            if is_out_of_memory(error):
                add_advice(
                    error, "Validation ran out of memory. Lower its batch size, which does not change the scores."
                )
            self._on_failure()
            raise
        return Scores(values, lambda: {} if results is None else {"analysis": self._analysis(results)})

    def _score_sets(self, results: ClassifierResults | None) -> dict[str, float]:
        values: dict[str, float] = {}
        for prefix, source in self._config.valid.items():
            self._between_batches()
            batches = source.epoch(self._seeds.valid[prefix], pin=self._state.device.type == "cuda")
            with contextlib.closing(batches):
                scores = self._evaluator.evaluate(batches, self._seeds.run, self._between_batches, results)
            values |= {prefix + name: value for name, value in scores.items()}
            results = None  # the report analyses the first set only
        return values

    def _analysis(self, results: ClassifierResults) -> dict[str, Any] | None:
        first_set = next(iter(self._config.valid.values())).data
        rows_are_indices = is_in_order(first_set) and not getattr(first_set, "skipped", None)
        rows_are_indices = all(self._communicator.all_gather_object(rows_are_indices))
        return results.summary(self._communicator, is_in_order=rows_are_indices)
