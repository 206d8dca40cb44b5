"""Two ranks mark spikes as one process does, and one process explains their runs. This file is also their program."""

import functools

import pytest

import treadle
from tests.diagnose.faults import NAN, STEP, amounts, index_at, input_of, job_of, trained
from tests.distributed.launching import TORCHRUN, ended, started
from tests.helpers import log_of

# Batch 36 is the second rank's. The second run fails before its first checkpoint.
RUNS = {
    "spike": functools.partial(job_of, amounts, input_of(1e4), save_every=5),
    "nan": functools.partial(job_of, amounts, input_of(NAN), save_every=None),
}


def spikes_in(run_dir):
    return [(line["spike_step"], line["spike_size"]) for line in log_of(run_dir) if "spike_step" in line]


@pytest.mark.slow
def test_a_run_on_two_ranks_is_explained_in_one_process():
    _, _, errors = ended(started([*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", __name__]))
    [(step, size)] = spikes_in(trained(RUNS["spike"](trainer={"accumulate": 2}), "one process"))
    assert spikes_in("spike") == [(step, pytest.approx(size, rel=1e-3))], errors
    for name, build in RUNS.items():
        result = treadle.explain(build(), name)
        assert (result.step, result.examples) == (STEP // 2, [index_at()]), f"{result}\n{errors}"


if __name__ == "__main__":
    for name, build in RUNS.items():
        trained(build(), name)
