"""The forward pass: from a batch to a loss, and the count that the loss is a mean over."""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError
from treadle.data.sources.windows import Batch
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
ForwardPass = Callable[[nn.Module, Batch], tuple[Output, float]]  # a `Forward`, or anything that wraps one


class Forward:
    """Runs the user's step function on a batch that is on the device, under autocast if the precision asks for it."""

    summed = False  # whether the loss is a sum over its count, and not a mean

    def __init__(self, function: Callable[[Any, Any], Any], device: torch.device, precision: str = "fp32") -> None:
        self.function = function
        self.device = device
        self._dtype = PRECISIONS[precision]

    @property
    def is_mixed(self) -> bool:
        return self._dtype is not None

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        """The output, and the count that its loss is a mean over."""
        output = self.compute(model, batch.data)
        return output, self.count(output, batch)

    def compute(self, model: nn.Module, data: Any) -> Output:
        """The work on the device, which a CUDA graph can capture."""
        try:
            with self.autocast():
                return self._run(model, data)
        except ValueError as error:
            if "Expected more than 1 value per channel" not in str(error):
                raise
            raise ConfigError(
                "BatchNorm cannot train on a batch of one example. If this is an epoch's short last batch, "
                "give the training loader drop_last=True; otherwise raise batch_size, or any micro_batch."
            ) from error
        except RuntimeError as error:
            if "double" in str(error).lower():
                error.add_note("NumPy's floats are 64 bits wide, and a model's 32. Convert with .astype('float32').")
            raise

    def count(self, output: Output, batch: Batch) -> float:
        """What the output's loss is a mean over. This is work on the host."""
        return 0 if batch.is_stand_in else self._count(output, batch)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a forward pass. A backward pass must run outside it."""
        return contextlib.nullcontext() if self._dtype is None else torch.autocast(self.device.type, self._dtype)

    def predict(self, model: nn.Module, loaded: Batch) -> Any:
        """The predictions for a batch that is not yet on the device."""
        output, _ = self(model, loaded.to(self.device))
        if output.preds is None:
            raise ConfigError(
                "predict needs predictions, and the step function gave none. Return "
                "treadle.Output(loss, preds=...) from it, or from an eval_step, where loss may be None."
            )
        return output.preds

    def calling(self, function: Callable[[Any, Any], Any]) -> Self:
        """A copy that calls `function`, which is a wrapper round the user's own."""
        clone = copy.copy(self)
        clone.function = function
        return clone

    def in_precision(self, precision: str) -> Self:
        clone = copy.copy(self)
        clone._dtype = PRECISIONS[precision]
        return clone

    def for_trial(self) -> Self:
        """A copy whose warnings do not count as given by this one."""
        return copy.copy(self)

    def _run(self, model: nn.Module, data: Any) -> Output:
        output = self.function(model, data)
        if not isinstance(output, Output):
            return Output(_checked_loss(output))
        if output.loss is not None:
            _checked_loss(output.loss)
        return output

    def _count(self, output: Output, batch: Batch) -> float:
        return batch.examples if output.count is None else _checked_count(output.count)


class LossForward(Forward):
    """The usual forward pass: a batch is `(inputs, targets)`, and the loss is `loss_fn(model(inputs), targets)`."""

    def __init__(self, loss_fn: LossFunction, device: torch.device, precision: str = "fp32") -> None:
        check_function("loss_fn", loss_fn, "loss_fn(preds, targets)")
        super().__init__(loss_fn, device, precision)
        self.loss = KnownLoss(loss_fn)
        self.summed = self.loss.summed

    def predict(self, model: nn.Module, loaded: Batch) -> Any:
        inputs = loaded.data
        if isinstance(inputs, list | tuple):
            if len(inputs) not in (1, 2):
                raise _not_a_pair(inputs)
            inputs = inputs[0]
        with self.autocast():
            return model(Batch(inputs, loaded.examples).to(self.device).data)

    def for_trial(self) -> Self:
        clone = copy.copy(self)
        clone.loss = copy.copy(self.loss)
        return clone

    def _run(self, model: nn.Module, data: Any) -> Output:
        if not isinstance(data, (list, tuple)) or len(data) != 2:
            raise _not_a_pair(data)
        inputs, targets = data
        preds = model(inputs)
        return Output(_checked_loss(self.function(preds, targets)), None, preds, targets)

    def _count(self, output: Output, batch: Batch) -> float:
        return self.loss.count(output.preds, batch.loaded[1], batch.examples)


def forward_for(
    loss_fn: LossFunction | None, step: StepFunction | None, device: torch.device, precision: str, name: str = "step"
) -> Forward:
    """The forward pass for a Trainer's `loss_fn`, or for its argument `name`, which is a step function."""
    if step is not None and loss_fn is None:
        check_function(name, step, f"{name}(model, batch)")
        return Forward(step, device, precision)
    if loss_fn is not None and step is None:
        return LossForward(loss_fn, device, precision)
    raise ConfigError(
        "give exactly one of loss_fn and step: loss_fn(preds, targets) for batches of "
        "(inputs, targets), or step(model, batch) for anything else."
    )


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
        if loss.dtype.is_complex:
            raise ConfigError("the loss is a complex number. Make it real, as with (preds - targets).abs().mean().")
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
