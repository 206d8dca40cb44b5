"""Sending a batch from a worker to its consumer: it is written once into shared-memory slots, and read in place.

A worker owns its slots. It lends one with a batch, and writes to it again only after the consumer has reported that
nothing refers to that batch any more.
"""

import functools
import math
import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.data.workers.pickling import ALIGNMENT, SMALL, dumps
from treadle.data.workers.pinning import PinnedSlots
from treadle.data.workers.slots import Bytes, Slot, new_slot

_MOST_PIPED = 4 * 1024  # bytes. A longer pickle goes through a slot too
_MOST_FIELDS = 4  # large fields of a batch that get a slot each. The other fields share one
_MOST_LENT = 16  # slots. A consumer that holds more is keeping its batches, and gets copies, which hold no descriptor

Location = tuple[int, int, int]  # where a buffer is: a slot's number, and a start and a stop in it


class BatchMessage(NamedTuple):
    """What goes through the pipe for one batch."""

    pickled: bytes | Location  # the batch without its large buffers
    buffers: list[Location | bytes]
    dropped: list[int]  # slots that the worker has given up
    shortage: str | None  # the reason, if some buffers could not get a slot


class Outbox:
    """The worker's side: puts batches into slots."""

    def __init__(self, most_slots: int, most_fields: int) -> None:
        self._most_slots, self._most_fields = most_slots, min(most_fields, _MOST_FIELDS)
        self._slots: dict[int, Slot] = {}
        self._free: list[Slot] = []
        self._new: list[Slot] = []
        self._dropped: list[int] = []
        self._shortage: str | None = None
        self._fields: list[tuple[Slot, int, weakref.ref[Bytes]]] = []  # of this batch: slot, address and memory

    def restock(self, spares: list[Slot], returned: list[int], dropped: list[int]) -> None:
        """Adopt an earlier worker's slots, and take back or drop those that the consumer has finished with."""
        self._slots |= {slot.number: slot for slot in spares}
        self._free += [*spares, *(self._slots[number] for number in returned)]
        for number in dropped:
            del self._slots[number]

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """An empty tensor that will reach the consumer without a copy, if there is room."""
        size = math.prod(shape) * dtype.itemsize
        if len(self._fields) >= self._most_fields or (slot := self._take(size)) is None:
            return None
        memory = slot.lend()
        self._fields.append((slot, memory.ctypes.data, weakref.ref(memory)))
        return torch.frombuffer(memory[:size], dtype=dtype).view(shape)

    def pack(self, holder: list[Any]) -> tuple[BatchMessage, list[Slot]]:
        """The message for the one value in `holder`, and the new slots to send with it.

        It empties `holder`, so that any reference to the batch that is left afterwards must be the user's.
        """
        large: list[Bytes] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= SMALL:
                large.append(np.frombuffer(view, np.uint8))
            return view.nbytes < SMALL

        pickled = dumps(holder[0], stays_inside)
        places = self._placed(large) if large else []
        holder.clear()
        large.clear()
        places = self._released(places)
        where = self._copied([pickled])[0] if len(pickled) > _MOST_PIPED else pickled
        message = BatchMessage(where, places, self._dropped, self._shortage)
        new, self._new, self._dropped, self._shortage = self._new, [], [], None
        return message, new

    def _placed(self, buffers: list[Bytes]) -> list[Location | bytes]:
        """Find the buffers that are in slots already, and copy the rest into one more."""
        places: list[Any] = [self._place_of(buffer) for buffer in buffers]
        unplaced = [number for number, place in enumerate(places) if place is None]
        for number, place in zip(unplaced, self._copied([buffers[number] for number in unplaced]), strict=True):
            places[number] = place
        return places

    def _place_of(self, buffer: Bytes) -> Location | None:
        for slot, address, _ in self._fields:
            if 0 <= (start := buffer.ctypes.data - address) < slot.size:
                return slot.number, start, start + len(buffer)
        return None

    def _copied(self, buffers: Sequence[Any]) -> list[Location | bytes]:
        sizes = [-(-len(buffer) // ALIGNMENT) * ALIGNMENT for buffer in buffers]
        if not buffers or (slot := self._take(sum(sizes))) is None:
            return [bytes(buffer) for buffer in buffers]
        start, places = 0, list[Location | bytes]()
        for buffer, size in zip(buffers, sizes, strict=True):
            slot.memory[start : start + len(buffer)] = buffer
            places.append((slot.number, start, start + len(buffer)))
            start += size
        return places

    def _released(self, places: list[Location | bytes]) -> list[Location | bytes]:
        """Copy out any field that the user's code still refers to, since it could change under the consumer."""
        fields, self._fields = self._fields, []
        for slot, _, reference in fields:
            inside = {k: place for k, place in enumerate(places) if type(place) is tuple and place[0] == slot.number}
            if (memory := reference()) is not None:  # for example, a transform that remembers its last batch
                copies = self._copied([memory[start:stop] for _, start, stop in inside.values()])
                for number, copy in zip(inside, copies, strict=True):
                    places[number] = copy
                self._drop(slot)
            elif not inside:
                self._free.append(slot)
        return places

    def _take(self, size: int) -> Slot | None:
        if fitting := [slot for slot in self._free if slot.size >= size]:
            slot = min(reversed(fitting), key=lambda slot: slot.size)  # of equals, the one still in the cache
            self._free.remove(slot)
            return slot
        if self._free:  # sizes vary: replace one that is too small, and leave room to grow
            self._drop(self._free.pop(0))
            size += size // 4
        elif len(self._slots) >= self._most_slots:
            self._shortage = "More shared memory would need a higher ulimit -n."
            return None
        try:
            slot = new_slot(size)
        except OSError as error:
            self._shortage = f"{size:,} bytes of shared memory could not be had: {error}"
            return None
        self._slots[slot.number] = slot
        self._new.append(slot)
        return slot

    def _drop(self, slot: Slot) -> None:
        del self._slots[slot.number]
        if slot in self._new:
            self._new.remove(slot)
        else:
            self._dropped.append(slot.number)


class SlotLedger:
    """The consumer's record of one Loader's slots: which hold a live batch, and which wait for the next workers."""

    def __init__(self) -> None:
        self.lent: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self.begin_epoch(0, None)

    def begin_epoch(self, window: int, pinned: PinnedSlots | None) -> None:
        self.window = window  # the number of batches that the consumer holds at once, as in gradient accumulation
        self.pinned = pinned

    @functools.cached_property
    def spares(self) -> "SpareSlots":
        """The process's one store of spare slots, which lives as long as any Loader that has used it."""
        return next((holder for holder in _HOLDERS if isinstance(holder, SpareSlots)), None) or SpareSlots()


class Inbox:
    """The consumer's side, for one worker: rebuilds batches from slots, and returns the slots once they are free."""

    def __init__(self, ledger: SlotLedger, spares: Sequence[Slot]) -> None:
        self._ledger = ledger
        self._slots = {slot.number: slot for slot in spares}
        self._out: dict[int, int | None] = {}  # for each slot not yet returned: `_forks` when lent, or None if copied
        _HOLDERS.add(self)

    def unpack(self, message: BatchMessage, new: list[Slot]) -> Any:
        self._slots |= {slot.number: slot for slot in new}
        for number in message.dropped:
            self._give_up(number)
        pickled: Any = message.pickled
        if type(pickled) is tuple:
            number, start, stop = pickled
            pickled = memoryview(self._slots[number].memory)[start:stop]
            self._out[number] = None
        return pickle.loads(pickled, buffers=message.buffers and self._buffers(message.buffers))

    def _buffers(self, places: list[Any]) -> list[Bytes]:
        memory = {place[0]: self._slots[place[0]].lend() for place in places if type(place) is tuple}
        in_place = len(self._ledger.lent) < _MOST_LENT + 2 * self._ledger.window * len(memory)
        self._out |= dict.fromkeys(memory, _forks if in_place else None)
        if in_place:
            self._ledger.lent.update(memory)
        if in_place and self._ledger.pinned is not None:
            for number in memory:
                self._ledger.pinned.add(self._slots[number])

        def read(place: Any) -> Bytes:
            if type(place) is bytes:
                return _aligned_copy(np.frombuffer(place, np.uint8))
            view = memory[place[0]][place[1] : place[2]]
            return view if in_place else _aligned_copy(view)

        return [read(place) for place in places]

    def returns(self) -> tuple[list[int], list[int]]:
        """The slots that have come free since the last call: those to use again, and those to give up."""
        returned, dropped = list[int](), list[int]()
        for number in [number for number in self._out if number not in self._ledger.lent]:
            if self._out.pop(number) in (_forks, None):
                returned.append(number)
            else:  # a process forked meanwhile may still be reading that batch
                dropped.append(number)
                self._give_up(number)
        return returned, dropped

    def _give_up(self, number: int) -> None:
        del self._slots[number]
        if self._ledger.pinned is not None:
            self._ledger.pinned.remove(number)

    def close(self) -> None:
        """Keep an ended worker's free slots for the next worker, as a new slot costs as much as several copies."""
        self.returns()
        self._ledger.spares.slots.extend(slot for number, slot in self._slots.items() if number not in self._out)
        self.forget()

    def forget(self) -> None:
        self._slots, self._out = {}, {}


class SpareSlots:
    """Slots that have no worker at present. All Loaders share them, as training and validation take turns."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        _HOLDERS.add(self)

    def take_share(self, among: int) -> list[Slot]:
        """Remove and return one worker's share, where `among` workers are to divide them."""
        count = min(-(-len(self.slots) // among), 64)
        taken, self.slots = self.slots[:count], self.slots[count:]
        return taken

    def forget(self) -> None:
        self.slots = []


_HOLDERS: weakref.WeakSet[Inbox | SpareSlots] = weakref.WeakSet()
_forks = 0  # how many times this process has forked


def _aligned_copy(view: Bytes) -> Bytes:
    copy = torch.empty(len(view), dtype=torch.uint8, device="cpu").numpy()
    copy[:] = view
    return copy


def _count_fork() -> None:
    global _forks
    _forks += 1


def _forget_inherited() -> None:
    for holder in list(_HOLDERS):
        holder.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_forget_inherited)
