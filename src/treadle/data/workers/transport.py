"""How a batch gets from a worker to its consumer: written once into slots, and read there in place.

A worker owns its slots. It lends one with a batch, and writes to it again only when the consumer has said that
nothing refers to that batch any more.
"""

import collections
import math
import os
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.data.workers.pickling import ALIGNMENT, dumps
from treadle.data.workers.slots import Bytes, Slot, new_slot

_SMALL = 16 * 1024  # bytes. Less than this is quicker to copy than to lend, and crosses within the description
_MOST_FIELDS = 4  # that are stacked straight into slots of their own. The others share one
_MOST_LENT = 16  # slots. Beyond this the consumer is keeping batches, and gets copies, which hold no descriptor


class Place(NamedTuple):
    """Where a buffer is."""

    slot: int
    start: int
    stop: int


class Parcel(NamedTuple):
    """All that crosses the pipe."""

    description: bytes | Place
    buffers: list[Place | bytes]
    dropped: list[int]  # slots that the worker has given up
    shortage: str | None  # why some buffers are in no slot


class Outbox:
    """A worker's side."""

    def __init__(self) -> None:
        self.arrivals: collections.deque[Any] = collections.deque()  # from the thread that listens
        self._slots: dict[int, Slot] = {}
        self._free: list[Slot] = []
        self._new: list[Slot] = []
        self._dropped: list[int] = []
        self._shortage: str | None = None
        self._fields: list[tuple[Slot, int, weakref.ref[Bytes]]] = []  # of this batch: slot, address, user

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """An empty tensor that will reach the consumer without a copy, if it is worth one and there is room."""
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL or len(self._fields) == _MOST_FIELDS or (slot := self._take(size)) is None:
            return None
        memory = slot.lend()
        self._fields.append((slot, memory.ctypes.data, weakref.ref(memory)))
        return torch.frombuffer(memory[:size], dtype=dtype).view(shape)

    def pack(self, holder: list[Any]) -> tuple[Parcel, list[Slot]]:
        """The parcel for the one value in `holder`, and the slots to send with it. That empties `holder`."""
        large: list[Bytes] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _SMALL:
                large.append(np.frombuffer(view, np.uint8))
            return view.nbytes < _SMALL

        description = dumps(holder[0], stays_inside)
        is_long = len(description) > 4 * _SMALL
        places = self._placed([*large, np.frombuffer(description, np.uint8)] if is_long else large)
        holder.clear()
        large.clear()
        places = self._released(places)
        parcel = Parcel(places.pop() if is_long else description, places, self._dropped, self._shortage)
        new, self._new, self._dropped, self._shortage = self._new, [], [], None
        return parcel, new

    def _placed(self, buffers: list[Bytes]) -> list[Place | bytes]:
        """Find the buffers that are in slots already, and copy the rest into one more."""
        places: list[Any] = [self._place_of(buffer) for buffer in buffers]
        loose = [number for number, place in enumerate(places) if place is None]
        for number, place in zip(loose, self._copied([buffers[number] for number in loose]), strict=True):
            places[number] = place
        return places

    def _place_of(self, buffer: Bytes) -> Place | None:
        for slot, address, _ in self._fields:
            if 0 <= (start := buffer.ctypes.data - address) < slot.size:
                return Place(slot.number, start, start + len(buffer))
        return None

    def _copied(self, buffers: list[Bytes]) -> list[Place | bytes]:
        sizes = [-(-len(buffer) // ALIGNMENT) * ALIGNMENT for buffer in buffers]
        if not buffers or (slot := self._take(sum(sizes))) is None:
            return [buffer.tobytes() for buffer in buffers]
        memory, start, places = slot.lend(), 0, list[Place | bytes]()
        for buffer, size in zip(buffers, sizes, strict=True):
            memory[start : start + len(buffer)] = buffer
            places.append(Place(slot.number, start, start + len(buffer)))
            start += size
        return places

    def _released(self, places: list[Place | bytes]) -> list[Place | bytes]:
        """Now that the batch is gone, see that this process has kept nothing in the slots that it lends."""
        fields, self._fields = self._fields, []
        for slot, _, user in fields:
            inside = {
                k: place for k, place in enumerate(places) if isinstance(place, Place) and place[0] == slot.number
            }
            if (memory := user()) is not None:  # a transform remembers its last batch, say, and may yet change it
                copies = self._copied([memory[place.start : place.stop] for place in inside.values()])
                for number, copy in zip(inside, copies, strict=True):
                    places[number] = copy
                self._drop(slot)
            elif not inside:
                self._free.append(slot)
        return places

    def _take(self, size: int) -> Slot | None:
        self._collect()
        if fitting := [slot for slot in self._free if slot.size >= size]:
            slot = min(reversed(fitting), key=lambda slot: slot.size)  # of equals, the one still in the cache
            self._free.remove(slot)
            return slot
        if self._free:  # sizes vary: replace one that is too small, and leave room to grow
            self._drop(self._free.pop(0))
            size += size // 4
        try:
            slot = new_slot(size)
        except OSError as error:
            self._shortage = f"{size:,} bytes of shared memory could not be had: {error}"
            return None
        self._slots[slot.number] = slot
        self._new.append(slot)
        return slot

    def _collect(self) -> None:
        while self.arrivals:
            spares, returned, dropped = self.arrivals.popleft()
            self._slots |= {slot.number: slot for slot in spares}
            self._free += [*spares, *(self._slots[number] for number in returned)]
            for number in dropped:
                del self._slots[number]

    def _drop(self, slot: Slot) -> None:
        del self._slots[slot.number]
        if slot in self._new:
            self._new.remove(slot)
        else:
            self._dropped.append(slot.number)


class Loans:
    """The slots that one Loader's consumer holds, and those that wait for the next workers."""

    def __init__(self) -> None:
        self.lent: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self.spares = _spares()


class Inbox:
    """The consumer's side, for one worker."""

    def __init__(self, loans: Loans, spares: Sequence[Slot]) -> None:
        self._loans = loans
        self._slots = {slot.number: slot for slot in spares}
        self._out: dict[int, int | None] = {}  # for each slot not yet returned, `_forks` when it was lent
        _HOLDERS.add(self)

    def unpack(self, parcel: Parcel, new: list[Slot], window: int = 0) -> Any:
        """The value in a parcel. `window` is the number of batches that the consumer uses together."""
        self._slots |= {slot.number: slot for slot in new}
        for number in parcel.dropped:
            del self._slots[number]
        places = [place for place in (*parcel.buffers, parcel.description) if isinstance(place, Place)]
        if not places and not parcel.buffers:
            return pickle.loads(parcel.description)  # type: ignore[arg-type]
        memory = {place.slot: self._slots[place.slot].lend() for place in places}
        in_place = len(self._loans.lent) < _MOST_LENT + 2 * window * len(memory)
        self._out |= dict.fromkeys(memory, _forks if in_place else None)
        if in_place:
            self._loans.lent.update(memory)

        def read(place: Place | bytes, copy: bool) -> Bytes:
            view = np.frombuffer(place, np.uint8) if type(place) is bytes else memory[place[0]][place[1] : place[2]]
            return _aligned_copy(view) if copy else view

        buffers = [read(place, not in_place or type(place) is bytes) for place in parcel.buffers]
        return pickle.loads(read(parcel.description, False).data, buffers=buffers)

    def returns(self) -> tuple[list[int], list[int]]:
        """The slots that have come free since the last call: those to use again, and those to give up."""
        returned, dropped = list[int](), list[int]()
        for number in [number for number in self._out if number not in self._loans.lent]:
            if self._out.pop(number) in (_forks, None):
                returned.append(number)
            else:  # a process forked meanwhile may still be reading that batch
                dropped.append(number)
                del self._slots[number]
        return returned, dropped

    def close(self) -> None:
        """Once the worker has ended, keep its free slots for the next one. Making a slot costs several copies."""
        self.returns()
        self._loans.spares.slots += [slot for number, slot in self._slots.items() if number not in self._out]
        self.forget()

    def forget(self) -> None:
        self._slots, self._out = {}, {}


class Spares:
    """Slots between workers. All Loaders share them, as training and validation take turns."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        _HOLDERS.add(self)

    def share(self, among: int) -> list[Slot]:
        """Take out the part of one of `among` workers."""
        count = min(-(-len(self.slots) // among), 64)
        taken, self.slots = self.slots[:count], self.slots[count:]
        return taken

    def forget(self) -> None:
        self.slots = []


_HOLDERS: weakref.WeakSet[Inbox | Spares] = weakref.WeakSet()
_forks = 0


def _spares() -> Spares:
    """The one store, which lasts as long as some Loader does."""
    return next((holder for holder in _HOLDERS if isinstance(holder, Spares)), None) or Spares()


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
