"""Saving off the training thread: a quick copy into buffers that are kept, and the slow part in the background."""

import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from treadle.runs.portable import portable

_WORTH_KEEPING = 2**18  # bytes
_SMALL, _BRIEF = 2**24, 0.1  # bytes, and seconds


class AsyncWriter:
    """One save is in flight at most, so there is one copy of the state."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._buffers = defaultdict[Any, list[Tensor]](list)
        self._size = 0

    def snapshot(self, state: Any, copies: Container[int] = ()) -> Any:
        """A portable copy of `state`, which stays as it is until the next. Tensors at `copies` are such already."""
        self.wait()
        free, self._buffers, self._size, devices = self._buffers, defaultdict(list), 0, set()

        def copy(tensor: Tensor) -> Tensor:
            self._size += tensor.nbytes
            if tensor.is_cpu and tensor.data_ptr() in copies:
                return tensor
            if tensor.is_quantized or tensor.nbytes < _WORTH_KEEPING:
                return tensor.to("cpu", copy=True)
            kind = tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype, tensor.is_cuda
            self._buffers[kind].append(buffer := free[kind].pop() if free[kind] else _buffer(*kind))
            devices.update([tensor.device] * tensor.is_cuda)
            return buffer.copy_(tensor, non_blocking=tensor.is_cuda)

        copied = portable(state, move=copy)
        for device in devices:
            torch.accelerator.synchronize(device)
        return copied

    def start(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except BaseException as error:
                self.failure = error

        self._thread = threading.Thread(target=run, name="treadle-save", daemon=True)
        self._thread.start()
        if self._size < _SMALL:  # that is mostly Python's work, so training could not go on beside it
            self._thread.join(_BRIEF)
        if self.failure is not None:
            self.wait()

    def wait(self) -> None:
        """Until the last save is durable. Raises what kept it from being so."""
        if self._thread is not None:
            self._thread.join()
        self._thread, failure, self.failure = None, self.failure, None
        if failure is not None:
            raise failure

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._buffers.clear()


def _buffer(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, is_pinned: bool) -> Tensor:
    if is_pinned:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu", pin_memory=True)
    # Shared memory, as ordinary pages would have to be duplicated when written after a worker was forked.
    at_once = {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE} if hasattr(mmap, "MAP_POPULATE") else {}
    memory = mmap.mmap(-1, shape.numel() * dtype.itemsize, **at_once)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
