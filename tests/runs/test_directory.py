"""What is on disk, and what happens when it is damaged."""

import argparse
import collections
import contextlib
import json
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle
from tests.helpers import (
    Crash,
    Hooks,
    Weight,
    assert_equal,
    checkpoints,
    crash_at,
    files_in,
    finished,
    log_of,
    noisy_job,
    noisy_model,
    on_disk,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from treadle.runs.checkpoint import DamagedFile, read_checkpoint, write_checkpoint


def test_a_run_leaves_the_documented_files():
    subprocess.run(
        "git init -q && git -c user.name=t -c user.email=t@t commit -qm x --allow-empty", shell=True, check=True
    )
    history = noisy_job(config=argparse.Namespace(lr=np.float32(0.5), data=Path("a/b"))).fit(run_dir="run")

    names = ".lock best.pt checkpoints/step-00000006.pt checkpoints/step-00000009.pt metrics.jsonl report.html run.json"
    assert sorted(path.relative_to("run").as_posix() for path in files_in("run")) == names.split()
    record = json.loads(Path("run/run.json").read_text())
    assert (record["config"], record["seed"], record["device"]) == ({"lr": 0.5, "data": "a/b"}, 0, "cpu")
    assert (record["status"], record["step"], record["versions"]["torch"]) == ("finished", 9, torch.__version__)
    assert record["git"]["commit"] == subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert [line["step"] for line in log_of("run")] == [2, 3, 4, 6, 8, 9]
    assert [line["valid_loss"] for line in log_of("run") if "valid_loss" in line] == history["valid_loss"]
    for path in ("run/best.pt", checkpoints("run")[-1]):
        state = torch.load(path, weights_only=True)
        assert state["format"] == 1
        noisy_model().load_state_dict(state["model"], strict=True)


def test_the_log_is_strict_json():
    trainer_for(Weight()).fit(ones(1), [torch.tensor([float("nan")])], epochs=1, run_dir="run")
    assert json.loads(Path("run/metrics.jsonl").read_text(), parse_constant=pytest.fail)["valid_loss"] is None


@pytest.mark.parametrize(
    ("save_every", "steps"),
    [(2, [2, 4, 5]), ("2", [2, 4, 5]), ("0s", [1, 2, 3, 4, 5]), ("1.5 hours", [5]), (None, [5])],
)
def test_saves_fall_where_asked(save_every, steps):
    trainer_for(Weight()).fit(ones(5), epochs=1, run_dir="run", save_every=save_every, keep_checkpoints=9)
    assert [int(path.stem[5:]) for path in checkpoints("run")] == steps


def test_every_flipped_bit_and_every_cut_is_noticed():
    path = Path("file.pt")
    write_checkpoint(path, {"x": torch.arange(3.0)})
    sound = path.read_bytes()
    assert read_checkpoint(path)["x"].tolist() == [0, 1, 2]
    for place in range(len(sound)):
        for content in (sound[:place], sound[:place] + bytes([sound[place] ^ 1 << place % 8]) + sound[place + 1 :]):
            path.write_bytes(content)
            with pytest.raises(DamagedFile):
                read_checkpoint(path)


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda content: content[:1000], lambda _: b"", flipped])
def test_a_damaged_checkpoint_warns_and_the_one_before_is_used(damage):
    expected = finished(noisy_job(), run_dir="reference")
    noisy_job(trainer={"callbacks": [stop_at(7)]}).fit(run_dir="run")
    newest = checkpoints("run")[-1]
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    with pytest.warns(treadle.TreadleWarning, match=r"step-00000007.pt is damaged.*step-00000006.pt"):
        assert_equal(finished(noisy_job(), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))
    assert Path(f"{newest}.damaged").read_bytes() == damaged


@pytest.mark.parametrize("spoil", [lambda path: path.write_bytes(b""), Path.unlink])
def test_with_no_sound_checkpoint_it_never_starts_over(spoil):
    noisy_job().fit(run_dir="run")
    for path in checkpoints("run"):
        spoil(path)
    before = files_in("run")
    with pytest.raises(treadle.CheckpointError, match="no checkpoint to continue from"):
        noisy_job().fit(run_dir="run")
    assert files_in("run") == before


def test_a_run_that_died_before_its_first_save_says_that_it_starts_again(capsys):
    with pytest.raises(Crash):
        noisy_job(trainer={"callbacks": [crash_at(3)]}).fit(run_dir="run")
    noisy_job().fit(run_dir="run")
    assert "Starting from step 0" in capsys.readouterr().out
    assert [line["step"] for line in log_of("run")] == [2, 3, 4, 6, 8, 9]


@pytest.mark.parametrize("name", ["best.pt", "run.json", "metrics.jsonl"])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
@pytest.mark.filterwarnings(r"ignore:\[log-cut\]")
def test_a_checkpoint_is_all_that_resuming_needs(name, spoil):
    expected = finished(noisy_job(), run_dir="reference")
    noisy_job(trainer={"callbacks": [stop_at(7)]}).fit(run_dir="run")
    spoil(Path("run", name))
    assert_equal(finished(noisy_job(), run_dir="run"), expected)
    assert_equal(on_disk("run")["best.pt"], on_disk("reference")["best.pt"])
    assert json.loads(Path("run/run.json").read_text())["status"] == "finished"


