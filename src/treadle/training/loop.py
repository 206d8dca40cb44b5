"""The training loop. The step is in `step/train_step.py`, and `fit.py` lists the hooks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from treadle.data.sources.windows import WindowSource
from treadle.training.position import Budget, Position
from treadle.training.step.result import NO_STEP, Step, StepResult


def training_steps(train_step: Step, source: WindowSource, position: Position, budget: Budget) -> Iterator[StepResult]:
    """Train from `position` until the budget of epochs or steps is used up, and yield after every step."""
    while not budget.reached(position):  # one epoch
        for window in source.windows(position):  # the batches of one step
            result = train_step(window) if window.batches else StepResult.without_batches(window.info)
            del window  # free its memory before the next one is loaded
            position.advance(result)
            yield result
            if budget.reached(position):
                return


class Hook(Protocol):
    """Something that happens between steps, such as logging, validation or saving.

    `after_step` is also called when no step was made: after a window that was skipped, and with `NO_STEP` before the
    first window and after the last. `result.stepped` tells them apart. So a hook does not count its calls, but works
    out what is due from the run's position and history. That is also how a resumed run catches up on a validation
    that was cut short, and repeats none that was done.
    """

    def after_step(self, result: StepResult) -> None: ...


def train(steps: Iterable[StepResult], hooks: Sequence[Hook], should_stop: Callable[[], bool]) -> None:
    """Make the steps and run the hooks after each, until there are no more or `should_stop()`."""

    def run_hooks(result: StepResult) -> None:
        for hook in hooks:
            hook.after_step(result)

    run_hooks(NO_STEP)  # what was still due when a resumed run was saved
    if not should_stop():
        for result in steps:
            run_hooks(result)
            if should_stop():
                break
    run_hooks(NO_STEP)  # what has become due because the run stops, such as a last validation
