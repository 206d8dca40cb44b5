"""Telling examples from time steps in a tensor whose first dimension is as long as another."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from treadle.core.batch import fields_of, has_rows, map_tensors
from treadle.core.errors import DataError
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.windows import Batch

FirstExample = Callable[[], Counted | None]  # loads a batch of one, if the loader can


class RowCheck:
    """Confirms that what `predict` and `analyze` take for one row an example is that.

    A time-first tensor passes for one if the sequences are as long as the batch is large. If every batch leaves that
    doubt, one more pass on a single example settles it.
    """

    def __init__(self, first_example: FirstExample) -> None:
        self._first_example = first_example
        self._doubt: tuple[Batch, list[int], Callable[[Batch], Any]] | None = None
        self._is_settled = False

    def note(self, value: Any, batch: Batch, compute: Callable[[Batch], Any]) -> None:
        """`value`, which is `compute(batch)`, is being taken apart along its first dimension."""
        if self._is_settled or batch.examples < 2:
            return
        are_square = [batch.examples in shape[1:] for shape in _shapes_in(value)]
        if not any(are_square):
            self._is_settled, self._doubt = True, None
        elif self._doubt is None:
            self._doubt = batch, [place for place, is_square in enumerate(are_square) if is_square], compute

    def confirm(self) -> None:
        if self._doubt is None:
            return
        batch, places, compute = self._doubt
        try:
            shapes = _shapes_in(compute(self._single(batch)))
        except Exception:  # the loader or the model cannot do a batch of one, so there is no telling
            return
        for place, shape in enumerate(shapes):
            if place in places and shape[:1] != (1,) and 1 in shape:
                raise DataError(
                    f"cannot tell the examples apart: a batch of one gives a tensor of shape {shape}, so its first "
                    "dimension is not the examples. For predict, give an eval_step whose Output has preds with one "
                    "row an example, as with transpose(0, 1). For analyze, give a loader with batch_size=1."
                )

    def _single(self, batch: Batch) -> Batch:
        if (loaded := self._first_example()) is not None:
            return Batch(*loaded)
        if not has_rows(batch.data, batch.examples):
            raise LookupError("the batch has no first example")
        return Batch(map_tensors(lambda tensor: tensor[:1], batch.data), 1)


def _shapes_in(value: Any) -> list[tuple[int, ...]]:
    """The shape of each tensor. A list counts as one tensor, which its items make longer."""
    if isinstance(value, Tensor):
        return [] if value.is_nested else [tuple(value.shape)]
    if isinstance(value, list):
        return [(len(value), *shape) for shape in _shapes_in(value[0])] if value else []
    return [shape for part in (fields_of(value) or {}).values() for shape in _shapes_in(part)]
