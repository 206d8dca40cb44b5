"""Noticing a loss that is a mean over tokens, while its batches are weighted by their examples.

The evidence is the end of the loss's autograd graph, so nothing is hooked and the model runs as it always does.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from treadle.core import torch_compat
from treadle.core.batch import leaves_of
from treadle.data.sources.windows import Batch
from treadle.training.mistakes.finding import Finding
from treadle.training.step.forward import Forward, LossForward, Output
from treadle.training.step.losses import PADDING

_MOST_BATCHES = 100  # that are watched, since on an accelerator each waits for the device
_MOST_DEPTH = 8  # operations between a cross-entropy and the loss
_ARITHMETIC = re.compile("(Add|Sub|Mul|Div|Neg|Sum|Mean|View|Squeeze|Unsqueeze|Clone|ToCopy)Backward")


class TokenMean(NamedTuple):
    """A loss that is `factor` times the mean over `tokens` targets. `counts` are expressions that give that number."""

    tokens: int
    factor: float
    counts: list[str]
    is_guess: bool = False


class CountWatcher:
    """Watches the first batches of a job that joins several in a step, until it shows whether they need a count."""

    def __init__(self, forward: Forward, joins_batches: bool) -> None:
        self._loss = forward.loss if isinstance(forward, LossForward) else None
        is_counted = self._loss is not None and (self._loss.is_known or self._loss.summed)
        self._batches_left = 0 if is_counted or not joins_batches else _MOST_BATCHES
        self._first: tuple[TokenMean, int] | None = None  # with its examples

    @property
    def is_done(self) -> bool:
        return self._batches_left <= 0

    def look(self, output: Output, batch: Batch) -> Finding | None:
        """Call this before the batch's backward pass, which frees the graph."""
        if self.is_done or batch.is_stand_in or not batch.examples:
            return None
        self._batches_left -= 1
        loss, has_warned = output.loss, self._loss is not None and self._loss.has_warned
        if loss is None or output.count is not None or has_warned:
            self._batches_left = 0
            return None
        is_opaque = isinstance(loss.grad_fn, BackwardCFunction)  # compiled, or a fused kernel
        mean = _guess_from_padding(batch) if is_opaque else _token_mean(loss, batch)
        if mean is None and not is_opaque:
            self._batches_left = 0
        if mean is None or not mean.tokens:
            return None
        first, examples = self._first = self._first or (mean, batch.examples)
        is_in_proportion = mean.tokens * examples == first.tokens * batch.examples
        if is_in_proportion or not math.isclose(mean.factor, first.factor, rel_tol=1e-4):  # or the step weights itself
            return None
        self._batches_left = 0
        return self._finding(first, examples, mean, batch.examples)

    def _finding(self, first: TokenMean, first_examples: int, mean: TokenMean, examples: int) -> Finding:
        count = next((each for each in mean.counts if each in first.counts), None)
        line = f"treadle.Output(loss, count={count or 'tokens'})"
        remedy = f"Return {line}" if self._loss is None else f"Use a step function that returns {line}"
        if count is None:
            remedy += ", where tokens is the number of targets that the loss neither ignores nor masks"
        elif mean.is_guess:
            remedy += ". The count must leave out the first column if, and only if, the model shifts its labels"
        return Finding(
            "uncounted-padding",
            f"the loss {'seems to be' if mean.is_guess else 'is'} a mean over tokens, {first.tokens:,} in a batch of "
            f"{first_examples} and {mean.tokens:,} in a batch of {examples}, but batches are weighted by their "
            f"examples. So a step's update is not that of its batches joined. {remedy}.",
        )


def _token_mean(loss: Tensor, batch: Batch) -> TokenMean | None:
    """None unless the loss has one cross-entropy over tokens, or several over the same labels, as extra heads give."""
    if type(loss) is not Tensor or loss.is_meta:
        return None
    means = [_mean_along(path, loss, batch) for path in _paths_to_cross_entropy(loss.grad_fn, _MOST_DEPTH)]
    if not means or (first := means[0]) is None:
        return None
    # With no expression for their count, several may be the batch's examples, each scored by itself.
    is_counted = bool(first.counts) or not first.tokens
    are_alike = all(is_counted and mean and mean.tokens == first.tokens for mean in means[1:])
    return first if are_alike else None


