"""Reading a batch whose examples come from the several sources of a `Mix`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from treadle.core.batch import leaves_of
from treadle.data.fetching.gather import whole_batches
from treadle.data.protocol import Rows

Key = tuple[str, int]  # the name of a source, and a row of it


class Picks:
    """The keys of some examples of a Mix, held as two arrays. `sources` has indices into `names`."""

    __slots__ = ("names", "rows", "sources")

    def __init__(self, names: Sequence[str], sources: Rows, rows: Rows) -> None:
        self.names = names
        self.sources = sources
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Key]:
        return zip(map(self.names.__getitem__, self.sources.tolist()), self.rows.tolist(), strict=True)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __repr__(self) -> str:
        return repr(list(self))

    def cut(self, size: int) -> Iterator["Picks"]:
        for first in range(0, len(self), size):
            yield Picks(self.names, self.sources[first : first + size], self.rows[first : first + size])

    def by_source(self) -> list[tuple[int, Rows]]:
        """Each source that has any of these examples, with their places."""
        present = np.bincount(self.sources).nonzero()[0].tolist()
        return [(source, (self.sources == source).nonzero()[0]) for source in present]


class GatherMixed:
    """Copies whole batches from sources that each allow it. `picks_of` checks a Mix's indices, and resolves them."""

    def __init__(self, gathers: Sequence[Callable[[Rows], Any]], picks_of: Callable[[Any], Picks]) -> None:
        self._gathers = gathers
        self._picks_of = picks_of

    def __call__(self, indices: Any) -> Any:
        """The commonest source makes the batch, with its row 0 in the others' places, which they then fill in."""
        picks = self._picks_of(indices)
        counts = np.bincount(picks.sources).tolist()
        commonest = counts.index(max(counts))
        batch = self._gathers[commonest](picks.rows * (picks.sources == commonest))
        fields = _arrays_in(batch)
        for source, count in enumerate(counts):
            if count and source != commonest:
                [places] = (picks.sources == source).nonzero()
                part = self._gathers[source](picks.rows[places])
                for field, values in zip(fields, _arrays_in(part), strict=True):
                    field[places] = values
        return batch


def _arrays_in(batch: Any) -> list[NDArray[Any]]:
    """Views of a batch's tensors. `leaves_of` would take longer to name them than a small batch takes to copy."""
    if isinstance(batch, Tensor):
        return [batch.numpy()]
    return [array for part in (batch.values() if isinstance(batch, dict) else batch) for array in _arrays_in(part)]


def mixed_batches(sources: Sequence[Any], picks_of: Callable[[Any], Picks]) -> GatherMixed | None:
    """None unless all sources give whole batches, of the same fields, which NumPy can write to."""
    gathers = [gather for source in sources if (gather := whole_batches(source)) is not None]
    if len(gathers) < len(sources):
        return None
    layouts = {_layout(gather(np.zeros(1, np.int64))) for gather in gathers}
    return GatherMixed(gathers, picks_of) if len(layouts) == 1 and None not in layouts else None


def _layout(batch: Any) -> tuple[Any, ...] | None:
    try:
        return tuple((name, field.numpy().dtype, field.shape) for name, field in leaves_of(batch))
    except (AttributeError, TypeError, RuntimeError):  # text, bfloat16, or on an accelerator
        return None
