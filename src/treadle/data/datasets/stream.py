"""`Stream`: a dataset of shards that can only be read from start to end, which still shuffles and resumes exactly."""

import collections
import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from torch.utils.data import IterableDataset, get_worker_info

from treadle.core.errors import ConfigError, whole_number
from treadle.core.seeds import draw_seed, preserved_generators
from treadle.data.fetching.fetcher import Fetcher
from treadle.data.fingerprint import file_names, paths_among
from treadle.data.readers.indexed import Reader
from treadle.data.readers.lanes import Cursor, Lane, Plan, make_batch
from treadle.data.readers.stream import StreamReader
from treadle.data.workers.child import WorkerInfo

_DEFAULT_LANES = 8


class Stream(IterableDataset[Any]):
    """Examples from shards that are read in sequence, such as compressed files or archives.

    The shards are divided among a fixed number of lanes, each with its own shuffle buffer, and batches come from the
    lanes in turn. Each worker reads whole lanes, so the number of workers never changes a batch.

    Args:
        shards: Paths, URLs, or anything else that `read` understands.
        read: A function from a shard to an iterable of its records. It must give the same ones each time.
            After a network or I/O error it is called again, a few times.
        shuffle: Whether to shuffle the shards, and the records in each lane, anew in each epoch.
        buffer: The size of each lane's shuffle buffer, in records.
        endless: Whether to repeat the data for ever, as one epoch that never ends.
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
        # The order of a folder's listing depends on the file system, and that of a set on the process.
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
        self.read, self.transform = read, transform
        self.shuffle, self.endless = shuffle, endless
        self.buffer = whole_number("buffer", buffer)
        if lanes is None:
            lanes = _DEFAULT_LANES if shuffle else 1
        self.lanes = min(whole_number("lanes", lanes), len(self.shards))
        self._passes = 0

    def __iter__(self) -> Iterator[Any]:
        """Yield the examples one by one, for use without a Loader. Read this way, a Stream cannot resume."""
        info = get_worker_info()
        if info is None or isinstance(info, WorkerInfo):
            seed = draw_seed()
        else:  # a DataLoader's workers must agree on the seed, and persistent ones keep theirs from epoch to epoch
            self._passes += 1
            seed = (info.seed - info.id + self._passes) % 2**64
        fetcher = Fetcher(self, batched=False, collate_fn=lambda example: example)
        own_lanes = range(self.lanes)[info.id :: info.num_workers] if info else range(self.lanes)
        for cycle in itertools.count() if self.endless and own_lanes else range(1):
            key = (seed, 0, cycle)
            lanes = collections.deque(Lane(fetcher, self, key, index, Cursor(), Plan()) for index in own_lanes)
            is_empty = True
            while lanes:
                lane = lanes.popleft()
                with preserved_generators():
                    if not (records := lane.take(1)):
                        continue
                    example, _ = make_batch(fetcher, *lane.pending_batch(records))
                yield example
                is_empty = False
                lanes.append(lane)
            if is_empty and len(own_lanes) == self.lanes:
                return

    def _loader_reader(self) -> Reader | None:
        return StreamReader(self.lanes) if is_stream(self) else None

    def _once_in_order(self) -> Self:
        ordered = copy.copy(self)
        if is_stream(self):
            ordered._put_in_order()
        return ordered

    def _put_in_order(self) -> None:
        self.shuffle = False
        self.endless = False
        self.lanes = 1

    def _shuffled(self) -> Self:
        if self.shuffle:
            return self
        shuffled = copy.copy(self)
        shuffled.shuffle = True
        return shuffled

    def _listed_files(self) -> list[str]:
        return paths_among(self.shards)

    def _fingerprint(self) -> dict[str, bytes]:
        order = (self.shuffle and self.buffer, self.lanes, self.endless)
        return {"shards": file_names(self._listed_files()) or b"%d" % len(self.shards), "order": repr(order).encode()}


def is_stream(dataset: Any) -> bool:
    """Whether `dataset` is a Stream whose `__iter__` has not been overridden."""
    return isinstance(dataset, Stream) and type(dataset).__iter__ is Stream.__iter__
