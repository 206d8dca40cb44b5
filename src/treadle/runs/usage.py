"""What a run uses of its machine: cores and memory, with those of its workers, and the accelerator."""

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
_LEAST_REST, _REST_PER_COST = 1.0, 400  # so that reading takes a quarter of a percent of the time at most


class Usage:
    """Readings for the log. Asked again too soon, it repeats the last one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._due = device, -math.inf
        self._last: dict[str, float] = {}
        self._workers: dict[int, float] = {}  # the CPU seconds of each, when last seen
        self._asks_driver = device.type == "cuda" and importlib.util.find_spec("pynvml") is not None
        if device.type == "cuda" and not self._asks_driver:
            note("To log how busy the GPU is: pip install nvidia-ml-py")
        self._since, self._own, self._ended = time.perf_counter(), 0.0, 0.0
        self._cpu_seconds(worker_processes())

    def read(self) -> dict[str, float]:
        if (now := time.perf_counter()) < self._due:
            return self._last
        workers = worker_processes()
        cores, self._since = self._cpu_seconds(workers) / max(now - self._since, 1e-9), now
        self._last = {"cpu_cores": round(cores, 2), "memory_mib": round(_memory(workers) / _MIB), **self._accelerator()}
        self._due = now + max(_LEAST_REST, _REST_PER_COST * (time.perf_counter() - now))
        return self._last

    def accelerator_busy(self) -> float | None:
        """The share of the last moment in which the accelerator ran anything, if its driver tells."""
        if self._asks_driver:
            try:
                return torch.cuda.utilization(self._device) / 100
            except Exception:  # it does not for a part of a GPU, nor in some containers
                self._asks_driver = False
        return None

    def _cpu_seconds(self, workers: list[Any]) -> float:
        """Those used since the last call."""
        own, ended, alive = time.process_time(), sum(os.times()[2:4]), {}
        for worker in workers:
            with contextlib.suppress(Exception):  # it has just ended
                alive[worker.pid] = sum(worker.cpu_times()[:4])
        counted = sum(seconds for pid, seconds in self._workers.items() if pid not in alive)
        used = own - self._own + max(ended - self._ended - counted, 0)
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
    """This process's children, as psutil sees them."""
    import psutil

    found = []
    for child in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error):
            found.append(psutil.Process(child.pid))
    return found


def _memory(workers: list[Any]) -> int:
    """This process's resident bytes, and those that each worker does not share with it."""
    import psutil

    total: int = psutil.Process().memory_info().rss
    for worker in workers:
        with contextlib.suppress(psutil.Error):  # macOS does not tell
            total += worker.memory_full_info().uss
    return total
