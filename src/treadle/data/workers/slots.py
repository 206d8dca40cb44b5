"""Slots, which are reusable blocks of shared memory, and the connection that passes them between processes."""

import mmap
import os
import pickle
import select
import socket
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
T = TypeVar("T")

_CAN_SHARE = hasattr(socket, "send_fds")  # not on Windows


class Slot:
    """A block of shared memory. It has no name, so the system frees it however its processes end."""

    def __init__(self, descriptor: int, size: int, number: int) -> None:
        self.descriptor, self.size, self.number = descriptor, size, number
        weakref.finalize(self, os.close, descriptor)
        # Mapping all pages at once is several times quicker than a fault for each.
        self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))

    def lend(self) -> Bytes:
        """The memory, as an array that lives for as long as any view of it or tensor on it."""
        return np.frombuffer(self.memory, np.uint8)


def new_slot(size: int) -> Slot:
    """Allocate a slot, or raise OSError. Its pages are reserved now, as a page missing later would be a bus error."""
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
        self._connection, self._poller = connection, None
        self.room = 4096  # the bytes that can surely be sent without waiting for the other end to read
        if _CAN_SHARE:
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))
            self._socket.setblocking(True)  # whatever socket.setdefaulttimeout was told
            self.room = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 3
        if hasattr(select, "poll"):  # `Connection.poll` builds a new selector on every call
            self._poller = select.poll()
            self._poller.register(connection, select.POLLIN)
        _OPEN.add(self)

    def poll(self, seconds: float = 0) -> bool:
        """Whether a message, or the end, arrives within that time."""
        return bool(self._connection.poll(seconds) if self._poller is None else self._poller.poll(seconds * 1000))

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


_OPEN: weakref.WeakSet[Any] = weakref.WeakSet()


def not_inherited(connection: T) -> T:
    """Have forked children close their copy of this connection, as they do a Channel's."""
    _OPEN.add(connection)
    return connection


def _close_inherited() -> None:
    """A worker learns that it is to end when its connection closes, so nobody else may hold the other end."""
    for channel in list(_OPEN):
        channel.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
