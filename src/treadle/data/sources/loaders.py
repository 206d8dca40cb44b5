"""The sources for torch's DataLoader and for Treadle's Loader."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, IterDataPipe, default_collate

from treadle.core.batch import count_examples
from treadle.core.digests import digest
from treadle.core.errors import warn
from treadle.core.torch_compat import copy_data_loader, persistent_iterator
from treadle.data.datasets.stream import is_stream
from treadle.data.encoding import Encoding, encoding_of
from treadle.data.fetching.fetcher import Batches, Counted
from treadle.data.fetching.snapshot import Snapshot, differences, snapshot, warn_of_stale_workers
from treadle.data.fingerprint import fingerprint, paths_among, sampler_fingerprint
from treadle.data.hugging_face import stream_fingerprint
from treadle.data.loader import Loader, counted_epoch, pipeline_of, why_no_batches
from treadle.data.protocol import length_of
from treadle.data.readers.changed_shards import shard_names
from treadle.data.readers.order import samplers_of
from treadle.data.readers.replay import hash_of, remedy_for, sample_of
from treadle.data.readers.sizes import ResizedBatches, examples_before
from treadle.data.sources.clone import is_map_style
from treadle.data.sources.counting import with_sizes
from treadle.data.sources.source import BatchSource
from treadle.distributed.communicator import ALL, Share

_SIZE_NAME = re.compile(r"batch_size$|per_batch$|budget$|^_?max_")

# By a DataLoader's iterator: what its persistent workers have a copy of. They outlive a call of `fit`.
_copied = weakref.WeakKeyDictionary[Any, Snapshot]()


class _DatasetSource(BatchSource):
    """What the two kinds of loader have in common: a dataset, and samplers."""

    @property
    def samplers(self) -> list[Any]:
        return samplers_of(self.data)

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        return encoding_of(self.data.dataset)

    @property
    def epoch_length(self) -> int | None:
        if not self._earlier or self.length is None:
            return self.length
        batching = self.data if self.data.batch_sampler is None else self.data.batch_sampler
        examples = length_of(batching.sampler) or len(self.data.dataset)
        done = self._earlier[-1][0]
        batches, rest = divmod(examples - examples_before(done, self._earlier, 1), batching.batch_size)
        return int(done + batches + (1 if rest and not batching.drop_last else 0))

    def _sizes_in_samplers(self) -> dict[str, str]:
        """The settings by which samplers cut batches, such as `max_tokens`, apart from the loader's own batch size."""
        sizes = [
            f"{name}={value}"
            for sampler in self.samplers
            for name, value in sorted(getattr(sampler, "__dict__", {}).items())
            if type(value) in (int, float) and _SIZE_NAME.search(name)
            if not (sampler is self.data.batch_sampler and name == "batch_size")
        ]
        return {"batch_size.sampler": ", ".join(sizes)} if sizes else {}

    def why_empty(self) -> str:
        return why_no_batches(self.data, self.name)


class DataLoaderSource(_DatasetSource):
    """A DataLoader, which resumes as any iterable does."""

    _latest_size: int | None = None  # of the batch that was read last, if the DataLoader knew it

    @property
    def replay_remedy(self) -> str | None:
        if self._stateful is not None:
            return None
        if is_stream(self.data.dataset) or not isinstance(self.data.dataset, IterableDataset):
            return "use treadle.Loader, which jumps straight there"
        return remedy_for(self.data.dataset)

    def describe(self) -> dict[str, Any]:
        return {
            "loader": "DataLoader",
            "batch_size": getattr(self.data.batch_sampler, "batch_size", None),
            "drop_last": self.data.drop_last,
            "order": ", ".join(map(sampler_fingerprint, self.samplers)),
            **self._sizes_in_samplers(),
            **fingerprint(self.data.dataset),
            **stream_fingerprint(self.data.dataset),
        }

    def _iterable(self) -> Any:
        return self._loader

    @functools.cached_property
    def _loader(self) -> Any:
        """The DataLoader, or a copy that can change its batch size. It is made once: its workers may be persistent."""
        if not self._earlier:
            return self.data
        return copy_data_loader(self.data, batch_sampler=ResizedBatches(self.data.batch_sampler, lambda: self._earlier))

    def _examples_in_even_batches(self) -> int | None:
        """The examples in an epoch, if the DataLoader's arguments settle the size of each batch."""
        sampler = self.data.batch_sampler
        return length_of(sampler.sampler) if self.data.in_order and type(sampler) is BatchSampler else None

    def _iterate(self, data: Any) -> Iterator[Any]:
        has_even_batches = self._examples_in_even_batches() is not None
        batches = iter(data) if has_even_batches else map(self._noting_size, with_sizes(data))
        _check_persistent_workers(data)
        return batches

    def _noting_size(self, item: tuple[Any, int | None]) -> Any:
        batch, self._latest_size = item
        return batch

    def _batch_counter(self) -> Callable[[int, Any], int]:
        """Count from the DataLoader's arguments, or as it loads, and only failing that from the batch's contents."""
        sampler = self.data.batch_sampler
        if (total := self._examples_in_even_batches()) is not None:
            earlier, size = self._earlier, sampler.batch_size
            return lambda number, _: min(size, total - examples_before(number, earlier, size))
        return lambda _, batch: self._latest_size or self._count_contents(batch)

    def _count_contents(self, batch: Any) -> int:
        lists_are_fields = self.data.collate_fn is default_collate
        return count_examples(tuple(batch) if lists_are_fields and type(batch) is list else batch)


