"""Writes what is missing from `tests/fixtures/released`. What is there is never made again.

Run it with a checkout of commit 64fd88f, the first release, as the source:

    PYTHONPATH=<checkout>/src python -m tests.released.record
"""

import contextlib
import json
import shutil
import tempfile

import torch

import treadle
from tests.released import interface, jobs
from tests.released.compatible import plain
from tests.released.jobs import FIXTURES

NOT_STATE = shutil.ignore_patterns("*.html", "*lock*", ".*")


def as_text(value, depth):
    """JSON with a line for each item down to `depth`, so that it is short and can still be read."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, list):
        return "[\n" + ",\n".join(as_text(each, 0) for each in value) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {as_text(each, depth - 1)}" for key, each in value.items()) + "\n}"


def write(name, make, *arguments, depth=3):
    path = FIXTURES / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            path.write_bytes(f"{as_text(make(*arguments), depth)}\n".encode())


def stop_and_resume(name):
    jobs.fit(name, stop=True, run_dir="run")
    shutil.copytree("run", FIXTURES / "runs" / name, ignore=NOT_STATE)
    return plain(jobs.fit(name, run_dir="run"))


def main():
    torch.set_num_threads(1)
    write("names", interface.names, depth=1)
    write("flags", lambda: {command: interface.flags(command) for command in interface.COMMANDS}, depth=1)
    if not (FIXTURES / "pack").exists():
        with tempfile.TemporaryDirectory() as scratch:
            treadle.data.pack(jobs.arrays(), f"{scratch}/pack", num_workers=0, progress=False)
            shutil.copytree(f"{scratch}/pack", FIXTURES / "pack")
    for name in jobs.LOADERS:
        write(f"from_scratch/{name}", lambda name: plain(jobs.fit(name)), name)
        write(f"resumed/{name}", stop_and_resume, name)
    for name in jobs.SECOND_FITS:
        write(f"second_fit/{name}", lambda name: plain(jobs.fit_twice(name)), name)
    for name in jobs.LONE_LOADERS:
        write(f"loader/{name}", jobs.read, name, depth=2)


if __name__ == "__main__":
    main()
