"""Real ranks, on gloo over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]),
    "GLOO_SOCKET_IFNAME": "lo" if Path("/sys/class/net/lo").exists() else "lo0",
    "OMP_NUM_THREADS": "1",
}


def started(command, folder="."):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), cwd=folder, env=ENVIRONMENT, text=True, **pipes)


def ended(process):
    """Its status and output. A hang is a failure."""
    try:
        output, errors = process.communicate(timeout=400)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise AssertionError(process.communicate()[1][-5000:]) from None
    return process.returncode, output, errors


def torchrun(count, *arguments, folder=".", options=()):
    command = [*TORCHRUN, "--standalone", f"--nproc-per-node={count}", *options, "-m", "tests.distributed.scenarios"]
    return ended(started([*command, *arguments], folder))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
