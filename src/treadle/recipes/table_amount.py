"""A small network for regression on a table's columns. Train it with `treadle train <this file>`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

import treadle
from treadle.data import Table, split


def build(
    data: Path = Path("table.csv"), hidden: int = 64, lr: float = 3e-3, batch_size: int = 32, epochs: int = 30
) -> treadle.Job:
    """Each argument here is a flag, such as --lr 1e-3, and is recorded with the run."""
    table = Table(data, "target", standardize=True)
    # Means and categories are fitted on the training rows, and kept with the run.
    train_set, valid_set = split(table, 0.2)

    model = network(train_set, hidden, targets=train_set.arrays[1])
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, nn.MSELoss(), metrics={"mae": treadle.metrics.MAE()})
    train = treadle.Loader(train_set, batch_size, shuffle=True)
    valid = treadle.Loader(valid_set, 1024)
    return treadle.Job(trainer, train, valid, epochs=epochs)


def for_prediction(input: Path, run_dir: str, hidden: int, **settings: Any) -> tuple[nn.Module, Any]:
    """For `treadle predict <this file> new.csv --out predictions.csv`. Treadle loads the run's weights."""
    table = Table(input, like=run_dir, exclude="target")
    return network(table, hidden, targets=torch.zeros(1, 1)), treadle.Loader(table, 1024)


def network(table: Table, hidden: int, targets: torch.Tensor) -> nn.Module:
    inputs = len(table.feature_names)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, 1), InUnitsOf(targets))


class InUnitsOf(nn.Module):
    """Scales outputs to the targets' mean and standard deviation, so the layers before it work at unit scale."""

    def __init__(self, targets: torch.Tensor) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(targets.mean(0)), nn.Buffer(targets.std(0, correction=0))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.std + self.mean
