import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import treadle
from tests.diagnose.jobs import Apply, Flowing, job, mlp, points
from tests.helpers import ROOT, Weight, trainer_for
from treadle import Loader
from treadle.training.step.memory import split_step


@pytest.mark.parametrize("curvature", [0.1, 10, 1000])
def test_the_suggested_rate_follows_the_curvature(curvature):
    """Descent on a parabola is quickest at 1 / curvature, and diverges beyond twice that."""
    trainer = trainer_for(Weight(1), step=lambda model, batch: curvature / 2 * model(batch).square().mean())
    result = treadle.find_lr(treadle.Job(trainer, [torch.ones(1)]), end=1000)
    assert 0.03 < result.suggestion * curvature < 1
    assert len(result.rates) == len(result.losses) < 100


def test_the_suggestion_trains_a_real_model_and_is_plotted():
    result = treadle.find_lr(job(lr=1e-6))
    assert job(lr=result.suggestion).fit()["valid_loss"][-1] < 0.8
    axes = result.plot("plots/lr.png").axes[0]
    assert (axes.get_xscale(), axes.lines[-1].get_xdata()[0]) == ("log", result.suggestion)
    assert Path("plots/lr.png").read_bytes().startswith(b"\x89PNG")


def test_a_loss_that_never_falls_gives_no_suggestion(capsys):
    assert treadle.find_lr(job(), start=1e-12, end=1e-9).suggestion is None
    assert "did not fall" in capsys.readouterr().out


def fitting(most):
    def allocate(x):
        return x if len(x) <= most else torch.empty(2**60, dtype=torch.uint8)

    return mlp(Apply(allocate), middle=[nn.BatchNorm1d(32)])


@pytest.mark.parametrize("train", [lambda data: Loader(data, 96, True), lambda _: Loader(Flowing(*points()), 96)])
def test_the_largest_batch_is_found_with_the_accumulate_that_keeps_the_step(train):
    result = treadle.find_batch_size(job(fitting(37), train=train, accumulate=2))
    assert (result.largest, result.batch_size, result.accumulate) == (37, 32, 6)
    assert all((size.examples_per_s is None) == (size.batch_size > 37) for size in result.tried)


def test_the_search_ends_with_the_data_or_says_that_nothing_fits():
    assert treadle.find_batch_size(job(data=points(10))).largest == 8
    assert treadle.find_batch_size(job(fitting(0))).largest is None
    with pytest.raises(treadle.ConfigError, match="with a batch_size"):
        treadle.find_batch_size(job(train=lambda _: [points(4)]))


def test_on_a_cpu_the_search_stops_before_the_machine_is_full(monkeypatch):
    monkeypatch.setattr(sys.modules[treadle.find_batch_size.__module__], "usable_memory", lambda: (20_000, 0))
    result = treadle.find_batch_size(job())
    assert (8 <= result.largest <= 32, "might not fit" in result.limit) == (True, True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
def test_a_real_limit_on_memory_is_found():
    script = """
import resource, psutil, torch, treadle
from tests.diagnose.jobs import Apply, job, mlp
torch.set_num_threads(1)
made = job(mlp(Apply(lambda x: x + 0 * len(torch.empty(len(x), 50 * 2**20, dtype=torch.uint8)))))
treadle.find_batch_size(made, most=1, quiet=True)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 525 * 2**20, -1))
print(treadle.find_batch_size(made, quiet=True).largest)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)) in (9, 10)


def test_running_out_of_memory_in_fit_gives_the_advice_and_keeps_its_class():
    with pytest.raises(RuntimeError, match="batch_size=8 with accumulate=6 keeps a step at 48"):
        job(fitting(10), accumulate=3).fit()
    with pytest.raises(RuntimeError, match="Validation ran out of memory"):
        job(fitting(16)).fit()


@pytest.mark.parametrize(("examples", "most", "expected"), [(64, 100, (64, 1)), (256, 100, (64, 4)), (97, 50, (48, 2))])
def test_a_step_is_divided_evenly_where_it_can_be(examples, most, expected):
    assert split_step(examples, most) == expected
