"""Each example's loss, worked out from a whole batch's predictions and targets, without another forward pass."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treadle.training.step.forward import Forward, LossForward, Output
from treadle.training.step.losses import PADDING, KnownLoss

_MANY_SCORES = 2**14  # in a batch. With fewer, a second softmax costs less than sharing the first
_IN_CACHE = 2**17  # scores. A softmax over so many at a time needs no fresh memory, which is most of its cost


@dataclass(frozen=True)
class Classes:
    """Cross-entropy, for a score of each class along `dim`, and a target for each example, token or pixel."""

    name: ClassVar = "cross-entropy"
    count: int
    dim: int = 1
    ignore_index: int = PADDING
    is_shifted: bool = False  # each token's scores are for the next target, as in Hugging Face's language models
    are_probabilities: bool = False

    def fits(self, preds: Tensor, targets: Tensor) -> bool:
        shape = list(preds.shape)
        return len(shape) > 1 and shape.pop(self.dim) == self.count and shape == list(targets.shape)

    def targets(self, targets: Tensor) -> Tensor:
        """The targets, with -1 for those that do not count."""
        targets = F.pad(targets[:, 1:], (0, 1), value=-1) if self.is_shifted else targets
        return targets.masked_fill((targets >= self.count) | (targets == self.ignore_index), -1).clamp_(min=-1)

    def predicted(self, preds: Tensor) -> Tensor:
        if preds.is_cpu:  # where NumPy is twenty times as fast
            return torch.from_numpy(preds.float().numpy(force=True).argmax(self.dim))
        return preds.argmax(self.dim)

    def losses(self, preds: Tensor, targets: Tensor) -> Tensor:
        """The loss for each of the `targets`, as that method gives them."""
        rows = max(_IN_CACHE // preds[0].numel(), 1) if preds.is_cpu else len(preds)
        return torch.cat(list(map(self._losses, preds.split(rows), targets.split(rows))))

    def _losses(self, preds: Tensor, targets: Tensor) -> Tensor:
        logs = preds.float().log() if self.are_probabilities else preds.log_softmax(self.dim, dtype=torch.float32)
        if self.dim == 1:
            return F.nll_loss(logs, targets, ignore_index=-1, reduction="none")
        return F.nll_loss(logs.flatten(0, -2), targets.flatten(), ignore_index=-1, reduction="none").view_as(targets)

    def means(self, losses: Tensor, targets: Tensor) -> Tensor:
        """The loss of each example."""
        return losses if losses.ndim == 1 else losses.flatten(1).sum(1) / (targets >= 0).flatten(1).sum(1).clamp(min=1)


@dataclass(frozen=True)
class OneLogit(Classes):
    """Two classes, told apart by the sign of one score."""

    def fits(self, preds: Tensor, targets: Tensor) -> bool:
        return preds.numel() == targets.numel() == len(targets)

    def targets(self, targets: Tensor) -> Tensor:
        return super().targets(targets.flatten().round().long())

    def predicted(self, preds: Tensor) -> Tensor:
        return (preds.flatten() > 0).long()

    def losses(self, preds: Tensor, targets: Tensor) -> Tensor:
        return super().losses(F.pad(preds.reshape(-1, 1), (1, 0)), targets)


@dataclass(frozen=True)
class Amounts:
    """A measure for predictions and targets that are the same numbers, as in regression."""

    name: str
    function: Callable[..., Tensor]
    shown: Callable[[Tensor], Tensor] = torch.clone  # from the model's output to the targets' units

    def fits(self, preds: Tensor, targets: Tensor) -> bool:
        return preds.squeeze().shape == targets.squeeze().shape

    def targets(self, targets: Tensor) -> Tensor:
        return targets.float()

    def predicted(self, preds: Tensor) -> Tensor:
        return self.shown(preds.float())

    def losses(self, preds: Tensor, targets: Tensor) -> Tensor:
        return self.function(preds.float(), targets.reshape(preds.shape), reduction="none")

    def means(self, losses: Tensor, targets: Tensor) -> Tensor:
        return losses.reshape(len(losses), -1).mean(1)


Measure = Classes | Amounts

_SQUARED = Amounts("squared error", F.mse_loss)
_MANY_LABELS = Amounts("binary cross-entropy", F.binary_cross_entropy_with_logits, torch.sigmoid)
_SOFT_LABELS = Amounts("cross-entropy", F.cross_entropy, functools.partial(torch.softmax, dim=1))


def name_of(measure: Measure | None) -> str:
    return "loss" if measure is None else measure.name


def has_pair(output: Output, examples: int) -> bool:
    """Whether the predictions and the targets are two plain tensors of real numbers, with a row for each example."""
    for tensor in (output.preds, output.targets):
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
            return False
        if tensor.shape[:1] != (examples,) or not tensor.numel():
            return False
    return bool(output.preds.is_floating_point() and output.preds.device == output.targets.device)


def measure_for(forward: Forward, output: Output, examples: int) -> Measure | None:
    """The measure that suits a batch's output, if any. Where the shapes leave a choice, the loss decides."""
    known = forward.loss if isinstance(forward, LossForward) else None
    if not has_pair(output, examples) or (known is not None and known.takes_features):
        return None
    preds, targets = output.preds, output.targets
    if known is not None and known.takes_logits:
        return next((each for each in (OneLogit(2), _MANY_LABELS) if each.fits(preds, targets)), None)
    if _SQUARED.fits(preds, targets):
        return _of_amounts(output)
    return _of_classes(output, known) if targets.dtype == torch.int64 and preds.ndim > 1 else None


