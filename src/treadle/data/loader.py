"""The Loader: `DataLoader`'s arguments, with every batch a function of `(seed, epoch, number)`."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from torch.utils.data.graph_settings import apply_shuffle_settings

from treadle.core.batch import pinned
from treadle.core.errors import ConfigError, DataError, ResumeError, real_number, warn, whole_number
from treadle.core.seeds import checked_seed, draw_seed, preserved_generators
from treadle.data.fetching.fetcher import Batches, Fetcher, is_something
from treadle.data.fetching.skips import SkipLog, Skipped
from treadle.data.protocol import ask, is_mix, length_of
from treadle.data.readers.accelerate import tell_if_unprepared
from treadle.data.readers.arguments import check_functions, check_on_error, check_order, checked_context
from treadle.data.readers.indexed import IndexedReader, Reader
from treadle.data.readers.iterable import IterableReader
from treadle.data.readers.order import Order
from treadle.data.readers.sizes import EarlierSizes
from treadle.data.workers.manager import WorkerManager
from treadle.data.workers.pinning import PinnedSlots
from treadle.data.workers.pool import WorkerOptions
from treadle.distributed.communicator import ALL, Share

# The run's epoch, set while `fit` reads an iterable that may wrap a Loader, such as `tqdm(loader)`. That Loader's own
# epoch count would be lost in a resume, so it draws each epoch's seed from torch's generator, which `fit` has seeded.
WRAPPED_EPOCH: ContextVar[int | None] = ContextVar("wrapped_epoch", default=None)


if TYPE_CHECKING:  # so that a bare `Loader` is a complete type. Python's own TypeVar has a default only from 3.13
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


def _argument(path: str) -> Any:
    """A Loader's attribute for one of its arguments, which is kept at `path` and cannot be changed."""

    def refuse(loader: object, value: object) -> None:
        name = path.rpartition(".")[2].lstrip("_")
        raise AttributeError(f"a Loader's {name} cannot be changed. Make a new Loader with that {name}.")

    return property(attrgetter(path), refuse)


