"""Shared memory that is made once and used again, and the connection that hands it over."""

import mmap
import os
import pickle
import socket
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_CAN_SHARE = hasattr(socket, "send_fds")  # not on Windows


class Slot:
    """A block of memory with no name, so the system frees it however its users end."""

    def __init__(self, descriptor: int, size: int, number: int) -> None:
        self.descriptor, self.size, self.number = descriptor, size, number
        weakref.finalize(self, os.close, descriptor)
        # Mapping all pages at once is several times quicker than a fault for each.
        self._memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))

    def lend(self) -> Bytes:
        """The memory, as an array that lives for as long as any view of it or tensor on it."""
        return np.frombuffer(self._memory, np.uint8)


def new_slot(size: int) -> Slot:
    """A slot, or an OSError. Its pages are reserved now: to find one missing later would be a bus error."""
    if not _CAN_SHARE:
        raise OSError("this system cannot pass memory over a socket")
    # Unlike a file in /dev/shm, a memfd is not held to a container's 64 MB.
    with open(os.memfd_create("treadle"), "wb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.write(bytes(size))
            file.flush()
        return Slot(os.dup(file.fileno()), size, int.from_bytes(os.urandom(8)))


class Channel:
    """One end of a connection that carries messages and slots. A forked child does not keep it open."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.poll = connection.poll
        if _CAN_SHARE:
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))
            self._socket.setblocking(True)  # whatever socket.setdefaulttimeout was told
        _OPEN.add(self)

    def send(self, message: Any, slots: Sequence[Slot] = ()) -> None:
        self._connection.send_bytes(pickle.dumps((message, [(slot.size, slot.number) for slot in slots]), 5))
        if slots:
            socket.send_fds(self._socket, [b"."], [slot.descriptor for slot in slots])

    def receive(self) -> tuple[Any, list[Slot]]:
        """The next message, and the slots that came with it."""
        message, slots = pickle.loads(self._connection.recv_bytes())
        if not slots:
            return message, []
        data, descriptors, _, _ = socket.recv_fds(self._socket, 1, len(slots))
        if not data:
            raise EOFError
        if len(descriptors) < len(slots):
            raise OSError("this process has too many open files. Raise its limit with ulimit -n")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        return message, [Slot(descriptor, *slot) for descriptor, slot in zip(descriptors, slots, strict=True)]

    def close(self) -> None:
        self._connection.close()
        if _CAN_SHARE:
            self._socket.close()


_OPEN: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_inherited() -> None:
    """A worker learns that it is to end when its connection closes, so nobody else may hold the other end."""
    for channel in list(_OPEN):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
