"""`save_sharded=True` on real ranks. They are started without torchrun, which would end the others if one died."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

import treadle
from tests.distributed.launching import ended, free_port, started
from tests.helpers import assert_close, assert_equal, checkpoints
from treadle.runs.directory import RunDirectory

saves = pytest.importorskip("tests.distributed.sharded_saves", reason="needs POSIX limits and signals")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded saves")]


def launch(count, folder, *names):
    meeting = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free_port()}", f"WORLD_SIZE={count}"]
    command = [sys.executable, "-m", saves.__name__, *names]
    ranks = [started(["env", *meeting, f"RANK={k}", f"LOCAL_RANK={k}", *command], folder) for k in range(count)]
    return list(map(ended, ranks))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    names = ["resuming", "in_a_store", "other_layouts", "changed_on_one_rank", "before_three", "troubles", "moments"]
    first, second = launch(2, folder, "sharded_later", *names, "killed")
    assert (first[0], second[0]) == (0, -signal.SIGKILL), first[2][-5000:] + second[2][-5000:]
    return folder


@pytest.fixture
def results(folder):
    return lambda name, rank=0: torch.load(folder / f"{name}-{rank}.pt", weights_only=False)


def shard_folders(run_dir):
    return sorted(path.name.partition("-")[2][:8] for path in Path(run_dir, "checkpoints").glob("*.shards-*"))


@pytest.mark.parametrize("name", ["sharded", "both", "switched", "forked"])
def test_a_resumed_run_has_the_bits_of_an_undisturbed_one(results, name):
    for rank in range(2):
        assert_equal(results("resuming", rank)[name], results("resuming")["whole"])


@pytest.mark.parametrize("name", ["forked", "resumed"])
def test_so_has_one_at_a_url(results, name):
    assert_equal(results("in_a_store", 1)[name], results("resuming")["whole"])


def test_each_rank_writes_its_own_shards_and_old_folders_go_with_their_checkpoints(folder):
    assert shard_folders(folder / "sharded") == ["00000006", "00000009"]
    assert shard_folders(folder / "switched") == ["00000008"]
    checkpoint = torch.load(checkpoints(folder / "both")[-1], weights_only=True)
    assert (checkpoint["format"], set(checkpoint["left_out"]["model"])) == (3, {"frozen.weight", "frozen.bias"})
    assert checkpoint["model"]["second.weight"] == {"treadle.sharded": "model.first.weight"}
    tensors = checkpoint["shards"]["tensors"]
    assert not [key for key in tensors if "frozen" in key]
    weights = [f"{part}.first.weight" for part in ("model", "ema", "best.best.model")]
    for key in (*weights, "updates.0.optimizer.state.2.exp_avg"):
        chunks = [(chunk["file"], chunk["offsets"], chunk["shape"]) for chunk in tensors[key]["chunks"]]
        assert chunks == [("__0_0.distcp", [0, 0], [4, 7]), ("__1_0.distcp", [4, 0], [3, 7])]


def test_no_stale_best_file_is_left_while_the_best_model_is_sharded(results):
    assert [results("resuming")[f"best.pt at {step}"] for step in (4, 5, 7, 8)] == [True, False, True, False]


@pytest.mark.parametrize("name", ["sharded", "both"])
def test_weights_load_in_one_process_and_into_a_sharded_model(folder, results, name):
    for which in ("best", "last", 6):
        ours, whole = (treadle.load_weights(saves.model(), folder / each, which) for each in (name, "whole"))
        assert_equal(ours.state_dict(), whole.state_dict())
    assert_equal(results("resuming", 1)[f"{name}, loaded"], results("resuming")["whole"]["model"])


def test_export_gives_the_file_that_it_gives_for_format_1(folder):
    from safetensors.torch import load_file

    assert_equal(*(load_file(treadle.export(folder / name, f"{name}.safetensors")) for name in ("sharded", "whole")))


def test_torch_opens_the_folder_too(folder):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(next((folder / "sharded/checkpoints").glob("step-00000009.shards-*")), "converted.pt")
    whole = torch.load(checkpoints(folder / "whole")[-1], weights_only=True)
    assert_equal(torch.load("converted.pt")["model.first.weight"], whole["model"]["first.weight"])


def test_it_resumes_on_three_ranks_and_in_one_process(folder, results):
    shutil.copytree(folder / "both-at-5", "one")
    assert_close(saves.fitted(saves.job(), run_dir="one", **saves.BOTH), results("resuming")["whole"])
    for status, _, errors in launch(3, folder, "on_three"):
        assert status == 0, errors[-5000:]
    assert_close(results("on_three", 2), saves.fitted(saves.job(window=6, steps=4)))


def test_it_resumes_between_shards_of_columns_and_replicas(results):
    assert_close(results("other_layouts"), results("resuming")["whole"])


def test_a_best_model_from_before_the_model_was_sharded_is_kept_in_shards(folder, results):
    best = torch.load(checkpoints(folder / "later")[-1], weights_only=True)["best"]["best"]
    assert best["model"]["head.weight"] == {"treadle.sharded": "best.best.model.head.weight"}
    assert_close(
        treadle.load_weights(saves.model(), folder / "later").state_dict(), results("resuming")["whole"]["model"]
    )


def test_all_ranks_refuse_other_frozen_weights(results):
    for rank in range(2):
        assert results("resuming", rank)["other frozen weights"].startswith("ResumeError: the checkpoint of step 9")


def test_a_frozen_weight_that_changes_on_one_rank_is_saved(folder, results):
    assert_equal(*results("changed_on_one_rank").values())
    assert set(torch.load(checkpoints(folder / "changed")[-1])["left_out"]["model"]) == {"frozen.weight"}


def test_a_full_disk_on_one_rank_fails_all_and_costs_no_checkpoint(folder, results):
    for rank in range(2):
        found = results("troubles", rank)
        assert found["full"].startswith("CheckpointError: ")
        assert "rank 1 cannot write its shards" in found["full"]
        assert "File too large" in found["full"]
        assert found["saved"] == ["step-00000003.pt"]
        assert_equal(found["resumed"], results("resuming")["whole"])
    assert shard_folders(folder / "full") == ["00000006", "00000009"]


def test_an_error_on_one_rank_lets_the_save_under_way_finish(folder, results):
    assert all("Crash" in results("troubles", rank)["crash"] for rank in range(2))
    assert RunDirectory(folder / "crash").latest()["position"]["step"] == 3


def test_ranks_with_separate_disks_are_refused_before_training(results):
    for rank in range(2):
        message, started = results("troubles", rank)["separate"]
        assert (message.startswith("ConfigError"), "rank 1 does not share" in message, started) == (True, True, [])


def test_each_moment_of_a_second_save_of_a_step_has_a_whole_checkpoint(folder):
    expected = treadle.load_weights(saves.model(), folder / "sharded-at-5", 5).state_dict()
    moments = sorted((folder / "moments").iterdir())
    for moment in moments:
        assert_equal(treadle.load_weights(saves.model(), moment, "last").state_dict(), expected)
    rows = [len(RunDirectory(moment).latest()["history"]["step"]) for moment in moments]
    assert (rows[0], rows[-1], max(len(shard_folders(moment)) for moment in moments)) == (1, 2, 2)
    assert shard_folders(folder / "twice") == ["00000005"]


def test_a_rank_that_is_killed_while_it_saves_hangs_no_other_and_loses_nothing(folder, results):
    assert results("killed").startswith(("CheckpointError", "TreadleError"))
    assert shard_folders(folder / "killed") == ["00000005"] * 2
    assert_close(saves.fitted(saves.job(), run_dir=folder / "killed", keep_every=5), results("resuming")["whole"])
    assert shard_folders(folder / "killed") == ["00000005"]
