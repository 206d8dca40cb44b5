"""Carrying a position in a `Stream` over to another list of shards.

Each lane keeps its shards and its cursor until the data has been read once through. A shard that is gone leaves a gap
in its lane, and new ones join the ends of the lanes.
"""

import collections
import itertools
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from treadle.core.digests import digest
from treadle.data.fingerprint import file_names, paths_among
from treadle.data.readers.lanes import Cursor, Plan, shards_by_lane
from treadle.data.readers.replay import hash_of, sample_of
from treadle.data.readers.stream import StreamPosition


def shard_names(shards: list[Any]) -> list[str]:
    """Hashes by which a checkpoint knows the shards: as they are, and as they would be in any other folder.

    Shards that are objects with no plain values cannot be told apart, and have none.
    """
    if not (paths := paths_among(shards)):
        samples = [sample_of(shard) for shard in shards]
        if not all(samples):
            return []
        return [" ".join(digest(sample).hex() for sample in samples), " ".join(map(hash_of, samples))]
    whole = [path.encode(errors="backslashreplace") for path in paths]
    spellings = (whole, file_names(paths).split(b"\n"))
    return [" ".join(blake2b(name, digest_size=8).hexdigest() for name in names) for names in spellings]


def new_indices(old_names: Sequence[str], new_names: Sequence[str]) -> list[int | None] | None:
    """For each old shard, its index now, or None if it is gone. Returns None if no shard is recognized."""
    for old, new in zip(old_names, new_names, strict=False):
        places = collections.defaultdict[str, list[int]](list)  # a shard may be listed twice
        for index, name in enumerate(new.split()):
            places[name].append(index)
        found = [places[name].pop(0) if places[name] else None for name in old.split()]
        if any(index is not None for index in found):
            return found
    return None


def with_new_shards(
    position: StreamPosition, moved: list[int | None], stream: Any, seed: int, epoch: int
) -> StreamPosition:
    """The same position among the shards that `stream` has now. `moved` is from `new_indices`."""
    cursors = list(position.cursors)
    key = (seed, epoch, position.cycle)
    old_lanes = position.plan.lanes or shards_by_lane(len(moved), len(cursors), stream.shuffle, key)
    lanes = [[None if shard is None else moved[shard] for shard in lane] for lane in old_lanes]

    old_numbers = position.plan.numbers or range(len(moved))
    kept = {index: number for index, number in zip(moved, old_numbers, strict=True) if index is not None}
    added = [index for index in range(len(stream.shards)) if index not in kept]
    numbers = kept | dict(zip(added, itertools.count(max(old_numbers) + 1)))

    if added and not any(cursors):
        lanes[0], cursors[0] = [], Cursor()
    unfinished = [lane for lane, cursor in zip(lanes, cursors, strict=True) if cursor is not None]
    for index in added:
        min(unfinished, key=len).append(index)
    leftovers = [(cycle, now, row) for cycle, shard, row in position.leftovers if (now := moved[shard]) is not None]
    plan = Plan(lanes, [numbers[index] for index in range(len(stream.shards))])
    return StreamPosition(cursors, position.cycle, leftovers, position.batches, plan)
