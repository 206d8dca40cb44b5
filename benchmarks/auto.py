"""`num_workers="auto"` against each fixed count: python -m benchmarks.auto

Each turn builds a new Loader and reads the same number of examples, so the time that "auto" spends finding its count
is included. The best fixed count is the one with the highest median.
"""

import argparse
import functools
import statistics

import treadle
from benchmarks import workloads
from benchmarks.loaders import interleaved, verdict

WORK = {
    "Cheap": (workloads.Cheap, 300_000, (0, 1, 2)),
    "CPU-bound": (workloads.Computing, 16_000, (0, 1, 2, 4)),
    "I/O-bound": (workloads.Waiting, 256_000, (32, 64, 128, 256)),
}


def new_loaders(kind, examples, workers):
    dataset = kind(examples=examples)
    return lambda: treadle.Loader(dataset, 32, shuffle=True, num_workers=workers)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(WORK)), help="which kinds of work, from 0")
    options = parser.parse_args()
    for title, (kind, examples, counts) in (list(WORK.items())[row] for row in options.rows):
        builders = {count: functools.partial(new_loaders, kind, examples, count) for count in ("auto", *counts)}
        rounds = interleaved(builders, options.rounds)
        rates = {count: statistics.median(each[count] for each in rounds) for count in builders}
        best = max(counts, key=rates.get)
        print(f"{title}:", ", ".join(f"{count}: {rate:,.0f}/s" for count, rate in rates.items()))
        print(f"  auto to {best} workers: {verdict([each['auto'] / each[best] for each in rounds], 0.85)}", flush=True)


if __name__ == "__main__":
    main()
