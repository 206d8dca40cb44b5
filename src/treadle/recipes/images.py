"""A small convolutional network for a folder of images. Train it with `treadle train <this file>`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

import treadle
from treadle.data import ImageFolder, Normalize, RandomCrop, RandomFlip, split


def build(
    data: Path = Path("images"), size: int = 64, lr: float = 2e-3, batch_size: int = 32, epochs: int = 10
) -> treadle.Job:
    """Each argument here is a flag, such as --size 128, and is recorded with the run."""
    # To decode the images only once: images = treadle.data.pack(images, "images.pack")
    images = ImageFolder(data, size=size)
    train_set, valid_set = split(images, 0.2, stratify=True)

    model = network(size, len(images.classes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics={"accuracy": treadle.metrics.Accuracy()})
    train = treadle.Loader(train_set, batch_size, shuffle=True, num_workers="auto")
    valid = treadle.Loader(valid_set, batch_size, num_workers="auto")
    return treadle.Job(trainer, train, valid, epochs=epochs)


def for_prediction(input: Path, run_dir: str, size: int, batch_size: int, **settings: Any) -> tuple[nn.Module, Any]:
    """For `treadle predict <this file> new/ --out predictions.csv`. Treadle loads the run's weights."""
    images = ImageFolder(input, size=size, like=run_dir)
    return network(size, len(images.classes)), treadle.Loader(images, batch_size, num_workers="auto")


def network(size: int, classes: int) -> nn.Module:
    return nn.Sequential(
        # Crop and flip run only in training. Remove the flip if mirroring changes the class, as with letters.
        RandomCrop(size, padding=size // 16),
        RandomFlip(),
        Normalize(0.5, 0.25),
        block(3, 32),
        block(32, 64),
        block(64, 128),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(128 * 4 * 4, classes),
    )


def block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.GroupNorm(8, outputs), nn.ReLU())
