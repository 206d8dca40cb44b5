"""Spikes in the log. The losses are planted: a batch is the number that its loss is to be."""

import pickle
import shlex

import pytest
import torch

import treadle
from tests.helpers import Weight, checkpoints, log_of, stop_at, trainer_for


def planted(model, batch):
    """A loss of `batch[:, 0]`, whose gradient is `batch[:, 1]`."""
    return (batch[:, 0] + (model.w - model.w.detach()) * batch[:, 1]).mean()


def batches_of(losses=(), norms=(), *, usual=2.0, steps=60, size=4):
    losses, norms = dict(losses), dict(norms)
    return [torch.tensor([[losses.get(step, usual), norms.get(step, 1.0)]] * size) for step in range(1, steps + 1)]


def spikes_of(batches, run_dir="run", log_every=10, **options):
    trainer_for(Weight(), step=planted, **options).fit(batches, epochs=1, run_dir=run_dir, log_every=log_every)
    return [(line["step"], line["spike_step"], line["spike_size"]) for line in log_of(run_dir) if "spike_step" in line]


def test_the_line_that_covers_a_spike_has_its_step_and_size():
    assert spikes_of(batches_of({23: 16.0, 27: 40.0, 28: 20.0, 50: 8.0})) == [(30, 27, 20.0), (50, 50, 4.0)]


def test_a_spike_is_no_column_of_the_history():
    history = trainer_for(Weight(), step=planted).fit(batches_of({60: 40.0}), epochs=1, run_dir="run")
    assert log_of("run")[-1]["spike_step"] == 60
    assert not [name for name in history if "spike" in name]


def test_a_spike_in_the_gradient_norm_is_noticed_at_any_step_that_clips():
    assert spikes_of(batches_of(norms={33: 64.0}), clip_norm=1.0) == [(40, 33, 64.0)]


def test_without_clipping_the_norms_of_logged_steps_are_judged():
    assert spikes_of(batches_of(norms={44: 64.0}), log_every=2) == [(44, 44, 64.0)]


def test_with_accumulation_the_step_is_judged_by_its_mean():
    assert spikes_of(batches_of({45: 38.0}), accumulate=2) == [(30, 23, 10.0)]


def test_a_climb_over_several_steps_is_a_spike():
    assert spikes_of(batches_of({30 + k: 2 * 1.25**k for k in range(1, 9)})) == [(40, 38, pytest.approx(1.25**8))]


def test_a_loss_that_stays_at_a_new_level_soon_counts_as_usual():
    marked = spikes_of(batches_of(dict.fromkeys(range(101, 301), 4.0), steps=300))
    assert marked == [(110, 101, 2.0)]


@pytest.mark.parametrize(
    "losses",
    [
        dict.fromkeys(range(11, 301), 1e-4) | {250: 0.1},
        {step: 1.01 - step / 100 for step in range(1, 301)} | {250: 0.5},
    ],
    ids=["a small rise from near zero", "a loss that can be negative"],
)
def test_what_is_no_spike(losses):
    assert spikes_of(batches_of(losses, steps=300)) == []


def test_a_short_last_batch_may_stray_further():
    batches = batches_of(size=64)
    assert spikes_of([*batches, torch.tensor([[10.0, 1.0]])]) == []
    assert spikes_of([*batches, torch.tensor([[1000.0, 1.0]])], "other") == [(61, 61, 500.0)]


@pytest.mark.parametrize("stop", [5, 22, 23, 25])
def test_a_resumed_run_has_the_same_marks(stop):
    batches = batches_of({23: 16.0}, {47: 64.0})
    spikes_of(batches, clip_norm=1.0, callbacks=[stop_at(stop)])
    assert spikes_of(batches, clip_norm=1.0) == [(30, 23, 8.0), (50, 47, 64.0)]


def test_a_checkpoint_from_before_spikes_were_noticed_resumes():
    batches = batches_of({45: 16.0})
    spikes_of(batches, callbacks=[stop_at(20)])
    state = torch.load(path := checkpoints("run")[-1], weights_only=True)
    del state["meter"]["spikes"]
    treadle.runs.checkpoint.write_checkpoint(path, state)
    assert spikes_of(batches) == [(50, 45, 8.0)]


def test_the_error_for_a_nan_has_its_step_and_the_command_that_explains_it():
    with pytest.raises(treadle.NonFiniteError) as caught:
        spikes_of(batches_of({7: float("nan")}), "my runs/$a")
    assert caught.value.step == pickle.loads(pickle.dumps(caught.value)).step == 7
    command = shlex.split(str(caught.value).rpartition("run: ")[2])
    assert command == ["treadle", "explain", "recipe.py", "--run-dir", "my runs/$a", "--step", "7"]


def test_a_run_without_a_directory_is_offered_no_command():
    with pytest.raises(treadle.NonFiniteError) as caught:
        trainer_for(Weight(), step=planted).fit(batches_of({7: float("nan")}), epochs=1)
    assert caught.value.step == 7
    assert "explain" not in str(caught.value)
