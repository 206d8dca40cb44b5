"""Keeping the worst examples of a validation, and a classifier's confusion matrix, for the run's report.

The examples are copied from the batches as they pass. Nothing is read or run twice, so any data will do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from treadle.core.batch import fields_of, map_tensors
from treadle.data.sources.windows import Batch
from treadle.distributed.communicator import Communicator
from treadle.training.evaluation.analysis import confusion_of
from treadle.training.evaluation.measures import Classes, Measure, SharedSoftmax, has_pair, measure_for, name_of
from treadle.training.step.forward import Forward, LossForward, Output

_KEPT = 10  # examples
_MOST_DRAWN = 100  # classes, for a confusion matrix
_MOST_FIELDS = 4  # of an example's inputs
_MOST_UNREAD, _MOST_UNREAD_BYTES = 64, 2**24  # of the batches whose candidates may wait on an accelerator

T = TypeVar("T", "Example", "_Kept")
Place = tuple[int, int]  # a batch's number, and a row in it


class Example(NamedTuple):
    loss: float
    place: Place
    inputs: dict[str, Tensor | str]  # by the names of the batch's fields
    target: Tensor | None = None
    predicted: Tensor | None = None


class Findings(NamedTuple):
    """What a validation has shown, over all ranks. Without a `measure`, the losses are the step function's own."""

    measure: Measure | None
    worst: list[tuple[int, Example]]  # each with the number of examples that were read before it
    confusion: list[list[int]] | None


class _OfRank(NamedTuple):
    has_begun: bool
    has_given_up: bool
    measure: Measure | None
    sizes: dict[Place, int]
    worst: list[Example]
    classes: list[Tensor]  # the targets and the predictions, for a confusion matrix


@dataclass
class _Candidates:
    """The worst rows of one batch, on its device. Lists of texts are whole, as picking from them would be a wait."""

    place: Place
    rows: Tensor
    losses: Tensor
    inputs: dict[str, Tensor | list[str]]
    pair: tuple[Tensor, ...]  # the targets and the predictions, if there are any

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.inputs.values(), *self.pair) if isinstance(each, Tensor))

    def above(self, bar: float) -> Iterator["_Kept"]:
        """Reads the rows whose losses exceed `bar`, which come first."""
        if not (losses := [loss for loss in self.losses.tolist() if loss > bar]):
            return
        own = self if self.losses.is_cpu else map_tensors(Tensor.cpu, self)
        for k, (loss, row) in enumerate(zip(losses, own.rows.tolist(), strict=False)):
            yield _Kept(loss, (self.place[0], self.place[1] + row), own, k)


class _Kept(NamedTuple):
    """One of a batch's candidates. Most are soon outdone, so only the last ten are taken out of theirs."""

    loss: float
    place: Place
    among: _Candidates
    number: int

    def example(self) -> Example:
        k, row = self.number, int(self.among.rows[self.number])
        inputs = self.among.inputs.items()
        own = {name: each[k].clone() if isinstance(each, Tensor) else each[row] for name, each in inputs}
        return Example(self.loss, self.place, own, *(each[k].clone() for each in self.among.pair))


