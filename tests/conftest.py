import gc
import multiprocessing
import os

import pytest
import torch

import treadle

pytest.register_assert_rewrite("tests.helpers")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start, whose threads would spin against each other


@pytest.fixture(autouse=True)
def _seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    treadle.seed(0)
    if multiprocessing.active_children():  # of an earlier test's loader, which a traceback or a cycle has kept
        gc.collect()


def pytest_collection_modifyitems(items):
    """The longest go first, so that no core is idle at the end."""
    items.sort(key=lambda item: item.path.name != "test_examples.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
        pytest.skip("needs an accelerator")
