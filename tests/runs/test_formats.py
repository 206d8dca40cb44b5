"""Stored runs keep opening, and keep meaning the same."""

import json
import shutil

import pytest
import torch

from tests.fixtures import format_1
from tests.helpers import ROOT, checkpoints, log_of, untimed
from treadle.core.seeds import RngStream, derive

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("stored", [True, False])
def test_a_run_of_format_1_arrives_where_it_did(stored, capsys, request):
    """To float rounding, which differs between processors. Any other order or draw is far outside that."""
    if stored:
        shutil.copytree(FIXTURES / "format-1", "run")
    else:
        request.getfixturevalue("ema_without_buffers")
    job, expected = format_1.build(), json.loads((FIXTURES / "format-1.json").read_text())
    history = job.fit(run_dir="run")

    assert capsys.readouterr().out.startswith("Resuming run from step 5") == stored
    assert untimed(history) == {name: pytest.approx(column, abs=1e-4) for name, column in expected["history"].items()}
    for name, value in job.trainer.model.state_dict().items():
        assert value.flatten().tolist() == pytest.approx(expected["model"][name], abs=1e-4)
    assert [line["step"] for line in log_of("run")] == [3, 4, 6, 8, 9, 12]
    assert torch.load(checkpoints("run")[-1], weights_only=True)["callbacks"] == {"Counter": {"steps": 12}}


def test_keys_give_the_seeds_of_format_1():
    streams = "SCRIPT ORDER LOAD STEP UPDATE EVALUATE CALLBACK STAGE"
    assert [RngStream[name] for name in streams.split()] == list(range(8))
    assert derive(1, RngStream.LOAD, 3, 4) == (2832080940830868403, 1335927918413467269, 3963832026)
