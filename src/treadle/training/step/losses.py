"""Recognising torch's own losses, to know the count that each divides by: examples, elements or class weights."""

import functools
import inspect
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, warn

_PADDING = -100  # torch's default ignore_index
_FEW_LABELS = 256  # up to here, Python counts faster than NumPy starts
_BY_CLASS = {F.cross_entropy: nn.CrossEntropyLoss, F.nll_loss: nn.NLLLoss}
_ELEMENTWISE = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.huber_loss: nn.HuberLoss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.poisson_nll_loss: nn.PoissonNLLLoss,
    F.soft_margin_loss: nn.SoftMarginLoss,
    F.kl_div: nn.KLDivLoss,
}


class KnownLoss:
    """What is known of a `loss_fn`. One that is not torch's is taken to be a mean over the examples."""

    def __init__(self, loss_fn: Any) -> None:
        kind, self._settings = _recognise(loss_fn)
        self._is_subclass = kind is not None and isinstance(loss_fn, nn.Module) and not is_torchs_module(loss_fn)
        reduction = self._settings.get("reduction")
        if self._is_subclass and reduction != "mean":  # its own forward does the reducing, in its own way
            kind = reduction = None
        if reduction == "none" and (kind is not None or is_torchs_module(loss_fn)):
            raise ConfigError('loss_fn has reduction="none", and training needs one number. Use "mean".')
        self.summed = reduction == "sum"
        self.takes_logits = kind is F.binary_cross_entropy_with_logits
        self._by_class = kind in _BY_CLASS
        self._by_element = kind in _ELEMENTWISE and reduction in (None, "mean")
        # Its class weights are looked up for each batch, since `.to` replaces them.
        self._buffers = torch_compat.buffers_of(loss_fn) if isinstance(loss_fn, nn.Module) else None
        self._weights: tuple[Any, Any] = (None, None)
        self._warned = False

    @property
    def ignore_index(self) -> int:
        return int(self._settings.get("ignore_index", _PADDING)) if self._by_class else _PADDING

    def count(self, targets: Any, examples: int) -> float:
        """What torch divides this loss by. For a loss that is not torch's, the examples."""
        if not isinstance(targets, Tensor):
            return examples
        if not self._by_class:
            if self._by_element:
                return targets.numel()
            self._warn_of_padding(targets)
            return examples
        if targets.dtype.is_floating_point:  # a probability for each class, unless a subclass converts them
            classes = targets.shape[min(1, targets.ndim - 1)]
            return examples if self._is_subclass else targets.numel() // max(classes, 1)
        ignored = self._settings.get("ignore_index", _PADDING)
        weight = self._buffers.get("weight") if self._buffers else self._settings.get("weight")
        if weight is None and targets.ndim == 1 and targets.numel() <= _FEW_LABELS:
            few = targets.tolist()
            return len(few) - few.count(ignored)
        labels = targets.numpy(force=True)
        if weight is None:
            return int(np.count_nonzero(labels != ignored))
        if weight is not self._weights[0] or weight.is_cpu:  # an accelerator's copy is read only once
            self._weights = weight, weight.detach().cpu().double().numpy()
        return float(self._weights[1][labels[labels != ignored]].sum())

    def _warn_of_padding(self, targets: Tensor) -> None:
        if self._warned or targets.ndim < 2 or not targets.is_cpu or targets.is_floating_point():
            return
        if targets.is_signed() and (targets == _PADDING).any():
            self._warned = True
            warn(
                "uncounted-padding",
                "the targets are padded with -100, but loss_fn is not torch's own, so batches are weighted by "
                "examples and not by tokens. Use a step function that returns "
                "treadle.Output(loss, count=(targets != -100).sum()).",
            )


def is_torchs_module(loss_fn: object) -> bool:
    """Whether a loss is a module that computes as torch wrote it."""
    return isinstance(loss_fn, nn.Module) and type(loss_fn).forward.__module__ == "torch.nn.modules.loss"


def settings_of(loss_fn: Any) -> dict[str, Any]:
    """The name and the arguments of one of torch's losses. Any other is code, which is not compared."""
    kind, settings = _recognise(loss_fn)
    if is_torchs_module(loss_fn):
        name, settings = type(loss_fn).__name__, {**settings, **torch_compat.buffers_of(loss_fn)}
    elif kind in _BY_CLASS | _ELEMENTWISE and not isinstance(loss_fn, nn.Module):
        name = (_BY_CLASS | _ELEMENTWISE)[kind].__name__
    else:
        return {}
    arguments = {key: value for key, value in settings.items() if not key.startswith("_") and key != "training"}
    return {"class": name} | {key: _brief(v) if isinstance(v, Tensor) else v for key, v in arguments.items()}


def _brief(weights: Tensor) -> str:
    text = ", ".join(f"{value:.5g}" for value in weights.flatten().tolist()) if not weights.is_meta else ""
    return f"[{text}]" if len(text) < 60 else f"[{text[:40]}...] ({blake2b(text.encode(), digest_size=4).hexdigest()})"


def _recognise(loss_fn: Any) -> tuple[Any, Mapping[str, Any]]:
    """The function of torch's that a loss stands for, if any, and its settings."""
    kinds = _BY_CLASS | _ELEMENTWISE
    if isinstance(loss_fn, nn.Module):
        return next((function for function, kind in kinds.items() if isinstance(loss_fn, kind)), None), vars(loss_fn)
    if isinstance(loss_fn, functools.partial):
        return _recognise(loss_fn.func)[0], loss_fn.keywords
    return loss_fn if inspect.isfunction(loss_fn) and loss_fn in kinds else None, {}
