"""The lanes of a `Stream`. Each reads some of the shards in sequence, and can start again from a small cursor."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from treadle.core.errors import DataError
from treadle.core.seeds import RngStream, derive, numpy_generator
from treadle.data.fetching.fetcher import NO_EXAMPLE, Counted, Fetcher
from treadle.data.fetching.retries import Retries

_CHUNK = 16  # records that are read under one seed, so that reading ahead does not change what `read` draws

CycleKey = tuple[int, int, int]  # a seed, an epoch, and a cycle: how often an endless stream has started over


class Record(NamedTuple):
    cycle: int
    shard: int  # its index in `Stream.shards`
    offset: int  # within the shard
    value: Any


class PendingBatch(NamedTuple):
    """A batch that is not yet transformed or collated: the arguments of `make_batch`."""

    records: Sequence[Record]
    seed: int
    epoch: int
    number: int


class Cursor(NamedTuple):
    """A lane's position. The lane shuffles one block of records at a time, so a few numbers say which are left.

    A shard's turn is its position among the lane's shards.
    """

    batches: int = 0
    blocks: int = 0
    spans: tuple[tuple[int, int, int], ...] = ()  # the current block's records, as runs of (turn, offset, count)
    taken: int = 0  # records, from the current block
    after: tuple[int, int] = (0, 0)  # the turn and the offset at which the next block starts


class Plan(NamedTuple):
    """How an epoch reads its shards, if a resume has changed them. Otherwise both follow from the seed."""

    lanes: Sequence[Sequence[int | None]] = ()  # each lane's shards in this cycle, with None for one that is gone
    numbers: Sequence[int] = ()  # by which each shard's draws are seeded, in place of its index


def shards_by_lane(shards: int, lanes: int, shuffle: bool, key: CycleKey) -> list[list[int]]:
    seed, epoch, cycle = key
    order = _order(shards, shuffle, derive(seed, RngStream.SHARD, epoch, cycle)[0])
    return [order[lane::lanes] for lane in range(lanes)]


def _order(size: int, shuffle: bool, seed: int) -> list[int]:
    return numpy_generator(seed).permutation(size).tolist() if shuffle and size > 1 else list(range(size))


class Lane:
    """Some of a Stream's shards, read in sequence through one shuffle buffer."""

    def __init__(self, fetcher: Fetcher, stream: Any, key: CycleKey, index: int, cursor: Cursor, plan: Plan) -> None:
        self.fetcher, self.key, self.cursor = fetcher, key, cursor
        self.stream = stream
        seed, self._epoch, cycle = key
        self._seed = derive(seed, RngStream.SHARD, self._epoch, cycle, 1 + index)[0]
        self._plan = plan
        lanes = plan.lanes or shards_by_lane(len(self.stream.shards), self.stream.lanes, self.stream.shuffle, key)
        self._shards: Sequence[int | None] = lanes[index]
        self._turns = {shard: turn for turn, shard in enumerate(self._shards)}
        self._ahead: collections.deque[Record] = collections.deque()  # read, but not yet in a block
        self._block: list[Record | None] = []  # the rest of the current block, in reverse. None is of a shard now gone
        self._seek()

    def take(self, count: int) -> list[Record]:
        """The next `count` records, or as many as are left."""
        taken: list[Record] = []
        while len(taken) < count and (self._block or self._open_block(count)):
            more = min(count - len(taken), len(self._block))
            taken += filter(None, [self._block.pop() for _ in range(more)])
            self.cursor = self.cursor._replace(taken=self.cursor.taken + more)
        if self.stream.shuffle:  # read the next block as this one empties, so that no batch waits for all of it
            self._fill(self.cursor.taken)
        return taken

    def take_run(self, size: int) -> list[Record | None]:
        """The rest of the block, up to the next multiple of `size`. None stands for a record of a shard now gone."""
        if not (self._block or self._open_block(size)):
            return []
        run = [self._block.pop() for _ in range(min(size - self.cursor.taken % size, len(self._block)))]
        self.cursor = self.cursor._replace(taken=self.cursor.taken + len(run))
        self._fill(self.cursor.taken)
        return run

    def pending_batch(self, records: Sequence[Record]) -> PendingBatch:
        """Number these records as the lane's next batch."""
        number = self.cursor.batches
        self.cursor = self.cursor._replace(batches=number + 1)
        return PendingBatch(records, self._seed, self._epoch, number)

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
        """Move to the cursor, opening only the shards that still have records to give."""
        cursor = self.cursor
        places = [(turn, offset) for turn, first, count in cursor.spans for offset in range(first, first + count)]
        left: dict[Any, Any] = {places[k]: None for k in self._block_order(len(places))[cursor.taken :]}
        turns = sorted({turn for turn, _ in left} | set(range(cursor.after[0], len(self._shards))))
        shards = [shard for turn in turns if (shard := self._shards[turn]) is not None]
        read = functools.partial(read_chunks, self.fetcher, self.stream, self.key, self._plan)
        self._chunks = itertools.chain.from_iterable(map(read, shards))
        if not cursor.blocks:
            return
        while self._fill(1) and (place := self._place(self._ahead[0])) < cursor.after:
            record = self._ahead.popleft()
            if place in left:
                left[place] = record
        missing = [place for place, record in left.items() if record is None]
        may_be_new_shard = bool(self._plan.lanes) and cursor.after[1] == 0  # which may be empty
        expects_more = cursor.after[0] < len(self._shards) and not may_be_new_shard
        if expects_more and not (self._ahead and self._place(self._ahead[0]) == cursor.after):
            missing.append(cursor.after)
        for turn, offset in missing:
            if (shard := self._shards[turn]) is not None:
                raise shard_changed(self.stream.shards[shard], offset)
        self._block = list(reversed(left.values()))

    def _fill(self, count: int) -> bool:
        """Read ahead until `count` records are waiting. Returns False if the shards end first."""
        while len(self._ahead) < count and (chunk := next(self._chunks, None)) is not None:
            self._ahead += chunk
        return len(self._ahead) >= count

    def _place(self, record: Record) -> tuple[int, int]:
        return self._turns[record.shard], record.offset

    def _block_order(self, size: int) -> list[int]:
        return _order(size, self.stream.shuffle, derive(self._seed, RngStream.ORDER, self.cursor.blocks)[0])


