"""A Treadle recipe. Train it with `treadle train <this file>`, and run that again to continue."""

import torch
from torch import nn
from torch.utils.data import random_split

import treadle


def build(lr: float = 3e-3, batch_size: int = 64, epochs: int = 10, hidden: int = 64) -> treadle.Job:
    """Each argument here is a flag, such as --lr 3e-4, and is recorded with the run."""
    # TODO: your data. Any torch Dataset of (input, target) will do. These points are a stand-in.
    inputs = torch.randn(2000, 2)
    targets = (inputs.norm(dim=1) > 1.2).long()
    train_set, valid_set = random_split(treadle.data.Arrays(inputs, targets), [0.8, 0.2])

    # TODO: your model.
    model = nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 2))

    # TODO: your loss and metrics. For regression: nn.MSELoss() and treadle.metrics.MAE().
    loss_fn = nn.CrossEntropyLoss()
    metrics = {"accuracy": treadle.metrics.Accuracy()}

    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, loss_fn, metrics=metrics)
    train = treadle.Loader(train_set, batch_size=batch_size, shuffle=True)
    valid = treadle.Loader(valid_set, batch_size=256)
    return treadle.Job(trainer, train, valid, epochs=epochs)
