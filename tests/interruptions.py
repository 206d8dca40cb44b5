"""Interrupts examples/pretrain.py on S3 at random moments, and compares its end with that of an undisturbed run.

    python -m tests.interruptions --count 200 --ranks 1 2

Each round trains a base run and then a fork that decays its learning rate. The ranks are real processes, forked from
one that has imported torch, which saves seconds at each start.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

from tests.helpers import ROOT, assert_equal, untimed
from tests.s3 import BUCKET, HOST, Proxy, environment, s3_server
from treadle.cli.main import main as treadle_command
from treadle.runs.checkpoint import read_checkpoint
from treadle.runs.location import location_of

KINDS = ["SIGTERM", "kill -9", "disk wiped", "store down", "upload cut"]
SMALL = "--context 16 --width 16 --layers 1 --batch-size 4 --warmup 5 --validate-every 20 --validate-batches 3"
BASE = "--steps 300 --keep-every 100"
DECAY = "--steps 360 --from-step 200 --skip-batches 3 --restart-schedule --decay 160 --code-share 0.5"
PRELOADED = ["torch._dynamo", "treadle.cli.main", "s3fs", "jinja2", "tests.helpers"]
PATIENCE = 600  # seconds, after which an attempt counts as hung

processes = multiprocessing.get_context("forkserver")


def train(arguments, variables, output, steps):
    """One rank. It tells the test of each step, through the optimizer."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    os.environ.update(variables)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def count(*_):
        steps.value += 1

    register_optimizer_step_post_hook(count)
    sys.exit(treadle_command(["train", str(ROOT / "examples/pretrain.py"), *arguments]))


class Attempt:
    """One launch of the command, on all ranks."""

    def __init__(self, arguments, ranks):
        variables = dict(os.environ)
        if ranks > 1:
            with socket.create_server((HOST, 0)) as free:
                variables |= {"MASTER_ADDR": HOST, "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
        self.steps = [processes.Value("q", 0, lock=False) for _ in range(ranks)]
        self.ranks = []
        for rank, steps in enumerate(self.steps):
            own = variables | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            self.ranks.append(processes.Process(target=train, args=(arguments, own, "output.txt", steps)))
            self.ranks[-1].start()

    @property
    def is_running(self):
        return all(each.is_alive() for each in self.ranks)

    def wait_for(self, condition):
        """Returns whether the attempt is still running once the condition holds."""
        deadline = time.monotonic() + PATIENCE
        while self.is_running and not condition():
            assert time.monotonic() < deadline, "the run hangs"
            time.sleep(0.002)
        return self.is_running

    def wait_for_steps(self, count):
        wanted = self.steps[0].value + count
        return self.wait_for(lambda: self.steps[0].value >= wanted)

    def send(self, number):
        for each in self.ranks:
            if each.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(each.pid, number)

    def statuses(self):
        for each in self.ranks:
            each.join(PATIENCE)
        return {each.exitcode for each in self.ranks}


def interrupt(attempt, kind, proxy, draw):
    """Returns whether the run was still there to be interrupted. It may go on afterwards."""
    is_starting = kind in ("kill -9", "disk wiped") and attempt.steps[0].value == 0 and draw.random() < 0.25
    if not is_starting:
        attempt.wait_for_steps(draw.randint(1, 45))
    time.sleep(draw.random() * (1.0 if is_starting else 0.02))
    if not attempt.is_running:
        return False
    if kind == "SIGTERM":
        attempt.send(signal.SIGTERM)
        assert attempt.statuses() <= {0, 128 + signal.SIGTERM, -signal.SIGTERM}
        return True
    if kind == "store down":
        proxy.down()
        refused = proxy.refused
        attempt.wait_for(lambda: proxy.refused > refused)
    elif kind == "upload cut":
        proxy.cut_after(draw.randint(20_000, 100_000))  # which only a checkpoint or best.pt reaches
        if not attempt.wait_for(proxy.was_cut.is_set):
            proxy.up()
            return False
    if kind in ("kill -9", "disk wiped") or draw.random() < 0.5:
        attempt.send(signal.SIGKILL)
        attempt.statuses()
        if kind == "disk wiped" or (kind != "kill -9" and draw.random() < 0.5):
            shutil.rmtree(os.environ["TREADLE_CACHE"], ignore_errors=True)
    proxy.up()
    return True


def finish(arguments, ranks, kinds=(), proxy=None, draw=None):
    """Run a command until it succeeds, with as many of the interruptions as come before that. Returns those."""
    attempt, made = Attempt(arguments, ranks), []
    try:
        for kind in kinds:
            if not interrupt(attempt, kind, proxy, draw):
                break
            made.append(kind)
            if not attempt.is_running:
                attempt.statuses()
                attempt = Attempt(arguments, ranks)
        assert attempt.statuses() == {0}
    except BaseException:
        print(Path("output.txt").read_text()[-5000:])
        raise
    finally:
        attempt.send(signal.SIGKILL)
    return made


def ending(run_dir):
    """All that the run has left, apart from timings, and the older checkpoints that an interruption adds."""
    directory = location_of(run_dir).to_read()
    last = directory.latest()
    return {
        **{key: last[key] for key in ("model", "updates", "position", "best", "milestones")},
        "history": untimed(last["history"]),
        "weights at milestones": [directory.checkpoint(step)["model"] for step in last["milestones"]],
        "log": [untimed(json.loads(line)) for line in directory.file("metrics.jsonl").read_text().splitlines()],
        "best.pt": read_checkpoint(directory.file("best.pt")),
        "status": json.loads(directory.file("run.json").read_text())["status"],
    }


def commands(folder):
    base, decayed = f"{folder}/base", f"{folder}/decayed"
    return {
        base: [*f"{SMALL} {BASE}".split(), "--run-dir", base],
        decayed: [*f"{SMALL} {DECAY}".split(), "--run-dir", decayed, "--from", base],
    }


def survive(count, ranks, proxy, draw):
    """Returns how many interruptions of each kind the runs have come through."""
    expected = []
    for run_dir, arguments in commands(f"undisturbed-{ranks}").items():
        finish(arguments, ranks)
        expected.append(ending(run_dir))
    waiting = [KINDS[number % len(KINDS)] for number in range(count)]
    draw.shuffle(waiting)
    made = []
    while len(made) < count:
        folder = f"s3://{BUCKET}/{ranks}-{draw.getrandbits(32)}"
        for (run_dir, arguments), undisturbed in zip(commands(folder).items(), expected, strict=True):
            most = min(max(count // 2, 1), 12)
            made += finish(arguments, ranks, waiting[len(made) :][:most], proxy, draw)
            assert_equal(ending(run_dir), undisturbed, run_dir)
    return collections.Counter(made)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="of interruptions, over all numbers of ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    processes.set_forkserver_preload(PRELOADED)
    draw = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder, s3_server() as server, Proxy(server) as proxy:
        os.environ |= environment(proxy.port, Path(folder, "disk"))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *os.environ.get("PYTHONPATH", "").split(os.pathsep)])
        with contextlib.chdir(folder):
            for ranks in options.ranks:
                made = survive(options.count // len(options.ranks), ranks, proxy, draw)
                print(json.dumps({"ranks": ranks, "survived": made}), flush=True)


if __name__ == "__main__":
    main()
