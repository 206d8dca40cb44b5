"""The main loop of a worker process, and its setup."""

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
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.core.errors import DataError
from treadle.core.seeds import RngStream, derive, reseed
from treadle.core.torch_compat import replace_tensor_collation, report_initial_seed, set_worker_info
from treadle.data.fetching.descriptors import reopen
from treadle.data.fetching.fetcher import Fetcher, wrap_error
from treadle.data.fetching.gather import LARGE, SHARED_MEMORY
from treadle.data.workers.machine import busy_times
from treadle.data.workers.pickling import Unsendable, culprit
from treadle.data.workers.slots import Channel
from treadle.data.workers.transport import Outbox

GRACE_SECONDS = 1.0  # for a worker to finish its batch, once it is told to end
PROGRESS, FINISHED = range(2)  # indices into a worker's shared status: its Fetcher's progress, and its tasks done


@dataclass
class WorkerState:
    """What a worker keeps between tasks. It is the first argument of every task."""

    fetcher: Fetcher
    iterators: dict[int, Any] = field(default_factory=dict)  # over an IterableDataset, or a Stream's lanes

    def keep(self, index: int, iterator: Any) -> None:
        """Hold an iterator for later tasks, in place of any that had this index."""
        self.iterators[index] = iterator


class WorkerConfig(NamedTuple):
    """What a worker is told when it starts."""

    id: int
    num_workers: int
    seed: int
    epoch: int
    is_timed: bool
    slot_limits: tuple[int, int]  # the most shared-memory slots that it may have: in all, and for one batch's fields
    reopened: dict[int, int]  # the descriptors of inherited files that it must open again, and their positions
    default_dtype: torch.dtype  # the parent's, which only a forked worker would inherit


class WorkerInfo:
    """What `get_worker_info()` returns. It records which attributes are read, to tell if a dataset shards itself."""

    rng = None
    worker_method = "multiprocessing"

    def __init__(self, config: WorkerConfig, dataset: Any) -> None:
        self.seed = derive(config.seed, RngStream.WORKER, config.epoch)[0] // 4 + config.id
        self.answers = {"id": config.id, "num_workers": config.num_workers, "dataset": dataset}
        self.asked: set[str] = set()

    def become_only_worker(self) -> None:
        self.answers["num_workers"] = 1

    def __getattr__(self, name: str) -> Any:
        if name not in ("id", "num_workers", "dataset"):
            raise AttributeError(name)
        self.asked.add(name)
        return self.answers[name]

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.answers['id']}, num_workers={self.answers['num_workers']}, seed={self.seed})"


def serve(connection: Any, control: Any, config: WorkerConfig, work: tuple[Any, Fetcher, Any] | None) -> None:
    """Run tasks in order until the connection closes. Unless the worker was forked, `work` arrives as a pickle."""
    _prepare_process()
    torch.set_default_dtype(config.default_dtype)
    reopen(config.reopened)
    threading.Thread(target=_watch_parent, args=(control, threading.get_ident()), daemon=True).start()
    channel = Channel(connection)
    with contextlib.suppress(EOFError, OSError):  # the Loader has ended this worker
        if work is None:
            payload = channel.receive()[0]
            try:
                work = pickle.loads(payload)
            except Exception as error:
                return channel.send(f"{type(error).__name__}: {error}")
            del payload
            channel.send(None)
        _run_tasks(channel, config, *work)


def _run_tasks(channel: Channel, config: WorkerConfig, status: Any, fetcher: Fetcher, init_fn: Any) -> None:
    status = memoryview(status).cast("B").cast("q")  # quicker to write to than a ctypes array
    fetcher.share_progress(status)
    state = WorkerState(fetcher)
    outbox = Outbox(*config.slot_limits)
    init_error = _initialize(config, fetcher, outbox, init_fn)
    while True:
        (task, returned, dropped), spares = channel.receive()
        outbox.restock(spares, returned, dropped)
        before = busy_times() if config.is_timed else None
        holder = [(init_error, []) if init_error else _run_task(state, task)]  # the only reference: see `Outbox.pack`
        try:
            message, slots = outbox.pack(holder)
        except Exception as error:
            holder = [(_unsendable(holder[0][0], error), [])]
            message, slots = outbox.pack(holder)
        status[FINISHED] += 1
        cost = None if before is None else tuple(busy_times().since(before))
        channel.send((tuple(message), cost), slots)


def _initialize(config: WorkerConfig, fetcher: Fetcher, outbox: Outbox, init_fn: Any) -> DataError | None:
    """Set up this process as a worker, and run the user's worker_init_fn. Returns its error, if it raises."""
    replace_tensor_collation(functools.partial(_stack_into_slot, outbox))
    SHARED_MEMORY.set(outbox.tensor)
    info = WorkerInfo(config, fetcher.dataset)
    set_worker_info(info)
    reseed(config.seed, RngStream.WORKER, config.epoch, config.id)
    report_initial_seed(info.seed)  # the two are equal in DataLoader. Seeding with it would change stored runs' draws
    if init_fn is not None:
        try:
            init_fn(config.id)
        except Exception as error:
            return wrap_error(f"worker_init_fn in worker {config.id}", error)
        fetcher.refresh()  # it may have given the dataset a generator
    return None


def _run_task(state: WorkerState, task: bytes) -> tuple[Any, list[Any]]:
    """A task's result or its error, and the examples that it skipped."""
    state.fetcher.skipped.clear()
    try:
        function, arguments = pickle.loads(task)
        return function(state, *arguments), state.fetcher.skipped
    except Exception as error:
        return DataError(str(error if isinstance(error, DataError) else wrap_error("a worker", error))), []


def _watch_parent(control: Any, thread: int) -> None:
    """Send the main thread's stack when asked. Once the Loader has gone, end the process, even in mid-batch."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            control.recv()
            control.send(_stack_below(sys._current_frames()[thread], __file__))
    time.sleep(GRACE_SECONDS)
    os._exit(0)


def _prepare_process() -> None:
    # Ctrl-C and SIGTERM reach workers too, but they must outlive the run's final checkpoint. A handler, unlike SIG_IGN,
    # is not inherited by programs that a dataset starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    for number in (signal.SIGHUP, signal.SIGUSR1) if os.name == "posix" else ():
        if signal.getsignal(number) == signal.SIG_DFL:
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


def _stack_into_slot(outbox: Outbox, tensors: list[Tensor], **_: Any) -> Tensor:
    """Replaces `default_collate`'s stacking, which in a worker allocates new shared memory for every batch."""
    first = tensors[0]
    if first.layout != torch.strided or first.is_nested:
        raise RuntimeError("sparse and nested tensors need a collate_fn of their own")
    # Use `out` only where the result is sure to have the dtype and the strides that it would have without it.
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
    batch = batch[0] if type(batch) is tuple and len(result) > 2 else batch  # it came with an iterator's position
    return Unsendable(
        f"a worker cannot send back {culprit(batch, 'batch')}: {error}\n"
        "Make the batch of tensors, numbers, text and classes at the top level of a module, or use num_workers=0."
    )
