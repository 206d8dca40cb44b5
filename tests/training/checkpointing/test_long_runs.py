import errno
import json
import shutil
import sys
import time
import types
from datetime import timedelta

import pytest
import safetensors.torch
import torch

import treadle
from tests.helpers import (
    Hooks,
    Weight,
    assert_equal,
    checkpoints,
    noisy_job,
    on_disk,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from treadle.core.durations import seconds_in
from treadle.training.hooks import saving, time_limit

pytestmark = on_purpose("ema-too-slow", "unshuffled")


def record_of(run_dir):
    return json.loads((run_dir / "run.json").read_text())


def kept(run_dir):
    return [int(path.stem.removeprefix("step-")) for path in checkpoints(run_dir)]


def fit(run_dir, *callbacks, **options):
    return trainer_for(Weight(), callbacks=callbacks).fit(ones(100), run_dir=run_dir, **options)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("1.5 Hours", 5400), ("2d", 172800), ("11:50:00", 42600), ("1-00:00:05", 86405), ("12:00", None)],
)
def test_durations(text, seconds):
    assert seconds_in(text) == seconds


def test_a_time_limit_saves_and_stops_and_the_run_goes_on_exactly(tmp_path, monkeypatch):
    hours = []  # each step takes one
    clock = types.SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(hours))
    monkeypatch.setattr(time_limit, "time", clock)
    noisy_job().fit(run_dir=tmp_path / "whole")
    ends = []
    for limit in ["3.5h", timedelta(0), "100h"]:
        hours.clear()
        job = noisy_job(trainer={"callbacks": [Hooks(on_step=lambda *_: hours.append(1))]})
        job.fit(run_dir=tmp_path / "cut", time_limit=limit, config={"time_limit": limit})
        ends.append((record_of(tmp_path / "cut")["status"], kept(tmp_path / "cut")[-1]))
    assert ends == [("stopped", 4), ("stopped", 5), ("finished", 9)]
    assert_equal(on_disk(tmp_path / "cut"), on_disk(tmp_path / "whole"))


