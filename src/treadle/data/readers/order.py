"""The order of a map-style dataset: which examples make up each batch of each epoch."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from treadle.core.errors import note
from treadle.core.seeds import RngStream, derive, numpy_generator, preserved_generators, reseed
from treadle.data.fetching.fetcher import Indices, keys_of
from treadle.data.fetching.resources import restoring
from treadle.data.protocol import MOST_LISTED, ask, is_mix, length_of
from treadle.data.readers.mix.order import MixOrder
from treadle.data.readers.permutation import KeyedPermutation
from treadle.data.readers.sizes import EarlierSizes, ResizedBatches, examples_before
from treadle.data.samplers import Weighted, draw_weighted
from treadle.distributed.communicator import ALL, Share

_COMPARED = 64  # items at the start of an epoch that ranks compare, to see that their samplers agree
_AT_ONCE = 4096  # items to list at a time from a sampler that may never end


@dataclass(frozen=True)
class Order:
    """A Loader's arguments that decide the order."""

    dataset: Any
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    share: Share = ALL  # the batches that this rank loads
    earlier: EarlierSizes = ()  # of this epoch's first batches, if a resume has changed the batch size
    may_be_keyed: bool = True  # False while continuing a saved run that listed its indices, however many
    earlier_mix: MixOrder | None = None  # the order in which a Mix has been read so far

    @property
    def is_keyed(self) -> bool:
        """Whether the shuffle is computed position by position, as the indices are too many to list."""
        return self.shuffle and self.may_be_keyed and len(self.dataset) > MOST_LISTED

    def state_dict(self) -> dict[str, bool]:
        """What a saved position must say about its order."""
        return {"keyed": True} if self.is_keyed else {}

    def may_stay_keyed(self, state: Mapping[str, Any]) -> bool:
        """The value of `may_be_keyed` with which to continue from a saved position."""
        if "keyed" in state or not self.shuffle or len(self.dataset) <= MOST_LISTED:
            return True
        import psutil

        if 8 * len(self.dataset) <= psutil.virtual_memory().total:
            return False
        note(
            f"This position is in a shuffle that lists all {len(self.dataset):,} indices, which do not fit in this "
            "machine's memory. It continues in another order, so this epoch may repeat or miss examples."
        )
        return True

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)
        return self.batches_in(len(self.dataset if self.sampler is None else self.sampler))

    def batches(self, seed: int, epoch: int, start: int = 0) -> tuple[int | None, Iterator[Indices]]:
        """The number of batches in an epoch, if it is known, and the indices of each from batch `start` on."""
        if self.batch_sampler is not None:
            sampler = ResizedBatches(self.batch_sampler, lambda: self.earlier) if self.earlier else self.batch_sampler
            batches, rest = _listed(sampler, seed, epoch, list)
            self.share.confirm(batches[:_COMPARED])
            if rest is not None:
                return None, itertools.islice(itertools.chain(batches, rest), start, None)
            return len(batches), iter(batches[start:])
        first = examples_before(start, self.earlier, self.batch_size or 1)
        if (mix := self.of_mix(epoch, start)) is not None:
            picks = mix.batches(seed, epoch, first, self.batch_size or 1)
            count = start + self.batches_in(mix.epoch_size - first)
            return count, picks if self.batch_size else itertools.chain.from_iterable(picks)
        if self.sampler is None:
            indices = self._rows(seed, epoch)
        else:
            indices, rest = _listed(self.sampler, seed, epoch)
            self.share.confirm(indices[:_COMPARED])
            if rest is not None:
                return None, self._batched(itertools.islice(itertools.chain(indices, rest), first, None))
        count = start + self.batches_in(len(indices) - first)
        size = self.batch_size
        if size is None:
            return count, map(int, indices[start:]) if type(indices) is np.ndarray else iter(indices[start:])
        batches = (indices[first + k * size : first + (k + 1) * size] for k in range(count - start))
        if type(indices) is range:
            return count, (np.arange(rows.start, rows.stop, dtype=np.int64) for rows in batches)
        if type(indices) is KeyedPermutation:
            return count, map(KeyedPermutation.rows, batches)
        # The Fetcher trusts an array to be in range. A sampler's rows may not be, so they go as a list.
        return count, batches if self.sampler is None else map(keys_of, batches)

    def of_mix(self, epoch: int, start: int) -> MixOrder | None:
        """A Mix's order from batch `start` of an epoch. None for any other dataset, or if a sampler decides."""
        if not is_mix(self.dataset) or samplers_of(self):
            return None
        first = examples_before(start, self.earlier, self.batch_size or 1)
        left = max(len(self.dataset) - first, 0)
        dropped = left % (self.batch_size or 1) if self.drop_last else 0
        # An epoch ends where its last batch does, so that the laps do not pass over what drop_last leaves out.
        mix: MixOrder = dataclasses.replace(ask(self.dataset, "_mix_order"), epoch_size=first + left - dropped)
        return mix.after(self.earlier_mix, epoch, first)

    def _rows(self, seed: int, epoch: int) -> Any:
        if not self.shuffle:
            return range(len(self.dataset))
        if self.is_keyed:
            return KeyedPermutation.of(len(self.dataset), seed, epoch)
        random = numpy_generator(derive(seed, RngStream.ORDER, epoch)[0])
        return random.permutation(len(self.dataset)).astype(np.int64, copy=False)

    def keys(self, seed: int) -> Iterator[Any]:
        """The key of each example of epoch 0, in the order in which they are read."""
        _, batches = self.batches(seed, 0)
        return batches if self.batch_size is None else itertools.chain.from_iterable(map(keys_of, batches))

    def _batched(self, keys: Iterator[Any]) -> Iterator[Indices]:
        return keys if self.batch_size is None else iter(BatchSampler(keys, self.batch_size, self.drop_last))

    def batches_in(self, examples: int) -> int:
        size = self.batch_size or 1
        return examples // size if self.drop_last else -(-examples // size)