def _of_amounts(output: Output) -> Amounts:
    preds, targets = output.preds, output.targets.float()
    if not (targets.min() >= 0 and targets.max() <= 1):
        return _SQUARED
    choices = [_SQUARED, _MANY_LABELS, *([_SOFT_LABELS] if preds.ndim > 1 else [])]
    seem_logits = targets.equal(targets.round()) and preds.min() < 0  # for a loss of the user's, such as a focal one
    return next((each for each in choices if _distance(each, output) < 1e-3), choices[1 if seem_logits else 0])


def _of_classes(output: Output, known: KnownLoss | None) -> Classes | None:
    preds, targets = output.preds, output.targets
    is_torchs = known is not None and known.is_known
    layouts = [(1, False)] if is_torchs or targets.ndim == 1 else [(-1, False), (1, False)]
    if targets.ndim == 2 and not is_torchs:
        layouts += [(-1, True), (1, True)]
    ignored = PADDING if known is None else known.ignore_index
    choices = [Classes(preds.size(dim), dim, ignored, shift, _are_probabilities(preds, dim)) for dim, shift in layouts]
    choices = [each for each in choices if each.count > 1 and each.fits(preds, targets)]
    if len(choices) > 1:
        choices.sort(key=lambda each: _distance(each, output))
    return choices[0] if choices else None


def _are_probabilities(scores: Tensor, dim: int) -> bool:
    few = scores[:2].float()
    return bool(few.min() >= 0 and ((few.sum(dim) - 1).abs() < 1e-3).all())


def _distance(measure: Measure, output: Output) -> float:
    """How far the measure's mean is from the batch's loss, as a share of that."""
    if output.loss is None:
        return math.inf
    targets = measure.targets(output.targets)
    losses = measure.losses(output.preds, targets)
    mean = losses.sum() / (targets >= 0).sum() if isinstance(measure, Classes) else losses.mean()
    return abs(mean / output.loss.item() - 1).nan_to_num(math.inf).item()


class SharedSoftmax(TorchFunctionMode):
    """Stands for a `CrossEntropyLoss`, and keeps each target's loss from the softmax that it computes anyway.

    With many classes, a second softmax would cost nearly as much as the model. Torch's `cross_entropy` is `log_softmax`
    and then `nll_loss`, so the loss keeps its bits.
    """

    def __init__(self, loss_fn: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self._loss_fn = loss_fn
        self._pair: tuple[int, ...] = ()
        self.losses: Tensor | None = None  # of the last call, if they could be kept

    @staticmethod
    def suits(forward: Forward) -> bool:
        return isinstance(forward.function, nn.CrossEntropyLoss) or forward.function is F.cross_entropy

    def __call__(self, preds: Any, targets: Any) -> Any:
        self.losses, self._pair = None, (id(preds), id(targets))
        if type(preds) is not Tensor or preds.dtype != torch.float32 or preds.numel() < _MANY_SCORES:
            return self._loss_fn(preds, targets)
        with self:
            return self._loss_fn(preds, targets)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        is_ours = func is F.cross_entropy and tuple(map(id, args)) == self._pair
        if not is_ours or args[0].ndim < 2 or args[1].is_floating_point() or options.pop("label_smoothing", 0):
            return func(*args, **kwargs or {})
        logs, targets = args[0].log_softmax(1), args[1]
        self.losses = F.nll_loss(logs, targets, ignore_index=options["ignore_index"], reduction="none")
        return F.nll_loss(logs, targets, **options)
