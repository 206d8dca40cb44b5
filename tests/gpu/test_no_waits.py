"""When the host waits for the device, and that checks which were put off for that reason still find what they must."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.gpu.waits import waits_by_step, watching
from tests.helpers import Hooks, Weight, assert_equal, log_of, on_purpose, trainer_for
from treadle import Loader, NonFiniteError, Output
from treadle.data import Arrays


@pytest.fixture
def watch(device):
    with watching(device) as watch:
        yield watch


def network(watch):
    return watch.put(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3)))


def loader(**options):
    targets = torch.arange(256) % 3
    targets[::7] = -100
    return Loader(Arrays(torch.randn(256, 4), targets), 8, shuffle=True, **options)


def trainer_on(watch, model=None, *, optimizer=None, **options):
    model = network(watch) if model is None else model
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    loss_fn = None if "step" in options else options.pop("loss_fn", nn.CrossEntropyLoss())
    return trainer_for(model, loss_fn, optimizer=optimizer, device=watch.device, **options)


def with_logs(model, batch):
    preds = model(batch[0])
    return Output(preds.square().mean(), logs={"largest": preds.max()})


def test_the_watch_counts_waits(watch):
    tensor, before = watch.put(torch.ones(2)), watch.waits
    total = (tensor * 2).sum()
    assert watch.waits == before
    assert (total.item(), tensor.tolist(), watch.waits) == (4, [1, 1], before + 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({}, 1),
        ({"clip_norm": 0.1, "ema": 0.5}, 1),
        ({"accumulate": 3}, 3),
        ({"micro_batch": 4}, 2),
        ({"micro_batch": "auto"}, 1),
        ({"step": with_logs, "accumulate": 2}, 2),
    ],
)
def test_no_step_waits(watch, precision, options, passes):
    trainer = trainer_on(watch, precision=precision, **options)
    assert waits_by_step(watch, trainer, loader(), passes=passes, steps=6, run_dir="run") == [0] * 4


@pytest.mark.parametrize("options", [{"num_workers": 1}, {"pin_memory": True}])
def test_no_way_of_loading_waits(watch, options):
    assert waits_by_step(watch, trainer_on(watch), loader(**options), steps=6) == [0] * 4


def test_class_weights_are_read_only_once(watch):
    loss_fn = watch.put(nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0])))
    assert waits_by_step(watch, trainer_on(watch, loss_fn=loss_fn), loader(), steps=6) == [0] * 4


def test_only_the_steps_that_are_logged_wait(watch):
    logging = Hooks(on_step=lambda trainer, _: trainer.log({"sum": trainer.model[0].weight.sum()}))
    waits = waits_by_step(watch, trainer_on(watch, callbacks=[logging]), loader(), steps=9, log_every=4)
    assert [step for step, count in enumerate(waits, 2) if count] == [4, 8]


class Descent(torch.optim.Optimizer):
    """Uses its learning rate on the device, as torch's fused and capturable optimizers do on a GPU."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.param_groups[0]["lr"] * parameter.grad


class Halving:
    """Changes the learning rate in place, as torch's schedulers do."""

    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.param_groups[0]["lr"].mul_(0.5)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_learning_rate_on_the_device_is_read_only_for_the_log(watch, fused):
    model, rate = network(watch), {"lr": watch.put(torch.tensor(0.25))}
    parameters = model.parameters()
    optimizer = torch.optim.AdamW(parameters, fused=True, **rate) if fused else Descent(parameters, rate)
    trainer = trainer_on(watch, model, optimizer=optimizer, scheduler=treadle.per_step(Halving(optimizer)))
    assert waits_by_step(watch, trainer, loader(), steps=6, run_dir="run") == [0] * 4
    assert [line["lr"] for line in log_of("run")] == [0.25 / 2**5]  # the rate that step 6 used, and not the next


MAY_SKIP = [{"precision": "fp16"}, {"on_nonfinite": "skip"}, {"precision": "fp16", "on_nonfinite": "skip"}]


@pytest.mark.parametrize("options", MAY_SKIP)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_step_that_may_be_skipped_waits_once(watch, options, accumulate):
    trainer = trainer_on(watch, accumulate=accumulate, clip_norm=1, **options)
    waits = waits_by_step(watch, trainer, loader(), passes=accumulate, steps=6, epochs=1)
    assert len(waits) >= 4  # more, if fp16 has overflowed
    assert set(waits) == {1}


def test_a_count_on_the_device_waits_once(watch):
    def step(model, batch):
        preds = model(batch[0])
        return Output(preds.square().mean(), count=preds.isfinite().sum())

    assert waits_by_step(watch, trainer_on(watch, step=step), loader(), steps=6) == [1] * 4


def spoilt(place):
    """A step that, on a batch of zeros, makes only its loss, only a gradient or only a buffer non-finite."""

    def step(model, batch):
        is_bad, preds = batch.sum() == 0, model(batch)
        model.total += (1 / batch.sum() - 1 / batch.sum()) + 1 if place == "buffer" else 1
        if place == "gradient":
            return (preds.mean() + 0 * (preds - preds.detach() + batch).sqrt().mean()) / 1024
        return preds.mean() / 1024 + torch.where(is_bad, math.inf if place == "loss" else 0.0, 0.0)

    return step


def spoilt_run(watch, place, batches, **options):
    model = Weight()
    model.register_buffer("total", torch.zeros(()))
    model.register_buffer("mask", torch.full((2,), -math.inf))
    trainer = trainer_for(watch.put(model), step=spoilt(place), device=watch.device, lr=1024, **options)
    history = trainer.fit([torch.full((2,), float(value)) for value in batches], epochs=1, run_dir="run")
    return model.w.item(), model.total.item(), history["step"], history["skipped"]


@on_purpose("nonfinite-skipped")
@pytest.mark.parametrize("place", ["loss", "gradient", "buffer"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_whatever_is_not_finite_on_the_device_skips_its_step(watch, place, precision):
    options = {"on_nonfinite": "skip", "precision": precision, "accumulate": 2}
    assert_equal(spoilt_run(watch, place, [1, 1, 0, 8, 2, 2], **options), (-3.0, 4.0, [2], [1]))
    scaler = torch.load("run/checkpoints/step-00000002.pt")["updates"][0]["scaler"]
    if precision == "fp16":  # only a gradient can have overflowed
        assert scaler["scale"] == (2**15 if place == "gradient" else 2**16)


def test_in_fp16_a_loss_that_is_not_finite_is_an_error_at_its_own_step(watch):
    model = watch.put(Weight())
    trainer = trainer_for(model, step=lambda model, batch: F.relu(model(batch) + 1).mean() / batch.sum() / 1024,
                          device=watch.device, precision="fp16")  # fmt: skip
    with pytest.raises(NonFiniteError, match="the loss of step 2 is inf"):
        trainer.fit([torch.ones(1), torch.zeros(1), torch.ones(1)], epochs=1)
    assert model.w.item() == -1 / 1024
    assert trainer.fit([torch.ones(1)], epochs=1)["step"] == [1]  # the scaler was left ready for another step
