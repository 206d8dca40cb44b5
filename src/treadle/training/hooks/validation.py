"""Validation in the course of a run. Each adds a row to the history, even if the run has no validation set."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle.core.errors import CheckpointError
from treadle.runs.history import History, add_row
from treadle.runs.media import save_worst_pictures
from treadle.training.config import FitConfig
from treadle.training.evaluation.best import BestTracker, score_in
from treadle.training.evaluation.columns import NarrowColumns
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.evaluation.showing import for_report
from treadle.training.evaluation.worst import WorstExamples
from treadle.training.hooks.records import Records
from treadle.training.hooks.user_log import UserLog
from treadle.training.mistakes.loaders import is_in_order
from treadle.training.position import Position, RunSeeds
from treadle.training.state import TrainState
from treadle.training.step.memory import add_advice, is_out_of_memory
from treadle.training.step.meter import Meter
from treadle.training.step.nonfinite import NonFiniteGuard
from treadle.training.step.phases import schedules_of
from treadle.training.step.result import Skip, StepResult

Scores = dict[str, float]  # by column


class Validation(NamedTuple):
    """A validation that has just been added to the history."""

    row: dict[str, Any]
    scores: dict[str, float]
    logged: dict[str, float]  # in `on_evaluate`
    is_best: bool
    # False if it is only there because the run ends. It then moves neither patience nor the learning rate, so that a
    # run which is extended goes on as if it had not ended.
    is_scheduled: bool


@dataclass
class Validator:
    """Scores each validation set, with the weights that count, and without changing the run."""

    evaluator: Evaluator
    state: TrainState
    config: FitConfig
    seeds: RunSeeds
    guard: NonFiniteGuard
    columns: NarrowColumns
    on_evaluate: Callable[[Mapping[str, Any]], None] | None
    user_log: UserLog
    between_batches: Callable[[], None]  # so that a long validation can show progress, and be interrupted
    on_failure: Callable[[], None]  # called before the error goes on
    unless_stuck: Callable[[Callable[[], Any]], Any]  # loads a batch, unless that hangs after a signal

    def validate(self, record: dict[str, Any], worst: WorstExamples | None) -> tuple[Scores, Scores]:
        """The sets' scores, and the callbacks'. With `record`, the rest of the row, they must have the monitor."""
        self.guard.check_weights(record["step"])
        self.state.broadcast_buffers(self.evaluator.communicator)
        try:
            with self.evaluator.communicator.together(), self.state.evaluating():
                scores = self._score_sets(worst)
                logged = self._score_by_callbacks(record | scores)
            if self.config.best is not None or schedules_of(self.state.phases, "validation"):
                score_in(record | scores | logged, self.config.monitor)
        except Exception as error:
            if is_out_of_memory(error):
                advice = "Validation ran out of memory. Lower its batch size, which does not change the scores."
                add_advice(error, advice)
            self.on_failure()
            raise
        return scores, logged

    def best_model(self, worst: WorstExamples | None) -> dict[str, Any]:
        """The weights that were scored, with what the report shows of them. All ranks must call this."""
        if worst is None:
            return self.state.weights()
        communicator, first_set = self.evaluator.communicator, next(iter(self.config.valid.values())).data
        rows_are_indices = is_in_order(first_set) and not getattr(first_set, "skipped", None)
        are_indices = all(communicator.all_gather_object(rows_are_indices))
        return self.state.weights() | for_report(worst.findings(communicator), first_set, is_in_order=are_indices)

    def _score_sets(self, worst: WorstExamples | None) -> dict[str, float]:
        scores: dict[str, float] = {}
        for prefix, source in self.config.valid.items():
            self.between_batches()
            pin = self.state.device.type == "cuda"
            batches = source.first(self.config.validate_batches, self.seeds.valid[prefix], pin=pin)
            with contextlib.closing(batches):
                columns_of = functools.partial(self.columns.of_metric, prefix)
                watched = iter(functools.partial(self.unless_stuck, functools.partial(next, batches, None)), None)
                of_set = self.evaluator.evaluate(watched, self.seeds.run, self.between_batches, worst, columns_of)
            scores |= {prefix + name: value for name, value in of_set.items()}
            worst = None  # the report analyses the first set only
        return scores

    def _score_by_callbacks(self, record: dict[str, Any]) -> Scores:
        """The numbers that `on_evaluate` logs on rank 0. All ranks get those, so that they agree on the best model."""
        if self.on_evaluate is None:
            return {}
        with self.user_log.collecting() as logged:
            self.evaluator.run(functools.partial(self.on_evaluate, record))
        return self.evaluator.communicator.broadcast(logged.take(record))


@dataclass
class Validate:
    """Validates as `validate_every` asks and when the run ends, keeps the best model, and tells the `listeners`."""

    validator: Validator
    config: FitConfig
    position: Position
    history: History
    meter: Meter
    records: Records
    best: BestTracker | None
    listeners: Sequence[Callable[[Validation], None]]
    is_ending: Callable[[], bool]
    on_listener_failure: Callable[[], None]  # called before the error goes on
    _has_begun: bool = False

    def after_step(self, result: StepResult) -> None:
        if not self._has_begun:  # a fork, or a run that resumes after a crash, may lack its best model's pictures
            self._has_begun = True
            self._save_pictures()
        if result.window.ends_epoch and (result.skip is Skip.NO_BATCHES or self.config.validate_every):
            self._correct_last_row()
        is_scheduled = self._is_scheduled()
        if is_scheduled or (self.is_ending() and self.position.step > self._last("step")):
            with self.meter.paused():
                self._validate(is_scheduled)

    def _validate(self, is_scheduled: bool) -> None:
        is_reported = self.best is not None and self.config.run_dir is not None and self.config.valid
        worst = WorstExamples(self.validator.evaluator.forward) if is_reported else None
        scores, logged = self.validator.validate(self.records.of_interval(self.meter.row, {}), worst)
        row = self.records.of_interval(self.meter.take_row(), scores | logged)
        add_row(self.history, row)
        is_best = self.best is not None and self.best.observe(
            row, lambda: self.validator.best_model(worst), counts_for_patience=is_scheduled
        )
        if is_best:
            self._save_pictures()
        try:
            for listener in self.listeners:
                listener(Validation(row, scores, logged, is_best, is_scheduled))
        except Exception:
            self.on_listener_failure()
            raise

    def _save_pictures(self) -> None:
        """Put the pictures of the best model's worst examples in media/, since run.json is for people to read."""
        best = None if self.best is None else self.best.best
        run_dir = self.config.run_dir
        if best is not None and run_dir is not None and self.validator.evaluator.communicator.rank == 0:
            with contextlib.suppress(CheckpointError):  # the report is not worth ending a run for
                save_worst_pictures(run_dir.path, best.get("pictures", ()))

    def _is_scheduled(self) -> bool:
        position, every = self.position, self.config.validate_every
        if every is None:
            return position.batch == 0 and position.epoch > self._last("epoch")
        return position.step % every == 0 and position.step > self._last("step")

    def _correct_last_row(self) -> None:
        """An epoch's end may show only after its last step has been validated. That row then gets the new epoch."""
        if self.history and self._last("step") == self.position.step:
            self.history["epoch"][-1] = self.position.epoch

    def _last(self, column: str) -> int:
        """The step or the epoch of the history's last row, or 0."""
        return int(self.history[column][-1]) if self.history else 0
