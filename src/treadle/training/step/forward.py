"""The forward pass: from a batch to a loss, and the count that the loss is a mean over."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError
from treadle.data.sources.transfer import transfer_to
from treadle.training.step.losses import KnownLoss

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


class Forward:
    """Moves a batch to the device, and runs a step function on it at a precision."""

    summed = False  # whether the loss is a sum over its count, and not a mean

    def __init__(self, function: Callable[[Any, Any], Any], device: torch.device, precision: str = "fp32") -> None:
        self.function = function
        self.device = device
        self._dtype, self._moved = PRECISIONS[precision], transfer_to(device)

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
        except RuntimeError as error:
            if "double" in str(error).lower():
                error.add_note("NumPy's floats are 64 bits wide, and a model's 32. Convert with .astype('float32').")
            raise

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
        output = self.function(model, self._moved(batch, self.device))
        if not isinstance(output, Output):
            return Output(_checked_loss(output)), examples
        if output.loss is not None:
            _checked_loss(output.loss)
        return output, examples if output.count is None else _checked_count(output.count)


class LossForward(Forward):
    """The usual step: a batch is `(inputs, targets)`, and the loss is `loss_fn(model(inputs), targets)`."""

    def __init__(self, loss_fn: LossFunction, device: torch.device, precision: str = "fp32") -> None:
        check_function("loss_fn", loss_fn, "loss_fn(preds, targets)")
        super().__init__(loss_fn, device, precision)
        self.loss = KnownLoss(loss_fn)
        self.summed = self.loss.summed

    def predict(self, model: nn.Module, batch: Any, examples: int) -> Any:
        if isinstance(batch, list | tuple) and len(batch) in (1, 2):
            batch = batch[0]
        elif isinstance(batch, list | tuple):
            raise _not_a_pair(batch)
        with self.precision():
            return model(self._moved(batch, self.device))

    def _forward(self, model: nn.Module, batch: Any, examples: int) -> tuple[Output, float]:
        if not isinstance(batch, (list, tuple)) or len(batch) != 2:
            raise _not_a_pair(batch)
        inputs, targets = self._moved(batch[0], self.device), self._moved(batch[1], self.device)
        preds = model(inputs)
        output = Output(_checked_loss(self.function(preds, targets)), None, preds, targets)
        # From the targets as they were loaded: reading them on an accelerator would wait for it.
        return output, self.loss.count(batch[1], examples)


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
