"""Programs written for the first release keep working. Later ones may add names, flags and optional arguments."""

import subprocess
import sys

import pytest
import torch

import treadle
from tests.released import interface, jobs
from tests.released.compatible import assert_holds, released

NAMES = released("names")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def test_every_name_keeps_its_kind_and_its_bases():
    names = interface.names()
    assert [name for name in NAMES if name not in names] == []
    for name, before in NAMES.items():
        assert names[name]["kind"] == before["kind"], name
        assert set(names[name].get("bases", ())) >= set(before.get("bases", ())), name


def test_every_argument_keeps_its_name_kind_position_and_default():
    names = interface.names()
    for name in NAMES:
        if "parameters" not in NAMES[name]:
            continue
        now = {each["name"]: each for each in names[name].get("parameters", ())}
        before = {each["name"]: each for each in NAMES[name]["parameters"]}
        assert_holds(now, before, name)

        positional = [key for key in before if "POSITIONAL" in before[key]["kind"]]
        assert list(now)[: len(positional)] == positional, name
        for added in now.keys() - before.keys():
            assert now[added]["default"] != "required" or now[added]["kind"] in VARIADIC, f"{name} requires {added}"


def test_objects_keep_their_attributes():
    job, _ = jobs.build("stream")
    scheduler = torch.optim.lr_scheduler.StepLR(job.trainer.optimizer, 1)
    attributes = [
        (job, "trainer train valid options"),
        (job.train.dataset, "shards read transform shuffle buffer endless lanes"),
        (jobs.arrays(), "arrays names"),
        (jobs.images(), "root transform size crop max_pixels classes paths labels"),
        (jobs.lines(), "path transform json"),
        (jobs.table(), "path standardize one_hot indices"),
        (treadle.data.Packed(jobs.FIXTURES / "pack"), "path transform"),
        (treadle.data.ByLength([1, 2], 2), "lengths batch_size max_tokens shuffle"),
        (treadle.data.Weighted([1, 2]), "weights num_samples replacement"),
        (treadle.per_step(scheduler), "scheduler unit"),
        (treadle.TreadleWarning("text", "kind"), "code"),
    ]
    for thing, names in attributes:
        assert [name for name in names.split() if not hasattr(thing, name)] == [], type(thing)


@pytest.mark.parametrize("command", interface.COMMANDS)
def test_a_command_keeps_its_flags(command):
    assert set(interface.flags(command)) >= set(released("flags")[command])


def test_the_package_runs_as_a_command():
    printed = subprocess.check_output([sys.executable, "-m", "treadle", "--version"], text=True)
    assert printed.strip() == f"treadle {treadle.__version__}"
