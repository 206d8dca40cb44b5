"""Copying batches to an accelerator on a stream of their own.

The host runs ahead of the device, so a batch's copy is queued while the step before it is still computing.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.core.batch import leaves_of, to_device

_WITH_STREAMS = ("cuda", "xpu")


@functools.cache
def transfer_to(device: torch.device) -> Callable[[Any, torch.device], Any]:
    """What stands for `to_device` on this device."""
    return SideStream(device) if device.type in _WITH_STREAMS else to_device


class SideStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.Stream(device)
        # A worker writes to a batch's memory again once nothing refers to it, so it is held until its copy is done.
        self._held: collections.deque[tuple[Any, Any]] = collections.deque()

    def __call__(self, batch: Any, device: torch.device) -> Any:
        while self._held and self._held[0][0].query():
            self._held.popleft()
        leaves = [leaf for _, leaf in leaves_of(batch)]
        if all(type(leaf) is Tensor and leaf.device == device for leaf in leaves):  # resident data needs no stream
            return to_device(batch, device)
        computing = torch.accelerator.current_stream(device)

        def copy(tensor: Tensor) -> Tensor:
            if not tensor.is_cpu or tensor.requires_grad or tensor.layout != torch.strided:
                return tensor.to(device)
            with self._stream:
                copied = tensor.to(device, non_blocking=True)
            copied.record_stream(computing)  # or its memory could be given out again while the step reads it
            return copied

        moved = to_device(batch, device, copy)
        computing.wait_event(done := self._stream.record_event())
        # A class of the user's moves itself, on the step's stream.
        has_own_way = any(type(leaf) is not Tensor and hasattr(leaf, "to") for leaf in leaves)
        self._held.append((computing.record_event() if has_own_way else done, batch))
        return moved
