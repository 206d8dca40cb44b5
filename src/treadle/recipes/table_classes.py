"""A small network that predicts a class from a table's columns. Train it with `treadle train <this file>`."""

from pathlib import Path

import torch
from torch import nn

import treadle
from treadle.data import Table, split


def build(
    data: Path = Path("table.csv"), hidden: int = 64, lr: float = 3e-3, batch_size: int = 32, epochs: int = 30
) -> treadle.Job:
    """Each argument here is a flag, such as --lr 1e-3, and is recorded with the run."""
    table = Table(data, "target", standardize=True)
    # Means and categories are fitted on the training rows. To predict later: Table("new.csv", like=run_dir)
    train_set, valid_set = split(table, 0.2, stratify=True)

    inputs, outputs = len(train_set.feature_names), len(train_set.classes)
    model = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, outputs))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics={"accuracy": treadle.metrics.Accuracy()})
    train = treadle.Loader(train_set, batch_size, shuffle=True)
    valid = treadle.Loader(valid_set, 1024)
    return treadle.Job(trainer, train, valid, epochs=epochs)
