"""Which source of a `Mix` each position draws from.

The sources are halved again and again into a tree. Each fork sends its share of the draws that reach it to the left, as
evenly as whole numbers allow. So a source is out by less than one draw for each fork above it, over any stretch, and
the draws before any position follow from one multiplication a fork.
"""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from treadle.data.protocol import Rows

Stages = Sequence[tuple[int, Mapping[str, float]]]  # the position at which each starts, and every source's weight

_ONE = 2**40  # a whole draw, in the units of shares and credits


class _Tally(NamedTuple):
    """The state of the tree at a position. A fork is numbered by the first source on its right."""

    credits: list[int]  # by fork: the part of a draw that its left is owed
    drawn: list[int]  # by source


class Schedule:
    """The sources' turns. With one stage they run on from epoch to epoch, and with several each epoch has the same."""

    def __init__(self, stages: Stages, epoch_size: int) -> None:
        self.names = sorted(stages[0][1])
        self._epoch_size = epoch_size
        self._starts = [start for start, _ in stages]
        self._shares = [_left_shares([weights[name] for name in self.names]) for _, weights in stages]
        self._tallies = [_Tally([_ONE // 2] * len(self.names), [0] * len(self.names))]  # where each stage starts
        for shares, (start, stop) in zip(self._shares, itertools.pairwise(self._starts), strict=False):
            self._tallies.append(_advanced(self._tallies[-1], shares, stop - start))

    def drawn(self, epoch: int, position: int) -> list[int]:
        """How many examples each source has given before a position, in this epoch and all earlier ones."""
        drawn = self._tally(self._place(epoch, position)).drawn
        if len(self._starts) == 1 or not epoch:
            return drawn
        return [now + epoch * each for now, each in zip(drawn, self._tally(self._epoch_size).drawn, strict=True)]

    def turns(self, epoch: int, position: int, count: int) -> Rows:
        """The number of the source at each of `count` positions."""
        first = self._place(epoch, position)
        inside = slice(bisect.bisect(self._starts, first), bisect.bisect_left(self._starts, first + count))
        turns = np.empty(count, np.int64)
        for start, stop in itertools.pairwise([first, *self._starts[inside], first + count]):
            shares = self._shares[bisect.bisect(self._starts, start) - 1]
            places = np.arange(start - first, stop - first, dtype=np.int64)
            for source, own in _divided(places, 0, len(self.names), shares, self._tally(start).credits):
                turns[own] = source
        return turns

    def _place(self, epoch: int, position: int) -> int:
        return position + epoch * self._epoch_size if len(self._starts) == 1 else position

    def _tally(self, place: int) -> _Tally:
        stage = bisect.bisect(self._starts, place) - 1
        return _advanced(self._tallies[stage], self._shares[stage], place - self._starts[stage])


def _forks(low: int, high: int) -> Iterator[tuple[int, int, int]]:
    """Each fork above the sources from `low` to `high`, parents first: its first source, its number, and its end."""
    if high - low > 1:
        middle = (low + high) // 2
        yield low, middle, high
        yield from _forks(low, middle)
        yield from _forks(middle, high)


def _left_shares(weights: Sequence[float]) -> list[int]:
    sums = [Fraction(0), *itertools.accumulate(map(Fraction, weights))]
    shares = [0] * len(weights)
    for low, fork, high in _forks(0, len(weights)):
        if total := sums[high] - sums[low]:
            shares[fork] = round(_ONE * (sums[fork] - sums[low]) / total)
    return shares


def _advanced(tally: _Tally, shares: Sequence[int], draws: int) -> _Tally:
    credits = list(tally.credits)
    reaching = [draws] + [0] * (len(shares) - 1)  # each subtree, at the number of its first source
    for low, fork, _ in _forks(0, len(shares)):
        left, credits[fork] = divmod(credits[fork] + reaching[low] * shares[fork], _ONE)
        reaching[fork] = reaching[low] - left
        reaching[low] = left
    return _Tally(credits, [before + more for before, more in zip(tally.drawn, reaching, strict=True)])


def _divided(
    places: Rows, low: int, high: int, shares: Sequence[int], credits: Sequence[int]
) -> Iterator[tuple[int, Rows]]:
    """Divide `places` among the sources from `low` to `high`."""
    if high - low == 1:
        yield low, places
    elif len(places):
        fork = (low + high) // 2
        # The product may overflow, which leaves its low bits right.
        owed = (credits[fork] + shares[fork] * np.arange(len(places), dtype=np.int64)) & (_ONE - 1)
        goes_left = owed >= _ONE - shares[fork]
        yield from _divided(places.compress(goes_left), low, fork, shares, credits)
        yield from _divided(places.compress(~goes_left), fork, high, shares, credits)
