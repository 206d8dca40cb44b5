"""Examples a second for one small job under each training loop: python -m benchmarks.loop

Every contender trains the same MLP on Fashion-MNIST with the same fused AdamW on one thread. A round times one
whole call of each, set-up included, in an order that rotates. A ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import accelerate
import ignite.engine
import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx

BATCH_SIZE = 64
LOSS = nn.CrossEntropyLoss()


def with_treadle(model, optimizer, data, epochs):
    """With all guarantees on: seeding, the NaN check, progress, the log, and a durable checkpoint each epoch."""
    loader = treadle.Loader(data.set, BATCH_SIZE, shuffle=True)
    treadle.Trainer(model, optimizer, LOSS, device="cpu").fit(loader, epochs=epochs, run_dir=data.folder)


def bare(model, optimizer, data, epochs):
    """The limit: no shuffling, no batching, no record of the loss."""
    for _ in range(epochs):
        for inputs, targets in data.batches:
            optimizer.zero_grad()
            LOSS(model(inputs), targets).backward()
            optimizer.step()


def by_hand(model, optimizer, data, epochs):
    loader = DataLoader(data.set, BATCH_SIZE, shuffle=True)
    for _ in range(epochs):
        total = 0.0
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = LOSS(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(targets)


def with_lightning(model, optimizer, data, epochs, **options):
    """With its defaults, which do what Treadle does here: progress, a logged loss, a checkpoint each epoch."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            loss = LOSS(self.model(batch[0]), batch[1])
            if not options:
                self.log("train_loss", loss)
            return loss

        def configure_optimizers(self):
            return optimizer

    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=data.folder, **options)
    trainer.fit(Module(), DataLoader(data.set, BATCH_SIZE, shuffle=True))


def with_lightning_barebones(model, optimizer, data, epochs):
    """Its fastest mode, which has no progress, log or checkpoint."""
    with_lightning(model, optimizer, data, epochs, barebones=True)


def with_ignite(model, optimizer, data, epochs):
    engine = ignite.engine.create_supervised_trainer(model, optimizer, LOSS)
    engine.run(DataLoader(data.set, BATCH_SIZE, shuffle=True), max_epochs=epochs)


def with_accelerate(model, optimizer, data, epochs):
    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data.set, BATCH_SIZE, shuffle=True))
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(LOSS(model(inputs), targets))
            optimizer.step()


CONTENDERS = {
    "Treadle": (with_treadle, None),
    "Bare loop over ready-made batches": (bare, 0.90),
    "Hand-written loop with DataLoader": (by_hand, 1.3),
    "Lightning": (with_lightning, 2.5),
    "Lightning, barebones=True": (with_lightning_barebones, None),
    "Ignite": (with_ignite, None),
    "Accelerate": (with_accelerate, None),
}


class Data:
    def __init__(self, folder):
        images = read_idx(folder, "train-images-idx3-ubyte").flatten(1) / 255
        labels = read_idx(folder, "train-labels-idx1-ubyte").long()
        self.set = TensorDataset(images, labels)
        self.batches = list(DataLoader(self.set, BATCH_SIZE, shuffle=True))
        self.folder = None


def rate(contender, data, epochs):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with tempfile.TemporaryDirectory() as data.folder, silence():
        began = time.perf_counter()
        contender(model, optimizer, data, epochs)
        seconds = time.perf_counter() - began
    with torch.no_grad():
        images, labels = data.set[:5000]
        accuracy = (model(images).argmax(1) == labels).float().mean()
    assert accuracy > 0.8, f"{contender.__name__} did not train: accuracy {accuracy:.2f}"
    return epochs * len(data.set) / seconds


@contextlib.contextmanager
def silence():
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    data, names = Data(options.data), list(CONTENDERS)
    rates = {name: [] for name in names}
    for name in names:
        rate(CONTENDERS[name][0], data, 1)  # warms up imports and caches
    for number in range(options.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            rates[name].append(rate(CONTENDERS[name][0], data, options.epochs))

    print(f"{'':36}{'examples/s':>11}{'Treadle is':>12}{'quartiles':>15}  aim")
    for name, (_, aim) in CONTENDERS.items():
        low, ratio, high = statistics.quantiles(a / b for a, b in zip(rates["Treadle"], rates[name], strict=True))
        verdict = "" if aim is None else f"{aim:.2f}x {'met' if ratio >= aim else 'MISSED'}"
        print(f"{name:36}{statistics.median(rates[name]):11,.0f}{ratio:11.2f}x{low:8.2f} - {high:.2f}  {verdict}")


if __name__ == "__main__":
    main()
