"""`--ranks`: the same command on several processes of this machine, started by torchrun."""

import logging
import os

from treadle.data.workers.machine import usable_cores
from treadle.runs.signals import end_with_parent, ending_signals

_LAUNCHER = "TREADLE_LAUNCHER"  # its process id, in the ranks' environment


def launch(ranks: int, arguments: list[str]) -> int:
    """Run `treadle *arguments` on each rank, and return the exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    for name in ["torch.distributed.elastic", *logging.root.manager.loggerDict]:
        if name.startswith("torch.distributed.elastic"):  # the ranks print their own errors
            logging.getLogger(name).setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(int(usable_cores() // ranks), 1)))
    os.environ[_LAUNCHER] = str(os.getpid())
    forwarded = ",".join(["SIGQUIT", *(number.name for number in ending_signals())])
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--signals-to-handle", forwarded]
    try:
        run.run(run.parse_args([*options, "--module", "--", "treadle", *arguments]))
    except SignalException as stopped:
        return 128 + int(stopped.sigval)
    except ChildFailedError as failed:
        status = failed.get_first_failure()[1].exitcode
        return 128 - status if status < 0 else status
    finally:
        del os.environ[_LAUNCHER]
    return 0


def end_with_launcher() -> None:
    """In a rank that `launch` has started: end when that does. It cannot pass on a `kill -9`."""
    if launcher := os.environ.pop(_LAUNCHER, None):
        end_with_parent(int(launcher))
