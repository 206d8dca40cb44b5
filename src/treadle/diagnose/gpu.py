"""For `profile` on a GPU: whether a step waits for kernel launches or for arithmetic, and what would help."""

import contextlib
import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from treadle.core.batch import to_device
from treadle.core.errors import NonFiniteError, warnings_kept_in
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.fetching.fetcher import Counted
from treadle.diagnose.remedies import MIN_SPEEDUP, Remedy
from treadle.diagnose.timing import Throughput, TimingTrainer, synchronize

LAUNCH_BOUND = 0.7  # a step is that if the GPU works for less than this share of it
_SHARE_FOR_DATA = 0.5  # of the GPU's free memory


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def busy_share(trainer: TimingTrainer, cached: list[Counted], per_batch: float) -> float | None:
    """The share of `per_batch` seconds in which a kernel runs. None if the profiler may not see the GPU.

    The whole is timed without the profiler, which slows launches but not kernels.
    """
    size = trainer.trial.accumulate

    def train() -> None:
        for batch in cached:
            trainer.step([batch] * size)
        synchronize(trainer.trial.device)

    spans = _kernel_spans(train)
    return min(_covered(spans) / (len(cached) * size) / per_batch, 1.0) if spans else None


def _kernel_spans(function: Callable[[], None]) -> list[tuple[float, float]]:
    """When each kernel and copy that `function` launches begins and ends, in seconds."""
    activity = torch.profiler.ProfilerActivity.CUDA
    if activity not in torch.profiler.supported_activities():
        return []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*clears events at the end of each cycle")
        with torch.profiler.profile(activities=[activity]) as profiler:
            function()
    on_device = [each for each in profiler.events() or () if each.device_type == torch.profiler.DeviceType.CUDA]
    return [(e.time_range.start / 1e6, e.time_range.end / 1e6) for e in on_device if not e.is_user_annotation]


def _covered(spans: Iterable[tuple[float, float]]) -> float:
    """The time that lies in any of the spans. Those of different streams overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _room_for_data(device: torch.device) -> float:
    return _SHARE_FOR_DATA * torch.cuda.mem_get_info(device)[0]


def _has_bf16() -> bool:
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


@dataclass
class GpuRemedies:
    """Finds the remedies that only a GPU has, from what `profile` has measured."""

    trainer: TimingTrainer
    data: Any
    cached: list[Counted]
    measured: Throughput
    seconds: float  # for one measurement

    def __post_init__(self) -> None:
        self.trial = self.trainer.trial
        self.total_time = self.measured.with_startup(self.trial.config.train.length)  # seconds per batch

    def found(self, busy: float | None) -> list[Remedy]:
        """Return those that are worth advising. Without `busy`, all are tried."""
        state, found = self.trial.state, list(self._resident_data())
        if not state.replays_graphs and (busy is None or busy * MIN_SPEEDUP < 1):
            text = "Give the Trainer cuda_graphs=True, which launches a pass's kernels at once. It is experimental."
            found += self._try("cuda-graphs", text, cuda_graphs=True)
        if state.precision == "fp32" and (busy is None or busy >= LAUNCH_BOUND) and _has_bf16():
            text = 'Give the Trainer precision="bf16". It rounds more, so compare the validation scores.'
            found += self._try("bf16", text, precision="bf16", cuda_graphs=state.replays_graphs)
        return [remedy for remedy in found if remedy.speedup >= MIN_SPEEDUP]

    def _try(self, name: str, text: str, **options: Any) -> Iterator[Remedy]:
        """Time steps with other options. They take turns with the job's own, since a machine's speed drifts."""
        heard: dict[str, str] = {}
        # The model may have an operator that autocast refuses, or need too much memory.
        with contextlib.suppress(RuntimeError, NonFiniteError):
            other = TimingTrainer(self.trial, **options)
            with warnings.catch_warnings(), warnings_kept_in(heard):
                warnings.filterwarnings("ignore", r"\[not-captured\]")
                other.capture_graphs(self.cached)
            if name == "cuda-graphs" and "not-captured" in heard:
                return
            turns = [
                [each.time_cached(self.cached, self.seconds / 2) for each in (self.trainer, other)] for _ in range(3)
            ]
            share_left = statistics.median(after / before for before, after in turns)
            step_time = self.measured.per_batch - self.measured.data_wait
            # With workers, a faster step would only wait longer for a loader that cannot keep up.
            only_waits = getattr(self.data, "num_workers", 0) and self.measured.data_wait > 0.1 * step_time
            saved = 0 if only_waits else step_time * (1 - share_left)
            yield Remedy(name, self.total_time / (self.total_time - saved), True, text)

    def _resident_data(self) -> Iterator[Remedy]:
        """Estimate the gain by training on batches that are on the GPU already."""
        dataset: Any = getattr(self.data, "dataset", None)
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if type(dataset) not in (Arrays, TensorDataset):
            return
        arrays, device = arrays_of(dataset), self.trial.device
        size = sum(array.nbytes for array in arrays)
        if any(getattr(array, "is_cuda", False) for array in arrays) or size > _room_for_data(device):
            return
        resident = [(to_device(batch, device), count) for batch, count in self.cached]
        mean_size = statistics.fmean(max(count, 1) for _, count in resident)
        per_batch = self.trainer.time_cached(resident, self.seconds) * self.measured.batch_size / mean_size
        text = f"Move the dataset's tensors, {size / 2**20:,.0f} MiB, to the GPU, and read them with a treadle.Loader."
        yield Remedy("resident-data", self.total_time / per_batch, False, text)
