"""Examples a second for one small job under each training loop: python -m benchmarks.loop

Every contender trains the same MLP on Fashion-MNIST with the same fused AdamW on one thread, in a process of its
own. A round times one whole call of each, set-up included. They take turns of 100 steps, so a machine whose speed
drifts slows them all alike. A ratio is the median of the rounds' ratios.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from examples.fashion_mnist import DEBIAN_FOLDER, read_idx

BATCH_SIZE = 64
STEPS_A_TURN = 100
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
    import lightning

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
    import ignite.engine

    engine = ignite.engine.create_supervised_trainer(model, optimizer, LOSS)
    engine.run(DataLoader(data.set, BATCH_SIZE, shuffle=True), max_epochs=epochs)


def with_accelerate(model, optimizer, data, epochs):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data.set, BATCH_SIZE, shuffle=True))
    for _ in range(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(LOSS(model(inputs), targets))
            optimizer.step()


CONTENDERS = {
    "Treadle": (with_treadle, None),
    "Bare loop over ready-made batches": (bare, 0.80),
    "Hand-written loop with DataLoader": (by_hand, 1.2),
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


class MLP(nn.Module):
    """The model. It is the one piece that every loop calls, so it is also what ends a turn."""

    def __init__(self, end_turn):
        super().__init__()
        self.hidden, self.output = nn.Linear(784, 128), nn.Linear(128, 10)
        self.end_turn, self.calls = end_turn, itertools.count(1)

    def forward(self, images):
        if next(self.calls) % STEPS_A_TURN == 0:
            self.end_turn()
        return self.output(self.hidden(images).relu())


def train(contender, data, epochs, seed, pipe=None):
    """One whole call of a contender. Returns the seconds that it ran for, without those between its turns."""
    resting = 0.0

    def end_turn():
        nonlocal resting
        if pipe is not None:
            paused = time.perf_counter()
            pipe.send(None)
            pipe.recv()
            resting += time.perf_counter() - paused

    treadle.seed(seed)
    model = MLP(end_turn)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with tempfile.TemporaryDirectory() as data.folder:
        began = time.perf_counter()
        contender(model, optimizer, data, epochs)
        seconds = time.perf_counter() - began - resting
    model.end_turn = lambda: None
    images, labels = data.set[:5000]
    accuracy = (model(images).argmax(1) == labels).float().mean()
    assert accuracy > 0.8, f"{contender.__name__} did not train: accuracy {accuracy:.2f}"
    return seconds


def contend(contender, options, pipe):
    """A contender's process. It trains only while it has the turn."""
    torch.set_num_threads(1)
    data = Data(options.data)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
        train(contender, data, 1, seed=0)  # warms up imports and caches
        pipe.send("ready")
        for seed in range(options.rounds):
            pipe.recv()
            pipe.send(options.epochs * len(data.set) / train(contender, data, options.epochs, seed, pipe))


def play_round(pipes):
    """Give out turns, in a shuffled order, until every contender has reported its rate."""
    rates = {}
    while waiting := [name for name in pipes if name not in rates]:
        for name in random.sample(waiting, len(waiting)):
            pipes[name].send("go")
            if (rate := pipes[name].recv()) is not None:
                rates[name] = rate
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--only", type=int, default=len(CONTENDERS), metavar="N", help="run the first N contenders")
    options = parser.parse_args()

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, (contender, _) in list(CONTENDERS.items())[: options.only]:
        pipes[name], theirs = context.Pipe()
        context.Process(target=contend, args=(contender, options, theirs), daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    if hasattr(os, "sched_setaffinity"):  # cores differ in how busy their neighbours keep them
        for process in context.active_children():
            os.sched_setaffinity(process.pid, {min(os.sched_getaffinity(0))})
    rounds = [play_round(pipes) for _ in range(options.rounds)]

    print(f"{'':36}{'examples/s':>11}{'Treadle is':>12}{'range':>15}  aim")
    for name in pipes:
        rate = statistics.median(rates[name] for rates in rounds)
        ratios = [rates["Treadle"] / rates[name] for rates in rounds]
        ratio, aim = statistics.median(ratios), CONTENDERS[name][1]
        verdict = "" if aim is None else f"{aim:.2f}x {'met' if ratio >= aim else 'MISSED'}"
        print(f"{name:36}{rate:11,.0f}{ratio:11.3f}x{min(ratios):8.2f} - {max(ratios):.2f}  {verdict}")


if __name__ == "__main__":
    main()
