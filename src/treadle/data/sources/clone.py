"""One view of a Loader's or a DataLoader's arguments, and new Loaders built from it with some of them changed."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from treadle.core.torch_compat import is_plain_shuffle
from treadle.data.loader import Loader, pipeline_of

_COMMON_ARGUMENTS = (
    "dataset",
    "batch_size",
    "drop_last",
    "collate_fn",
    "pin_memory",
    "num_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def can_clone(data: Any) -> bool:
    """Whether `data` is a Loader, or a DataLoader whose `__iter__` has not been overridden."""
    return isinstance(data, Loader) or (isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__)


def is_map_style(data: Any) -> bool:
    """Whether `data` is a loader that can be cloned, on a dataset that is read by index."""
    return can_clone(data) and not isinstance(data.dataset, IterableDataset)


def is_indexed(data: Any) -> bool:
    """Whether `data` is such a loader, and also does the batching itself."""
    return is_map_style(data) and (data.batch_size is not None or data.batch_sampler is not None)


def arguments_of(loader: Any) -> dict[str, Any]:
    """The keyword arguments for a Loader that gives the same kind of batches as this Loader or DataLoader."""
    arguments = {name: getattr(loader, name) for name in _COMMON_ARGUMENTS}
    if isinstance(loader, Loader):
        pipeline = pipeline_of(loader)
        arguments |= {
            "shuffle": pipeline.order.shuffle,
            "sampler": loader.sampler,
            "batch_sampler": loader.batch_sampler,
            "seed": loader.seed,
            "batch_transform": pipeline.fetcher.batch_transform,
            "on_error": "skip" if pipeline.fetcher.skips_errors else "raise",
        }
    else:
        arguments |= {"seed": 0, "shuffle": False, "sampler": None, "batch_sampler": None} | _order_arguments(loader)
    return arguments if arguments["batch_sampler"] is None else arguments | {"batch_size": 1}


def clone_loader(loader: Any, **changes: Any) -> Loader:
    """A new Loader on the same dataset. Reading it does not move the original's position."""
    return Loader(**arguments_of(loader) | changes)


def load_alone(loader: Any, key: Any, **changes: Any) -> Any:
    """A batch of the one example `key`. It is read in a worker if the loader has any, as a dataset may rely on that."""
    order = {"sampler": [key], "batch_size": 1, "batch_sampler": None, "shuffle": False, "drop_last": False}
    workers = {"num_workers": min(workers_of(loader), 1), "persistent_workers": False, "pin_memory": False}
    [batch] = clone_loader(loader, **order | workers | changes)
    return batch


def workers_of(data: Any) -> int:
    """The number of workers that `data` uses now."""
    if isinstance(data, Loader):
        return data.chosen_workers
    return data.num_workers if isinstance(data, DataLoader) else 0


def relies_on_workers(data: Any) -> bool:
    """Whether the dataset may depend on a worker_init_fn, which does not run without workers."""
    return can_clone(data) and bool(data.worker_init_fn and data.num_workers)


def _order_arguments(loader: DataLoader[Any]) -> dict[str, Any]:
    """The order that a DataLoader was given, without the samplers that it builds for itself."""
    if isinstance(loader.dataset, IterableDataset):
        return {}
    sampler, batch_sampler = loader.sampler, loader.batch_sampler
    order: dict[str, Any] = {}
    if type(batch_sampler) is BatchSampler:
        sampler = batch_sampler.sampler
        order = {"batch_size": batch_sampler.batch_size, "drop_last": batch_sampler.drop_last}
    elif batch_sampler is not None:
        return {"batch_sampler": batch_sampler}
    covers_dataset = getattr(sampler, "data_source", None) is loader.dataset
    if covers_dataset and is_plain_shuffle(sampler):
        return order | {"shuffle": True}
    return order if covers_dataset and type(sampler) is SequentialSampler else order | {"sampler": sampler}
