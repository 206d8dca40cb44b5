"""How `treadle predict` grows with its input: python -m benchmarks.predict

Times are of the command inside one process, so that importing torch does not flatter the ratio.
"""

import contextlib
import io
import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from treadle.cli.main import main

ROWS, IMAGES, SIDE, CLASSES = 20_000, 500, 64, 200


def treadle(command):
    """Run a command quietly, and return its seconds."""
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(command.split()) == 0
    return time.perf_counter() - began


def write_table(path, rows):
    values = np.random.default_rng(rows).normal(size=(rows, 10)).round(3).tolist()
    lines = (",".join([*map(str, row), "ab"[row[0] > 0], "xy"[row[1] > 0]]) for row in values)
    Path(path).write_text("\n".join([",".join([*"ABCDEFGHIJ", "group", "kind"]), *lines]))


def write_images(folder, count):
    """Links to one photo, which is decoded anew for each."""
    for number in range(count):
        file = Path(folder, str(number % CLASSES), f"{number}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        os.link("photo.jpg", file)


def peak_memory(command):
    """The most memory that this process holds during a command, in MiB."""
    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    treadle(command)
    done.set()
    watcher.join()
    return peak / 2**20


def rows():
    for name, count in {"train.csv": 500, "few.csv": ROWS, "many.csv": 10 * ROWS}.items():
        write_table(name, count)
    treadle("new table --table train.csv --target kind")
    treadle("train table.py --epochs 1")
    rounds = [[treadle(f"predict table.py {name}.csv --out out.csv") for name in ("few", "many")] for _ in range(4)][1:]
    ratio = statistics.median(many / few for few, many in rounds)
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"{ROWS:,} rows: {few:.2f} s. {10 * ROWS:,} rows: {many:.2f} s")
    print(f"  {ratio:.1f}x, aim 12x at most: {'met' if ratio <= 12 else 'MISSED'}")


def images():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)).save("photo.jpg")
    for name, count in {"train": 5 * CLASSES, "few": IMAGES, "many": 10 * IMAGES}.items():
        write_images(name, count)
    treadle("new photos --images train")
    treadle("train photos.py --epochs 1")
    # Without workers, whose number would follow the length of the job.
    Path("photos.py").write_text(Path("photos.py").read_text().replace('num_workers="auto"', "num_workers=0"))
    _, few, many = (peak_memory(f"predict photos.py {name} --out out.csv") for name in ("few", "few", "many"))
    print(f"{IMAGES:,} images: {few:.0f} MiB at most. {10 * IMAGES:,} images: {many:.0f} MiB")
    print(f"  {many - few:.0f} MiB more, where the further images' pixels take {9 * IMAGES * 3 * SIDE**2 / 2**20:.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        images()  # first, while no freed memory can hide growth
        rows()
