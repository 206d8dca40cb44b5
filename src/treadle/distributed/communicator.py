"""Collectives among the ranks, such that an error on one rank leaves no other waiting.

Every exchange begins with a sync: one small all-reduce that is always the same. So a rank that has failed need not
know which collective the others will call next. It joins one more sync, and tells them there.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.core import errors
from treadle.core.errors import ConfigError, TreadleError
from treadle.core.ranks import rank, ranks
from treadle.distributed.groups import control_group, roll_call

T = TypeVar("T")

# A rank's row in a sync: how many `together` contexts it is in, or _FAILED; then its flags; then its numbers.
_FAILED, _FLAGS, _NUMBERS = -1, 3, 4
_NO_FLAGS = (0.0,) * _FLAGS
_CALL_ON_ALL = "Call fit, evaluate and predict on all ranks, and put only the printing under `if treadle.rank() == 0`."
# How long a rank that has failed waits to tell the others. In lockstep they may be stuck inside the model.
_TIMEOUT, _TIMEOUT_IN_LOCKSTEP = timedelta(minutes=2), timedelta(seconds=10)
_SMALL = 2**20  # bytes. Tensors below this are broadcast together


def _accept(order: Any) -> None:
    """With one rank there is no other order to compare. Unlike a lambda, this lets a Loader be pickled."""


@dataclass(frozen=True)
class Share:
    """One rank's part of the batches."""

    rank: int = 0
    world_size: int = 1
    confirm: Callable[[Any], None] = _accept  # that the beginning of an epoch is the same on all ranks

    def has(self, number: int) -> bool:
        return number % self.world_size == self.rank


ALL = Share()


