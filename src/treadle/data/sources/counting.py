"""Learning from a stock DataLoader how many examples are in each batch, which its contents may not show."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, default_collate

from treadle.core import torch_compat
from treadle.data.protocol import length_of
from treadle.data.sources.clone import is_map_style


def with_sizes(loader: DataLoader[Any]) -> Iterator[tuple[Any, int | None]]:
    """`iter(loader)`, with each batch's number of examples, or None where only the batch can tell."""
    is_batching = loader.batch_sampler is not None
    if is_batching and is_map_style(loader) and loader.in_order:
        sampler = _CountingSampler(loader.batch_sampler)
        return ((batch, sampler.sizes.popleft()) for batch in torch_compat.iter_with_batch_sampler(loader, sampler))
    # Persistent workers keep the collate_fn that they started with, also for the user's own passes.
    may_replace = type(loader) is DataLoader and not loader.persistent_workers
    if is_batching and may_replace and loader.collate_fn is not default_collate:
        counting = torch_compat.copy_data_loader(loader, collate_fn=_CountingCollate(loader.collate_fn))
        return ((batch, size) for batch, size in counting)
    return ((batch, None) for batch in loader)


class _CountingSampler:
    """Passes on a batch sampler's batches, and keeps their sizes until they have been loaded."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.sizes = deque[int | None]()

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        self.sizes.clear()
        return map(self._noted, self._sampler)

    def _noted(self, keys: Iterable[Any]) -> Iterable[Any]:
        self.sizes.append(length_of(keys))
        return keys


class _CountingCollate:
    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = collate_fn

    def __call__(self, examples: Any) -> tuple[Any, int | None]:
        size = len(examples) if type(examples) is list else None  # __getitems__ may have collated them
        return self._collate_fn(examples), size
