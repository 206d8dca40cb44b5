"""The order of a `Mix` of datasets that are read by index: the source and the row at each position."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from treadle.data.fetching.mixed import Picks
from treadle.data.readers.mix.laps import lap_rows, source_seed
from treadle.data.readers.mix.schedule import Schedule, Stages

_AT_ONCE = 16_384  # positions to work out at a time


@dataclass(frozen=True)
class MixOrder:
    """All that decides the order, apart from the seed. It is saved with a run, to carry its position over a change."""

    stages: Stages
    epoch_size: int  # the examples that an epoch gives, without any that drop_last leaves out
    lengths: Mapping[str, int]  # also of the sources that have been removed, which may come back
    offsets: Mapping[str, int] = field(default_factory=dict)  # the draws by which each is ahead of the schedule

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.stages, self.epoch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"stages": self.stages, "epoch_size": self.epoch_size, "lengths": self.lengths, "offsets": self.offsets}

    def drawn(self, epoch: int, position: int) -> dict[str, int]:
        """How many examples each source has given before a position."""
        scheduled = dict(zip(self._schedule.names, self._schedule.drawn(epoch, position), strict=True))
        return {name: scheduled.get(name, 0) + self.offsets.get(name, 0) for name in self.lengths}

    def after(self, earlier: "MixOrder | None", epoch: int, position: int) -> Self:
        """This order, shifted so that each source goes on from where `earlier` has it at a position."""
        if earlier is None or not (epoch or position):
            return self
        lengths = {**earlier.lengths, **self.lengths}
        drawn = earlier.drawn(epoch, position)
        for name, old in earlier.lengths.items():
            if old != lengths[name]:  # its rows are shuffled in another way now, so it begins its next lap
                drawn[name] = -(-drawn[name] // old) * lengths[name]
        scheduled = self.drawn(epoch, position)
        offsets = {name: drawn.get(name, 0) - scheduled.get(name, 0) for name in lengths}
        return type(self)(self.stages, self.epoch_size, lengths, offsets)

    def picks(self, seed: int, epoch: int, position: int, count: int) -> Picks:
        """The examples at `count` positions in a row."""
        names = self._schedule.names
        turns = self._schedule.turns(epoch, position, count)
        drawn = self.drawn(epoch, position)
        picks = Picks(names, turns, np.empty(count, np.int64))
        for source, places in picks.by_source():
            name = names[source]
            picks.rows[places] = lap_rows(source_seed(seed, name), self.lengths[name], drawn[name], len(places))
        return picks

    def batches(self, seed: int, epoch: int, position: int, batch_size: int) -> Iterator[Picks]:
        """The rest of an epoch."""
        block_size = batch_size * max(_AT_ONCE // batch_size, 1)
        for first in range(position, self.epoch_size, block_size):
            yield from self.picks(seed, epoch, first, min(block_size, self.epoch_size - first)).cut(batch_size)
