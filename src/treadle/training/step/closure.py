"""Steps for optimizers that run the forward pass again themselves, as L-BFGS and SAM do."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.core import torch_compat
from treadle.core.seeds import preserved_generators
from treadle.data.sources.windows import Batch, Window
from treadle.training.step.result import Step, StepResult
from treadle.training.step.train_step import GradientStep

# Copies what passes over some batches may change, and returns the function that puts it back.
UndoFor = Callable[[Iterable[Batch]], Callable[[], None]]


def with_closure(step: GradientStep, undo_for: UndoFor) -> Step:
    """Wrap a step if its optimizer is to get a closure."""
    if step.phase.uses_closure:
        return ClosureStep(step, undo_for)
    return step if torch_compat.is_plain_optimizer(step.optimizer) else _suggesting_closure(step)


def _suggesting_closure(step: Step) -> Step:
    """SAM's signature says that its closure is optional, and then it raises without one."""

    def suggesting(window: Window) -> StepResult:
        try:
            return step(window)
        except (AssertionError, ValueError, RuntimeError, TypeError) as error:
            if "closure" in str(error).lower():
                error.add_note("If the optimizer needs a closure, give the Trainer closure=True.")
            raise

    return suggesting


@dataclass
class ClosureStep:
    """Gives `optimizer.step` a closure, which repeats the whole window's forward and backward passes.

    Each repeat has the draws of the first pass, and starts from the same inputs, buffers and module attributes, so
    that the loss is a function of the weights alone. The reported losses, and the state left, are the first pass's.
    """

    step: GradientStep
    undo_for: UndoFor

    def __call__(self, window: Window) -> StepResult:
        if window.info.seed is None:  # the plain functions seed nothing
            window = Window(window.batches, window.device, window.info._replace(seed=int(torch.randint(2**62, ()))))
        back_to_start = self.undo_for(window.batches)
        with preserved_generators():
            result = self.step.compute_gradients(window)
        back_to_first_pass = self.undo_for(())
        # L-BFGS begins by asking for the loss and the gradients that are there already.
        optimizer = self.step.optimizer
        is_known = isinstance(optimizer, torch.optim.LBFGS) and torch_compat.is_plain_optimizer(optimizer)
        known = [result.metrics] if is_known else []

        def closure() -> Tensor:
            if known:
                return self.step.reducer.mean_loss(known.pop())
            back_to_start()
            with preserved_generators(), torch.enable_grad():
                metrics = self.step.recompute_gradients(window)
            back_to_first_pass()
            return self.step.reducer.mean_loss(metrics)

        with preserved_generators():
            return self.step.apply_gradients(result, closure)
