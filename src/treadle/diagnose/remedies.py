"""Changes that would make a job faster. Each gain is measured where possible, and otherwise estimated."""

import contextlib
import cProfile
import inspect
import io
import math
import re
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from treadle.core.batch import leaves_of
from treadle.core.digests import digest
from treadle.core.errors import TreadleError
from treadle.data.augment import RandomCrop, RandomFlip
from treadle.data.datasets.packs.packing import pack
from treadle.data.fetching.fetcher import Counted
from treadle.data.loader import Loader
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader, is_indexed, relies_on_workers, workers_of
from treadle.data.workers.machine import usable_cores
from treadle.diagnose.samples import Sample
from treadle.diagnose.timing import Throughput, TimingTrainer, clock, measure_throughput, time_step_parts
from treadle.diagnose.trial import copy_loader

MIN_SPEEDUP = 1.1  # a smaller gain may be noise, and is not advised
_MAX_WORKERS = 32


@dataclass(frozen=True)
class Remedy:
    """A change, and how many times as fast it would make training: `measured` by trying it, or else estimated."""

    name: str
    speedup: float
    measured: bool
    text: str

    def __str__(self) -> str:
        return f"{self.speedup:.1f}x ({'measured' if self.measured else 'estimated'}): {self.text}"


@dataclass
class Remedies:
    """Finds the remedies for a job, from what `profile` has measured."""

    trainer: TimingTrainer
    data: Any  # the loader, with a fixed number of workers
    cached: list[Counted]
    measured: Throughput
    max_speedup: float  # if loading cost nothing
    parts: dict[str, float]  # seconds per batch
    cpu_share: float  # the share of loading that is not waiting for I/O
    seconds: float  # for one measurement

    def __post_init__(self) -> None:
        self.trial = self.trainer.trial
        self.source = self.trial.config.train
        # Seconds per batch: in all, without the wait for data, and of loading in one process.
        self.total_time = self.measured.with_startup(self.source.length)
        self.step_time = self.measured.per_batch - self.measured.data_wait
        self.load_time = sum(self.parts.get(part, 0) for part in ("read", "collate", "batch_transform"))

    def ranked(self) -> list[Remedy]:
        """Return the remedies that are worth advising, the best first."""
        found = list(self._fused_optimizer())
        if can_clone(self.data):
            found += self._loader_settings()
            if self.total_time > MIN_SPEEDUP * self.step_time:  # time is lost in waiting, or in starting workers
                found += self._worker_count()
            if self.measured.per_batch > MIN_SPEEDUP * self.step_time:
                if not isinstance(self.data, Loader):
                    text = "Use treadle.Loader in place of DataLoader, with the same arguments."
                    speedup = self._speedup(clone_loader(self.data), self.source.length)
                    found.append(Remedy("loader", speedup, True, text))
                found += self._cheaper_reading()
        return sorted((each for each in found if each.speedup >= MIN_SPEEDUP), key=lambda each: -each.speedup)

    def _worker_count(self) -> list[Remedy]:
        """Try enough workers to keep up or to fill the cores, and half as many, since each takes time to start."""
        current, cores = workers_of(self.data), usable_cores()
        to_keep_up = 1.25 * self.load_time / max(self.step_time, 1e-4)
        to_fill_cores = cores / max(self.cpu_share, 0.01) - 0.25
        most = math.ceil(min(to_keep_up, to_fill_cores, max(_MAX_WORKERS, cores), (self.source.length or math.inf) / 4))
        counts = {count for count in (most, most // 2) if count > current}
        if not counts:  # try the fewest instead: handing a batch over may cost more than making it
            counts = {int(relies_on_workers(self.data))} - {current}
        may_be_auto = isinstance(self.source.data, Loader) and self.source.data.num_workers != "auto"
        text = 'Give the loader num_workers={}, or "auto".' if may_be_auto else "Give the loader num_workers={}."
        tried = [remedy for n in counts for remedy in self._try("workers", text.format(n), num_workers=n)]
        return sorted(tried, key=lambda remedy: -remedy.speedup)[:1]

    def _loader_settings(self) -> Iterator[Remedy]:
        startup_matters = self.total_time / self.measured.per_batch >= MIN_SPEEDUP
        if startup_matters and self.trial.length.left()["epoch"] != 1:
            text = "Give the loader persistent_workers=True, so that workers start once and not in each epoch."
            yield from self._try("persistent-workers", text, persistent_workers=True)
        trainer_pins = isinstance(self.data, Loader) and workers_of(self.data)
        if self.trial.device.type == "cuda" and not self.data.pin_memory and not trainer_pins:
            yield from self._try("pinning", "Give the loader pin_memory=True.", pin_memory=True)

    def _cheaper_reading(self) -> Iterator[Remedy]:
        if not is_indexed(self.data) or self.parts["read"] + self.parts["collate"] < self.measured.data_wait / 10:
            return
        sample = Sample(self.source, self.seconds)
        keys = sample.drawn(math.ceil(self.measured.batch_size))
        is_random = sample.each(keys[:8], digest, seed=0) != sample.each(keys[:8], digest, seed=1)
        images = next((leaf for _, leaf in leaves_of(self.cached[0][0]) if _is_images(leaf)), None)
        if images is not None and (resizing := _share_of_resizing(lambda: sample.each(keys, id))):
            read = self.parts["read"] * (1 - resizing) + _seconds_to_decode(images)
            text = f"Decoding and resizing take {resizing:.0%} of reading. Resize the files once, or pack them."
            yield Remedy("resize-once", self._estimated_speedup(read), False, text)
        if not is_random:
            yield from self._packing(sample)
            return
        text = (
            "Each example is changed at random as it is read. Keep the unchanged ones in Arrays or a pack, and augment "
            "whole batches with batch_transform."
        )
        read = 0 if images is None else _best_time(lambda: RandomFlip()(RandomCrop(images.shape[-2:], 4)(images)))
        yield Remedy("batch-augmentation", self._estimated_speedup(read - self.parts["collate"]), False, text)

    def _packing(self, sample: Sample) -> Iterator[Remedy]:
        """Try a pack of four batches. It is in the page cache, which a pack of the whole dataset may not be."""
        size = math.ceil(self.measured.batch_size)
        subset = Subset(self.data.dataset, sample.drawn(4 * size))
        order = {"batch_size": size, "sampler": None, "batch_sampler": None, "shuffle": True, "drop_last": False}
        on_error = arguments_of(self.data).get("on_error", "raise")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.suppress(TreadleError):
            packed = pack(subset, Path(folder, "pack"), num_workers=0, on_error=on_error, progress=False)
            speedup = self._speedup(clone_loader(self.data, dataset=packed, num_workers=0, **order), None)
            yield Remedy("packing", speedup, True, "Read each example once, with treadle.data.pack(dataset, path).")

    def _fused_optimizer(self) -> Iterator[Remedy]:
        optimizer = self.trial.phase.optimizer
        kind: Any = type(optimizer)
        can_fuse = "fused" in inspect.signature(kind).parameters and not optimizer.defaults.get("fused")
        is_costly = self.parts["optimizer"] >= self.total_time * (1 - 1 / MIN_SPEEDUP)
        would_only_wait = workers_of(self.data) and self.measured.data_wait > 0.1 * self.measured.per_batch
        if not can_fuse or not is_costly or would_only_wait or len(self.trial.state.phases) > 1:
            return
        with contextlib.suppress(RuntimeError, TypeError):  # no fused kernel for this device or these parameters
            fused = kind([group | {"fused": True, "foreach": None} for group in optimizer.param_groups], fused=True)
            saved = self.parts["optimizer"] - time_step_parts(self.trial, self.cached, self.seconds, fused)["optimizer"]
            speedup = self.total_time / (self.total_time - min(saved, 0.9 * self.step_time))
            yield Remedy("fused-optimizer", speedup, True, f"Give {kind.__name__} fused=True.")

    def _try(self, name: str, text: str, **changes: Any) -> Iterator[Remedy]:
        with contextlib.suppress(TreadleError):  # such as a dataset that cannot be sent to workers
            yield Remedy(name, self._speedup(copy_loader(self.data, **changes), self.source.length), True, text)

    def _speedup(self, candidate: Any, epoch_length: int | None) -> float:
        """Measure training on another loader. It takes turns with the job's own, since a machine's speed drifts."""

        def per_example(data: Any, length: int | None) -> float:
            measured = measure_throughput(data, self.trainer, self.seconds / 2)
            return measured.with_startup(length) / measured.batch_size

        ratios = [per_example(self.data, self.source.length) / per_example(candidate, epoch_length) for _ in range(3)]
        return min(statistics.median(ratios), self.max_speedup * self.total_time / self.measured.per_batch)

    def _estimated_speedup(self, read: float) -> float:
        """Return the speed-up if reading a batch took `read` seconds."""
        share_left = min(max(self.load_time - self.parts["read"] + read, 0) / self.load_time, 1)
        if workers_of(self.data):  # loading overlaps the step
            per_batch = max(self.step_time, self.measured.per_batch * share_left)
        else:
            per_batch = self.step_time + self.measured.data_wait * share_left
        return self.total_time / (self.total_time - self.measured.per_batch + per_batch)


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] in (1, 3)


def _best_time(function: Callable[[], Any]) -> float:
    return min(timeit.repeat(function, timer=clock, repeat=3, number=1))


def _share_of_resizing(read: Callable[[], Any]) -> float:
    """Return the share of `read`'s time in which Pillow decodes and resizes, or 0 if it resizes nothing."""
    profiler = cProfile.Profile()
    try:
        profiler.runcall(read)
    except ValueError:  # another profiler is running
        return 0.0
    calls = profiler.getstats()
    in_pillow = {c.code: c.inlinetime for c in calls if isinstance(c.code, str) and "Imaging" in c.code}
    costly = sum(seconds for name, seconds in in_pillow.items() if re.search("decode|resize|reduce", name))
    return costly / sum(each.inlinetime for each in calls) if any("resize" in name for name in in_pillow) else 0.0


def _seconds_to_decode(images: Tensor) -> float:
    """Time decoding a batch of JPEGs that already have the size of these images."""
    from PIL import Image

    first = images[0].detach().cpu().float().expand(3, -1, -1).permute(1, 2, 0)
    pixels = 255 * (first - first.min()) / (first.max() - first.min()).clamp(min=1e-9)
    Image.fromarray(pixels.to(torch.uint8).numpy()).save(file := io.BytesIO(), "JPEG", quality=90)
    return len(images) * _best_time(lambda: Image.open(io.BytesIO(file.getvalue())).load())
