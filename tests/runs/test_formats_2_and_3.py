"""Stored runs without frozen weights, and with shards, keep opening. Damage to their shards is noticed."""

import io
import json
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch

import treadle
from tests.fixtures.formats_2_and_3 import build
from tests.helpers import ROOT, Crash, assert_close, assert_equal, checkpoints, crash_at, finished, stop_at, untimed

FIXTURES = ROOT / "tests/fixtures"
EXPECTED = json.loads((FIXTURES / "formats-2-and-3.json").read_text())
NEWEST = Path("run/checkpoints/step-00000005.pt")


@pytest.fixture
def shards():
    """The newest folder of shards, in a copy of the run of format 3."""
    shutil.copytree(FIXTURES / "format-3", "run")
    return next(NEWEST.parent.glob("step-00000005.shards-*"))


def assert_arrives(step, capsys):
    job = build()
    history = job.fit(run_dir="run")
    assert capsys.readouterr().out.startswith(f"Resuming run from step {step}")
    assert untimed(history) == {name: pytest.approx(column, abs=1e-4) for name, column in EXPECTED["history"].items()}
    for name, value in job.trainer.model.state_dict().items():
        assert value.flatten().tolist() == pytest.approx(EXPECTED["model"][name], abs=1e-4)


def weights(run_dir, which):
    return treadle.load_weights(build().trainer.model, run_dir, which).state_dict()


@pytest.mark.parametrize("number", [2, 3])
def test_a_stored_run_arrives_where_it_did(number, capsys):
    shutil.copytree(FIXTURES / f"format-{number}", "run")
    assert torch.load(NEWEST, weights_only=True)["format"] == number
    assert_arrives(5, capsys)
    assert not list(NEWEST.parent.glob("*.shards-*"))


@pytest.mark.parametrize("which", ["best", "last", 4])
def test_both_give_the_weights_of_a_new_run(which):
    build(stop_at(5)).fit(run_dir="new")
    for stored in ("format-2", "format-3"):
        assert_close(weights(FIXTURES / stored, which), weights("new", which))


def test_a_reader_written_from_the_specification_gets_the_same_weights(shards):
    checkpoint = torch.load(NEWEST, weights_only=True)
    index = checkpoint["shards"]
    files = {path.name: path.read_bytes() for path in (NEWEST.parent / index["folder"]).iterdir()}
    assert index["files"] == {name: f"{zlib.crc32(content):08x}" for name, content in files.items()}
    best, expected = checkpoint["best"]["best"]["model"], weights("run", "best")
    assert best.keys() == expected.keys() - checkpoint.get("left_out", {}).get("model", {}).keys()
    references = {name: value["treadle.sharded"] for name, value in best.items() if isinstance(value, dict)}
    assert references
    for name, key in references.items():
        entry = index["tensors"][key]
        whole = torch.zeros(entry["shape"], dtype=entry["dtype"])
        for chunk in entry["chunks"]:
            place = tuple(slice(at, at + size) for at, size in zip(chunk["offsets"], chunk["shape"], strict=True))
            content = files[chunk["file"]][chunk["start"] :][: chunk["length"]]
            whole[place] += torch.load(io.BytesIO(content), weights_only=True)
        assert_equal(whole, expected[name])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda shards: flip_a_bit(shards / "__1_0.distcp"),
    "a flipped bit in torch's index": lambda shards: flip_a_bit(shards / ".metadata"),
    "a flipped bit in the file": lambda shards: flip_a_bit(NEWEST),
    "an empty shard": lambda shards: (shards / "__0_0.distcp").write_bytes(b""),
    "a missing shard": lambda shards: (shards / "__1_0.distcp").unlink(),
    "a missing folder": shutil.rmtree,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_falls_back_to_the_checkpoint_before(shards, damage, capsys):
    DAMAGE[damage](shards)
    had_folder = shards.exists()
    with pytest.raises(treadle.CheckpointError, match="damaged"):
        weights("run", 5)
    with pytest.warns(treadle.TreadleWarning, match="damaged-checkpoint"):
        assert_equal(weights("run", "last"), weights("run", 4))
    with pytest.warns(treadle.TreadleWarning, match="damaged-checkpoint"):
        assert_arrives(4, capsys)
    assert len(list(NEWEST.parent.glob("step-00000005.*damaged*"))) == 1 + had_folder


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def edit(change):
    state = torch.load(NEWEST, weights_only=True)
    change(state["shards"])
    torch.save(state, NEWEST)


def plant(path, content):
    """Replace a file, and give the checkpoint its checksum."""
    path.write_bytes(content)
    edit(lambda shards: shards["files"].update({path.name: f"{zlib.crc32(content):08x}"}))


def test_code_in_torchs_index_is_not_run(shards, capsys):
    plant(shards / ".metadata", pickle.dumps(Touch()))
    assert_arrives(5, capsys)
    assert not Path("ran").exists()


def test_nor_is_code_in_a_chunk(shards):
    torch.save(Touch(), "chunk.pt")
    content = Path("chunk.pt").read_bytes()
    plant(shards / "planted", content)
    place = {"file": "planted", "start": 0, "length": len(content)}
    edit(lambda shards: shards["tensors"]["model.2.weight"]["chunks"][0].update(place))
    with pytest.raises(treadle.CheckpointError, match="cannot read"):
        weights("run", 5)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda shards: shards.update(folder=".."),
        lambda shards: shards["files"].update({"../../run.json": "0"}),
        lambda shards: shards["tensors"]["model.2.weight"]["chunks"][0].update(file="../../run.json"),
        lambda shards: shards["tensors"]["model.2.weight"]["chunks"].pop(),
    ],
)
def test_an_index_that_leaves_the_folder_or_has_a_gap_is_refused(shards, change):
    edit(change)
    with pytest.raises(treadle.CheckpointError, match="damaged"):
        weights("run", 5)


def test_a_start_deletes_only_the_folders_that_no_checkpoint_names(shards):
    before = set(NEWEST.parent.iterdir())
    for name in ("step-00000005.shards-0123abcd", "step-00000006.shards-0123abcd", "step-00000006.shards-mine"):
        shutil.copytree(shards, shards.with_name(name))
    with pytest.raises(Crash):
        build(crash_at(5, hook="on_start")).fit(run_dir="run")
    assert set(NEWEST.parent.iterdir()) == before | {shards.with_name("step-00000006.shards-mine")}


def test_a_model_that_is_not_sharded_needs_no_folder():
    build(stop_at(5)).fit(run_dir="run", save_sharded=True)
    checkpoint = torch.load(checkpoints("run")[-1], weights_only=True)
    assert (checkpoint["format"], checkpoint["shards"], Path("run/best.pt").exists()) == (3, None, True)
    assert_equal(finished(build(), run_dir="run", save_sharded=True), finished(build()))