class Communicator:
    """This rank's connection to the others. Every rank must make the same calls in the same order.

    Attributes:
        syncs: How many this rank has begun.
        is_waiting: Whether it is in a collective now.
        last_exchange: When it last left one, by `time.monotonic`.
    """

    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size = rank(), ranks()
        self.in_lockstep = False  # whether the model itself communicates, so that every rank must make every pass
        self.syncs = 0
        self.is_waiting = False
        self.last_exchange = 0.0
        self._device = device
        self._depth = 0  # of `together` contexts
        self._is_broken = False
        self._shared_error: Exception | None = None  # the last that all ranks know of
        self._failed_to_load: list[int] = []  # the ranks that it came from, if all of those were loading
        self._after_failure: list[Callable[[], None]] = []
        self._own_flags: Callable[[], Sequence[float]] = lambda: _NO_FLAGS
        self._flags: Sequence[float] = _NO_FLAGS

    @property
    def share(self) -> Share:
        return Share(self.rank, self.world_size)

    def owns(self, batch_number: int) -> bool:
        """Whether a batch of an epoch is this rank's."""
        return batch_number % self.world_size == self.rank

    def share_flags(self, own_flags: Callable[[], Sequence[float]]) -> None:
        """From now on, send three numbers along with every sync, at no further cost."""
        self._own_flags, self._flags = own_flags, _NO_FLAGS

    def flags(self) -> Sequence[float]:
        """The largest value that any rank gave for each flag, at the last sync."""
        return self._flags

    def connect(self) -> None:
        """Wait until all ranks have started. Only the first call does anything."""
        if self.world_size == ranks() > 1:
            with self._collective():
                pass

    def barrier(self) -> None:
        self.all_gather()

    def all_gather(self, *numbers: float) -> list[list[float]]:
        """Up to four numbers from each rank. This is the sync itself, so it raises if another rank has failed."""
        rows = self._sync(self._depth, numbers)
        depths = {row[0] for row in rows}
        if _FAILED in depths:
            raise self._share_failure(None)
        if len(depths) > 1:
            raise ConfigError(f"the ranks are at different places. {_CALL_ON_ALL}")
        return [row[1 + _FLAGS :][: len(numbers)] for row in rows]

    def all_gather_object(self, value: T) -> list[T]:
        """Each rank's value. Its tensors must be on the CPU."""
        self.barrier()
        return self.all_gather_object_now(value)

    def all_gather_object_now(self, value: T) -> list[T]:
        """The same without a sync, for use straight after one."""
        values: list[Any] = [None] * self.world_size
        with self._collective() as group:
            dist.all_gather_object(values, value, group)
        return values

    def broadcast(self, value: T) -> T:
        """The value of rank 0."""
        self.barrier()
        holder = [None if self.rank else value]
        with self._collective() as group:
            dist.broadcast_object_list(holder, 0, group)
        return holder[0]  # type: ignore[return-value]

    def broadcast_tensors(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """Give these tensors the values that they have on rank `source`."""
        self.barrier()
        self.broadcast_tensors_now(tensors, source)

    def broadcast_tensors_now(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        """The same without a sync, for use straight after one."""
        bundles = defaultdict[Any, list[Tensor]](list)
        for tensor in (each.data for each in tensors if each.layout == torch.strided and each.numel()):
            bundles[(tensor.device, tensor.dtype) if tensor.nbytes < _SMALL else len(bundles)].append(tensor)
        for bundle in bundles.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in bundle])
            with self._collective() as group:  # as bytes, since backends know few dtypes
                dist.broadcast(flat.view(torch.uint8), source, group if flat.is_cpu else None)
            for tensor, values in zip(bundle, flat.split([each.numel() for each in bundle]), strict=True):
                if self.rank != source and 0 not in tensor.stride():
                    tensor.copy_(values.view(tensor.shape))

    def start_all_reduce(self, tensor: Tensor) -> Any:
        """Begin to sum a tensor over the ranks, without a sync. Returns a handle for `wait`."""
        with self._collective() as group:
            default_takes_it = not tensor.is_cpu or "gloo" in dist.get_backend()
            return dist.all_reduce(tensor, group=None if default_takes_it else group, async_op=True)

    def wait(self, handles: Iterable[Any]) -> None:
        with self._collective():
            for handle in handles:
                handle.wait()

    def after_failure(self, clean_up: Callable[[], None]) -> None:
        """Have all ranks call `clean_up` whenever one has failed, to complete all-reduces that only some began."""
        self._after_failure.append(clean_up)

    @contextlib.contextmanager
    def together(self, *, in_lockstep: bool = False) -> Iterator[None]:
        """A context that ends in an error on every rank if it does on one. The outermost sets `in_lockstep`."""
        if not self._depth:
            self.in_lockstep = in_lockstep
        self._depth += 1
        try:
            yield
            self.barrier()
        except Exception as error:
            self._tell_others(error)
            raise
        finally:
            self._depth -= 1
            if not self._depth:
                self._shared_error = None  # its traceback may hold a step's tensors

    def ranks_that_failed_to_load(self, error: Exception, *, is_loading: bool) -> list[int]:
        """Share an error of a step or of its loading. The list is empty if any rank has failed in another way."""
        self._tell_others(error, is_loading)
        return [] if self._is_broken else self._failed_to_load

    def roll_call(self, seconds: float) -> list[int]:
        """The ranks that ask this within `seconds`, at the same sync. Another thread asks, while this one waits."""
        return roll_call(f"sync-{self.syncs}", seconds)

    def _tell_others(self, error: Exception, is_loading: bool = False) -> None:
        if error is self._shared_error or self._is_broken:
            return
        may_be_stuck = self.in_lockstep and not is_loading
        with contextlib.suppress(TreadleError):  # if the others do not answer, they learn of it when this process ends
            self._sync(_FAILED, (), _TIMEOUT_IN_LOCKSTEP if may_be_stuck else _TIMEOUT)
            self._share_failure(error, is_loading)

    @contextlib.contextmanager
    def _collective(self) -> Iterator[Any]:
        """A context that explains a collective's failure. It gives the group for tensors on the CPU."""
        advice = f"If it failed, see its own output; started again, ranks continue from the last save. {_CALL_ON_ALL}"
        if self._is_broken:
            raise TreadleError(f"rank {self.rank} has lost touch with another rank. {advice}")
        self.is_waiting = True
        try:
            yield control_group(self._device)
        except RuntimeError as error:
            self._is_broken = True
            reason = str(error).splitlines()[0][:200]
            raise TreadleError(f"rank {self.rank} lost touch with another rank ({reason}). {advice}") from error
        finally:
            self.last_exchange = time.monotonic()
            self.is_waiting = False

    def _sync(self, depth: int, numbers: Sequence[float], timeout: timedelta | None = None) -> list[list[float]]:
        table = torch.zeros(self.world_size, 1 + _FLAGS + _NUMBERS, dtype=torch.float64, device="cpu")
        table.numpy()[self.rank, : 1 + _FLAGS + len(numbers)] = depth, *self._own_flags(), *numbers
        self.syncs += 1
        with self._collective() as group:
            if timeout is None:
                dist.all_reduce(table, group=group)
            else:  # on the operation and not on the wait, as one that is left running keeps the process from ending
                options = dist.distributed_c10d.AllreduceOptions()
                options.timeout = timeout
                group.allreduce([table], options).wait()
        rows = table.tolist()
        self._flags = [max(row[1 + index] for row in rows) for index in range(_FLAGS)]
        return rows

    def _share_failure(self, error: Exception | None, is_loading: bool = False) -> Exception:
        """Exchange the errors of the ranks that have failed, and return the one that this rank is to raise."""
        kinds = (kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        text = str(error) if isinstance(error, TreadleError) else f"{type(error).__name__}: {error}"
        own = None if error is None else (next(kinds, "TreadleError"), text, is_loading)
        reasons = {other: reason for other, reason in enumerate(self.all_gather_object_now(own)) if reason}
        self._failed_to_load = list(reasons) if all(was_loading for *_, was_loading in reasons.values()) else []
        for clean_up in self._after_failure:
            clean_up()
        if error is None:
            other, (kind, text, _) = min(reasons.items())
            known = getattr(errors, kind)
            error = (known if issubclass(known, TreadleError) else TreadleError)(f"on rank {other}, {text}")
        self._shared_error = error
        return error


class SingleProcess(Communicator):
    """The communicator of a process that trains alone: every exchange gives back its own values."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.rank, self.world_size = 0, 1

    def flags(self) -> Sequence[float]:
        return self._own_flags()

    def all_gather(self, *numbers: float) -> list[list[float]]:
        return [list(numbers)]

    def all_gather_object_now(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        return value

    def broadcast_tensors_now(self, tensors: Iterable[Tensor], source: int = 0) -> None:
        pass

    def ranks_that_failed_to_load(self, error: Exception, *, is_loading: bool) -> list[int]:
        return [0] if is_loading else []

    @contextlib.contextmanager
    def together(self, *, in_lockstep: bool = False) -> Iterator[None]:
        yield