def _check_persistent_workers(loader: Any) -> None:
    """Warn if the dataset has changed since a DataLoader's persistent workers got their copy of it."""
    iterator = persistent_iterator(loader)
    if iterator is None or isinstance(loader.dataset, IterDataPipe):  # whose seeds torch changes in every process
        return
    now = snapshot({"dataset": loader.dataset, "collate_fn": loader.collate_fn})
    if changed := differences(_copied.get(iterator, now), now, additions=False):
        warn_of_stale_workers(
            changed[0],
            "Pass persistent_workers=False, or use treadle.Loader, which calls the dataset's set_epoch in each worker.",
        )
    _copied[iterator] = now


class LoaderSource(_DatasetSource):
    """A Loader, which jumps straight to any position. It has a position to save only if its dataset is iterable."""

    def __init__(self, data: Loader, name: str, share: Share = ALL, *, may_be_empty: bool = False) -> None:
        super().__init__(data, name, share, may_be_empty=may_be_empty)
        self._reader = pipeline_of(data).reader
        self._stateful = None if self._reader.state_dict() is None else self._reader
        self._generators = []  # the Loader seeds its samplers' generators for each epoch
        self._may_be_keyed = True
        self._of_stream: dict[str, Any] = {}
        self._sampled: Any = None  # the first items that the sampler, if there is one, gave for this epoch

    @property
    def survives_failure(self) -> bool:
        return self._reader.can_rewind or not self._reader.keeps_position

    @property
    def replay_remedy(self) -> str | None:
        return self._reader.replay_remedy

    def prepare_for_saves(self) -> None:
        """Save a Stream's shards by name, for a resume to tell which are new. A reader checks its own replay."""
        if is_stream(stream := self.data.dataset):
            self._of_stream = {"stream": {"shards": shard_names(stream.shards), "shuffle": stream.shuffle}}

    def seed_or(self, default: int) -> int:
        return int(self.data.seed)

    def take(self, count: int) -> tuple[list[Counted], bool]:
        if not self._reader.can_rewind:
            return super().take(count)
        before = self.state_dict()
        try:
            return super().take(count)
        except BaseException:
            self._loaded_state = before
            raise

    def skip(self, seed: int, epoch: int, start: int, most: int, *, pin: bool = False) -> tuple[int, bool]:
        """Batches that are read by index need not be loaded, so one that cannot be loaded can be skipped too."""
        length = self.epoch_length
        if length is None or self.samplers or not is_map_style(self.data):
            return super().skip(seed, epoch, start, most, pin=pin)
        self.open(seed, epoch, start)  # this loads no batch. It applies the saved state, and a Mix's new weights
        self.close()
        left = max(length - start, 0)
        if most >= left:
            self._earlier = ()
        return min(most, left), most >= left

    def state_dict(self) -> dict[str, Any]:
        of_order = pipeline_of(self.data).order.state_dict() if self._may_be_keyed else {}
        is_reading_sampler = self._sampled is not None and self._loaded_state is None
        of_sampler = {"sampled": self._hash_of_sampled()} if is_reading_sampler else {}
        return super().state_dict() | of_order | of_sampler | self._of_stream

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._may_be_keyed = pipeline_of(self.data).order.may_stay_keyed(state)

    def counted(self) -> Iterator[Counted]:
        return counted_epoch(self.data)

    def describe(self) -> dict[str, Any]:
        pipeline = pipeline_of(self.data)
        return {
            "loader": "Loader",
            "batch_size": getattr(self.data.batch_sampler, "batch_size", self.data.batch_size),
            "drop_last": self.data.drop_last,
            "shuffle": pipeline.order.shuffle,
            "seed": self.data.seed if pipeline.seed_is_given else None,
            "order": ", ".join(map(sampler_fingerprint, self.samplers)) or None,
            **self._sizes_in_samplers(),
            **fingerprint(self.data.dataset),
            **stream_fingerprint(self.data.dataset),
            **self._shards_that_are_no_paths(),
        }

    def _shards_that_are_no_paths(self) -> dict[str, str]:
        """A Stream's own fingerprint only counts these."""
        stream = self.data.dataset
        if not is_stream(stream) or paths_among(stream.shards):
            return {}
        return {"shards.listed": digest(shard_names(stream.shards)[1:]).hex()}

    def _read(self, seed: int, epoch: int, start: int, ahead: int, pin: bool) -> Batches:
        state, self._loaded_state = self._loaded_state, None
        if state is not None and "own" in state:
            self._reader.load_state_dict(state["own"])
        pipeline = pipeline_of(self.data).keyed(self._may_be_keyed)
        share = dataclasses.replace(self.share, confirm=self._keep_sampled)
        length, batches = pipeline.read(seed, epoch, start, ahead=ahead, pin=pin, share=share, earlier=self._earlier)
        if start and state is not None and state.get("sampled") not in (None, self._hash_of_sampled()):
            warn(
                "inexact-resume",
                f"the sampler of {self.name} begins this epoch with other examples than the run had read, so the rest "
                "of the epoch may repeat some and miss others. Either the sampler has changed, or it shuffles with a "
                "generator of its own. Seed that in its set_epoch(epoch), or draw from the global generators.",
            )
        if length is not None and not self._earlier:
            self.length = length
        return batches

    def _keep_sampled(self, first: Any) -> None:
        self.share.confirm(first)
        self._sampled = first

    def _hash_of_sampled(self) -> str | None:
        """A hash of as many items as batches have been taken. A new batch size leaves those as they are."""
        return None if self._sampled is None else hash_of(sample_of(self._sampled[: self._taken]))
