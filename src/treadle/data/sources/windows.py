"""Windows: the batches that make up one optimizer step. Without gradient accumulation, a window is one batch."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.source import BatchSource
from treadle.data.sources.transfer import transfer_to


class Batch(NamedTuple):
    """A batch, or a micro-batch that is part of one, with its size and the batch's number in the epoch."""

    data: Any
    examples: int
    number: int = 0
    loaded: Any = None  # `data` as it was before `to`. Unlike the copy, it can be read without waiting for the device
    is_stand_in: bool = False  # a copy of another rank's batch, which counts for nothing
    first_row: int = 0  # for a micro-batch: where in its batch it begins

    @property
    def is_empty(self) -> bool:
        """Whether this only holds a place: the batch is another rank's, or all of its examples were skipped."""
        return not self.examples and self.data is None

    def to(self, device: torch.device) -> "Batch":
        if self.loaded is not None:  # it is there already
            return self
        moved = transfer_to(device)(self.data, device)
        return Batch(moved, self.examples, self.number, self.data, self.is_stand_in, self.first_row)


class WindowInfo(NamedTuple):
    """Where in a run a window is, and what it took to load."""

    step: int  # the number of the step that it is for, from 1
    seed: int | None = None  # of the step's random draws. With None, the global generators run on as they are
    epoch: int = 0
    numbers: range = range(0)  # of its batches in the epoch
    ends_epoch: bool = False
    examples: int = 0
    data_wait: float = 0.0  # seconds


@dataclass(slots=True)
class Window:
    """The batches of one step. Iterating gives each on the device, moved only when its turn comes."""

    batches: list[Batch]
    device: torch.device
    info: WindowInfo

    @classmethod
    def of(cls, loaded: Sequence[Counted], device: torch.device, info: WindowInfo) -> "Window":
        numbered = enumerate(loaded, info.numbers.start)
        return cls([Batch(data, examples, number) for number, (data, examples) in numbered], device, info)

    def __iter__(self) -> Iterator[Batch]:
        for batch in self.batches:
            if not batch.is_empty:
                yield batch.to(self.device)


class RunPosition(Protocol):
    step: int
    epoch: int
    batch: int


@dataclass
class WindowSource:
    """Reads the training data a window at a time."""

    source: BatchSource
    device: torch.device
    size: int  # the batches in a window, over all ranks
    accumulate: int  # how many of them are this rank's
    data_seed: int
    step_seed: int

    def windows(self, position: RunPosition) -> Iterator[Window]:
        """The rest of the epoch. The last window may be short, or empty if the data's end showed only then."""
        yield self.read(position)
        while self.source.is_open:
            yield self.read(position)

    def read(self, position: RunPosition) -> Window:
        source, began = self.source, time.perf_counter()
        if not source.is_open:
            pin = self.device.type == "cuda"
            source.open(self.data_seed, position.epoch, position.batch, ahead=self.accumulate, pin=pin)
        loaded, ends_epoch = source.take(self.size)
        numbers = range(position.batch, position.batch + len(loaded))
        examples = sum([examples for _, examples in loaded])
        data_wait = time.perf_counter() - began
        info = WindowInfo(position.step + 1, self.step_seed, position.epoch, numbers, ends_epoch, examples, data_wait)
        return Window.of(loaded, self.device, info)
