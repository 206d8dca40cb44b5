"""Metrics of real-valued predictions and of the loss."""

import math

import torch
from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.metrics.sums import SummedMetric


class MAE(SummedMetric):
    """Mean absolute error, over every element of the targets."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._sums = {"error": 0.0, "count": 0}

    def update(self, preds: Tensor, targets: Tensor) -> None:
        require_tensors("MAE", preds, targets)
        if preds.squeeze().shape != targets.squeeze().shape:  # (N, 1) and (N,) must not broadcast to (N, N)
            raise ConfigError(
                f"MAE got predictions of shape {tuple(preds.shape)} and targets of shape "
                f"{tuple(targets.shape)}. Give them the same shape."
            )
        wide = torch.float32 if preds.is_mps else torch.float64
        errors = preds.detach().flatten().to(wide) - targets.flatten().to(wide)
        self._sums["error"] = self._sums["error"] + errors.abs().sum()
        self._sums["count"] += targets.numel()

    def compute(self) -> float:
        return float(self._sums["error"]) / self._sums["count"] if self._sums["count"] else math.nan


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
