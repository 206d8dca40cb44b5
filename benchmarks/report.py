"""What the report costs a validation, and its size for a long run: python -m benchmarks.report

A validation is timed from the end of a step to `on_validation`. Each one is the best so far, which is the dearest case,
since its worst examples are then put into words and pictures. The save that follows it is not included.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import treadle
from treadle.data import Arrays

ROUNDS = 5


class Clock:
    def __init__(self):
        self.seconds = []

    def on_step(self, trainer, record):
        time.sleep(0.04)  # for the last save to end
        self.began = time.perf_counter()

    def on_evaluate(self, trainer, record):
        trainer.log({"rising": record["step"]})

    def on_validation(self, trainer, record):
        self.seconds.append(time.perf_counter() - self.began)


def step(model, batch):
    preds = model(batch[0])
    return treadle.Output(F.cross_entropy(preds, batch[1]), preds=preds, targets=batch[1])


def classes(**how):
    data = Arrays(torch.randn(2560, 32), torch.randint(10_000, (2560,)))
    return nn.Linear(32, 10_000), treadle.Loader(data, 256), how or {"loss_fn": nn.CrossEntropyLoss()}


def images():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.Flatten(), nn.Linear(14400, 10)
    )
    data = Arrays(torch.rand(640, 3, 64, 64), torch.randint(10, (640,)))
    return model, treadle.Loader(data, 64), {"loss_fn": nn.CrossEntropyLoss()}


def tokens():
    model = nn.Sequential(nn.Embedding(2000, 128), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 2000))
    data = Arrays(*torch.randint(2000, (2, 256, 16)))
    return model, treadle.Loader(data, 16), {"loss_fn": lambda p, t: F.cross_entropy(p.flatten(0, 1), t.flatten())}


def table():
    model = nn.Sequential(nn.Linear(30, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
    return (
        model,
        treadle.Loader(Arrays(torch.randn(20_480, 30), torch.randn(20_480, 1)), 1024),
        {"loss_fn": nn.MSELoss()},
    )


JOBS = {
    "10,000 classes, one layer of 32 inputs (aim 1.2x at most)": lambda: classes(),
    "  through a step function": lambda: classes(step=step),
    "640 images, 10 classes": images,
    "256 sequences, 2,000 tokens": tokens,
    "20,480 rows, regression": table,
}


def validation_seconds(model, valid, how, run_dir):
    clock, optimizer = Clock(), torch.optim.SGD(model.parameters(), lr=0.01)
    trainer = treadle.Trainer(model, optimizer, **how, callbacks=[clock], device="cpu", progress=False)
    trainer.fit([next(iter(valid))], valid, epochs=4, best=treadle.Best("rising", "max"), run_dir=run_dir)
    return min(clock.seconds)  # the others may have had to ask the system for memory


def long_run(folder):
    """A log of a million steps, with a validation at every tenth, beside the files of a real run."""
    with (folder / "metrics.jsonl").open("w") as log:
        for number in range(10, 10**6 + 1, 10):
            losses = {name: number**-0.3 * random.uniform(1, 2) for name in ("train_loss", "valid_loss", "grad_norm")}
            spike = {} if number % 5000 else {"spike_step": number - 3, "spike_size": random.uniform(10, 99)}
            print(json.dumps({"epoch": 0, "step": number, **losses, "lr": 0.01, **spike}), file=log)
    began = time.perf_counter()
    size = treadle.report(folder).stat().st_size
    print(f"A million steps, 100,000 validations: {size / 1e6:.2f} MB (aim 5), in {time.perf_counter() - began:.1f} s")


def main(folder):
    print("A validation with a run_dir, against one without:")
    for number, (name, make) in enumerate(JOBS.items()):
        job, run_dirs = make(), [folder / f"{number}-{k}" for k in range(ROUNDS)]
        ratios = [validation_seconds(*job, run_dir) / validation_seconds(*job, None) for run_dir in run_dirs]
        print(f"  {name}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    long_run(folder / "2-0")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
