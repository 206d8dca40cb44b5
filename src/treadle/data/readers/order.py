"""Which examples make up batch `k` of epoch `e`."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from treadle.core.seeds import RngStream, derive, preserved_generators, reseed
from treadle.data.samplers import Weighted
from treadle.distributed.communicator import ALL, Share

Indices = Any  # an array of rows, a sampler's keys, or without batching one key

_CONFIRMED = 64
_AT_ONCE = 4096  # items to list from a sampler that may never end


@dataclass(frozen=True)
class Order:
    """A Loader's arguments that decide the order."""

    dataset: Any
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    share: Share = ALL  # of the batches, which this process makes

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        return self._batches_in(len(self.dataset if self.sampler is None else self.sampler))

    def batches(self, seed: int, epoch: int, start: int = 0) -> tuple[int | None, Iterator[Indices]]:
        """The number of batches in an epoch, if it is known, and the indices of each from batch `start` on."""
        if self.batch_sampler is not None:
            batches, rest = _listed(self.batch_sampler, seed, epoch, list)
            self.share.confirm(batches[:_CONFIRMED])
            if rest is not None:
                return None, itertools.islice(itertools.chain(batches, rest), start, None)
            return len(batches), iter(batches[start:])
        indices, rest = (self._rows(seed, epoch), None) if self.sampler is None else _listed(self.sampler, seed, epoch)
        if self.sampler is not None:
            self.share.confirm(indices[:_CONFIRMED])
        if rest is not None:
            return None, itertools.islice(self._batched(itertools.chain(indices, rest)), start, None)
        count, size = self._batches_in(len(indices)), self.batch_size
        if size is None:
            return count, map(int, indices[start:]) if type(indices) is np.ndarray else iter(indices[start:])
        batches = (indices[k * size : (k + 1) * size] for k in range(start, count))
        if type(indices) is range:
            return count, (np.arange(rows.start, rows.stop, dtype=np.int64) for rows in batches)
        # A sampler's rows may be of another dataset, and a list is what gets checked.
        return count, map(np.ndarray.tolist, batches) if type(self.sampler) is Weighted else batches

    def _rows(self, seed: int, epoch: int) -> Any:
        if not self.shuffle:
            return range(len(self.dataset))
        rows = np.arange(len(self.dataset), dtype=np.int64)
        # NumPy promises never to change what RandomState draws; torch.randperm has no such promise.
        np.random.RandomState(divmod(derive(seed, RngStream.ORDER, epoch)[0], 2**32)).shuffle(rows)
        return rows

    def _batched(self, keys: Iterator[Any]) -> Iterator[Indices]:
        return keys if self.batch_size is None else iter(BatchSampler(keys, self.batch_size, self.drop_last))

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


def _listed(
    sampler: Any, seed: int, epoch: int, copy: Callable[[Any], Any] | None = None
) -> tuple[Any, Iterator[Any] | None]:
    """An epoch of a sampler. If it goes on past its length or has none, its beginning, and the rest as it comes."""
    with _seeded(sampler, seed, epoch):
        for each in samplers_within(sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        if type(sampler) is Weighted:
            return sampler._draw(), None
        items = iter(sampler) if copy is None else map(copy, sampler)
        most = len(sampler) + 1 if _has_length(sampler) else _AT_ONCE
        first = list(itertools.islice(items, most))

    def rest() -> Iterator[Any]:
        for part in itertools.count(1):
            with _seeded(sampler, seed, epoch, part):
                more = list(itertools.islice(items, _AT_ONCE))
            yield from more
            if len(more) < _AT_ONCE:
                return

    return first, rest() if len(first) == most else None


def _has_length(sampler: Any) -> bool:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sampler) < 2**32  # endless samplers are known to claim sys.maxsize
    return False


@contextlib.contextmanager
def _seeded(sampler: Any, seed: int, epoch: int, part: int = 0) -> Iterator[None]:
    """Make a user's sampler a function of the seed and the epoch, even if it has its own generator."""
    private = [(generator, generator.get_state()) for generator in generators_of(*samplers_within(sampler))]
    try:
        with preserved_generators():
            reseed(seed, RngStream.ORDER, epoch, 0, part)
            for generator, _ in private:
                generator.manual_seed(derive(generator.initial_seed(), RngStream.ORDER, epoch, 0, part)[0])
            yield
    finally:
        for generator, state in private:
            generator.set_state(state)
