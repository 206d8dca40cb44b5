"""Metrics of real-valued predictions and of the loss."""

import math
from typing import Any

import torch
from torch import Tensor

from treadle.core.errors import ConfigError


class MAE:
    """Mean absolute error, over every element of the targets."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._total: Any = 0.0
        self._count = 0

    def update(self, preds: Tensor, targets: Tensor) -> None:
        require_tensors("MAE", preds, targets)
        if preds.squeeze().shape != targets.squeeze().shape:  # (N, 1) and (N,) must not broadcast to (N, N)
            raise ConfigError(
                f"MAE got predictions of shape {tuple(preds.shape)} and targets of shape "
                f"{tuple(targets.shape)}. Give them the same shape."
            )
        wide = torch.float32 if preds.is_mps else torch.float64
        errors = preds.detach().flatten().to(wide) - targets.flatten().to(wide)
        self._total = self._total + errors.abs().sum()
        self._count += targets.numel()

    def compute(self) -> float:
        return float(self._total) / self._count if self._count else math.nan


class Perplexity:
    """The exponential of the count-weighted loss: per token, if the loss is cross-entropy over tokens."""

    def from_loss(self, loss: float) -> float:
        try:
            return math.exp(loss)
        except OverflowError:
            return math.inf


def require_tensors(metric: str, preds: object, targets: object) -> None:
    if not (isinstance(preds, Tensor) and isinstance(targets, Tensor)):
        raise ConfigError(
            f"{metric} needs two tensors, but got a {type(preds).__name__} and a {type(targets).__name__}. "
            "Pick them out in an eval_step that returns treadle.Output(loss, preds=..., targets=...)."
        )
