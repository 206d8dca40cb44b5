"""A Mix on two ranks. Run as a module, this file is what each rank does."""

import os
import warnings

import pytest
import torch

import treadle
from tests.data.datasets.test_mix import WEIGHTS, numbers, trained_on
from tests.data.datasets.test_mix_of_streams import read, streams
from tests.distributed.launching import TORCHRUN, ended, started
from treadle.data import Mix, Stream
from treadle.data.fetching import retries

pytestmark = pytest.mark.slow

KINDS = {"indexed": numbers, "streams": streams}
LATER = {"web": 1, "code": 3}


def failing(times):
    """A Mix whose shard cannot be opened the first so many times on rank 1."""
    failures = [ConnectionError("down")] * (times if os.environ.get("RANK") == "1" else 0)

    def flaky(shard):
        if failures:
            raise failures.pop()
        return read(shard)

    return Mix({"a": Stream([(0, 90)], flaky)}, {"a": 1}, size=80)


def in_an_outage(is_down):
    """A Mix of which rank 1 cannot read the last half of the second shard, while the outage lasts."""

    def cut(shard):
        for record in read(shard):
            if is_down and record == 450 and os.environ["RANK"] == "1":
                raise ConnectionError("down")
            yield record

    return Mix({"a": Stream([(0, 300), (300, 600)], cut, buffer=20), "b": [7]}, {"a": 9, "b": 1}, size=660)


def on_each_rank():
    seen = {}
    for name, mix in KINDS.items():
        options = {"epochs": 2, "run_dir": name, "loader": {"num_workers": 1}, "accept_changes": ["weights"]}
        seen[name] = trained_on(mix(WEIGHTS, 120), stop=4, **options) + trained_on(mix(LATER, 120), **options)
    seen["flaky"] = trained_on(failing(2), run_dir=None)
    with pytest.raises(treadle.DataError, match="tried 5 times"):
        trained_on(failing(5), run_dir=None)
    with pytest.raises(treadle.DataError, match="tried 5 times"):
        trained_on(in_an_outage(is_down=True), run_dir="outage")
    seen["after the outage"] = trained_on(in_an_outage(is_down=False), run_dir="outage")
    return seen


def test_two_ranks_share_the_batches_of_one_also_after_new_weights_and_failed_reads():
    status, _, errors = ended(started([*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", __name__]))
    assert status == 0, errors[-8000:]
    expected = {"flaky": trained_on(failing(0), run_dir=None)}
    for name, mix in KINDS.items():
        options = {"epochs": 2, "run_dir": f"alone-{name}", "accept_changes": ["weights"]}
        expected[name] = trained_on(mix(WEIGHTS, 120), stop=8, **options) + trained_on(mix(LATER, 120), **options)
    steps_left = len(torch.load("rank-0.pt")["after the outage"]) // 10
    assert 0 < steps_left < 30  # of 33
    expected["after the outage"] = trained_on(in_an_outage(is_down=False), run_dir=None)[-20 * steps_left :]
    for rank in range(2):
        own = {name: torch.tensor(each).view(-1, 10)[rank::2].flatten().tolist() for name, each in expected.items()}
        assert torch.load(f"rank-{rank}.pt") == own


if __name__ == "__main__":
    warnings.simplefilter("error", treadle.TreadleWarning)
    warnings.filterwarnings("ignore", r"\[data-wait\]")
    retries.WAITS = (0, 0, 0, 0)
    treadle.seed(0)
    torch.save(on_each_rank(), f"rank-{os.environ['RANK']}.pt")
