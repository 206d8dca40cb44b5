"""A Mix's rate against its sources', and how long it takes to resume: python -m benchmarks.mix

Two sources are mixed 70 to 30. Their own rate is that of a shuffling Loader on each, for as many examples of each.
"""

import gzip
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from treadle import Loader
from treadle.data import Arrays, Mix, Stream

WEIGHTS = {"web": 0.7, "code": 0.3}
ROUNDS, BATCH = 5, 64


class Windows:
    """A language model's examples: windows of a long array of tokens."""

    def __init__(self, length):
        self.tokens = np.random.randint(50_000, size=256 * length + 1, dtype=np.uint16)

    def __len__(self):
        return len(self.tokens) // 256

    def __getitem__(self, row):
        window = torch.from_numpy(self.tokens[256 * row : 256 * row + 257].astype(np.int64))
        return window[:-1], window[1:]


def lines(path):
    with gzip.open(path, "rt") as file:
        yield from file


def tokenized(line):
    return torch.tensor(json.loads(line)["tokens"])


def stream(folder, length):
    folder = Path(tempfile.mkdtemp(dir=folder))
    rows = np.random.randint(50_000, size=(length // 4, 128)).tolist()
    shard = gzip.compress("".join(json.dumps({"tokens": row}) + "\n" for row in rows).encode(), 1)
    for number in range(4):
        (folder / f"{number}.jsonl.gz").write_bytes(shard)
    return Stream(folder.iterdir(), lines, shuffle=True, transform=tokenized)


def seconds_for(dataset, workers):
    loader = Loader(dataset, BATCH, shuffle=not isinstance(dataset, Stream), num_workers=workers)
    began = time.perf_counter()
    for _ in loader:
        pass
    return time.perf_counter() - began


def compare(name, make, size, workers=0):
    sources = {source: make(round(size * weight)) for source, weight in WEIGHTS.items()}
    mix = Mix(sources, WEIGHTS, size)
    alone, mixed = [], []
    for _ in range(ROUNDS):
        alone.append(sum(seconds_for(source, workers) for source in sources.values()))
        mixed.append(seconds_for(mix, workers))
    ratios = [theirs / ours for theirs, ours in zip(alone, mixed, strict=True)]
    rates = f"{size / statistics.median(mixed):,.0f} examples/s against {size / statistics.median(alone):,.0f}"
    print(f"{name}: {rates}\n  {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), aim 0.8x")


def seconds_to_resume(example):
    """From building the Mix to its first batch. Its sources are numbers, so that nothing but the seek is timed."""
    began = time.perf_counter()
    stages = [(0, WEIGHTS), (500_000_000, {"web": 0.5, "code": 0.5})]
    loader = Loader(Mix({"web": range(300_000_000), "code": range(50_000)}, stages, size=2 * 10**9), 100)
    loader.load_state_dict(loader.state_dict() | {"batch": example // 100})
    next(iter(loader))
    return time.perf_counter() - began


def main(folder):
    torch.set_num_threads(1)
    compare("Windows of tokens", Windows, 40_000)
    compare("Windows of tokens, 2 workers", Windows, 40_000, workers=2)
    compare("Streams of JSON lines", lambda length: stream(folder, length), 10_000)
    compare("Streams of JSON lines, 2 workers", lambda length: stream(folder, length), 10_000, workers=2)
    compare("Arrays of 1,024 tokens", lambda length: Arrays(torch.randint(50_000, (length, 1024))), 40_000)
    compare("Arrays of 16 numbers", lambda length: Arrays(torch.rand(length, 16), torch.rand(length)), 400_000)
    times = list(map(seconds_to_resume, itertools.islice(itertools.cycle([10**3, 10**9]), 40)))
    early, late = (1000 * statistics.median(each) for each in (times[::2], times[1::2]))
    print(f"Resuming: {early:.1f} ms at example one thousand, and {late:.1f} ms at one billion")
    print(f"  {late / early:.2f}x, aim 1x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
