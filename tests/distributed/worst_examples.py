"""Runs whose worst examples are the same on any number of ranks: python -m tests.distributed.worst_examples FOLDER"""

import sys
from pathlib import Path

import torch
from torch import nn

import treadle
from tests.helpers import trainer_for
from treadle.data import Arrays

BATCH_SIZES = {"uneven": 5, "one-batch": 64}  # with one batch, rank 1 has none


def fit_all(folder):
    for name, batch_size in BATCH_SIZES.items():
        treadle.seed(0)
        valid = treadle.Loader(Arrays(torch.rand(23, 1, 4, 4), torch.arange(23) % 3), batch_size)
        train = treadle.Loader(Arrays(torch.rand(4, 1, 4, 4), torch.arange(4) % 3), 2)
        trainer = trainer_for(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), nn.CrossEntropyLoss(), lr=0, micro_batch=3)
        trainer.fit(train, valid, epochs=1, run_dir=Path(folder, name))


if __name__ == "__main__":
    fit_all(sys.argv[1])
