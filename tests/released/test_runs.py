"""Runs see the batches and draws that they did in the first release, and what that stored still opens and resumes.

What a stored run does when resumed (`resumed/`) is recorded apart from what a new one does (`from_scratch/`), as a
default may change for new runs while stored ones keep theirs.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import treadle
from tests.released import jobs
from tests.released.compatible import assert_holds, contents, plain, released
from tests.released.jobs import FIXTURES
from treadle.cli.main import main

# These jobs are odd on purpose, and which warnings they get is no part of the promise.
pytestmark = pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")

WITH_WORKERS = ("accumulate", "phases", "stream", "endless_stream", "iterable", "iterable_stateful", "images", "packed")
RUNS = [(name, 0) for name in jobs.LOADERS] + [(name, 2) for name in WITH_WORKERS]


def assert_same_run(now, before):
    assert now["events"] == before["events"]
    assert_holds(plain(now["numbers"]), before["numbers"])


def stored(name):
    return shutil.copytree(FIXTURES / "runs" / name, "run")


@pytest.mark.parametrize(("name", "workers"), RUNS)
@pytest.mark.usefixtures("ema_without_buffers")
def test_a_new_run_goes_as_it_did(name, workers):
    assert_same_run(jobs.fit(name, workers=workers), released(f"from_scratch/{name}"))


@pytest.mark.parametrize(("name", "workers"), RUNS)
def test_a_stored_run_resumes_as_it_did(name, workers):
    assert_same_run(jobs.fit(name, workers=workers, run_dir=stored(name)), released(f"resumed/{name}"))


@pytest.mark.parametrize("name", ["accumulate", "phases", "stream", "iterable_stateful", "dataloader"])
def test_a_fork_of_a_stored_run_goes_as_its_resume_did(name):
    job, witness = jobs.build(name)
    job.fit(run_dir="fork", start_from=treadle.Fork(FIXTURES / "runs" / name))
    assert_same_run(jobs.outcome(job, witness), released(f"resumed/{name}"))


@pytest.mark.parametrize("name", jobs.LOADERS)
@pytest.mark.usefixtures("ema_without_buffers")
def test_a_new_run_stores_the_keys_and_values_that_it_did(name):
    jobs.fit(name, stop=True, run_dir="run")
    assert_holds(contents("run"), contents(FIXTURES / "runs" / name), "run")


@pytest.mark.parametrize("name", jobs.SECOND_FITS)
def test_a_second_fit_goes_as_it_did(name):
    assert_same_run(jobs.fit_twice(name), released(f"second_fit/{name}"))


@pytest.mark.parametrize("name", jobs.LONE_LOADERS)
def test_a_loader_gives_the_state_that_it_did_and_continues_from_it(name):
    before = released(f"loader/{name}")
    assert_holds(plain(jobs.read(name)), before)
    assert jobs.read(name, before["state"])["rest"] == before["rest"]


def test_a_stored_run_gives_its_best_weights():
    job, _ = jobs.build("ema_batchnorm")
    model = treadle.load_weights(job.trainer.model, stored("ema_batchnorm"))
    assert plain(model.state_dict()) == plain(torch.load("run/best.pt", weights_only=True)["model"])


def test_a_stored_run_gives_its_encoding_to_a_table():
    Path("new.csv").write_text("colour,age,size,kind\nred,,4,b\n")
    features, target = treadle.data.Table("new.csv", like=stored("table"))[0]
    assert (features.tolist(), int(target)) == ([4, 1, 0, 1], 1)


def test_stored_runs_are_listed_and_reported(capsys):
    shutil.copytree(FIXTURES / "runs", "runs")
    assert main(["runs", "--json"]) == 0
    assert {run["config"]["job"] for run in json.loads(capsys.readouterr().out)} == set(jobs.LOADERS)
    assert "valid_far_loss" in treadle.report("runs/accumulate").read_text("utf-8")


def test_a_new_pack_has_the_files_that_it_did():
    treadle.data.pack(jobs.arrays(), "pack", num_workers=0, progress=False)
    assert_holds(contents("pack"), contents(FIXTURES / "pack"), "pack")


def test_a_stored_pack_is_used_and_not_made_again():
    manifest = Path(shutil.copytree(FIXTURES / "pack", "pack"), "manifest.json")
    written = manifest.stat().st_mtime_ns
    packed = treadle.data.pack(jobs.arrays(), "pack", num_workers=0, progress=False)
    assert manifest.stat().st_mtime_ns == written
    assert [packed[k][0].tolist() for k in range(len(packed))] == [[k, k * 5 % 7] for k in range(jobs.EXAMPLES)]
