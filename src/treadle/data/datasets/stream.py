"""Shards that can only be read from start to end, as a dataset that shuffles and resumes exactly."""

import collections
import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from treadle.core import seeds
from treadle.core.errors import ConfigError, DataError, whole_number
from treadle.data.readers.fetch import NOWHERE, Counted, Fetcher, failed
from treadle.data.workers.child import WorkerInfo

_LANES = 8
_CHUNK = 16  # records that are read under one seed, so that reading ahead does not change what `read` draws

Lap = tuple[int, int, int]  # a seed, an epoch, and how many times an endless stream has gone round in it


class Stream(IterableDataset[Any]):
    """Examples from shards that are read in sequence, such as compressed files or archives.

    The shards are dealt into lanes, each with its own shuffle buffer, and batches come from the lanes in turn.
    Workers share out the lanes, so their number never changes a batch.

    Args:
        shards: Paths, URLs, or anything else that `read` understands.
        read: A function from a shard to an iterable of its records. It must give the same ones each time.
        shuffle: Whether to deal the shards in a new order each time, and to shuffle the records in each lane.
        buffer: The records that a lane shuffles together, and so holds in memory.
        endless: Whether to go round again and again, in one epoch that never ends.
        transform: A function from record to example. Decode here, so that buffers stay small and resuming is quick.
        lanes: The most workers that can share the work. By default 8 with `shuffle`, or else 1, which keeps the order.
    """

    def __init__(
        self,
        shards: Iterable[Any],
        read: Callable[[Any], Iterable[Any]],
        *,
        shuffle: bool = False,
        buffer: int = 1000,
        endless: bool = False,
        transform: Callable[[Any], Any] | None = None,
        lanes: int | None = None,
    ) -> None:
        if isinstance(shards, str | bytes | os.PathLike) or not isinstance(shards, Iterable):
            raise ConfigError(f'shards must be a list, such as sorted(Path("data").glob("*.tar")), but is {shards!r}.')
        # A folder is listed in an order of the file system's, and a set in one that changes with each process.
        is_unordered = isinstance(shards, set | frozenset | Iterator)
        self.shards = list(shards)
        if is_unordered and all(isinstance(shard, str | os.PathLike) for shard in self.shards):
            self.shards.sort(key=str)
        if not self.shards:
            raise ConfigError("shards is empty. Check the path or the pattern.")
        if not callable(read) or not (transform is None or callable(transform)):
            raise ConfigError(f"read and transform must be functions, but are {read!r} and {transform!r}.")
        if not isinstance(shuffle, bool):
            raise ConfigError(f"shuffle must be True or False, but is {shuffle!r}. The buffer's size is buffer=.")
        self.read, self.transform, self.shuffle, self.endless = read, transform, shuffle, endless
        self.buffer = whole_number("buffer", buffer)
        wanted = (_LANES if shuffle else 1) if lanes is None else whole_number("lanes", lanes)
        self.lanes = min(wanted, len(self.shards))
        self._passes = 0

    def __iter__(self) -> Iterator[Any]:
        """The examples one by one, for use without a Loader. That cannot resume."""
        info = get_worker_info()
        if info is None or isinstance(info, WorkerInfo):
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        else:  # a stock DataLoader's workers must agree, and persistent ones keep their seed
            self._passes += 1
            seed = (info.seed - info.id + self._passes) % 2**64
        fetcher = Fetcher(self, False, _unchanged)
        mine = range(self.lanes)[info.id :: info.num_workers] if info else range(self.lanes)
        for lap in itertools.count() if self.endless and mine else range(1):
            lanes = collections.deque(Lane(fetcher, (seed, 0, lap), lane, Cursor()) for lane in mine)
            is_empty = True
            while lanes:
                with seeds.preserved_generators():
                    records = lanes[0].take(1)
                    examples = lanes[0].batch(records)[:1] if records else ()
                yield from examples
                is_empty = is_empty and not records
                lanes.rotate(-1) if records else lanes.popleft()
            if is_empty and len(mine) == self.lanes:
                return

    def _once_in_order(self) -> Self:
        twin = copy.copy(self)
        twin.shuffle, twin.endless, twin.lanes = False, False, 1
        return twin


