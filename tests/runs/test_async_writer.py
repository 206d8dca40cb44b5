"""Saving in the background."""

import os
import threading

import pytest
import torch
from torch import nn

import treadle
from tests.helpers import Crash, Hooks, Weight, assert_equal, checkpoints, crash_at, ones, trainer_for
from treadle.runs.async_writer import AsyncWriter


class Large(Weight):
    def __init__(self):
        super().__init__()
        self.trail = nn.Buffer(torch.zeros(4, 8, 64, 64).to(memory_format=torch.channels_last))

    def forward(self, x):
        self.trail += 1
        return super().forward(x)


@pytest.fixture
def disk(monkeypatch):
    """Holds up each checkpoint until it is let go, and then may fail it."""
    disk, replace = Hooks(free=threading.Event(), error=None, writing=0, most=0), os.replace

    def slowly(source, target):
        if "step-" in str(target):
            disk.writing += 1
            disk.most = max(disk.most, disk.writing)
            assert disk.free.wait(60)
            disk.writing -= 1
            if disk.error:
                raise disk.error
        replace(source, target)

    monkeypatch.setattr(os, "replace", slowly)
    return disk


def at_step(step, action):
    return Hooks(on_step=lambda _, record: record["step"] == step and action())


def test_training_goes_on_during_a_save_which_holds_the_step_that_it_was_begun_at(disk):
    def release():
        assert checkpoints("run") == []
        disk.free.set()

    trainer_for(Large(), callbacks=[at_step(5, release)]).fit(
        ones(7), epochs=1, run_dir="run", save_every=3, keep_checkpoints=9
    )
    saved = [torch.load(path, weights_only=True)["model"] for path in checkpoints("run")]
    assert [(each["w"].item(), each["trail"].unique().tolist()) for each in saved] == [(-3, [3]), (-6, [6]), (-7, [7])]
    assert disk.most == 1


def test_a_failed_write_is_raised_at_the_next_step(disk):
    def fail():
        disk.error = OSError(28, "No space left on device")
        disk.free.set()
        next(thread for thread in threading.enumerate() if thread.name == "treadle-save").join()

    model = Large()
    with pytest.raises(treadle.CheckpointError, match="No space left"):
        trainer_for(model, callbacks=[at_step(5, fail)]).fit(ones(50), epochs=1, run_dir="run", save_every=3)
    assert (model.w.item(), os.listdir("run/checkpoints")) == (-5, [])


def test_an_error_in_training_still_waits_for_the_save(disk):
    callbacks = [at_step(4, threading.Timer(0.3, disk.free.set).start), crash_at(4)]
    with pytest.raises(Crash):
        trainer_for(Large(), callbacks=callbacks).fit(ones(9), epochs=1, run_dir="run", save_every=3)
    assert [path.name for path in checkpoints("run")] == ["step-00000003.pt"]


def test_a_snapshot_uses_the_same_buffers_again_and_keeps_ties_and_layouts():
    saver, live = AsyncWriter(), Large().trail
    first = saver.snapshot({"a": live, "tied": live, "part": live[:, :4].bfloat16(), "rows": [1]})
    live += 1
    assert (first["a"].any(), first["a"] is first["tied"], first["a"].stride()) == (False, True, live.stride())
    second = saver.snapshot({"a": live, "view": live[1:]})
    assert second["a"].data_ptr() == first["a"].data_ptr()
    assert_equal(second, {"a": live, "view": live[1:]})
    assert second["view"].untyped_storage().nbytes() == live[1:].nbytes
