"""What runs in a worker process."""

import contextlib
import faulthandler
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import _utils

from treadle.core.errors import DataError
from treadle.core.seeds import RngStream, derive, reseed
from treadle.data.datasets.gather import Gather
from treadle.data.readers.fetch import Fetcher, failed
from treadle.data.workers.descriptors import reopen
from treadle.data.workers.machine import busy_times
from treadle.data.workers.pickling import Unsendable, culprit
from treadle.data.workers.slots import Channel
from treadle.data.workers.transport import LARGE, Outbox

GRACE_SECONDS = 1.0  # for a worker to finish its batch, once it is told to end
PLACE, FINISHED = range(2)  # in the status that a worker shares: its `Fetcher.place`, and the tasks that it has done


@dataclass
class WorkerState:
    """The first argument of every task: what its process keeps between tasks."""

    fetcher: Fetcher
    readers: dict[int, Any] = field(default_factory=dict)


class WorkerConfig(NamedTuple):
    """Which worker this is."""

    id: int
    num_workers: int
    seed: int
    epoch: int
    is_timed: bool
    room: tuple[int, int]  # the most slots that it may have, and that the fields of one batch may
    reopened: dict[int, int]  # files that it inherits, and their positions


class WorkerInfo:
    """What `get_worker_info()` gives. It notes what it is asked, which tells whether a dataset shards itself."""

    rng = worker_method = None

    def __init__(self, role: WorkerConfig, dataset: Any) -> None:
        self.seed = derive(role.seed, RngStream.WORKER, role.epoch)[0] // 4 + role.id
        self.answers = {"id": role.id, "num_workers": role.num_workers, "dataset": dataset}
        self.asked: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name not in ("id", "num_workers", "dataset"):
            raise AttributeError(name)
        self.asked.add(name)
        return self.answers[name]

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.answers['id']}, num_workers={self.answers['num_workers']}, seed={self.seed})"


def serve(connection: Any, control: Any, role: WorkerConfig, work: tuple[Any, Fetcher, Any] | None) -> None:
    """Answer tasks in order until the connection closes. `work` is None where it follows as a pickle."""
    _prepare()
    reopen(role.reopened)
    threading.Thread(target=_watch, args=(control, threading.get_ident()), daemon=True).start()
    channel = Channel(connection)
    with contextlib.suppress(EOFError, OSError):  # the Loader has ended this worker
        if work is None:
            luggage = channel.receive()[0]
            try:
                work = pickle.loads(luggage)
            except Exception as error:
                return channel.send(f"{type(error).__name__}: {error}")
            del luggage
            channel.send(None)
        _answer(channel, role, *work)


def _answer(
    channel: Channel, role: WorkerConfig, status: Any, fetcher: Fetcher, init: Callable[[int], None] | None
) -> None:
    fetcher.place = status = memoryview(status).cast("B").cast("q")  # quicker to write to
    desk, outbox = WorkerState(fetcher), Outbox(*role.room)
    failure = _start(role, fetcher, outbox, init)
    while True:
        (task, returned, dropped), spares = channel.receive()
        outbox.restock(spares, returned, dropped)
        before = busy_times() if role.is_timed else None
        holder = [(failure, []) if failure else _result(desk, task)]
        try:
            parcel, slots = outbox.pack(holder)
        except Exception as error:
            holder = [(_unsendable(holder[0][0], error), [])]
            parcel, slots = outbox.pack(holder)
        status[FINISHED] += 1
        channel.send((tuple(parcel), before and tuple(busy_times().since(before))), slots)


def _start(
    role: WorkerConfig, fetcher: Fetcher, outbox: Outbox, init: Callable[[int], None] | None
) -> DataError | None:
    collators = _utils.collate.default_collate_fn_map
    if collators.get(Tensor) is _utils.collate.collate_tensor_fn:
        collators[Tensor] = functools.partial(_stacked, outbox)
    Gather.lender, Gather.least_lent = outbox.tensor, LARGE
    _utils.worker._worker_info = WorkerInfo(role, fetcher.dataset)  # type: ignore[assignment]
    reseed(role.seed, RngStream.WORKER, role.epoch, role.id)
    if init is not None:
        try:
            init(role.id)
        except Exception as error:
            return failed(f"worker_init_fn in worker {role.id}", error)
        fetcher.refresh()  # it may have given the dataset a generator
    return None


def _result(desk: WorkerState, task: bytes) -> tuple[Any, list[Any]]:
    """What a task gives or raises, and the examples that it skipped."""
    desk.fetcher.skipped = []
    try:
        function, arguments = pickle.loads(task)
        return function(desk, *arguments), desk.fetcher.skipped
    except Exception as error:
        return DataError(str(error if isinstance(error, DataError) else failed("a worker", error))), []


def _watch(control: Any, thread: int) -> None:
    """Say where the worker is when asked. Once the Loader has gone, end it even in the middle of a batch."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            control.recv()
            control.send(_stack_below(sys._current_frames()[thread], __file__))
    time.sleep(GRACE_SECONDS)
    os._exit(0)


def _prepare() -> None:
    # Workers get the signal too; they must outlive the final save. A handler, unlike SIG_IGN, is not passed on to
    # the programs that a dataset starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.platform == "linux" and (parent := multiprocessing.parent_process()) is not None:
        import fcntl

        # Have the kernel end this process with its parent, even in a C call that never lets a thread run.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        faulthandler.enable(2, all_threads=False)  # so that a crash shows where it was
    gc.freeze()  # a collection would write to every inherited object, and so copy it
    torch.set_num_threads(1)


def _stacked(outbox: Outbox, tensors: list[Tensor], **_: Any) -> Tensor:
    """Stands in for `default_collate`'s own stacking, which takes new shared memory for every batch."""
    first = tensors[0]
    if first.layout != torch.strided or first.is_nested:
        raise RuntimeError("sparse and nested tensors need a collate_fn of their own")
    # Only where the result is sure to have the type and the strides that it would have without `out`.
    fits = first.nbytes * len(tensors) >= LARGE and first.is_cpu and (first.ndim < 4 or first.is_contiguous())
    if fits and all(type(each) is Tensor and each.dtype is first.dtype and not each.requires_grad for each in tensors):
        return torch.stack(tensors, out=outbox.tensor((len(tensors), *first.shape), first.dtype))
    return torch.stack(tensors)


def _stack_below(frame: FrameType, file: str) -> str:
    """A stack as text, without the frames of `file` and those that called it."""
    frames = itertools.takewhile(lambda each: each.filename != file, reversed(traceback.extract_stack(frame)))
    return "".join(traceback.format_list(list(frames)[::-1]))


def _unsendable(result: Any, error: Exception) -> Unsendable:
    batch = result[0] if type(result) is tuple else result
    batch = batch[0] if type(batch) is tuple and len(result) > 2 else batch  # it came with a reader's position
    return Unsendable(
        f"a worker cannot send back {culprit(batch, 'batch')}: {error}\n"
        "Make the batch of tensors, numbers, text and classes at the top level of a module, or use num_workers=0."
    )
