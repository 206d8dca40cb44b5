"""Speed and memory on a CUDA GPU: python -m benchmarks.gpu [--jobs mlp gpt] [--tiny]

In each round the contenders take turns, in a shuffled order. A ratio is the median of the rounds' ratios. Each job has
a share of --seconds, and makes fewer rounds if that runs out. --tiny measures nothing: it only runs the code, also on
a CPU.
"""

import argparse
import copy
import gc
import importlib.util
import random
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import treadle
from benchmarks.gpu.jobs import JOBS, tiny
from benchmarks.gpu.loops import (
    BY_HAND,
    CONTENDERS,
    GRAPHS,
    HAND_MADE,
    LIGHTNING,
    LIMIT,
    RESEEDED,
    RESIDENT,
    TREADLE,
    Run,
    Stopwatch,
)
from treadle.data.workers.machine import usable_cores


class Result(NamedTuple):
    rate: float  # examples a second
    allocated: float  # MiB at the peak, in tensors
    reserved: float  # the same with torch's cache, and with the pools of graphs


def comparisons(name):
    """Whose figure is set against whose, which figure, and the aim for their ratio."""
    yield TREADLE, BY_HAND, "rate", 1.5 if name == "photos" else 1
    yield TREADLE, LIMIT, "rate", 0.97 if name == "resnet50" else None
    yield TREADLE, LIGHTNING, "rate", None
    yield RESIDENT, LIMIT, "rate", None
    yield GRAPHS, TREADLE, "rate", 1
    if name != "photos":  # whose data cannot be resident
        yield GRAPHS, LIMIT, "rate", 2 if name in ("mlp", "cnn") else 1
        yield GRAPHS, HAND_MADE, "rate", 0.85 if name in ("mlp", "cnn") else None
    yield RESEEDED, LIMIT, "rate", 0.95
    yield TREADLE, BY_HAND, "allocated", 1.03


class Contest:
    """The contenders on one job."""

    def __init__(self, name, job, device, folder):
        self.name, self.job, self.device = name, job, device
        treadle.seed(0)
        self.model, self.data = job.model(), job.data(job.batches * job.batch_size, folder)
        left_out = {"lstm": [], "photos": [RESEEDED, RESIDENT, HAND_MADE]}.get(name, [RESEEDED])
        self.workers = {contender: 0 for contender in CONTENDERS if contender not in left_out}
        self.notes, self.has_failed = {}, False  # the notes are an ordered set
        if importlib.util.find_spec("lightning") is None:
            self._leave_out(LIGHTNING, "skipped, as it is not installed")
        if device.type != "cuda" and HAND_MADE in self.workers:
            self._leave_out(HAND_MADE, "skipped, as it needs CUDA")

    def tune(self, most):
        """Give each loader no workers or `most`, whichever is faster. Photos get `most` with every loader."""
        self.measure(LIMIT, 0)  # so that cuDNN has chosen its kernels
        for contender in (BY_HAND, TREADLE):
            if self.name == "photos":
                self.workers[contender] = most
            elif all(results := [self.measure(contender, workers) for workers in (0, most)]):
                self.workers[contender] = most if results[1].rate > results[0].rate else 0
        if LIGHTNING in self.workers:
            self.workers[LIGHTNING] = self.workers.get(BY_HAND, most)
        if self.name == "photos":
            self.workers[GRAPHS] = most

    def play_round(self):
        order = random.SystemRandom().sample(list(self.workers), len(self.workers))
        return {contender: self.measure(contender, self.workers[contender]) for contender in order}

    def measure(self, contender, workers):
        """None if the contender fails. The others go on, since time on a GPU may be short."""
        before = self._start_counting_memory()
        model, watch = copy.deepcopy(self.model).to(self.device), Stopwatch(self.job, self.device)
        try:
            with warnings.catch_warnings(record=True) as heard:
                warnings.simplefilter("always", treadle.TreadleWarning)
                warnings.filterwarnings("ignore", r"\[data-wait\]")
                CONTENDERS[contender](Run(self.job, model, self.data, self.device, workers, watch))
            peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
            last, start = ([*each.parameters()][-1].detach().cpu() for each in (model, self.model))
            assert watch.rate is not None, "it ended too soon"
            assert last.isfinite().all(), "its weights are not finite"
            assert not last.equal(start), "it did not train"
        except Exception:
            traceback.print_exc()
            self.has_failed = True
            return self._leave_out(contender, "FAILED")
        self.notes |= {
            f"{contender}: {each.message}": None for each in heard if each.category is treadle.TreadleWarning
        }
        return Result(watch.rate, *((peak - was) / 2**20 for peak, was in zip(peaks, before, strict=True)))

    def _start_counting_memory(self):
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def _leave_out(self, contender, why):
        self.workers.pop(contender, None)
        self.notes[f"{contender}: {why}"] = None

    def report(self, rounds):
        title = f"{self.name}: batch {self.job.batch_size}, {self.job.precision}, rounds {len(rounds)}"
        print(f"\n{title:40}{'workers':>8}{'examples/s':>12}{'MiB allocated':>15}{'reserved':>10}")
        for contender, workers in self.workers.items():
            rate, allocated, reserved = map(statistics.median, zip(*(each[contender] for each in rounds), strict=True))
            print(f"{contender:40}{workers:8}{rate:12,.0f}{allocated:15,.0f}{reserved:10,.0f}")
        for ours, theirs, figure, aim in comparisons(self.name):
            if {ours, theirs} <= set(self.workers) and (figure == "rate" or self.device.type == "cuda"):
                ratios = [getattr(each[ours], figure) / getattr(each[theirs], figure) for each in rounds]
                print(f"  {ours} / {theirs}: {verdict(ratios, aim, is_memory=figure != 'rate')}")
        print(*(f"  {note}\n" for note in self.notes), sep="", end="", flush=True)


def verdict(ratios, aim, is_memory):
    ratio = statistics.median(ratios)
    measured = f"{ratio:.2f}x the {'memory' if is_memory else 'rate'} ({min(ratios):.2f} to {max(ratios):.2f})"
    if aim is None:
        return measured
    return f"{measured}, aim {aim}x {'met' if (ratio <= aim if is_memory else ratio >= aim) else 'MISSED'}"


def run_job(name, options, device, deadline):
    """Returns whether no contender failed."""
    job = tiny(JOBS[name]) if options.tiny else JOBS[name]
    if importlib.util.find_spec(job.needs) is None:
        print(f"\n{name}: skipped, as {job.needs} is not installed")
        return True
    with tempfile.TemporaryDirectory() as folder:
        contest, rounds = Contest(name, job, device, Path(folder)), []
        if not options.tiny or name == options.jobs[0]:
            contest.tune(1 if options.tiny else int(min(max(usable_cores() - 2, 1), 12)))
        for _ in range(1 if options.tiny else options.rounds):
            began = time.monotonic()
            rounds.append(contest.play_round())
            if 2 * time.monotonic() - began > deadline:  # another round would end after it
                break
    contest.report(rounds)
    return not contest.has_failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=5, help="the most for a job")
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.tiny):
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU. Give --tiny to run the code without one.")
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}")
    if options.tiny:
        print("With --tiny, the figures mean nothing.")
        torch.set_num_threads(1)
    end, have_run = time.monotonic() + options.seconds, []
    for number, name in enumerate(options.jobs):
        share = (end - time.monotonic()) / (len(options.jobs) - number)
        have_run.append(run_job(name, options, device, time.monotonic() + share))
    sys.exit(not all(have_run))


if __name__ == "__main__":
    main()
