"""A second loader on the same data, with some arguments changed. Reading it leaves the first where it was."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler

from treadle.data.loader import Loader

_COMMON = (
    "dataset",
    "batch_size",
    "drop_last",
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def can_clone(data: Any) -> bool:
    """Whether a Loader can do what `data` does."""
    return isinstance(data, Loader) or (isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__)


def is_indexed(data: Any) -> bool:
    """Whether `data` makes its batches of examples that it reads by index."""
    if not can_clone(data) or isinstance(data.dataset, IterableDataset):
        return False
    return data.batch_size is not None or data.batch_sampler is not None


def arguments_of(loader: Any) -> dict[str, Any]:
    """The arguments of a Loader that gives the same kind of batches."""
    given = {name: getattr(loader, name) for name in _COMMON}
    if isinstance(loader, Loader):
        given |= {
            "shuffle": loader._order.shuffle,
            "sampler": loader.sampler,
            "batch_sampler": loader.batch_sampler,
            "seed": loader.seed,
            "batch_transform": loader._fetcher.batch_transform,
            "on_error": "skip" if loader._fetcher.skips else "raise",
        }
    else:
        given |= {"seed": 0, "shuffle": False, "sampler": None, "batch_sampler": None} | _order_of(loader)
    return given | {"batch_size": 1} if given["batch_sampler"] is not None else given


def clone_loader(loader: Any, **changes: Any) -> Loader:
    return Loader(**arguments_of(loader) | changes)


def workers_of(data: Any) -> int:
    return data.chosen_workers if isinstance(data, Loader) else data.num_workers if isinstance(data, DataLoader) else 0


def _order_of(stock: DataLoader[Any]) -> dict[str, Any]:
    """Without the samplers that a DataLoader makes for itself."""
    if isinstance(stock.dataset, IterableDataset):
        return {}
    sampler, batches = stock.sampler, stock.batch_sampler
    if batches is not None and type(batches) is not BatchSampler:
        return {"batch_sampler": batches}
    order: dict[str, Any] = {}
    if batches is not None:
        sampler, order = batches.sampler, {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
    is_whole = getattr(sampler, "data_source", None) is stock.dataset
    if type(sampler) is RandomSampler and is_whole and sampler._num_samples is None and not sampler.replacement:
        return order | {"shuffle": True}
    return order if type(sampler) is SequentialSampler and is_whole else order | {"sampler": sampler}


def relies_on_workers(data: Any) -> bool:
    """Whether its dataset may need what a worker_init_fn does, which is not done without workers."""
    return can_clone(data) and bool((given := arguments_of(data))["worker_init_fn"] and given["num_workers"])
