"""Error analysis: which examples a model gets most wrong, and which classes it confuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import has_rows, leaves_of, map_tensors
from treadle.core.errors import ConfigError, whole_number
from treadle.data.sources.windows import Batch
from treadle.distributed.sharding import sharded_parts
from treadle.training.evaluation.measures import Classes, measure_for
from treadle.training.evaluation.rows import RowCheck
from treadle.training.step.forward import Forward, LossForward, Output

_MOST_CLASSES = 4096  # for a confusion matrix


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
        """For a classifier, the examples of each true class (a row) that it gave each class (a column).

        It is None with more than 4,096 classes.
        """
        if self.predicted is None or self.targets is None:
            return None
        return confusion_of(self.targets, self.predicted, len(self.classes or ()))

    def summary(self, *, is_in_order: bool) -> dict[str, Any]:
        """A classifier's confusion matrix, if it has at most 100 classes, and ten worst examples, as JSON values."""
        assert self.predicted is not None
        assert self.targets is not None
        columns = {"loss": self.losses, "target": self.targets, "predicted": self.predicted}
        worst = [{"index": k} | {name: each[k].item() for name, each in columns.items()} for k in self.worst(10)]
        matrix = self.confusion
        listed = matrix.tolist() if matrix is not None and len(matrix) <= 100 else None
        return {"confusion": listed, "worst": [each for each in worst if is_in_order and each["loss"] < torch.inf]}


def confusion_of(targets: Tensor, predicted: Tensor, least: int = 0) -> Tensor | None:
    """A matrix of `least` classes or more, or None if there are too many. A negative target does not count."""
    known = targets >= 0
    size = max(least, int(predicted.max()) + 1, int(targets.max()) + 1)
    if size > _MOST_CLASSES:
        return None
    return (targets[known] * size + predicted[known]).bincount(minlength=size**2).view(size, size)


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
    return {"losses": torch.stack(losses)} | _classes_in(forward, output, examples)


def _classes_in(forward: Forward, output: Output, examples: int) -> dict[str, Tensor]:
    has_one_each = isinstance(output.targets, Tensor) and output.targets.numel() == examples
    measure = measure_for(forward, output, examples) if has_one_each else None
    if not isinstance(measure, Classes) or (targets := measure.targets(output.targets)).ndim > 1:
        return {}
    return {"predicted": measure.predicted(output.preds), "targets": targets}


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
