"""The order of the CUDA calls for graphs, on mocks that have torch's own signatures. tests/gpu makes the real calls."""

from unittest import mock

import pytest
import torch

from treadle.training.step.graphs import cuda

CALLED = "CUDAGraph", "Stream", "stream", "graph_pool_handle", "synchronize", "empty_cache"
CALLED += "get_sync_debug_mode", "set_sync_debug_mode"


@pytest.fixture
def calls(monkeypatch):
    calls = mock.Mock()
    for name in CALLED:
        calls.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    calls.stream.return_value.__exit__.return_value = False
    calls.attach_mock(calls.CUDAGraph.return_value, "graph")
    monkeypatch.setattr(cuda.torch_compat, "abandon_graph_pool", calls.abandon)
    monkeypatch.setattr(cuda, "_stream_for", cuda._stream_for.__wrapped__)
    monkeypatch.setattr(cuda, "_FAILED", [])
    return calls


def order(calls, *names):
    return [name for call in calls.mock_calls if (name := call[0].rpartition(".")[2]) in names]


def test_a_graph_is_freed_between_the_warm_up_and_the_capture_so_that_the_workspace_is_in_the_pool(calls):
    capture = cuda.CudaCapture(torch.device("cpu"))
    capture.warm_up(calls.warm)
    capture.capture(calls.work)()
    expected = ["warm", "capture_begin", "capture_end", "empty_cache", "capture_begin", "work", "capture_end", "replay"]
    assert order(calls, *expected) == expected
    calls.graph.capture_begin.assert_called_with(calls.graph_pool_handle(), capture_error_mode="thread_local")


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_failed_capture_is_ended_and_torch_is_put_right(calls, is_spoiled):
    calls.work.side_effect = RuntimeError("not permitted")
    calls.graph.capture_end.side_effect = [RuntimeError("a previous error"), None] if is_spoiled else None
    with pytest.raises(RuntimeError, match="previous" if is_spoiled else "not permitted"):
        cuda.CudaCapture(torch.device("cpu")).capture(calls.work)
    repair = ["abandon", "capture_begin", "capture_end"] if is_spoiled else []
    found = order(calls, "capture_begin", "capture_end", "abandon", "__exit__")
    assert found == ["capture_begin", "capture_end", *repair, "__exit__"]
    calls.set_sync_debug_mode.assert_called_with(calls.get_sync_debug_mode())
