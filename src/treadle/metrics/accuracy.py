"""Accuracy and top-k accuracy."""

import math
from typing import Literal

import torch
from torch import Tensor

from treadle.core.errors import ConfigError, one_of, whole_number
from treadle.metrics.scalar import require_tensors
from treadle.metrics.sums import SummedMetric


class Accuracy(SummedMetric):
    """The share of targets that are among the `top_k` highest scores.

    Predictions are scores for each class, `(N, C)`, `(N, C, ...)` or `(N, ..., C)`; or whole-number labels;
    or, for two classes, one score a target. Those are logits if the Trainer's `loss_fn` takes logits or
    if any lies outside [0, 1], and else probabilities. A NaN score is always wrong.

    Args:
        ignore_index: Targets that do not count. By default those that the Trainer's `loss_fn` ignores, or -100.
        class_dim: 1 or -1: where the classes are, for shapes such as `(N, 5, 5)` that do not tell.
    """

    def __init__(
        self, top_k: int = 1, *, ignore_index: int | None = None, class_dim: Literal[1, -1] | None = None
    ) -> None:
        one_of("class_dim", class_dim, (None, 1, -1))
        self.top_k = whole_number("top_k", top_k)
        self.ignore_index = ignore_index
        self.class_dim = class_dim
        self._follow(-100, logits=False)
        self._seen_dim: int | None = None
        self.reset()

    def reset(self) -> None:
        # Five tallies: targets, right as logits, right as probabilities, scores outside [0, 1], targets not 0 or 1.
        self._sums = {"tallies": 0}

    def update(self, preds: Tensor, targets: Tensor) -> None:
        require_tensors("Accuracy", preds, targets)
        if preds.ndim == targets.ndim == 2 and targets.shape[1] == 1:
            targets = targets[:, 0]
        counted = targets.long() != self._ignored  # in uint8, -100 would be the class 156
        if preds.shape not in (
            targets.shape,
            (*targets.shape, 1),
            (*targets.shape[:1], 1, *targets.shape[1:]),
        ):
            right = self._among_top(preds, targets)
            flags = [counted, right, right, ~counted, ~counted]
        elif self.top_k > 1:
            raise ConfigError(f"Accuracy(top_k={self.top_k}) needs a score for each class, but got one a target.")
        elif not preds.is_floating_point():
            right = preds.reshape(targets.shape) == targets
            flags = [counted, right, right, ~counted, ~counted]
        elif targets.ndim == 2 and preds.shape == targets.shape:
            raise ConfigError(
                f"Accuracy got scores and targets that both have shape {tuple(preds.shape)}, which is ambiguous. "
                "In an eval_step, give targets.argmax(1) if they are one-hot, or flatten both if each is a yes or no."
            )
        else:
            scores = preds.reshape(targets.shape)
            as_logit, as_probability = (((scores > cut) == targets) & ~scores.isnan() for cut in (0.0, 0.5))
            flags = [counted, as_logit, as_probability, (scores < 0) | (scores > 1), (targets != 0) & (targets != 1)]
        self._sums["tallies"] = self._sums["tallies"] + (torch.stack(flags) & counted).reshape(5, -1).sum(1)

    def compute(self) -> float:
        counted, as_logit, as_probability, outside, bad = torch.as_tensor(self._sums["tallies"]).expand(5).tolist()
        if bad:
            raise ConfigError(
                "Accuracy got one score a target, and targets other than 0 and 1. For regression use "
                "treadle.metrics.MAE(); for more classes, give a score for each."
            )
        return float((as_logit if outside or self._logits else as_probability) / counted) if counted else math.nan

    def _follow(self, ignore_index: int, logits: bool) -> None:
        self._ignored, self._logits = ignore_index if self.ignore_index is None else self.ignore_index, logits

    def _among_top(self, preds: Tensor, targets: Tensor) -> Tensor:
        scores = preds.movedim(self._find_classes(preds.shape, targets.shape), -1)
        if self.top_k == 1:
            right = scores.argmax(-1) == targets
        else:
            top = scores.topk(min(self.top_k, scores.shape[-1])).indices
            right = (top == targets.unsqueeze(-1)).any(-1)
        return right & ~scores.isnan().any(-1)

    def _find_classes(self, preds: torch.Size, targets: torch.Size) -> int:
        without = {1: preds[:1] + preds[2:], -1: preds[:-1]}
        fits = [dim for dim, shape in without.items() if shape == targets and self.class_dim in (None, dim)]
        shapes = f"predictions of shape {tuple(preds)} and targets of shape {tuple(targets)}"
        if not fits:
            raise ConfigError(f"Accuracy got {shapes}. Give a score for each class, and one class a target.")
        if len(fits) == 1 or len(preds) <= 2:
            self._seen_dim = fits[-1]
        if self._seen_dim is None:
            raise ConfigError(
                f"Accuracy cannot tell where the classes are in {shapes}. "
                "Use Accuracy(class_dim=1) for (N, C, ...), or Accuracy(class_dim=-1) for (N, ..., C)."
            )
        return self._seen_dim


def follow_loss(metric: object, ignore_index: int, takes_logits: bool) -> None:
    """Tell an Accuracy which targets the Trainer's loss ignores, and whether it takes the scores for logits."""
    if isinstance(metric, Accuracy):
        metric._follow(ignore_index, takes_logits)
