"""An epoch whose batch size was changed part of the way through, by a resume.

Its batches keep their numbers and their examples, and the new size starts with the next one. So no random draw is
repeated, and a replay makes the very batches that the run has trained on.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

EarlierSizes = Sequence[tuple[int, int]]  # in order: the number of the first batch that no longer had it, and a size


def size_of_batch(number: int, earlier: EarlierSizes, batch_size: int) -> int:
    return next((size for until, size in earlier if number < until), batch_size)


def examples_before(number: int, earlier: EarlierSizes, batch_size: int) -> int:
    """The number of examples in the epoch before batch `number`, which is of the present size."""
    examples = first = 0
    for until, size in earlier:
        examples += (until - first) * size
        first = until
    return examples + (number - first) * batch_size


class ResizedBatches:
    """Stands for a torch `BatchSampler`, and gives an epoch's first batches the sizes that `earlier()` returns."""

    def __init__(self, batch_sampler: Any, earlier: Callable[[], EarlierSizes]) -> None:
        self.sampler = batch_sampler.sampler
        self._batch_size = batch_sampler.batch_size
        self._drop_last = batch_sampler.drop_last
        self._earlier = earlier

    def __iter__(self) -> Iterator[list[Any]]:
        keys = iter(self.sampler)
        earlier = self._earlier()
        for number in itertools.count():
            size = size_of_batch(number, earlier, self._batch_size)
            batch = list(itertools.islice(keys, size))
            if not batch or (self._drop_last and len(batch) < size):
                return
            yield batch
