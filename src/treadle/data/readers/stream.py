"""The reader for a `Stream`. Its lanes give batches in turn, and their leftover records make up further batches."""

import collections
import enum
import functools
import itertools
import pickle
from dataclasses import dataclass, field
from typing import Any, Self

from torch.utils.data import get_worker_info

from treadle.core.errors import note
from treadle.data.fetching.fetcher import NOTHING, Batches, Counted, Fetcher
from treadle.data.readers.indexed import Epoch, Reader
from treadle.data.readers.lanes import (
    Cursor,
    CycleKey,
    Lane,
    PendingBatch,
    Plan,
    Record,
    describe_progress,
    make_batch,
    read_chunks,
    shard_changed,
)
from treadle.data.readers.order import Order
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable, dumps
from treadle.data.workers.pool import Pool

RecordId = tuple[int, int, int]  # a record without its value: its cycle, shard and offset


class Want(enum.Enum):
    """The form in which a lane is asked for its next records."""

    BATCH = enum.auto()
    PENDING_BATCH = enum.auto()  # not transformed or collated, as the batch is probably another rank's
    RECORDS = enum.auto()


@dataclass
class StreamPosition:
    """How much of an epoch the consumer has taken."""

    cursors: list[Cursor | None]  # one for each lane, or None once the lane has ended
    cycle: int = 0
    leftovers: list[RecordId] = field(default_factory=list)  # records from the ends of lanes, too few for a batch
    batches: int = 0
    plan: Plan = field(default_factory=Plan)

    def count_batch(self) -> None:
        self.batches += 1

    def move_lane(self, lane: int, cursor: Cursor | None, leftovers: list[RecordId]) -> None:
        """Put a lane at its new cursor, and keep the records that it read without filling a batch."""
        self.cursors[lane] = cursor
        self.leftovers += leftovers

    def drop_leftovers(self, count: int) -> None:
        del self.leftovers[:count]

    def start_next_cycle(self, lanes: int) -> None:
        self.cycle += 1
        self.cursors = [Cursor()] * lanes
        self.plan = self.plan._replace(lanes=())

    def state_dict(self) -> dict[str, Any]:
        cursors = [each and (each.batches, each.blocks, each.spans, each.taken, each.after) for each in self.cursors]
        state = {"cursors": cursors, "lap": self.cycle, "loose": list(self.leftovers), "given": self.batches}
        return state | {"plan": tuple(self.plan)} if self.plan.numbers else state

    @classmethod
    def loaded(cls, state: Any) -> Self:
        cursors = [each and Cursor(*each)._replace(after=tuple(each[-1])) for each in state["cursors"]]
        leftovers = [(*each,) for each in state["loose"]]
        return cls(cursors, state["lap"], leftovers, state["given"], Plan(*state.get("plan", ())))


class StreamReader(Reader):
    keeps_position = can_rewind = True

    def __init__(self, lanes: int) -> None:
        self._position = StreamPosition([Cursor()] * lanes)
        self._is_resuming = self._has_noted = False

    def state_dict(self) -> dict[str, Any]:
        return self._position.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._position = StreamPosition.loaded(state)
        self._is_resuming = True

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        lanes = order.dataset.lanes
        lanes_fit = len(self._position.cursors) == lanes or bool(self._position.plan.lanes)
        is_at_start = start > 0 and self._position.batches == start and lanes_fit
        if not (self._is_resuming and is_at_start):
            self._position = StreamPosition([Cursor()] * lanes)
        self._is_resuming = False
        if manager.requested != "auto" and manager.count > lanes and not self._has_noted:
            self._has_noted = True
            note(f"This Stream has work for {lanes} of the {manager.count} workers. Give it more shards or lanes.")
        batches = _Epoch(order, manager, seed, epoch, self._position).batches(start)
        return None, manager.tuned(batches, None, (lanes, "that is one for each of the Stream's lanes"))