def is_stream(dataset: Any) -> bool:
    """Whether a dataset is a Stream that is still read as one."""
    return isinstance(dataset, Stream) and type(dataset).__iter__ is Stream.__iter__


class Record(NamedTuple):
    lap: int
    shard: int  # its index in `Stream.shards`
    offset: int
    value: Any


class Unmade(NamedTuple):
    """A batch as its records, with the key that it is to be made under."""

    records: Sequence[Record]
    seed: int
    epoch: int
    number: int


class Cursor(NamedTuple):
    """How far a lane has come. It shuffles one block of records at a time, so a few numbers say which are left."""

    batches: int = 0
    blocks: int = 0
    spans: tuple[tuple[int, int, int], ...] = ()  # of the open block: a shard's turn in the lane, an offset, a count
    taken: int = 0  # from the open block
    after: tuple[int, int] = (0, 0)  # the turn and the offset at which the next block starts


class Lane:
    """Some of a Stream's shards, read in sequence through one shuffle buffer."""

    def __init__(self, fetcher: Fetcher, lap: Lap, lane: int, cursor: Cursor) -> None:
        self.fetcher, self.stream, self.lap, self.cursor = fetcher, fetcher.dataset, lap, cursor
        seed, epoch, laps = lap
        self._seed = seeds.derive(seed, seeds.RngStream.SHARD, epoch, laps, 1 + lane)[0]
        order = self._order(len(self.stream.shards), seeds.derive(seed, seeds.RngStream.SHARD, epoch, laps)[0])
        self._shards = order[lane :: self.stream.lanes]
        self._turns = {shard: turn for turn, shard in enumerate(self._shards)}
        self._ahead: collections.deque[Record] = collections.deque()
        self._block: list[Record] = []  # what is left of it, last first
        self._seek()

    def take(self, count: int) -> list[Record]:
        """The next `count` records, or as many as are left."""
        taken: list[Record] = []
        while len(taken) < count and (self._block or self._open_block(count)):
            more = min(count - len(taken), len(self._block))
            taken += [self._block.pop() for _ in range(more)]
            self.cursor = self.cursor._replace(taken=self.cursor.taken + more)
        if self.stream.shuffle:  # the next block fills as this one empties, so that no batch waits for all of it
            self._fill(self.cursor.taken)
        return taken

    def batch(self, records: Sequence[Record]) -> Counted:
        """The lane's next batch, made of these records."""
        return batch_of(self.fetcher, *self.unmade(records))

    def unmade(self, records: Sequence[Record]) -> Unmade:
        number = self.cursor.batches
        self.cursor = self.cursor._replace(batches=number + 1)
        return Unmade(records, self._seed, self.lap[1], number)

    def _open_block(self, count: int) -> bool:
        size = self.stream.buffer if self.stream.shuffle else count
        self._fill(size + 1)  # one more shows whether the last shard is finished
        block = [self._ahead.popleft() for _ in range(min(size, len(self._ahead)))]
        runs = [list(run) for _, run in itertools.groupby(block, key=lambda record: record.shard)]
        spans = tuple((*self._place(run[0]), len(run)) for run in runs)
        after = self._place(self._ahead[0]) if self._ahead else (len(self._shards), 0)
        self.cursor = Cursor(self.cursor.batches, self.cursor.blocks + 1, spans, 0, after)
        self._block = [block[position] for position in reversed(self._block_order(len(block)))]
        return bool(block)

    def _seek(self) -> None:
        """Read again those shards, and only those, in which the cursor has records left."""
        cursor = self.cursor
        places = [(turn, offset) for turn, first, count in cursor.spans for offset in range(first, first + count)]
        left: dict[tuple[int, int], Any] = dict.fromkeys(
            places[k] for k in self._block_order(len(places))[cursor.taken :]
        )
        turns = sorted({turn for turn, _ in left} | set(range(cursor.after[0], len(self._shards))))
        self._chunks = itertools.chain.from_iterable(chunks(self.fetcher, self.lap, self._shards[k]) for k in turns)
        if not cursor.blocks:
            return
        while self._fill(1) and (place := self._place(self._ahead[0])) < cursor.after:
            record = self._ahead.popleft()
            if place in left:
                left[place] = record
        missing = [place for place, record in left.items() if record is None]
        if cursor.after[0] < len(self._shards) and not (self._ahead and self._place(self._ahead[0]) == cursor.after):
            missing.append(cursor.after)
        if missing:
            raise changed(self.stream.shards[self._shards[missing[0][0]]], missing[0][1])
        self._block = list(reversed(left.values()))

    def _fill(self, count: int) -> bool:
        """Read until `count` records are at hand. Returns whether there were so many."""
        while len(self._ahead) < count and (chunk := next(self._chunks, None)) is not None:
            self._ahead += chunk
        return len(self._ahead) >= count

    def _place(self, record: Record) -> tuple[int, int]:
        return self._turns[record.shard], record.offset

    def _block_order(self, size: int) -> list[int]:
        return self._order(size, seeds.derive(self._seed, seeds.RngStream.ORDER, self.cursor.blocks)[0])

    def _order(self, size: int, seed: int) -> list[int]:
        if not self.stream.shuffle or size < 2:
            return list(range(size))
        return np.random.RandomState(divmod(seed, 2**32)).permutation(size).tolist()  # type: ignore[no-any-return]


