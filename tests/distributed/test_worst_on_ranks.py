import json
from pathlib import Path

import pytest

from tests.distributed.launching import TORCHRUN, ended, started
from tests.distributed.worst_examples import BATCH_SIZES, fit_all


def kept_in(run_dir):
    pictures = [path.read_bytes() for path in sorted(Path(run_dir, "media").iterdir())]
    return json.loads(Path(run_dir, "run.json").read_bytes())["analysis"], pictures


@pytest.mark.slow
def test_two_ranks_keep_the_worst_examples_that_one_process_does():
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "tests.distributed.worst_examples", "two"]
    status, _, errors = ended(started(command))
    assert status == 0, errors
    fit_all("one")
    for name in BATCH_SIZES:
        analysis, pictures = kept_in(f"two/{name}")
        assert (analysis, pictures) == kept_in(f"one/{name}")
        assert (len(analysis["worst"]), len(pictures), sum(map(sum, analysis["confusion"]))) == (10, 10, 23)
