"""BatchSource: how the Trainer reads any data. It opens an epoch at a position, and takes batches with their counts."""

import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from treadle.core.batch import count_examples
from treadle.core.errors import DataError, ResumeError, warn
from treadle.core.seeds import RngStream, reseed
from treadle.data.encoding import Encoding
from treadle.data.fetching.fetcher import Batches, Counted
from treadle.data.fetching.resources import restoring
from treadle.data.fingerprint import fingerprint
from treadle.data.hugging_face import is_shuffled_stream, stream_fingerprint, streams_in
from treadle.data.loader import WRAPPED_EPOCH
from treadle.data.protocol import has_state, length_of
from treadle.data.readers.order import generators_of
from treadle.data.readers.replay import Replay, remedy_for
from treadle.data.readers.sizes import EarlierSizes
from treadle.distributed.communicator import ALL, Share

PER_RANK = "ranks"  # the key of a state in which each rank has a position of its own
OF_RANKS = ".ranks_"  # in a description, marks an entry that stands for the data of all ranks but the first


class BatchSource:
    """Any iterable of batches. It resumes through its own `state_dict` if it has one, or else by replaying the epoch.

    Reading reseeds the global generators, and the caller must preserve them.
    """

    def __init__(self, data: Any, name: str, share: Share = ALL, *, may_be_empty: bool = False) -> None:
        self.data = data
        self.name = name
        self.share = share
        self.may_be_empty = may_be_empty
        self.length = length_of(data)  # in batches. An iterable dataset's may be only an estimate
        self._loaded_state: Mapping[str, Any] | None = None  # until the next `open` applies it
        self._state_before_peek: Any = None
        self._batches: Batches | None = None
        self._peeked: list[Counted] = []
        self._taken = 0
        self._expected_end: int | None = None  # the open epoch's length
        self._earlier: EarlierSizes = ()  # of this epoch's first batches, if a resume has changed the batch size
        self._replay_check: Replay | None = None
        self._kept: list[Counted] = []  # by `first`
        keeps_position = has_state(data) and not is_shuffled_stream(data)
        self._stateful = data if keeps_position else None  # the object that keeps the position, if there is one
        self._generators = generators_of(data, *self.samplers)
        self._generator_states: list[torch.Tensor] = []  # at the start of the open epoch

    @property
    def is_open(self) -> bool:
        """Whether an epoch is being read."""
        return self._batches is not None

    @property
    def survives_failure(self) -> bool:
        """Whether `state_dict` still describes the last completed step after `take` has raised."""
        return self._stateful is None

    @property
    def samplers(self) -> list[Any]:
        return []

    @property
    def encoding(self) -> Encoding | None:
        """The dataset's classes and features, if they are known."""
        return None

    @property
    def epoch_length(self) -> int | None:
        """The batches in the present epoch. This differs from `length` if its batch size was changed midway."""
        return self.length

    @property
    def replay_remedy(self) -> str | None:
        """How to resume without replaying the epoch. None if there is no replay, or it costs nothing."""
        is_replayed = self._stateful is None and not isinstance(self.data, list | tuple)
        return remedy_for(self.data) if is_replayed else None

    def prepare_for_saves(self) -> None:
        """Keep from now on what a resume needs to check its replay. A run that is never saved is spared that."""
        if (remedy := self.replay_remedy) is not None:
            self._replay_check = Replay(self.name, remedy)

    def seed_or(self, default: int) -> int:
        """The data's own seed if it has one, or else `default`."""
        return default

    def open(self, seed: int, epoch: int, start: int = 0, *, ahead: int = 0, pin: bool = False) -> None:
        """Start reading at batch `start` of an epoch. `ahead` and `pin` ask a Loader's workers to prefetch and pin."""
        self.close()
        self._taken = start
        if not start:
            self._earlier = ()
        if self._replay_check is not None:
            self._replay_check.begin(start)
        if start and self._stateful is not None and self.replay_remedy is None:
            self._warn_of_shuffle_buffer()
        self._batches = self._read(seed, epoch, start, ahead, pin)
        self._expected_end = self.epoch_length

    def take(self, count: int) -> tuple[list[Counted], bool]:
        """Up to `count` batches, and whether the epoch is known to have ended.

        It does not read ahead, as the next batch may depend on this step. So data of unknown length may end with an
        empty list.
        """
        assert self._batches is not None
        window, self._peeked = self._peeked, []
        window += itertools.islice(self._batches, count - len(window))
        self._taken += len(window)
        ended = len(window) < count
        if not ended and self._taken == self._expected_end:  # the length may be wrong, so look for one more
            self._state_before_peek = None if self._stateful is None else self._stateful.state_dict()
            self._peeked = list(itertools.islice(self._batches, 1))
            ended = not self._peeked
        if ended:
            self.close()
            self._earlier = ()
            if self._taken == 0 and not self.may_be_empty:
                raise DataError(self.why_empty())
        return window, ended

    def skip(self, seed: int, epoch: int, start: int, most: int, *, pin: bool = False) -> tuple[int, bool]:
        """Pass over some batches from `start`, and return how many, and whether the epoch has ended."""
        if not self.is_open:
            self.open(seed, epoch, start, pin=pin)
        window, ended = self.take(1)
        return len(window), ended

    def bookmark(self) -> Callable[[], None]:
        """A function that closes the source, and puts its state back to what it is now."""
        state = self.state_dict()

        def go_back() -> None:
            self.close()
            self.load_state_dict(state)

        return go_back

    def epoch(self, seed: int, *, pin: bool = False) -> Batches:
        """All batches of epoch 0, the same each time, for evaluation."""
        return self._whole_epoch(seed, pin, 1, self._generators)

    def first(self, count: int | None, seed: int, *, pin: bool = False) -> Batches:
        """The first `count` of those, or all. They are kept in memory if a later pass would not give them again."""
        with contextlib.closing(self.epoch(seed, pin=pin)) as batches:
            if count is not None and _goes_on_after_break(getattr(self.data, "dataset", self.data)):
                self._kept = self._kept or list(itertools.islice(batches, count))
            yield from self._kept or itertools.islice(batches, count)

    def _whole_epoch(self, seed: int, pin: bool, at_a_time: int, generators: list[torch.Generator]) -> Batches:
        with restoring(generators), contextlib.closing(self):
            self.open(seed, 0, pin=pin)
            while self.is_open:
                yield from self.take(at_a_time)[0]

    def counted(self) -> Iterator[Counted]:
        """An ordinary pass over the data, as in a `for` loop, with each batch's number of examples."""
        count_batch = self._batch_counter()
        return ((batch, count_batch(number, batch)) for number, batch in enumerate(self._iterate(self.data)))

    def close(self) -> None:
        """Stop reading the epoch."""
        if self._batches is not None:
            self._batches.close()
        self._batches, self._peeked = None, []

    def describe(self) -> dict[str, Any]:
        """The facts about the data that must not change when a run is resumed."""
        return {"loader": "iterable", **fingerprint(self.data), **stream_fingerprint(self.data)}

    def why_empty(self) -> str:
        """The error message for an epoch without batches."""
        if isinstance(self.data, Iterator):
            return (
                f"{self.name} gave no batches: it is an iterator, which can be read only once. "
                "Pass a Loader, a list, or an object whose __iter__ starts again."
            )
        return f"{self.name} gave no batches. Give it at least one."

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state is not None:
            return dict(self._loaded_state)
        # A replay starts at the beginning of the epoch, so it needs the samplers' generators as they were then.
        states = self._generator_states if self.is_open else [each.get_state() for each in self._generators]
        state: dict[str, Any] = {"generators": states}
        if self._stateful is not None:
            state["own"] = self._state_before_peek if self._peeked else self._stateful.state_dict()
        if self._earlier:
            state["sizes"] = self._earlier
        if self._replay_check is not None:
            state |= self._replay_check.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if PER_RANK in state:
            raise rank_count_changed(self.name)
        self._loaded_state = state
        self._earlier = state.get("sizes", ())
        if self._replay_check is not None:
            self._replay_check.load_state_dict(state)

    def _warn_of_shuffle_buffer(self) -> None:
        """A wrapper that resumes by its own state may only pass on that of a shuffled stream, which is incomplete."""
        dataset = getattr(self.data, "dataset", self.data)
        if shuffled := [each for each in streams_in(dataset) if is_shuffled_stream(each)]:
            warn(
                "inexact-resume",
                f"{self.name} resumes by its own state, and holds a shuffled Hugging Face stream. That stream's state "
                "leaves out its shuffle buffer, so this epoch misses the examples that were in it. To avoid that, "
                f"{remedy_for(shuffled[0])}.",
            )

    def _iterable(self) -> Any:
        """What is iterated for an epoch."""
        return self.data

    def _iterate(self, data: Iterable[Any]) -> Iterator[Any]:
        """Start a pass over the data, or over a copy of it."""
        return iter(data)

    def _batch_counter(self) -> Callable[[int, Any], int]:
        """A function from a batch's number and the batch to its number of examples."""
        return lambda _, batch: count_examples(batch)

    def _read(self, seed: int, epoch: int, start: int, ahead: int, pin: bool) -> Batches:
        # `set_epoch` may rewind the data, so it comes before a mid-epoch state and after an end-of-epoch one.
        if start > 0 and self._stateful is not None:
            self._set_epoch(seed, epoch)
            first = self._apply_loaded_state(epoch, start)
        else:
            first = self._apply_loaded_state(epoch, start)
            self._set_epoch(seed, epoch)
        self._generator_states = [generator.get_state() for generator in self._generators]
        return self._replay(seed, epoch, first, start)

    def _set_epoch(self, seed: int, epoch: int) -> None:
        reseed(seed, RngStream.ORDER, epoch)
        for listener in (self.data, *self.samplers):
            if hasattr(listener, "set_epoch"):
                listener.set_epoch(epoch)

    def _replay(self, seed: int, epoch: int, first: int, start: int) -> Batches:
        """Iterate over the data, whose next batch is number `first`, and discard the batches before `start`."""
        count_batch = self._batch_counter()
        scope = contextvars.copy_context()
        scope.run(WRAPPED_EPOCH.set, epoch if self._stateful is None else None)
        batches = scope.run(self._iterate, self._iterable())
        for number in itertools.count(first):
            reseed(seed, RngStream.LOAD, epoch, number)
            try:
                batch = scope.run(next, batches)
            except StopIteration:
                if number < start:
                    raise DataError(
                        f"{self.name} ended after {number} batches, but this run had already read {start} of "
                        "this epoch. Pass the data from its beginning, as when the run started."
                    ) from None
                return
            if self._replay_check is not None:
                self._replay_check.see(number, batch)
            if number >= start:
                yield batch, count_batch(number, batch)

    def _apply_loaded_state(self, epoch: int, start: int) -> int:
        """Restore the data from a loaded state, if any. Returns the number of the batch that it will give first."""
        state, self._loaded_state = self._loaded_state, None
        if state is None:
            return 0
        if getattr(self.data, "persistent_workers", False) and epoch > 0 and "own" not in state:
            iter(self._iterable())  # a DataLoader's first pass draws differently from its later ones
            warn(
                "inexact-resume",
                f"{self.name} is a DataLoader with persistent workers, whose random state is not saved. The "
                "order resumes, but random augmentation will differ. treadle.Loader resumes exactly.",
            )
            if self._replay_check is not None:  # it would only say so again
                self._replay_check.load_state_dict({})
        for generator, saved in zip(self._generators, state.get("generators", ()), strict=False):
            generator.set_state(saved)
        if self._stateful is None or "own" not in state:
            return 0
        self._stateful.load_state_dict(state["own"])
        return start


def _goes_on_after_break(data: Any) -> bool:
    """Whether iterating over `data` may begin where the last pass was left. A Hugging Face stream starts again."""
    return isinstance(data, Iterator) or (isinstance(data, Iterable) and has_state(data) and not streams_in(data))


def rank_count_changed(name: str) -> ResumeError:
    return ResumeError(
        f"{name} gives each rank data of its own, and the run was saved on another number of ranks, so its position "
        "does not carry over. Continue on as many ranks as before."
    )