def read_chunks(fetcher: Fetcher, stream: Any, key: CycleKey, plan: Plan, shard: int) -> Iterator[list[Record]]:
    """A shard's records, a few at a time. This reseeds the global generators, and does not restore them.

    After a network or I/O error it opens the shard again, and passes over the chunks that it has given.
    """
    seed, epoch, cycle = key
    number = plan.numbers[shard] if plan.numbers else shard
    seed = derive(seed, RngStream.SHARD, epoch, cycle, 2**32 + number)[0]
    retries = Retries(_named(stream.shards[shard]))
    values = None
    first = given = 0
    while True:
        chunk: list[Record] = []
        fetcher.set_progress(NO_EXAMPLE - 1 - shard)  # shards count down from NO_EXAMPLE, as examples count up
        try:
            with fetcher.seeded(seed, epoch, first):
                values = iter(stream.read(stream.shards[shard])) if values is None else values
                for value in itertools.islice(values, _CHUNK):
                    chunk.append(Record(cycle, shard, first + len(chunk), value))
        except Exception as error:
            retries.wait_or_raise(error, first + len(chunk))
            values, first = None, 0
            continue
        fetcher.set_progress(NO_EXAMPLE)
        has_ended = len(chunk) < _CHUNK
        if has_ended and first + len(chunk) < retries.furthest:
            raise shard_changed(stream.shards[shard], first + len(chunk))
        if first == given:
            given += _CHUNK
            yield chunk
        if has_ended:
            return
        first += _CHUNK


def make_batch(fetcher: Fetcher, records: Sequence[Record], seed: int, epoch: int, number: int) -> Counted:
    """Transform and collate records. In errors, an example is named by its shard and its offset there."""
    stream = fetcher.dataset
    values = [record.value for record in records]
    keys: Sequence[Any] = [(stream.shards[record.shard], record.offset) for record in records]
    with fetcher.seeded(seed, epoch, number):
        if stream.transform is not None:
            values, keys = fetcher.read_each(stream.transform, values, keys)
        item = fetcher.collate(values, keys, number)
    fetcher.warn_of_new_generators()
    return item


def shard_changed(shard: Any, offset: int) -> DataError:
    return DataError(
        f"{_named(shard)} no longer has a record {offset}, which the saved position needs. Restore the shard, and "
        "make `read` give the same records each time."
    )


def describe_progress(shards: Sequence[Any], progress: int) -> str:
    if progress < NO_EXAMPLE:
        return f"reading {_named(shards[NO_EXAMPLE - 1 - progress])}"
    return "making a batch" if progress == NO_EXAMPLE else f"in transform, on example {progress} of a batch"


def _named(shard: Any) -> str:
    return f"shard {str(shard)[:200]}"