@dataclass
class _Epoch:
    order: Order
    manager: WorkerManager
    seed: int
    epoch: int
    position: StreamPosition

    def __post_init__(self) -> None:
        self.stream = self.order.dataset
        self.batch_size = self.order.batch_size or 1
        self.describe = functools.partial(describe_progress, self.stream.shards)
        self.leftover_records: dict[RecordId, Record] = {}  # lacks those from before a resume, which are read again
        self.open_lanes: set[int] = set()  # those that their worker already has at the right cursor
        self.cycle_has_records = True

    def batches(self, start: int) -> Batches:
        """The batches from `start` on. `position` can restore any worker, so their count may change at any batch."""
        manager = self.manager
        with manager.pool() as pool:
            manager.end_stale_workers(pool, self.seed, self.epoch)
            while True:
                count = manager.count
                try:
                    pool.drain()
                    self.open_lanes.clear()
                    manager.resize(pool, min(count, self.stream.lanes), self.seed, self.epoch)
                    for item in self._cycles(pool):
                        self.position.count_batch()
                        if self.position.batches > start:
                            yield item
                            manager.check_open(pool)
                        if manager.count != count:
                            break
                    else:
                        return
                except Unsendable as error:
                    manager.fall_back_to_no_workers(error)
                    pool.shrink()

    def _cycles(self, pool: Pool) -> Batches:
        position = self.position
        while True:
            yield from self._from_lanes(pool)
            while len(position.leftovers) >= self.batch_size:
                yield self._from_leftovers(pool)
            if not (self.stream.endless and self.cycle_has_records):
                if position.leftovers and not self.order.drop_last:
                    yield self._from_leftovers(pool)
                return
            position.start_next_cycle(self.stream.lanes)
            self.cycle_has_records = False
            self.open_lanes.clear()
            for lane in range(self.stream.lanes):  # the new cycle first completes the last one's partial batch
                if position.leftovers and (missing := self.batch_size - len(position.leftovers)) > 0:
                    self._send(pool, lane, missing, Want.RECORDS)
                    self._receive(pool, lane, missing)
            if len(position.leftovers) == self.batch_size:
                yield self._from_leftovers(pool)

    def _from_lanes(self, pool: Pool) -> Batches:
        """Full batches from each lane in turn, starting with the lane that is furthest behind."""
        cursors = self.position.cursors
        unfinished = [(cursor.batches, lane) for lane, cursor in enumerate(cursors) if cursor is not None]
        if not unfinished:
            return
        turns = itertools.islice(itertools.cycle(range(len(cursors))), min(unfinished)[1], None)
        in_flight: collections.deque[int] = collections.deque()

        def prefetch(not_yet_yielded: int) -> None:
            while len(in_flight) < self.manager.prefetch_depth(len(pool.workers)) and any(cursors):
                if cursors[lane := next(turns)] is not None:
                    # The batch's number, and so its rank, is a guess: a lane that is in flight may turn out to end.
                    is_own = self.order.share.has(self.position.batches + not_yet_yielded + len(in_flight))
                    self._send(pool, lane, self.batch_size, Want.BATCH if is_own else Want.PENDING_BATCH)
                    in_flight.append(lane)

        prefetch(0)
        while in_flight:
            item = self._receive(pool, in_flight.popleft(), self.batch_size)
            prefetch(0 if item is None else 1)
            if item is not None:
                yield item

    def _send(self, pool: Pool, lane: int, count: int, want: Want) -> None:
        start = None if lane in self.open_lanes else (self.position.cursors[lane], self.position.plan)
        pool[lane].send(self.describe, _take, (self.seed, self.epoch, self.position.cycle), lane, start, count, want)
        self.open_lanes.add(lane)

    def _receive(self, pool: Pool, lane: int, count: int) -> Counted | None:
        """A lane's next batch. If it sent records instead, they join the leftovers and this returns None."""
        item, records, cursor = pool[lane].receive()
        if item is not None and not self.order.share.has(self.position.batches):
            item = NOTHING
        elif isinstance(item, PendingBatch):
            item = make_batch(self.manager.fetcher, *item)
        has_ended = not item and len(records) < count
        self.position.move_lane(lane, None if has_ended else cursor, [record[:3] for record in records])
        self.leftover_records |= {record[:3]: record for record in records if isinstance(record, Record)}
        self.cycle_has_records |= bool(item or records)
        return item  # type: ignore[no-any-return]

    def _from_leftovers(self, pool: Pool) -> Counted:
        leftovers = self.position.leftovers
        item = NOTHING
        if self.order.share.has(self.position.batches):
            records = {each: self.leftover_records.get(each) for each in leftovers[: self.batch_size]}
            number, plan = self.position.batches, self.position.plan
            pool[0].send(self.describe, _leftover_batch, self.seed, self.epoch, number, records, plan)
            item = pool[0].receive()
        for each in leftovers[: self.batch_size]:
            self.leftover_records.pop(each, None)
        self.position.drop_leftovers(self.batch_size)
        return item


def _take(
    worker: WorkerState, key: CycleKey, index: int, start: tuple[Cursor, Plan] | None, count: int, want: Want
) -> Any:
    """Read `count` records of a lane. Returns a batch of them or None, any that made no batch, and the new cursor."""
    worker.fetcher.set_epoch(*key[:2])
    if start is not None:
        worker.keep(index, Lane(worker.fetcher, worker.fetcher.dataset, key, index, *start))
    lane = worker.iterators[index]
    records = lane.take(count)
    if want is not Want.RECORDS and len(records) == count:
        pending = lane.pending_batch(records)
        stays_pending = want is Want.PENDING_BATCH and _can_be_sent(records)
        return pending if stays_pending else make_batch(worker.fetcher, *pending), [], lane.cursor
    # Records that cannot be pickled, such as a database's rows, go as ids and are read again where they are needed.
    return None, records if _can_be_sent(records) else [record[:3] for record in records], lane.cursor


def _can_be_sent(records: list[Record]) -> bool:
    try:
        if get_worker_info() is not None:
            pickle.loads(dumps(records))
    except Exception:
        return False
    return True


def _leftover_batch(
    worker: WorkerState, seed: int, epoch: int, number: int, records: dict[RecordId, Any], plan: Plan
) -> Counted:
    """Make a batch of leftover records. Those that are None could not be saved or sent, and are read again."""
    for cycle, shard in {record_id[:2] for record_id, record in records.items() if record is None}:
        chunks = read_chunks(worker.fetcher, worker.fetcher.dataset, (seed, epoch, cycle), plan, shard)
        found = itertools.chain.from_iterable(chunks)
        records |= {record[:3]: record for record in found if record[:3] in records}
    for (_, shard, offset), record in records.items():
        if record is None:
            raise shard_changed(worker.fetcher.dataset.shards[shard], offset)
    return make_batch(worker.fetcher, list(records.values()), seed, epoch, number)
