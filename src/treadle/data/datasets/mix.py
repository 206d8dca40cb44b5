"""`Mix`: several datasets in set proportions, each going round in its own shuffled laps."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

from treadle.core.digests import digest
from treadle.core.errors import ConfigError, DataError, real_number, whole_number
from treadle.core.seeds import draw_seed
from treadle.data.datasets.stream import is_stream
from treadle.data.fetching.fetcher import uses_getitems
from treadle.data.fetching.mixed import GatherMixed, Key, Picks, mixed_batches
from treadle.data.fingerprint import fingerprint
from treadle.data.loader import Loader, pipeline_of
from treadle.data.protocol import ask, length_of
from treadle.data.readers.changed_shards import shard_names
from treadle.data.readers.indexed import Reader
from treadle.data.readers.mix.indexed import MixReader
from treadle.data.readers.mix.order import MixOrder
from treadle.data.readers.mix.schedule import Stages
from treadle.data.readers.mix.streams import StreamMixReader
from treadle.distributed.communicator import ALL, Share

Weights = Mapping[str, float]


class Mix(Dataset[Any]):
    """Examples from several named sources, in proportion to their weights.

    Each source goes round in its own shuffled laps, so none of its examples comes again before all have come. A Loader
    shuffles the laps by its seed, and carries them on from epoch to epoch.

    Args:
        sources: Datasets that are read by index, or Streams, by name.
        weights: A weight for each name. Or stages: pairs of the position at which each starts, and its weights.
        size: The examples in an epoch. With a Stream among the sources, None makes the epoch endless.
    """

    def __new__(cls, sources: Any = None, *_: Any, **__: Any) -> "Mix":
        has_streams = isinstance(sources, Mapping) and any(map(is_stream, sources.values()))
        return object.__new__(StreamMix if cls is Mix and has_streams else cls)

    def __init__(
        self, sources: Mapping[str, Any], weights: Weights | Sequence[tuple[int, Weights]], size: int | None = None
    ) -> None:
        _check_sources(sources)
        self.sources = {name: _shuffled(sources[name]) for name in sorted(sources)}
        self.size = None if size is None else _checked_size(size)
        self.stages = _checked_stages(weights, list(self.sources), self.size)
        self._batch_readers = {name for name, source in self.sources.items() if uses_getitems(source)}
        if isinstance(self, StreamMix):
            return
        if any(map(is_stream, sources.values())):
            raise ConfigError("a subclass of Mix cannot have Streams. Use Mix, and give each Stream a transform.")
        if size is None:
            raise ConfigError(
                "a Mix of datasets that are read by index needs size=, the number of examples in an epoch. It may be "
                "far more than the sources have, such as 10**12 for a run that ends by its steps."
            )

    def __len__(self) -> int:
        if self.size is None:
            raise TypeError("an endless Mix has no length")
        return self.size

    def __getitem__(self, index: int | Key) -> Any:
        """The example at a position, in the first epoch of a Loader with seed 0. `mix[name, row]` is a source's row."""
        name, row = self._key(index)
        return self.sources[name][row]

    def __getitems__(self, indices: Any) -> list[Any]:
        picks = self._picks(indices)
        if not self._batch_readers:
            return [self.sources[name][row] for name, row in picks]
        examples: list[Any] = [None] * len(picks)
        for source, places in picks.by_source():
            read = self._read(picks.names[source], picks.rows[places].tolist())
            for place, example in zip(places.tolist(), read, strict=True):
                examples[place] = example
        return examples

    def _read(self, name: str, rows: list[int]) -> Sequence[Any]:
        if name not in self._batch_readers:
            return [self.sources[name][row] for row in rows]
        examples = self.sources[name].__getitems__(rows)
        if not isinstance(examples, list) or len(examples) != len(rows):
            raise DataError(
                f"the __getitems__ of source {name!r} does not return a list with an example for each index, so its "
                "examples cannot be mixed with others. Make it return one, and collate in the Loader's collate_fn."
            )
        return examples

    def _picks(self, indices: Any) -> Picks:
        if isinstance(indices, Picks):
            return indices
        indices = list(indices)
        if self._is_run(indices):  # as a DataLoader asks for. One seek then serves them all
            return self._fixed_order.picks(0, 0, int(indices[0]), len(indices))
        names = list(self.sources)
        keys = [self._key(index) for index in indices]
        return Picks(names, np.array([names.index(name) for name, _ in keys]), np.array([row for _, row in keys]))

    def _is_run(self, indices: list[Any]) -> bool:
        if not (indices and isinstance(indices[0], int | np.integer) and 0 <= indices[0] <= len(self) - len(indices)):
            return False
        return indices == list(range(indices[0], indices[0] + len(indices)))

    def _key(self, index: Any) -> Key:
        if not isinstance(index, tuple):
            [key] = self._fixed_order.picks(0, 0, _within(index, len(self), "the Mix"), 1)
            return key
        name, row = index
        if name not in self.sources:
            raise IndexError(f"the Mix has no source {name!r}")
        return name, _within(row, len(self.sources[name]), f"source {name!r}")

    @functools.cached_property
    def _fixed_order(self) -> MixOrder:
        return self._mix_order()

    def _mix_order(self) -> MixOrder:
        return MixOrder(self.stages, len(self), {name: len(source) for name, source in self.sources.items()})

    def _mixed_sources(self) -> list[Any]:
        return list(self.sources.values())

    def _loader_reader(self) -> Reader:
        return MixReader()

    def _whole_batches(self) -> GatherMixed | None:
        return mixed_batches(self._mixed_sources(), self._picks)

    def _once_in_order(self) -> Any:
        return Subset(self, range(len(self)))

    def _description(self) -> dict[str, Any]:
        described = {"order": "a Mix of Streams" if isinstance(self, StreamMix) else "a Mix", "length": self.size}
        described |= {"weights": _in_words(self.stages), "sources": ", ".join(self.sources)}
        for name, source in self.sources.items():
            described |= {f"sources.{name}.{kind}": value for kind, value in fingerprint(source).items()}
            if is_stream(source) and not ask(source, "_listed_files"):  # whose fingerprint only counts its shards
                described[f"sources.{name}.shards.listed"] = digest(shard_names(source.shards)[1:]).hex()
        return described