class Loader(Generic[T_co]):
    """Batches from a dataset, with the arguments and the batch structure of torch's `DataLoader`.

    The seed, the epoch and a batch's number decide its indices, and every random draw that the dataset, `collate_fn`
    and `batch_transform` make from the global generators. So the number of workers never changes a batch, and
    resuming jumps straight to the saved position. Each `iter()` starts the next epoch.

    Args:
        num_workers: A count, or "auto" to choose one from measurements while it runs.
        seed: Decides the order and the draws. By default it is drawn from `generator`, or from torch's.
        batch_transform: A function from batch to batch, run after collation.
        on_error: "skip" leaves out examples that raise, and reports them.
        max_skipped: The most examples that an epoch may skip. By default 100, or 1% of those read if that is more.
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
        self._pin_memory_device = pin_memory_device  # only to be read back: torch ignores it too
        self._in_order = in_order  # likewise: False allows any order, and batches always come in the sampler's
        if shuffle and isinstance(dataset, IterDataPipe):  # which shuffles by itself, once it is told to
            dataset, shuffle = apply_shuffle_settings(dataset, shuffle=True), False
        if is_mix(dataset):  # which shuffles itself. Another shuffle would undo its shares and its stages
            shuffle = False
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        order = Order(dataset, batch_size, bool(shuffle), drop_last, sampler, batch_sampler)
        reader = _reader_for(dataset)
        check_order(order, reader)
        check_functions(collate_fn=collate_fn, worker_init_fn=worker_init_fn, batch_transform=batch_transform)
        check_on_error(on_error, max_skipped, reader)
        fetcher = Fetcher(
            dataset,
            batch_size is not None,
            collate_fn,
            batch_transform,
            skips_errors=on_error == "skip",
            seeds_dataset=not reader.calls_dataset_iter,
        )
        skips = SkipLog(None if max_skipped is None else whole_number("max_skipped", max_skipped, least=0))
        options = WorkerOptions(
            prefetch_factor=2 if prefetch_factor is None else whole_number("prefetch_factor", prefetch_factor),
            persistent_workers=persistent_workers,
            pin_memory=pin_memory,
            timeout=real_number("timeout", timeout, "a number of seconds, or 0 for none"),
            worker_init_fn=worker_init_fn,
            multiprocessing_context=checked_context(multiprocessing_context),
        )
        manager = WorkerManager(fetcher, options, _checked_workers(num_workers))
        self._pipeline = Pipeline(order, reader, fetcher, manager, skips, seed_is_given=seed is not None)
        if not isinstance(generator, torch.Generator | None):
            raise ConfigError(f"generator must be a torch.Generator, but is {generator!r}. A number goes in seed=.")
        self._generator = generator
        self._seed = draw_seed(generator) if seed is None else checked_seed(seed)
        self._epoch = 0
        self._batch = 0  # batches of this epoch that the caller has taken
        self._started = False  # whether an `iter()` has begun this epoch
        self._is_fresh = True  # until the first `iter()`

    dataset = _argument("_pipeline.order.dataset")
    drop_last = _argument("_pipeline.order.drop_last")
    sampler = _argument("_pipeline.order.sampler")
    batch_sampler = _argument("_pipeline.order.batch_sampler")
    collate_fn = _argument("_pipeline.fetcher.collate_fn")
    pin_memory = _argument("_pipeline.manager.options.pin_memory")
    timeout = _argument("_pipeline.manager.options.timeout")
    worker_init_fn = _argument("_pipeline.manager.options.worker_init_fn")
    multiprocessing_context = _argument("_pipeline.manager.options.multiprocessing_context")
    prefetch_factor = _argument("_pipeline.manager.options.prefetch_factor")
    persistent_workers = _argument("_pipeline.manager.options.persistent_workers")
    generator = _argument("_generator")
    pin_memory_device = _argument("_pin_memory_device")
    in_order = _argument("_in_order")

    @property
    def batch_size(self) -> int | None:
        return self._pipeline.order.batch_size if self.batch_sampler is None else None

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def num_workers(self) -> int | Literal["auto"]:
        """The worker count. It can be changed at any time, and applies from the next epoch."""
        return self._pipeline.manager.requested

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        if _checked_workers(value) != self.num_workers:
            manager = self._pipeline.manager.with_count(_checked_workers(value))
            self._pipeline = dataclasses.replace(self._pipeline, manager=manager)

    @property
    def chosen_workers(self) -> int:
        """The worker count as a number: with "auto", the one in use now."""
        manager = self._pipeline.manager
        return 0 if manager.wants_no_workers else manager.count

    @property
    def skipped(self) -> list[Skipped]:
        """The `key` and the `reason` of each example skipped in the latest epoch, up to 10,000."""
        return list(self._pipeline.skips.listed)

    def __len__(self) -> int:
        return len(self._pipeline.order)

    def __iter__(self) -> Iterator[Any]:
        if self._is_fresh and WRAPPED_EPOCH.get() is None:
            self._is_fresh = False
            tell_if_unprepared()
        return _EpochIterator(self, self._next_epoch())

    def __copy__(self) -> Self:
        """A Loader on the same dataset and at the same position, which moves on and has workers by itself."""
        pipeline = self._pipeline
        parts = dataclasses.replace(
            pipeline,
            reader=copy.deepcopy(pipeline.reader, memo={id(self.dataset): self.dataset}),
            manager=copy.copy(pipeline.manager),
            skips=copy.copy(pipeline.skips),
        )
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _pipeline=parts)
        return clone

    def state_dict(self) -> dict[str, Any]:
        """The seed, and the position after the last batch that was taken. Prefetched batches do not count."""
        position: dict[str, Any] = {"seed": self._seed, "epoch": self._epoch, "batch": self._batch}
        position |= self._pipeline.order.state_dict()
        if self._batch:
            position["batch_size"] = self._any_batch_size()
        reader_state = self._pipeline.reader.state_dict()
        return position if reader_state is None else position | {"data": reader_state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter()` continue from a `state_dict`."""
        if not {"seed", "epoch", "batch"} <= set(state):
            raise ResumeError(f"this is no Loader's state_dict: it has the keys {list(state)}.")
        if "data" in state:
            if set(state["data"]).isdisjoint(self._pipeline.reader.state_dict() or ()):
                raise ResumeError("this state_dict is of a Loader on another kind of dataset.")
            self._pipeline.reader.load_state_dict(state["data"])
        self._warn_of_other_batch_size(state)
        self._pipeline = self._pipeline.keyed(self._pipeline.order.may_stay_keyed(state))
        self._seed, self._epoch, self._batch = state["seed"], state["epoch"], state["batch"]
        self._started = False

    def close(self) -> None:
        """End the workers, and free their shared memory. A later epoch starts new ones."""
        self._pipeline.manager.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _any_batch_size(self) -> int | None:
        """The batch size, also if it is a batch sampler's."""
        size = getattr(self.batch_sampler, "batch_size", self.batch_size)
        return size if type(size) is int else None

    def _warn_of_other_batch_size(self, state: Mapping[str, Any]) -> None:
        now = self._any_batch_size()
        saved = state.get("batch_size", now)
        if state["batch"] and saved != now and not self._pipeline.reader.keeps_position:
            warn(
                "inexact-resume",
                f"this state_dict counts batches of {saved}, and the Loader's batch_size is {now}, so the rest of this "
                "epoch repeats or misses examples. Keep the size until the epoch ends, or resume through fit, which "
                "goes on at the next example.",
            )

    def _next_epoch(self) -> Batches:
        """Start the next epoch now, and return its batches with their example counts."""
        pipeline = self._pipeline
        if (run_epoch := WRAPPED_EPOCH.get()) is not None:  # the run keeps the position
            seed = draw_seed() ^ (self._seed if pipeline.seed_is_given else 0)
            _, batches = pipeline.read(seed, run_epoch, 0)
            return _without_placeholders(pipeline.preserving_generators(batches))
        if self._started:  # the last epoch was broken off
            self._end_epoch()
        self._started = True
        length, batches = pipeline.read(self._seed, self._epoch, self._batch)
        batches = pipeline.preserving_generators(batches)
        return _without_placeholders(self._advancing_position(batches, self._epoch, length))

    def _advancing_position(self, batches: Batches, epoch: int, length: int | None) -> Batches:
        """Yield an epoch's batches, and move the position past each, unless a later `iter()` has taken over."""
        with contextlib.closing(batches):
            for item in batches:
                if self._epoch == epoch:
                    self._batch += 1
                    if self._batch == length:
                        self._end_epoch()
                yield item
        if self._epoch == epoch:  # its length was not known
            if self._batch == 0:
                raise DataError(why_no_batches(self, "the loader"))
            self._end_epoch()

    def _end_epoch(self) -> None:
        self._epoch += 1
        self._batch = 0
        self._started = False


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """The parts that make a Loader's batches. `fit` reads through this, since it keeps the position itself."""

    order: Order
    reader: Reader
    fetcher: Fetcher
    manager: WorkerManager
    skips: SkipLog
    seed_is_given: bool  # by the user, and not drawn

    def keyed(self, may_be_keyed: bool) -> Self:
        """The same parts, with an order that may or may not be a keyed permutation."""
        return dataclasses.replace(self, order=dataclasses.replace(self.order, may_be_keyed=may_be_keyed))

    def read(
        self,
        seed: int,
        epoch: int,
        start: int,
        *,
        ahead: int = 0,
        pin: bool = False,
        share: Share = ALL,
        earlier: EarlierSizes = (),
    ) -> tuple[int | None, Batches]:
        """An epoch's length, if known, and its batches from number `start` on. Reading reseeds the global generators.

        Workers prefetch at least `ahead` batches. With `pin`, batches from workers come in pinned memory.
        """
        pinned_slots = PinnedSlots()
        self.manager.ledger.begin_epoch(ahead, pinned_slots if pin else None)
        with preserved_generators():
            self.fetcher.set_epoch(seed, epoch)  # here as well as in workers: the dataset's length may depend on it
        self.fetcher.refresh()
        order = dataclasses.replace(self.order, share=share, earlier=earlier)
        length, batches = self.reader.read(order, self.fetcher, self.manager, seed, epoch, start)
        if self.fetcher.skips_errors:
            batches = self.skips.counting(batches, self.fetcher.skipped, is_whole_epoch=start == 0)
        wants_pinning = (pin or self.manager.options.pin_memory) and self.fetcher.resident is None
        if wants_pinning and torch.accelerator.is_available() and not torch.backends.mps.is_available():
            batches = self._pinned(batches, pinned_slots)
        return length, batches

    def preserving_generators(self, batches: Batches) -> Batches:
        """Yield `batches`, and put the caller's global generators back after loading each."""
        may_load_here = self.manager.wants_no_workers or self.manager.requested == "auto"
        return _preserving_generators(batches) if may_load_here and self.fetcher.runs_user_code else batches

    def _pinned(self, batches: Batches, slots: PinnedSlots) -> Batches:
        with contextlib.closing(slots), contextlib.closing(batches):
            for batch, examples in batches:
                should_pin = self.manager.options.pin_memory or self.manager.count > 0
                yield pinned(batch) if should_pin else batch, examples


