"""Error analysis: which examples a model gets most wrong, and which classes it confuses."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from treadle.core.batch import has_rows, leaves_of, map_tensors
from treadle.core.errors import ConfigError, whole_number
from treadle.data.sources.windows import Batch
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import sharded_parts
from treadle.training.evaluation.rows import RowCheck
from treadle.training.step.forward import Forward, LossForward, Output

_MOST_CLASSES = 4096  # for a confusion matrix
_MOST_DRAWN = 100  # classes, for one in a run's report
_WORST = 10  # examples in a run's report


@dataclass(frozen=True)
class Analysis:
    """A model's results on each example of a dataset, in the dataset's order.

    Attributes:
        losses: The loss of each example by itself. It is NaN for one whose count is 0, and infinite if not a number.
        predicted, targets: For a classifier, the class that it scores highest and the true one.
        classes: Their names, if the dataset has them.
        indices: Each example's index in the dataset, of which a sampler may read only a part.
    """

    losses: Tensor
    predicted: Tensor | None = None
    targets: Tensor | None = None
    classes: list[str] | None = None
    indices: list[Any] | None = None

    def worst(self, count: int = 10) -> list[int]:
        """The indices of the examples with the highest losses, the highest first."""
        order = self.losses.argsort(descending=True, stable=True)
        places = order[~self.losses[order].isnan()][: whole_number("count", count)].tolist()
        return places if self.indices is None else [self.indices[place] for place in places]

    @property
    def confusion(self) -> Tensor | None:
        """For a classifier, the examples of each true class (a row) that it gave each class (a column)."""
        if self.predicted is None or self.targets is None:
            return None
        known = self.targets >= 0
        size = max(len(self.classes or ()), int(self.predicted.max()) + 1, int(self.targets.max()) + 1)
        if size > _MOST_CLASSES:
            return None
        return (self.targets[known] * size + self.predicted[known]).bincount(minlength=size**2).view(size, size)

    def summary(self, *, is_in_order: bool) -> dict[str, Any]:
        """What a run keeps for its report."""
        assert self.predicted is not None
        assert self.targets is not None
        columns = {"loss": self.losses, "target": self.targets, "predicted": self.predicted}
        worst = [{"index": k} | {name: each[k].item() for name, each in columns.items()} for k in self.worst(_WORST)]
        matrix = self.confusion
        drawn = matrix.tolist() if matrix is not None and len(matrix) <= _MOST_DRAWN else None
        return {"confusion": drawn, "worst": [each for each in worst if is_in_order and each["loss"] < torch.inf]}


def classified(forward: Forward, output: Output, examples: int) -> list[Tensor] | None:
    """Each example's cross-entropy, predicted class and target, if the output is a classifier's. On its device."""
    preds, targets = output.preds, output.targets
    if not (type(preds) is type(targets) is Tensor and preds.is_floating_point() and preds.ndim and targets.ndim):
        return None
    known = forward.loss if isinstance(forward, LossForward) else None
    if known is not None and known.takes_features:
        return None
    if known is not None and known.takes_logits and preds.numel() == targets.numel() == len(targets):
        preds, targets = F.pad(preds.reshape(-1, 1), (1, 0)), targets.reshape(-1).round().long()
    if (
        preds.ndim != 2
        or preds.shape[1] < 2
        or not targets.shape == preds.shape[:1] == (examples,)
        or targets.dtype != torch.int64
    ):
        return None
    counts = (targets >= 0) & (targets < preds.shape[1]) & (targets != (known.ignore_index if known else -1))
    scores = preds.float()
    are_probabilities = (scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-3).all()
    losses = F.cross_entropy(scores.log().where(are_probabilities, scores), targets.where(counts, 0), reduction="none")
    losses = losses.where(~losses.isnan(), torch.inf)
    return [losses.where(counts, torch.nan), preds.argmax(1), targets.where(counts, -1)]


class ClassifierResults:
    """Collects each example's loss and classes during a validation, for the report."""

    def __init__(self) -> None:
        self._batches: list[tuple[int, list[Tensor] | None]] = []

    def add(self, batch: Batch, forward: Forward, output: Output) -> None:
        self._batches.append((batch.number, classified(forward, output, batch.examples)))

    def summary(self, communicator: Communicator, *, is_in_order: bool) -> dict[str, Any] | None:
        """Over all ranks. It is None unless every batch had a classifier's output."""
        of_ranks = communicator.all_gather_object(map_tensors(Tensor.cpu, self._batches))
        batches = sorted(itertools.chain(*of_ranks), key=lambda batch: batch[0])
        results = [result for _, result in batches if result is not None]
        if not results or len(results) < len(batches):
            return None
        losses, predicted, targets = map(torch.cat, zip(*results, strict=True))
        return Analysis(losses, predicted, targets).summary(is_in_order=is_in_order)


def each_example(forward: Forward, rows: RowCheck, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """The loss of each example in a batch by itself, and for a classifier its predicted and true class."""
    output, count = forward(model, batch.to(forward.device))
    examples, pair = batch.examples, _pair_of(output)
    if examples == 1:
        losses = [_loss_of(output, count)]
    elif isinstance(forward, LossForward) and has_rows(pair, examples):
        rows.note(_leaves(pair), batch, lambda single: _leaves(_pair_of(forward(model, single.to(forward.device))[0])))
        with forward.autocast():
            pairs = [_example(pair, row) for row in range(examples)]
            losses = [_loss_of(Output(forward.function(p, t)), forward.loss.count(p, t, 1)) for p, t in pairs]
    elif has_rows(batch.data, examples) and not sharded_parts(model):  # FSDP's ranks must make equally many passes
        rows.note(_leaves(batch.data), batch, lambda single: _leaves(single.data))
        singles = (Batch(_example(batch.data, row), 1).to(forward.device) for row in range(examples))
        losses = [_loss_of(*forward(model, single)) for single in singles]
    else:
        raise ConfigError("analyze cannot take these batches apart. Give it a loader with batch_size=1.")
    classes = classified(forward, output, examples)
    return {"losses": torch.stack(losses)} | ({"predicted": classes[1], "targets": classes[2]} if classes else {})


def _pair_of(output: Output) -> tuple[Any, Any]:
    return output.preds, output.targets


def _leaves(value: Any) -> tuple[Any, ...]:
    return tuple(leaf for _, leaf in leaves_of(value))


def _loss_of(output: Output, count: float) -> Tensor:
    if output.loss is None:
        raise ConfigError("analyze needs a loss, and eval_step gave none.")
    loss = output.loss.detach().float().reshape(())
    return loss.where(~loss.isnan(), torch.inf) if count else torch.full_like(loss, torch.nan)


def _example(batch: Any, row: int) -> Any:
    """One example of a batch, as a batch of one."""
    return map_tensors(lambda tensor: tensor[row : row + 1], batch)
