"""Samplers for a Loader. Each draws from torch's global generator, which the Loader seeds for the epoch."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Sampler

from treadle.core.errors import ConfigError, whole_number
from treadle.data.protocol import Rows, as_array

_BUCKET_RATIO = 1.1  # of a bucket's longest example to its shortest: enough to shuffle, for about 5% of padding


class ByLength(Sampler[list[int]]):
    """Batches of examples of similar length, for a Loader's `batch_sampler`.

    Every epoch has each example once, and the same number of batches.

    Args:
        lengths: The length of each example.
        batch_size: The most examples in a batch.
        max_tokens: The most tokens in a padded batch: its number of examples times its greatest length.
        shuffle: Whether each epoch reshuffles similar lengths, and the batches. If not, the longest come first.
        multiple_of: The same as `Pad`'s, so that `max_tokens` counts that rounding.
    """

    def __init__(
        self,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        multiple_of: int = 1,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ConfigError("ByLength needs batch_size, max_tokens, or both.")
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        self.max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens)
        self.shuffle = shuffle
        multiple_of = whole_number("multiple_of", multiple_of)
        self.lengths = _numbers("lengths", lengths, "iu").astype(np.int64)
        padded = np.maximum(-(-self.lengths // multiple_of) * multiple_of, 1)
        if max_tokens is not None and padded.max() > max_tokens:
            raise ConfigError(
                f"example {padded.argmax()} takes {padded.max()} tokens, more than max_tokens={max_tokens}. "
                f"Raise the budget, or shorten or leave out the {(padded > max_tokens).sum()} that are too long."
            )
        self._longest_first = np.argsort(-self.lengths, kind="stable")
        self._buckets, self._edges = self._cut(padded[self._longest_first])

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __iter__(self) -> Iterator[list[int]]:
        rows = self._longest_first.copy()
        batches = np.arange(len(self))
        if self.shuffle:
            random = _random()
            for bucket in self._buckets:
                random.shuffle(rows[bucket])
            random.shuffle(batches)
        return (rows[self._edges[k] : self._edges[k + 1]].tolist() for k in batches)

    def _fingerprint_values(self) -> Rows:
        return np.concatenate([[self.shuffle], self.lengths, self._edges])

    def _cut(self, widths: Rows) -> tuple[list[slice], Rows]:
        """Cut falling lengths into buckets, and find batch boundaries that hold however each bucket is shuffled."""
        buckets, starts = [], []
        bucket_start = batch_start = 0
        rising = -widths  # for searchsorted
        while bucket_start < len(widths):
            width = int(widths[bucket_start])
            end = int(np.searchsorted(rising, -int(np.ceil(width / _BUCKET_RATIO)), side="right"))
            size = min(self.batch_size or len(widths), self.max_tokens // width if self.max_tokens else len(widths))
            starts.append(np.arange(batch_start, end, size))
            buckets.append(slice(bucket_start, end))
            bucket_start = end
            batch_start += size * len(starts[-1])  # a bucket's last batch is filled up with shorter examples
        return buckets, np.concatenate([*starts, [len(widths)]])


class Weighted(Sampler[int]):
    """Examples drawn in proportion to their weights, for a Loader's `sampler`.

    Args:
        weights: One for each example. They need not add up to 1.
        num_samples: The draws in an epoch. By default, as many as there are examples.
        replacement: Whether an example can be drawn again within an epoch.
    """

    def __init__(self, weights: Any, num_samples: int | None = None, *, replacement: bool = True) -> None:
        self.weights = _numbers("weights", weights, "biuf").astype(np.float64)
        self.num_samples = len(self.weights) if num_samples is None else whole_number("num_samples", num_samples)
        self.replacement = replacement
        drawable = np.count_nonzero(self.weights)
        if not drawable:
            raise ConfigError("weights are all 0, so nothing can be drawn.")
        if not replacement and self.num_samples > drawable:
            raise ConfigError(
                f"{self.num_samples} draws without replacement need as many weights above 0, and there are "
                f"{drawable}. Lower num_samples."
            )

    @classmethod
    def balanced(cls, labels: Any, num_samples: int | None = None, *, replacement: bool = True) -> Self:
        """Draws each class equally often. `labels` has the class of each example, as a number or as text."""
        labels = as_array(labels)
        if labels.ndim != 1:
            raise ConfigError(f"labels must have one class for each example, but has shape {labels.shape}.")
        _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        return cls(1 / counts[classes], num_samples, replacement=replacement)

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        return map(int, draw_weighted(self))

    def _fingerprint_values(self) -> Rows:
        return np.append(self.weights.view(np.int64), self.replacement)


def draw_weighted(sampler: Weighted) -> Rows:
    """One epoch of a `Weighted` as an array, which takes far less memory than a list."""
    random = _random()
    weights = sampler.weights / sampler.weights.max()
    if sampler.replacement:
        return random.choice(len(weights), sampler.num_samples, p=weights / weights.sum()).astype(np.int64)
    rows = np.flatnonzero(sampler.weights)  # sorting by exponential noise over weight samples without replacement
    return rows[np.argsort(random.standard_exponential(len(rows)) / weights[rows])[: sampler.num_samples]]


def _random() -> np.random.RandomState:
    return np.random.RandomState(int(torch.randint(2**32, (), device="cpu")))


def _numbers(name: str, values: Any, kinds: str) -> NDArray[Any]:
    """Check that the argument `name` has one finite number, 0 or more, for each example, and return it as an array."""
    try:
        array = as_array(values)
    except ValueError:  # a list of sequences
        array = np.empty(0)
    if array.ndim != 1 or not len(array) or array.dtype.kind not in kinds:
        wanted = "number" if "f" in kinds else "whole number"
        raise ConfigError(f"{name} must be a list or an array with one {wanted} for each example.")
    if len(wrong := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ConfigError(f"{name} must be finite, and 0 or more, but that of example {wrong[0]} is {array[wrong[0]]}.")
    return array
