"""A Treadle recipe. Train it with `treadle train <this file>`, and run that again to continue."""

from pathlib import Path
from typing import Any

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

    # TODO: your loss and metrics. For regression: nn.MSELoss() and treadle.metrics.MAE().
    loss_fn = nn.CrossEntropyLoss()
    metrics = {"accuracy": treadle.metrics.Accuracy()}

    model = network(hidden)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, loss_fn, metrics=metrics)
    train = treadle.Loader(train_set, batch_size=batch_size, shuffle=True)
    valid = treadle.Loader(valid_set, batch_size=256)
    return treadle.Job(trainer, train, valid, epochs=epochs)


def for_prediction(input: Path, run_dir: str, hidden: int, **settings: Any) -> tuple[nn.Module, Any]:
    """For `treadle predict <this file> new.csv --out predictions.csv`. Treadle loads the run's weights."""
    # TODO: read new inputs, and prepare them as in build. This takes a table with two columns of numbers.
    return network(hidden), treadle.Loader(treadle.data.Table(input), batch_size=256)


def network(hidden: int) -> nn.Module:
    # TODO: your model.
    return nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, 2))
