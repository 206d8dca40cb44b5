"""Trains a run at a URL, on one rank or several, for tests to signal: python -m tests.runs.store.script URL"""

import contextlib
import os
import shutil
import sys
import threading

import torch
import torch.distributed as dist

import treadle
from tests.distributed import sharded_saves
from tests.helpers import Hooks, assert_equal, noisy_job, stop_at
from tests.runs.script import pause
from treadle.runs.store.client import Store


def job(*callbacks):
    return noisy_job(workers=2, size=40, save_every=2, trainer={"callbacks": callbacks})


def tell_of_imports(event, arguments):
    """A worker that is forked during another thread's import inherits that module's lock."""
    if event == "import" and threading.current_thread().name in ("treadle-upload", "fsspecIO"):
        print("imported in the background:", arguments[0], flush=True)


def resume_and_fork_shards(url):
    """It shares a launch with the test of SIGTERM, as starting ranks takes longer than either."""
    expected = sharded_saves.fitted(sharded_saves.job())
    sharded_saves.job(stop_at(5)).fit(run_dir=url, save_sharded=True, keep_every=2)
    with sharded_saves.on_first_rank() as is_first:
        if is_first:
            shutil.rmtree(os.environ["TREADLE_CACHE"])
    assert_equal(sharded_saves.fitted(sharded_saves.job(), run_dir=url, save_sharded=True), expected)
    assert_equal(sharded_saves.fitted(sharded_saves.job(), start_from=treadle.Fork(url, 2)), expected)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    if treadle.rank() > 0:
        Store.__init__ = None  # so that this rank fails if it talks to the store
    if treadle.ranks() > 1:
        with contextlib.redirect_stdout(sys.stderr):
            resume_and_fork_shards(f"{sys.argv[1]}-sharded")
    watch = Hooks(
        on_start=lambda *_: sys.addaudithook(tell_of_imports),
        on_step=lambda trainer, record: record["step"] == 13 and treadle.rank() == 0 and pause(),
    )
    job(watch).fit(run_dir=sys.argv[1])
