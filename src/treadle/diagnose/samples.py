"""Reading a bounded sample of a job's data, however large it is."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.core.batch import has_rows, map_tensors
from treadle.data.fetching.fetcher import Batches, is_something
from treadle.data.fetching.gather import whole_batches
from treadle.data.loader import Loader, pipeline_of
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader, is_indexed, relies_on_workers
from treadle.data.sources.factory import source_for
from treadle.data.sources.source import BatchSource

MOST_EXAMPLES = 2048

_MOST_FROM_ARRAYS = 65_536
_MOST_KEYS = 2**20  # of those that a sampler gives, to draw from


class Sample:
    """Reads a sample of one source, limited in examples and in seconds. A map-style dataset is sampled at random."""

    def __init__(self, source: BatchSource, seconds: float = 2.0) -> None:
        self.source, self.data, self.name = source, source.data, source.name
        self.seconds = seconds
        self.is_indexed = is_indexed(self.data)
        self._given = arguments_of(self.data) if can_clone(self.data) else {}
        self.keys: Sequence[Any] = self._keys() if self.is_indexed else ()  # of an epoch, or of its beginning
        is_arrays = self.is_indexed and whole_batches(self.data.dataset) is not None
        self.most = _MOST_FROM_ARRAYS if is_arrays else MOST_EXAMPLES  # examples to read

    def batches(self, *, size: int | None = None, seed: int = 0) -> Batches:
        """Batches as the job makes them, of `size` examples if the size can be chosen."""
        if not self.is_indexed:
            return self._limited(self._reader() if self._given else self.data, seed)
        if size is None and self._given["batch_sampler"] is not None:
            return self._limited(self._reader(), seed)
        size = size or self._given["batch_size"]
        return self.read(self.drawn(max(self.most, size)), size, seed=seed)

    def read(self, keys: Sequence[Any], size: int, *, seed: int = 0, **changes: Any) -> Batches:
        """Batches of these examples, in this order."""
        order = {"sampler": keys, "batch_size": size, "batch_sampler": None, "shuffle": False, "drop_last": False}
        return self._limited(self._reader(**order | changes), seed)

    def each(
        self, keys: Sequence[Any], function: Callable[[Any], Any], seed: int = 0, most: int | None = None
    ) -> list[Any]:
        """Apply `function` to the example of each key, or for data that has no keys, to its first examples."""
        if self.is_indexed:
            batches = self.read(keys, 32, seed=seed, collate_fn=_uncollated, batch_transform=None)
        else:
            batches = self.batches(seed=seed)
        with contextlib.closing(batches):
            examples = (example for batch, count in batches for example in rows_of(batch, count))
            return list(map(function, itertools.islice(examples, most)))

    def drawn(self, count: int) -> list[Any]:
        """The keys of up to `count` examples, at random."""
        positions = np.random.default_rng(0).choice(len(self.keys), min(count, len(self.keys)), replace=False)
        return [self.keys[position] for position in positions.tolist()]

    def _keys(self) -> Sequence[Any]:
        if self._given["sampler"] is None and self._given["batch_sampler"] is None:
            return range(len(self.data.dataset))
        return list(itertools.islice(pipeline_of(self._reader()).order.keys(self._given["seed"]), _MOST_KEYS))

    def _reader(self, **changes: Any) -> Loader:
        """A clone of the job's loader. It has no workers, unless the dataset may rely on a worker_init_fn."""
        workers = int(relies_on_workers(self.data))
        return clone_loader(
            self.data, num_workers=workers, persistent_workers=False, pin_memory=False, timeout=0, **changes
        )

    def _limited(self, data: Any, seed: int) -> Batches:
        source = source_for(data, self.name)
        examples, spent = 0, 0.0
        with contextlib.closing(source.epoch(source.seed_or(0) ^ seed)) as batches:
            asked = time.perf_counter()
            for item in filter(is_something, batches):
                examples += max(item[1], 1)
                spent += time.perf_counter() - asked
                yield item
                if examples >= self.most or spent > self.seconds:
                    return
                asked = time.perf_counter()


class _Examples(list[Any]):
    """A batch that is the list of its examples."""


def _uncollated(examples: Any) -> Any:
    return _Examples(examples) if type(examples) is list else examples  # __getitems__ may have collated them


def rows_of(batch: Any, count: int) -> Iterator[Any]:
    """Split a batch into its examples. It gives none unless every field has one row for each example."""
    if isinstance(batch, _Examples):
        yield from batch
    elif has_rows(batch, count):
        for row in range(count):
            yield map_tensors(lambda tensor: tensor[row], batch)  # noqa: B023
