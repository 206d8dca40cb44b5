"""Small jobs and comparisons that the tests share."""

import contextlib
import json
import multiprocessing
import random
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import treadle

METHODS = multiprocessing.get_all_start_methods()
ROOT = Path(__file__).parents[1]
TIMINGS = ("examples_per_s", "data_wait", "cpu_cores", "memory_mib", "accelerator_busy", "accelerator_memory_mib")
TIMINGS += ("count_per_s",)


def on_purpose(*codes):
    """Marks a test that makes these mistakes, to see something else."""
    return pytest.mark.filterwarnings(*(rf"ignore:\[{code}\]" for code in codes))


class Weight(nn.Module):
    """`w * x`, whose gradient can be worked out by hand."""

    def __init__(self, value=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor(float(value)))

    def forward(self, x):
        return self.w * x


def mean_output(model, batch):
    return model(batch).mean()


def trainer_for(model, loss_fn=None, *, lr=1.0, optimizer=None, **options):
    """A quiet Trainer on the CPU, with plain SGD and, unless told otherwise, the model's mean output as its loss."""
    if loss_fn is None:
        options.setdefault("step", mean_output)
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=lr)
    return treadle.Trainer(model, optimizer, loss_fn, **{"device": "cpu", "progress": False} | options)


def ones(count):
    """Batches whose gradient under `Weight` is 1."""
    return [torch.ones(1) for _ in range(count)]


class Hooks:
    """A callback made of functions."""

    def __init__(self, **hooks):
        vars(self).update(hooks)


def stop_at(*steps, hook="on_step"):
    return Hooks(**{hook: lambda trainer, record: record["step"] in steps and trainer.stop()})


class Crash(Exception):
    pass


def crash_at(*steps, hook="on_step"):
    def crash(trainer, record):
        if record["step"] in steps:
            raise Crash

    return Hooks(**{hook: crash})


class Augmented(torch.utils.data.Dataset):
    """Draws from all three global generators for each example, and notes which it has read."""

    def __init__(self, size):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.read = []

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        self.read.append(index)
        noise = torch.randn(4) + random.gauss(0, 1) + float(np.random.randn())
        return self.inputs[index] + 0.1 * noise, int(self.inputs[index].sum() > 0)


class Jitter(nn.Module):
    def forward(self, x):
        return x * (1 + 0.01 * (random.random() + np.random.randn()))


def noisy_model():
    return nn.Sequential(
        nn.Linear(4, 8), nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), Jitter(), nn.Dropout(0.3),
        nn.Linear(8, 2),
    )  # fmt: skip


def noisy_job(*, seed=0, size=10, batch_size=4, workers=0, lr=0.05, trainer=None, model=noisy_model, **fit):
    """A job with randomness everywhere, and every kind of state."""
    if seed is not None:
        treadle.seed(seed)
    model = model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    options = {
        "scheduler": treadle.per_epoch(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)),
        "metrics": {"accuracy": treadle.metrics.Accuracy()},
        "ema": 0.5,
    }
    return treadle.Job(
        trainer_for(model, nn.CrossEntropyLoss(), optimizer=optimizer, **options | (trainer or {})),
        treadle.Loader(Augmented(size), batch_size, shuffle=True, num_workers=workers),
        treadle.Loader(Augmented(5), 2),
        **{"epochs": 3, "log_every": 2} | fit,
    )


def adversaries(*, lr=0.05, every=2, **options):
    """A job of two phases, with randomness and state in each."""
    treadle.seed(0)
    model = nn.ModuleDict({"g": nn.Linear(2, 4), "d": nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))})

    def fooled(model, batch):
        return nn.functional.softplus(-model.d(model.g(torch.randn(len(batch[0]), 2)))).mean()

    def judged(model, batch):
        real = nn.functional.softplus(-model.d(batch[0])).mean()
        return treadle.Output(real - fooled(model, batch), logs={"real": real})

    optimizers = [
        torch.optim.Adam(part.parameters(), rate, eps=1e-3) for part, rate in ((model.d, 0.02), (model.g, lr))
    ]
    decay = treadle.per_step(torch.optim.lr_scheduler.ExponentialLR(optimizers[1], 0.9))
    phases = [
        treadle.Phase("d", judged, optimizers[0], clip_norm=1),
        treadle.Phase("g", fooled, optimizers[1], every=every, scheduler=decay),
    ]
    trainer = treadle.Trainer(model, phases, eval_step=fooled, ema=0.5, device="cpu", progress=False, **options)
    return treadle.Job(trainer, treadle.Loader(Augmented(18), 4, True), treadle.Loader(Augmented(5), 2), epochs=3)


