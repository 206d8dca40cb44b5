"""The laps of a source that is read by index: one shuffle of its rows after another, any part of which is a seek."""

import functools
from hashlib import blake2b

import numpy as np

from treadle.core.seeds import RngStream, derive, numpy_generator
from treadle.data.protocol import Rows
from treadle.data.readers.permutation import KeyedPermutation

_MOST_LISTED = 2**16  # rows. A longer lap is computed position by position
_GROUP = 4096  # rows. Laps that are shorter share a generator, which is slow to make


def source_seed(seed: int, name: str) -> int:
    """The seed of a source's laps. It follows from the name, so that the other sources have no say in it."""
    number = int.from_bytes(blake2b(name.encode(errors="backslashreplace"), digest_size=8).digest(), "little")
    return derive(seed, RngStream.ORDER, number, 4)[0]


def lap_rows(seed: int, length: int, first: int, count: int) -> Rows:
    """The rows of `count` draws, from draw `first` on, of a source that has `length` examples."""
    span = length * max(_GROUP // length, 1)
    parts = []
    for group in range(first // span, (first + count - 1) // span + 1):
        part = slice(max(first - group * span, 0), first + count - group * span)
        if length > _MOST_LISTED:
            parts.append(KeyedPermutation.of(length, seed, group)[part].rows())
        else:
            parts.append(_listed(seed, length, group, span // length)[part])
    return np.concatenate(parts, dtype=np.int64)


@functools.lru_cache(maxsize=128)
def _listed(seed: int, length: int, group: int, laps: int) -> Rows:
    random = numpy_generator(derive(seed, RngStream.ORDER, group)[0])
    return np.concatenate([random.permutation(length) for _ in range(laps)])
