"""Reading photos, packs and tables against the usual ways, and at ten times the size: python -m benchmarks.files

The photos are 500x375 JPEGs, cut from the two that come with scikit-learn. All files are in the page cache.
"""

import functools
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.csv
import torch
from PIL import Image
from torch.utils.data import DataLoader

import treadle
from benchmarks.bounds import seconds
from benchmarks.loaders import interleaved, verdict
from treadle.data import ImageFolder, Lines, Packed, Table, pack

PHOTOS, SIDE, BATCH_SIZE, ROUNDS = 3200, 160, 64, 5


class UsualDataset:
    def __init__(self, root):
        self.paths = sorted(root.glob("*/*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            resized = image.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(resized)).permute(2, 0, 1), int(self.paths[index].parent.name)


def write_photos(root, count, shape=(500, 375)):
    from sklearn.datasets import load_sample_images

    sources = [Image.fromarray(image) for image in load_sample_images().images]
    for number in range(count):
        (folder := root / str(number % 10)).mkdir(parents=True, exist_ok=True)
        left, top = random.randrange(140), random.randrange(52)
        random.choice(sources).crop((left, top, left + shape[0], top + shape[1])).save(
            folder / f"{number}.jpg", quality=90
        )
    return root


def loading(kind, make, workers):
    return functools.partial(iter, kind(make(), BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0))


def copying(path):
    """The same bytes from ordinary memory, in order, into one buffer."""
    source = np.load(next(path.glob("0-*.npy")))
    buffer = source[:BATCH_SIZE].copy()
    return lambda: ((np.copyto(buffer, batch), buffer) for batch in source.reshape(-1, *buffer.shape))


def photos(folder):
    root = write_photos(folder / "photos", PHOTOS)
    packed = pack(ImageFolder(root, size=SIDE), folder / "photos.pack", progress=False).path
    for workers in (0, 2):
        builders = {
            "usual": functools.partial(loading, DataLoader, lambda: UsualDataset(root), workers),
            "ImageFolder": functools.partial(loading, treadle.Loader, lambda: ImageFolder(root, size=SIDE), workers),
            "Packed": functools.partial(loading, treadle.Loader, lambda: Packed(packed), workers),
            "copy": functools.partial(copying, packed),
        }
        rounds = interleaved(builders, ROUNDS)
        print(
            f"{workers} workers:", ", ".join(f"{k} {statistics.median(r[k] for r in rounds):,.0f}/s" for k in builders)
        )
        for ours, theirs, aim in (("ImageFolder", "usual", 1.7), ("Packed", "usual", 100), ("Packed", "copy", 0.6)):
            print(f"  {ours} to {theirs}: {verdict([each[ours] / each[theirs] for each in rounds], aim)}", flush=True)


def write_table(path, rows):
    """Eight columns of fractions, two of whole numbers, one of five categories, and a class."""
    draw = np.random.default_rng(0)
    columns = {f"x{k}": draw.normal(size=rows).round(5) for k in range(8)}
    columns |= {f"n{k}": draw.integers(1000, size=rows) for k in range(2)}
    columns |= {
        "colour": draw.choice(["red", "green", "blue", "black", "white"], rows),
        "kind": draw.choice(["a", "b"], rows),
    }
    pyarrow.csv.write_csv(pyarrow.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return path


def table(folder):
    path = write_table(folder / "table.csv", 1_000_000)
    pairs = [(seconds(lambda: Table(path, "kind")), seconds(lambda: pyarrow.csv.read_csv(path))) for _ in range(12)][1:]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    ratios = [a / b for a, b in pairs]
    spread = f"{statistics.median(ratios):.2f}x its time ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"A million rows: Table {ours:.2f} s, pyarrow {theirs:.2f} s: {spread}, aim 3x at most", flush=True)


def wide(folder):
    """Reading a file with like=, at 500 and 5,000 columns."""
    readers = []
    for width in (500, 5000):
        columns = {f"x{k}": values for k, values in enumerate(np.random.default_rng(0).normal(size=(width, 20)))}
        pyarrow.csv.write_csv(pyarrow.table(columns), path := folder / f"wide-{width}.csv")
        readers.append(functools.partial(Table, path, like=Table(path)))
    pairs = [[seconds(read) for read in readers] for _ in range(ROUNDS)]
    narrow, broad = map(statistics.median, zip(*pairs, strict=True))
    ratios = [b / a for a, b in pairs]
    spread = f"{statistics.median(ratios):.1f}x the time ({min(ratios):.1f} to {max(ratios):.1f})"
    print(f"like=: 500 columns {narrow:.2f} s, 5,000 columns {broad:.2f} s: {spread}, aim 12x at most", flush=True)


def write_lines(path, count):
    path.write_text(
        "".join(f"Line {number} of some text, which is about as long as a sentence.\n" for number in range(count))
    )
    return path


def pack_lines(path):
    return pack(Lines(path, str.encode), path.with_suffix(".pack"), num_workers=0, overwrite=True, progress=False)


def measure(function, path, warm_up, pipe):
    """In a new process: the seconds, and how far the peak of its memory rose."""
    function(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    function(path)
    elapsed = time.perf_counter() - began
    peak = next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    pipe.send((elapsed, max(peak * 1024 - before, 0) / 2**20))


def growth(folder):
    cases = {
        "Table, rows": (functools.partial(Table, target="kind"), write_table, 300_000),
        "Lines, lines": (Lines, write_lines, 500_000),
        "ImageFolder, files": (ImageFolder, functools.partial(write_photos, shape=(8, 8)), 10_000),
        "pack, lines": (pack_lines, write_lines, 50_000),
    }
    context = multiprocessing.get_context("spawn")
    for number, (title, (function, write, size)) in enumerate(cases.items()):
        tiny, *paths = (write(folder / f"{number}-{count}", count) for count in (100, size, 10 * size))
        results = []
        for path in paths * 3:
            ours, theirs = context.Pipe()
            process = context.Process(target=measure, args=(function, path, tiny, theirs))
            process.start()
            theirs.close()
            results.append(ours.recv())
            process.join()
        (t1, m1), (t2, m2) = (np.median(results[k::2], axis=0) for k in (0, 1))
        print(
            f"{title}: {size:,} in {t1:.2f} s and {m1:.0f} MiB; {10 * size:,} in {t2:.2f} s and {m2:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    import sys

    with tempfile.TemporaryDirectory() as scratch:
        for part in sys.argv[1:] or ["photos", "table", "wide", *["growth"] * (sys.platform == "linux")]:
            {"photos": photos, "table": table, "wide": wide, "growth": growth}[part](Path(scratch))
