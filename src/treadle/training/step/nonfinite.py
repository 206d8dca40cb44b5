"""Finding NaNs and infinities, and undoing what they did."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from treadle.core.errors import NonFiniteError
from treadle.distributed.sharding import local
from treadle.runs.commands import explain_command
from treadle.training.step.result import BatchMetrics
from treadle.training.step.side_effects import ForwardState

_REMEDY = (
    "Look for NaNs in the data and for a log, root or division at zero; lower the learning rate, or set "
    'clip_norm. If a few batches are bound to be bad, use on_nonfinite="skip".'
)


def non_finite_error(what: str, step: int) -> NonFiniteError:
    """The error that says `what` has happened, with the remedies."""
    return NonFiniteError(f"{what}. No checkpoint holds this.\n{_REMEDY}", step=step)


@contextlib.contextmanager
def explain_offered(run_dir: object) -> Iterator[None]:
    """A context in which a `NonFiniteError` gains the command that finds its cause, if the run has a directory."""
    try:
        yield
    except NonFiniteError as error:
        if run_dir is not None and error.step is not None:
            command = explain_command(str(run_dir), error.step)
            error.args = (f"{error}\nTo find the cause, call treadle.explain(job, run_dir), or run: {command}",)
        raise


def loss_error(metrics: Iterable[BatchMetrics], parameters: Iterable[Tensor] = ()) -> NonFiniteError:
    """The error for the first of these batches whose loss is not finite. `parameters` may show an earlier cause."""
    batch = next(batch for batch in metrics if not math.isfinite(batch.values["loss"]))
    what = f"the loss of step {batch.step} is {float(batch.values['loss'])}"
    if batch.step > 1 and not all(local(parameter).isfinite().all() for parameter in parameters):
        what += f", as a gradient at or just before step {batch.step - 1} left weights that are not finite"
    return non_finite_error(what, batch.step)


class NonFiniteGuard:
    """Watches the parameters and buffers of some modules. Those that start out non-finite, as masks do, are exempt.

    Attributes:
        unread: After `check_buffers`, scalars on the device that are finite only if the buffers there are.
    """

    def __init__(self, modules: Iterable[nn.Module], forward_state: Callable[[], ForwardState]) -> None:
        self._modules, self._forward_state = list(modules), forward_state
        self._exempt = set(_non_finite(self._tensors()))
        self.unread: list[Tensor] = []

    def check_weights(self, step: int) -> None:
        """Raise if a parameter or a buffer is no longer finite, which a finite loss does not rule out."""
        for name in _non_finite(self._tensors()):
            if name not in self._exempt:
                raise non_finite_error(f'"{name}" is not finite after step {step}, though the loss was', step)

    def check_buffers(self) -> bool:
        """Whether the buffers on the CPU are finite. Reading the others would wait, so they are left in `unread`."""
        buffers = _checkable(pair for module in self._modules for pair in module.named_buffers())
        on_device = [buffer for name, buffer in buffers if not buffer.is_cpu and name not in self._exempt]
        self.unread = [nn.utils.get_total_norm(on_device, math.inf)] if on_device else []
        return self._exempt.issuperset(_non_finite((name, buffer) for name, buffer in buffers if buffer.is_cpu))

    def before_step(self) -> None:
        """Copy what a forward pass changes before its loss is known, such as BatchNorm's statistics."""
        self._before_step = self._forward_state()

    def undo_step(self) -> None:
        self._before_step.restore()

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for module in self._modules:
            yield from module.named_parameters()
            yield from module.named_buffers()


def _checkable(named: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """Those that could hold a NaN, as plain real tensors."""
    return [
        (name, _as_real(local(tensor).detach()))
        for name, tensor in named
        if not nn.parameter.is_lazy(tensor)
        and (tensor.is_floating_point() or tensor.is_complex())
        and tensor.dtype.itemsize > 1  # torch can do no arithmetic in 8 bits, so neither can an optimizer
        and tensor.layout == torch.strided
        and local(tensor).numel()
        and not tensor.is_meta
    ]


def _non_finite(named: Iterable[tuple[str, Tensor]]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    if not (tensors := _checkable(named)):
        return []
    device = tensors[0][1].device
    # A sum is the quickest way to see a NaN or an infinity, but may overflow by itself. The extremes settle that.
    finite_sums = torch.stack([tensor.sum().isfinite().to(device) for _, tensor in tensors]).tolist()
    suspects = [pair for pair, is_finite in zip(tensors, finite_sums, strict=True) if not is_finite]
    return [name for name, tensor in suspects if not torch.stack(tensor.aminmax()).isfinite().all()]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
