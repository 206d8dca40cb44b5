"""Gradient clipping as `clip_grad_norm_` does it, for sparse and sharded gradients too."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.sharding import is_sharded


def gradient_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The norm of all gradients together."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    whole = [g.coalesce().values() if g.is_sparse else g for g in gradients if not is_sharded(g)]
    norm = nn.utils.get_total_norm(whole)
    if sharded := list(filter(is_sharded, gradients)):
        distributed: Any = nn.utils.get_total_norm(sharded)
        sharded_norm = distributed.full_tensor()
        return torch.hypot(sharded_norm, norm.to(sharded_norm))
    return norm


def clip_gradients(parameters: list[Tensor], max_norm: float, norm: Tensor) -> None:
    """Scale gradients whose norm is `norm` down to `max_norm`. Torch cannot take sharded and whole ones in one call."""
    for sharded in {is_sharded(parameter) for parameter in parameters}:
        nn.utils.clip_grads_with_norm_([p for p in parameters if is_sharded(p) is sharded], max_norm, norm)
