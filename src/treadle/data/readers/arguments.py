"""Checks of a Loader's arguments."""

import multiprocessing
from collections.abc import Iterable
from typing import Any

from torch.utils.data import IterableDataset

from treadle.core.errors import ConfigError, one_of
from treadle.data.protocol import length_of
from treadle.data.readers.indexed import Reader
from treadle.data.readers.order import Order
from treadle.data.samplers import ByLength, Weighted


def check_order(order: Order, reader: Reader) -> None:
    chosen = [name for name in ("sampler", "batch_sampler") if getattr(order, name) is not None]
    for name in chosen:
        if not isinstance(getattr(order, name), Iterable):
            raise ConfigError(f"{name} must be an iterable of indices, but is {getattr(order, name)!r}.")
    if isinstance(order.sampler, ByLength) and order.batch_size is not None:
        raise ConfigError("ByLength gives whole batches. Pass it as batch_sampler, and leave out batch_size.")
    if isinstance(order.batch_sampler, Weighted):
        raise ConfigError("Weighted gives single examples. Pass it as sampler, with a batch_size.")
    if order.shuffle:
        chosen.append("shuffle=True")
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} each decide the order. Keep one.")
    if order.batch_sampler is not None and (order.batch_size != 1 or order.drop_last):
        raise ConfigError("batch_sampler decides the batches. Leave out batch_size and drop_last.")
    if order.batch_size is None and order.drop_last:
        raise ConfigError("drop_last=True needs batches, and batch_size=None turns them off. Keep one.")
    if isinstance(order.dataset, IterableDataset):
        if chosen:
            remedy = "set the order in its __iter__" if reader.calls_dataset_iter else "give the Stream shuffle=True"
            raise ConfigError(
                f"{chosen[0]} needs a dataset that is read by index, and this is an IterableDataset. "
                f"Leave it out, and {remedy}."
            )
        return
    sampled = order.sampler is not None or order.batch_sampler is not None
    reads_batches = hasattr(type(order.dataset), "__getitems__")
    reads_examples = hasattr(order.dataset, "__getitem__") and not isinstance(order.dataset, str)
    if reads_batches and not reads_examples and order.batch_size is None:
        raise ConfigError("batch_size=None needs a dataset with __getitem__, and this has only __getitems__.")
    readable = reads_batches or reads_examples
    if not readable or not (sampled or hasattr(order.dataset, "__len__")):
        raise ConfigError(
            "dataset must have __getitem__ and __len__, or be an IterableDataset, but is a "
            f"{type(order.dataset).__name__}. For tensors or arrays, use treadle.data.Arrays(x, y)."
        )
    if isinstance(order.batch_sampler, ByLength):
        _check_covers("ByLength has lengths", len(order.batch_sampler.lengths), order.dataset)
    if isinstance(order.sampler, Weighted):
        _check_covers("Weighted has weights", len(order.sampler.weights), order.dataset)
    if type(order.dataset) is tuple and order.dataset and all(hasattr(x, "shape") for x in order.dataset):
        raise ConfigError(
            "dataset is a tuple of arrays, so each array would be one example. "
            "Use treadle.data.Arrays(x, y) for one example a row, or a list for one an array."
        )


def _check_covers(what: str, count: int, dataset: Any) -> None:
    if length_of(dataset) not in (None, count):
        raise ConfigError(
            f"{what} for {count} examples, and the dataset has {len(dataset)}. "
            "Give it one for each example of this dataset, after any split."
        )


def check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} must be a function or None, but is {function!r}.")


def checked_context(context: Any) -> Any:
    methods = multiprocessing.get_all_start_methods()
    if context is None or context in methods or isinstance(context, multiprocessing.context.BaseContext):
        return context
    raise ConfigError(f"multiprocessing_context must be one of {methods} or a context, but is {context!r}.")


def check_on_error(on_error: str, max_skipped: int | None, reader: Reader) -> None:
    one_of("on_error", on_error, ("raise", "skip"))
    if on_error == "raise" and max_skipped is not None:
        raise ConfigError('max_skipped is a limit for on_error="skip". Give both, or neither.')
    if on_error == "skip" and reader.calls_dataset_iter:
        raise ConfigError(
            'on_error="skip" cannot go on with an IterableDataset, whose iterator ends when it raises. Catch the '
            "error in its __iter__, or use treadle.data.Stream with the part that fails as its transform."
        )
