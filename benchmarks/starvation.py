"""How true `profile` is on planted loads, and what watching costs every run: python -m benchmarks.starvation

Reading is made to wait for a chosen share of each step. The truth is taken without Treadle's own stopwatches: from
whole calls of `fit` with the load, without it, and with the workers that `profile` advises, taking turns.
"""

import re
import statistics
import time
import warnings

import torch
from torch import nn

import treadle
from treadle.runs.usage import Usage
from treadle.training.hooks.data_wait import WarnOfDataWait
from treadle.training.mistakes.inspector import InspectFirstBatch

SHARES, BATCH_SIZE, ROUNDS = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95), 256, 3


class Delayed(torch.utils.data.Dataset):
    """Sleeps once for each batch, and adds up how long that really took."""

    def __init__(self, seconds, batches):
        self.seconds, self.batches, self.slept = seconds, batches, 0.0
        self.batch = torch.randn(BATCH_SIZE, 784), torch.randint(10, (BATCH_SIZE,))

    def __len__(self):
        return self.batches * BATCH_SIZE

    def __getitem__(self, index):
        return self.__getitems__([index])

    def __getitems__(self, indices):
        if self.seconds:
            began = time.perf_counter()
            time.sleep(self.seconds)
            self.slept += time.perf_counter() - began
        return self.batch


def job(delay, batches, workers=0, hidden=512):
    model = nn.Sequential(
        nn.Linear(784, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    )
    trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters()), nn.CrossEntropyLoss(), progress=False)
    loader = treadle.Loader(Delayed(delay, batches), BATCH_SIZE, True, num_workers=workers, collate_fn=tuple)
    return treadle.Job(trainer, loader, epochs=1)


def seconds(made):
    began = time.perf_counter()
    made.fit()
    return time.perf_counter() - began


def one_round(delay, batches):
    """For the wait, the gain without the load and the gain with workers: the truth, and what `profile` said."""
    loaded = seconds(made := job(delay, batches))
    report = treadle.profile(job(delay, batches), quiet=True)
    again = seconds(job(delay, batches))
    pairs = {"wait": (made.train.dataset.slept / loaded, report.data_wait)}
    pairs["load removed"] = again / seconds(job(0, batches)), report.speedup
    for remedy in (each for each in report.remedies if each.name == "workers"):
        workers = int(re.search(r"=(\d+)", remedy.text)[1])
        pairs["workers"] = again / seconds(job(delay, batches, workers)), remedy.speedup
    return pairs


def planted(share, step):
    rounds = [one_round(step * share / (1 - share), 60 if share > 0.9 else 120) for _ in range(ROUNDS)]
    for name in ("wait", "load removed", "workers"):
        if pairs := [each[name] for each in rounds if name in each]:
            errors = [100 * (said - true if name == "wait" else said / true - 1) for true, said in pairs]
            true, said = map(statistics.median, zip(*pairs, strict=True))
            off = f"{statistics.median(errors):+.1f} ({min(errors):+.1f} to {max(errors):+.1f})"
            aim = "points, aim 5" if name == "wait" else "%, aim 20"
            print(f"{share:.0%}, {name}: {true:.2f}, said {said:.2f}; off by {off} {aim}", flush=True)


def always_on(workers):
    """The share of a run that passes inside the watchers. It is too small to show in a difference of two runs."""
    watchers = [(Usage, "read"), (WarnOfDataWait, "take_sample"), (InspectFirstBatch, "_inspected")]
    spent, originals = [], {(kind, name): getattr(kind, name) for kind, name in watchers}

    def timed(function):
        def call(*arguments):
            began = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for (kind, name), function in originals.items():
        setattr(kind, name, timed(function))
    whole = seconds(job(0, 10_000, workers, hidden=32))
    for (kind, name), function in originals.items():
        setattr(kind, name, function)
    print(f"Always on, {workers} workers: {sum(spent) / whole:.2%} of a run of {whole:.0f} s (aim: under 1%)")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", r"\[data-wait\]")
    step = min(seconds(job(0, 100)) for _ in range(3)) / 100
    for share in SHARES:
        planted(share, step)
    for workers in (0, 2):
        always_on(workers)
