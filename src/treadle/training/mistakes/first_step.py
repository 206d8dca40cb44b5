"""A run's first update, with an eye on it for known mistakes."""

from treadle.data.fetch import Counted
from treadle.training.mistakes.finding import Finding, warn_of
from treadle.training.mistakes.loaders import loader_findings
from treadle.training.mistakes.lookout import Lookout
from treadle.training.mistakes.rates import rate_findings
from treadle.training.run import Run
from treadle.training.update import Key, Skip


def watched_update(run: Run, window: list[Counted], step: int, key: Key) -> Skip | None:
    """Make the update as usual, and warn of what is found before and during it."""
    update, found = run.learner.update, list[Finding]()
    warn_of(loader_findings(run))
    warn_of(finding for part in update.parts for finding in rate_findings(run, part))
    lookout = Lookout(run.learner, found.append)
    try:
        with lookout.watching(update.objective, window[0]):
            skip = update(window, step, key)
        lookout.look_for_strays()
        return skip
    finally:  # they explain any error
        warn_of(each for each in found if not (each.code == "nonfinite-input" and update.skip_nonfinite))
