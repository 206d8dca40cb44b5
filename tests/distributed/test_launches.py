"""Other ways to start, and to end."""

import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.distributed import scenarios
from tests.distributed.launching import TORCHRUN, ended, free_port, started, torchrun
from tests.distributed.scenarios import fitted, job
from tests.helpers import assert_close, assert_equal, checkpoints, log_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


def result(name, rank=0):
    return torch.load(f"{name}/rank-{rank}.pt", weights_only=False)


@pytest.mark.slow
def test_three_ranks_on_two_nodes():
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        started(
            [*TORCHRUN, *meeting, f"--node-rank={node}", f"--nproc-per-node={count}", "-m", scenarios.__name__, "three"]
        )
        for node, count in enumerate([2, 1])
    ]
    for status, _, errors in list(map(ended, nodes)):
        assert status == 0, errors[-5000:]
    first = result("three")
    for rank in (1, 2):
        assert_equal(result("three", rank), first)
    assert_close(first, scenarios.three())
    assert_equal(first["resumed"], first["whole"])


@pytest.mark.slow
def test_a_killed_rank_costs_only_the_steps_since_the_last_save():
    status, _, errors = torchrun(2, "killed", options=["--max-restarts=1"])
    assert status == 0, errors[-5000:]
    assert result("killed")["first step"] == 7
    assert_close(result("killed")["outcome"], fitted(job()))


@pytest.mark.slow
def test_a_failure_while_the_others_wait_inside_the_model_ends_them_too():
    status, _, errors = torchrun(2, "failing_inside_a_sharded_model")
    assert (status != 0, "Crash: planted" in errors, "Timeout (" in errors) == (True, True, False)  # the watchdog's


RECIPE = """
import os, signal, time
from tests.helpers import Hooks
from tests.distributed.scenarios import job

def wait_for_the_signal(_, record):
    if record["step"] == 4 and not os.path.exists("signalled"):
        heard, treadles = [], signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *arguments: heard.append(treadles(*arguments)))
        open(f"waiting-{os.environ['RANK']}", "w").close()
        while not heard:
            time.sleep(0.01)

def build():
    return job(progress=True, callbacks=[Hooks(on_step=wait_for_the_signal)])
"""


@pytest.mark.slow
def test_the_command_starts_ranks_and_a_signal_to_it_saves():
    Path("recipe.py").write_text(RECIPE)
    command = [sys.executable, "-m", "treadle", "train", "recipe.py", "--ranks", "2"]
    process = started(command)
    assert "step  3/12" in process.stdout.readline()
    while len(list(Path().glob("waiting-*"))) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    status, output, errors = ended(process)
    assert (status, output.count("Interrupted at step"), "Traceback" in errors) == (143, 1, False), errors
    assert int(checkpoints("runs/recipe")[-1].stem[5:]) == 4
    Path("signalled").touch()
    assert ended(started(command))[0] == 0
    job().fit(run_dir="reference")
    assert_close(log_of("runs/recipe"), log_of("reference"))
