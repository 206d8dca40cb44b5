"""timm's classification recipe: mixup, stochastic depth, layer decay, its cosine schedule and its EMA."""

import contextlib
from functools import partial

import pytest
import timm
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional as F

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx
from tests.conformance.harness import QUIET, epoch_of, plain_step, promises, shuffled, weights_of
from tests.helpers import assert_close, assert_equal

EPOCHS, BATCHES, CLASSES, DECAY = 4, 3, 4, 0.8
SIZES = {
    "test_resnet": {"channels": (8, 8, 8, 16), "output_stride": 16},
    "test_vit": {"img_size": 16, "patch_size": 8, "depth": 2},
}


def pictures(size):
    labels = torch.arange(size) % CLASSES
    patterns = torch.randn(CLASSES, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(patterns[labels] + 0.5 * torch.randn(size, 3, 16, 16), labels)


class Parts:
    def __init__(self, unit="epoch", sched="cosine", architecture="test_resnet"):
        treadle.seed(0)
        self.model = timm.create_model(architecture, num_classes=CLASSES, drop_path_rate=0.2, **SIZES[architecture])
        self.optimizer = create_optimizer_v2(self.model, "adamw", lr=3e-3, weight_decay=0.05, layer_decay=0.75)
        self.scheduler, _ = create_scheduler_v2(
            self.optimizer,
            sched,
            num_epochs=EPOCHS,
            warmup_epochs=1,
            warmup_lr=1e-4,
            decay_epochs=2 if sched == "wsd" else 1,  # which for that one is the length of its decay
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


def with_timms_warmup(decay):
    return treadle.EMA(lambda n: min(decay, 1 - n ** (-2 / 3)))


def note_rates(optimizer):
    """A list that gets the rate of every group at each update."""
    rates = []
    optimizer.register_step_pre_hook(lambda *_: rates.append([group["lr"] for group in optimizer.param_groups]))
    return rates


def job(*callbacks, warmup=False, clip_norm=None, **settings):
    parts = Parts(**settings)
    per_unit = treadle.per_epoch if parts.scheduler.t_in_epochs else treadle.per_step
    trainer = treadle.Trainer(
        parts.model,
        parts.optimizer,
        step=parts.step,
        eval_step=eval_step,
        scheduler=per_unit(parts.scheduler),
        clip_norm=clip_norm,
        ema=with_timms_warmup(DECAY) if warmup else DECAY,
        callbacks=callbacks,
        **QUIET,
    )
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=None)


def timms_loop(warmup=False, clip_norm=None, **settings):
    """timm ships its loop as a script and not in the package, so this makes the script's calls in its order."""
    parts = Parts(**settings)
    average = ModelEmaV3(parts.model, decay=DECAY, use_warmup=warmup)
    updates, losses, rates = 0, [], note_rates(parts.optimizer)
    for epoch in range(EPOCHS):
        for batch in epoch_of(parts.train, epoch):
            parts.step(parts.model, batch).backward()
            if clip_norm:
                timm.utils.dispatch_clip_grad(parts.model.parameters(), clip_norm)
            parts.optimizer.step()
            parts.optimizer.zero_grad()
            updates += 1
            average.update(parts.model, step=updates if warmup else None)
            parts.scheduler.step_update(num_updates=updates)
        losses.append(eval_step(average.module, next(iter(parts.valid))).item())
        parts.scheduler.step(epoch + 1)
    return weights_of(parts.model), weights_of(average.module), losses, rates


recipes = pytest.mark.parametrize(
    "settings",
    [{"unit": "epoch"}, {"unit": "step", "warmup": True, "clip_norm": 1.0}, {"architecture": "test_vit"}],
    ids=["per epoch", "per step with clipping and ema warm-up", "vit"],
)


def assert_equals_timms_loop(**settings):
    weights, averaged, losses, rates = timms_loop(**settings)
    assert len(set(rates[-1])) > 1, "layer decay must give the groups an lr_scale"
    assert len({tuple(each) for each in rates}) > 2, "the schedule must move"

    ours = job(**settings)
    our_rates = note_rates(ours.trainer.optimizer)
    history = ours.fit()
    assert our_rates == rates
    # To clip, timm adds up the gradients' norms in the model's order, and Treadle in the optimizer's.
    compare = assert_close if "clip_norm" in settings else assert_equal
    compare(weights_of(ours.trainer.model), weights)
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


@pytest.mark.parametrize(
    ("settings", "per_unit", "remedy"),
    [
        ({"unit": "epoch"}, treadle.per_step, "treadle.per_epoch"),
        ({"unit": "step"}, treadle.per_epoch, "treadle.per_step"),
        ({"sched": "plateau"}, treadle.per_epoch, "ReduceLROnPlateau"),
    ],
)
def test_a_schedule_that_would_not_follow_timms_is_refused(settings, per_unit, remedy):
    with pytest.raises(treadle.ConfigError, match=remedy):
        per_unit(Parts(**settings).scheduler)


def test_a_second_order_optimizer_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(treadle.ConfigError, match="create_graph"):
        treadle.Trainer(model, create_optimizer_v2(model, "adahessian"), F.cross_entropy)


def fashion_mnist(part, size):
    images, labels = (
        read_idx(DEBIAN_FOLDER, f"{part}-{name}")[:size] for name in ("images-idx3-ubyte", "labels-idx1-ubyte")
    )
    return treadle.data.Arrays(images.flatten(1) / 255, labels.long())


def mlp_with_batch_norm():
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("warmup", [False, True], ids=["plain", "warm-up"])
def test_an_average_with_batch_norm_scores_as_timms_on_fashion_mnist(warmup):
    train = shuffled(fashion_mnist("train", 375 * 64), 64)
    valid = treadle.Loader(fashion_mnist("t10k", 10_000), 10_000)

    model, optimizer = mlp_with_batch_norm()
    average = ModelEmaV3(model, decay=0.999, use_warmup=warmup)
    for updates, (images, labels) in enumerate(epoch_of(train, 0), 1):
        plain_step(optimizer, F.cross_entropy(model(images), labels))
        average.update(model, step=updates if warmup else None)
    ((images, labels),) = valid
    accuracy = (average.module(images).argmax(1) == labels).float().mean().item()

    options = {
        "ema": with_timms_warmup(0.999) if warmup else 0.999,
        "metrics": {"accuracy": treadle.metrics.Accuracy()},
    }
    trainer = treadle.Trainer(*mlp_with_batch_norm(), F.cross_entropy, **options | QUIET)
    with contextlib.nullcontext() if warmup else pytest.warns(treadle.TreadleWarning, match="ema-too-slow"):
        history = trainer.fit(train, valid, epochs=1)
    assert_close(weights_of(trainer.model), weights_of(average.module))
    assert history["valid_accuracy"] == [pytest.approx(accuracy, abs=2e-4)]
    assert accuracy > (0.8 if warmup else 0.5)