def pipeline_of(loader: Loader) -> Pipeline:
    """A Loader's parts, for the rest of Treadle. It is a function so that it adds no public name to `Loader`."""
    return loader._pipeline


def counted_epoch(loader: Loader) -> Batches:
    """Like `iter(loader)`, but each batch comes with its number of examples."""
    return loader._next_epoch()


class _EpochIterator(Iterator[Any]):
    """One epoch's batches. Like `DataLoader`'s iterator, it has the loader's length."""

    def __init__(self, loader: Loader, batches: Batches) -> None:
        self._loader = loader
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)[0]

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._batches.close()


def _preserving_generators(batches: Batches) -> Batches:
    with contextlib.closing(batches):
        while True:
            with preserved_generators():
                item = next(batches, None)
            if item is None:
                return
            yield item


def _without_placeholders(batches: Batches) -> Batches:
    """Leave out the batches whose examples were all skipped."""
    with contextlib.closing(batches):
        yield from filter(is_something, batches)


def _reader_for(dataset: Any) -> Reader:
    chosen: Reader | None = ask(dataset, "_loader_reader")
    return chosen or (IterableReader(dataset) if isinstance(dataset, IterableDataset) else IndexedReader())


def _checked_workers(value: object) -> int | Literal["auto"]:
    return "auto" if value == "auto" else whole_number('num_workers, unless it is "auto",', value, least=0)


def why_no_batches(loader: Loader | DataLoader[Any], name: str) -> str:
    """The error message for a loader whose epoch has no batches: the cause, and the remedy."""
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
