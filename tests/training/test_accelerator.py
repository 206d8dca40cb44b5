"""The way to an accelerator. The tests without the mark `gpu` check its order of events with stand-ins."""

import contextlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.helpers import Hooks, Weight, assert_close, finished, noisy_job, on_purpose, stop_at, trainer_for
from treadle import Loader
from treadle.data import Arrays
from treadle.data.loader import pipeline_of
from treadle.data.sources import transfer
from treadle.data.workers import pinning


def test_a_batch_is_copied_on_the_side_and_held_until_its_copy_is_done(monkeypatch):
    events, log = [], []

    class Stream(contextlib.AbstractContextManager):
        def __enter__(self):
            log.append("on the side")

        def __exit__(self, *_):
            log.append("back")

        def record_event(self):
            events.append(event := SimpleNamespace(done=False, query=lambda: event.done))
            return event

        def wait_event(self, event):
            log.append("the step waits")

    monkeypatch.setattr(torch, "Stream", lambda _: Stream())
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: Stream())
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: log.append("marked"))
    move, batch = transfer.SideStream(meta := torch.device("meta")), {"x": torch.ones(2), "name": "a"}
    source, moved = weakref.ref(batch["x"]), move(batch, meta)
    assert (moved["x"].is_meta, log) == (True, ["on the side", "back", "marked", "the step waits"])
    del batch
    move(torch.ones(1), meta)
    assert source() is not None
    events[0].done = True
    move(torch.ones(1), meta)
    assert source() is None


@pytest.mark.parametrize("is_refused", [False, True])
def test_slots_are_pinned_once_and_only_for_the_trainers_pass(monkeypatch, is_refused):
    pinned, calls = {}, []

    def register(address, size, _):
        calls.append(address)
        return 1 if is_refused else pinned.update({address: size}) or 0

    monkeypatch.setattr(
        pinning, "_runtime", lambda: SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    )
    monkeypatch.setattr(pinning, "_forget_refusal", lambda: None)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    loader = Loader([torch.ones(2**16)] * 40, 2, num_workers=1)
    for batch, _ in pipeline_of(loader).read(0, 0, 0, pin=True)[1]:
        assert any(0 <= batch.data_ptr() - address < size for address, size in pinned.items()) != is_refused
    before = len(calls)
    assert (pinned, before == len(set(calls)) <= (1 if is_refused else 6)) == ({}, True)
    assert (len(list(loader)), len(calls)) == (20, before)


@on_purpose("ema-too-slow")
def test_treadle_makes_a_compiled_model_compile_no_more_than_a_plain_loop_does():
    def graphs(train):
        torch.compiler.reset()
        compiled = []
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        model = torch.compile(model, backend=lambda graph, _: compiled.append(graph) or graph)
        loaders = [Loader(Arrays(torch.randn(16, 4), torch.arange(16) % 2), 4, shuffle) for shuffle in (True, False)]
        train(model, *loaders)
        return len(compiled)

    def by_hand(model, train, valid):
        model(next(iter(train))[0])
        with torch.no_grad():
            model.eval()(next(iter(valid))[0])

    def with_everything(model, train, valid):
        trainer = trainer_for(
            model, nn.CrossEntropyLoss(), lr=0.1, ema=0.9, clip_norm=1, accumulate=2, callbacks=[stop_at(3)]
        )
        for _ in range(2):
            trainer.fit(train, valid, epochs=3, run_dir="run")
        trainer.predict(valid)

    assert graphs(with_everything) == graphs(by_hand) == 2


@pytest.mark.gpu
def test_batches_arrive_whole_while_the_device_lags_far_behind():
    sums, busy = [], torch.randn(4096, 4096, device=torch.accelerator.current_accelerator())

    def step(model, batch):
        (busy @ busy).sum()
        sums.append(batch.aminmax())
        return model(batch).mean()

    data = [torch.full((2**18,), float(number)) for number in range(200)]
    trainer_for(Weight(), step=step, device="auto").fit(
        Loader(data, 4, num_workers=2, sampler=iter(range(200))), epochs=1
    )
    assert [(least.item(), most.item()) for least, most in sums] == [(k, k + 3) for k in range(0, 200, 4)]


@pytest.mark.gpu
def test_cuda_is_never_waited_for_between_log_points():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    modes = {2: "error", 20: "default"}
    watch = Hooks(
        on_step=lambda _, record: record["step"] in modes and torch.cuda.set_sync_debug_mode(modes[record["step"]])
    )
    job = noisy_job(
        size=400, workers=2, trainer={"device": "auto", "precision": "bf16", "clip_norm": 1, "callbacks": [watch]}
    )
    try:
        assert job.fit(steps=21, log_every=50)["step"] == [21]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_device_gives_what_the_cpu_gives():
    def run(device):
        job = noisy_job(model=lambda: nn.Linear(4, 2), workers=2, trainer={"device": device})
        return finished(job, run_dir=device)["history"]

    assert_close(run("auto"), run("cpu"))
