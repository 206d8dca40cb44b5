"""The demo: a small convolutional network on scikit-learn's 1,797 handwritten digits."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import random_split

import treadle


def build(lr: float = 2e-3, batch_size: int = 32, epochs: int = 20, dropout: float = 0.25) -> treadle.Job:
    """Train a small convolutional network on 8x8 handwritten digits.

    Args:
        lr: The learning rate at the start. It falls by a tenth each epoch.
        batch_size: Examples in a batch.
        epochs: Passes over the data. Raise it to extend a finished run.
        dropout: The share of features dropped before the last layer.
    """
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    dataset = treadle.data.Arrays(images, torch.tensor(digits.target, dtype=torch.int64))
    train_set, valid_set = random_split(dataset, [0.8, 0.2])

    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=1),
        nn.BatchNorm2d(64),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(64 * 4 * 4, 10),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(),
        scheduler=treadle.per_epoch(torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)),
        metrics={"accuracy": treadle.metrics.Accuracy()},
    )
    train = treadle.Loader(train_set, batch_size=batch_size, shuffle=True)
    valid = treadle.Loader(valid_set, batch_size=256)
    return treadle.Job(trainer, train, valid, epochs=epochs)
