"""The feeds of a `Mix` that has Streams. Each gives one source's records, lap after lap, as many at a time as asked.

What a feed gives does not depend on how many are taken at a time, so it can go on under any weights and batch size.
"""

import collections
import functools
import itertools
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle.core.errors import DataError
from treadle.data.readers.changed_shards import new_indices, shard_names, with_new_shards
from treadle.data.readers.lanes import Cursor, CycleKey, Lane, Plan, describe_progress
from treadle.data.readers.mix.laps import lap_rows
from treadle.data.readers.mix.replies import Reply, Requests
from treadle.data.readers.stream import StreamPosition
from treadle.data.workers.child import WorkerState
from treadle.data.workers.pickling import Unsendable, culprit, dumps

State = Mapping[str, Any]
Item = tuple[str, int | None, int, Any]  # a source, a shard or None, a row of it, and a Stream's record

_RUN = 64  # records that a lane gives in its turn. It is part of the order


class RowFeed:
    """The rows of a source that is read by index."""

    def __init__(self, name: str, length: int, seed: int, state: State | None) -> None:
        self._name = name
        self._length = length
        self._seed = seed
        self._drawn = 0
        if state is not None and "drawn" in state:
            next_lap = -(-state["drawn"] // state["length"])
            self._drawn = state["drawn"] if state["length"] == length else next_lap * length

    def take(self, count: int) -> list[Item]:
        rows = lap_rows(self._seed, self._length, self._drawn, count)
        self._drawn += count
        return [(self._name, None, row, None) for row in rows.tolist()]

    def state_dict(self) -> State:
        return {"drawn": self._drawn, "length": self._length}


class _LaneId(NamedTuple):
    """A lane of one source in one lap."""

    source: str
    number: int
    key: CycleKey
    slot: int  # under which its worker keeps it


class StreamFeed:
    """A Stream's records. Its lanes, which workers read, give a run of them in turn, and a lap ends when all have."""

    def __init__(self, mix: Any, name: str, seed: int, state: State | None, requests: Requests, ahead: int) -> None:
        self._name = name
        self._number = list(mix.sources).index(name)
        self._sources = len(mix.sources)
        self._stream = mix.sources[name]
        self._shards: State = {"count": len(self._stream.shards), "names": shard_names(self._stream.shards)}
        self._seed = seed
        self._requests = requests
        self._ahead = ahead  # how many calls of `take` to read ahead for
        self._run: list[Item | None] = []  # the rest of it. None is of a shard that is gone
        self._run_end = Cursor()
        self._turn = 0  # the lane that gives the present run, or the next
        self._begin(*self._place_in(state))

    def take(self, count: int) -> list[Item]:
        taken: list[Item] = []
        while len(taken) < count:
            if not self._run:
                self._next_run(count)
            missing = count - len(taken)
            taken += filter(None, self._run[:missing])
            del self._run[:missing]
            self._position.cursors[self._turn] = self._run_end._replace(taken=self._run_end.taken - len(self._run))
            if not self._run:
                self._turn = (self._turn + 1) % len(self._position.cursors)
        return taken

    def state_dict(self) -> State:
        return {"lanes": self._position.state_dict(), "turn": self._turn, "shards": self._shards}

    def _place_in(self, state: State | None) -> tuple[StreamPosition, int]:
        """The saved position and turn, among the shards that the Stream has now."""
        stream = self._stream
        if state is None or "lanes" not in state:
            return StreamPosition([Cursor()] * stream.lanes), 0
        position = StreamPosition.loaded(state["lanes"])
        moved: list[int | None] | None = list(range(len(stream.shards)))
        if state["shards"] != self._shards:
            moved = new_indices(state["shards"]["names"], self._shards["names"])
        elif len(position.cursors) == stream.lanes:
            return position, state["turn"]
        if moved is None:
            return StreamPosition([Cursor()] * stream.lanes, position.cycle + 1), 0
        return with_new_shards(position, moved, stream, self._seed, 0), state["turn"]

    def _begin(self, position: StreamPosition, turn: int) -> None:
        self._position = position
        self._turn = turn
        self._to_ask = itertools.islice(itertools.cycle(range(len(position.cursors))), turn, None)
        self._asked: collections.deque[tuple[int, Reply]] = collections.deque()
        self._open_lanes: set[int] = set()  # those that their worker already has

    def _next_run(self, count: int) -> None:
        if not self._receive_run(count):
            self._position.start_next_cycle(self._stream.lanes)
            self._begin(self._position, 0)
            if not self._receive_run(count):
                raise DataError(f"source {self._name!r} gave no records. Check its shards and its `read`.")

    def _receive_run(self, count: int) -> bool:
        """Take the run of the next lane that has one. Returns False if the lap has ended."""
        cursors = self._position.cursors
        workers = len(self._requests.pool.workers)
        depth = max(self._ahead * count // _RUN + 2, min(workers, len(cursors))) if workers else 1
        while any(cursors):
            while len(self._asked) < depth:
                if cursors[lane := next(self._to_ask)] is not None:
                    self._asked.append((lane, self._ask(lane)))
            lane, reply = self._asked.popleft()
            self._run, self._run_end = reply()
            if self._run:
                self._turn = lane
                return True
            cursors[lane] = None
        return False

    def _ask(self, index: int) -> Reply:
        position = self._position
        lane = _LaneId(self._name, index, (self._seed, 0, position.cycle), self._number + index * self._sources)
        start = None if index in self._open_lanes else (position.cursors[index], position.plan)
        self._open_lanes.add(index)
        describe = functools.partial(describe_progress, self._stream.shards)
        is_sent = bool(self._requests.pool.workers)
        return self._requests.send(self._number + index, describe, _read_run, lane, start, is_sent)


def _read_run(worker: WorkerState, lane: _LaneId, start: tuple[Cursor, Plan] | None, is_sent: bool) -> Any:
    """A lane's next run, and its cursor after that. Records that are sent are pickled once, for both of their trips."""
    if start is not None:
        stream = worker.fetcher.dataset.sources[lane.source]
        worker.keep(lane.slot, Lane(worker.fetcher, stream, lane.key, lane.number, *start))
    reader: Lane = worker.iterators[lane.slot]
    run: list[Item | None] = []
    for record in reader.take_run(_RUN):
        if record is None:
            run.append(None)
            continue
        try:
            value = dumps(record.value) if is_sent and type(record.value) is not str else record.value
        except Exception as error:
            return Unsendable(
                f"a Mix cannot pass {culprit(record.value, 'record')} of source {lane.source!r} between workers: "
                f"{error}\nMake `read` give text, bytes or other plain values, or use num_workers=0."
            )
        run.append((lane.source, record.shard, record.offset, value))
    return run, reader.cursor


def example_of(sources: Mapping[str, Any], was_sent: bool, item: Item) -> Any:
    name, shard, row, value = item
    source = sources[name]
    if shard is None:
        return source[row]
    if was_sent and type(value) is bytes:
        value = pickle.loads(value)
    return value if source.transform is None else source.transform(value)