def test_a_checkpoint_edited_with_torch_opens_unless_its_format_is_newer():
    trainer_for(Weight()).fit(ones(1), epochs=1, run_dir="run")
    path = checkpoints("run")[-1]
    state = torch.load(path)
    torch.save(state | {"format": 4}, path)
    with pytest.raises(treadle.CheckpointError, match=r"format 4.*Upgrade"):
        trainer_for(Weight()).fit(ones(1), epochs=2, run_dir="run")
    torch.save(state | {"model": {"w": torch.tensor(10.0)}}, path)
    assert trainer_for(Weight()).fit(ones(1), epochs=2, run_dir="run")["train_loss"] == [0, 10]


@contextlib.contextmanager
def room_for(size):
    """The system refuses to let any file grow past `size`, as a full disk would."""
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size", "name"), [(100, "run.json"), (5000, "step-00000006.pt"), (12_000, "step-00000006.pt")]
)
def test_a_full_disk_keeps_the_earlier_checkpoint_and_no_temporary_file(size, name, capsys):
    noisy_job().fit(run_dir="run", epochs=1)
    job, before = noisy_job(), files_in("run")
    with pytest.raises(treadle.CheckpointError, match=f"{name}: File too large"), room_for(size):
        job.fit(run_dir="run")
    after, first = files_in("run"), checkpoints("run")[0]
    assert (set(after), after[first]) == (set(before), before[first])
    assert_equal(finished(noisy_job(), run_dir="run"), finished(noisy_job()))


@pytest.mark.parametrize("value", [np.zeros(2), Path("a"), range(2), collections.deque(), argparse.Namespace(), print])
def test_state_that_would_not_load_is_named_before_training(value):
    model, callback = Weight(), Hooks(state_dict=lambda: {"kept": [value]}, load_state_dict=print)
    with pytest.raises(treadle.CheckpointError, match=r'"callbacks.Hooks.kept\[0\]"'):
        trainer_for(model, callbacks=[callback]).fit(ones(1), epochs=1, run_dir="run")
    assert model.w.item() == 0


def test_state_that_turns_unsafe_is_named_when_saving_and_the_last_checkpoint_stays():
    state = {"x": np.float64(1)}
    callback = Hooks(state_dict=lambda: state, load_state_dict=print)
    callback.on_step = lambda _, record: record["step"] == 2 and state.update(x=object())
    with pytest.raises(treadle.CheckpointError, match=r"callbacks\.Hooks\.x"):
        trainer_for(Weight(), callbacks=[callback]).fit(ones(1), epochs=3, run_dir="run")
    assert torch.load(checkpoints("run")[-1], weights_only=True)["callbacks"] == {"Hooks": {"x": 1}}


def test_views_tied_weights_and_frozen_weights_are_written_once():
    model = Weight()
    model.register_buffer("view", torch.zeros(1_000_000)[:10])
    model.frozen = nn.Linear(500, 500).requires_grad_(False)
    model.tied = model.frozen
    trainer_for(model).fit(ones(1), [-torch.ones(1)], epochs=2, run_dir="run")
    assert max(map(len, files_in("run").values())) < 1_100_000


def test_only_treadles_own_files_are_deleted_or_overwritten():
    noisy_job().fit(run_dir="run", epochs=1)
    theirs = [Path("run/notes.tmp"), Path("run/checkpoints/mine.pt"), Path("run/checkpoints/step-00000001.pt")]
    for path in theirs:
        path.write_text("mine")
    noisy_job().fit(run_dir="run", epochs=5)
    assert [path.read_text() for path in theirs] == ["mine"] * 3

    Path("other").mkdir()
    Path("other/best.pt").write_text("mine")
    with pytest.raises(treadle.ConfigError, match=r"best\.pt"):
        noisy_job().fit(run_dir="other")
    assert Path("other/best.pt").read_text() == "mine"


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

    def forward(self, x):
        return self.module(x)


def child_compiled(model):
    model.module = torch.compile(model.module, backend="eager")
    return model


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@on_purpose("ema-too-slow")
def test_any_wrapping_resumes_any_other():
    wrappers = [
        lambda m: m,
        lambda m: torch.compile(m, backend="eager"),
        child_compiled,
        nn.parallel.DistributedDataParallel,
    ]

    def fit(wrap, epochs, run_dir):
        treadle.seed(0)
        model = Outer()
        batches = [(torch.randn(3, 4), torch.randn(3, 4))]
        trainer_for(wrap(model), nn.MSELoss(), lr=0.1, ema=0.5).fit(batches, batches, epochs=epochs, run_dir=run_dir)

    fit(wrappers[0], 2, "reference")
    for saved, saving in enumerate(wrappers):
        fit(saving, 1, f"saved{saved}")
        Outer().load_state_dict(torch.load(f"saved{saved}/best.pt")["model"], strict=True)
        for loaded, loading in enumerate(wrappers):
            fit(loading, 2, run_dir := shutil.copytree(f"saved{saved}", f"run{saved}{loaded}"))
            assert_equal(on_disk(run_dir), on_disk("reference"))


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_damaged():
    noisy_job().fit(run_dir="run")
    newest = checkpoints("run")[-1]
    newest.unlink()
    newest.symlink_to("/a/mount/that/is/down")
    with pytest.raises(treadle.CheckpointError, match=r"cannot read .*step-00000009\.pt"):
        noisy_job().fit(run_dir="run")
    assert newest.is_symlink()
