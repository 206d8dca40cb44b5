"""Recognising torch's own losses, to know the count that each divides by: targets, elements or rows."""

import functools
import inspect
import math
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, warn
from treadle.core.modules import unwrapped
from treadle.data.fetching.resident import labels_on_host

PADDING = -100  # torch's default ignore_index
_FEW_LABELS = 256  # up to here, Python counts faster than NumPy starts

# Each of torch's losses by the name of its class, with its function, grouped by what its mean is over.
_BY_CLASS = {"CrossEntropyLoss": F.cross_entropy, "NLLLoss": F.nll_loss}
_BY_ELEMENT = {
    "MSELoss": F.mse_loss,
    "L1Loss": F.l1_loss,
    "SmoothL1Loss": F.smooth_l1_loss,
    "HuberLoss": F.huber_loss,
    "BCELoss": F.binary_cross_entropy,
    "BCEWithLogitsLoss": F.binary_cross_entropy_with_logits,
    "PoissonNLLLoss": F.poisson_nll_loss,
    "SoftMarginLoss": F.soft_margin_loss,
    "KLDivLoss": F.kl_div,
}
_IN_SIGNATURES = {*_BY_CLASS, *_BY_ELEMENT}  # stored runs describe these functions, and no others
_BY_ELEMENT |= {
    "HingeEmbeddingLoss": F.hinge_embedding_loss,
    "GaussianNLLLoss": F.gaussian_nll_loss,
    "MarginRankingLoss": F.margin_ranking_loss,
}
_BY_ROW = {  # a row is the last dimension of the predictions
    "MultiMarginLoss": F.multi_margin_loss,
    "MultiLabelMarginLoss": F.multilabel_margin_loss,
    "MultiLabelSoftMarginLoss": F.multilabel_soft_margin_loss,
    "CosineEmbeddingLoss": F.cosine_embedding_loss,
    "TripletMarginLoss": F.triplet_margin_loss,
    "TripletMarginWithDistanceLoss": F.triplet_margin_with_distance_loss,
}
_FUNCTIONS = _BY_CLASS | _BY_ELEMENT | _BY_ROW
_WITH_LAST_LAYER = "LinearCrossEntropyLoss"  # it is given features, and computes the scores itself


class KnownLoss:
    """What is known of a `loss_fn`. One that is not torch's is taken to be a mean over the examples."""

    def __init__(self, loss_fn: Any) -> None:
        loss, keywords = _without_wrappers(loss_fn)
        kind = _kind_of(loss)
        self._settings = {**_attributes_of(loss), **keywords}
        self._is_subclass = kind is not None and isinstance(loss, nn.Module) and not _computes_as_torch(loss)
        reduction = _reduction_in(self._settings) if kind else self._settings.get("reduction")
        if self._is_subclass and reduction != "mean":  # its own forward does the reducing, in its own way
            kind = reduction = None
        if reduction == "none" and (kind is not None or is_torchs_module(loss)):
            raise ConfigError('loss_fn has reduction="none", and training needs one number. Use "mean".')
        if is_torchs_module(loss):
            _refuse_more_arguments(loss, keywords)
        self.is_known = kind is not None
        self.summed = reduction == "sum"
        self.takes_logits = kind == "BCEWithLogitsLoss"
        self.takes_features = kind == _WITH_LAST_LAYER
        self._by_class = kind in _BY_CLASS or self.takes_features
        self._by_element = kind in _BY_ELEMENT and reduction == "mean"
        self._by_row = kind in _BY_ROW and reduction == "mean"
        self._by_first_dimension = kind is not None and reduction == "batchmean"
        ignored = self._settings.get("ignore_index") if self._by_class else None
        self.ignore_index = PADDING if ignored is None else int(ignored)
        # Its class weights are looked up for each batch, since `.to` replaces them.
        buffers = torch_compat.buffers_of(loss) if isinstance(loss, nn.Module) else {}
        self._buffers = buffers if "weight" in buffers else None
        self._weights: tuple[Any, Any] = (None, None)
        self.has_warned = False

    def count(self, preds: Any, targets: Any, examples: int) -> float:
        """What torch divides this loss by. For a loss that is not torch's, the examples."""
        if not isinstance(targets, Tensor):
            return examples
        if self._by_class:
            return self._count_classes(targets, examples)
        if self._by_element:
            is_alike = self._is_subclass or not isinstance(preds, Tensor) or preds.shape == targets.shape
            return targets.numel() if is_alike else math.prod(torch.broadcast_shapes(preds.shape, targets.shape))
        if self._by_row and isinstance(preds, Tensor):
            return math.prod(preds.shape[:-1])
        if self._by_first_dimension:
            return len(preds) if preds.ndim else 1
        if not self.is_known:
            self._warn_of_padding(targets)
        return examples

    def _count_classes(self, targets: Tensor, examples: int) -> float:
        if targets.dtype.is_floating_point:  # a probability for each class, unless a subclass converts them
            classes = targets.shape[min(1, targets.ndim - 1)]
            return examples if self._is_subclass else targets.numel() // max(classes, 1)
        targets, ignored = labels_on_host(targets), self.ignore_index
        weight = self._settings.get("weight") if self._buffers is None else self._buffers["weight"]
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
        if self.has_warned or targets.ndim < 2 or not targets.is_cpu or targets.is_floating_point():
            return
        if targets.is_signed() and (targets == PADDING).any():
            self.has_warned = True
            warn(
                "uncounted-padding",
                "the targets are padded with -100, but loss_fn is not torch's own, so batches are weighted by "
                "examples and not by tokens. Use a step function that returns "
                "treadle.Output(loss, count=(targets != -100).sum()). If the loss shifts the targets, count "
                "targets[..., 1:].",
            )


