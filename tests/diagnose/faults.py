"""Small jobs on tables, images and tokens, with a fault planted in the batch of a chosen step."""

import contextlib

import torch
from torch import nn

import treadle
from tests.helpers import Hooks, trainer_for

NAN, INF = float("nan"), float("inf")
STEP, STEPS, ROW = 36, 45, 11  # the step with the fault, the length of a run, and the fault's row in its batch


class Root(nn.Module):
    """The length of a vector, whose gradient at zero is NaN."""

    def forward(self, x):
        return x / (1 + x.square().sum(1, keepdim=True).sqrt())


class Log(nn.Module):
    def forward(self, x):
        return (x + 8).log()


class Attention(nn.Module):
    """The mean of the tokens that are not padding, which is 0 / 0 for a row that has none."""

    def forward(self, embedded, is_token):
        return (embedded * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)


class Tagger(nn.Module):
    def __init__(self, pool=False, root=False):
        super().__init__()
        self.embed = nn.Embedding(16, 16, padding_idx=0)
        self.pool = Attention() if pool else None
        self.mix = nn.Linear(16, 16, bias=False)
        self.root = Root() if root else nn.Identity()
        self.head = nn.Linear(16, 16)

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.pool is not None:
            x = x + self.pool(x, tokens > 0)[:, None]
        return self.head(self.root(self.mix(x).flatten(1)).view_as(x)).transpose(1, 2)


def table(size):
    y = torch.randint(4, (size,))
    x = torch.randn(size, 6) * 0.5 + 3 * torch.eye(6)[y]
    return x, y, nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.05), nn.Linear(16, 4)), nn.CrossEntropyLoss()


def amounts(size):
    x = torch.randn(size, 6)
    y = x[:, :2].sum(1, keepdim=True) + 0.3 * torch.randn(size, 1)
    return x, y, nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1)), nn.MSELoss()


def images(size):
    y = torch.randint(4, (size,))
    x = torch.rand(size, 1, 4, 4) * 0.5 + torch.eye(4)[y][:, None, :, None]
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))
    return x, y, model, nn.CrossEntropyLoss()


def tokens(size, **layers):
    x = torch.randint(1, 16, (size, 6))
    return x, x % 15 + 1, Tagger(**layers), nn.CrossEntropyLoss()


def noisy(problem):
    """The problem with a third of its labels drawn at random, so that it is never learnt and gradients stay large."""

    def make(size):
        x, y, model, loss_fn = problem(size)
        y[::3] = torch.randint_like(y[::3], int(y.max()) + 1)
        return x, y, model, loss_fn

    return make


def index_at(step=STEP, row=ROW, batch_size=16, size=None):
    """The index of the example that a job's shuffled loader has there."""
    order = list(treadle.Loader(range(size or STEPS * batch_size), batch_size, shuffle=True, seed=1))
    return int(order[step - 1][row])


def job_of(problem, plant=None, *, batch_size=16, sgd=None, lr=0.03, layer=None, loader=None, trainer=None, **fit):
    """One shuffled epoch. `plant(x, y, index)` spoils the data, and `layer` is a position and a module to insert."""
    treadle.seed(0)
    x, y, model, loss_fn = problem(STEPS * batch_size)
    if plant is not None:
        plant(x, y, index_at(batch_size=batch_size))
    if layer is not None:
        model.insert(layer[0], layer[1]())
    optimizer = torch.optim.SGD(model.parameters(), sgd) if sgd else torch.optim.Adam(model.parameters(), lr)
    dataset = treadle.data.Arrays(x, y)
    train = loader(dataset) if loader else treadle.Loader(dataset, batch_size, shuffle=True, seed=1)
    options = {"epochs": 1, "log_every": 10, "save_every": 20, "keep_checkpoints": 9} | fit
    return treadle.Job(trainer_for(model, loss_fn, optimizer=optimizer, **trainer or {}), train, **options)


def input_of(value, *, everywhere=False):
    def plant(x, y, index):
        x[index].view(-1)[slice(None) if everywhere else 2] = value

    return plant


def target_of(value):
    return lambda x, y, index: y[index].fill_(value)


def wrong_label(x, y, index):
    y[index] = (y[index] + 2) % (int(y.max()) + 1)


def rate_times(factor, step=STEP - 2):
    def raise_rate(trainer, record):
        if record["step"] == step:
            trainer.optimizer.param_groups[0]["lr"] *= factor

    return {"callbacks": [Hooks(on_step=raise_rate)]}


def trained(job, run_dir="run"):
    with contextlib.suppress(treadle.NonFiniteError):
        job.fit(run_dir=run_dir)
    return run_dir


def explained(build, step=None):
    return treadle.explain(build(), trained(build()), step)
