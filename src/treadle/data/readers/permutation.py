"""A shuffle that is computed position by position, for datasets whose indices are too many to hold in memory.

Stored runs continue in this order, so it must never change. The tests pin it.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray

from treadle.core.seeds import RngStream, derive
from treadle.data.protocol import Rows

_ROUNDS = 6
_AT_ONCE = 4096  # rows to compute at a time while iterating


@dataclasses.dataclass(frozen=True)
class KeyedPermutation:
    """Some positions of a shuffle of `range(size)`. Like a range, it can be sliced without computing anything.

    It is a Feistel network on the smallest square that holds `size` numbers: each round adds a keyed hash of one
    coordinate to the other, which can be undone, so no two positions share a row.
    """

    size: int
    keys: tuple[np.uint64, ...]
    positions: range

    @classmethod
    def of(cls, size: int, seed: int, epoch: int) -> Self:
        keys = (derive(seed, RngStream.ORDER, epoch, 3, number)[0] for number in range(_ROUNDS))
        return cls(size, tuple(map(np.uint64, keys)), range(size))

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, part: slice) -> Self:
        return dataclasses.replace(self, positions=self.positions[part])

    def __iter__(self) -> Iterator[int]:
        for first in range(0, len(self), _AT_ONCE):
            yield from self[first : first + _AT_ONCE].rows().tolist()

    def rows(self) -> Rows:
        """The row at each of the positions."""
        rows = self._shuffled(np.uint64(self.positions.start) + np.arange(len(self), dtype=np.uint64))
        # A number in the square but past the last row is shuffled again, until its cycle comes back among the rows.
        while (is_outside := rows >= np.uint64(self.size)).any():
            rows[is_outside] = self._shuffled(rows[is_outside])
        return rows.astype(np.int64)

    def _shuffled(self, numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
        side = np.uint64(math.isqrt(self.size - 1) + 1)
        left, right = np.divmod(numbers, side)
        for key in self.keys:
            left, right = right, (left + _hashed(right ^ key) % side) % side
        shuffled: NDArray[np.uint64] = left * side + right
        return shuffled


def _hashed(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash in which each bit of a number affects every bit of the result. The multipliers are SplitMix64's."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        numbers = numbers * np.uint64(multiplier)
        numbers ^= numbers >> np.uint64(32)
    return numbers
