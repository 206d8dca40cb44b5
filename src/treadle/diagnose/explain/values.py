"""Finding the examples in a window that hold a NaN, an infinity or an extreme number."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle.core.batch import leaves_of
from treadle.data.sources.windows import Batch, Window

Place = tuple[int, int]  # of an example: its batch's position in the window, and its row there

NO_ROW = -1  # for a value in a field whose first dimension is not the examples, as when time comes first

_EXTREME = 10  # times the largest magnitude in a usual example
_EXTREME_IN_COLUMN = 20  # times the width of the middle half of a column
_TARGET = re.compile(r"^batch\[1\]|label|target|\['y'\]|\.y$")


class OddValue(NamedTuple):
    field: str  # such as batch[0] or batch['image']
    column: int | None  # if the field has a vector for each example
    value: float
    excess: float  # times the limit. Infinite for a NaN or an infinity

    @property
    def is_target(self) -> bool:
        return bool(_TARGET.search(self.field))


def odd_values(window: Window, usual: Sequence[Window]) -> dict[Place, OddValue]:
    """The oddest value of each example that has one, worst first. `usual` are windows that have trained well."""
    others = [dict(_fields_of(batch)) for each in usual for batch in each.batches]
    own = [dict(_fields_of(batch)) for batch in window.batches]
    found: list[tuple[Place, OddValue]] = []
    for position, (batch, fields) in enumerate(zip(window.batches, own, strict=True)):
        for name, field in fields.items():
            sound = [each[name] for each in others if name in each]
            reference = sound or [each[name] for each in own if name in each]
            rows, *reference = [each.reshape(len(each), -1) for each in (field, *reference)]
            worst, columns = _excess(rows, reference, is_sound=bool(sound)).max(1)
            has_rows = len(field) == batch.examples
            for row in (worst > 1).nonzero().flatten().tolist():
                column = int(columns[row])
                is_vector = has_rows and field.ndim == 2
                odd = OddValue(name, column if is_vector else None, float(rows[row, column]), float(worst[row]))
                found.append(((position, row if has_rows else NO_ROW), odd))
    oddest: dict[Place, OddValue] = {}
    for place, odd in sorted(found, key=lambda pair: -pair[1].excess):
        oddest.setdefault(place, odd)
    return oddest


def _fields_of(batch: Batch) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors of a batch, by the expressions that reach them."""
    for name, leaf in leaves_of(batch.data, "batch"):
        is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
        if is_dense and leaf.is_floating_point() and leaf.numel() and leaf.ndim:
            yield name, leaf.detach()


def _excess(rows: Tensor, reference: list[Tensor], *, is_sound: bool) -> Tensor:
    """Each value over its limit. Unless the `reference` is known to be sound, it may hold the odd values itself."""
    may_be_missing = is_sound and not all(each.isfinite().all() for each in reference)  # as masked targets are
    values, *reference = [each.cpu().double().nan_to_num(0, 0, 0) for each in (rows, *reference)]
    largest = torch.cat([each.abs().amax(1) for each in reference]).quantile(1.0 if is_sound else 0.5)
    excess = values.abs() / (_EXTREME * largest) if largest else torch.zeros_like(values)
    if all(each.shape[1] == values.shape[1] for each in reference) and sum(map(len, reference)) >= 16:
        excess = excess.maximum(_excess_in_columns(values, torch.cat(reference)))
    return excess if may_be_missing else excess.masked_fill(~rows.isfinite().cpu(), torch.inf)


def _excess_in_columns(values: Tensor, reference: Tensor) -> Tensor:
    """An age of 9999 is extreme, though it is below the incomes beside it. A mostly constant column has no limit."""
    ordered = reference.sort(0).values
    low, middle, high = (ordered[len(ordered) * quarter // 4] for quarter in (1, 2, 3))
    varies = (low < middle) & (middle < high)
    return ((values - middle).abs() / (_EXTREME_IN_COLUMN * (high - low))).where(varies, 0)
