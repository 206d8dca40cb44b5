"""From the data that a user passes to the right BatchSource for it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from treadle.core.errors import ConfigError
from treadle.core.ranks import ranks
from treadle.data.fetching.fetcher import Counted
from treadle.data.loader import Loader, pipeline_of
from treadle.data.protocol import ask
from treadle.data.readers.order import samplers_of
from treadle.data.sources.clone import clone_loader, is_indexed, is_map_style, load_alone
from treadle.data.sources.loaders import DataLoaderSource, LoaderSource
from treadle.data.sources.source import BatchSource


def source_for(data: Any, name: str) -> BatchSource:
    """The source for the argument `name`. Raises a ConfigError if the Trainer cannot read batches from it."""
    check_batches(data, name)
    source = _wrap(data, name)
    if any(isinstance(sampler, DistributedSampler) for sampler in source.samplers):
        raise ConfigError(
            f"{name} has a DistributedSampler, which repeats examples to even out ranks and hides the rest "
            "from the Trainer. Use shuffle=True in its place: splitting batches is the Trainer's job."
        )
    if source.length == 0 and (ranks() == 1 or is_indexed(data)):  # otherwise another rank may have the batches
        raise ConfigError(source.why_empty())
    return source


def _wrap(data: Any, name: str) -> BatchSource:
    if isinstance(data, Loader):
        return LoaderSource(data, name)
    return DataLoaderSource(data, name) if isinstance(data, DataLoader) else BatchSource(data, name)


def check_batches(data: Any, name: str) -> None:
    """Refuse anything that is not an iterable of batches."""
    if isinstance(data, list | tuple) and any(isinstance(item, Loader | DataLoader) for item in data[:1]):
        raise ConfigError(
            f'{name} is a list of loaders. Only valid takes several, by name: {{"a": one, "b": another}}.'
        )
    is_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    is_pair_of_arrays = type(data) is tuple and len(data) == 2 and all(hasattr(part, "shape") for part in data)
    is_arrays = is_pair_of_arrays or isinstance(data, torch.Tensor | np.ndarray)
    if is_dataset or is_arrays or isinstance(data, str | Mapping) or not isinstance(data, Iterable):
        dataset = "treadle.data.Arrays(x, y)" if is_arrays else "dataset"
        raise ConfigError(
            f"{name} must give batches, but is a {type(data).__name__}. "
            f"Pass treadle.Loader({dataset}, batch_size=64), or any iterable of batches."
        )


def counted(data: Any) -> Iterator[Counted]:
    """An ordinary pass over any iterable of batches, with each batch's number of examples."""
    return _wrap(data, "the loader").counted()


def why_empty(data: Any, name: str = "the loader") -> str:
    """The error message for data that gave no batches."""
    return _wrap(data, name).why_empty()


def for_prediction(data: Any) -> tuple[Any, NDArray[Any] | None]:
    """A loader that shuffles, drops and skips nothing. If a sampler decides the order, also its keys in that order."""
    if not (isinstance(data, Loader) or is_map_style(data)):
        return data, None
    dataset = ask(data.dataset, "_once_in_order")
    changes = {"shuffle": False, "drop_last": False, "on_error": "raise", "persistent_workers": False}
    loader = clone_loader(data, dataset=data.dataset if dataset is None else dataset, **changes)
    if not samplers_of(loader):
        return loader, None
    keys = np.asarray(list(pipeline_of(loader).order.keys(loader.seed)))
    return loader, keys if keys.ndim == 1 else None


def first_example(data: Any) -> Counted | None:
    """A batch of only the first example of what `for_prediction` gave, or None if it is not read by index."""
    if not is_indexed(data):
        return None
    return load_alone(data, next(iter(pipeline_of(data).order.keys(data.seed)))), 1
