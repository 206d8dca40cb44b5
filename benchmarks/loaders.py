"""Examples a second from each loader on the same work: python -m benchmarks.loaders

Every contender has a process of its own, and in its turn reads whole shuffled epochs for half a second or more. The
turns are interleaved, and a ratio is the median of the rounds' ratios. One turn before the rounds is not timed.
"""

import argparse
import functools
import itertools
import multiprocessing
import random
import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, default_collate

import treadle
from benchmarks import workloads
from treadle.data import RandomCrop, RandomFlip


class Work(NamedTuple):
    dataset: Callable
    batch_size: int
    workers: int
    aim: float | None  # as a multiple of DataLoader's rate. For None, benchmarks.bounds has the aim
    persistent: bool = False


WORK = {
    "TensorDataset, batch 256": Work(workloads.small_images, 256, 0, 25),
    "Dict of four small tensors, 2 workers": Work(workloads.Dicts, 32, 2, 5),
    "The same, persistent": Work(workloads.Dicts, 32, 2, 5, persistent=True),
    "3x224x224 float32, 2 workers": Work(workloads.LargeImages, 64, 2, 5),
    "The same, persistent ": Work(workloads.LargeImages, 64, 2, 5, persistent=True),
    "Cheap Python dataset, 0 workers": Work(workloads.Cheap, 64, 0, None),
    "Crop and flip, batch 256": Work(workloads.Augmented, 256, 0, 8),
}


def like_torch(kind, work, dataset=None, **options):
    dataset = work.dataset() if dataset is None else dataset
    options |= {"shuffle": True, "num_workers": work.workers, "persistent_workers": work.persistent}
    return functools.partial(iter, kind(dataset, work.batch_size, **options))


def with_treadle(work):
    if work.dataset is not workloads.Augmented:
        return like_torch(treadle.Loader, work)
    images = treadle.data.Arrays(*work.dataset().arrays)
    return like_torch(treadle.Loader, work, images, batch_transform=nn.Sequential(RandomCrop(28, 4), RandomFlip()))


def with_torch(work):
    return like_torch(DataLoader, work)


def with_torchdata(work):
    from torchdata.stateful_dataloader import StatefulDataLoader

    warnings.filterwarnings("ignore", "'set_vital' is deprecated")
    return like_torch(StatefulDataLoader, work)


def with_spdl(work):
    """A pipeline of threads, as SPDL advises in place of processes: one for each worker, making whole batches."""
    from spdl.pipeline import PipelineBuilder

    dataset, threads = work.dataset(), max(work.workers, 1)

    def epoch():
        builder = PipelineBuilder().add_source(BatchSampler(RandomSampler(dataset), work.batch_size, False))
        builder.pipe(lambda rows: default_collate([dataset[row] for row in rows]), concurrency=threads)
        pipeline = builder.add_sink(2 * threads).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return epoch


def with_grain(work):
    """On NumPy arrays, batched before they cross processes, and without threads, as it advises for data in memory."""
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source(work.dataset(as_numpy=True)).shuffle(seed=0).batch(work.batch_size)
    batches = (source.repeat() if work.persistent else source).to_iter_dataset(grain.ReadOptions(0, 0))
    batches = batches.mp_prefetch(grain.MultiprocessingOptions(work.workers, per_worker_buffer_size=2))
    if work.persistent:
        endless = iter(batches)
        return lambda: itertools.islice(endless, len(source))
    return functools.partial(iter, batches)


CONTENDERS = {
    "Treadle": with_treadle,
    "DataLoader": with_torch,
    "StatefulDataLoader": with_torchdata,
    "SPDL": with_spdl,
    "Grain": with_grain,
}


def rate_of(epoch):
    """Examples a second over whole epochs, with whatever it takes to start and to end them."""
    began, examples = time.perf_counter(), 0
    while time.perf_counter() - began < 0.5:
        for batch in epoch():
            examples += len(batch["label"] if isinstance(batch, dict) else batch[1])
    return examples / (time.perf_counter() - began)


def contend(build, pipe):
    torch.set_num_threads(1)
    epoch = build()
    while pipe.recv():
        pipe.send(rate_of(epoch))


def interleaved(builders, rounds):
    """Each round's rate for each contender."""
    context, pipes, processes = multiprocessing.get_context("fork"), {}, []
    for name, build in builders.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=contend, args=(build, theirs)))
        processes[-1].start()
        theirs.close()

    def turn(name):
        pipes[name].send(True)
        return pipes[name].recv()

    results = [{name: turn(name) for name in random.sample(list(pipes), len(pipes))} for _ in range(1 + rounds)]
    for pipe, process in zip(pipes.values(), processes, strict=True):
        pipe.send(False)
        process.join()
    return results[1:]


def verdict(ratios, aim):
    ratio = statistics.median(ratios)
    measured = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return measured if aim is None else f"{measured}, aim {aim}x {'met' if ratio >= aim else 'MISSED'}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=int, default=len(CONTENDERS), metavar="N", help="run the first N contenders")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(WORK)), help="which kinds of work, from 0")
    options = parser.parse_args()
    contenders = dict(list(CONTENDERS.items())[: options.only])

    print(f"{'':38}" + "".join(f"{name:>{max(len(name) + 2, 11)}}" for name in contenders), " Treadle to DataLoader")
    for title, work in (list(WORK.items())[row] for row in options.rows):
        rounds = interleaved({name: functools.partial(each, work) for name, each in contenders.items()}, options.rounds)
        rates = {name: statistics.median(each[name] for each in rounds) for name in contenders}
        cells = "".join(f"{rate:{max(len(name) + 2, 11)},.0f}" for name, rate in rates.items())
        ratios = [each["Treadle"] / each["DataLoader"] for each in rounds]
        print(f"{title:38}{cells}  {verdict(ratios, work.aim)}", flush=True)


if __name__ == "__main__":
    main()
