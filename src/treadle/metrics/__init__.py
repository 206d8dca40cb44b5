"""Validation metrics. Any object with `update(preds, targets)`, `compute()` and `reset()` is one too."""

from treadle.metrics.accuracy import Accuracy
from treadle.metrics.scalar import MAE, Perplexity

__all__ = ["MAE", "Accuracy", "Perplexity"]
