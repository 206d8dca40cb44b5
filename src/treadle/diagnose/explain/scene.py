"""A step of the replay, kept with its weights so that it can be made again and again."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.core.batch import map_tensors
from treadle.data.sources.windows import Batch, Window
from treadle.diagnose.explain.readings import Levels, Reading, has_finite_tensors, reading_of
from treadle.diagnose.explain.values import Place
from treadle.diagnose.snapshot import Snapshot
from treadle.training.checkpointing.run_state import RunState
from treadle.training.evaluation.measures import measure_for
from treadle.training.step.forward import ForwardPass, Output
from treadle.training.step.micro_step import with_micro_batches
from treadle.training.step.phases import PhaseState
from treadle.training.step.train_step import TrainStep


class Seen(NamedTuple):
    """A window as it was loaded, and how it went."""

    window: Window
    reading: Reading


@dataclass(frozen=True)
class Scene:
    """One phase of one step, just before its update.

    Attributes:
        levels: What was usual before it.
        calm: The last steps before it that were usual. If their batches go badly here too, the weights are at fault.
        was_unsettled: Whether the step before it was unusual, or the last update has enlarged the weights by much.
        growth: By how many times the weights' norm has grown in the last few steps.
        last_rate: The learning rate of the update before it.
        batches_read: By the replay, up to the end of this window.
        data_state: Of the training data, before this window, if its keys can be found from that.
        undo: Takes back what forward passes have changed.
    """

    run: RunState
    phase: PhaseState
    window: Window
    reading: Reading
    levels: Levels
    calm: tuple[Seen, ...]
    was_unsettled: bool
    growth: float
    last_rate: float | None
    batches_read: int
    data_state: Any
    weights: Snapshot
    undo: Callable[[], None]

    @property
    def step(self) -> int:
        return self.window.info.step

    def restore(self) -> bool:
        """Give the model this step's weights. Returns whether they, and its buffers, were finite as the step began."""
        self.weights.restore()
        self.undo()
        return has_finite_tensors(self.run.guard)

    def run_passes(
        self,
        window: Window,
        *,
        precision: str | None = None,
        wrap_forward: Callable[[ForwardPass], ForwardPass] = lambda forward: forward,
    ) -> Reading:
        """Make the forward and backward passes of a step on `window`, with its own draws, and no update."""
        forward = self.phase.forward if precision is None else self.phase.forward.in_precision(precision)
        phase = dataclasses.replace(self.phase, scaler=None, clip_norm=None)
        step = TrainStep(self.run.state.model, phase, forward=wrap_forward(forward))
        self.undo()
        metrics = with_micro_batches(step, self.run.state.micro_batch).recompute_gradients(copy_of(window))
        return reading_of(metrics, phase, self.run.guard)

    def errors_in(self, window: Window) -> dict[Place, float]:
        """How far each row's prediction is from its target. It is empty if the outputs do not tell."""
        positions = {batch.number: position for position, batch in enumerate(window.batches)}
        errors: dict[Place, float] = {}

        def measured(model: nn.Module, batch: Batch) -> tuple[Output, float]:
            output, count = self.phase.forward(model, batch)
            with torch.no_grad():
                if (measure := measure_for(self.phase.forward, output, batch.examples)) is not None:
                    targets = measure.targets(output.targets)
                    own = measure.means(measure.losses(output.preds, targets), targets).tolist()
                    errors.update({(positions[batch.number], row): e for row, e in enumerate(own, batch.first_row)})
            return output, count

        self.run_passes(window, wrap_forward=lambda _: measured)
        return errors


def copy_of(window: Window) -> Window:
    """A window with tensors of its own, since a step may change its inputs in place."""
    batches = [batch._replace(data=map_tensors(Tensor.clone, batch.data)) for batch in window.batches]
    return dataclasses.replace(window, batches=batches)
