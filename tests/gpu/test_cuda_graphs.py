"""With CUDA's own graphs. Without a GPU the same tests run with the double, which shows only that they are sound."""

import functools
import gc

import pytest
import torch
from torch import nn

from tests.gpu.jobs import cnn, job, lstm, mlp, transformer
from tests.helpers import Hooks, assert_equal, finished, on_disk, outcome, stop_at
from tests.recorded_graphs import RecordedCapture, count_graphs
from treadle import Loader, Output, TreadleWarning
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.training.step.graphs.cuda import CudaCapture

pytestmark = pytest.mark.filterwarnings(r"error:\[not-captured\]")


@pytest.fixture
def counts(monkeypatch, device):
    return count_graphs(monkeypatch, CudaCapture if device.type == "cuda" else RecordedCapture)


def assert_as_eager(*arguments, **options):
    replayed, eager = (finished(job(*arguments, cuda_graphs=each, **options)) for each in (True, False))
    assert_equal(replayed, eager)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("model", [mlp, cnn, transformer])
def test_replays_give_the_eager_run_bit_for_bit(device, counts, model, precision):
    if device.type == "cpu" and precision != "fp32" and model is cnn:
        pytest.skip("whether a CPU has these kernels in 16 bits depends on its make")
    assert_as_eager(model, device, precision=precision, accumulate=2, fused=True, epochs=6)
    assert (counts.captures, counts.replays > 50) == (4, True)  # the short last batch has a graph too


@pytest.mark.parametrize(("micro_batch", "captures"), [(8, 2), ("auto", 4)])
def test_micro_batches_are_replayed(device, counts, micro_batch, captures):
    assert_as_eager(transformer, device, micro_batch=micro_batch, epochs=6)
    assert (counts.captures, counts.replays > 50) == (captures, True)


def test_resident_data_is_replayed_as_data_from_the_host_is_run_eagerly(device, counts):
    made = job(cnn, device, cuda_graphs=True, accumulate=2)
    resident = Arrays(*(array.to(device) for array in arrays_of(made.train.dataset)))
    made.trainer.fit(Loader(resident, 16, True, seed=made.train.seed), made.valid, epochs=3)
    assert_equal(outcome(made.trainer), finished(job(cnn, device, accumulate=2)))
    assert counts.replays > 20


def test_freeing_one_runs_graphs_leaves_anothers_whole(device, counts):
    """Torch frees the cuBLAS workspace of a stream with any of its graphs. Long, thin products use the workspace."""

    def thin(dropout):
        layers = nn.Linear(16, 2**14), nn.Dropout(dropout), nn.Linear(2**14, 4)
        return nn.Sequential(*layers), lambda size: torch.randn(size, 16)

    def free_another(_, record):
        if record["step"] == 8:
            job(mlp, device, cuda_graphs=True).fit()
            gc.collect()
            torch.cuda.empty_cache()

    assert_as_eager(thin, device, callbacks=[Hooks(on_step=free_another)])
    assert counts.captures == 3 * 4  # two shapes, in this run and in the two that the callback made


def test_a_count_on_the_device_weights_the_replays(device, counts):
    def step(model, batch):
        is_kept = batch[1] > 0
        losses = nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return Output((losses * is_kept).sum() / is_kept.sum(), count=is_kept.sum(), logs={"most": losses.max()})

    assert_as_eager(mlp, device, step=step, accumulate=3)
    assert counts.replays > 20


@pytest.mark.gpu
def test_an_lstm_is_replayed_unless_it_has_dropout(device, counts):
    with pytest.warns(TreadleWarning, match="has dropout"):
        assert_as_eager(lstm, device)
    assert not counts.captures
    assert_as_eager(lstm, device, dropout=0)
    assert counts.replays > 20


def test_a_compiled_model_is_replayed(device, counts, compiled):
    assert_as_eager(mlp, device, wrap=compiled)
    assert counts.replays > 20


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_run_resumes_exactly_with_graphs_on_or_off(device, counts, before, after):
    make = functools.partial(job, cnn, device)
    make().fit(run_dir="whole")
    make(cuda_graphs=before, callbacks=[stop_at(8)]).fit(run_dir="parts")
    make(cuda_graphs=after).fit(run_dir="parts")
    assert_equal(on_disk("parts"), on_disk("whole"))
    assert counts.captures == 2 * (before + after)


@pytest.mark.parametrize("deterministic", [False, True])
def test_kernels_whose_rounding_varies_pass_the_check(device, counts, deterministic):
    made = job(transformer, device, precision="bf16", cuda_graphs=True)
    torch.use_deterministic_algorithms(deterministic)
    made.fit()
    assert counts.replays > 20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x / x.max().item(), "reads a tensor's value on the host"),
        (lambda x: x / x.flatten().tolist()[0], "between the host and the device"),
        (lambda x: x * torch.tensor([2.0], device=x.device), "between the host and the device"),
        (lambda x: x * torch.rand(()), "random numbers on the host"),
    ],
)
def test_work_on_the_host_is_found_before_any_capture(device, counts, change, cause):
    def step(model, batch):
        return nn.functional.cross_entropy(model(change(batch[0])), batch[1])

    with pytest.warns(TreadleWarning, match=cause):
        assert_as_eager(mlp, device, step=step)
    assert not counts.captures


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_replay_never_waits_for_the_device(device, counts):
    modes = {6: "error", 30: "default"}
    watch = Hooks(on_step=lambda _, at: at["step"] in modes and torch.cuda.set_sync_debug_mode(modes[at["step"]]))
    trainer = job(mlp, device, cuda_graphs=True, fused=True, callbacks=[watch]).trainer
    batches = [(torch.randn(16, 16).pin_memory(), torch.randint(4, (16,)).pin_memory()) for _ in range(32)]
    try:
        trainer.fit(batches, epochs=1, log_every=100)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert counts.replays > 50
