"""Reading an `IterableDataset`, which has an order of its own: each example once, whatever the workers.

A dataset that shards itself gets a reader in each worker, and their batches come in turn. Any other gets one reader.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, get_worker_info

from treadle.core.errors import note, warn
from treadle.core.seeds import RngStream
from treadle.data.readers.fetch import NOWHERE, Batches, Counted, Fetcher, failed
from treadle.data.readers.indexed import Reader
from treadle.data.readers.order import Order
from treadle.data.readers.resources import resources_of
from treadle.data.workers.child import WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import Unsendable, dumps
from treadle.data.workers.pool import Pool


@dataclass
class Place:
    """How far one reader has been consumed."""

    given: int = 0  # batches of this epoch
    ended: bool = False
    state: Any = None  # the dataset's own, if it has one and a worker holds it


class EpochSpec(NamedTuple):
    """What all readers of an epoch share."""

    seed: int
    epoch: int
    batch_size: int
    drop_last: bool
    sends_state: bool


class IterableReader(Reader):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.keeps_position = has_state(dataset) and not _forgets_its_buffer(dataset)
        self._places: list[Place] = []
        self._is_loaded = self._is_here = False
        self._readers = {0: 1, 1: 1}  # for each worker count, once it is known
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        places = [dict(vars(place)) for place in self._places]
        if self.keeps_position and self._is_here:
            places[0]["state"] = self.dataset.state_dict()
        return {"readers": places}

    def load_state_dict(self, state: Any) -> None:
        self._places, self._is_loaded, self._is_here = [Place(**place) for place in state["readers"]], True, False

    def read(self, order: Order, crew: WorkerManager, seed: int, epoch: int, start: int) -> tuple[None, Batches]:
        crew.settle_on_one("an IterableDataset's batches could depend on the count. Give a number for more")
        job = EpochSpec(seed, epoch, order.batch_size or 1, order.drop_last, False)
        return None, self._batches(crew, job, *self._beginning(start))

    def _beginning(self, start: int) -> tuple[list[Place], bool, int]:
        """Where the readers begin, if that is known; whether the dataset must be put there; the batches to replay."""
        places, is_loaded, self._is_loaded = self._places, self._is_loaded, False
        if is_loaded and start and places:
            if self.keeps_position and start == sum(place.given for place in places):
                return places, True, 0
            return [Place() for _ in places], False, start
        # Workers that were left in the middle of a pass have read ahead, so their state is given up.
        carries = self.keeps_position and not self._is_here and (is_loaded or all(place.ended for place in places))
        return [Place(state=place.state) for place in places] if carries else [], is_loaded, start

    def _batches(
        self, crew: WorkerManager, job: EpochSpec, places: list[Place], must_load: bool, replay: int
    ) -> Batches:
        given = 0
        while True:
            try:
                for item in self._pass(crew, job, [dataclasses.replace(place) for place in places], must_load):
                    given += 1
                    if given > replay:
                        yield item
                    else:
                        crew.fetcher.skipped.clear()
                return
            except Unsendable as error:
                crew.do_without(error)
                given, replay = 0, max(given, replay)

    def _pass(self, crew: WorkerManager, job: EpochSpec, places: list[Place], must_load: bool) -> Batches:
        with crew.pool(holds_state=self.keeps_position or crew.wanted == "auto") as pool:
            places = self._open(crew, pool, job, places, must_load)
            self._places, self._is_here = places, not pool.workers
            depth = -(-crew.depth(len(pool.workers)) // len(places))

            def ask(reader: int) -> None:
                while len(pool[reader].pending) < depth and not places[reader].ended:
                    pool[reader].send(_doing, _next)

            for reader in range(len(places)):
                ask(reader)
            while waiting := [reader for reader, place in enumerate(places) if not place.ended]:
                reader = min(waiting, key=lambda reader: places[reader].given)
                place = places[reader]
                item, place.ended, place.state = pool[reader].receive()
                ask(reader)
                if item is not None:
                    place.given += 1
                    yield item
                    crew.check_open(pool)

    def _open(
        self, crew: WorkerManager, pool: Pool, job: EpochSpec, places: list[Place], must_load: bool
    ) -> list[Place]:
        """Start the readers. A position that was saved fixes how many there are."""
        readers = len(places) or self._readers.get(crew.count)
        if crew.count and not self._has_warned:
            self._warn_of_generators(crew)
        if readers is None:
            readers, is_open = self._find_readers(crew, pool, job._replace(sends_state=self.keeps_position))
            self._readers[crew.count] = readers
            if is_open:
                return [Place() for _ in range(readers)]
        count = readers if crew.count or readers > 1 else 0
        if count != len(pool.workers) or not count:  # so these do not hold the last epoch's state
            pool.shrink()
            crew.staff(pool, count, job.seed, job.epoch)
            must_load = True
        places = places or [Place() for _ in range(readers)]
        job = job._replace(sends_state=self.keeps_position and count > 0)
        for reader, place in enumerate(places):
            pool[reader].send(_doing, _open, job, reader, place if must_load else Place(place.given))
        for reader in range(readers):
            pool[reader].receive()
        return places

    def _find_readers(self, crew: WorkerManager, pool: Pool, job: EpochSpec) -> tuple[int, bool]:
        """How many workers should read, and whether they are now at their first example.

        A dataset shards itself if it can tell its workers apart, and gives them different first examples.
        """
        count, asked, firsts = crew.count, set[str](), set[bytes]()
        pool.shrink()
        if not isinstance(self.dataset, ChainDataset):  # whose parts may not all do alike
            for workers in (range(1), range(1, count)):
                crew.staff(pool, workers.stop, job.seed, job.epoch, told=count)
                for reader in workers:
                    pool[reader].send(_doing, _probe, job, reader, not (reader or crew.options.worker_init_fn))
                for questions, first in [pool[reader].receive() for reader in workers]:
                    asked |= questions
                    firsts.add(first)
                if not (asked or crew.options.worker_init_fn):  # so every worker would do the same
                    break
        if len(firsts) > 1:
            if "num_workers" not in asked:
                warn(
                    "unsharded-iterable",
                    "this IterableDataset gives each worker other examples, so all of them read it, as in DataLoader. "
                    "But it never asks get_worker_info() for num_workers. Unless it shares out its examples in another "
                    f"way, each comes {count} times: then pass num_workers=1.",
                )
            return count, True
        note(f"One worker reads this IterableDataset, not {count}, as all begin with the same example.")
        if len(pool.workers) > 1:
            pool.shrink()
        return 1, bool(pool.workers)

    def _warn_of_generators(self, crew: WorkerManager) -> None:
        self._has_warned = True
        generators = resources_of({"dataset": self.dataset}).generators
        minds_epochs = self.keeps_position or hasattr(self.dataset, "set_epoch")
        if generators and not (minds_epochs or crew.options.persistent_workers or crew.wanted == "auto"):
            warn(
                "private-generator",
                f"{next(iter(generators))} is a generator of the dataset's own. Each epoch's workers get a new copy "
                "of it, so its draws repeat. Draw from the global generators, or pass persistent_workers=True.",
            )


class _Reader:
    """One pass over the dataset, in the process that reads it."""

    def __init__(self, fetcher: Fetcher, job: EpochSpec, reader: int, place: Place) -> None:
        self.fetcher, self.job, self.reader = fetcher, job, reader
        self.number, self.ended = place.given, place.ended
        if place.given:  # in the order in which the state came about, as `set_epoch` may rewind the dataset
            fetcher.announce(job.seed, job.epoch)
        if place.state is not None:
            fetcher.dataset.load_state_dict(place.state)
        fetcher.announce(job.seed, job.epoch, again=place.state is not None and not place.given)
        self._examples = self._read(self.number * job.batch_size)
        # Readers draw alike up to their first example, so those that shuffle before they shard agree.
        with fetcher.seeded(job.seed, job.epoch, 2, RngStream.ORDER):
            self.first = [] if place.given or place.ended else list(itertools.islice(self._examples, 1))

    def next(self) -> tuple[Counted | None, bool, Any]:
        """The next batch if there is one, whether the pass has ended, and the dataset's state."""
        fetcher, job, item = self.fetcher, self.job, None
        if not self.ended:
            with fetcher.seeded(job.seed, job.epoch, self.number, part=self.reader):
                examples = [*self.first, *itertools.islice(self._examples, job.batch_size - len(self.first))]
                self.first, self.ended, fetcher.place[0] = [], len(examples) < job.batch_size, NOWHERE
                if examples and not (self.ended and job.drop_last):
                    first = self.number * job.batch_size
                    item = fetcher.batch_of(examples, range(first, first + len(examples)), self.number)
            self.number += 1
            fetcher.look_again()
        return item, self.ended, fetcher.dataset.state_dict() if job.sends_state else None

    def _read(self, position: int) -> Iterator[Any]:
        place = self.fetcher.place
        place[0] = position
        try:
            for example in self.fetcher.dataset:
                yield example
                place[0] = position = position + 1
        except Exception as error:
            raise failed(f"reading example {position} of the dataset", error) from error


