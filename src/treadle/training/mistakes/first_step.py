"""A run's first update, with an eye on it for known mistakes."""

from treadle.data.readers.fetch import Counted
from treadle.training.checkpointing.run_state import Run
from treadle.training.mistakes.finding import Finding, warn_of
from treadle.training.mistakes.inspector import StepInspector
from treadle.training.mistakes.loaders import loader_findings
from treadle.training.mistakes.rates import rate_findings
from treadle.training.step.train_step import Key, Skip


def watched_update(run: Run, window: list[Counted], step: int, key: Key) -> Skip | None:
    """Make the update as usual, and warn of what is found before and during it."""
    update, found = run.learner.update, list[Finding]()
    warn_of(loader_findings(run.plan.train, run.plan.valid.values(), update.model))
    warn_of(finding for part in update.parts for finding in rate_findings(run, part))
    inspector = StepInspector(run.learner, found.append)
    try:
        with inspector.watching(update.objective, window[0]):
            skip = update(window, step, key)
        inspector.look_for_strays()
        return skip
    finally:  # they explain any error
        warn_of(each for each in found if not (each.code == "nonfinite-input" and update.skip_nonfinite))
