"""The jobs of the GPU benchmark. Their data is made up, so that nothing is downloaded."""

import dataclasses
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.gpu import models
from treadle.data import RandomCrop, RandomFlip

RESIZED, CROPPED = 256, 224
CROSS_ENTROPY = nn.CrossEntropyLoss()


def next_word_loss(preds, targets):
    return nn.functional.cross_entropy(preds.flatten(0, 1), targets.flatten())


@dataclasses.dataclass
class Job:
    """`warm_up` steps come before the `steps` that are timed, and an epoch has `batches`."""

    model: Callable
    data: Callable  # of the number of examples and a scratch folder
    batch_size: int
    batches: int
    warm_up: int
    steps: int
    precision: str = "fp32"
    loss: Callable = CROSS_ENTROPY
    needs: str = "torch"


def vectors(count, _):
    return TensorDataset(torch.rand(count, 784), torch.randint(10, (count,)))


def images(channels, side, count, _):
    some = torch.randint(256, (256, channels, side, side), dtype=torch.uint8)
    return TensorDataset(some[torch.arange(count) % 256], torch.randint(10, (count,)))


def text(length, count, _):
    tokens = torch.randint(models.WORDS, (count, length + 1))
    return TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


class Photos:
    """500x375 JPEGs, read in the usual way: resized, cut to a square, cropped at random and mirrored.

    They stay bytes until the model normalises them, which makes this loader faster than most that are written by hand.
    """

    def __init__(self, count, folder):
        from PIL import Image

        self.root, self.paths = folder / "photos", []
        draw = np.random.default_rng(0)
        for number in range(count):
            path = self.root / str(number % 10) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            if number < 64:
                blobs = Image.fromarray(draw.integers(224, size=(24, 32, 3), dtype=np.uint8)).resize((500, 375))
                grain = draw.integers(24, size=(375, 500, 1), dtype=np.uint8)
                Image.fromarray(np.asarray(blobs) + grain).save(path, quality=90)
            else:
                path.hardlink_to(self.paths[number % 64])
            self.paths.append(path)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        from PIL import Image, ImageOps

        with Image.open(self.paths[index]) as image:
            square = ImageOps.fit(image.convert("RGB"), (RESIZED, RESIZED), Image.Resampling.BILINEAR)
        left, top = (random.randint(0, RESIZED - CROPPED) for _ in range(2))
        crop = square.crop((left, top, left + CROPPED, top + CROPPED))
        crop = ImageOps.mirror(crop) if random.random() < 0.5 else crop
        return torch.from_numpy(np.array(crop)).permute(2, 0, 1), index % 10

    def for_treadle(self, model):
        """The same work in Treadle's way: the dataset, and the model with the augmentation as its first layers."""
        from treadle.data import ImageFolder

        return ImageFolder(self.root, size=RESIZED, crop=True), nn.Sequential(RandomCrop(CROPPED), RandomFlip(), model)


cifar_resnet = partial(models.resnet, 18, 10, small_images=True)
JOBS = {
    "mlp": Job(models.mlp, vectors, 128, 450, 50, 1000),
    "cnn": Job(models.small_cnn, partial(images, 1, 28), 64, 900, 50, 600),
    "resnet18": Job(cifar_resnet, partial(images, 3, 32), 128, 390, 25, 125, "bf16"),
    "gpt": Job(models.GPT, partial(text, models.CONTEXT), 32, 400, 25, 100, "bf16", next_word_loss),
    "lstm": Job(models.LSTM, partial(text, 64), 32, 400, 25, 150, "fp32", next_word_loss),
    "resnet50": Job(partial(models.resnet, 50, 1000), partial(images, 3, 224), 128, 64, 10, 30, "bf16"),
    # The warm-up is longer than the workers' queues, so that no batch that was made beforehand is timed.
    "photos": Job(partial(models.resnet, 18, 10), Photos, 64, 400, 50, 200, "bf16", needs="PIL"),
}


def tiny(job):
    """Enough to run every line, and too little to measure."""
    return dataclasses.replace(job, batch_size=2, batches=4, warm_up=1, steps=1, precision="fp32")
