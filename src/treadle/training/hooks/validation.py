"""One validation in the course of a run: its scores, and what it finds of a classifier for the report."""

import contextlib
from collections.abc import Callable
from typing import Any

from treadle.training.checkpointing.run_state import Run
from treadle.training.evaluation.analysis import Classified
from treadle.training.mistakes.loaders import is_in_order


class Validation:
    """It leaves the run's state untouched. Only a run with a directory and a best model has use for an analysis."""

    def __init__(self, run: Run) -> None:
        self.run, self.scores = run, dict[str, float]()
        self._classified = Classified() if run.plan.run_dir is not None and run.tracker is not None else None

    def evaluate(self, tick: Callable[[], None]) -> None:
        """Score every validation set, and call `tick` between batches."""
        run, learner, kept = self.run, self.run.learner, self._classified
        with learner.ranks.together(), run.meter.paused(), learner.averaged():
            for prefix, feed in run.plan.valid.items():
                tick()
                batches = feed.epoch(run.seeds.valid[prefix], pin=learner.device.type == "cuda")
                with contextlib.closing(batches):
                    results = learner.evaluator.evaluate(batches, run.seeds.run, tick, kept)
                self.scores |= {prefix + name: value for name, value in results.items()}
                kept = None

    def analysis(self) -> dict[str, Any] | None:
        """Of the first set, if the model is a classifier. All ranks must ask."""
        if self._classified is None:
            return None
        ranks, first = self.run.learner.ranks, next(iter(self.run.plan.valid.values())).data
        is_whole = is_in_order(first) and not getattr(first, "skipped", None)
        return self._classified.summary(ranks, is_in_order=all(ranks.all_gather_object(is_whole)))
