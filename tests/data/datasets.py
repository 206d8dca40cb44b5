"""Datasets at the top level of a module, where spawned workers can import them."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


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
            {"raise": lambda: 1 / 0, "hang": lambda: time.sleep(600), "die": lambda: os._exit(7)}[self.fault]()
        return index


class Epochs:
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch, os.getpid()


class Counting(IterableDataset):
    def __init__(self, shards_itself=False):
        self.shards_itself = shards_itself

    def __iter__(self):
        info = get_worker_info()
        start, stride = (info.id, info.num_workers) if info and self.shards_itself else (0, 1)
        return ((number, random.random()) for number in range(start, 12, stride))


def mark_dataset(worker):
    get_worker_info().dataset[0] = 100 + worker