def is_torchs_module(loss_fn: object) -> bool:
    """Whether a loss is a module that computes as torch wrote it."""
    if isinstance(loss_fn, torch.jit.ScriptModule) or not isinstance(loss_fn, nn.Module):
        return False
    return type(loss_fn).forward.__module__ == "torch.nn.modules.loss"


def settings_of(loss_fn: Any) -> dict[str, Any]:
    """The name and the arguments of one of torch's losses, for a run's signature.

    Any other loss is code, which is not compared. So is a wrapped one, of which stored runs have no settings.
    """
    function, settings = loss_fn, loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
    while isinstance(function, functools.partial):
        function = function.func
    if is_torchs_module(loss_fn):
        name, settings = type(loss_fn).__name__, {**vars(loss_fn), **torch_compat.buffers_of(loss_fn)}
    elif not isinstance(loss_fn, nn.Module) and _kind_of(function) in _IN_SIGNATURES:
        name = str(_kind_of(function))
    else:
        return {}
    arguments = {key: value for key, value in settings.items() if not key.startswith("_") and key != "training"}
    return {"class": name} | {key: _brief(v) if isinstance(v, Tensor) else v for key, v in arguments.items()}


def _brief(weights: Tensor) -> str:
    text = ", ".join(f"{value:.5g}" for value in weights.flatten().tolist()) if not weights.is_meta else ""
    return f"[{text}]" if len(text) < 60 else f"[{text[:40]}...] ({blake2b(text.encode(), digest_size=4).hexdigest()})"


def _without_wrappers(loss: Any) -> tuple[Any, dict[str, Any]]:
    """The loss inside `functools.partial` and torch's own wrappers, and the keywords that it is called with."""
    if isinstance(loss, functools.partial):
        inner, keywords = _without_wrappers(loss.func)
        return inner, keywords | loss.keywords
    if inspect.ismethod(loss) and isinstance(module := loss.__self__, nn.Module):
        return _without_wrappers(module) if loss in (module.forward, module.__call__) else (loss, {})
    is_wrapper = inspect.isfunction(loss) and hasattr(loss, "__wrapped__") and _kind_of(loss) is None
    if is_wrapper and loss.__globals__.get("__name__", "").startswith("torch."):  # as compile and autocast make
        return _without_wrappers(loss.__wrapped__)
    return unwrapped(loss) if isinstance(loss, nn.Module) else loss, {}


def _kind_of(loss: Any) -> str | None:
    """The name of the class of torch's that a module or a function stands for, if any."""
    if isinstance(loss, torch.jit.ScriptModule):
        names = [loss.original_name] if _computes_as_torch(loss) else []
    elif isinstance(loss, nn.Module):
        names = [base.__name__ for base in type(loss).__mro__ if base.__module__ == "torch.nn.modules.loss"]
    else:
        names = [name for name, function in _FUNCTIONS.items() if function is loss]
    return next((name for name in names if name in _FUNCTIONS or name == _WITH_LAST_LAYER), None)


def _computes_as_torch(loss: nn.Module) -> bool:
    return is_torchs_module(loss) or torch_compat.scripted_class(loss).startswith("torch.nn.modules.loss.")


def _attributes_of(loss: Any) -> Mapping[str, Any]:
    if isinstance(loss, torch.jit.ScriptModule):
        return {name: getattr(loss, name) for name in ("reduction", "ignore_index") if hasattr(loss, name)}
    return vars(loss) if isinstance(loss, nn.Module) else {}


def _reduction_in(settings: Mapping[str, Any]) -> str:
    """The reduction of one of torch's losses. Its two older arguments overrule any but batchmean."""
    reduction = str(settings.get("reduction", "mean"))
    averages, reduces = settings.get("size_average"), settings.get("reduce")
    if reduces is False:
        return "none"
    if reduction == "batchmean" or (averages is None and reduces is None):
        return reduction
    return "sum" if averages is False else "mean"


def _refuse_more_arguments(loss: nn.Module, keywords: Mapping[str, Any]) -> None:
    signature = inspect.signature(loss.forward)
    try:
        signature.bind(None, None, **keywords)
    except TypeError:
        raise ConfigError(
            f"loss_fn is given (preds, targets), but {type(loss).__name__} takes ({', '.join(signature.parameters)}). "
            "Call it in step(model, batch). If its mean is not over the examples, return "
            "treadle.Output(loss, count=...) with what it is over."
        ) from None
