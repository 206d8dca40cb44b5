"""Every CUDA call that graphs need."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from treadle.core import torch_compat

_FAILED: list[Any] = []  # graphs whose capture CUDA gave up. Torch's allocators may still refer to them


class CudaCapture:
    """Captures functions as CUDA graphs. They share one pool of memory, so a replay overwrites the others' results."""

    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _stream_for(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` on the stream that captures, so that cuBLAS and cuDNN set that up beforehand.

        Torch frees that stream's cuBLAS workspace with any graph of the stream, though others still use it. So it is
        freed now, and the capture makes a new one in the pool, whose memory stays for as long as its graphs do.
        """
        with self._on_own_stream():
            function()
            self._capture_and_free()
        gc.collect()  # freeing some other graph in the middle of a capture would spoil it
        torch.cuda.empty_cache()  # the pool cannot take memory from the cache

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Record the kernels that `function` launches, without running them. Returns a function that runs them."""
        graph = torch.cuda.CUDAGraph()
        with self._on_own_stream():  # `torch.cuda.graph` would stay on that stream after a failure
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads may be pinning memory
            try:
                with _waits_refused():
                    function()
            finally:
                self._end(graph)
        return graph.replay

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Torch may still take the capture to be under way, and would then refuse to draw random numbers or to free
            # memory. The end of another capture puts the generator right.
            _FAILED.append(graph)
            torch_compat.abandon_graph_pool(self._device, self._pool)
            self._capture_and_free()
            raise

    def _capture_and_free(self) -> None:
        """Make and free a graph of one kernel, for what torch does at the end of a capture and of a graph."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self._device)
        graph.capture_end()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)


@functools.cache
def _stream_for(device: torch.device) -> torch.cuda.Stream:
    """One for the process, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _waits_refused() -> Iterator[None]:
    """Make torch raise before it waits for the device. A wait that reached CUDA would spoil the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
