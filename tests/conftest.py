import gc
import multiprocessing
import os

import pytest
import torch

import treadle

pytest.register_assert_rewrite("tests.helpers")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, whose threads would spin against each other


@pytest.fixture(autouse=True, scope="session")
def _cache_in_a_scratch_folder(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    treadle.seed(0)
    if multiprocessing.active_children():  # of an earlier test's loader, which a traceback or a cycle has kept
        gc.collect()


@pytest.fixture
def ema_without_buffers(monkeypatch):
    """The first release averaged no buffers. With this, a new run differs from one of that release in nothing."""
    monkeypatch.setattr("treadle.training.step.ema._can_average", lambda buffer: False)


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    _mark_slow_start_methods(items)
    items.sort(key=lambda item: item.path.name != "test_examples.py")  # the longest first, so that no core ends idle


def _mark_slow_start_methods(items):
    """Where a test runs under fork too, its other start methods are slow, as each of their workers imports torch."""
    forking = {item.function for item in items if _has_parameter(item, "fork")}
    for item in items:
        if item.function in forking and _has_parameter(item, "spawn", "forkserver"):
            item.add_marker(pytest.mark.slow)


def _has_parameter(item, *texts):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value in texts for value in values)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
