"""What loading costs apart from the examples, and what must stay bounded: python -m benchmarks.bounds"""

import os
import statistics
import time
import tracemalloc

import psutil
import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle
from benchmarks.workloads import Cheap, LargeImages

EXAMPLES = 50_000_000


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def first_batch():
    def first():
        return next(iter(treadle.Loader(range(EXAMPLES), 256, shuffle=True)))

    pairs = [(seconds(first), seconds(lambda: torch.randperm(EXAMPLES))) for _ in range(5)]
    ours, ratio = statistics.median(a for a, _ in pairs), statistics.median(a / b for a, b in pairs)
    tracemalloc.start()  # which sees NumPy's memory
    first()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"First batch of {EXAMPLES:,}: {ours:.2f} s, {ratio:.2f}x torch.randperm, {peak / EXAMPLES:.3f} bytes each")


def overhead():
    """What seeding each batch, and restoring the caller's generators, adds on a trivial dataset without workers."""
    dataset = Cheap(examples=12_800)
    loaders = [kind(dataset, 64, shuffle=True) for kind in (treadle.Loader, DataLoader)]
    rounds = [[seconds_a_batch(loader) * 1e3 for loader in loaders] for _ in range(22)][1:]
    extra = statistics.median(ours - theirs for ours, theirs in rounds)
    stock = statistics.median(theirs for _, theirs in rounds)
    verdict = "met" if extra <= 0.2 else "MISSED"
    print(f"Without workers: {extra:.3f} ms a batch more than DataLoader's {stock:.3f} ms, aim 0.2 ms {verdict}")


def buffer_reuse():
    """Large batches from a tensor, in the Loader's reused memory and in the fresh memory of `index_select`."""
    images = torch.rand(640, 3, 224, 224)
    loader = treadle.Loader(TensorDataset(images), 64, shuffle=True)

    def fresh():
        return seconds_a_batch(images.index_select(0, rows) for rows in torch.randperm(640).split(64))

    ratio = statistics.median(fresh() / seconds_a_batch(loader) for _ in range(5))
    print(f"Batches of 64 large images: {ratio:.1f}x as fast in reused memory as with index_select")


def seconds_a_batch(batches):
    began = time.process_time()
    count = sum(1 for _ in batches)
    return (time.process_time() - began) / count


def hand_over():
    """Batches of one number with no collation, so that only the handling of tasks and answers is left."""
    loaders = [
        kind(range(10_000), None, num_workers=2, persistent_workers=True) for kind in (treadle.Loader, DataLoader)
    ]
    rounds = [[seconds(lambda each=loader: sum(each)) / len(loader) for loader in loaders] for _ in range(6)][1:]
    ours, theirs = (statistics.median(column) * 1e6 for column in zip(*rounds, strict=True))
    print(f"Handing over a batch without tensors: {ours:.0f} us, and {theirs:.0f} us with DataLoader")
    loaders[0].close()


def over_epochs(persistent):
    def held():
        slots = [part.size for part in process.memory_maps(grouped=False) if "memfd:treadle" in part.path]
        return sum(slots) / 2**20, process.num_fds()

    process, peaks = psutil.Process(), []
    with treadle.Loader(LargeImages(examples=640), 64, True, num_workers=2, persistent_workers=persistent) as loader:
        for _ in range(100):
            peaks += [held() for number, _ in enumerate(loader) if number == 8]
    for name, part in (("1 to 10", peaks[:10]), ("91 to 100", peaks[90:])):
        memory, descriptors = map(max, zip(*part, strict=True))
        print(f"Epochs {name}, persistent={persistent}: at most {memory:.0f} MiB shared, {descriptors} descriptors")


if __name__ == "__main__":
    torch.set_num_threads(1)
    first_batch()
    overhead()
    buffer_reuse()
    hand_over()
    if hasattr(os, "memfd_create"):
        over_epochs(persistent=False)
        over_epochs(persistent=True)
