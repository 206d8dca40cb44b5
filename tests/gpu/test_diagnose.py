import gc

import pytest
import torch
from torch import nn

import treadle
from tests.diagnose.jobs import job, mlp, points
from tests.gpu.jobs import recipe
from tests.helpers import assert_equal
from treadle import Loader
from treadle.data import Arrays


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_check_passes_a_healthy_job_and_leaves_it_as_it_was(device, precision):
    made = job(device=device, precision=precision, cuda_graphs=True)
    before = {name: tensor.clone() for name, tensor in made.trainer.model.state_dict().items()}
    report = treadle.check(made, seconds=120)
    assert (report.findings, [rung for rung in report.rungs if rung.verdict == "fail"]) == ([], [])
    assert_equal(made.trainer.model.state_dict(), before)


def test_check_finds_a_mistake(device):
    assert "softmax-twice" in [each.code for each in treadle.check(job(mlp(nn.Softmax(1)), device=device)).findings]


@pytest.mark.parametrize("cuda_graphs", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_verify_finds_a_run_exact(cuda_graphs):
    assert treadle.verify(recipe, {"cuda_graphs": cuda_graphs}, steps=17, deterministic=True).exact


@pytest.mark.gpu
def test_profile_calls_many_tiny_layers_launch_bound_and_advises_graphs(device):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(10, 10), nn.Tanh()) for _ in range(50))).to(device)
    made = job(model, device=device, optimizer=lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    report = treadle.profile(made, seconds=4)
    assert "cuda-graphs" in [remedy.name for remedy in report.remedies]
    assert report.step_bound == "launch"


@pytest.mark.gpu
def test_profile_calls_large_products_compute_bound_and_advises_bf16(device):
    model = nn.Sequential(nn.Linear(10, 4096), *(nn.Linear(4096, 4096) for _ in range(4)), nn.Linear(4096, 4))
    made = job(model, points(41_000), device=device, train=lambda data: Loader(data, 8192, True, drop_last=True))
    report = treadle.profile(made, seconds=4)
    advised = [remedy.name for remedy in report.remedies]
    assert ("bf16" in advised) == torch.cuda.is_bf16_supported(including_emulation=False)
    assert (report.step_bound, "cuda-graphs" in advised) == ("compute", False)


@pytest.fixture
def little_memory(device):
    """Torch's allocator may take 1 GiB more than it has now."""
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + 2**30) / total, device)
    yield
    torch.cuda.set_per_process_memory_fraction(1.0, device)


@pytest.mark.gpu
@pytest.mark.usefixtures("little_memory")
def test_find_batch_size_finds_the_limit_of_memory(device):
    def wide(size):  # 1 MiB of activations for each example, in each of two or three tensors
        model = nn.Sequential(nn.Linear(10, 2**18), nn.ReLU(), nn.Linear(2**18, 4))
        made = job(model, lr=1e-5, device=device)
        return treadle.Job(made.trainer, Loader(Arrays(*points(4096)), size, True), steps=2)

    found = treadle.find_batch_size(wide(16))
    assert (64 < found.largest < 1024, "does not fit in memory" in found.limit) == (True, True)
    assert wide(found.largest // 2).fit()["step"] == [2]
    with pytest.raises(torch.OutOfMemoryError, match="does not fit in memory"):
        wide(2 * found.largest).fit()
