"""What must not grow: memory with steps, resume time with position, import time. python -m benchmarks.scale"""

import compileall
import contextlib
import io
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import treadle
from treadle.recipes import demo
from treadle.training.recipe import build_job

EXAMPLES, BATCH_SIZE = 800_000, 8  # an epoch of 100,000 steps, so that a replay would show
EARLY, LATE = 10_000, 99_990
REPEATS = 9


class Probe:
    """Notes the memory in use at some steps, and stops at others."""

    def __init__(self, stops):
        self.stops, self.memory = stops, {}

    def on_step(self, trainer, record):
        if record["step"] in (EARLY, 100_000):
            self.memory[record["step"]] = psutil.Process().memory_info().rss / 2**20
        if record["step"] in self.stops:
            trainer.stop()


def fit(run_dir, *stops):
    """The probe of one call of `fit`, and the seconds that the call took."""
    treadle.seed(0)
    model, probe = nn.Linear(4, 2), Probe(stops)
    data = treadle.data.Arrays(torch.randn(EXAMPLES, 4), torch.randint(2, (EXAMPLES,)))
    trainer = treadle.Trainer(
        model, torch.optim.AdamW(model.parameters(), fused=True), nn.CrossEntropyLoss(), device="cpu", callbacks=[probe]
    )
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(
            treadle.Loader(data, BATCH_SIZE, shuffle=True), epochs=2, steps=100_000, run_dir=run_dir, save_every=5000
        )
    return probe, time.perf_counter() - began


def memory(folder):
    used = fit(folder / "whole")[0].memory
    print(f"Memory: {used[EARLY]:.1f} MiB at step {EARLY:,}, {used[100_000]:.1f} MiB at step 100,000")


def resume_time(folder):
    seconds = {10: [], LATE: []}
    for step in seconds:
        fit(folder / str(step), step)
    for repeat in range(REPEATS):
        for step, times in seconds.items():
            times.append(fit(shutil.copytree(folder / str(step), folder / f"{step}-{repeat}"), step + 1)[1])
    ratio = statistics.median(late / early for early, late in zip(*seconds.values(), strict=True))
    early, late = (1000 * statistics.median(times) for times in seconds.values())
    print(f"Resume, one step and a save: {early:.0f} ms from step 10, {late:.0f} ms from step {LATE:,} ({ratio:.2f}x)")


def long_history(folder):
    """Epochs of one batch, each with a validation and a row in the history."""

    def seconds(run_dir, epochs):
        treadle.seed(0)
        model, batches = nn.Linear(4, 2), [(torch.randn(8, 4), torch.randint(2, (8,)))]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        trainer = treadle.Trainer(model, optimizer, nn.CrossEntropyLoss(), device="cpu", progress=False)
        began = time.perf_counter()
        trainer.fit(batches, batches, epochs=epochs, run_dir=run_dir)
        return time.perf_counter() - began

    timed = 300  # epochs
    times = {1000 - timed: [], 10_000: []}
    for rows in times:
        seconds(folder / f"rows-{rows}", rows)
    for repeat in range(3):
        for rows, each in times.items():
            copy = shutil.copytree(folder / f"rows-{rows}", folder / f"rows-{rows}-{repeat}")
            each.append(seconds(copy, rows + timed) / timed)
    short, long = (1000 * statistics.median(each) for each in times.values())
    print(
        f"An epoch with a run_dir: {short:.1f} ms up to row 1,000, {long:.1f} ms from row 10,000 ({long / short:.2f}x)"
    )


def determinism():
    """The demo's network, taking turns with and without deterministic kernels."""

    def seconds(deterministic):
        job = build_job(demo(), {"epochs": 2}, 0, deterministic=deterministic)
        with contextlib.redirect_stdout(io.StringIO()):
            return 1 / statistics.fmean(job.fit()["examples_per_s"])

    ratios = [seconds(True) / seconds(False) for _ in range(REPEATS + 1)][1:]
    print(f"deterministic=True takes {statistics.median(ratios):.2f}x as long ({min(ratios):.2f} to {max(ratios):.2f})")


def import_time():
    """Of a copy of the package: as pip installs it, with bytecode, and as source that is compiled each time."""
    code = "import time, torch; t = time.perf_counter(); import treadle; print(time.perf_counter() - t)"
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(Path(treadle.__file__).parent, Path(folder, "treadle"), ignore=shutil.ignore_patterns("*.pyc"))

        def seconds():
            runs = (subprocess.check_output([sys.executable, "-Bc", code], cwd=folder) for _ in range(REPEATS))
            return statistics.median(map(float, runs))

        source = seconds()
        compileall.compile_dir(folder, quiet=1)
        print(f"import treadle, after torch: {seconds():.3f} s (aim: under 0.15 s); without bytecode {source:.3f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        memory(Path(scratch))
        resume_time(Path(scratch))
        long_history(Path(scratch))
    determinism()
    import_time()