class StreamMix(Mix, IterableDataset[Any]):
    """What `Mix(...)` gives if any source is a Stream. It can only be read in sequence."""

    _passes = 0

    def __iter__(self) -> Iterator[Any]:
        """Yield the examples one by one, for use without a Loader. Read this way, a Mix cannot resume."""
        info = get_worker_info()
        if info is None:
            seed, share = draw_seed(), ALL
        else:  # workers must agree on the seed, and persistent ones keep theirs from epoch to epoch
            self._passes += 1
            seed, share = (info.seed - info.id + self._passes) % 2**64, Share(info.id, info.num_workers)
        pipeline = pipeline_of(Loader(self, None, collate_fn=lambda example: example, seed=seed))
        _, examples = pipeline.read(seed, 0, 0, share=share)
        for number, (example, _) in enumerate(pipeline.preserving_generators(examples)):
            if share.has(number):
                yield example

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError("a Mix that has a Stream cannot be read by index")

    def _loader_reader(self) -> Reader:
        return StreamMixReader()

    def _whole_batches(self) -> None:
        return None

    def _once_in_order(self) -> NoReturn:
        raise ConfigError(
            "the examples of a Mix that has a Stream have no order that predictions could be matched with. "
            "Predict on each source by itself."
        )


def _shuffled(source: Any) -> Any:
    return ask(source, "_shuffled") if is_stream(source) else source


def _within(index: Any, length: int, holder: str) -> int:
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"{holder} has {length} examples, and no index {number}")
    return number % length


def _in_words(stages: Stages) -> str:
    """Each stage's shares, for the message about a resume with other weights."""
    words = []
    for start, weights in stages:
        shares = ", ".join(f"{name} {weight / sum(weights.values()):.12g}" for name, weight in weights.items())
        words.append(f"from {start}: {shares}" if start else shares)
    return "; ".join(words)


def _check_sources(sources: object) -> None:
    if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
        given = f"has the keys {list(sources)}" if isinstance(sources, Mapping) else f"is a {type(sources).__name__}"
        raise ConfigError(f'sources must be datasets by name, such as {{"web": web, "code": code}}, but {given}.')
    for name, source in sources.items():
        if is_stream(source):
            continue
        if isinstance(source, Loader | DataLoader):
            raise ConfigError(f"source {name!r} is a loader. Mix the datasets, and give the Mix to one Loader.")
        is_readable = hasattr(source, "__getitem__") and not isinstance(source, IterableDataset | str | bytes | dict)
        if not is_readable or length_of(source) is None:
            raise ConfigError(
                f"source {name!r} must have __getitem__ and __len__, or be a treadle.data.Stream, but is a "
                f"{type(source).__name__}. To mix what can only be iterated, read its files with a Stream."
            )
        if not len(source):
            raise ConfigError(f"source {name!r} is empty. Check its path, its filter or its split.")


def _checked_size(size: object) -> int:
    number = whole_number("size", size)
    if number >= 2**63:
        raise ConfigError(f"size must be below 2**63, but is {number}.")
    return number


def _checked_stages(weights: Any, names: list[str], size: int | None) -> Stages:
    given = [(0, weights)] if isinstance(weights, Mapping) else weights
    if not (isinstance(given, list | tuple) and given and all(map(_is_stage, given))):
        raise ConfigError(
            'weights must be by name, such as {"web": 0.7, "code": 0.3}, or a list of stages, such as '
            f"[(0, {{...}}), (800_000, {{...}})], but is {weights!r:.200}."
        )
    starts = [whole_number("the position of a stage", start, least=0) for start, _ in given]
    if starts[0] != 0 or any(a >= b for a, b in itertools.pairwise(starts)):
        raise ConfigError(f"the stages must start at 0, and each later than the last, but start at {starts!s:.200}.")
    if size is not None and starts[-1] >= size:
        raise ConfigError(
            f"the stage at {starts[-1]:,} would never start, as an epoch has size={size:,} examples, and each goes "
            "through the stages anew. Raise size, or leave the stage out."
        )
    stages = [(start, _checked_weights(each, names, start)) for start, (_, each) in zip(starts, given, strict=True)]
    if unweighted := [name for name in names if not any(name in each for _, each in given)]:
        raise ConfigError(f"source {unweighted[0]!r} has no weight. Give it one, or 0 to leave it unread.")
    return stages


def _is_stage(stage: object) -> bool:
    return isinstance(stage, list | tuple) and len(stage) == 2 and isinstance(stage[1], Mapping)


def _checked_weights(weights: Mapping[Any, Any], names: list[str], start: int) -> dict[str, float]:
    """A weight for every source. One that the stage does not name gets 0."""
    where = f" in the stage at {start:,}" if start else ""
    checked = dict.fromkeys(names, 0.0)
    for name, weight in weights.items():
        if name not in checked:
            raise ConfigError(f"the weight of {name!r}{where} names no source. The sources are {names}.")
        checked[name] = real_number(f"the weight of {name!r}{where}", weight, "a finite number, 0 or more")
    if not any(checked.values()):
        raise ConfigError(f"the weights{where} are all 0. Give at least one source a weight above 0.")
    return checked