def chunks(fetcher: Fetcher, lap: Lap, shard: int) -> Iterator[list[Record]]:
    """A shard's records, a few at a time. The global generators are the caller's to preserve."""
    stream, (seed, epoch, laps), values = fetcher.dataset, lap, None
    seed = seeds.derive(seed, seeds.RngStream.SHARD, epoch, laps, 2**32 + shard)[0]
    for first in itertools.count(0, _CHUNK):
        chunk, fetcher.place[0] = list[Record](), shard_place(shard)
        try:
            with fetcher.seeded(seed, epoch, first):
                values = iter(stream.read(stream.shards[shard])) if values is None else values
                for value in itertools.islice(values, _CHUNK):
                    chunk.append(Record(laps, shard, first + len(chunk), value))
        except Exception as error:
            raise failed(f"reading record {first + len(chunk)} of {_named(stream.shards[shard])}", error) from error
        fetcher.place[0] = NOWHERE
        yield chunk
        if len(chunk) < _CHUNK:
            return


def batch_of(fetcher: Fetcher, records: Sequence[Record], seed: int, epoch: int, number: int) -> Counted:
    """Transform and collate records. An example's key is its shard and its offset there."""
    stream, values = fetcher.dataset, [record.value for record in records]
    keys: Sequence[Any] = [(stream.shards[record.shard], record.offset) for record in records]
    with fetcher.seeded(seed, epoch, number):
        if stream.transform is not None:
            values, keys = fetcher.read_each(stream.transform, values, keys)
        item = fetcher.batch_of(values, keys, number)
    fetcher.look_again()
    return item


def shard_place(number: int) -> int:
    """A shard as a `Fetcher.place` that is no example's, and back again."""
    return NOWHERE - 1 - number


def changed(shard: Any, offset: int) -> DataError:
    return DataError(
        f"{_named(shard)} no longer has a record {offset}, which the saved position needs. Restore the shard, and "
        "make `read` give the same records each time."
    )


def doing(shards: Sequence[Any], place: int) -> str:
    if place < NOWHERE:
        return f"reading {_named(shards[shard_place(place)])}"
    return "making a batch" if place == NOWHERE else f"in transform, on example {place} of a batch"


def _named(shard: Any) -> str:
    return f"shard {str(shard)[:200]}"


def _unchanged(example: Any) -> Any:
    return example
