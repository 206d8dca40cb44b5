"""Reading a `Stream`: its lanes give batches in turn, and what each has left over is gathered into more."""

import collections
import dataclasses
import enum
import functools
import itertools
import pickle
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import get_worker_info

from treadle.core.errors import note
from treadle.data.datasets import stream as streams
from treadle.data.datasets.stream import Cursor, Lane, Lap, Record, Stream, Unmade
from treadle.data.readers.fetch import NOTHING, Batches, Counted
from treadle.data.readers.indexed import Reader
from treadle.data.readers.order import Order
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable, dumps
from treadle.data.workers.pool import Pool

Tag = tuple[int, int, int]  # a record without its value


class Form(enum.Enum):
    """In which a lane is asked for its next records."""

    BATCH = enum.auto()
    UNMADE = enum.auto()  # as a batch that is likely another rank's, and so not worth transforming
    RECORDS = enum.auto()


@dataclass
class Progress:
    """How far an epoch has been consumed."""

    cursors: list[Cursor | None]  # for each lane, until it ends
    lap: int = 0
    loose: list[Tag] = field(default_factory=list)  # records that have left their lanes, and await a batch
    given: int = 0


class StreamReader(Reader):
    keeps_position = True

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._at = Progress([Cursor()] * stream.lanes)
        self._is_loaded = self._has_noted = False

    def state_dict(self) -> dict[str, Any]:
        at = self._at
        return vars(at) | {"cursors": [cursor and tuple(cursor) for cursor in at.cursors], "loose": list(at.loose)}

    def load_state_dict(self, state: Any) -> None:
        cursors = [cursor and Cursor(*cursor)._replace(after=tuple(cursor[-1])) for cursor in state["cursors"]]
        self._at = dataclasses.replace(Progress(**state), cursors=cursors, loose=[(*tag,) for tag in state["loose"]])
        self._is_loaded = True

    def read(self, order: Order, crew: WorkerManager, seed: int, epoch: int, start: int) -> tuple[None, Batches]:
        lanes = self.stream.lanes
        if not (self._is_loaded and start and start == self._at.given and len(self._at.cursors) == lanes):
            self._at = Progress([Cursor()] * lanes)
        self._is_loaded = False
        if crew.wanted != "auto" and crew.count > lanes and not self._has_noted:
            self._has_noted = True
            note(f"This Stream has work for {lanes} of the {crew.count} workers. Give it more shards or lanes.")
        batches = _Epoch(order, crew, seed, epoch, self._at).batches(start)
        return None, crew.tuned(batches, None, (lanes, "that is one for each of the Stream's lanes"))


