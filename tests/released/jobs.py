"""Small runs that note every batch, random draw and callback. They use public names only.

The runs in `tests/fixtures/released` were made from these, so a job's data and settings must not change.
"""

import json
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import treadle
from treadle import Loader, data

FIXTURES = Path(__file__).parents[1] / "fixtures/released"
EXAMPLES = 22


def draws():
    return [int(torch.randint(10_000, ())), random.randrange(10_000), int(np.random.randint(10_000))]


def example(number):
    return torch.tensor([number, *draws()]), number % 2


def with_draws(batch):
    return [*batch, torch.tensor(draws()).repeat(len(batch[0]), 1)]


def shard_records(shard):
    return range(10 * shard, 10 * shard + 5 + shard)


def tokenize(line):
    return torch.tensor(list(line.encode())), len(line) % 2


def arrays():
    numbers = torch.arange(EXAMPLES)
    return data.Arrays(torch.stack([numbers, numbers * 5 % 7], 1), numbers % 2)


class Drawing(Dataset):
    def __init__(self, length=EXAMPLES):
        self.numbers = np.arange(length)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return example(int(self.numbers[index]))


class Replayed(IterableDataset):
    def __iter__(self):
        return map(example, random.sample(range(EXAMPLES), EXAMPLES))


class Sharded(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return map(example, range(worker.id, EXAMPLES, worker.num_workers))


class Stateful(IterableDataset):
    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while self.taken < EXAMPLES:
            self.taken += 1
            yield example(self.taken)
        self.taken = 0

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def table():
    rows = [f"{k},{'' if k == 3 else k % 4},{('red', 'grün')[k % 3 == 0]},{'ab'[k % 2]}" for k in range(EXAMPLES)]
    Path("table.csv").write_bytes("\n".join(["size,age,colour,kind", *rows, ""]).encode())
    return data.Table("table.csv", "kind", fill="median")


def images():
    for k in range(EXAMPLES):
        path = Path("images", ("cat", "dog")[k % 2], f"{k}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.arange(k, k + 12, dtype=np.uint8).reshape(2, 2, 3)).save(path)
    return data.ImageFolder("images")


def lines():
    Path("lines.txt").write_bytes("".join(f"{k}{'é' * (k % 3)}\n" for k in range(EXAMPLES)).encode())
    return data.Lines("lines.txt", tokenize)


def drawing_loader(workers):
    return Loader(Drawing(), 4, shuffle=True, batch_transform=with_draws, num_workers=workers)


def stream_loader(workers, **options):
    stream = data.Stream(range(4), shard_records, shuffle=True, buffer=4, lanes=2, transform=example, **options)
    return Loader(stream, 4, batch_transform=with_draws, num_workers=workers)


def split_loader(dataset, workers):
    train, _ = data.split(dataset, 2, stratify=True, seed=3)
    return Loader(train, 4, shuffle=True, num_workers=workers)


def image_loader(workers):
    augment = nn.Sequential(data.RandomCrop(2, padding=1), data.RandomFlip())
    return Loader(images(), 4, shuffle=True, batch_transform=augment, num_workers=workers)


def by_length_loader(workers):
    dataset = lines()
    sampler = data.ByLength([len(dataset[k][0]) for k in range(EXAMPLES)], 4)
    return Loader(dataset, batch_sampler=sampler, collate_fn=data.Pad({0: 0}), num_workers=workers)


def joined_loader(workers):
    dataset = ConcatDataset([Subset(arrays(), range(1, 12)), TensorDataset(*arrays().arrays)])
    return Loader(dataset, 6, shuffle=True, drop_last=True, num_workers=workers)


# Each job's training data, from a number of workers.
LOADERS = {
    "ema_batchnorm": drawing_loader,
    "accumulate": drawing_loader,
    "phases": drawing_loader,
    "fp16": drawing_loader,
    "skip": drawing_loader,
    "stream": stream_loader,
    "endless_stream": lambda workers: stream_loader(workers, endless=True),
    "dataloader": lambda _: DataLoader(Drawing(), 4, shuffle=True),
    "dataloader_workers": lambda _: DataLoader(Drawing(), 4, shuffle=True, num_workers=2),
    "dataloader_generator": lambda _: DataLoader(Drawing(), 4, True, generator=torch.Generator().manual_seed(2)),
    "list": lambda _: list(zip(*(array.split(4) for array in arrays().arrays), strict=True)),
    "iterable": lambda workers: Loader(Replayed(), 4, num_workers=workers),
    "iterable_stateful": lambda workers: Loader(Stateful(), 4, num_workers=workers),
    "iterable_sharded": lambda _: Loader(Sharded(), 4, num_workers=2),
    "table": lambda workers: split_loader(table(), workers),
    "images": image_loader,
    "lines": lambda workers: Loader(lines(), 4, shuffle=True, collate_fn=data.Pad({0: 0}), num_workers=workers),
    "packed": lambda workers: Loader(data.Packed(FIXTURES / "pack"), 4, shuffle=True, num_workers=workers),
    "weighted": lambda workers: Loader(arrays(), 4, sampler=data.Weighted(range(1, 23)), num_workers=workers),
    "by_length": by_length_loader,
    "joined": joined_loader,
}


class Witness:
    """A run's step functions and its callback. `events` says in order what was called, on what, with which draws."""

    def __init__(self, stop_at, overflows):
        self.events = []
        self.records = []
        self.steps = 0
        self.stop_at = stop_at
        self.overflows = overflows

    def note(self, what):
        self.events.append(f"{what} draws {draws()}")

    def step_function(self, name):
        def step(model, batch):
            self.note(f"{name} {json.dumps([field.flatten().tolist() for field in batch], separators=(',', ':'))}")
            total = batch[0].flatten(1).float().sum(1)
            inputs = torch.stack([total % 7, total % 5, total % 3], 1) / 4
            with torch.autocast("cpu", enabled=False):  # 16 bits would round differently on each processor
                preds = model(inputs + torch.rand(inputs.shape))
                loss = nn.functional.cross_entropy(preds, batch[1])
            if model.training and self.overflows and batch[0][0, 0] % 4 == 0:
                preds.register_hook(lambda gradient: gradient * float("inf"))
            return treadle.Output(loss, preds=preds, targets=batch[1], logs={"size": preds.abs().mean()})

        return step

    def optimizer(self, name, parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.125, momentum=0.5)
        optimizer.register_step_pre_hook(lambda *_: self.note(name))
        return optimizer

    def called(self, hook, record):
        self.note(f"{hook} {record['step']}")
        self.records.append(record)

    def on_start(self, trainer, record):
        self.called("on_start", record)

    def on_step(self, trainer, record):
        self.called("on_step", record)
        self.steps += 1
        if record["step"] == self.stop_at:
            trainer.stop()

    def on_log(self, trainer, record):
        self.called("on_log", record)

    def on_validation(self, trainer, record):
        self.called("on_validation", record)

    def on_end(self, trainer, record):
        self.called("on_end", record)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def build(name, *, workers=0, stop=False):
    """A job and its witness. With `stop`, it stops in the middle of an epoch, after a validation."""
    treadle.seed(5)
    schedulers = torch.optim.lr_scheduler
    stop_at = 4 if name == "accumulate" else 8
    witness = Witness(stop_at if stop else None, overflows=name in ("fp16", "skip"))
    model = nn.Sequential(nn.Linear(3, 2))
    if name == "ema_batchnorm":  # the only job with buffers
        model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2, eps=0.1))
    optimizer = witness.optimizer("update", model.parameters())
    settings = {"step": witness.step_function("step")}
    valid = Loader(Drawing(5), 4)
    options = {"epochs": 2, "log_every": 3, "keep_checkpoints": 1, "config": {"job": name}}

    if name == "ema_batchnorm":
        settings |= {"ema": 0.5, "scheduler": treadle.per_epoch(schedulers.StepLR(optimizer, 1, 0.5))}
    elif name == "accumulate":
        scheduler = treadle.per_step(schedulers.CosineAnnealingLR(optimizer, 12))
        settings |= {"accumulate": 2, "clip_norm": 0.25, "ema": 0.5, "scheduler": scheduler}
        valid = {"near": Loader(Drawing(5), 4, num_workers=workers), "far": DataLoader(Drawing(3), 2)}
        options |= {"best": treadle.Best("valid_far_loss", patience=5)}
    elif name == "phases":
        first = witness.optimizer("update weight", [model[0].weight])
        second = witness.optimizer("update bias", [model[0].bias])
        scheduler = treadle.per_step(schedulers.StepLR(second, 1, 0.5))
        optimizer = [
            treadle.Phase("weight", witness.step_function("step weight"), first, clip_norm=0.25),
            treadle.Phase("bias", witness.step_function("step bias"), second, every=3, scheduler=scheduler),
        ]
        settings = {"accumulate": 2, "ema": 0.5}
        options |= {"epochs": 4}
    elif name == "fp16":
        settings |= {"precision": "fp16"}
    elif name == "skip":
        settings |= {"on_nonfinite": "skip", "scheduler": schedulers.ReduceLROnPlateau(optimizer, patience=0)}
    elif name == "endless_stream":
        options |= {"epochs": None, "steps": 12, "validate_every": 5}

    trainer = treadle.Trainer(
        model,
        optimizer,
        eval_step=witness.step_function("evaluate"),
        metrics={"accuracy": treadle.metrics.Accuracy()},
        device="cpu",
        callbacks=[witness],
        progress=False,
        **settings,
    )
    train = LOADERS[name](workers)
    if name in ("table", "images"):
        valid = Loader(Subset(train.dataset, range(3)), 4)
    return treadle.Job(trainer, train, valid, **options), witness