def untimed(record):
    return {name: value for name, value in record.items() if name not in TIMINGS}


def outcome(trainer):
    """All that two equal runs must agree on."""
    return {
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "history": untimed(trainer.history),
    }


def finished(job, **options):
    job.fit(**options)
    return outcome(job.trainer)


def log_of(run_dir):
    return [untimed(json.loads(line)) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def checkpoints(run_dir):
    return sorted(Path(run_dir, "checkpoints").glob("step-*.pt"))


def on_disk(run_dir):
    """What a run left, less its timings."""
    last = torch.load(checkpoints(run_dir)[-1], weights_only=True)
    best = Path(run_dir, "best.pt")
    return {
        **{key: last[key] for key in ("model", "ema", "updates", "position", "best", "callbacks")},
        "history": untimed(last["history"]),
        "log": log_of(run_dir),
        "best.pt": torch.load(best, weights_only=True) if best.exists() else None,
    }


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_equal(actual, expected, where=""):
    """Bit for bit, through any nesting."""
    if isinstance(expected, dict):
        assert set(actual) == set(expected), where
        for key in expected:
            assert_equal(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual} != {expected}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_equal(*pair, f"{where}/{index}")
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype, where
        assert torch.equal(actual, expected), f"{where}: {actual} != {expected}"
    else:
        assert actual == expected, f"{where}: {actual} != {expected}"


def assert_close(actual, expected, where=""):
    """To float rounding, through any nesting."""
    if isinstance(expected, dict | list | tuple):
        assert len(actual) == len(expected), f"{where}: {actual} != {expected}"
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-6, msg=lambda text: f"{where}: {text}")
    else:
        assert actual == expected, f"{where}: {actual} != {expected}"


def workers_alive():
    return [child for child in multiprocessing.active_children() if psutil.pid_exists(child.pid)]


def assert_gone(workers):
    def running(worker):
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def next_draws():
    return torch.rand(()).item(), random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn()


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimisation, shaped as it usually is: it wraps an optimizer that has the state."""

    def __init__(self, parameters, rho=0.05, **options):
        super().__init__(parameters, {"rho": rho, **options})
        self.base = torch.optim.SGD(self.param_groups, **options)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None, "SAM needs a closure"
        parameters = [p for group in self.param_groups for p in group["params"]]
        before, norm = [p.clone() for p in parameters], nn.utils.get_total_norm([p.grad for p in parameters])
        for p in parameters:
            p.data.add_(p.grad * self.param_groups[0]["rho"] / norm)
        with torch.enable_grad():
            closure()
        for p, old in zip(parameters, before, strict=True):
            p.data.copy_(old)
        self.base.step()


class Carrying:
    """A step function with state: it adds the last batch's mean output to the next one's inputs."""

    def __init__(self):
        self.carried = torch.zeros(())

    def __call__(self, model, batch):
        preds = model(batch[0] + self.carried)
        self.carried = preds.detach().mean()
        return nn.functional.cross_entropy(preds, batch[1])

    def state_dict(self):
        return {"carried": self.carried}

    def load_state_dict(self, state):
        self.carried = state["carried"]


class Limit(nn.Module):
    """A layer that runs out of memory on more than `most` examples, in its forward or its backward pass."""

    def __init__(self, most=None, *, in_backward=False):
        super().__init__()
        self.most, self.in_backward = most, in_backward

    def forward(self, x):
        def allocate(tensor):
            torch.empty(2**48, dtype=torch.uint8, device=tensor.device)

        if self.most is not None and len(x) > self.most:
            if not self.in_backward:
                allocate(x)
            elif x.requires_grad:
                x.register_hook(allocate)
        return x
