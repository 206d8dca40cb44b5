"""Tracking this process's open files, since a forked worker shares each one's position with its parent."""

import contextlib
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping

OWN_TO_EACH_PROCESS: set[int] = set()  # the descriptors that `per_worker` has opened, which no worker will use


def open_descriptors() -> set[int]:
    """The open file descriptors, or none on a system that does not list them."""
    try:
        listed = set(map(int, os.listdir("/dev/fd")))
    except (OSError, ValueError):
        return set()
    return {descriptor for descriptor in listed if _mode(descriptor)}  # one was the listing's own


def descriptor_limit() -> float:
    """The most files that this process may have open."""
    try:
        import resource
    except ImportError:
        return math.inf
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


@contextlib.contextmanager
def noting_new(opened: set[int]) -> Iterator[None]:
    """Add to `opened` the descriptors that the block opens and does not close."""
    before = open_descriptors()
    yield
    opened |= open_descriptors() - before


def positions_of(descriptors: Iterable[int]) -> dict[int, int] | None:
    """Each file's read position. None if one is a connection, or anything else that a worker cannot open again."""
    positions = {}
    for descriptor in descriptors:
        if not (mode := _mode(descriptor)) or stat.S_ISCHR(mode) or descriptor in OWN_TO_EACH_PROCESS:
            continue
        if sys.platform != "linux" or not stat.S_ISREG(mode):
            return None
        import fcntl

        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            return None
        positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen(positions: Mapping[int, int]) -> None:
    """In a forked child, give each of these files a position of its own."""
    for descriptor, position in positions.items():
        with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as file:
            file.seek(position)
            os.dup2(file.fileno(), descriptor, inheritable=False)


def _mode(descriptor: int) -> int:
    try:
        return os.fstat(descriptor).st_mode
    except OSError:
        return 0
