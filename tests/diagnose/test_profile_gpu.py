"""What `profile` says of a GPU, with a planted clock and planted kernels. tests/gpu has real ones."""

import pytest
import torch

import treadle
from tests.diagnose.jobs import Apply, job, mlp
from tests.recorded_graphs import RecordedCapture, count_graphs
from treadle.diagnose import gpu, profile, remedies, timing


@pytest.fixture
def profiled(monkeypatch):
    """Profile a job whose forward pass takes 10 ms in Python, or 4 in bf16, and of which a kernel takes `busy`."""
    now = [0.0]

    def clock(seconds=1e-5):
        now[0] += seconds
        return now[0]

    class Slow:
        __slots__ = ()  # so the guards do not see it move the clock

        def __call__(self, x):
            clock(0.004 if torch.is_autocast_enabled("cpu") else 0.01)
            return x

    class Capture(RecordedCapture):
        def capture(self, function):
            replay = super().capture(function)
            return lambda: (clock(0.001), replay())

    def run(busy, *, loading=0.0, room=2**30, layer=None, **options):
        def spans(train):
            began = now[0]
            train()
            half = (now[0] - began) * (busy or 0) / 2
            return [(start, start + half) for start in (0, 100) for _ in ("a stream", "another") if busy]

        def train(data):
            return treadle.Loader(data, 16, batch_transform=lambda batch: (clock(loading), batch)[1])

        monkeypatch.setattr(gpu, "_kernel_spans", spans)
        monkeypatch.setattr(gpu, "_room_for_data", lambda _: room)
        report = treadle.profile(job(mlp(Apply(Slow()), *filter(None, [layer])), train=train, **options), seconds=0.4)
        return report, {remedy.name: remedy.speedup for remedy in report.remedies}

    for module in (timing, profile, remedies):
        monkeypatch.setattr(module, "clock", clock)
    monkeypatch.setattr(profile, "is_gpu", lambda _: True)
    monkeypatch.setattr(gpu, "_has_bf16", lambda: True)
    count_graphs(monkeypatch, Capture)
    return run


def test_a_step_that_waits_for_launches_is_advised_graphs(profiled):
    report, gains = profiled(0.2)
    assert (report.step_bound, report.gpu_busy) == ("launch", pytest.approx(0.2, rel=0.02))
    assert gains == {"cuda-graphs": pytest.approx(5, rel=0.05)}
    assert "The step is launch-bound: the GPU works for 20% of it" in " ".join(str(report).split())


def test_a_step_that_computes_is_advised_bf16(profiled):
    report, gains = profiled(0.95)
    assert (report.step_bound, gains) == ("compute", {"bf16": pytest.approx(2.5, rel=0.05)})


def test_without_a_profiler_there_is_no_verdict_and_both_are_tried(profiled):
    report, gains = profiled(None)
    assert (report.step_bound, report.gpu_busy, list(gains)) == (None, None, ["cuda-graphs", "bf16"])


@pytest.mark.filterwarnings("error::treadle.TreadleWarning")
def test_graphs_are_not_advised_for_a_step_that_cannot_be_captured(profiled):
    assert profiled(0.2, layer=Apply(lambda x: x + 0 * x.sum().item()))[1] == {}


def test_a_job_that_has_graphs_is_timed_with_them(profiled):
    report, gains = profiled(0.1, cuda_graphs=True)
    assert (report.examples_per_s["model"], gains) == (pytest.approx(16 / 0.002, rel=0.05), {})


@pytest.mark.parametrize(("room", "gain"), [(2**20, pytest.approx(2, rel=0.05)), (1000, None)])
def test_resident_data_is_advised_if_it_fits(profiled, room, gain):
    assert profiled(0.95, loading=0.01, room=room)[1].get("resident-data") == gain