def samplers_of(loader: Any) -> list[Any]:
    """The sampler of a Loader or a DataLoader, and those that it wraps, as a `BatchSampler` wraps one."""
    return _samplers_within(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def _samplers_within(sampler: Any) -> list[Any]:
    return [] if sampler is None else [sampler, *_samplers_within(getattr(sampler, "sampler", None))]


def generators_of(*holders: Any) -> list[torch.Generator]:
    """The torch generators that these samplers or loaders were given, without repeats."""
    found = (getattr(holder, "generator", None) for holder in holders)
    return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())


def _listed(
    sampler: Any, seed: int, epoch: int, copy: Callable[[Any], Any] | None = None
) -> tuple[Any, Iterator[Any] | None]:
    """List an epoch of a sampler. If it may be endless, returns only its start, with an iterator over the rest."""
    with _seeded(sampler, seed, epoch):
        for each in _samplers_within(sampler):
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        if type(sampler) is Weighted:
            return draw_weighted(sampler), None
        items = iter(sampler) if copy is None else map(copy, sampler)
        length = length_of(sampler)
        is_finite = length is not None and length < 2**32  # endless samplers are known to claim sys.maxsize
        most = len(sampler) + 1 if is_finite else _AT_ONCE
        first = list(itertools.islice(items, most))

    def rest() -> Iterator[Any]:
        for part in itertools.count(1):
            with _seeded(sampler, seed, epoch, part):
                more = list(itertools.islice(items, _AT_ONCE))
            yield from more
            if len(more) < _AT_ONCE:
                return

    return first, rest() if len(first) == most else None


@contextlib.contextmanager
def _seeded(sampler: Any, seed: int, epoch: int, part: int = 0) -> Iterator[None]:
    """Make a user's sampler a function of the seed and the epoch, even if it has its own generator."""
    generators = generators_of(*_samplers_within(sampler))
    with preserved_generators(), restoring(generators):
        reseed(seed, RngStream.ORDER, epoch, 0, part)
        for generator in generators:
            generator.manual_seed(derive(generator.initial_seed(), RngStream.ORDER, epoch, 0, part)[0])
        yield
