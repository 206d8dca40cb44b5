"""Runs that learn as they should have no spike. Each clips, so that the gradient norm of every step is judged too."""

from pathlib import Path

import pytest
import torch
from torch import nn

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx
from tests.helpers import log_of, trainer_for

FORTUNES = Path("/usr/share/games/fortunes")
OPTIMIZERS = {
    "sgd": lambda parameters, lr: torch.optim.SGD(parameters, 10 * lr, momentum=0.9),
    "adam": lambda parameters, lr: torch.optim.AdamW(parameters, lr),
}


def network(inputs, outputs, dropout=0.1):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, outputs))


def from_sklearn(name):
    from sklearn import datasets

    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    return ((x - x.mean(0)) / x.std(0).clamp(min=1)).float(), y


def classes(name):
    x, y = from_sklearn(name)
    return network(x.shape[1], int(y.max()) + 1), nn.CrossEntropyLoss(), x, y


def diabetes():
    x, y = from_sklearn("diabetes")
    return network(10, 1), nn.MSELoss(), x * 20, y.float()[:, None] / 100


def exact_line():
    """Its loss falls to rounding error, where it jumps by large factors."""
    x = torch.randn(257, 4)
    return nn.Linear(4, 1), nn.MSELoss(), x, x.sum(1, keepdim=True) / 10


def skewed_amounts():
    x = torch.randn(1000, 4)
    return network(4, 1), nn.MSELoss(), x, (0.5 * x[:, :1] + 0.3 * torch.randn(1000, 1)).exp()


def rare_class():
    x = torch.randn(2000, 4)
    return network(4, 2), nn.CrossEntropyLoss(), x, (x[:, 0] + torch.randn(2000) > 3).long()


def fashion(convolutional):
    if not DEBIAN_FOLDER.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    x, y = read_idx(DEBIAN_FOLDER, "t10k-images-idx3-ubyte"), read_idx(DEBIAN_FOLDER, "t10k-labels-idx1-ubyte")
    model = network(784, 10)
    if convolutional:
        model = nn.Sequential(nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), network(8 * 49, 10))
    return model, nn.CrossEntropyLoss(), x[:3002, None] / 255, y[:3002].long()


class NextByte(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Embedding(256, 16), nn.Conv1d(16, 32, 3, padding=2), nn.Conv1d(32, 256, 1)])

    def forward(self, tokens):
        embed, mix, score = self.layers
        return score(mix(embed(tokens).transpose(1, 2))[..., :-2].relu())


def fortunes(name):
    if not FORTUNES.exists():
        pytest.skip("needs Debian's fortunes")
    text = torch.tensor(list((FORTUNES / name).read_bytes())).unfold(0, 33, 32)
    return NextByte(), nn.CrossEntropyLoss(), text[:, :-1], text[:, 1:]


RUNS = {  # the problem, the optimizer and the batch size
    "digits": (lambda: classes("digits"), "adam", 32),
    "digits, sgd": (lambda: classes("digits"), "sgd", 64),
    "digits, small batches": (lambda: classes("digits"), "adam", 8),
    "wine": (lambda: classes("wine"), "adam", 16),
    "wine, sgd": (lambda: classes("wine"), "sgd", 16),
    "iris": (lambda: classes("iris"), "adam", 8),
    "cancer": (lambda: classes("breast_cancer"), "adam", 32),
    "cancer, sgd": (lambda: classes("breast_cancer"), "sgd", 8),
    "diabetes": (diabetes, "adam", 21),
    "diabetes, one at a time": (diabetes, "adam", 1),
    "exact line": (exact_line, "adam", 32),
    "exact line, sgd": (exact_line, "sgd", 16),
    "skewed amounts": (skewed_amounts, "adam", 32),
    "rare class": (rare_class, "adam", 32),
    "fashion": (lambda: fashion(False), "adam", 30),
    "fashion, sgd": (lambda: fashion(False), "sgd", 64),
    "fashion, convolutional": (lambda: fashion(True), "adam", 32),
    "fashion, small batches": (lambda: fashion(True), "adam", 4),
    "wisdom": (lambda: fortunes("wisdom"), "adam", 16),
    "computers": (lambda: fortunes("computers"), "adam", 8),
    "songs and poems, sgd": (lambda: fortunes("songs-poems"), "sgd", 8),
    "science": (lambda: fortunes("science"), "adam", 8),
}


def healthy_job(name):
    problem, optimizer, batch_size = RUNS[name]
    model, loss_fn, x, y = problem()
    trainer = trainer_for(model, loss_fn, optimizer=OPTIMIZERS[optimizer](model.parameters(), 5e-3), clip_norm=1.0)
    return treadle.Job(trainer, treadle.Loader(treadle.data.Arrays(x, y), batch_size, shuffle=True), steps=500)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_healthy_run_has_no_spike(name):
    healthy_job(name).fit(run_dir="run")
    log = log_of("run")
    assert log[-1]["train_loss"] < log[0]["train_loss"]
    assert [line for line in log if "spike_step" in line] == []
