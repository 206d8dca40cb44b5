"""A folder of images from start to end: Fashion-MNIST, written as PNGs with a folder for each class.

    treadle train examples/image_folder.py [--packed]

The images come from where `fashion_mnist.py` finds them (Xiao, Rasul and Vollgraf, 2017; MIT licence).
"""

from pathlib import Path

import torch
from fashion_mnist import DEBIAN_FOLDER, read_idx
from PIL import Image
from torch import nn

import treadle
from treadle.data import ImageFolder, Normalize, RandomFlip, pack, split

CLASSES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]


def build(
    data: Path = DEBIAN_FOLDER, limit: int = 10_000, packed: bool = False, lr: float = 3e-3, epochs: int = 4
) -> treadle.Job:
    """Train a small CNN on PNG files.

    Args:
        data: The folder with Fashion-MNIST's four files.
        limit: How many images to write and to use.
        packed: Decode the files once, into a pack. The result is the same, and comes sooner.
        lr: The learning rate.
        epochs: Passes over the data.
    """
    folder = Path("runs", f"fashion-{limit}")
    write_pngs(data, folder, limit)
    images = ImageFolder(folder)
    if packed:
        images = pack(images, folder.with_suffix(".pack"))
    train_set, valid_set = split(images, 0.2, stratify=True)

    model = nn.Sequential(
        RandomFlip(), Normalize(0.286, 0.353),
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(32 * 7 * 7, len(images.classes)),
    )  # fmt: skip
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), metrics={"accuracy": treadle.metrics.Accuracy()})
    train = treadle.Loader(train_set, 32, shuffle=True, num_workers="auto")
    return treadle.Job(trainer, train, treadle.Loader(valid_set, 256), epochs=epochs)


def write_pngs(data, folder, limit):
    images, labels = (read_idx(data, name)[:limit] for name in ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"))
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        if not (path := folder / CLASSES[label] / f"{number:05d}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.numpy()).save(path)
