"""Measures the CPU cores and memory that a run and its workers use, and the accelerator's utilisation."""

import contextlib
import importlib.util
import math
import multiprocessing
import os
import time
from typing import Any

import torch

from treadle.core.errors import note

_MIB = 2**20
_MIN_INTERVAL_SECONDS = 1.0
_INTERVAL_PER_COST = 400  # so that measuring takes at most a quarter of a percent of the time


class Usage:
    """Measures resource usage for the log. If `read` is called again too soon, it repeats its last result."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._due = -math.inf
        self._last: dict[str, float] = {}
        self._workers: dict[int, float] = {}  # the CPU seconds of each, when last seen
        self._has_nvml = device.type == "cuda" and importlib.util.find_spec("pynvml") is not None
        if device.type == "cuda" and not self._has_nvml:
            note("To log how busy the GPU is: pip install nvidia-ml-py")
        self._since = time.perf_counter()
        self._own = self._ended = 0.0  # the CPU seconds of this process, and of its children that have ended
        self._cpu_seconds(worker_processes())

    def read(self) -> dict[str, float]:
        if (now := time.perf_counter()) < self._due:
            return self._last
        workers = worker_processes()
        cores = self._cpu_seconds(workers) / max(now - self._since, 1e-9)
        self._since = now
        self._last = {"cpu_cores": round(cores, 2), "memory_mib": round(_memory(workers) / _MIB), **self._accelerator()}
        self._due = now + max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_COST * (time.perf_counter() - now))
        return self._last

    def accelerator_busy(self) -> float | None:
        """Returns the GPU's recent utilisation, from 0 to 1, or None if the driver does not report it."""
        if self._has_nvml:
            try:
                return torch.cuda.utilization(self._device) / 100
            except Exception:  # unavailable for a MIG slice, and in some containers
                self._has_nvml = False
        return None

    def _cpu_seconds(self, workers: list[Any]) -> float:
        """Returns the CPU seconds that this process and its workers have used since the last call."""
        own = time.process_time()
        ended = os.times().children_user + os.times().children_system
        alive = {}
        for worker in workers:
            with contextlib.suppress(Exception):  # it has just ended
                alive[worker.pid] = sum(worker.cpu_times()[:4])
        already_counted = sum(seconds for pid, seconds in self._workers.items() if pid not in alive)
        used = own - self._own + max(ended - self._ended - already_counted, 0)
        used += sum(seconds - self._workers.get(pid, 0) for pid, seconds in alive.items())
        self._own, self._ended, self._workers = own, ended, alive
        return float(used)

    def _accelerator(self) -> dict[str, float]:
        reading: dict[str, float] = {}
        if (busy := self.accelerator_busy()) is not None:
            reading["accelerator_busy"] = busy
        if self._device.type != "cpu":
            with contextlib.suppress(RuntimeError, ValueError):  # not every backend keeps count
                reading["accelerator_memory_mib"] = round(torch.accelerator.memory_reserved(self._device) / _MIB)
        return reading


def worker_processes() -> list[Any]:
    """Returns a `psutil.Process` for each child of this process."""
    import psutil

    found = []
    for child in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(child.pid))
    return found


def _memory(workers: list[Any]) -> int:
    """Returns this process's resident bytes, plus each worker's private bytes."""
    import psutil

    total: int = psutil.Process().memory_info().rss
    for worker in workers:
        with contextlib.suppress(psutil.Error):  # macOS denies access
            total += worker.memory_full_info().uss
    return total
