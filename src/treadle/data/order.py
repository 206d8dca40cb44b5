"""Which examples make up batch `k` of epoch `e`."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from treadle.core.seeds import Stream, derive, preserved_generators, reseed

Indices = Any  # an array of rows, a sampler's keys, or without batching one key


@dataclass(frozen=True)
class Order:
    """A Loader's arguments that decide the order."""

    dataset: Any
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    sampler: Any
    batch_sampler: Any

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        return self._batches_in(len(self.dataset if self.sampler is None else self.sampler))

    def batches(self, seed: int, epoch: int, start: int = 0) -> tuple[int, Iterator[Indices]]:
        """The number of batches in an epoch, and the indices of each from batch `start` on."""
        if self.batch_sampler is not None:
            with _seeded(self.batch_sampler, seed, epoch):
                batches = [list(batch) for batch in self.batch_sampler]
            return len(batches), iter(batches[start:])
        indices = self._indices(seed, epoch)
        count, size = self._batches_in(len(indices)), self.batch_size
        if size is None:
            return count, iter(indices[start:].tolist() if self.sampler is None else indices[start:])
        return count, (indices[k * size : (k + 1) * size] for k in range(start, count))

    def _indices(self, seed: int, epoch: int) -> Any:
        if self.sampler is not None:
            with _seeded(self.sampler, seed, epoch):
                return list(self.sampler)
        rows = np.arange(len(self.dataset), dtype=np.int64)
        if self.shuffle:
            # NumPy promises never to change what RandomState draws; torch.randperm has no such promise.
            np.random.RandomState(divmod(derive(seed, Stream.ORDER, epoch)[0], 2**32)).shuffle(rows)
        return rows

    def _batches_in(self, examples: int) -> int:
        size = self.batch_size or 1
        return examples // size if self.drop_last else -(-examples // size)


def samplers_within(sampler: Any) -> list[Any]:
    """A sampler and those that it wraps, as a `BatchSampler` wraps one."""
    return [] if sampler is None else [sampler, *samplers_within(getattr(sampler, "sampler", None))]


def generators_of(*holders: Any) -> list[torch.Generator]:
    """The private torch generators that samplers or loaders were given, each once."""
    found = (getattr(holder, "generator", None) for holder in holders)
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


@contextlib.contextmanager
def _seeded(sampler: Any, seed: int, epoch: int) -> Iterator[None]:
    """Make a user's sampler a function of the seed and the epoch, even if it has its own generator."""
    samplers = samplers_within(sampler)
    private = [(generator, generator.get_state()) for generator in generators_of(*samplers)]
    try:
        with preserved_generators():
            reseed(seed, Stream.ORDER, epoch)
            for generator, _ in private:
                generator.manual_seed(derive(generator.initial_seed(), Stream.ORDER, epoch)[0])
            for each in samplers:
                if hasattr(each, "set_epoch"):
                    each.set_epoch(epoch)
            yield
    finally:
        for generator, state in private:
            generator.set_state(state)
