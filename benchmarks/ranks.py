"""Examples a second on two ranks under each training loop: python -m benchmarks.ranks

The job is that of `benchmarks.loop`, at batch 64 on each rank, on gloo over loopback. The same two processes run one
whole call of each contender in turn, in a shuffled order. A ratio is the median of the rounds' ratios.
"""

import contextlib
import io
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import treadle
from benchmarks.loaders import verdict
from benchmarks.loop import BATCH_SIZE, LOSS, MLP, Data, with_accelerate, with_lightning, with_treadle
from examples.fashion_mnist import DEBIAN_FOLDER

ROUNDS, EPOCHS = 11, 2


def by_hand(model, optimizer, data, epochs):
    model, sampler = nn.parallel.DistributedDataParallel(model), DistributedSampler(data.set)
    loader = DataLoader(data.set, BATCH_SIZE, sampler=sampler)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        total = torch.zeros(())
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = LOSS(model(inputs), targets)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(targets)
        dist.all_reduce(total)


def lightning_on_ranks(model, optimizer, data, epochs):
    """In its fastest mode."""
    with_lightning(model, optimizer, data, epochs, barebones=True, strategy="ddp", devices=2)


CONTENDERS = {
    "Treadle": (with_treadle, None),
    "Hand-written DDP loop": (by_hand, 0.95),
    "Lightning, barebones=True": (lightning_on_ranks, 1),
    "Accelerate": (with_accelerate, 1),
}


def rate(contender, data, epochs):
    treadle.seed(0)
    model = MLP(lambda: None)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with tempfile.TemporaryDirectory() as data.folder, contextlib.redirect_stdout(io.StringIO()):
        dist.barrier()
        began = time.perf_counter()
        contender(model, optimizer, data, epochs)
        dist.barrier()
        seconds = time.perf_counter() - began
    weights = [None, None]
    dist.all_gather_object(weights, model.output.weight.sum().item())
    steps = int(optimizer.state[model.output.weight]["step"])
    assert (weights[0], steps) == (weights[1], epochs * 469), f"{contender.__name__} did not train as two ranks"
    return epochs * len(data.set) / seconds


def main():
    dist.init_process_group("gloo")
    data, order = Data(DEBIAN_FOLDER), random.Random(0)
    with contextlib.redirect_stderr(io.StringIO()):
        for contender, _ in CONTENDERS.values():
            rate(contender, data, 1)
        rounds = [
            {name: rate(CONTENDERS[name][0], data, EPOCHS) for name in order.sample(list(CONTENDERS), len(CONTENDERS))}
            for _ in range(ROUNDS)
        ]
    for name, (_, aim) in CONTENDERS.items() if dist.get_rank() == 0 else ():
        ratio = "" if aim is None else f"; Treadle is {verdict([each['Treadle'] / each[name] for each in rounds], aim)}"
        print(f"{name}: {statistics.median(each[name] for each in rounds):,.0f}/s{ratio}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        main()
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        sys.exit(subprocess.call([*torchrun, "--nproc-per-node=2", "-m", "benchmarks.ranks"]))
