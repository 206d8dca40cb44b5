"""Asynchronous saving: training waits for a copy of the state, and a thread writes that copy to disk."""

import mmap
import threading
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor

from treadle.runs.portable import portable

_MIN_BUFFER_BYTES = 2**18  # smaller tensors are simply cloned
_SMALL_STATE_BYTES = 2**24
_SMALL_STATE_WAIT_SECONDS = 0.1


class AsyncWriter:
    """Runs one save at a time, so that there is only one copy of the state. Its buffers are reused."""

    def __init__(self) -> None:
        self.failure: BaseException | None = None
        self._thread: threading.Thread | None = None
        self._buffers = defaultdict[Any, list[Tensor]](list)
        self._size = 0

    def snapshot(self, state: Any, copies: Container[int] = ()) -> Any:
        """Returns a CPU copy of `state`, valid until the next call. `copies` has addresses that need no copying."""
        self.wait()
        free, self._buffers = self._buffers, defaultdict(list)
        self._size = 0
        devices = set()

        def copy(tensor: Tensor) -> Tensor:
            self._size += tensor.nbytes
            if tensor.is_cpu and tensor.data_ptr() in copies:
                return tensor
            if tensor.is_quantized or tensor.nbytes < _MIN_BUFFER_BYTES:
                return tensor.to("cpu", copy=True)
            spec = tensor.shape, torch.empty_like(tensor, device="meta").stride(), tensor.dtype, tensor.is_cuda
            self._buffers[spec].append(buffer := free[spec].pop() if free[spec] else _buffer(*spec))
            if tensor.is_cuda:
                devices.add(tensor.device)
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
        if self._size < _SMALL_STATE_BYTES:  # such a save mostly holds the GIL, so training could not overlap it
            self._thread.join(_SMALL_STATE_WAIT_SECONDS)
        if self.failure is not None:
            self.wait()

    def join(self) -> None:
        """Wait until the last save is over."""
        if self._thread is not None:
            self._thread.join()

    def wait(self) -> None:
        """Wait until the last save is on disk, and raise its error if it failed."""
        self.join()
        failure, self.failure = self.failure, None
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
    # Shared memory, because each private page would be copied on its first write after a worker is forked.
    prefault = {"flags": mmap.MAP_SHARED | mmap.MAP_POPULATE} if hasattr(mmap, "MAP_POPULATE") else {}
    memory = mmap.mmap(-1, shape.numel() * dtype.itemsize, **prefault)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)
