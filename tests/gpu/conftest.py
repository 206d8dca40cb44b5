"""The tests of `make test-gpu`. Without a GPU, those marked `gpu` skip, and the rest are slow tests on the CPU."""

import functools
import importlib.util
import os
import shutil
from pathlib import Path

import pytest
import torch

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # deterministic cuBLAS needs it before its first call


@pytest.fixture
def device():
    """The GPU, or the CPU where there is none."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def compiled(device):
    """`torch.compile`. On a CPU it makes no kernels, which would take long and show nothing about a GPU."""
    if device.type == "cuda" and not (importlib.util.find_spec("triton") and any(map(shutil.which, ["gcc", "clang"]))):
        pytest.skip("torch.compile needs Triton and a C compiler")
    torch.compiler.reset()
    return functools.partial(torch.compile, backend="inductor" if device.type == "cuda" else "aot_eager", dynamic=False)


def pytest_itemcollected(item):
    if Path(__file__).parent in item.path.parents:
        item.add_marker(pytest.mark.any_device)
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