@pytest.mark.parametrize(
    "options",
    [
        {"time_limit": 60},
        {"time_limit": "60"},
        {"time_limit": timedelta(-1)},
        {"keep_every": 0},
        {"validate_batches": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(treadle.ConfigError, match=f"{next(iter(options))} must be"):
        fit(None, steps=1, **options)


def test_milestones_are_saved_and_outlive_whatever_later_calls_say(tmp_path):
    fit(tmp_path, steps=8, keep_every=3, keep_checkpoints=1)
    assert kept(tmp_path) == [3, 6, 8]
    (tmp_path / "run.json").unlink()
    fit(tmp_path, steps=13, keep_every=4, keep_checkpoints=1)
    fit(tmp_path, steps=20, save_every=1, keep_checkpoints=1)
    assert kept(tmp_path) == [3, 6, 8, 12, 20]


def test_the_weights_of_any_kept_step_are_loaded_and_exported(tmp_path):
    fit(tmp_path, steps=8, keep_every=3)
    assert treadle.load_weights(Weight(), tmp_path, 3).w.item() == -3
    path = treadle.export(tmp_path, tmp_path / "six.safetensors", 6)
    assert safetensors.torch.load_file(path)["w"].item() == -6
    with pytest.raises(treadle.CheckpointError, match=r"no checkpoint of step 4. The nearest are of steps 3, 6, 8"):
        treadle.load_weights(Weight(), tmp_path, 4)


def test_a_resume_says_first_that_it_will_delete_checkpoints(tmp_path):
    fit(tmp_path, steps=8, save_every=1, keep_checkpoints=1000)
    with pytest.raises(treadle.TreadleWarning, match=r"\[checkpoints-deleted\].* 6 more .* steps 1 to 6"):
        fit(tmp_path, steps=9)
    assert len(kept(tmp_path)) == 8


@pytest.mark.parametrize("endless", [False, True])
def test_only_the_first_batches_of_each_set_are_scored(endless):
    class Counting:
        def __iter__(self):
            return (torch.full((1,), float(n)) for n in range(1, 10**12 if endless else 10))

    history = trainer_for(Weight(2)).fit(ones(1), {"a": Counting(), "b": ones(2)}, epochs=1, validate_batches=3)
    assert (history["valid_a_loss"], history["valid_b_loss"]) == ([2], [1])


def test_validate_batches_counts_as_a_change_of_valid_and_makes_the_batch_size_one(tmp_path):
    def resume(size, **options):
        valid = treadle.Loader(torch.arange(8.0), size)
        trainer_for(Weight()).fit(ones(1), valid, run_dir=tmp_path, **options)

    resume(2, epochs=1)
    with pytest.raises(treadle.ResumeError, match=r"valid.validate_batches"):
        resume(2, epochs=2, validate_batches=1)
    resume(2, epochs=2, validate_batches=1, accept_changes=["valid"])
    assert record_of(tmp_path)["best"]["score"] == -1  # and not the -3.5 of the whole set
    for size, batches in [(4, 1), (2, 2), (2, None)]:
        with pytest.raises(treadle.ResumeError, match="valid"):
            resume(size, epochs=3, validate_batches=batches)


def test_a_run_json_that_a_kill_left_behind_is_mended_from_the_checkpoint(tmp_path):
    def train(*callbacks):
        trainer_for(Weight(), callbacks=callbacks).fit(ones(4), ones(1), epochs=3, run_dir=tmp_path)

    train(stop_at(8))
    stale = record_of(tmp_path) | {"status": "running"}
    train()
    (tmp_path / "run.json").write_text(json.dumps(stale))
    train()
    record = record_of(tmp_path)
    assert (record["status"], record["step"], record["best"]["score"]) == ("finished", 12, -12)
    assert "-12.00" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["warnings", "changes", "parent", "best", "step", "config", "started"])
@pytest.mark.parametrize("value", [["x"], "x", 3])
def test_an_entry_of_run_json_with_another_type_is_mended(tmp_path, name, value):
    fit(tmp_path, steps=2, config={"a": 1})
    (tmp_path / "run.json").write_text(json.dumps(record_of(tmp_path) | {name: value}))
    fit(tmp_path, steps=3, config={"a": 2}, accept_changes=["a"])
    record = record_of(tmp_path)
    assert (record["step"], record["warnings"], record["changes"][-1]["new"]) == (3, {}, 2)


@pytest.mark.parametrize(("lines", "lost"), [(None, "1 to 6"), (0, "1 to 6"), (2, "5 to 6")])
def test_a_log_that_was_lost_or_cut_gets_one_warning(tmp_path, lines, lost):
    fit(tmp_path, stop_at(7), steps=10, log_every=2)
    log = tmp_path / "metrics.jsonl"
    if lines is None:
        log.unlink()
    else:
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:lines]) + '{"st')
    with pytest.warns(treadle.TreadleWarning, match=rf"\[log-cut\].*from step {lost}"):
        fit(tmp_path, stop_at(9), steps=10, log_every=2)
    fit(tmp_path, steps=10, log_every=2)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_the_message_says_how_to_free_a_run_that_was_killed_elsewhere(tmp_path, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    run, lock = tmp_path / "run", tmp_path / "run/.lock"
    monkeypatch.setattr("fcntl.flock", no_flock)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "another-node")
        fit(run, Hooks(on_step=lambda *_: shutil.copy(lock, tmp_path / "left")), steps=1)
    shutil.copy(tmp_path / "left", lock)
    with pytest.raises(treadle.ResumeError, match=r"If that run has ended, delete .*\.lock"):
        fit(run, steps=2)
    lock.unlink()
    assert fit(run, steps=2)["step"] == [1, 2]


@pytest.mark.parametrize(("seconds", "saved"), [(1e6, [1, 2, 3, 8]), (0, [1, 2, 3, 4, 5, 6, 7, 8])])
def test_with_a_long_history_quick_validations_share_a_save(tmp_path, monkeypatch, seconds, saved):
    monkeypatch.setattr(saving, "_LONG_HISTORY", 3)
    monkeypatch.setattr(saving, "_SECONDS_FOR_A_ROW", seconds)
    trainer_for(Weight()).fit(ones(1), epochs=8, run_dir=tmp_path, keep_checkpoints=10)
    assert kept(tmp_path) == saved
