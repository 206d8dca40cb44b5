"""Every optimizer and scheduler in `torch.optim`. The lists come from torch, so a new class gets a case of its own."""

import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler, swa_utils

import treadle
from tests.conformance.harness import (
    QUIET,
    assert_trains_to,
    epoch_of,
    plain_step,
    promises,
    shuffled,
    two_classes,
    weights_of,
)
from tests.helpers import assert_equal

EPOCHS, BATCHES, LR = 4, 3, 0.1


def subclasses(base, *modules):
    found = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    public = [each for each in found if issubclass(each, base) and each is not base and each.__name__[0] != "_"]
    return sorted(public, key=lambda each: each.__name__)


optimizers = pytest.mark.parametrize("kind", subclasses(torch.optim.Optimizer, torch.optim))

# Any other optimizer gets its defaults, and a learning rate of 0.02.
OPTIMIZER_SETTINGS = {
    "Adadelta": {"lr": 1.0},
    "LBFGS": {"lr": 1.0, "max_iter": 3, "history_size": 4, "line_search_fn": "strong_wolfe"},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


class Parts:
    """The layers have no biases, as Muon takes only matrices. SparseAdam takes only sparse gradients."""

    def __init__(self, kind, **settings):
        treadle.seed(0)
        self.train = shuffled(two_classes(8 * BATCHES), 8)
        self.valid = treadle.Loader(two_classes(8), 8)
        if kind is torch.optim.SparseAdam:
            self.model = nn.Sequential(Tokens(), nn.EmbeddingBag(12, 2, sparse=True, mode="sum"))
        else:
            layers = nn.Linear(6, 16, bias=False), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 2, bias=False)
            self.model = nn.Sequential(*layers)
        self.optimizer = kind(self.model.parameters(), **{"lr": 0.02} | settings)

    def job(self, callbacks, scheduler=None):
        options = {"scheduler": scheduler, "callbacks": callbacks} | QUIET
        trainer = treadle.Trainer(self.model, self.optimizer, nn.CrossEntropyLoss(), **options)
        return treadle.Job(trainer, self.train, self.valid, epochs=EPOCHS, best=None)

    def loss(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.model(inputs), labels)


class Tokens(nn.Module):
    def forward(self, inputs):
        return (inputs > 0) + 2 * torch.arange(6)


def with_optimizer(kind):
    return Parts(kind, **OPTIMIZER_SETTINGS.get(kind.__name__, {}))


@optimizers
def test_an_optimizer_equals_a_plain_loop(kind):
    parts = with_optimizer(kind)

    def closure(batch, draws):
        torch.set_rng_state(draws)
        parts.optimizer.zero_grad()
        loss = parts.loss(batch)
        loss.backward()
        return loss

    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            parts.optimizer.step(partial(closure, batch, torch.get_rng_state()))

    assert_trains_to(with_optimizer(kind).job([]), parts.model, parts.optimizer)


@promises
@optimizers
def test_an_optimizer(kind, promise):
    promise(lambda *callbacks: with_optimizer(kind).job(callbacks))


def scheduler_for(kind, optimizer, length):
    """A schedule that changes the rate within `length` steps or epochs. A new class needs its arguments here."""
    half = length // 2

    def warm_up():
        return lr_scheduler.LinearLR(optimizer, 0.2, total_iters=half)

    arguments = {
        "ChainedScheduler": lambda: {"schedulers": [warm_up(), lr_scheduler.ExponentialLR(optimizer, 0.9)]},
        "ConstantLR": lambda: {"factor": 0.5, "total_iters": half},
        "CosineAnnealingLR": lambda: {"T_max": length},
        "CosineAnnealingWarmRestarts": lambda: {"T_0": half, "T_mult": 2},
        "CyclicLR": lambda: {"base_lr": LR / 5, "max_lr": LR, "step_size_up": half // 2, "mode": "triangular2"},
        "ExponentialLR": lambda: {"gamma": 0.9},
        "LambdaLR": lambda: {"lr_lambda": lambda done: 1 / (1 + done)},
        "LinearLR": lambda: {"start_factor": 0.2, "total_iters": half},
        "MultiStepLR": lambda: {"milestones": [half, half + 1], "gamma": 0.5},
        "MultiplicativeLR": lambda: {"lr_lambda": lambda done: 0.9},
        "OneCycleLR": lambda: {"max_lr": LR, "total_steps": length, "pct_start": 0.5},
        "PolynomialLR": lambda: {"total_iters": length, "power": 2},
        "ReduceLROnPlateau": lambda: {"factor": 0.5, "patience": 0, "threshold": 0.3},
        "SWALR": lambda: {"swa_lr": LR / 5, "anneal_epochs": half},
        "SequentialLR": lambda: {
            "schedulers": [warm_up(), lr_scheduler.CosineAnnealingLR(optimizer, half)],
            "milestones": [half],
        },
        "StepLR": lambda: {"step_size": half, "gamma": 0.5},
    }
    return kind(optimizer=optimizer, **arguments[kind.__name__]())


def with_scheduler(kind, unit):
    parts = Parts(torch.optim.SGD, lr=LR, momentum=0.9)
    return parts, scheduler_for(kind, parts.optimizer, EPOCHS * BATCHES if unit == "step" else EPOCHS)


def scheduled_job(*callbacks, kind, unit):
    parts, scheduler = with_scheduler(kind, unit)
    wrapper = {"step": treadle.per_step, "epoch": treadle.per_epoch}.get(unit)
    return parts.job(callbacks, wrapper(scheduler) if wrapper else scheduler)


def units_of(kind):
    return ["validation"] if issubclass(kind, lr_scheduler.ReduceLROnPlateau) else ["step", "epoch"]


schedules = pytest.mark.parametrize(
    ("kind", "unit"),
    [(kind, unit) for kind in subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils) for unit in units_of(kind)],
)


@schedules
def test_a_scheduler_equals_a_plain_loop(kind, unit):
    parts, scheduler = with_scheduler(kind, unit)
    rates = []
    for epoch in range(EPOCHS):
        parts.model.train()
        for batch in epoch_of(parts.train, epoch):
            rate = parts.optimizer.param_groups[0]["lr"]
            plain_step(parts.optimizer, parts.loss(batch))
            if unit == "step":
                scheduler.step()
        rates.append(rate)
        parts.model.eval()
        if unit == "epoch":
            scheduler.step()
        if unit == "validation":
            scheduler.step(parts.loss(next(iter(parts.valid))).item())

    ours = scheduled_job(kind=kind, unit=unit)
    assert ours.fit()["lr"] == rates
    assert len(set(rates)) > 1
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))


@promises
@schedules
def test_a_scheduler(kind, unit, promise):
    promise(partial(scheduled_job, kind=kind, unit=unit))
