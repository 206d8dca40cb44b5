"""Runs that only note which examples they train on, each of which is a number."""

import torch

import treadle
from tests.helpers import Weight, stop_at, trainer_for


def batches_seen(train, *, stop=None, seed=0, accumulate=1, progress=False, ids=lambda batch: batch, **fit):
    """Train in "run", up to step `stop`, and return the batches as lists."""
    seen = []

    def step(model, batch):
        seen.append(torch.as_tensor(ids(batch)).tolist())
        return model(torch.ones(1)).mean()

    treadle.seed(seed)
    trainer = trainer_for(Weight(), step=step, accumulate=accumulate, progress=progress, callbacks=[stop_at(stop)])
    trainer.fit(train, **{"epochs": 1, "run_dir": "run"} | fit)
    return seen


def examples_seen(train, **options):
    return joined(batches_seen(train, **options))


def joined(batches):
    return [example for batch in batches for example in batch]
