"""The forward pass: from a batch to a loss, and the count that the loss is a mean over."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from treadle.core.batch import to_device
from treadle.core.errors import ConfigError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(slots=True)
class Output:
    """What a step function returns when a loss alone is not enough.

    Attributes:
        loss: A mean, as a scalar tensor. In evaluation it may be None.
        count: What the loss is a mean over, such as tokens. By default it is the examples in the batch.
            It weights accumulation and every reported mean. A batch with a count of 0 is left out.
        preds, targets: What metrics are given. `predict` returns `preds`.
        logs: Further means over the same count, reported as `train_<name>` and `valid_<name>`.
    """

    loss: Tensor | None
    count: float | Tensor | None = None
    preds: Any = None
    targets: Any = None
    logs: Mapping[str, float | Tensor] | None = None


LossFunction = Callable[[Any, Any], Tensor]
StepFunction = Callable[[Any, Any], Tensor | Output]


class Objective:
    """Moves a batch to the device, and runs a step function on it at a precision."""

    summed = False  # whether the loss is a sum over its count, and not a mean

    def __init__(self, function: Callable[[Any, Any], Any], device: torch.device, precision: str = "fp32") -> None:
        self.function = function
        self.device = device
        self._dtype = PRECISIONS[precision]

    def __call__(self, model: nn.Module, batch: Any, examples: int) -> tuple[Output, float]:
        """The step's output, and its count as a number."""
        try:
            if self._dtype is None:
                return self._forward(model, batch, examples)
            with self.precision():
                return self._forward(model, batch, examples)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "BatchNorm cannot train on a batch of one example. If this is an epoch's short last batch, "
                "give the training loader drop_last=True; otherwise raise batch_size."
            ) from error

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a forward pass, and for nothing else."""
        return contextlib.nullcontext() if self._dtype is None else torch.autocast(self.device.type, self._dtype)

    def predict(self, model: nn.Module, batch: Any, examples: int) -> Any:
        """What the model makes of a batch."""
        preds = self(model, batch, examples)[0].preds
        if preds is None:
            raise ConfigError(
                "predict needs predictions, and the step function gave none. Return "
                "treadle.Output(loss, preds=...) from it, or from an eval_step, where loss may be None."
            )
        return preds

    def _forward(self, model: nn.Module, batch: Any, examples: int) -> tuple[Output, float]:
        output = self.function(model, to_device(batch, self.device))
        if not isinstance(output, Output):
            return Output(_checked_loss(output)), examples
        if output.loss is not None:
            _checked_loss(output.loss)
        return output, examples if output.count is None else _checked_count(output.count)


class LossObjective(Objective):
    """The usual step: a batch is `(inputs, targets)`, and the loss is `loss_fn(model(inputs), targets)`."""

    def __init__(self, loss_fn: LossFunction, device: torch.device, precision: str = "fp32") -> None:
        check_function("loss_fn", loss_fn, "loss_fn(preds, targets)")
        super().__init__(loss_fn, device, precision)
        kind, self._settings = _recognise(loss_fn)
        self._buffers = getattr(loss_fn, "_buffers", None)  # read each time, since `.to` replaces a weight
        reduction = self._settings.get("reduction")
        if reduction == "none":
            raise ConfigError('loss_fn has reduction="none", and training needs one number. Use "mean".')
        self.summed = reduction == "sum"
        self._by_class = kind in _BY_CLASS
        self._by_element = kind in _ELEMENTWISE and reduction in (None, "mean")
        self._weights: tuple[Any, Any] = (None, None)

    def predict(self, model: nn.Module, batch: Any, examples: int) -> Any:
        if isinstance(batch, list | tuple) and len(batch) in (1, 2):
            batch = batch[0]
        elif isinstance(batch, list | tuple):
            raise _not_a_pair(batch)
        with self.precision():
            return model(to_device(batch, self.device))

    def _forward(self, model: nn.Module, batch: Any, examples: int) -> tuple[Output, float]:
        if not isinstance(batch, (list, tuple)) or len(batch) != 2:
            raise _not_a_pair(batch)
        inputs, targets = to_device(batch[0], self.device), to_device(batch[1], self.device)
        preds = model(inputs)
        output = Output(_checked_loss(self.function(preds, targets)), None, preds, targets)
        # From the targets as they were loaded: reading them on an accelerator would wait for it.
        return output, self._denominator(batch[1], examples)

    def _denominator(self, targets: Any, examples: int) -> float:
        """What torch divides this loss by. For a loss that is not torch's, the examples."""
        if not isinstance(targets, Tensor):
            return examples
        if not self._by_class:
            return targets.numel() if self._by_element else examples
        if targets.dtype.is_floating_point:  # a probability for each class
            return targets.numel() // targets.shape[min(1, targets.ndim - 1)] if targets.numel() else 0
        ignored = self._settings.get("ignore_index", -100)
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


def check_function(name: str, function: object, usage: str) -> None:
    """Refuse the argument `name` unless it can be called with two arguments."""
    if inspect.isclass(function):
        raise ConfigError(f"{name} is the class {function.__name__}. Pass an instance: {function.__name__}().")
    if not callable(function):
        raise ConfigError(f"{name} must be a function, {usage}, but is {function!r}.")
    try:
        inspect.signature(function).bind(None, None)
    except TypeError:
        raise ConfigError(f"{name} must take two arguments, as in {usage}.") from None
    except ValueError:
        pass  # a built-in without a signature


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


def _recognise(loss_fn: Any) -> tuple[Any, Mapping[str, Any]]:
    """The function of torch's that a loss stands for, if any, and its settings."""
    if isinstance(loss_fn, nn.Module):
        kinds = (function for function, kind in (_BY_CLASS | _ELEMENTWISE).items() if isinstance(loss_fn, kind))
        return next(kinds, None), vars(loss_fn)
    if isinstance(loss_fn, functools.partial):
        return _recognise(loss_fn.func)[0], loss_fn.keywords
    return loss_fn if inspect.isroutine(loss_fn) else None, {}


def _checked_loss(loss: Any) -> Tensor:
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss
    got = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
    raise ConfigError(
        f"the loss must be a tensor with one element, but {got}. Return the mean as a tensor; "
        "a step function can return more in treadle.Output(loss, preds=..., targets=..., logs=...)."
    )


def _checked_count(count: Any) -> float:
    try:
        number = float(count.detach() if isinstance(count, Tensor) else count)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(f"Output's count must be one number, 0 or more, such as mask.sum(), but is {count!r}.")
    return number


def _not_a_pair(batch: Any) -> ConfigError:
    size = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
    return ConfigError(
        f"with loss_fn, a batch must be (inputs, targets), but this one is a {type(batch).__name__}{size}. "
        "For any other batch, use Trainer(model, optimizer, step=f), where f(model, batch) returns the loss."
    )
