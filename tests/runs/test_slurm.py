"""The Slurm script of the docs, as it stands there, with stand-ins for Slurm's commands."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.distributed.launching import ENVIRONMENT, free_port
from tests.helpers import ROOT, checkpoints

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")

SCRIPT = re.search(r"```sh\n(#!/bin/bash.*?)```", (ROOT / "docs/clusters.md").read_text("utf-8"), re.DOTALL)[1]
LIMIT = int(re.search(r"limit=(\d+)", SCRIPT)[1])
SCONTROL = 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> asked; fi'


@contextlib.contextmanager
def submitted(torchrun, seconds=0):
    """The job, `seconds` into its time. It is entered once a file named `waiting` exists, or the job has ended."""
    Path("bin").mkdir()
    for name, text in {"srun": 'exec "$@"', "scontrol": SCONTROL, "torchrun": torchrun}.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{text}\n")
        Path("bin", name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_GPUS_ON_NODE": "1", "SLURM_JOB_NODELIST": "node"}
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    env = ENVIRONMENT | slurm | {"PATH": path, "SECONDS": str(seconds), "MASTER_PORT": str(free_port())}
    with subprocess.Popen(["bash", "-c", SCRIPT], env=env, start_new_session=True) as job:
        try:
            wait_for("waiting", job)
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def wait_for(file, job):
    deadline = time.monotonic() + 300
    while job.poll() is None and not Path(file).exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def warn(job):
    """Slurm warns what srun has started. It cancels all of the job's processes, the script too."""
    [step] = psutil.Process(job.pid).children()
    step.send_signal(signal.SIGUSR1)


def was_requeued():
    return Path("asked").exists() and Path("asked").read_text() == "requeue 7\n"


def recording(status):
    """A command that writes run.json, as this attempt would."""
    return f"echo '{json.dumps({'status': status, 'updated': 'now'}, indent=2)}' > runs/large/run.json"


@pytest.fixture
def _after_an_attempt():
    Path("runs/large").mkdir(parents=True)
    Path("runs/large/run.json").write_text(json.dumps({"status": "interrupted", "updated": "earlier"}, indent=2))


@pytest.mark.usefixtures("_after_an_attempt")
@pytest.mark.parametrize(
    ("status", "exit_status", "seconds", "is_requeued"),
    [
        ("stopped", 0, LIMIT, True),
        ("stopped", 0, 0, False),  # by trainer.stop()
        ("finished", 0, LIMIT, False),
        ("stopped early", 0, LIMIT, False),
        ("failed", 1, LIMIT, False),
        ("running", 137, 0, False),  # killed for its memory
        ("interrupted", 1, 0, False),
        (None, 1, 0, False),  # failed before it began
        (None, 1, LIMIT, False),
    ],
)
def test_a_job_that_ends_by_itself_is_requeued_only_at_its_time_limit(status, exit_status, seconds, is_requeued):
    with submitted(f"{recording(status) if status else ''}\nexit {exit_status}", seconds) as job:
        assert (job.wait(), was_requeued()) == (exit_status, is_requeued)


@pytest.mark.usefixtures("_after_an_attempt")
@pytest.mark.parametrize(
    ("signals", "status", "is_requeued"),
    [
        (["USR1"], "interrupted", True),
        (["USR1"], "running", True),  # it hung, and torchrun killed it
        (["USR1"], "finished", False),
        (["USR1"], "failed", False),
        (["USR1"], None, False),  # it never began
        (["TERM"], "interrupted", False),
        (["USR1", "TERM"], "interrupted", False),
    ],
)
def test_a_signalled_job_waits_for_the_save_and_is_requeued_only_after_the_warning(signals, status, is_requeued):
    awaited = "".join(f"trap 'touch {name}' {name}\n" for name in signals) + "touch waiting\n"
    awaited += "".join(f"until [ -e {name} ]; do sleep 0.01; done\n" for name in signals)
    with submitted(f"{awaited}{recording(status) if status else ''}\nexit 1", LIMIT) as job:
        for name in signals:
            warn(job) if name == "USR1" else os.killpg(job.pid, signal.SIGTERM)
            wait_for(name, job)
        assert (job.wait(timeout=300), was_requeued()) == (1, is_requeued)


RECIPE = """
import signal, time
from tests.helpers import Hooks, noisy_job

def wait_for_the_warning(_, record):
    heard, treadles = [], signal.getsignal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, lambda *arguments: heard.append(treadles(*arguments)))
    open("waiting", "w").close()
    while not heard:
        time.sleep(0.01)

def build():
    return noisy_job(trainer={"callbacks": [Hooks(on_step=wait_for_the_warning)]})
"""


@pytest.mark.slow
def test_the_warning_reaches_a_real_run_through_torchrun():
    Path("recipe.py").write_text(RECIPE)
    with submitted(f'exec "{sys.executable}" -m torch.distributed.run --local-addr=127.0.0.1 "$@"', LIMIT) as job:
        warn(job)
        job.wait(timeout=300)
    assert was_requeued()
    assert json.loads(Path("runs/large/run.json").read_text())["status"] == "interrupted"
    assert checkpoints("runs/large")[-1].name == "step-00000001.pt"
