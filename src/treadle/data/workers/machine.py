"""The cores and the memory that this process may use, and clocks for the time that it has used."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_GROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE")


class Times(NamedTuple):
    """Seconds of a thread's work."""

    busy: float  # computing or waiting for I/O, but not waiting for a core
    cpu: float

    def since(self, earlier: "Times") -> "Times":
        return Times(self.busy - earlier.busy, self.cpu - earlier.cpu)


def busy_times() -> Times:
    """Clocks for this thread. The CPU time includes that of the programs that it has run."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            queued = int(file.read(100).split()[1]) / 1e9
    except (OSError, IndexError, ValueError):
        queued = 0.0
    return Times(time.perf_counter() - queued, time.thread_time() + sum(os.times()[2:4]))


def usable_cores() -> float:
    """This rank's share of the cores, under its affinity and its container's limit."""
    own, ranks = _affinity(0), local_ranks()
    # Ranks that are pinned to separate cores already have their share, so divide the launcher's cores instead.
    shared = own if ranks == 1 else max(own, _affinity(os.getppid()))
    return min(own, shared / ranks, *(quota / ranks for quota in _cpu_quotas()))


def usable_memory() -> tuple[float, int]:
    """The bytes that are free for this rank, and the bytes that this process holds."""
    import psutil

    held, ranks = psutil.Process().memory_info().rss, local_ranks()
    limits = _settings("memory", "memory.max", "memory.limit_in_bytes")
    left = [int(limit) / ranks - held for _, limit in limits if limit.isdigit()]
    return min([psutil.virtual_memory().available / ranks, *left]), held


def local_ranks() -> int:
    """The ranks on this machine, as torchrun, MPI or Slurm tell it."""
    for name in _LOCAL_RANKS:
        count = os.environ.get(name, "").replace("(", ",").partition(",")[0]  # Slurm writes "4(x2),3"
        if count.isdigit() and int(count) > 0:
            return int(count)
    return 1


def _affinity(process: int) -> int:
    with contextlib.suppress(AttributeError, OSError):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _cpu_quotas() -> Iterator[float]:
    yield math.inf
    for folder, text in _settings("cpu", "cpu.max", "cpu.cfs_quota_us"):
        with contextlib.suppress(OSError, ValueError):  # "max" is no limit, and so is -1
            quota, _, period = text.partition(" ")
            if int(quota) > 0:
                yield int(quota) / int(period or (folder / "cpu.cfs_period_us").read_text())


def _settings(controller: str, name_in_v2: str, name_in_v1: str) -> Iterator[tuple[Path, str]]:
    """A setting of this process's control group and of each group above it, with their folders."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            root, path = _GROUPS / controllers, Path(group.lstrip("/"))
            for folder in (root / each for each in (path, *path.parents)):
                with contextlib.suppress(OSError):
                    yield folder, (folder / (name_in_v1 if controllers else name_in_v2)).read_text().strip()
