"""Finding NaNs and infinities, and undoing what they did."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from treadle.core.errors import NonFiniteError
from treadle.distributed.sharding import local
from treadle.training.step.result import BatchMetrics

_REMEDY = (
    "Look for NaNs in the data and for a log, root or division at zero; lower the learning rate, or set "
    'clip_norm. If a few batches are bound to be bad, use on_nonfinite="skip".'
)


def non_finite_error(what: str) -> NonFiniteError:
    """The error that says `what` has happened, with the remedies."""
    return NonFiniteError(f"{what}. No checkpoint holds this.\n{_REMEDY}")


def loss_error(metrics: Iterable[BatchMetrics], parameters: Iterable[Tensor] = ()) -> NonFiniteError:
    """The error for the first of these batches whose loss is not finite. `parameters` may show an earlier cause."""
    batch = next(batch for batch in metrics if not math.isfinite(batch.values["loss"]))
    what = f"the loss of step {batch.step} is {float(batch.values['loss'])}"
    if batch.step > 1 and not all(local(parameter).isfinite().all() for parameter in parameters):
        what += f", as a gradient at or just before step {batch.step - 1} left weights that are not finite"
    return non_finite_error(what)


class NonFiniteGuard:
    """Watches the parameters and buffers of some modules. Those that start out non-finite, as masks do, are exempt."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._exempt = set(_non_finite(self._tensors()))
        self._saved_buffers: list[tuple[nn.Module, str, Tensor]] = []

    def check_weights(self, step: int) -> None:
        """Raise if a parameter or a buffer is no longer finite, which a finite loss does not rule out."""
        for name in _non_finite(self._tensors()):
            if name not in self._exempt:
                raise non_finite_error(f'"{name}" is not finite after step {step}, though the loss was')

    def buffers_are_finite(self) -> bool:
        buffers = (pair for module in self._modules for pair in module.named_buffers())
        return self._exempt.issuperset(_non_finite(buffers))

    def save_buffers(self) -> None:
        """Copy the buffers before a step, since a forward pass updates BatchNorm's before its loss is known."""
        self._saved_buffers = [
            (module, name, buffer.clone())
            for root in self._modules
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    @torch.no_grad()
    def restore_buffers(self) -> None:
        for module, name, saved in self._saved_buffers:
            live = getattr(module, name)
            if live is not None and live.shape == saved.shape:
                live.copy_(saved)
            else:
                setattr(module, name, saved)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for module in self._modules:
            yield from module.named_parameters()
            yield from module.named_buffers()


def _non_finite(named: Iterable[tuple[str, Tensor]]) -> list[str]:
    """The names of the tensors that hold a NaN or an infinity."""
    tensors = [
        (name, local(tensor).detach())
        for name, tensor in named
        if not nn.parameter.is_lazy(tensor)
        and tensor.dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)
        and tensor.layout == torch.strided
        and local(tensor).numel()
        and not tensor.is_meta
    ]
    if not tensors:
        return []
    device = tensors[0][1].device
    # A sum is the quickest way to see a NaN or an infinity, but may overflow by itself. The extremes settle that.
    finite_sums = torch.stack([tensor.sum().isfinite().to(device) for _, tensor in tensors]).tolist()
    suspects = [pair for pair, is_finite in zip(tensors, finite_sums, strict=True) if not is_finite]
    return [name for name, tensor in suspects if not torch.stack(tensor.aminmax()).isfinite().all()]
