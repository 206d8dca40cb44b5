"""One training step: `zero_grad`, forward, `backward`, `optimizer.step()`."""

import math
from collections.abc import Callable
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from treadle.core import torch_compat
from treadle.core.errors import ConfigError
from treadle.core.seeds import RngStream, reseed
from treadle.data.sources.windows import Batch, Window, WindowInfo
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import ForwardPass, Output
from treadle.training.step.nonfinite import NonFiniteGuard, loss_error
from treadle.training.step.optimizers import clip_gradients, gradient_norm, parameters_of
from treadle.training.step.phases import PhaseState
from treadle.training.step.reducer import GradientReducer
from treadle.training.step.result import BatchMetrics, Skip, StepResult, WindowLosses, metrics_of, read_off_device

ForwardBackward = Callable[["TrainStep", Batch, WindowLosses], None]  # `TrainStep.forward_backward`, or a wrapper


class TrainStep:
    """Makes one optimizer step from a window of batches. There is one batch unless gradients are accumulated.

    Args:
        phase: The optimizer, with its loss, scheduler, clipping and fp16 scaler.
        forward: A wrapper round the phase's forward pass, to watch it.
        forward_backward: A wrapper round the method of that name, such as the one that replays CUDA graphs.
        reducer: By default the one for a single process.
        guard: With one, a step that meets a NaN or an infinity is undone and skipped. Without, it is an error.
        is_logged: Whether a log line will follow a window's step. Only then is the gradient's norm worth its cost.
    """

    def __init__(
        self,
        model: nn.Module,
        phase: PhaseState,
        *,
        forward: ForwardPass | None = None,
        forward_backward: ForwardBackward | None = None,
        reducer: GradientReducer | None = None,
        average: WeightAverage | None = None,
        guard: NonFiniteGuard | None = None,
        is_logged: Callable[[WindowInfo], bool] = lambda window: False,
    ) -> None:
        self.model, self.phase = model, phase
        self.optimizer, self.scaler = phase.optimizer, phase.scaler
        self.forward = forward or phase.forward
        self._forward_backward = forward_backward or TrainStep.forward_backward
        self.reducer = reducer or GradientReducer(phase)
        self.average, self.guard = average, guard
        self._is_logged = is_logged
        self._may_skip = guard is not None or phase.scaler is not None

    def __call__(self, window: Window) -> StepResult:
        return self.apply_gradients(self.compute_gradients(window))

    def compute_gradients(self, window: Window) -> StepResult:
        """Give the parameters the gradient of the window's mean loss, over all ranks."""
        self.optimizer.zero_grad()
        if self.guard is not None:
            self.guard.before_step()
        losses = WindowLosses(window.info.step)
        for batch in self.reducer.start(window):  # this rank's batches, each on the device
            self._seed_batch(window.info, batch)
            self._forward_backward(self, batch, losses)
            if not losses.are_finite and not self.reducer.needs_every_batch:
                break
        return self._reduce(StepResult(window.info, losses.metrics), losses.are_finite)

    def forward_backward(self, batch: Batch, losses: WindowLosses) -> None:
        """Add one batch's share to the gradients, and its loss to `losses`."""
        output, count = self.forward(self.model, batch)
        loss = self.weighted_loss(batch, output, count, losses)
        if loss is not None:
            with self.reducer.during_backward(batch):
                loss.backward()

    def apply_gradients(self, result: StepResult, closure: Callable[[], Tensor] | None = None) -> StepResult:
        """Unscale, check and clip the gradients, and then step the optimizer, the scheduler and the weight average."""
        if result.skip is None:
            result = self._unscale_check_and_clip(result)
        if result.skip is not None:
            return self._skip(result, result.skip)
        self._seed_update(result.window)
        self.phase.note_learning_rate()
        if closure is None:
            self.optimizer.step()
        else:
            self.optimizer.step(closure)  # type: ignore[arg-type]
        if self.scaler is not None:  # whose own `step` would wait for the device, to learn what is known by now
            self.scaler.update()
        if self.phase.schedule is not None:
            self.phase.schedule.tick("step")
        if self.average is not None:
            self.average.update()
        return result

    def recompute_gradients(self, window: Window) -> list[BatchMetrics]:
        """The work of a closure. Nothing is checked, as a line search may try weights at which the loss is infinite."""
        self.optimizer.zero_grad()
        losses = WindowLosses(window.info.step, are_checked=False)
        for batch in self.reducer.start(window):
            self._seed_batch(window.info, batch)
            self._forward_backward(self, batch, losses)
        self.reducer.finish(True)
        if self.phase.clip_norm is not None:
            parameters = parameters_of(self.optimizer)
            clip_gradients(parameters, self.phase.clip_norm, gradient_norm(parameters))
        return losses.metrics

    def weighted_loss(self, batch: Batch, output: Output, count: float, losses: WindowLosses) -> Tensor | None:
        """Note a loss in `losses`, and return it times its weight and any fp16 scale. None means no backward pass."""
        if count:
            if output.loss is None or not output.loss.requires_grad:
                raise ConfigError(_NO_GRADIENT)
            losses.metrics.append(metrics_of(output, count, self.phase.forward.summed, losses.step, self.phase.name))
            losses.are_finite &= not losses.are_checked or self._loss_is_finite(losses.metrics[-1])
        loss = self.reducer.weighted_loss(batch, output, count)
        if loss is None or not (losses.are_finite or self.reducer.needs_every_batch):
            return None
        return loss if self.scaler is None else self.scaler.scale(loss)

    def _seed_batch(self, window: WindowInfo, batch: Batch) -> None:
        if window.seed is not None and not batch.first_row:  # a batch's micro-batches draw one after another
            reseed(window.seed, RngStream.STEP, window.epoch, batch.number, self.phase.index)

    def _seed_update(self, window: WindowInfo) -> None:
        """Seed any draws of the optimizer and the scheduler. Torch's own optimizers make none."""
        may_draw = self.phase.schedule is not None or not torch_compat.is_plain_optimizer(self.optimizer)
        if may_draw and window.seed is not None:
            reseed(window.seed, RngStream.UPDATE, window.step, self.phase.index)

    def _loss_is_finite(self, metrics: BatchMetrics) -> bool:
        """A loss that is still on the device passes for now. `_reason_to_skip` or the `Meter` checks it."""
        loss = metrics.values["loss"]
        return type(loss) is not float or math.isfinite(loss)

    def _reduce(self, result: StepResult, is_finite: bool) -> StepResult:
        """Combine the gradients of all batches and ranks, and note any reason not to apply them."""
        if self.guard is not None:
            is_finite = is_finite and self.guard.check_buffers()
        elif not is_finite:  # raised only now, so that no other rank is left waiting in a backward pass
            raise loss_error(result.metrics, parameters_of(self.optimizer))
        count, is_finite = self.reducer.finish(is_finite)
        if count and is_finite:
            return result
        return result._replace(skip=Skip.NON_FINITE if count else Skip.ZERO_COUNT)

    def _unscale_check_and_clip(self, result: StepResult) -> StepResult:
        """Returns `result` with the norm before clipping, if that was taken, or with a reason to skip the update."""
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if not self._may_skip and self.phase.clip_norm is None and not self._is_logged(result.window):
            return result
        parameters = parameters_of(self.optimizer)
        norm = gradient_norm(parameters)
        if self._may_skip and (reason := self._reason_to_skip(result, norm)):
            return result._replace(skip=reason)
        if self.phase.clip_norm is not None:
            clip_gradients(parameters, self.phase.clip_norm, norm)
        return result._replace(grad_norms=[(self.phase.name, norm)])

    def _reason_to_skip(self, result: StepResult, norm: Tensor) -> Skip | None:
        """Check the losses, the buffers and the gradients' norm together, so as to wait for the device only once."""
        norm_value, *buffers = read_off_device(result.metrics, norm, *(self.guard.unread if self.guard else ()))
        is_finite = all(map(math.isfinite, [*buffers, *(batch.values["loss"] for batch in result.metrics)]))
        if self.guard is not None:
            is_finite = self.reducer.on_all_ranks(is_finite)
        if is_finite and math.isfinite(norm_value):
            return None
        if self.scaler is None:
            return Skip.NON_FINITE
        if is_finite:
            self.scaler.update()
            return Skip.OVERFLOW
        self.scaler.update(self.scaler.get_scale())  # the scale is not to blame, and stays as it is
        if self.guard is None:
            raise loss_error(result.metrics, parameters_of(self.optimizer))
        return Skip.NON_FINITE

    def _skip(self, result: StepResult, reason: Skip) -> StepResult:
        self.optimizer.zero_grad()
        if self.guard is not None:
            self.guard.undo_step()
        # After an overflow the losses themselves are right, so they still count in the means.
        return StepResult(result.window, result.metrics if reason is Skip.OVERFLOW else (), reason)


class GradientStep(Protocol):
    """A `TrainStep`, or a wrapper round one that can also be called in halves, as a closure needs."""

    phase: PhaseState
    optimizer: Optimizer
    reducer: GradientReducer

    def __call__(self, window: Window) -> StepResult: ...

    def compute_gradients(self, window: Window) -> StepResult: ...

    def recompute_gradients(self, window: Window) -> list[BatchMetrics]: ...

    def apply_gradients(self, result: StepResult, closure: Callable[[], Tensor] | None = None) -> StepResult: ...


_NO_GRADIENT = (
    "the training loss is None or has no gradient. Compute it from the model's output with tensor operations, "
    "outside torch.no_grad, and leave some parameters with requires_grad=True."
)
