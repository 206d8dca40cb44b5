"""Sharding among ranks the data that has an order of its own, and may or may not already be sharded."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from treadle.core.digests import digest
from treadle.core.errors import DataError, note
from treadle.data.encoding import Encoding
from treadle.data.fetching.fetcher import NOTHING, Batches, Counted
from treadle.data.readers.order import generators_of
from treadle.data.readers.replay import sample_of
from treadle.data.sources.source import OF_RANKS, PER_RANK, BatchSource, rank_count_changed
from treadle.distributed.communicator import Communicator

_LONGEST_COMMON = 1000  # batches. Ranks that agree for longer, and then differ, were meant to have the same data


class ShardedIterableSource(BatchSource):
    """Data with an order of its own, which may or may not already be sharded by rank.

    While all ranks get the same batches, each keeps its share of them. Once they differ, each uses all that it reads.
    """

    def __init__(self, source: BatchSource, communicator: Communicator) -> None:
        super().__init__(source.data, source.name)
        self.inner = type(source)(source.data, source.name, may_be_empty=True)  # another rank may have the batches
        self.communicator = communicator
        self._lengths_differ = len(set(communicator.all_gather_object(self.inner.length))) > 1
        self.length = None if self._lengths_differ else self.inner.length
        self._is_presharded: bool | None = None  # unknown until the first batch
        self._number = 0  # of the next batch, counted over all ranks
        self._local_taken = 0
        self._common: int | None = None  # the batches that were divided before the ranks went back, if they did
        self._reopen: Callable[[int], None]  # the present epoch, at a batch
        self._is_open = self._local_ended = self._has_local_position = self._has_noted = False

    @property
    def is_open(self) -> bool:
        return self._is_open

    @property
    def encoding(self) -> Encoding | None:
        return self.inner.encoding

    @property
    def epoch_length(self) -> int | None:
        return None if self.length is None else self.inner.epoch_length

    @property
    def replay_remedy(self) -> str | None:
        return self.inner.replay_remedy

    def prepare_for_saves(self) -> None:
        self.inner.prepare_for_saves()

    def seed_or(self, default: int) -> int:
        return self.inner.seed_or(default)

    def describe(self) -> dict[str, Any]:
        """Rank 0's description, and a hash of each entry in which the ranks differ. All ranks must call this."""
        first, *others = self.communicator.all_gather_object(self.inner.describe())
        suffix = f"{OF_RANKS}{self.communicator.world_size}"  # so that it is compared only on as many ranks
        entries = {name: [each.get(name) for each in others] for name in first if name != "seed"}
        differing = {name: values for name, values in entries.items() if set(values) != {first[name]}}
        return dict(first) | {name + suffix: digest(values)[:6].hex() for name, values in differing.items()}

    def open(self, seed: int, epoch: int, start: int = 0, *, ahead: int = 0, pin: bool = False) -> None:
        self._is_open = True
        self._number = start
        if not start:
            self._local_taken, self._local_ended = 0, False
            if self._common is not None:  # every epoch finds the difference anew, as it would after a resume
                self._is_presharded, self._common = False, None
        elif self._is_presharded and not self._has_local_position:
            raise rank_count_changed(self.name)
        self._reopen = functools.partial(self.inner.open, seed, epoch, ahead=ahead, pin=pin)
        if not self._local_ended:
            self._reopen(self._local_taken if self._is_presharded else start)

    def take(self, count: int) -> tuple[list[Counted], bool]:
        local = self._detect_sharding() if self._is_presharded is None else []
        window, ended = self._take_own(local, count) if self._is_presharded else self._take_share(local, count)
        self._number += len(window)
        self._has_local_position = False
        if ended:
            self.close()
            if not self._number:
                raise DataError(self.inner.why_empty())
        return window, ended

    def bookmark(self) -> Callable[[], None]:
        """Unlike `state_dict`, this needs no exchange among the ranks, so it can be made before every step."""
        if not (self._is_presharded and self._is_open):
            return super().bookmark()
        inner, place = self.inner.bookmark(), (self._local_taken, self._local_ended, self._common)

        def go_back() -> None:
            inner()
            self._local_taken, self._local_ended, self._common = place
            self._is_open, self._has_local_position = False, True

        return go_back

    def epoch(self, seed: int, *, pin: bool = False) -> Batches:
        generators = generators_of(self.data, *self.inner.samplers)
        return self._whole_epoch(seed, pin, self.communicator.world_size, generators)

    def close(self) -> None:
        self.inner.close()
        self._is_open = False

    def state_dict(self) -> dict[str, Any]:
        is_between_epochs = not self._is_open and not self._has_local_position
        if self._is_presharded is False and self._is_open:
            return self.inner.state_dict() | {"divided_among": self.communicator.world_size}
        if not self._is_presharded or (is_between_epochs and self.inner.survives_failure):
            return self.inner.state_dict()
        local = {"taken": self._local_taken, "ended": self._local_ended, "state": self.inner.state_dict()}
        if self._common is not None:
            local["common"] = self._common
        return {PER_RANK: self.communicator.all_gather_object(local)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if PER_RANK in state:
            if len(state[PER_RANK]) != self.communicator.world_size:
                raise rank_count_changed(self.name)
            local = state[PER_RANK][self.communicator.rank]
            self._local_taken, self._local_ended, state = local["taken"], local["ended"], local["state"]
            self._common = local.get("common")
            self._is_presharded = self._has_local_position = True
            self.length = None
        elif state.get("divided_among") == self.communicator.world_size:  # so a difference is not due to other ranks
            self._is_presharded = False
        self.inner.load_state_dict(state)

    def _detect_sharding(self) -> list[Counted]:
        """Read the first batch, compare it across ranks, and return it."""
        first = self._take_local(1)
        differs = self._lengths_differ or len(set(self.communicator.all_gather_object(digest(first)))) > 1
        if differs and self._number:
            raise rank_count_changed(self.name)
        self._is_presharded = False
        if differs:
            self._use_own_batches()
        return first

    def _take_own(self, local: list[Counted], count: int) -> tuple[list[Counted], bool]:
        """A window of each rank's own batches, which begins with those in `local`."""
        share = self.communicator.share
        wanted = max(count // share.world_size, 1)
        while len(local) < wanted and not self._local_ended:
            numbers = itertools.count(self._local_taken)
            taken = zip(numbers, self._take_local(wanted - len(local)), strict=False)
            local += [item for number, item in taken if number >= (self._common or 0) or not share.has(number)]
        sizes, ends = zip(*self.communicator.all_gather(len(local), self._local_ended), strict=True)
        local += [NOTHING] * (int(max(sizes)) - len(local))
        return [item if rank == share.rank else NOTHING for item in local for rank in range(share.world_size)], all(
            ends
        )

    def _take_share(self, local: list[Counted], count: int) -> tuple[list[Counted], bool]:
        """This rank's share of a window that all ranks read. It leaves out only what the others have too."""
        local += self._take_local(count - len(local))
        hashes, ends = zip(*self.communicator.all_gather(_hash(local), self._local_ended), strict=True)
        if len(set(hashes)) > 1:
            return self._after_difference(local, count)
        share = self.communicator.share
        return [item if share.has(number) else NOTHING for number, item in enumerate(local, self._number)], all(ends)

    def _after_difference(self, local: list[Counted], count: int) -> tuple[list[Counted], bool]:
        """The ranks only began alike. Go back for the batches that each has left to the others, if the data can."""
        hashes = self.communicator.all_gather_object([_hash([item]) for item in local])
        only_ends_sooner = all(len(set(at_place)) == 1 for at_place in zip(*hashes, strict=False))
        if only_ends_sooner or self._number > _LONGEST_COMMON:
            raise DataError(
                f"{self.name} began with the same batches on all ranks, so it was divided among them, but it "
                f"{'ends sooner' if only_ends_sooner else 'goes on with other batches'} on one. Give all ranks the "
                "same data, with the same random draws, or each different data."
            )
        self._use_own_batches()
        if self._can_go_back:
            self._common, self._local_taken, self._local_ended = self._number, 0, False
            self._reopen(0)
            return self._take_own([], count)
        if self._number and self.communicator.rank == 0:
            note(f"Its first {self._number} batches were the same on all ranks, and were used only once in this epoch.")
        self._local_taken = self._number + len(local)
        return self._take_own(local, count)  # so this one step has more batches

    @property
    def _can_go_back(self) -> bool:
        return self.inner.survives_failure and not isinstance(self.data, Iterator)

    def _use_own_batches(self) -> None:
        if self.communicator.rank == 0 and not self._has_noted:
            note(f"{self.name} gives each rank other batches, so each uses all of its own.")
        self._is_presharded = self._has_noted = True
        self.length = None

    def _take_local(self, count: int) -> list[Counted]:
        if self._local_ended or not count:
            return []
        window, self._local_ended = self.inner.take(count)
        self._local_taken += len(window)
        return window


def _hash(batches: list[Counted]) -> int:
    """A hash of a sample of each batch, small enough to be sent as a float."""
    return int.from_bytes(digest([(sample_of(batch) or batch, examples) for batch, examples in batches])[:6])
