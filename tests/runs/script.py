"""A training script for tests to signal and kill: python -m tests.runs.script MODE [ARGUMENT]"""

import itertools
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from tests.helpers import Augmented, Hooks, noisy_job

torch.set_num_threads(1)


def pause():
    """Tell the test where the run is, and wait for it to act."""
    print("paused", flush=True)
    sys.stdin.readline()


def job_with(loader, **options):
    job = noisy_job(workers=0 if loader == "none" else 2, size=40, **options)
    job.valid.num_workers = job.train.num_workers
    if loader == "stock":
        job.train = DataLoader(Augmented(40), 4, shuffle=True, num_workers=2, multiprocessing_context="fork")
    return job


def pause_in(where, loader):
    """Pause within a forward pass: that of step 13, or the second of the second validation."""
    job, calls = job_with(loader), {True: itertools.count(1), False: itertools.count(1)}
    target = (True, 13) if where == "training" else (False, 5)

    def hook(model, _):
        if (model.training, next(calls[model.training])) == target:
            pause()

    job.trainer.model.register_forward_pre_hook(hook)
    job.fit(run_dir="run")


def hang():
    def on_step(_, record):
        if record["step"] == 13:
            treadles = signal.getsignal(signal.SIGINT)
            signal.signal(signal.SIGINT, lambda *arguments: treadles(*arguments) or os.write(1, b"heard\n"))
            print("paused", flush=True)
            time.sleep(600)

    job_with("workers", trainer={"callbacks": [Hooks(on_step=on_step)]}).fit(run_dir="run")


def own_handler():
    signal.signal(signal.SIGTERM, lambda *_: print("requeued", Path("run/checkpoints/step-00000013.pt").exists()))
    pause_in("training", "none")


def kill_at_each_write():
    """In `run<k>`, a process is killed just before its k-th call into a file or the file system."""
    noisy_job().fit(run_dir="reference")
    for moment in itertools.count():
        if (child := os.fork()) == 0:
            job, calls = noisy_job(), itertools.count()

            def watch(frame, event, function, moment=moment, calls=calls):
                names = ("write", "fsync", "replace", "unlink", "truncate", "mkdir")
                if event == "c_call" and function.__name__ in names and type(function.__self__) is not str:  # noqa: SIM102
                    if next(calls) == moment:
                        os.kill(os.getpid(), signal.SIGKILL)

            sys.setprofile(watch)
            threading.setprofile(watch)
            job.fit(run_dir=f"run{moment}")
            os._exit(0)
        if not os.WIFSIGNALED(os.waitpid(child, 0)[1]):
            return


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
