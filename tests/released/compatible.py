"""Comparing today's results with the released ones, which a later version may add to."""

import json
from collections.abc import Mapping
from pathlib import Path

import pytest
import torch

from tests.released.jobs import FIXTURES

# Keys whose values depend on the clock or the machine. They must be there, with any value.
VARYING = {
    *("started", "updated", "seconds", "waited", "examples_per_s", "data_wait", "cpu_cores", "memory_mib"),
    *("git", "hardware", "threads", "treadle", "torch", "numpy", "python", "warnings"),
}


def released(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


def plain(value):
    """`value` as JSON would give it back."""
    if isinstance(value, Mapping):
        return {str(key): None if key in VARYING else plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return value


def assert_holds(now, before, where="the result"):
    """`now` has all that `before` has. Floats may differ by rounding, as they do between processors."""
    if isinstance(before, dict):
        assert isinstance(now, dict), where
        for key, value in before.items():
            assert key in now, f"{where} has lost {key!r}"
            assert_holds(now[key], value, f"{where}[{key!r}]")
    elif isinstance(before, list):
        assert isinstance(now, list), where
        for place, (ours, theirs) in enumerate(zip(now, before, strict=False)):
            assert_holds(ours, theirs, f"{where}[{place}]")
        assert len(now) == len(before), where
    elif isinstance(before, float):
        assert now == pytest.approx(before, rel=1e-4, abs=1e-5, nan_ok=True), where
    else:
        assert now == before, where


def contents(folder):
    """`{file: what it holds}`, for the files of a run or a pack that programs read."""
    readers = {
        ".pt": lambda path: torch.load(path, weights_only=True),
        ".json": lambda path: json.loads(path.read_bytes()),
        ".jsonl": lambda path: [json.loads(line) for line in path.read_bytes().splitlines()],
        ".npy": Path.read_bytes,
    }
    files = [path for path in Path(folder).rglob("*") if path.suffix in readers]
    return {path.relative_to(folder).as_posix(): plain(readers[path.suffix](path)) for path in files}
