"""Updates that are more than one gradient and one step: schedule-free AdamW, L-BFGS, SAM, SWA and quantization."""

import copy
import math
from functools import partial

import pytest
import pytorch_optimizer
import safetensors.torch
import schedulefree
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.optim import swa_utils

import treadle
from tests.conformance.harness import QUIET, epoch_of, plain_step, promises, shuffled, two_classes, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS = 4


class Classifier:
    """A small model and its data."""

    def __init__(self, batch_norm=True):
        treadle.seed(0)
        norm = nn.BatchNorm1d(16) if batch_norm else nn.LayerNorm(16)
        self.model = nn.Sequential(nn.Linear(6, 16, bias=False), norm, nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
        self.train = shuffled(two_classes(24), 8)
        self.valid = treadle.Loader(two_classes(8), 8)

    def job(self, optimizer, callbacks, best=None, **options):
        trainer = treadle.Trainer(self.model, optimizer, nn.CrossEntropyLoss(), callbacks=callbacks, **options | QUIET)
        return treadle.Job(trainer, self.train, self.valid, epochs=EPOCHS, best=best)


def loss_of(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def assert_run_holds(weights, model):
    """Both ways of getting weights out of the run give these."""
    assert_equal(weights_of(treadle.load_weights(model, "run")), weights)
    assert_equal(safetensors.torch.load_file(treadle.export("run")), weights)


def schedule_free(model):
    return schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1, warmup_steps=2, weight_decay=0.01)


def schedule_free_job(*callbacks, best=None):
    parts = Classifier(batch_norm=False)
    return parts.job(schedule_free(parts.model), callbacks, best)


@pytest.mark.parametrize("best", [None, treadle.Best()], ids=["last", "best"])
def test_schedule_free_adamw_scores_and_keeps_its_eval_weights(best):
    parts = Classifier(batch_norm=False)
    optimizer = schedule_free(parts.model)
    optimizer.train()
    losses, weights = [], []
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            plain_step(optimizer, loss_of(parts.model, batch))
        scored, its_optimizer = copy.deepcopy((parts.model, optimizer))  # eval() and train() again would round
        its_optimizer.eval()
        losses.append(loss_of(scored.eval(), next(iter(parts.valid))).item())
        weights.append(weights_of(scored))
    expected = weights[losses.index(min(losses))] if best else weights[-1]

    ours = schedule_free_job(best=best)
    assert_close(ours.fit(run_dir="run")["valid_loss"], losses)
    assert_equal(weights_of(ours.trainer.model), expected)
    assert_run_holds(expected, Classifier(batch_norm=False).model)


@promises
def test_schedule_free_adamw(promise):
    promise(schedule_free_job)


class Poisson:
    """A physics-informed network for u'' = -sin(x), with u = 0 at 0 and at pi."""

    def __init__(self):
        treadle.seed(0)
        self.model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)).double()
        self.optimizer = torch.optim.LBFGS(self.model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        self.train = shuffled(math.pi * torch.rand(96, 1, dtype=torch.float64), 32)
        self.valid = treadle.Loader(math.pi * torch.rand(16, 1, dtype=torch.float64), 16)


@torch.enable_grad()
def residual(model, points):
    x = points.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    ends = model(x.new_tensor([[0], [math.pi]]))
    return (curvature + x.sin()).square().mean() + ends.square().mean()


def poisson_job(*callbacks):
    parts = Poisson()
    trainer = treadle.Trainer(parts.model, parts.optimizer, step=residual, callbacks=callbacks, **QUIET)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=None)


def test_lbfgs_solves_a_differential_equation_as_a_plain_loop_does():
    parts = Poisson()

    def closure(points):
        parts.optimizer.zero_grad()
        loss = residual(parts.model, points)
        loss.backward()
        return loss

    for epoch in range(EPOCHS):
        for points in epoch_of(parts.train, epoch):
            parts.optimizer.step(partial(closure, points))

    ours = poisson_job()
    ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))
    x = torch.linspace(0, math.pi, 20, dtype=torch.float64).unsqueeze(1)
    assert (ours.trainer.model(x) - x.sin()).abs().max() < 0.05


