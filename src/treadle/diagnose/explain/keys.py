"""Which of a dataset's examples a window held, and where they are in the user's files."""

import bisect
import contextlib
import copy
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Dataset, Subset

from treadle.core.torch_compat import copy_data_loader
from treadle.data.datasets.images.folder import ImageFolder
from treadle.data.datasets.mix import Mix
from treadle.data.datasets.stream import Stream, is_stream
from treadle.data.loader import Loader
from treadle.data.protocol import length_of, reads_as
from treadle.data.sources.clone import clone_loader, is_indexed
from treadle.data.sources.factory import source_for
from treadle.data.sources.windows import Window


class Example(NamedTuple):
    key: Any  # its index in the dataset. In a Stream, its shard and its offset. In a Mix, its source too
    record: Any = None  # of a Stream, which cannot be asked for it again


def has_keys(data: Any) -> bool:
    if is_indexed(data):
        return True
    is_batched = isinstance(data, Loader) and data.batch_size is not None
    return is_batched and (is_stream(data.dataset) or isinstance(data.dataset, Mix))


def examples_in(window: Window, data: Any, seed: int, data_state: Any) -> list[list[Example]] | None:
    """The examples of each batch, or None if they cannot be told.

    A copy of the loader is sent to the same position, on a dataset that gives each example's key in its place.
    """
    if not has_keys(data):
        return None
    first, again = (_read_keys(window, _of_keys(data), seed, data_state) for _ in range(2))
    if [[each.key for each in batch] for batch in first] != [[each.key for each in batch] for batch in again]:
        return None  # the sampler has a generator of its own
    skipped = [each.key for each in data.skipped] if isinstance(data, Loader) else []
    batches = [[each for each in batch if each.key not in skipped] for batch in first]
    return batches if list(map(len, batches)) == [batch.examples for batch in window.batches] else None


def _read_keys(window: Window, loader: Any, seed: int, data_state: Any) -> list[list[Example]]:
    with contextlib.closing(source_for(loader, "train")) as source:
        source.load_state_dict(copy.deepcopy(data_state))
        source.open(seed, window.info.epoch, window.info.numbers.start)
        return [batch for batch, _ in source.take(len(window.batches))[0]]


def _of_keys(data: Any) -> Any:
    dataset = _keys_of(data.dataset)
    if isinstance(data, Loader):
        workers = {"num_workers": 0, "persistent_workers": False, "timeout": 0, "pin_memory": False}
        return clone_loader(data, dataset=dataset, collate_fn=list, batch_transform=None, **workers)
    # A DataLoader keeps its workers, as it draws its order at another moment without them.
    return copy_data_loader(data, dataset=dataset, collate_fn=list, worker_init_fn=None, pin_memory=False)


def _keys_of(dataset: Any, source: str | None = None) -> Any:
    """A dataset that is read as this one is, and gives `Example`s. `source` is its name in a Mix."""
    if isinstance(dataset, Mix):
        return Mix({name: _keys_of(each, name) for name, each in dataset.sources.items()}, dataset.stages, dataset.size)
    if not is_stream(dataset):
        return _Keys(length_of(dataset), source)

    def read(shard: Any) -> Iterator[Example]:
        for offset, record in enumerate(dataset.read(shard)):
            yield Example(_in_source(source, (shard, offset)), record)

    options = {name: getattr(dataset, name) for name in ("shuffle", "buffer", "endless", "lanes")}
    return Stream(dataset.shards, read, **options)


@dataclass
class _Keys(Dataset[Example]):
    length: Any
    source: str | None

    def __len__(self) -> int:
        return operator.index(self.length)

    def __getitem__(self, key: Any) -> Example:
        return Example(_in_source(self.source, key.item() if getattr(key, "ndim", None) == 0 else key))


def _in_source(source: str | None, key: Any) -> Any:
    return key if source is None else (source, key)


def place_of(dataset: Any, key: Any) -> str | None:
    """The file that an example is from, with its row or line, if the dataset knows them."""
    if is_stream(dataset):
        shard, offset = key
        return f"{os.fspath(shard) if isinstance(shard, os.PathLike) else str(shard)[:200]}, record {offset + 1}"
    if isinstance(dataset, Mix):
        return place_of(dataset.sources[key[0]], key[1])
    if type(key) is not int:
        return None
    if reads_as(dataset, Subset):
        index = int(dataset.indices[key])
        return place_of(dataset.dataset, index) or f"index {index} of the whole {type(dataset.dataset).__name__}"
    if reads_as(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, key)
        index = key - (dataset.cumulative_sizes[part - 1] if part else 0)
        return place_of(dataset.datasets[part], index) or f"index {index} of dataset {part} in the ConcatDataset"
    if isinstance(dataset, ImageFolder):
        return str(dataset.root / dataset.paths[key])
    if callable(own := getattr(type(dataset), "_place_of", None)):
        return str(own(dataset, key))
    samples = getattr(dataset, "samples", None)  # of torchvision's folders
    if type(dataset).__module__.startswith("torchvision.") and samples is not None:
        return str(samples[key][0])
    return None
