"""BYOL: two random views of each example, a target network that follows the online one, and a kNN score."""

import copy

import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.conformance.harness import QUIET, epoch_of, plain_step, promises, shuffled, weights_of
from tests.helpers import assert_equal

EPOCHS = 5


def clusters(size):
    labels = torch.arange(size) % 4
    return 1.5 * F.one_hot(labels, 8) + torch.randn(size, 8), labels


class TwoViews(torch.utils.data.Dataset):
    def __init__(self, inputs):
        self.inputs = inputs

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.3 * torch.randn(8), self.inputs[index] + 0.3 * torch.randn(8)


def mlp():
    return nn.Sequential(nn.Linear(8, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))


class BYOL(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = mlp()
        self.predictor = mlp()
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def forward(self, view, other):
        return (2 - 2 * F.cosine_similarity(self.predictor(self.online(view)), self.target(other))).mean()

    @torch.no_grad()
    def follow(self):
        for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, 0.1)


def step(model, views):
    first, second = views
    return model(first, second) + model(second, first)


class Parts:
    def __init__(self):
        treadle.seed(0)
        self.model = BYOL()
        self.optimizer = torch.optim.AdamW([each for each in self.model.parameters() if each.requires_grad], lr=0.02)
        self.known = clusters(48)
        self.unknown = clusters(128)
        self.train = shuffled(TwoViews(self.known[0]), 16)
        self.valid = treadle.Loader(TwoViews(self.unknown[0]), 64)

    def knn(self, model):
        """The share of unknown examples whose nearest known one is of their class."""
        nearest = torch.cdist(model.online(self.unknown[0]), model.online(self.known[0])).argmin(1)
        return (self.known[1][nearest] == self.unknown[1]).float().mean().item()

    def on_step(self, trainer, record):
        trainer.model.follow()

    def on_evaluate(self, trainer, record):
        trainer.log({"knn": self.knn(trainer.model)})


def job(*callbacks):
    parts = Parts()
    trainer = treadle.Trainer(parts.model, parts.optimizer, step=step, callbacks=[parts, *callbacks], **QUIET)
    return treadle.Job(trainer, parts.train, parts.valid, epochs=EPOCHS, best=treadle.Best("knn", "max"))


def test_byol_ends_on_the_weights_with_a_plain_loops_best_knn_score():
    parts = Parts()
    scores, weights = [], []
    for epoch in range(EPOCHS):
        parts.model.train()
        for views in epoch_of(parts.train, epoch):
            plain_step(parts.optimizer, step(parts.model, views))
            parts.model.follow()
        scores.append(parts.knn(parts.model.eval()))
        weights.append(weights_of(parts.model))
    best = scores.index(max(scores))
    assert best < EPOCHS - 1, "or the last weights would pass too"

    ours = job()
    assert ours.fit()["knn"] == scores
    assert_equal(weights_of(ours.trainer.model), weights[best])


@promises
def test_byol(promise):
    promise(job)