@promises
def test_lbfgs(promise):
    promise(poisson_job)


def sam(model):
    return pytorch_optimizer.SAM(model.parameters(), torch.optim.SGD, rho=0.05, lr=0.05, momentum=0.9)


def sam_job(*callbacks):
    parts = Classifier()
    return parts.job(sam(parts.model), callbacks, closure=True)


def test_sam_equals_its_two_passes_written_out():
    parts = Classifier()
    optimizer = sam(parts.model)
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            draws = torch.get_rng_state()
            loss_of(parts.model, batch).backward()
            optimizer.first_step(zero_grad=True)
            statistics = copy.deepcopy(dict(parts.model.named_buffers()))
            torch.set_rng_state(draws)
            loss_of(parts.model, batch).backward()
            optimizer.second_step(zero_grad=True)
            parts.model.load_state_dict(statistics, strict=False)  # BatchNorm learns only from the first pass

    ours = sam_job()
    ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))


@promises
def test_sam(promise):
    promise(sam_job)


class SWA:
    """Averages the weights at the end of each epoch from `first_epoch` on, and ends the run with that average."""

    def __init__(self, model, batches, first_epoch):
        self.average = swa_utils.AveragedModel(model)
        self.batches = batches
        self.first_epoch = first_epoch

    def on_validation(self, trainer, record):
        if record["epoch"] >= self.first_epoch:
            self.average.update_parameters(trainer.model)

    def on_end(self, trainer, record):
        if record["status"] == "finished":
            swa_utils.update_bn(self.batches, self.average, trainer.device)
            trainer.model.load_state_dict(self.average.module.state_dict())

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


def swa_parts():
    parts = Classifier()
    optimizer = torch.optim.SGD(parts.model.parameters(), lr=0.1, momentum=0.9)
    return parts, optimizer, swa_utils.SWALR(optimizer, 0.05, anneal_epochs=2), treadle.Loader(parts.train.dataset, 8)


def swa_job(*callbacks, best=None):
    parts, optimizer, scheduler, in_order = swa_parts()
    return parts.job(
        optimizer, [SWA(parts.model, in_order, 1), *callbacks], best, scheduler=treadle.per_epoch(scheduler)
    )


@pytest.mark.parametrize("best", [None, treadle.Best()], ids=["last", "best"])
def test_swa_leaves_its_average_in_the_model_the_run_and_the_export(best):
    parts, optimizer, scheduler, in_order = swa_parts()
    average = swa_utils.AveragedModel(parts.model)
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            plain_step(optimizer, loss_of(parts.model, batch))
        average.update_parameters(parts.model)
        scheduler.step()
    swa_utils.update_bn(in_order, average)

    ours = swa_job(best=best)
    ours.fit(run_dir="run")
    assert_equal(weights_of(ours.trainer.model), weights_of(average.module))
    assert_run_holds(weights_of(average.module), Classifier().model)


@promises
def test_swa(promise):
    promise(swa_job)


def quantized_parts():
    """The validation inputs reach further than the training ones, so an observer that saw them would show it."""
    parts = Classifier()
    layers = quantization.QuantStub(), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2), quantization.DeQuantStub()
    parts.model = nn.Sequential(*layers)
    parts.model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(parts.model, inplace=True)
    parts.valid.dataset.tensors[0].mul_(3)
    return parts, torch.optim.AdamW(parts.model.parameters(), lr=0.02)


def quantized_job(*callbacks, best=None):
    parts, optimizer = quantized_parts()
    return parts.job(optimizer, callbacks, best)


def test_quantization_aware_training_equals_a_loop_that_never_validates():
    parts, optimizer = quantized_parts()
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            plain_step(optimizer, loss_of(parts.model, batch))

    ours = quantized_job()
    ours.fit(run_dir="run", validate_every=1)
    assert_equal(weights_of(ours.trainer.model), weights_of(parts.model))
    assert_run_holds(weights_of(parts.model), quantized_parts()[0].model)


@promises
def test_quantization_aware_training(promise):
    promise(partial(quantized_job, best=treadle.Best()))
