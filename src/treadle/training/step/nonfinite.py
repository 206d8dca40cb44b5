"""Finding NaNs and infinities, and undoing what they did."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import NonFiniteError
from treadle.distributed.sharding import is_sharded, local

_REMEDY = (
    "Look for NaNs in the data and for a log, root or division at zero; lower the learning rate, or set "
    'clip_norm. If a few batches are bound to be bad, use on_nonfinite="skip".'
)


def non_finite(what: str) -> NonFiniteError:
    """The error for `what` having happened."""
    return NonFiniteError(f"{what}. No checkpoint holds this.\n{_REMEDY}")


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all gradients together, as `clip_grad_norm_` computes it, with sparse ones too."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(
        [g.coalesce().values() if g.is_sparse else g for g in gradients if not is_sharded(g)]
    )
    if sharded := list(filter(is_sharded, gradients)):
        spread: Any = nn.utils.get_total_norm(sharded)
        return torch.hypot(whole := spread.full_tensor(), norm.to(whole))
    return norm


def clip(parameters: list[Tensor], most: float, norm: Tensor) -> None:
    """Scale the gradients down to a norm of `most`. Torch takes sharded and whole ones only apart."""
    for kind in {is_sharded(parameter) for parameter in parameters}:
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_sharded(p) is kind], most, norm)


class NonFiniteGuard:
    """Watches the tensors of modules that are finite now. Others, such as masks, are so by design."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._exempt = set(_non_finite(self._tensors(parameters=True)))
        self._kept: list[tuple[nn.Module, str, Tensor]] = []

    def first_non_finite(self, *, parameters: bool = True) -> str | None:
        """The name of a tensor that is no longer finite."""
        spoilt = _non_finite(self._tensors(parameters))
        return next((name for name in spoilt if name not in self._exempt), None)

    def keep_buffers(self) -> None:
        """Remember the buffers: a forward pass updates BatchNorm's before anyone sees the loss."""
        self._kept = [
            (part, name, buffer.clone())
            for module in self._modules
            for part in module.modules()
            for name, buffer in part.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
        ]

    def restore_buffers(self) -> None:
        """Put back what `keep_buffers` remembered."""
        with torch.no_grad():
            for part, name, kept in self._kept:
                if (live := getattr(part, name)) is not None and live.shape == kept.shape:
                    live.copy_(kept)
                else:
                    setattr(part, name, kept)

    def _tensors(self, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        for module in self._modules:
            yield from itertools.chain(module.named_parameters() if parameters else (), module.named_buffers())


def _non_finite(named: Iterable[tuple[str, Tensor]]) -> list[str]:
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
    finite = torch.stack([tensor.sum().isfinite().to(device) for _, tensor in tensors]).tolist()
    suspects = [pair for pair, sound in zip(tensors, finite, strict=True) if not sound]
    return [name for name, tensor in suspects if not torch.stack(tensor.aminmax()).isfinite().all()]
