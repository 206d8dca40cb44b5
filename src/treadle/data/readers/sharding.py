"""Finding out whether an `IterableDataset` shards itself, by comparing the examples that it gives each worker."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

from torch.utils.data import ChainDataset, get_worker_info

from treadle.core.errors import note, warn
from treadle.core.seeds import RngStream
from treadle.data.fetching.fetcher import NO_EXAMPLE
from treadle.data.fetching.snapshot import plain_values, snapshot
from treadle.data.workers.child import WorkerInfo, WorkerState
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pickling import dumps
from treadle.data.workers.pool import Pool

Start = Callable[[WorkerState, int], Iterator[Any]]  # opens a worker's iterator, and gives its examples

_MOST_EXAMPLES, _MOST_BYTES = 1000, 2**24  # of each worker, to compare
_FURTHER_BY_ID = 10  # times as many, if the dataset goes by the worker's id
_EXAMPLES = 1  # the index under which a worker keeps the examples that are being compared


@dataclass
class ShardingProbe:
    """Decides how many workers read a dataset: all, or one. It leaves in the pool only workers that can read on."""

    manager: WorkerManager
    pool: Pool
    seed: int
    epoch: int
    batch_size: int
    start: Start
    has_compared: bool = False

    def detect(self) -> int:
        """A dataset shards itself if it can tell its workers apart, and gives them different examples."""
        self.pool.shrink()
        if isinstance(self.manager.fetcher.dataset, ChainDataset):  # some of whose parts may shard, and others not
            return self._one("its parts need not all shard themselves")
        has_init_fn = self.manager.options.worker_init_fn is not None
        asked, hashes = self._open(range(1), may_read_alone=not has_init_fn)
        if not (asked or has_init_fn):  # so every worker would do the same
            return self._one("it does not begin by asking get_worker_info() which worker it is in")
        return self._compare(asked, hashes)

    def compare_all(self, asked: set[str]) -> int:
        """The same for a dataset that is already known to read these attributes of `get_worker_info()`."""
        self.pool.shrink()
        count = self._compare(asked, set())
        self.pool.shrink()
        return count

    def _compare(self, asked: set[str], hashes: set[bytes]) -> int:
        """Start the other workers, and read on until two differ, all have ended, or a limit is reached."""
        self.has_compared = True
        workers = self.manager.count
        more_asked, more_hashes = self._open(range(len(self.pool.workers), workers))
        asked, hashes = asked | more_asked, hashes | more_hashes
        if len(hashes) > 1:
            return self._all(asked)
        if self._copies_differ():
            asked |= {"id"}  # which worker_init_fn is given
        examples, size, has_ended = 1, 0, False
        while len(hashes) == 1 and not has_ended and not _is_enough(examples, size, asked):
            for worker in self.pool.workers:
                worker.send(describe, _read_on, self.seed, self.epoch, examples, self.batch_size)
            answers = [worker.receive() for worker in self.pool.workers]
            asked = asked.union(*(answer[0] for answer in answers))
            hashes = {answer[1] for answer in answers}
            _, _, more_examples, more_bytes = answers[0]
            examples += more_examples
            size += more_bytes
            has_ended = more_examples < self.batch_size
        self.pool.shrink()  # they have read past their first batch
        if len(hashes) > 1 or (goes_by_id_alone(asked) and not has_ended):  # one worker might get only its own share
            return self._all(asked)
        return self._one("all get the same examples" if has_ended else f"all begin with the same {examples:,} examples")

    def _copies_differ(self) -> bool:
        """Whether `worker_init_fn` has given the workers' copies of the dataset other settings, such as a file each."""
        if self.manager.options.worker_init_fn is None:
            return False
        for worker in self.pool.workers:
            worker.send(describe, _settings)
        first, *others = [worker.receive() for worker in self.pool.workers]
        return any(each != first for each in others)

    def _open(self, indices: range, *, may_read_alone: bool = False) -> tuple[set[str], set[bytes]]:
        """Start these workers. Returns what the dataset asked of them, and the hashes of their first examples."""
        self.manager.resize(self.pool, indices.stop, self.seed, self.epoch, reported_count=self.manager.count)
        for index in indices:
            self.pool[index].send(describe, _read_first, self.start, index, may_read_alone)
        answers = [self.pool[index].receive() for index in indices]
        return {name for asked, _ in answers for name in asked}, {first for _, first in answers}

    def _all(self, asked: set[str]) -> int:
        count = self.manager.count
        if "num_workers" not in asked:
            warn(
                "unsharded-iterable",
                "this IterableDataset tells its workers apart, so all of them read it, as in DataLoader. "
                "But it never asks get_worker_info() for num_workers. Unless it shares out its examples in another "
                f"way, each comes {count} times: then pass num_workers=1.",
            )
        return count

    def _one(self, reason: str) -> int:
        note(f"One worker reads this IterableDataset, not {self.manager.count}, as {reason}.")
        return 1


def asked_so_far() -> set[str]:
    """The attributes of `get_worker_info()` that have been read in this process."""
    info: Any = get_worker_info()
    return set(info.asked) if isinstance(info, WorkerInfo) else set()


def goes_by_id_alone(asked: set[str]) -> bool:
    """Whether a dataset knows which worker it is in, but not of how many. Alone, it would not make up for the rest."""
    return "id" in asked and "num_workers" not in asked


def describe(progress: int) -> str:
    return "making a batch" if progress == NO_EXAMPLE else f"reading example {progress} of the dataset"


def _is_enough(examples: int, size: int, asked: set[str]) -> bool:
    times = _FURTHER_BY_ID if goes_by_id_alone(asked) else 1
    return examples >= times * _MOST_EXAMPLES or size >= times * _MOST_BYTES


def _read_first(worker_state: WorkerState, start: Start, index: int, may_read_alone: bool) -> tuple[set[str], bytes]:
    examples = start(worker_state, index)
    worker_state.keep(_EXAMPLES, examples)
    info: Any = get_worker_info()
    if may_read_alone and not info.asked:  # the dataset may yet ask later in the epoch
        info.become_only_worker()
    return asked_so_far(), blake2b(_pickled(list(itertools.islice(examples, 1)))).digest()


def _settings(worker_state: WorkerState) -> dict[str, str]:
    return plain_values(snapshot({"dataset": worker_state.fetcher.dataset}))


def _read_on(worker_state: WorkerState, seed: int, epoch: int, done: int, count: int) -> tuple[Any, ...]:
    """Read more examples, under one seed in all workers. Returns what was asked, and their hash, number and size."""
    with worker_state.fetcher.seeded(seed, epoch, done, RngStream.SHARD):
        pickles = [_pickled(example) for example in itertools.islice(worker_state.iterators[_EXAMPLES], count)]
    joined = b"".join(pickles)
    return asked_so_far(), blake2b(joined).digest(), len(pickles), len(joined)


def _pickled(examples: Any) -> bytes:
    try:
        return dumps(examples)
    except Exception:  # examples that cannot be compared count as different
        return repr(get_worker_info()).encode()
