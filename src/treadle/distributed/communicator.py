"""Agreement among several ranks, such that the failure of one leaves none waiting.

Whatever ranks exchange, they first meet, and every meeting is the same all-reduce. So a rank that fails need not know
what the others will do next: it goes to one more meeting, and tells them there.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.core import errors
from treadle.core.errors import ConfigError, TreadleError
from treadle.core.ranks import rank, ranks
from treadle.distributed.groups import control_group

T = TypeVar("T")

_NEWS, _NUMBERS, _FAILED = 3, 4, -1
_ON_ALL = "Call fit, evaluate and predict on all ranks, and put only the printing under `if treadle.rank() == 0`."
_PATIENCE, _PATIENCE_IN_LOCKSTEP = timedelta(minutes=2), timedelta(seconds=10)  # of a rank that has failed
_SMALL = 2**20  # bytes. Tensors below this are sent together


@dataclass(frozen=True)
class Share:
    """One rank's part of the batches."""

    rank: int = 0
    count: int = 1
    confirm: Callable[[Any], None] = lambda order: None  # that the beginning of an epoch is the same on all ranks

    def has(self, number: int) -> bool:
        return number % self.count == self.rank


ALL = Share()


class Communicator:
    def __init__(self, device: torch.device) -> None:
        self.rank, self.count, self._device = rank(), ranks(), device
        self.before_failure: Callable[[], None] | None = None  # brings the others to the meeting
        self._is_broken, self._depth = False, 0  # of `together` contexts
        self.news: Callable[[], tuple[float, float, float]] = lambda: (0, 0, 0)  # goes along to every meeting
        self.heard: list[float] = [0, 0, 0]  # the largest of each, at the last one
        self.in_lockstep = False  # whether the model itself makes ranks wait for each other
        self.after_failure: list[Callable[[], None]] = []

    @property
    def share(self) -> Share:
        return Share(self.rank, self.count)

    def all_gather(self, *numbers: float) -> list[list[float]]:
        rows = self._exchange(self._depth, numbers)
        if any(row[0] == _FAILED for row in rows):
            raise self._settle_failure(None)
        if len({row[0] for row in rows}) > 1:
            raise ConfigError(f"the ranks are at different places. {_ON_ALL}")
        self.heard = [max(row[1 + k] for row in rows) for k in range(_NEWS)]
        return [row[1 + _NEWS :][: len(numbers)] for row in rows]

    def all_gather_object(self, value: T) -> list[T]:
        self.all_gather()
        return self.all_gather_object_now(value)

    def all_gather_object_now(self, value: T) -> list[T]:
        """Straight after a meeting."""
        values: list[Any] = [None] * self.count
        with self.connected() as group:
            dist.all_gather_object(values, value, group)
        return values

    def broadcast(self, value: T) -> T:
        self.all_gather()
        holder = [None if self.rank else value]
        with self.connected() as group:
            dist.broadcast_object_list(holder, 0, group)
        return holder[0]  # type: ignore[return-value]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        self.all_gather()
        self.broadcast_tensors_now(tensors)

    def broadcast_tensors_now(self, tensors: Iterable[Tensor]) -> None:
        """Straight after a meeting. As bytes, since backends know few types."""
        bundles = defaultdict[Any, list[Tensor]](list)
        for tensor in (each.data for each in tensors if each.layout == torch.strided and each.numel()):
            bundles[(tensor.device, tensor.dtype) if tensor.nbytes < _SMALL else len(bundles)].append(tensor)
        for bundle in bundles.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
            with self.connected() as group:
                dist.broadcast(flat.view(torch.uint8), 0, group if flat.is_cpu else None)
            for tensor, values in zip(bundle, flat.split([each.numel() for each in bundle]), strict=True):
                if self.rank and 0 not in tensor.stride():
                    tensor.copy_(values.view(tensor.shape))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
            self.all_gather()
        except Exception as error:
            if not getattr(error, "is_shared", False) and not self._is_broken:
                # The others may be waiting inside the model. They then learn of it when this process ends.
                with contextlib.suppress(TreadleError):
                    if self.before_failure is not None:
                        self.before_failure()
                    self._exchange(_FAILED, (), _PATIENCE_IN_LOCKSTEP if self.in_lockstep else _PATIENCE)
                    self._settle_failure(error)
            raise
        finally:
            self._depth -= 1
            self.before_failure = self.before_failure if self._depth else None

    @contextlib.contextmanager
    def connected(self) -> Iterator[Any]:
        """A context for a collective. It gives the group for those of the host."""
        advice = f"If it failed, see its own output; started again, ranks continue from the last save. {_ON_ALL}"
        if self._is_broken:
            raise TreadleError(f"rank {self.rank} has lost touch with another rank. {advice}")
        try:
            yield control_group(self._device)
        except RuntimeError as error:
            self._is_broken = True
            reason = str(error).splitlines()[0][:200]
            raise TreadleError(f"rank {self.rank} lost touch with another rank ({reason}). {advice}") from error

    def _exchange(self, state: int, numbers: tuple[float, ...], patience: timedelta | None = None) -> list[list[float]]:
        table = torch.zeros(self.count, 1 + _NEWS + _NUMBERS, dtype=torch.float64, device="cpu")
        table.numpy()[self.rank, : 1 + _NEWS + len(numbers)] = state, *self.news(), *numbers
        with self.connected() as group:
            if patience is None:
                dist.all_reduce(table, group=group)
            else:  # on the operation itself: one that is only no longer waited for would keep the process from ending
                options = dist.distributed_c10d.AllreduceOptions()
                options.timeout = patience
                group.allreduce([table], options).wait()
        return table.tolist()

    def _settle_failure(self, error: Exception | None) -> Exception:
        """Exchange the reasons, and return the error that this rank raises."""
        kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        text = str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"
        reasons = self.all_gather_object_now(None if error is None else (next(kinds, "TreadleError"), text))
        for clear_up in self.after_failure:
            clear_up()
        if error is None:
            other, (kind, text) = next((other, reason) for other, reason in enumerate(reasons) if reason)
            known = getattr(errors, kind)
            error = (known if issubclass(known, TreadleError) else TreadleError)(f"on rank {other}, {text}")
        error.is_shared = True  # type: ignore[union-attr]
        return error


class SingleProcess(Communicator):
    """A process that trains alone, so that every exchange gives back its own values."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.rank, self.count = 0, 1

    def all_gather(self, *numbers: float) -> list[list[float]]:
        """A few numbers from each rank. This is also where ranks learn that one of them has failed."""
        return [list(numbers)]

    def all_gather_object(self, value: T) -> list[T]:
        """Each rank's value. Its tensors must be on the CPU."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The value of rank 0."""
        return value

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors the values that they have on rank 0."""

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A context that ends in an error on every rank if it does on one."""
        yield
