"""The contenders of the GPU benchmark. Each trains with a fused AdamW until its stopwatch has stopped."""

import functools
import itertools
import logging
import time
import warnings
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle
from benchmarks.gpu.jobs import Job
from treadle.diagnose.timing import synchronize

LONGEST = 3  # seconds after which a slow contender's timing ends, if it has not made all its steps


class Stopwatch:
    """Times the steps after the warm-up. It waits for the device only when it starts and stops."""

    def __init__(self, job, device):
        self._job, self._device, self._start, self.rate = job, device, None, None

    def has_stopped_at(self, step):
        if self._start is None and step >= self._job.warm_up:
            self._start = step, self._now()
        elif self._start is not None and self.rate is None:
            steps, began = step - self._start[0], self._start[1]
            if steps >= self._job.steps or (steps >= self._job.warm_up and time.perf_counter() - began > LONGEST):
                self.rate = steps * self._job.batch_size / (self._now() - began)
        return self.rate is not None

    def on_log(self, trainer, record):
        """As Treadle's callback. An `on_step` would add its own cost to each step."""
        if self.has_stopped_at(record["step"]):
            trainer.stop()

    def _now(self):
        synchronize(self._device)
        return time.perf_counter()


class Run(NamedTuple):
    job: Job
    model: torch.nn.Module
    data: Any
    device: torch.device
    workers: int
    watch: Stopwatch


def optimizer_for(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, **options)


def train_step(run, optimizer, inputs, targets):
    optimizer.zero_grad()
    with torch.autocast(run.device.type, torch.bfloat16, enabled=run.job.precision == "bf16"):
        loss = run.job.loss(run.model(inputs), targets)
    loss.backward()
    optimizer.step()


def endless(batches):
    """The batches of epoch after epoch, each with the number of its step."""
    return enumerate(itertools.chain.from_iterable(itertools.repeat(batches)), 1)


def ready_batches(run):
    first = itertools.islice(DataLoader(run.data, run.job.batch_size), 4)
    return [[part.to(run.device) for part in batch] for batch in first]


def data_loader(run):
    options = {"num_workers": run.workers, "persistent_workers": run.workers > 0}
    return DataLoader(
        run.data, run.job.batch_size, True, drop_last=True, pin_memory=run.device.type == "cuda", **options
    )


def eager_limit(run, reseeds=False):
    optimizer = optimizer_for(run.model)
    for step, batch in endless(ready_batches(run)):
        if reseeds:
            torch.cuda.manual_seed(step)
        train_step(run, optimizer, *batch)
        if run.watch.has_stopped_at(step):
            return


def by_hand(run):
    optimizer = optimizer_for(run.model)
    for step, batch in endless(data_loader(run)):
        train_step(run, optimizer, *(part.to(run.device, non_blocking=True) for part in batch))
        if run.watch.has_stopped_at(step):
            return


def hand_made_graph(run):
    """One graph for the whole step, with the optimizer, on batches that are already on the device."""
    optimizer, batches = optimizer_for(run.model, capturable=True), ready_batches(run)
    fixed = [part.clone() for part in batches[0]]
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            train_step(run, optimizer, *fixed)
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        train_step(run, optimizer, *fixed)
    for step, batch in endless(batches):
        for own, given in zip(fixed, batch, strict=True):
            own.copy_(given)
        graph.replay()
        if run.watch.has_stopped_at(step):
            return


def with_lightning(run):
    """Like Treadle here, it shows no progress and writes no files."""
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = run.model

        def training_step(self, batch, _):
            return run.job.loss(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            self.trainer.should_stop = run.watch.has_stopped_at(next(steps))

        def configure_optimizers(self):
            return optimizer_for(self.model)

    steps = itertools.count(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    precision = "bf16-mixed" if run.job.precision == "bf16" else "32-true"
    # Left to find its environment, it starts MPI wherever mpi4py is installed, and a failure of that ends the process.
    alone = {"accelerator": run.device.type, "devices": 1, "plugins": [LightningEnvironment()]}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(precision=precision, max_epochs=-1, **alone, **quiet)
        trainer.fit(Module(), data_loader(run))


def with_treadle(run, *, resident=False, cuda_graphs=False):
    job, data, model = run.job, run.data, run.model
    if not isinstance(data, TensorDataset):
        data, model = data.for_treadle(model)
    elif resident:
        data = TensorDataset(*(tensor.to(run.device) for tensor in data.tensors))
    options = {"precision": job.precision, "cuda_graphs": cuda_graphs, "device": run.device, "progress": False}
    trainer = treadle.Trainer(model, optimizer_for(model), job.loss, callbacks=[run.watch], **options)
    loader = treadle.Loader(data, job.batch_size, True, drop_last=True, num_workers=run.workers)
    trainer.fit(loader, steps=10 * (job.warm_up + job.steps), log_every=job.warm_up)


LIMIT, RESEEDED, BY_HAND, LIGHTNING = "Eager limit", "Eager limit, reseeded", "By hand, DataLoader", "Lightning"
HAND_MADE, TREADLE, RESIDENT, GRAPHS = "Hand-made graph", "Treadle", "Treadle, resident", "Treadle, graphs"
CONTENDERS = {
    LIMIT: eager_limit,
    RESEEDED: functools.partial(eager_limit, reseeds=True),
    BY_HAND: by_hand,
    LIGHTNING: with_lightning,
    TREADLE: with_treadle,
    RESIDENT: functools.partial(with_treadle, resident=True),
    GRAPHS: functools.partial(with_treadle, resident=True, cuda_graphs=True),
    HAND_MADE: hand_made_graph,
}
