"""What the conformance cases share: the same batches and draws for both sides, and the promises that each job keeps.

A case is a function `job(*callbacks)` that builds everything afresh under seed 0, and a loop that trains the same parts
without Treadle. Any warning from `fit` is an error, as in all the tests.
"""

import copy

import pytest
import torch

import treadle
from tests.helpers import Crash, Hooks, assert_equal, crash_at, outcome, stop_at
from treadle.core.seeds import RngStream, reseed

QUIET = {"device": "cpu", "progress": False}


class Shuffled(torch.utils.data.Sampler):
    """A new order for each epoch, which is the same in any library's loader."""

    def __init__(self, dataset):
        self.size = len(dataset)
        self.epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch)).tolist())


def draw_as_treadle(epoch, batch_number):
    """Seed the global generators as Treadle does for this batch, so that both sides drop out and mix up alike."""
    reseed(0, RngStream.STEP, epoch, batch_number)


def epoch_of(loader, epoch):
    """The batches of an epoch for a plain loop, each followed by the draws that Treadle's step would get."""
    if isinstance(getattr(loader, "sampler", None), Shuffled):
        loader.sampler.set_epoch(epoch)
    for number, batch in enumerate(loader):
        draw_as_treadle(epoch, number)
        yield batch


def plain_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def weights_of(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_trains_to(job, model, optimizer):
    """Fit `job`, which must end with the weights and the optimizer state that a plain loop has left in these."""
    job.fit()
    assert_equal(weights_of(job.trainer.model), weights_of(model))
    assert_equal(job.trainer.optimizer.state_dict(), optimizer.state_dict())


def two_classes(size):
    inputs = torch.randn(size, 6)
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1]).long())


def shuffled(dataset, batch_size, **options):
    return treadle.Loader(dataset, batch_size, shuffle=True, **options)


def resumes_exactly(job):
    """Stopped after step 2 and crashed in step 5, the run ends as one left alone. Neither step may end an epoch."""
    alone = job()
    history = alone.fit()
    assert not {2, 4} & set(history["step"])

    job(stop_at(2)).fit(run_dir="run")
    with pytest.raises(Crash):
        job(crash_at(5)).fit(run_dir="run", save_every=2)
    steps = []
    resumed = job(Hooks(on_step=lambda trainer, record: steps.append(record["step"])))
    resumed.fit(run_dir="run")

    assert steps == list(range(5, history["step"][-1] + 1))
    assert_equal(outcome(resumed.trainer), outcome(alone.trainer))


def passes_check(job):
    """`check` finds nothing, sees the job learn, and leaves it to train as it would have."""
    alone = job()
    alone.fit()

    checked = job()
    report = treadle.check(checked, seconds=600)
    assert report.findings == []
    assert {rung.verdict for rung in report.rungs} - {"unclear"} == {"pass"}
    checked.fit()
    assert_equal(outcome(checked.trainer), outcome(alone.trainer))


promises = pytest.mark.parametrize("promise", [resumes_exactly, passes_check])
