import re
import signal
import sys

import pytest

from tests.distributed.launching import ended, started
from tests.gpu.programs import BAD_STEP, fit_labels
from tests.helpers import assert_equal, on_disk


def run(*arguments):
    return ended(started([sys.executable, "-m", "tests.gpu.programs", *arguments]))


@pytest.mark.parametrize("mode", ["eager", *(pytest.param(each, marks=pytest.mark.gpu) for each in ("graphs", "host"))])
def test_a_label_out_of_range_is_explained_and_leaves_the_last_checkpoint_whole(device, mode):
    status, _, errors = run("label_out_of_range", mode)
    assert status != 0
    if device.type == "cuda":
        said = re.search(r"at or shortly before step (\d+)\. The likely cause is an index out of range", errors)
        if said:
            assert BAD_STEP <= int(said[1]) <= 16  # the save after step 15 waits for the device
        else:  # torch aborts if it meets the fault while freeing a batch that the side stream has copied
            assert (mode, status, "device-side assert" in errors) == ("host", -signal.SIGABRT, True), errors[-5000:]
    else:
        assert "out of bounds" in errors
    assert on_disk("run")["position"]["step"] == 10
    fit_labels("run")
    fit_labels("whole")
    assert_equal(on_disk("run"), on_disk("whole"))


@pytest.mark.gpu
def test_training_goes_on_after_a_failed_capture_and_a_later_one_works():
    status, output, errors = run("failed_capture")
    assert status == 0, errors[-5000:]
    assert [line.count("capturing it failed") for line in output.splitlines()] == [1, 1, 0], output
    assert output.endswith("[]\n")


def test_one_rank_trains_through_its_devices_backend(device):
    status, output, errors = run("one_rank")
    assert status == 0, errors[-5000:]
    assert ("nccl" if device.type == "cuda" else "gloo") in output
