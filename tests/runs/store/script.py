"""Trains a run at a URL, on one rank or several, for tests to signal: python -m tests.runs.store.script URL"""

import os
import sys
import threading

import torch
import torch.distributed as dist

import treadle
from tests.helpers import Hooks, noisy_job
from tests.runs.script import pause
from treadle.runs.store.client import Store


def job(*callbacks):
    return noisy_job(workers=2, size=40, save_every=2, trainer={"callbacks": callbacks})


def tell_of_imports(event, arguments):
    """A worker that is forked during another thread's import inherits that module's lock."""
    if event == "import" and threading.current_thread().name in ("treadle-upload", "fsspecIO"):
        print("imported in the background:", arguments[0], flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if treadle.rank() > 0:
        Store.__init__ = None  # so that this rank fails if it talks to the store
    watch = Hooks(
        on_start=lambda *_: sys.addaudithook(tell_of_imports),
        on_step=lambda trainer, record: record["step"] == 13 and treadle.rank() == 0 and pause(),
    )
    job(watch).fit(run_dir=sys.argv[1])
