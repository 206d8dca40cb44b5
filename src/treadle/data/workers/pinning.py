"""Pinning workers' shared memory, so that CUDA copies a batch straight from where the worker wrote it."""

import contextlib
from typing import Any

import torch

from treadle.data.workers.slots import Slot


class PinnedSlots:
    """The slots pinned for one epoch. This is safe only for the Trainer, which holds a batch until its copy is done."""

    def __init__(self) -> None:
        self._slots: dict[int, Slot] = {}
        self._works = True

    def add(self, slot: Slot) -> None:
        if slot.number in self._slots or not self._works:
            return
        self._works = not int(_runtime().cudaHostRegister(slot.lend().ctypes.data, slot.size, 0))
        if self._works:
            self._slots[slot.number] = slot
        else:  # batches are then pinned by a copy
            _forget_refusal()

    def remove(self, number: int) -> None:
        """Unpin a slot that is being given up, and holds no batch."""
        if (slot := self._slots.pop(number, None)) is not None:
            _runtime().cudaHostUnregister(slot.lend().ctypes.data)

    def close(self) -> None:
        if self._slots:
            torch.accelerator.synchronize()
        for number in list(self._slots):
            self.remove(number)


def _forget_refusal() -> None:
    """Clear the error of a refused registration, which CUDA would raise again at the next kernel."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _runtime() -> Any:
    return torch.cuda.cudart()
