"""The Loader: `DataLoader`'s arguments, with every batch a function of `(seed, epoch, number)`."""

import contextlib
import copy
import dataclasses
import itertools
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Literal, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle.core.batch import map_tensors
from treadle.core.errors import ConfigError, DataError, ResumeError, real_number, whole_number
from treadle.core.seeds import checked_seed, preserved_generators
from treadle.data.fetch import Counted, Fetcher
from treadle.data.fingerprint import length_of
from treadle.data.order import Order
from treadle.data.workers import Streamed, Task, Tasks, Unsendable, WorkerOptions, Workers, usable_cores

Batches = Generator[Counted, None, None]

# The run's epoch, while `fit` reads an iterable that may have Loaders inside, as `tqdm(loader)` has. Their own count of
# epochs would not survive a resume, so each pass takes its seed from torch's generator, which `fit` has seeded.
WRAPPED_EPOCH: ContextVar[int | None] = ContextVar("wrapped_epoch", default=None)

# With num_workers="auto", workers start once loading has cost this much in all, and this much a batch.
_AUTO_SECONDS, _AUTO_SECONDS_A_BATCH, _AUTO_MOST_WORKERS = 1.0, 0.005, 8


class Loader:
    """Batches from a dataset, with the arguments and the batch structure of torch's `DataLoader`.

    The indices of a batch, and every draw that the dataset, `collate_fn` and `batch_transform` make from
    the global generators, follow from the seed, the epoch and the batch's number. So workers never change
    the result, and any position is a seek. Each `iter()` starts the next epoch.

    Args:
        num_workers: A count, or "auto" to load in this process until that proves slow.
        seed: Decides the order and the draws. By default it is drawn from `generator`, or from torch's.
        batch_transform: A function from batch to batch, run after collation.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
    ) -> None:
        del pin_memory_device, in_order  # torch ignores the first, and batches always come in order
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._order = Order(dataset, size, bool(shuffle), drop_last, sampler, batch_sampler)
        _check_order(self._order)
        _check_functions(collate_fn=collate_fn, worker_init_fn=worker_init_fn, batch_transform=batch_transform)
        self._fetcher = Fetcher(dataset, size is not None, collate_fn, batch_transform)
        self._options = WorkerOptions(
            num_workers=0,
            prefetch_factor=2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor),
            persistent_workers=persistent_workers,
            pin_memory=pin_memory and torch.accelerator.is_available() and not torch.backends.mps.is_available(),
            timeout=real_number("timeout", timeout, "a number of seconds, or 0 for none"),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=_checked_context(multiprocessing_context),
        )
        self.num_workers = num_workers
        self._seed_is_given = seed is not None
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
        self._seed = checked_seed(seed)
        self._epoch, self._batch = 0, 0  # the position consumed
        self._started = False  # whether an `iter()` has begun that epoch
        self._idle: Workers | None = None
        self._busy: set[Workers] = set()

    @property
    def dataset(self) -> Any:
        return self._order.dataset

    @property
    def batch_size(self) -> int | None:
        return self._order.batch_size if self._order.batch_sampler is None else None

    @property
    def drop_last(self) -> bool:
        return self._order.drop_last

    @property
    def sampler(self) -> Any:
        return self._order.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._order.batch_sampler

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        return self._fetcher.collate_fn

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def num_workers(self) -> int | Literal["auto"]:
        """The worker count. It can be changed at any time, and applies from the next epoch."""
        return "auto" if self._auto else self._options.num_workers

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        self._auto = value == "auto"
        count = 0 if self._auto else whole_number('num_workers, unless it is "auto",', value, least=0)
        self._options = dataclasses.replace(self._options, num_workers=count)
        self._seconds_loading, self._batches_loaded = 0.0, 0

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _ in self._next_epoch())

    def state_dict(self) -> dict[str, int]:
        """The seed and the position consumed, whatever has been prefetched."""
        return {"seed": self._seed, "epoch": self._epoch, "batch": self._batch}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next `iter()` continue from a `state_dict`."""
        if not {"seed", "epoch", "batch"} <= set(state):
            raise ResumeError(f"this is no Loader's state_dict: it has the keys {list(state)}.")
        self._seed, self._epoch, self._batch = state["seed"], state["epoch"], state["batch"]
        self._started = False

    def close(self) -> None:
        """End the workers. A later epoch starts new ones."""
        for workers in [*self._busy, *filter(None, [self._idle])]:
            workers.close()
        self._idle = None
        self._busy.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": None, "_busy": set()}  # a copy starts workers of its own

    def _whole_and_unshuffled(self) -> Self:
        """A copy that drops nothing and, unless a sampler decides the order, reads from first to last."""
        twin = copy.copy(self)
        twin._order = dataclasses.replace(self._order, shuffle=False, drop_last=False)
        twin._options = dataclasses.replace(self._options, persistent_workers=False)
        return twin

    def _next_epoch(self) -> Batches:
        """Move on to the next epoch now, and return its batches with their counts."""
        if (epoch := WRAPPED_EPOCH.get()) is not None:
            drawn = int(torch.randint(2**63 - 1, (), device="cpu"))
            return self._follow(-1, *self._read(drawn ^ (self._seed if self._seed_is_given else 0), epoch, 0))
        if self._started:
            self._epoch, self._batch = self._epoch + 1, 0
        self._started = True
        return self._follow(self._epoch, *self._read(self._seed, self._epoch, self._batch))

    def _follow(self, epoch: int, length: int | None, batches: Batches) -> Batches:
        """Pass batches on, keeping the position and the caller's generators."""
        guard = preserved_generators if self._fetcher.runs_user_code else contextlib.nullcontext
        with contextlib.closing(batches):
            while True:
                with guard():
                    item = next(batches, None)
                if self._epoch == epoch:  # unless a later `iter()` has taken over
                    if item is None and self._batch == 0:
                        raise DataError(why_empty(self))
                    self._batch += 1
                    if item is None or self._batch == length:
                        self._epoch, self._batch, self._started = epoch + 1, 0, False
                if item is None:
                    return
                yield item

    def _read(
        self, seed: int, epoch: int, start: int, *, first: int = 0, ahead: int = 0, pin: bool = False
    ) -> tuple[int | None, Batches]:
        """An epoch's length, if known, and its batches from `start` on. The position is left alone.

        An iterable dataset is about to give batch `first`. Workers prefetch at least `ahead` batches. The global
        generators are the caller's to preserve.
        """
        if isinstance(self.dataset, IterableDataset):
            return None, self._streamed(seed, epoch, start, first, ahead, pin)
        self._fetcher.refresh()
        length, indices = self._order.batches(seed, epoch, start)
        tasks = zip(itertools.repeat(seed), itertools.repeat(epoch), itertools.count(start), indices)
        return length, self._fetched(tasks, ahead, pin)

    def _fetched(self, tasks: Iterator[Task], ahead: int, pin: bool) -> Batches:
        if self._options.num_workers == 0 and not (self._auto or self._options.pin_memory):
            yield from itertools.starmap(self._fetcher.fetch, tasks)
            return
        if self._options.num_workers == 0:
            for task in tasks:
                began = time.perf_counter()
                item = self._pinned(self._fetcher.fetch(*task))
                seconds = time.perf_counter() - began
                yield item
                if self._auto and self._starts_workers(seconds):
                    break
            else:
                return
        options = self._worker_options(self._options.num_workers, ahead, pin)
        workers, self._idle = self._idle, None  # a second pass at the same time needs workers of its own
        if workers is not None and workers.options != options:
            workers.close()
            workers = None
        try:
            yield from self._served(workers or Workers(Tasks(self._fetcher), options, self._seed), tasks)
        except Unsendable:
            if not self._auto:
                raise
            self.num_workers = 0
            yield from self._fetched(tasks, ahead, pin)

    def _streamed(self, seed: int, epoch: int, start: int, first: int, ahead: int, pin: bool) -> Batches:
        key = (seed, epoch, self._order.batch_size, self._order.drop_last)
        if self._options.num_workers == 0 or self._streams_with_state():  # a worker's state could not be saved
            yield from map(self._pinned, itertools.islice(self._fetcher.stream(*key, first), start - first, None))
        else:
            # One worker delivers each example once, whether or not the dataset shards itself.
            options = dataclasses.replace(self._worker_options(1, ahead, pin), persistent_workers=False)
            yield from self._served(Workers(Streamed(self._fetcher, key, start), options, self._seed))

    def _streams_with_state(self) -> bool:
        return isinstance(self.dataset, IterableDataset) and has_state(self.dataset)

    def _served(self, workers: Workers, tasks: Iterable[Task] = ()) -> Batches:
        self._busy.add(workers)
        reusable = False
        try:
            for item in workers.run(tasks):
                yield item
                if workers not in self._busy:
                    raise DataError("the Loader was closed during this epoch. Call iter() for another.")
            reusable = workers.options.persistent_workers and self._idle is None
        finally:
            self._busy.discard(workers)
            if reusable:
                self._idle = workers
            else:
                workers.close()

    def _worker_options(self, count: int, ahead: int, pin: bool) -> WorkerOptions:
        return dataclasses.replace(
            self._options,
            num_workers=count,
            prefetch_factor=max(self._options.prefetch_factor, -(-ahead // count)),
            pin_memory=self._options.pin_memory or pin,
        )

    def _starts_workers(self, seconds: float) -> bool:
        """Add a batch's loading time to the record, and turn to workers once they would repay their cost."""
        self._seconds_loading += seconds
        self._batches_loaded += 1
        if self._seconds_loading < max(_AUTO_SECONDS, _AUTO_SECONDS_A_BATCH * self._batches_loaded):
            return False
        count = min(usable_cores(), _AUTO_MOST_WORKERS)
        self._options = dataclasses.replace(self._options, num_workers=count)
        return True

    def _pinned(self, item: Counted) -> Counted:
        if not self._options.pin_memory:
            return item
        return map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, item[0]), item[1]


def has_state(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def why_empty(loader: Any, name: str = "the loader") -> str:
    """The cause of an epoch without batches, and the remedy."""
    if not isinstance(loader, Loader | DataLoader):
        if isinstance(loader, Iterator):
            return (
                f"{name} gave no batches: it is an iterator, which can be read only once. "
                "Pass a Loader, a list, or an object whose __iter__ starts again."
            )
        return f"{name} gave no batches. Give it at least one."
    if isinstance(loader.dataset, IterableDataset):
        return (
            f"{name} gave no batches: its iterable dataset is empty or spent, or drop_last=True dropped its "
            "only batch. Make the dataset's __iter__ start again each time."
        )
    examples = length_of(loader.dataset)
    if examples == 0:
        return f"{name} has no batches: its dataset is empty. Check the path, the filter or the split."
    if loader.drop_last:
        return (
            f"{name} has no batches: drop_last=True drops the only one, as the {examples} examples do not "
            f"fill a batch of {loader.batch_size}. Lower batch_size, or use drop_last=False."
        )
    return f"{name} has no batches: its sampler gave no indices. Use one that can be iterated every epoch."


def _check_order(order: Order) -> None:
    chosen = [name for name in ("sampler", "batch_sampler") if getattr(order, name) is not None]
    for name in chosen:
        if not isinstance(getattr(order, name), Iterable):
            raise ConfigError(f"{name} must be an iterable of indices, but is {getattr(order, name)!r}.")
    chosen += ["shuffle=True"] * order.shuffle
    if len(chosen) > 1:
        raise ConfigError(f"{' and '.join(chosen)} each decide the order. Keep one.")
    if order.batch_sampler is not None and (order.batch_size != 1 or order.drop_last):
        raise ConfigError("batch_sampler decides the batches. Leave out batch_size and drop_last.")
    if order.batch_size is None and order.drop_last:
        raise ConfigError("drop_last=True needs batches, and batch_size=None turns them off. Keep one.")
    if isinstance(order.dataset, IterableDataset):
        if chosen:
            raise ConfigError(
                f"{chosen[0]} needs a dataset that is read by index, and this is an IterableDataset. "
                "Leave it out, and set the order in the dataset's __iter__."
            )
        return
    sampled = order.sampler is not None or order.batch_sampler is not None
    readable = hasattr(order.dataset, "__getitem__") and not isinstance(order.dataset, str)
    if not readable or not (sampled or hasattr(order.dataset, "__len__")):
        raise ConfigError(
            "dataset must have __getitem__ and __len__, or be an IterableDataset, but is a "
            f"{type(order.dataset).__name__}. For tensors or arrays, use treadle.data.Arrays(x, y)."
        )
    if type(order.dataset) is tuple and order.dataset and all(hasattr(x, "shape") for x in order.dataset):
        raise ConfigError(
            "dataset is a tuple of arrays, so each array would be one example. "
            "Use treadle.data.Arrays(x, y) for one example a row, or a list for one an array."
        )


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise ConfigError(f"{name} must be a function or None, but is {function!r}.")


def _checked_context(context: Any) -> Any:
    methods = multiprocessing.get_all_start_methods()
    if context is None or context in methods or isinstance(context, multiprocessing.context.BaseContext):
        return context
    raise ConfigError(f"multiprocessing_context must be one of {methods} or a context, but is {context!r}.")
