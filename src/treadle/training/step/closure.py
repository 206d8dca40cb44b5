"""Steps for optimizers that run the forward pass again themselves, as L-BFGS and SAM do."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.core import torch_compat
from treadle.core.seeds import preserved_generators
from treadle.data.sources.windows import Window
from treadle.training.step.result import Step, StepResult
from treadle.training.step.side_effects import ForwardState
from treadle.training.step.train_step import GradientStep


def with_closure(step: GradientStep, forward_state: Callable[[], ForwardState]) -> Step:
    """Wrap a step if its optimizer is to get a closure."""
    if step.phase.uses_closure:
        return ClosureStep(step, forward_state)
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

    Each repeat has the draws of the first pass, and starts from the same buffers, so that the loss is a function of
    the weights alone. The reported losses, and the buffers afterwards, are those of the first pass.
    """

    step: GradientStep
    forward_state: Callable[[], ForwardState]

    def __call__(self, window: Window) -> StepResult:
        if window.info.seed is None:  # the plain functions seed nothing
            window = Window(window.batches, window.device, window.info._replace(seed=int(torch.randint(2**62, ()))))
        before = self.forward_state()
        with preserved_generators():
            result = self.step.compute_gradients(window)
        after = self.forward_state()
        # L-BFGS begins by asking for the loss and the gradients that are there already.
        optimizer = self.step.optimizer
        is_known = isinstance(optimizer, torch.optim.LBFGS) and torch_compat.is_plain_optimizer(optimizer)
        known = [result.metrics] if is_known else []

        def closure() -> Tensor:
            if known:
                return self.step.reducer.mean_loss(known.pop())
            before.restore()
            with preserved_generators(), torch.enable_grad():
                metrics = self.step.recompute_gradients(window)
            after.restore()
            return self.step.reducer.mean_loss(metrics)

        with preserved_generators():
            return self.step.apply_gradients(result, closure)