def has_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def _forgets_its_buffer(dataset: Any) -> bool:
    """Whether this is a shuffled stream of Hugging Face's, whose state leaves out the examples in its buffer."""
    if not type(dataset).__module__.startswith("datasets."):
        return False
    parts = [getattr(dataset, "_ex_iterable", None)]
    for part in parts:
        parts += filter(None, [getattr(part, "ex_iterable", None), *getattr(part, "ex_iterables", ())])
    return any(type(part).__name__.startswith("BufferShuffled") for part in parts)


def _open(desk: WorkerState, job: EpochSpec, reader: int, place: Place) -> None:
    desk.readers[0] = _Reader(desk.fetcher, job, reader, place)


def _probe(desk: WorkerState, job: EpochSpec, reader: int, alone_unless_asked: bool) -> tuple[set[str], bytes]:
    """Open a reader, and report what it asked of `get_worker_info` and a digest of its first example."""
    _open(desk, job, reader, Place())
    info: Any = get_worker_info()
    if alone_unless_asked and not info.asked:  # so it will read alone, should it ask later
        info.answers["num_workers"] = 1
    try:
        return set(info.asked), blake2b(dumps(desk.readers[0].first)).digest()
    except Exception:  # what cannot be compared counts as different
        return set(info.asked), str(reader).encode()


def _next(desk: WorkerState) -> Any:
    return desk.readers[0].next()


def _doing(place: int) -> str:
    return "making a batch" if place == NOWHERE else f"reading example {place} of the dataset"
