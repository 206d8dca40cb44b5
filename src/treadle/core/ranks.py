"""The processes that train one model together, and the one process that trains it alone."""

import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def rank() -> int:
    """This process's number among those that train together, from 0."""
    return dist.get_rank() if _has_group() else _from_torchrun("RANK", 0)


def ranks() -> int:
    """How many processes train together. It is 1 unless torchrun started this one, or it has a process group."""
    return dist.get_world_size() if _has_group() else _from_torchrun("WORLD_SIZE", 1)


@dataclass(frozen=True)
class Share:
    """One rank's part of the batches."""

    rank: int = 0
    count: int = 1
    confirm: Callable[[Any], None] = lambda order: None  # that the beginning of an epoch is the same on all ranks

    def has(self, number: int) -> bool:
        return number % self.count == self.rank


ALL = Share()


class Ranks:
    """A process that is alone, so that all it has to agree with is itself. `Joined` is the same for several.

    Every rank must make the same calls in the same order.
    """

    rank, count = 0, 1

    def __init__(self) -> None:
        self.news: Callable[[], tuple[float, float, float]] = lambda: (0, 0, 0)  # goes along to every meeting
        self.heard: list[float] = [0, 0, 0]  # the largest of each, at the last one
        self.in_lockstep = False  # whether the model itself makes ranks wait for each other
        self.after_failure: list[Callable[[], None]] = []

    @property
    def share(self) -> Share:
        return Share(self.rank, self.count)

    def meet(self, *numbers: float) -> list[list[float]]:
        """A few numbers from each rank. This is also where ranks learn that one of them has failed."""
        return [list(numbers)]

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Its tensors must be on the CPU."""
        return [value]

    def firsts(self, value: T) -> T:
        """The value of rank 0."""
        return value

    def copy_firsts(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors the values that they have on rank 0."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A context that ends in an error on every rank if it does on one."""
        return contextlib.nullcontext()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _from_torchrun(name: str, default: int) -> int:
    """Or from any launcher that sets the same variables."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    return int(os.environ.get(name, default)) if is_launched else default