class WorstExamples:
    """Follows the batches of one validation. It gives up at the first whose examples it cannot tell apart.

    Attributes:
        forward: The forward pass for the validation to use.
    """

    def __init__(self, forward: Forward) -> None:
        self._softmax = SharedSoftmax(forward.function)
        self.forward = forward.calling(self._softmax) if SharedSoftmax.suits(forward) else forward
        self._measure: Measure | None = None
        self._has_begun = self._has_given_up = False
        self._sizes: dict[Place, int] = {}  # of each batch, by the place of its first row
        self._classes: list[tuple[Tensor, Tensor]] = []  # each batch's targets and predictions
        self._unread: list[_Candidates] = []
        self._worst: list[_Kept] = []

    def add(self, batch: Batch, output: Output, count: float) -> None:
        """Take a batch that is on the device, with what `forward` has just made of it."""
        self._sizes[batch.number, batch.first_row] = batch.examples
        if self._has_given_up or not count:
            return
        try:
            if not self._has_begun:
                self._measure, self._has_begun = measure_for(self.forward, output, batch.examples), True
            self._has_given_up = not self._measured(batch, output)
        except RuntimeError:  # as from a want of memory. The report is not worth ending a run for
            self._has_given_up = True

    def findings(self, communicator: Communicator) -> Findings | None:
        """All ranks must call this. It is None unless every batch could be measured, and in the same way."""
        self._read()
        classes = [torch.cat(column).cpu() for column in zip(*self._classes, strict=True)]
        examples = [kept.example() for kept in self._worst]
        own = _OfRank(self._has_begun, self._has_given_up, self._measure, self._sizes, examples, classes)
        of_ranks = communicator.all_gather_object(own)
        measures = [each.measure for each in of_ranks if each.has_begun]
        if any(each.has_given_up for each in of_ranks) or len(set(map(name_of, measures))) != 1:
            return None
        sizes = [(number, size) for each in of_ranks for (number, _), size in each.sizes.items()]
        worst = [
            (sum(size for number, size in sizes if number < example.place[0]) + example.place[1], example)
            for example in _worst_of([example for each in of_ranks for example in each.worst])
        ]
        columns = list(zip(*(each.classes for each in of_ranks if each.classes), strict=True))
        confusion = confusion_of(torch.cat(columns[0]), torch.cat(columns[1])) if columns else None
        return Findings(measures[0], worst, None if confusion is None else confusion.tolist())

    def _measured(self, batch: Batch, output: Output) -> bool:
        """Measure each example of a batch. Returns False if its output does not allow that."""
        measure = self._measure
        if measure is None and batch.examples == 1 and type(output.loss) is Tensor:
            self._keep_worst(batch, output, output.loss.reshape(1), None)
            return True
        if measure is None or not (has_pair(output, batch.examples) and measure.fits(output.preds, output.targets)):
            return False
        targets, losses = measure.targets(output.targets), self._softmax.losses
        if losses is None or not isinstance(measure, Classes) or measure.are_probabilities:
            losses = measure.losses(output.preds, targets)
        if isinstance(measure, Classes) and targets.ndim == 1 and measure.count <= _MOST_DRAWN:
            self._classes.append((targets, measure.predicted(output.preds)))
        self._keep_worst(batch, output, measure.means(losses, targets), targets)
        return True

    def _keep_worst(self, batch: Batch, output: Output, losses: Tensor, targets: Tensor | None) -> None:
        if losses.is_cpu and losses.max().item() <= self._bar:  # as for most batches
            return
        losses, rows = losses.nan_to_num(math.inf, math.inf).sort(descending=True, stable=True)
        count = sum(loss > self._bar for loss in losses[:_KEPT].tolist()) if losses.is_cpu else _KEPT
        losses, rows = losses[:count], rows[:count]
        data = batch.data[0] if isinstance(self.forward, LossForward) else batch.data
        fields = list(_input_fields(data, batch.examples))
        fields = ([field for field in fields if field[1] is not output.targets] or fields)[:_MOST_FIELDS]
        inputs = {name: _rows_of(each, rows) if isinstance(each, Tensor) else each for name, each in fields}
        pair: tuple[Tensor, ...] = ()
        if self._measure is not None and targets is not None:
            pair = _rows_of(targets, rows), self._measure.predicted(_rows_of(output.preds, rows))
        self._unread.append(_Candidates((batch.number, batch.first_row), rows, losses, inputs, pair))
        if losses.is_cpu or self._is_full():
            self._read()

    def _is_full(self) -> bool:
        return len(self._unread) >= _MOST_UNREAD or sum(each.nbytes for each in self._unread) > _MOST_UNREAD_BYTES

    def _read(self) -> None:
        for candidates in self._unread:
            self._worst = _worst_of([*self._worst, *filter(self._counts, candidates.above(self._bar))])
        self._unread.clear()

    def _counts(self, kept: _Kept) -> bool:
        """False for an example whose targets are all ignored."""
        may_be_ignored = kept.loss == 0 and isinstance(self._measure, Classes)
        return not may_be_ignored or bool(kept.among.pair[0][kept.number].max() >= 0)

    @property
    def _bar(self) -> float:
        """The loss that an example must exceed to be kept."""
        return self._worst[-1].loss if len(self._worst) == _KEPT else -math.inf


def _rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.detach().index_select(0, rows.to(tensor.device))


def _worst_of(examples: list[T]) -> list[T]:
    return sorted(examples, key=lambda example: (-example.loss, example.place))[:_KEPT]


def _input_fields(data: Any, examples: int, name: str = "") -> Iterator[tuple[str, Tensor | list[str]]]:
    """The tensors and the lists of texts in a batch that have a row for each example, less labels and masks."""
    if "mask" in name or "label" in name:
        return
    if type(data) is Tensor:
        if data.layout == torch.strided and not data.is_nested and data.shape[:1] == (examples,):
            yield name, data
    elif isinstance(data, list | tuple) and len(data) == examples and all(isinstance(each, str) for each in data):
        yield name, list(data)
    else:
        for key, part in (fields_of(data) or {}).items():
            yield from _input_fields(part, examples, f"{name}.{key}".lstrip("."))
