"""What would make a job faster. Each remedy is tried where it can be, and otherwise worked out from its parts."""

import contextlib
import cProfile
import heapq
import inspect
import io
import itertools
import math
import statistics
import tempfile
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
from treadle.diagnose.timing import Pace, Stepping, clock, like, pace_of, step_parts
from treadle.diagnose.trial import Trial

_WORTH_IT = 1.1  # the least speed-up to advise, as timings are noisy
_MOST_WORKERS = 32
_PACKED_BATCHES, _ROUNDS = 4, 3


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
    """All that has been measured of a job, from which the remedies follow."""

    trial: Trial
    stepping: Stepping
    data: Any  # with any "auto" settled
    cached: list[Counted]
    pace: Pace
    unhindered: float  # the period if loading cost nothing
    parts: dict[str, float]
    computing: float  # the share of loading that is not waiting for I/O
    seconds: float  # for one measurement

    def ranked(self) -> list[Remedy]:
        found = list(self._fused())
        if can_clone(self.data):
            found += [*self._persistent(), *self._pinned()]
            step = self.pace.period - self.pace.waited
            if self._before() > _WORTH_IT * step:  # by waiting, or by starting workers
                found += self._workers()
            if self.pace.period > _WORTH_IT * step:
                found += [*self._own_loader(), *self._less_reading()]
        return sorted((each for each in found if each.speedup >= _WORTH_IT), key=lambda each: -each.speedup)

    def _workers(self) -> Iterator[Remedy]:
        """As many as would keep up, or fill the cores; and fewer, since each takes time to start."""
        now, cores, length = workers_of(self.data), usable_cores(), self.trial.config.train.length or math.inf
        by_need = 1.25 * self._load() / max(self.pace.period - self.pace.waited, 1e-4)
        most = math.ceil(min(by_need, cores / max(self.computing, 0.01) - 0.25, max(_MOST_WORKERS, cores), length / 4))
        # Handing a batch over may cost more than making it.
        counts = {count for count in (most, most // 2) if count > now} or {int(relies_on_workers(self.data))} - {now}
        own = self.trial.config.train.data
        auto = ', or "auto"' * (isinstance(own, Loader) and own.num_workers != "auto")
        tried = (self._tried("workers", f"Give the loader num_workers={n}{auto}.", num_workers=n) for n in counts)
        yield from heapq.nlargest(1, itertools.chain.from_iterable(tried), key=lambda remedy: remedy.speedup)

    def _persistent(self) -> Iterator[Remedy]:
        if (
            self.pace.startup
            and self.trial.length.left()["epoch"] != 1
            and self._before() / self.pace.period >= _WORTH_IT
        ):
            text = "Give the loader persistent_workers=True, so that workers start once and not in each epoch."
            yield from self._tried("persistent-workers", text, persistent_workers=True)

    def _pinned(self) -> Iterator[Remedy]:
        """The Trainer pins a Loader's batches itself, once it has workers."""
        is_pinned = self.data.pin_memory or (isinstance(self.data, Loader) and workers_of(self.data))
        if self.trial.device.type == "cuda" and not is_pinned:
            yield from self._tried("pinning", "Give the loader pin_memory=True.", pin_memory=True)

    def _own_loader(self) -> Iterator[Remedy]:
        if not isinstance(self.data, Loader):
            speedup = self._speedup(clone_loader(self.data), self._batches())
            yield Remedy("loader", speedup, True, "Use treadle.Loader in place of DataLoader, with the same arguments.")

    def _less_reading(self) -> Iterator[Remedy]:
        if not is_indexed(self.data) or self.parts["read"] + self.parts["collate"] < self.pace.waited / 10:
            return
        sample = Sample(self.trial.config.train, self.seconds)
        keys = sample.drawn(math.ceil(self.pace.examples))
        readings = [sample.each(keys[:8], digest, seed) for seed in (0, 1)]
        image = next((leaf for _, leaf in leaves_of(self.cached[0][0]) if _is_images(leaf)), None)
        if image is not None and (resizing := _share_of_resizing(lambda: sample.each(keys, id))):
            read = self.parts["read"] * (1 - resizing) + _seconds_to_decode(image)
            text = f"Decoding and resizing take {resizing:.0%} of reading. Resize the files once, or pack them."
            yield Remedy("resize-once", self._with_reading(read), False, text)
        if readings[0] == readings[1]:
            yield from self._packed(sample)
            return
        text = (
            "Each example is changed at random as it is read. Keep the unchanged ones in Arrays or a pack, and augment "
            "whole batches with batch_transform."
        )
        read = _seconds_of(lambda: RandomFlip()(RandomCrop(image.shape[-2:], 4)(image))) if image is not None else 0
        yield Remedy("batch-augmentation", self._with_reading(read - self.parts["collate"]), False, text)

    def _packed(self, sample: Sample) -> Iterator[Remedy]:
        """On a pack of a few batches, which is in the page cache as a whole one may not be."""
        size = math.ceil(self.pace.examples)
        few = Subset(self.data.dataset, sample.drawn(_PACKED_BATCHES * size))
        order = {"batch_size": size, "sampler": None, "batch_sampler": None, "shuffle": True, "drop_last": False}
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.suppress(TreadleError):
            packed = pack(
                few,
                Path(folder, "pack"),
                num_workers=0,
                on_error=arguments_of(self.data).get("on_error", "raise"),
                progress=False,
            )
            speedup = self._speedup(clone_loader(self.data, dataset=packed, num_workers=0, **order), None)
            yield Remedy("packing", speedup, True, "Read each example once, with treadle.data.pack(dataset, path).")

    def _fused(self) -> Iterator[Remedy]:
        own, before = self.trial.phase.optimizer, self.parts["optimizer"]
        has_fused = "fused" in inspect.signature(type(own)).parameters and not own.defaults.get("fused")
        if not has_fused or len(self.trial.state.phases) > 1 or before < self._before() * (1 - 1 / _WORTH_IT):
            return
        with contextlib.suppress(RuntimeError, TypeError):  # not for this device, or these parameters
            groups = [group | {"fused": True, "foreach": None} for group in own.param_groups]
            kind: Any = type(own)
            after = step_parts(self.trial, self.cached, self.seconds, kind(groups, fused=True))
            step, saved = self.pace.period - self.pace.waited, before - after["optimizer"]
            if not (workers_of(self.data) and self.pace.waited > 0.1 * self.pace.period):  # or it would only wait more
                speedup = self._before() / (self._before() - min(saved, 0.9 * step))
                yield Remedy("fused-optimizer", speedup, True, f"Give {kind.__name__} fused=True.")

    def _tried(self, name: str, text: str, **changes: Any) -> Iterator[Remedy]:
        with contextlib.suppress(TreadleError):  # such as a dataset that workers cannot have
            yield Remedy(name, self._speedup(like(self.data, **changes), self._batches()), True, text)

    def _speedup(self, data: Any, batches: int | None) -> float:
        """Taking turns with the job as it is, since a machine's speed drifts. An epoch has so many `batches`."""

        def seconds(data: Any, batches: int | None) -> float:
            pace = pace_of(data, self.stepping, self.seconds / 2)
            return pace.over(batches) / pace.examples

        ratios = [seconds(self.data, self._batches()) / seconds(data, batches) for _ in range(_ROUNDS)]
        return min(statistics.median(ratios), self._before() / self.unhindered)

    def _batches(self) -> int | None:
        return self.trial.config.train.length

    def _load(self) -> float:
        return sum(self.parts.get(part, 0) for part in ("read", "collate", "batch_transform"))

    def _before(self) -> float:
        return self.pace.over(self._batches())

    def _with_reading(self, read: float) -> float:
        """The speed-up if reading a batch took this long."""
        load = self._load()
        left = min(max(load - self.parts["read"] + read, 0) / load, 1)
        step = self.pace.period - self.pace.waited
        period = max(step, self.pace.period * left) if workers_of(self.data) else step + self.pace.waited * left
        return self._before() / (self._before() - self.pace.period + period)


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] in (1, 3)


def _seconds_of(function: Callable[[], Any]) -> float:
    times = []
    for _ in range(3):
        began = clock()
        function()
        times.append(clock() - began)
    return min(times)


def _share_of_resizing(read: Callable[[], Any]) -> float:
    """The share of `read` that Pillow takes to decode and resize, if it resizes."""
    profiler = cProfile.Profile()
    try:
        profiler.runcall(read)
    except ValueError:  # another profiler is running
        return 0.0
    calls = profiler.getstats()
    inside = {each.code: each.inlinetime for each in calls if isinstance(each.code, str) and "Imaging" in each.code}
    costly = sum(seconds for name, seconds in inside.items() if any(n in name for n in ("decode", "resize", "reduce")))
    return costly / sum(each.inlinetime for each in calls) if any("resize" in name for name in inside) else 0.0


def _seconds_to_decode(images: Tensor) -> float:
    """A batch of JPEGs that already have the size of these."""
    from PIL import Image

    first = images[0].detach().cpu().float().expand(3, -1, -1).permute(1, 2, 0)
    pixels = 255 * (first - first.min()) / (first.max() - first.min()).clamp(min=1e-9)
    Image.fromarray(pixels.to(torch.uint8).numpy()).save(file := io.BytesIO(), "JPEG", quality=90)
    return len(images) * _seconds_of(lambda: Image.open(io.BytesIO(file.getvalue())).load())
