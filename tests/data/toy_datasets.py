"""Datasets at the top level of a module, where spawned workers can import them."""

import ctypes
import os
import random
import signal
import sqlite3
import time

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from treadle.data import per_worker


class Draws:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([torch.randint(2**40, ()), random.getrandbits(40), np.random.randint(2**40)])


class Faulty:
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            getattr(self, self.fault)()
        return index

    def divide(self):
        return 1 / 0

    def hang(self):
        print("hanging", flush=True)
        time.sleep(600)

    def hang_in_c(self):
        print("hanging", flush=True)
        ctypes.PyDLL(None).sleep(600)  # which keeps the interpreter's lock

    def die(self):
        os._exit(7)

    def get_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Large:
    """Examples of 128 KiB, filled with their index."""

    def __len__(self):
        return 160

    def __getitem__(self, index):
        return torch.full((32, 1024), float(index)), index


class Private:
    """Draws from a generator of each kind, held at several depths."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.more = {"torch": torch.Generator(), "old": [np.random.RandomState(0)]}
        self.draw = random.Random(0).getrandbits

    def __len__(self):
        return 8

    def __getitem__(self, index):
        from_torch = torch.randint(2**40, (), generator=self.more["torch"])
        return torch.tensor([self.rng.integers(2**40), from_torch, self.more["old"][0].randint(2**40), self.draw(40)])


class Database:
    def __init__(self, path):
        self.path = path
        self.connection = per_worker(self.connect)

    def connect(self):
        connection = sqlite3.connect(self.path)
        connection.execute("create temp table opened as select ? as process, ? as draw", (os.getpid(), random.random()))
        return connection

    def __len__(self):
        return 12

    def __getitem__(self, index):
        query = "select square, process, draw from numbers, opened where number = ?"
        return *self.connection().execute(query, (index,)).fetchone(), os.getpid(), random.random()


class Shared:
    def __init__(self, value):
        self.value = value

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.value.value


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch, os.getpid()


class Growing(list):
    def set_epoch(self, epoch):
        self.append(epoch)


class Counting(IterableDataset):
    def __init__(self, shards_itself=False):
        self.shards_itself = shards_itself

    def __iter__(self):
        info = get_worker_info()
        start, stride = (info.id, info.num_workers) if info and self.shards_itself else (0, 1)
        return ((number, random.random()) for number in range(start, 12, stride))


def numbered(shard):
    """The records of a shard `(name, size)`, each with a draw."""
    return ((f"{shard[0]}{offset}", random.random()) for offset in range(shard[1]))


def with_a_draw(record):
    return *record, float(torch.rand(()))


def mark_dataset(worker):
    get_worker_info().dataset[0] = 100 + worker
