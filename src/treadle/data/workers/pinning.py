"""Locking workers' slots in memory, so that CUDA copies a batch straight from where it was written."""

import contextlib
from typing import Any

import torch

from treadle.data.workers.slots import Slot


class PinnedSlots:
    """For one pass of the Trainer's, which holds each batch until its copy is done. A user's own loop would not."""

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
        """A slot that is given up, which no batch is in."""
        if (slot := self._slots.pop(number, None)) is not None:
            _runtime().cudaHostUnregister(slot.lend().ctypes.data)

    def close(self) -> None:
        if self._slots:
            torch.accelerator.synchronize()
        for number in list(self._slots):
            self.remove(number)


def _forget_refusal() -> None:
    """CUDA reports it once more, with the next kernel."""
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def _runtime() -> Any:
    return torch.cuda.cudart()