@torch.no_grad()
def _mean_along(path: list[tuple[Any, int]], loss: Tensor, batch: Batch) -> TokenMean | None:
    """None unless the cross-entropy that ends `path` is over tokens, and gives every target the same weight."""
    *arithmetic, (node, _) = path
    if (saved := torch_compat.saved_by_nll_loss(node)) is None:
        return None
    targets, ignored, is_mean = saved
    is_kept = targets != ignored
    tokens = int(is_kept.sum())
    counts = _counts_of(targets.cpu(), ignored, batch)
    is_classifier = targets.shape == (batch.examples,) == (tokens,)
    are_models_own = not counts and tokens == targets.numel()  # such as a detector's proposals
    if is_classifier or are_models_own:
        return None
    if not tokens:
        return TokenMean(0, 0.0, [])
    weights = torch.ones_like(loss)
    try:
        for operation, operand in arithmetic:  # by hand, since autograd would run the hooks of FSDP and of the user
            gradients = operation(weights)
            weights = gradients[operand] if isinstance(gradients, tuple) else gradients
        weights = weights.expand(targets.shape)[is_kept]
        weights = weights[weights != 0]  # the others are masked
        least, most = map(float, weights.aminmax())
    except RuntimeError:  # the arithmetic broadcasts, or all are masked
        return None
    if not math.isclose(least, most, rel_tol=1e-4):
        return None
    if len(weights) < tokens:
        tokens, counts = len(weights), []
    return TokenMean(tokens, most if is_mean else most * tokens, counts)


def _paths_to_cross_entropy(node: Any, depth: int) -> Iterator[list[tuple[Any, int]]]:
    """The ways through plain arithmetic to an `nll_loss`. Each lists its nodes, with the operand that it follows."""
    name = "" if node is None else node.name()
    if name.startswith("NllLoss"):
        yield [(node, 0)]
    elif depth and _ARITHMETIC.match(name):
        for operand, (inner, _) in enumerate(node.next_functions):
            for path in _paths_to_cross_entropy(inner, depth - 1):
                yield [(node, operand), *path]


def _counts_of(targets: Tensor, ignored: int, batch: Batch) -> list[str]:
    """The expressions that count these targets in a field of the batch, the likeliest first."""
    kept = targets[targets != ignored].sort().values
    counts = []
    for name, field in _token_fields(batch):
        views = {name: field, f"{name}[..., 1:]": field[..., 1:], f"{name}[1:]": field[1:]}
        matches = [text for text, view in views.items() if torch.equal(view[view != ignored].sort().values, kept)]
        # Where the first column is all padding, the labels match whether or not the model shifts them.
        is_as_given = len(kept) == targets.numel() or torch.equal(field.flatten(), targets.flatten())
        if not is_as_given:
            matches.sort(key=lambda text: text == name)
        counts += [f"({text} != {ignored}).sum()" for text in matches]
    return counts


def _guess_from_padding(batch: Batch) -> TokenMean | None:
    """For a loss whose operations do not show. Labels that repeat the inputs are for a model that shifts them."""
    fields = _token_fields(batch)
    for name, labels in fields:
        is_kept = labels != PADDING
        if labels.ndim > 1 and not is_kept.all():
            others = [other for where, other in fields if where != name and other.shape == labels.shape]
            if any(torch.equal(other[is_kept], labels[is_kept]) for other in others):
                name, is_kept = f"{name}[..., 1:]", is_kept[..., 1:]
            return TokenMean(int(is_kept.sum()), 1.0, [f"({name} != {PADDING}).sum()"], is_guess=True)
    return None


def _token_fields(batch: Batch) -> list[tuple[str, Tensor]]:
    """The batch's integer tensors, the likeliest labels first: those that are named so, and then the last."""
    fields = [
        (name, leaf.cpu())
        for name, leaf in leaves_of(batch.loaded, "batch")
        if type(leaf) is Tensor and leaf.dtype == torch.int64 and leaf.layout == torch.strided
        if leaf.ndim and not leaf.is_nested
    ]
    return sorted(fields, key=lambda field: "label" in field[0] or "target" in field[0])[::-1]