def outcome(job, witness):
    """What a fit did, and where it arrived."""
    numbers = {"records": witness.records, "history": job.trainer.history, "model": job.trainer.model.state_dict()}
    return {"events": witness.events, "numbers": numbers}


def fit(name, *, workers=0, stop=False, run_dir=None):
    job, witness = build(name, workers=workers, stop=stop)
    job.fit(run_dir=run_dir)
    return outcome(job, witness)


def fit_twice(name):
    """Two fits on one Trainer, with the other ways to read data between them."""
    job, witness = build(name)
    job.fit(epochs=1)
    witness.records.append(job.trainer.evaluate(Loader(Drawing(5), 4, shuffle=True)))
    witness.records.append({"predicted": job.trainer.predict(Loader(Drawing(5), 4, shuffle=True))})
    witness.note("between the fits")
    job.fit(epochs=1)
    witness.note("after the fits")
    return outcome(job, witness)


def read(name, state=None):
    """A Loader by itself: its state after one epoch and two batches, or `state`, and the rest of that epoch."""
    treadle.seed(5 if state is None else 6)
    loader = LOADERS[name](0)
    if state is None:
        list(loader)
        batches = iter(loader)
        next(batches)
        next(batches)
        state = loader.state_dict()
    else:
        loader.load_state_dict(state)
        batches = iter(loader)
    return {"state": state, "rest": [[field.flatten().tolist() for field in batch] for batch in batches]}


SECOND_FITS = ("accumulate", "phases", "stream", "dataloader")
LONE_LOADERS = ("accumulate", "stream", "iterable", "iterable_stateful", "weighted", "by_length")