class _Epoch:
    def __init__(self, order: Order, crew: WorkerManager, seed: int, epoch: int, at: Progress) -> None:
        self.stream, self.size, self.drop_last = order.dataset, order.batch_size or 1, order.drop_last
        self.crew, self.seed, self.epoch, self.at, self.share = crew, seed, epoch, at, order.share
        self.doing = functools.partial(streams.doing, self.stream.shards)
        self.held: dict[Tag, Record] = {}  # the loose records, but for those of an earlier process
        self.opened: set[int] = set()  # lanes that are at their cursor in the worker that has them
        self.found = True  # whether this lap has had a record

    def batches(self, start: int) -> Batches:
        """Workers hold nothing that `at` cannot restore, so their number can change between any two batches."""
        crew, at = self.crew, self.at
        with crew.pool() as pool:
            while True:
                count = crew.count
                try:
                    pool.drain()
                    self.opened.clear()
                    crew.staff(pool, min(count, self.stream.lanes), self.seed, self.epoch)
                    for item in self._laps(pool):
                        at.given += 1
                        if at.given > start:
                            yield item
                            crew.check_open(pool)
                        if crew.count != count:
                            break
                    else:
                        return
                except Unsendable as error:
                    crew.do_without(error)
                    pool.shrink()

    def _laps(self, pool: Pool) -> Batches:
        at = self.at
        while True:
            yield from self._from_lanes(pool)
            while len(at.loose) >= self.size:
                yield self._gathered(pool)
            if not (self.stream.endless and self.found):
                if at.loose and not self.drop_last:
                    yield self._gathered(pool)
                return
            at.lap, at.cursors, self.found = at.lap + 1, [Cursor()] * self.stream.lanes, False
            self.opened.clear()
            for lane in range(self.stream.lanes):  # the new lap first fills up what the last left over
                if 0 < len(at.loose) < self.size:
                    self._ask(pool, lane, self.size - len(at.loose), Form.RECORDS)
                    self._answer(pool, lane, self.size - len(at.loose))
            if len(at.loose) == self.size:
                yield self._gathered(pool)

    def _from_lanes(self, pool: Pool) -> Generator[Counted, None, None]:
        cursors = self.at.cursors
        behind = [(cursor.batches, lane) for lane, cursor in enumerate(cursors) if cursor is not None]
        if not behind:
            return
        turns = itertools.islice(itertools.cycle(range(len(cursors))), min(behind)[1], None)
        asked: collections.deque[int] = collections.deque()

        def ask(is_waiting: bool = False) -> None:
            while len(asked) < self.crew.depth(len(pool.workers)) and any(cursors):
                if cursors[lane := next(turns)] is not None:
                    # Whose batch it will be is a guess, as a lane that was asked before it may end.
                    is_own = self.share.has(self.at.given + len(asked) + is_waiting)
                    self._ask(pool, lane, self.size, Form.BATCH if is_own else Form.UNMADE)
                    asked.append(lane)

        ask()
        while asked:
            item = self._answer(pool, asked.popleft(), self.size)
            ask(item is not None)
            if item is not None:
                yield item

    def _ask(self, pool: Pool, lane: int, count: int, form: Form) -> None:
        cursor = None if lane in self.opened else self.at.cursors[lane]
        pool[lane].send(self.doing, _take, (self.seed, self.epoch, self.at.lap), lane, cursor, count, form)
        self.opened.add(lane)

    def _answer(self, pool: Pool, lane: int, count: int) -> Counted | None:
        item, records, cursor = pool[lane].receive()
        if isinstance(item, Unmade):
            item = streams.batch_of(self.crew.fetcher, *item) if self.share.has(self.at.given) else NOTHING
        elif item is not None and not self.share.has(self.at.given):
            item = NOTHING
        self.at.cursors[lane] = cursor if item or len(records) == count else None
        self.at.loose += [record[:3] for record in records]
        self.held |= {record[:3]: record for record in records if isinstance(record, Record)}
        self.found = self.found or bool(item or records)
        return item  # type: ignore[no-any-return]

    def _gathered(self, pool: Pool) -> Counted:
        at, tags = self.at, self.at.loose[: self.size]
        item, records = NOTHING, {tag: self.held.get(tag) for tag in tags}
        if self.share.has(at.given):
            pool[0].send(self.doing, _gather, self.seed, self.epoch, at.given, records)
            item = pool[0].receive()
        del at.loose[: self.size]
        self.held = {tag: self.held[tag] for tag in at.loose if tag in self.held}
        return item


def _take(desk: WorkerState, lap: Lap, number: int, cursor: Cursor | None, count: int, form: Form) -> tuple[Any, ...]:
    """A lane's next batch, or else its records, and its cursor after them."""
    desk.fetcher.announce(*lap[:2])
    if cursor is not None:
        desk.readers[number] = Lane(desk.fetcher, lap, number, cursor)
    lane = desk.readers[number]
    records = lane.take(count)
    if form is not Form.RECORDS and len(records) == count:
        is_left = form is Form.UNMADE and _can_be_sent(records)
        return lane.unmade(records) if is_left else lane.batch(records), [], lane.cursor
    # Those that cannot be sent, as a database's rows, are read again where they are needed.
    return None, records if _can_be_sent(records) else [record[:3] for record in records], lane.cursor


def _can_be_sent(records: list[Record]) -> bool:
    try:
        if get_worker_info() is not None:
            pickle.loads(dumps(records))
    except Exception:
        return False
    return True


def _gather(desk: WorkerState, seed: int, epoch: int, number: int, records: dict[Tag, Any]) -> Counted:
    """A batch of loose records. Those that are None could not be kept or sent, and are read again."""
    for lap, shard in {tag[:2] for tag, record in records.items() if record is None}:
        found = itertools.chain.from_iterable(streams.chunks(desk.fetcher, (seed, epoch, lap), shard))
        records |= {record[:3]: record for record in found if record[:3] in records}
    for (_, shard, offset), record in records.items():
        if record is None:
            raise streams.changed(desk.fetcher.dataset.shards[shard], offset)
    return streams.batch_of(desk.fetcher, list(records.values()), seed, epoch, number)
