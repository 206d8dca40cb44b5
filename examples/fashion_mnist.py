"""A small CNN on Fashion-MNIST. The model is chosen on a validation split, and only then sees the test set.

    treadle train examples/fashion_mnist.py [--data FOLDER]

The default folder is that of Debian's and Ubuntu's `dataset-fashion-mnist`. Elsewhere, download the four files
from https://github.com/zalandoresearch/fashion-mnist (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import Subset, random_split

import treadle

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def build(
    data: Path = DEBIAN_FOLDER, lr: float = 4e-3, batch_size: int = 128, epochs: int = 10, limit: int | None = None
) -> treadle.Job:
    """Train a small CNN on Fashion-MNIST, and report its test accuracy.

    Args:
        data: The folder with the four files, compressed or not.
        lr: The peak of the one-cycle schedule.
        batch_size: Examples in a batch.
        epochs: Passes over the data.
        limit: Use only this many of the training and of the test images, for a quick try.
    """
    train_set, valid_set = random_split(load(data, "train", limit), [0.9, 0.1])
    train = treadle.Loader(train_set, batch_size, shuffle=True, batch_transform=augment)
    valid = treadle.Loader(valid_set, 256, batch_transform=normalise)
    test = treadle.Loader(load(data, "t10k", limit), 256, batch_transform=normalise)

    model = nn.Sequential(
        *convolve(1, 32), nn.MaxPool2d(2),
        *convolve(32, 64), nn.MaxPool2d(2),
        *convolve(64, 64),
        nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # fmt: skip
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    trainer = treadle.Trainer(
        model,
        optimizer,
        nn.CrossEntropyLoss(label_smoothing=0.05),
        scheduler=torch.optim.lr_scheduler.OneCycleLR(
            optimizer, lr, total_steps=epochs * math.ceil(len(train) / treadle.ranks())
        ),
        metrics={"accuracy": treadle.metrics.Accuracy()},
        callbacks=[ReportTest(test)],
    )
    return treadle.Job(trainer, train, valid, epochs=epochs, best=treadle.Best("valid_accuracy", "max"))


def convolve(inputs, outputs):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()


def normalise(batch):
    images, labels = batch
    return (images.unsqueeze(1) / 255 - 0.286) / 0.353, labels


def augment(batch):
    """Mirror half of the images. The Loader seeds this draw, so a resumed run makes the same one."""
    images, labels = normalise(batch)
    mirrored = torch.rand(len(images), 1, 1, 1) < 0.5
    return torch.where(mirrored, images.flip(-1), images), labels


class ReportTest:
    """At the end, the Trainer has given the model its best weights."""

    def __init__(self, loader):
        self.loader = loader

    def on_end(self, trainer, record):
        if record["status"] == "finished":
            accuracy = trainer.evaluate(self.loader)["accuracy"]  # all ranks take part
            if treadle.rank() == 0:
                print(f"Test accuracy: {accuracy:.4f}")


def load(folder, part, limit=None):
    """The "train" or the "t10k" images, as bytes, with their labels."""
    images, labels = read_idx(folder, f"{part}-images-idx3-ubyte"), read_idx(folder, f"{part}-labels-idx1-ubyte")
    dataset = treadle.data.Arrays(images, labels.long())
    return Subset(dataset, range(len(dataset))[:limit])


def read_idx(folder, name):
    """An IDX file holds two zero bytes, a type, the number of dimensions, each dimension, and the values."""
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.is_file()), None)
    if path is None:
        raise treadle.DataError(
            f"{folder} has no {name}.gz. Install the files with `apt-get install dataset-fashion-mnist`, or "
            "download them from https://github.com/zalandoresearch/fashion-mnist and pass --data FOLDER."
        )
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        magic, dimensions = struct.unpack_from(">3sB", content)
        shape, start = struct.unpack_from(f">{dimensions}I", content, 4), 4 + 4 * dimensions
        if magic != b"\0\0\x08" or len(content) != start + math.prod(shape):
            raise ValueError("its header does not match its content")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise treadle.DataError(f"{path} is damaged or cut short: {error}. Download it again.") from error
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).view(shape)


if __name__ == "__main__":
    treadle.seed(0)
    build().fit(run_dir="runs/fashion_mnist")
