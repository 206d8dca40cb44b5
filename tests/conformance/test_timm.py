"""timm's classification recipe: mixup, stochastic depth, layer decay, its cosine schedule and its EMA."""

from functools import partial

import pytest
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch.nn import functional as F

import treadle
from tests.conformance.harness import QUIET, epoch_of, promises, shuffled, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS, BATCHES, CLASSES, DECAY = 4, 3, 4, 0.8


def pictures(size):
    labels = torch.arange(size) % CLASSES
    patterns = torch.randn(CLASSES, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(patterns[labels] + 0.5 * torch.randn(size, 3, 16, 16), labels)


class Parts:
    def __init__(self, unit="epoch", sched="cosine", architecture="test_resnet"):
        treadle.seed(0)
        size = {"img_size": 16, "patch_size": 8, "depth": 2} if architecture == "test_vit" else {}
        self.model = timm.create_model(architecture, num_classes=CLASSES, drop_path_rate=0.2, **size)
        self.optimizer = create_optimizer_v2(self.model, "adamw", lr=3e-3, weight_decay=0.05, layer_decay=0.75)
        self.scheduler, _ = create_scheduler_v2(
            self.optimizer,
            sched,
            num_epochs=EPOCHS,
            warmup_epochs=1,
            warmup_lr=1e-4,
            decay_epochs=1,
            decay_milestones=[2, 3],
            decay_rate=0.5,
            step_on_epochs=unit == "epoch",
            updates_per_epoch=BATCHES,
        )
        self.mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=CLASSES)
        self.train = shuffled(pictures(8 * BATCHES), 8, drop_last=True)
        self.valid = treadle.Loader(pictures(8), 8)

    def step(self, model, batch):
        images, targets = self.mixup(*batch)
        return SoftTargetCrossEntropy()(model(images), targets)


def eval_step(model, batch):
    images, labels = batch
    return F.cross_entropy(model(images), labels)


def job(*callbacks, warmup=False, **settings):
    parts = Parts(**settings)
    per_unit = treadle.per_epoch if parts.scheduler.t_in_epochs else treadle.per_step
    trainer = treadle.Trainer(
        parts.model,
        parts.optimizer,
        step=parts.step,
        eval_step=eval_step,
        scheduler=per_unit(parts.scheduler),
        clip_norm=1.0,
        ema=treadle.EMA(lambda n: min(DECAY, 1 - n ** (-2 / 3))) if warmup else DECAY,
        callbacks=callbacks,
        **QUIET,
    )
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=None)


def timms_loop(warmup=False, **settings):
    """timm ships its loop as a script and not in the package, so this makes the script's calls in its order."""
    parts = Parts(**settings)
    average = ModelEmaV3(parts.model, decay=DECAY, use_warmup=warmup)
    updates, losses = 0, []
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            parts.step(parts.model, batch).backward()
            timm.utils.dispatch_clip_grad(parts.model.parameters(), 1.0)
            parts.optimizer.step()
            parts.optimizer.zero_grad()
            updates += 1
            average.update(parts.model, step=updates if warmup else None)
            parts.scheduler.step_update(num_updates=updates)
        losses.append(eval_step(average.module, next(iter(parts.valid))).item())
        parts.scheduler.step(epoch + 1)
    return weights_of(parts.model), weights_of(average.module), losses


recipes = pytest.mark.parametrize(
    "settings",
    [{"unit": "epoch"}, {"unit": "step", "warmup": True}, {"unit": "step", "architecture": "test_vit"}],
    ids=["per epoch", "per step with ema warm-up", "vit"],
)


def assert_equals_timms_loop(**settings):
    weights, averaged, losses = timms_loop(**settings)
    ours = job(**settings)
    history = ours.fit()
    assert_equal(weights_of(ours.trainer.model), weights)
    with ours.trainer.averaged():
        assert_close(weights_of(ours.trainer.model), averaged)
    assert_close(history["valid_loss"], losses)


@recipes
def test_the_recipe_gives_timms_weights_average_and_scores(settings):
    assert_equals_timms_loop(**settings)


@pytest.mark.parametrize("unit", ["epoch", "step"])
@pytest.mark.parametrize("sched", ["tanh", "step", "multistep", "poly", "wsd"])
def test_timms_other_schedules_give_its_weights_too(sched, unit):
    assert_equals_timms_loop(sched=sched, unit=unit, architecture="test_vit")


@promises
@recipes
def test_the_recipe(settings, promise):
    promise(partial(job, **settings))
