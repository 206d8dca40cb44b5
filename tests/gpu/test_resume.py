import functools

import pytest
import torch

from tests.gpu.jobs import cnn, job, lstm, mlp, transformer
from tests.helpers import assert_equal, finished, on_disk, stop_at


@pytest.mark.parametrize("fused", [False, True], ids=["", "fused"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", [cnn, transformer, lstm])
def test_a_run_resumes_bit_for_bit(device, model, precision, fused):
    if device.type == "cpu" and (precision != "fp32" and model is not transformer):
        pytest.skip("whether a CPU has these kernels in 16 bits depends on its make")
    make = functools.partial(job, model, device, precision=precision, fused=fused)
    make().fit(run_dir="whole")
    for step in (4, 8):
        make(callbacks=[stop_at(step)]).fit(run_dir="parts")
        assert on_disk("parts")["position"]["step"] == step
    make().fit(run_dir="parts")
    assert_equal(on_disk("parts"), on_disk("whole"))


@pytest.mark.parametrize("fused", [False, True], ids=["", "fused"])
def test_a_run_moves_to_the_cpu_and_back(device, fused):
    make = functools.partial(job, mlp, dropout=0, fused=fused)  # each kind of device draws its own numbers
    make(device, callbacks=[stop_at(4)]).fit(run_dir="run")
    make("cpu", callbacks=[stop_at(9)]).fit(run_dir="run")
    moved, stayed = finished(make(device), run_dir="run"), finished(make("cpu"))
    assert all(tensor.device == device for tensor in moved["model"].values())
    for found, expected in [
        (moved["model"], stayed["model"]),
        (moved["optimizer"]["state"], stayed["optimizer"]["state"]),
    ]:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)
    assert moved["history"]["valid_loss"] == pytest.approx(stayed["history"]["valid_loss"], rel=1e-3)


def test_a_compiled_model_resumes_bit_for_bit_and_trains_as_it_does_uncompiled(device, compiled):
    make = functools.partial(job, mlp, device, dropout=0)  # compiled dropout draws in its own way
    make(wrap=compiled).fit(run_dir="whole")
    make(wrap=compiled, callbacks=[stop_at(8)]).fit(run_dir="parts")
    make(wrap=compiled).fit(run_dir="parts")
    assert_equal(on_disk("parts"), on_disk("whole"))
    make().fit(run_dir="uncompiled")
    torch.testing.assert_close(on_disk("whole")["model"], on_disk("uncompiled")["model"], rtol=1e-3, atol=1e-4)
