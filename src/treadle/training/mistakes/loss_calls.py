"""Mistakes in what a loss is given, seen by listening to the torch functions that one step calls."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treadle.training.mistakes.finding import Finding

BY_CLASS = (F.cross_entropy, F.nll_loss)
BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_BY_DISTANCE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss, F.soft_margin_loss)
_LOSSES = {*BY_CLASS, *BINARY, *_BY_DISTANCE}
_LOG_SOFTMAX = {F.log_softmax, torch.log_softmax, Tensor.log_softmax}
_ARITHMETIC = {torch.sub, Tensor.sub, Tensor.__sub__, Tensor.__rsub__, torch.mul, Tensor.mul, Tensor.__mul__}
_REARRANGING = re.compile("(Unsafe)?View|Reshape|Transpose|Permute|(Uns|S)queeze|Select|Slice|Index|Alias|Clone|ToCopy")


class LossCall(NamedTuple):
    """One call of a loss function."""

    function: Callable[..., Tensor]
    preds: Tensor
    targets: Tensor
    options: dict[str, Any]


class Listener(TorchFunctionMode):
    """While entered, tells `found` of each mistake before torch meets it, and keeps the calls of torch's losses."""

    def __init__(self, found: Callable[[Finding], None], examples: int) -> None:
        super().__init__()
        self.found, self.examples = found, examples
        self.calls: list[LossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            # Values cannot be read under vmap. Gradient checkpointing would miss any tensor that looking had saved.
            with contextlib.suppress(RuntimeError), torch.no_grad():
                for finding in self._findings(func, args, kwargs or {}):
                    self.found(finding)
        return func(*args, **kwargs or {})

    def _findings(self, function: Any, arguments: Any, options: dict[str, Any]) -> Iterator[Finding]:
        is_pair = len(arguments) == 2 and all(type(each) in (Tensor, nn.Parameter) for each in arguments)
        if function in _LOSSES and is_pair:
            self.calls.append(call := LossCall(function, arguments[0], arguments[1], options))
            yield from _squashed(call)
            yield from _misshapen(call)
            yield from labels_out_of_range(call, call.targets, "a batch")
        elif function in _LOG_SOFTMAX and arguments and _made_by(arguments[0], "Softmax"):
            yield _twice("softmax", "log_softmax")
        elif function in _ARITHMETIC and is_pair:
            a, b = arguments
            # Of a deliberate table of all pairs, both sides have a gradient or neither has.
            is_mixed = a.requires_grad != b.requires_grad and nn.Parameter not in (type(a), type(b))
            short, long = sorted((a.shape, b.shape), key=len)
            is_slip = short[:1] == (self.examples,) and len(short) != 2 and long == (short[0], 1, *short[1:])
            if is_mixed and self.examples > 1 and is_slip:
                yield _broadcast(*((a, b) if a.requires_grad else (b, a)))


def labels_out_of_range(call: LossCall, targets: Tensor, where: str) -> Iterator[Finding]:
    """Whether `targets` would do for that call."""
    if call.function in BY_CLASS and not targets.is_floating_point() and call.preds.ndim:
        classes, labels = call.preds.shape[min(1, call.preds.ndim - 1)], targets.long()
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels != call.options.get("ignore_index", -100))]
        if len(wrong):
            yield Finding(
                "label-range",
                f"{where} has the label {wrong[0].item()}, and the model scores {classes} classes, numbered 0 to "
                f"{classes - 1}. Number the labels from 0, give the last layer an output for each class, and mark "
                "padding with the loss's ignore_index.",
            )
    elif call.function in BINARY and len(wrong := targets[(targets < 0) | (targets > 1)]):
        yield Finding(
            "label-range",
            f"{where} has the target {wrong[0].item():g}, and {call.function.__name__} needs targets from 0 to 1. "
            "Map the two classes to 0 and 1.",
        )


def _squashed(call: LossCall) -> Iterator[Finding]:
    preds, name = call.preds, call.function.__name__
    if call.function in (F.cross_entropy, F.binary_cross_entropy_with_logits):
        if _made_by(preds, "Sigmoid"):
            yield _twice("sigmoid", name)
        elif _made_by(preds, "Softmax") or _are_probabilities(preds):
            yield _twice("softmax", name)
    elif call.function is F.nll_loss and preds.numel() and preds.max() > 0.01:
        yield Finding(
            "softmax-twice",
            "nll_loss needs the logarithms of probabilities, and is given numbers above 0. Return the raw scores, "
            "without a softmax, and use cross-entropy.",
        )


def _misshapen(call: LossCall) -> Iterator[Finding]:
    a, b = call.preds, call.targets
    if call.function not in BY_CLASS and a.shape != b.shape:
        pairs = torch.broadcast_shapes(a.shape, b.shape).numel()
        if pairs > max(a.numel(), b.numel()):
            yield _broadcast(a, b)


def _twice(function: str, loss: str) -> Finding:
    return Finding(
        "softmax-twice",
        f"the model ends in a {function}, and {loss} squashes its scores again, which flattens the gradients and "
        f"keeps the loss from falling far. Return the raw scores, and apply the {function} only to predict.",
    )


def _broadcast(preds: Tensor, targets: Tensor) -> Finding:
    shapes = [tuple(each) for each in (preds.shape, targets.shape, torch.broadcast_shapes(preds.shape, targets.shape))]
    return Finding(
        "shape-broadcast",
        f"predictions of shape {shapes[0]} and targets of shape {shapes[1]} broadcast to {shapes[2]}, so each is "
        "compared with the targets of all examples, and the model learns their mean. Give both one shape, as with "
        "squeeze(-1).",
    )


def _made_by(tensor: Tensor, operation: str) -> bool:
    node: Any = tensor.grad_fn
    while node is not None and _REARRANGING.match(node.name()):
        node = node.next_functions[0][0]
    return node is not None and bool(node.name().startswith(f"{operation}Backward"))


def _are_probabilities(scores: Tensor) -> bool:
    """For a compiled model, whose operations do not show."""
    if scores.ndim < 2 or scores.shape[1] < 2 or len(scores) < 2 or not scores.numel() or scores.min() < 0:
        return False
    tolerance = max(8 * torch.finfo(scores.dtype).eps, 1e-4)
    return bool((scores.detach().float().sum(1) - 1).abs().max() < tolerance and (scores[0] != scores[1]).any())
