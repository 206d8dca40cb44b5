"""No verdict here may depend on how busy the machine is. `benchmarks.starvation` has the figures."""

import functools
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

import treadle
from tests.diagnose.jobs import Apply, Mapped, jittered, job, mlp, points
from treadle import Loader
from treadle.diagnose import profile, remedies, timing


def sleeping(seconds):
    return lambda x: time.sleep(seconds) or x


def computing(x):
    end = time.thread_time() + 0.002
    while time.thread_time() < end:
        pass
    return x


class Clock:
    """Moves a tenth of a millisecond when it is read, and otherwise only when it is told to."""

    now = 0.0

    def __call__(self):
        self.now += 1e-4
        return self.now

    def taking(self, seconds):
        return lambda x: setattr(self, "now", self.now + seconds) or x


@pytest.fixture
def timed_by(monkeypatch):
    def use(clock):
        for module in (timing, profile, remedies):
            monkeypatch.setattr(module, "clock", clock)
        return clock

    return use


def profiled(function, kind=Loader, seconds=2, **options):
    made = job(train=lambda data: kind(Mapped(data, function), 8, shuffle=True, **options))
    return treadle.profile(made, seconds=seconds)


def names(report):
    return [remedy.name for remedy in report.remedies]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_reads_that_wait_are_the_bottleneck_and_workers_and_a_pack_are_tried(kind, capsys):
    report = profiled(sleeping(0.01), kind)
    assert (report.bottleneck, report.loading, max(report.seconds, key=report.seconds.get)) == ("data", "io", "read")
    assert report.speedup >= 1 / (1 - report.data_wait)
    assert {"workers", "packing"} <= {remedy.name for remedy in report.remedies if remedy.measured}
    assert report.remedies == sorted(report.remedies, key=lambda remedy: -remedy.speedup)
    assert "num_workers=" in capsys.readouterr().out
    assert json.loads(json.dumps(report.as_dict()))["advice"] == report.advice


@pytest.mark.slow
def test_random_work_on_each_example_cannot_be_packed():
    report = profiled(lambda x: jittered(computing(x)), seconds=8)  # long, as a paused machine looks like I/O
    assert (report.loading, "batch-augmentation" in names(report), "packing" in names(report)) == ("cpu", True, False)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["collate", "batch_transform", "forward", "backward", "optimizer"])
def test_time_is_put_down_to_the_part_that_took_it(part, timed_by):
    clock = timed_by(Clock())

    def slow(name):
        return clock.taking(0.05 * (name == part))

    made = job(
        mlp(Apply(slow("forward"))),
        train=lambda data: Loader(
            data, 8, True, collate_fn=lambda each: slow("collate")(torch.utils.data.default_collate(each)),
            batch_transform=slow("batch_transform"),
        ),
        accumulate=2,
    )  # fmt: skip
    made.trainer.model[0].weight.register_hook(slow("backward"))
    made.trainer.optimizer.register_step_post_hook(lambda *_: slow("optimizer")(None))
    report = treadle.profile(made, seconds=0.5)
    planted = {part: 0.025 if part == "optimizer" else 0.05}  # which steps once in two batches
    assert report.seconds == pytest.approx(dict.fromkeys(report.seconds, 0) | planted, abs=0.001)
    assert report.bottleneck == ("data" if part in ("collate", "batch_transform") else "model")


@pytest.mark.parametrize("share", [0.05, 0.2, 0.5, 0.8, 0.95])
def test_a_planted_wait_is_measured_and_so_is_the_gain_without_it(share, timed_by):
    clock = timed_by(Clock())

    class Batches:
        def __iter__(self):
            return map(clock.taking(share / 10), Loader(treadle.data.Arrays(*points()), 8))

    report = treadle.profile(job(mlp(Apply(clock.taking((1 - share) / 10))), train=lambda _: Batches()))
    assert report.data_wait == pytest.approx(share, abs=0.005)
    assert report.speedup == pytest.approx(1 / (1 - share), rel=0.05)
    assert report.examples_per_s["together"] == pytest.approx(80, rel=0.01)


@pytest.mark.slow
def test_starting_workers_is_counted_apart():
    @functools.cache
    def start(_):
        time.sleep(bool(get_worker_info()))

    made = job(
        mlp(Apply(sleeping(0.1))),
        train=lambda data: Loader(Mapped(data, lambda x: start(os.getpid()) or x), 32, True, num_workers=1),
    )
    report = treadle.profile(made, seconds=1)
    assert (report.bottleneck, report.startup > 0.5) == ("model", True)
    # Either one saves all of the start-up, so their order is a matter of chance.
    assert {"persistent-workers", "workers"} <= set(names(report))
    assert "num_workers=0" in report.advice[names(report).index("workers")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_dataset_that_needs_its_worker_init_fn_keeps_a_worker(kind):
    def connect(_):
        get_worker_info().dataset.function = sleeping(0.005)

    report = profiled(None, kind, num_workers=1, worker_init_fn=connect)
    assert (report.loading, report.seconds["read"] > 0.02, "num_workers=0" in str(report)) == ("io", True, False)


@pytest.mark.slow
def test_resizing_large_photos_in_each_epoch_is_named():
    Path("photos/a").mkdir(parents=True)
    for number in range(10):
        Image.fromarray(np.random.randint(256, size=(600, 600, 3), dtype=np.uint8)).save(f"photos/a/{number}.png")
    model = nn.Sequential(nn.Flatten(), Apply(lambda x: x / 255), mlp(inputs=48))
    made = job(model, treadle.data.ImageFolder("photos", size=4), train=lambda data: Loader(data, 2, True))
    assert {"resize-once", "packing"} <= set(names(treadle.profile(made, seconds=1)))


@pytest.mark.slow
def test_a_fused_optimizer_is_tried_where_the_optimizer_takes_the_time(timed_by):
    timed_by(time.thread_time)
    model = nn.Sequential(*(nn.Linear(10, 10) for _ in range(100)))
    assert names(treadle.profile(job(model), seconds=4)) == ["fused-optimizer"]


def test_a_trace_has_the_steps_and_any_iterable_will_do():
    made = job(train=lambda data: list(Loader(data, 16)))
    treadle.profile(made, seconds=0.2, trace="trace.json")
    assert {"load", "step", "aten::linear"} <= {
        each["name"] for each in json.loads(Path("trace.json").read_text())["traceEvents"]
    }
    with pytest.raises(treadle.ConfigError, match="folder that exists"):
        treadle.profile(made, trace="nowhere/trace.json")


@pytest.mark.gpu
def test_the_verdict_holds_on_a_device_that_works_on_its_own():
    model = nn.Sequential(nn.Linear(10, 4096), *(nn.Linear(4096, 4096) for _ in range(8)), nn.Linear(4096, 4))
    data = torch.randn(40_000, 10), torch.randint(4, (40_000,))
    heavy = job(model, data, device="auto", train=lambda data: Loader(data, 8192, True))
    starved = job(device="auto", train=lambda data: Loader(Mapped(data, sleeping(0.005)), 8, True))
    assert [treadle.profile(each, seconds=4).bottleneck for each in (heavy, starved)] == ["model", "data"]
