"""The Loader: `DataLoader`'s arguments, with every batch a function of `(seed, epoch, number)`."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from operator import attrgetter
from typing import Any, Literal, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from treadle.core.batch import pinned
from treadle.core.errors import ConfigError, DataError, ResumeError, real_number, whole_number
from treadle.core.seeds import checked_seed, preserved_generators
from treadle.data.arguments import check_functions, check_on_error, check_order, checked_context
from treadle.data.datasets.stream import is_stream
from treadle.data.fingerprint import length_of
from treadle.data.readers.fetch import Batches, Fetcher, is_something
from treadle.data.readers.indexed import IndexedReader, Reader
from treadle.data.readers.iterable import IterableReader
from treadle.data.readers.order import Order
from treadle.data.readers.skips import Skipped, Skips
from treadle.data.readers.stream import StreamReader
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pinning import PinnedSlots
from treadle.data.workers.pool import WorkerOptions
from treadle.distributed.communicator import ALL, Share

# The run's epoch, while `fit` reads an iterable that may have Loaders inside, as `tqdm(loader)` has. Their own count of
# epochs would not survive a resume, so each pass takes its seed from torch's generator, which `fit` has seeded.
WRAPPED_EPOCH: ContextVar[int | None] = ContextVar("wrapped_epoch", default=None)


class Loader:
    """Batches from a dataset, with the arguments and the batch structure of torch's `DataLoader`.

    The indices of a batch, and every draw that the dataset, `collate_fn` and `batch_transform` make from
    the global generators, follow from the seed, the epoch and the batch's number. So workers never change
    the result, and any position is a seek. Each `iter()` starts the next epoch.

    Args:
        num_workers: A count, or "auto" to choose one from measurements while it runs.
        seed: Decides the order and the draws. By default it is drawn from `generator`, or from torch's.
        batch_transform: A function from batch to batch, run after collation.
        on_error: "skip" leaves out examples that raise, and reports them.
        max_skipped: The most that an epoch may skip. By default 100, or 1% of what it has read if that is more.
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
        on_error: Literal["raise", "skip"] = "raise",
        max_skipped: int | None = None,
    ) -> None:
        del pin_memory_device, in_order  # torch ignores the first, and batches always come in order
        size = None if batch_size is None else whole_number("batch_size", batch_size)
        self._order = Order(dataset, size, bool(shuffle), drop_last, sampler, batch_sampler)
        check_order(self._order)
        check_functions(collate_fn=collate_fn, worker_init_fn=worker_init_fn, batch_transform=batch_transform)
        check_on_error(on_error, max_skipped, dataset)
        self._source = _reader_for(dataset)
        self._fetcher = Fetcher(
            dataset,
            size is not None,
            collate_fn,
            batch_transform,
            skips=on_error == "skip",
            keeps_own_order=isinstance(self._source, IterableReader),
        )
        self._skips = Skips(None if max_skipped is None else whole_number("max_skipped", max_skipped, least=0))
        options = WorkerOptions(
            prefetch_factor=2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor),
            persistent_workers=persistent_workers,
            pin_memory=pin_memory,
            timeout=real_number("timeout", timeout, "a number of seconds, or 0 for none"),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=checked_context(multiprocessing_context),
        )
        self._crew = WorkerManager(self._fetcher, options, _checked_workers(num_workers))
        self._seed_is_given = seed is not None
        if not isinstance(generator, torch.Generator | None):
            raise ConfigError(f"generator must be a torch.Generator, but is {generator!r}. A number goes in seed=.")
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
        self._seed, self._generator = checked_seed(seed), generator
        self._epoch, self._batch = 0, 0  # the position consumed
        self._started = False  # whether an `iter()` has begun that epoch

    dataset = property(attrgetter("_order.dataset"))
    drop_last = property(attrgetter("_order.drop_last"))
    sampler = property(attrgetter("_order.sampler"))
    batch_sampler = property(attrgetter("_order.batch_sampler"))
    collate_fn = property(attrgetter("_fetcher.collate_fn"))
    pin_memory = property(attrgetter("_crew.options.pin_memory"))
    timeout = property(attrgetter("_crew.options.timeout"))
    worker_init_fn = property(attrgetter("_crew.options.worker_init_fn"))
    multiprocessing_context = property(attrgetter("_crew.options.multiprocessing_context"))
    prefetch_factor = property(attrgetter("_crew.options.prefetch_factor"))
    persistent_workers = property(attrgetter("_crew.options.persistent_workers"))
    generator = property(attrgetter("_generator"))

    @property
    def batch_size(self) -> int | None:
        return self._order.batch_size if self._order.batch_sampler is None else None

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def num_workers(self) -> int | Literal["auto"]:
        """The worker count. It can be changed at any time, and applies from the next epoch."""
        return self._crew.wanted

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        if _checked_workers(value) != self._crew.wanted:
            self._crew = self._crew.succeeded_by(_checked_workers(value))

    @property
    def chosen_workers(self) -> int:
        """The worker count as a number: with "auto", the one that it is using now."""
        return self._crew.count

    @property
    def skipped(self) -> list[Skipped]:
        """The `key` and the `reason` of each example skipped in this epoch or the last, up to 10,000."""
        return list(self._skips.listed)

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self, self._next_epoch())

    def state_dict(self) -> dict[str, Any]:
        """The seed and the position consumed, whatever has been prefetched."""
        position, data = {"seed": self._seed, "epoch": self._epoch, "batch": self._batch}, self._source.state_dict()
        return position if data is None else position | {"data": data}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue from a `state_dict`."""
        if not {"seed", "epoch", "batch"} <= set(state):
            raise ResumeError(f"this is no Loader's state_dict: it has the keys {list(state)}.")
        if "data" in state:
            if set(state["data"]) != set(self._source.state_dict() or ()):
                raise ResumeError("this state_dict is of a Loader on another kind of dataset.")
            self._source.load_state_dict(state["data"])
        self._seed, self._epoch, self._batch = state["seed"], state["epoch"], state["batch"]
        self._started = False

    def close(self) -> None:
        """End the workers, and free their shared memory. A later epoch starts new ones."""
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _whole_and_unshuffled(self) -> Self:
        """A copy that drops and skips nothing and, unless a sampler decides the order, reads from first to last."""
        twin, dataset = copy.copy(self), self.dataset
        if is_stream(dataset):
            dataset = dataset._once_in_order()
        twin._order = dataclasses.replace(self._order, dataset=dataset, shuffle=False, drop_last=False)
        twin._source, twin._fetcher = _reader_for(dataset), copy.copy(self._fetcher)
        twin._fetcher.dataset, twin._fetcher.skips = dataset, False
        options = dataclasses.replace(self._crew.options, persistent_workers=False)
        twin._crew = WorkerManager(twin._fetcher, options, self.num_workers)
        return twin

    def _next_epoch(self) -> Batches:
        """Move on to the next epoch now, and return its batches with their counts."""
        if (epoch := WRAPPED_EPOCH.get()) is not None:
            drawn = int(torch.randint(2**63 - 1, (), device="cpu"))
            seed = drawn ^ (self._seed if self._seed_is_given else 0)
            return self._follow(-1, self._crew, *self._read(seed, epoch, 0))
        if self._started:
            self._epoch, self._batch = self._epoch + 1, 0
        self._started = True
        return self._follow(self._epoch, self._crew, *self._read(self._seed, self._epoch, self._batch))

    def _follow(self, epoch: int, crew: WorkerManager, length: int | None, batches: Batches) -> Batches:
        """Pass batches on, keeping the position and the caller's generators."""
        may_draw = self._fetcher.runs_user_code and crew.wanted in (0, "auto")
        with contextlib.closing(batches):
            while True:
                if may_draw:
                    with preserved_generators():
                        item = next(batches, None)
                else:
                    item = next(batches, None)
                if self._epoch == epoch:  # unless a later `iter()` has taken over
                    if item is None and self._batch == 0:
                        raise DataError(why_empty(self))
                    self._batch += 1
                    if item is None or self._batch == length:
                        self._epoch, self._batch, self._started = epoch + 1, 0, False
                if item is None:
                    return
                if item[1] or is_something(item):
                    yield item

    def _read(
        self, seed: int, epoch: int, start: int, *, ahead: int = 0, pin: bool = False, share: Share = ALL
    ) -> tuple[int | None, Batches]:
        """An epoch's length, if known, and its batches from `start` on. The position is left alone.

        Workers prefetch at least `ahead` batches. The global generators are the caller's to preserve.
        """
        crew = self._crew
        crew.news.window, crew.news.loans.pinned = ahead, PinnedSlots() if pin else None
        with preserved_generators():  # here first: the length may depend on it, and workers may share one epoch
            self._fetcher.announce(seed, epoch)
        self._fetcher.refresh()
        length, batches = self._source.read(dataclasses.replace(self._order, share=share), crew, seed, epoch, start)
        if self._fetcher.skips:
            batches = self._skips.counting(batches, self._fetcher.skipped, whole=start == 0)
        if (pin or self.pin_memory) and torch.accelerator.is_available() and not torch.backends.mps.is_available():
            batches = _pinned(batches, None if self.pin_memory else crew, crew.news.loans.pinned)
        return length, batches


class _Pass(Iterator[Any]):
    """One epoch's batches. Like `DataLoader`'s iterator, it has the loader's length."""

    def __init__(self, loader: Loader, batches: Batches) -> None:
        self._loader, self._batches = loader, batches

    def __next__(self) -> Any:
        return next(self._batches)[0]

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._batches.close()


def _reader_for(dataset: Any) -> Reader:
    if is_stream(dataset):
        return StreamReader(dataset)
    return IterableReader(dataset) if isinstance(dataset, IterableDataset) else IndexedReader()


def _checked_workers(value: object) -> int | Literal["auto"]:
    return "auto" if value == "auto" else whole_number('num_workers, unless it is "auto",', value, least=0)


def _pinned(batches: Batches, only_from: WorkerManager | None, slots: PinnedSlots | None) -> Batches:
    with contextlib.closing(slots or PinnedSlots()), contextlib.closing(batches):
        for batch, examples in batches:
            yield pinned(batch) if only_from is None or only_from.count else batch, examples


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
