import json
import shutil
import unittest.mock

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import treadle
from tests.helpers import (
    Augmented,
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
    on_disk,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from treadle import Fork
from treadle.data import Mix
from treadle.training.checkpointing.checkpointer import Checkpointer

pytestmark = on_purpose("ema-too-slow", "unshuffled")


def record_of(run_dir):
    return json.loads((run_dir / "run.json").read_text())


@pytest.fixture
def parent(tmp_path):
    noisy_job().fit(run_dir=tmp_path / "parent", keep_every=2)
    return tmp_path / "parent"


@pytest.mark.parametrize("step", [0, 2, 6, 9, None])
def test_a_fork_without_changes_equals_its_parent_and_leaves_it_alone(parent, tmp_path, step):
    before = files_in(parent)
    noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(parent, step))
    assert_equal(on_disk(tmp_path / "fork"), on_disk(parent))
    assert files_in(parent) == before
    described = {"run_dir": str(parent), "skip_batches": 0, "restart_schedule": False}
    assert record_of(tmp_path / "fork")["parent"] == described | {"step": 9 if step is None else step}


def test_a_fork_needs_no_directory(parent):
    expected = finished(noisy_job())
    assert_equal(finished(noisy_job(), start_from=Fork(parent, 4)), expected)


def test_a_fork_resumes_from_its_own_checkpoint_though_the_parent_has_gone(parent, tmp_path):
    fork = Fork(parent, 4, skip_batches=1)
    noisy_job(lr=0.01).fit(run_dir=tmp_path / "whole", start_from=fork)
    with pytest.raises(Crash):
        noisy_job(lr=0.01, trainer={"callbacks": [crash_at(5)]}).fit(run_dir=tmp_path / "cut", start_from=fork)
    shutil.rmtree(parent)
    noisy_job(lr=0.01).fit(run_dir=tmp_path / "cut", start_from=fork)
    assert_equal(on_disk(tmp_path / "cut"), on_disk(tmp_path / "whole"))
    assert record_of(tmp_path / "cut")["changes"] == [{"step": 4, "name": "optimizer.lr", "old": 0.05, "new": 0.01}]
    assert checkpoints(tmp_path / "cut")[0].name == "step-00000004.pt"


def test_the_best_model_carries_over_unless_it_is_scored_in_another_way(parent, tmp_path):
    at_fork = torch.load(parent / "checkpoints/step-00000004.pt")["best"]["best"]
    for name, batches in [("same", None), ("other", 1)]:
        job = noisy_job(trainer={"callbacks": [stop_at(5)]})
        job.fit(run_dir=tmp_path / name, start_from=Fork(parent, 4), validate_batches=batches)
    assert_equal(torch.load(tmp_path / "same/best.pt")["model"], at_fork["model"])
    assert not (tmp_path / "other/best.pt").exists()


def numbers(kind):
    values = [torch.tensor(float(n)) for n in range(5)]
    return {
        "Loader": lambda: treadle.Loader(values, 1),
        "sampler": lambda: treadle.Loader(values, 1, sampler=range(5)),
        "DataLoader": lambda: DataLoader(values),
        "list": lambda: [value[None] for value in values],
        "Stream": lambda: treadle.Loader(treadle.data.Stream(["all"], lambda _: iter(values), shuffle=False), 1),
    }[kind]()


def seen_by(data, run_dir, *callbacks, accumulate=1, **options):
    seen = []

    def step(model, batch):
        seen.append(int(batch))
        return model(batch).mean()

    trainer_for(Weight(), step=step, callbacks=callbacks, accumulate=accumulate).fit(data, run_dir=run_dir, **options)
    return seen


@pytest.mark.parametrize("kind", ["Loader", "sampler", "DataLoader", "list", "Stream"])
@pytest.mark.parametrize(("step", "skip"), [(0, 2), (2, 1), (2, 3), (2, 9), (4, 50)])
def test_skipped_batches_are_passed_over_into_later_epochs(tmp_path, kind, step, skip):
    whole = seen_by(numbers(kind), tmp_path / "parent", epochs=3, keep_every=2)
    options = {"epochs": 3, "start_from": Fork(tmp_path / "parent", step, skip_batches=skip)}
    assert seen_by(numbers(kind), tmp_path / "fork", **options) == whole[step + skip :]

    def crash(trainer, record):
        raise Crash

    with pytest.raises(Crash):
        seen_by(numbers(kind), tmp_path / "cut", Hooks(on_start=crash), **options)
    assert seen_by(numbers(kind), tmp_path / "cut", **options) == whole[step + skip :]


def test_a_batch_that_cannot_be_loaded_can_be_skipped(tmp_path):
    class Broken(Augmented):
        def __getitem__(self, index):
            return torch.tensor(1 / (index - 2) * 0 + index)

    with pytest.raises(treadle.DataError, match="example 2"):
        seen_by(treadle.Loader(Broken(5), 1), tmp_path / "parent", epochs=1)
    fork = Fork(tmp_path / "parent", skip_batches=1)
    assert seen_by(treadle.Loader(Broken(5), 1), tmp_path / "fork", epochs=1, start_from=fork) == [3, 4]


def rates_of(run_dir, schedule, *callbacks, **options):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainer = trainer_for(model, optimizer=optimizer, scheduler=schedule(optimizer), callbacks=callbacks)
    trainer.fit(ones(100), run_dir=run_dir, log_every=1, **options)
    return [line["lr"] for line in log_of(run_dir)], model.w.item()


def halving(optimizer):
    return treadle.per_step(lr_scheduler.ExponentialLR(optimizer, 0.5))


def decay(optimizer):
    return treadle.per_step(lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4))


@on_purpose("lr-collapses")
@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (lambda _: None, decay, [1, 1, 1, 0.75, 0.5, 0.25]),
        (halving, decay, [1, 0.5, 1, 0.75, 0.5, 0.25]),
        (halving, halving, [1, 0.5, 1, 0.5, 0.25, 0.125]),
    ],
)
def test_a_restarted_schedule_begins_at_the_fork_and_survives_a_resume(tmp_path, before, after, expected):
    rates_of(tmp_path / "parent", before, steps=4, keep_every=2)
    options = {"steps": 6, "start_from": Fork(tmp_path / "parent", 2, restart_schedule=True)}
    rates_of(tmp_path / "fork", after, stop_at(4), **options)
    rates, weight = rates_of(tmp_path / "fork", after, **options)
    assert rates == pytest.approx(expected)
    assert weight == pytest.approx(-sum(expected))


@on_purpose("lr-collapses")
def test_a_new_schedule_that_is_not_restarted_is_followed_from_the_forks_step(tmp_path, capsys):
    rates_of(tmp_path / "parent", halving, steps=2)
    rates, _ = rates_of(tmp_path / "fork", decay, steps=4, start_from=Fork(tmp_path / "parent"))
    assert rates == pytest.approx([1, 0.5, 0.5, 0.25])
    assert "To start it here, pass restart_schedule" in capsys.readouterr().out


def test_a_restarted_plateau_scheduler_has_its_first_rate_and_no_best(tmp_path):
    def fit(name, **options):
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        trainer = trainer_for(model, optimizer=optimizer, scheduler=plateau)
        return trainer.fit(ones(1), [-torch.ones(1)], run_dir=tmp_path / name, **options)["lr"]

    assert fit("parent", epochs=3) == [1, 1, 0.5]
    assert fit("fork", epochs=6, start_from=Fork(tmp_path / "parent", restart_schedule=True))[3:] == [1, 1, 0.5]


def test_a_run_that_failed_before_its_first_checkpoint_is_forked_at_step_0(tmp_path):
    job = noisy_job(config={"width": 8}, trainer={"callbacks": [crash_at(2)]})
    with pytest.raises(Crash):
        job.fit(run_dir=tmp_path / "parent")
    with pytest.raises(treadle.CheckpointError, match=r"no checkpoint yet. To start as it did, fork from step 0"):
        noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(tmp_path / "parent"))
    with pytest.raises(treadle.ConfigError, match="this Trainer has trained them"):
        job.fit(run_dir=tmp_path / "fork", start_from=Fork(tmp_path / "parent", 0))
    noisy_job(seed=1, config={"width": 8}).fit(run_dir=tmp_path / "fork", start_from=Fork(tmp_path / "parent", 0))
    assert record_of(tmp_path / "fork")["changes"] == [{"step": 0, "name": "seed", "old": 0, "new": 1}]


def test_a_fork_that_cannot_be_made_is_refused_before_training(parent, tmp_path):
    def refused(kind, message, fork, run_dir=tmp_path / "fork", **job):
        with pytest.raises(kind, match=message):
            noisy_job(trainer={"callbacks": [crash_at(*range(20))]} | job.pop("trainer", {}), **job).fit(
                run_dir=run_dir, start_from=fork
            )
        assert not (tmp_path / "fork/run.json").exists()

    refused(treadle.CheckpointError, "no checkpoint of step 5. The nearest are of steps 2, 4, 6, 8, 9", Fork(parent, 5))
    refused(treadle.ConfigError, "is not a run's directory", Fork(tmp_path / "missing"))
    refused(treadle.ConfigError, "Give it another run_dir", Fork(parent, 2), run_dir=parent)
    refused(treadle.ConfigError, "must be a treadle.Fork", str(parent))
    refused(treadle.ConfigError, "nothing to train. Raise epochs or steps", Fork(parent), lr=0.1)
    refused(treadle.ConfigError, "needs a scheduler", Fork(parent, 2, 0, True), trainer={"scheduler": None})
    refused(treadle.ResumeError, "does not fit this fork", Fork(parent, 2), model=lambda: torch.nn.Linear(4, 2))


@pytest.mark.parametrize("arguments", [(None,), ("a", -1), ("a", 1.5), ("a", 1, -1), ("a", 1, 0, "yes")])
def test_bad_arguments_of_a_fork_are_refused(arguments):
    with pytest.raises(treadle.ConfigError):
        Fork(*arguments)


def test_a_fork_into_the_directory_of_another_run_says_that_it_has_no_effect(parent, tmp_path):
    noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(parent, 2))
    noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(parent / "../parent"))  # the same fork
    with pytest.warns(treadle.TreadleWarning, match=r"\[fork-ignored\].*step=2"):
        noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(parent, 4))


def trained_on(data, run_dir, *callbacks, **options):
    seen = []

    def step(model, batch):
        seen.extend(batch.int().tolist())
        return model(batch).mean()

    trainer_for(Weight(), step=step, callbacks=callbacks).fit(data, run_dir=run_dir, **options)
    return seen


def trained_on_after_a_crash(make_data, run_dir, **options):
    """What a fork trains on when it resumes from the checkpoint of its start."""
    with pytest.raises(Crash):
        trained_on(make_data(), run_dir, crash_at(*range(99), hook="on_start"), **options)
    return trained_on(make_data(), run_dir, **options)


@pytest.mark.parametrize(("skip", "expected"), [(1, [10, 11, *range(12)]), (5, [6, 7, 8, 9, 10, 11])])
def test_skipped_batches_have_the_forks_batch_size(tmp_path, skip, expected):
    def data(size=2):
        return treadle.Loader(torch.arange(12.0), size)

    trained_on(data(4), tmp_path / "parent", steps=2)
    options = {"epochs": 2, "start_from": Fork(tmp_path / "parent", skip_batches=skip)}
    assert trained_on(data(), None, **options) == expected
    assert trained_on_after_a_crash(data, tmp_path / "cut", **options) == expected


class Noted:
    def __init__(self, first, length):
        self.rows, self.read = range(first, first + length), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        self.read.append(self.rows[row])
        return torch.tensor(float(self.rows[row]))


@pytest.mark.parametrize(("size", "skip"), [(23, 2), (23, 5), (23, 14), (4, 1)])
def test_a_fork_skips_the_batches_of_its_own_mix_and_loads_none_of_them(tmp_path, size, skip):
    def data(weights=(1, 3), size=size, batch_size=3):
        mix = Mix({"a": Noted(0, 7), "b": Noted(100, 11)}, dict(zip("ab", weights, strict=True)), size)
        return treadle.Loader(mix, batch_size, drop_last=True)

    trained_on(data((3, 1), 23, 4), tmp_path / "parent", steps=2)
    unskipped = trained_on(data(), None, epochs=4, start_from=Fork(tmp_path / "parent"))
    options = {"epochs": 4, "start_from": Fork(tmp_path / "parent", skip_batches=skip)}
    loader = data()
    assert trained_on(loader, None, **options) == unskipped[3 * skip :] != []
    assert sorted(row for each in loader.dataset.sources.values() for row in each.read) == sorted(unskipped[3 * skip :])
    assert trained_on_after_a_crash(data, tmp_path / "cut", **options) == unskipped[3 * skip :]


def test_skipping_a_whole_epoch_repeats_no_validation_and_costs_no_patience(tmp_path):
    def fit(**options):
        return trainer_for(Weight()).fit(ones(2), ones(1), epochs=4, best=treadle.Best(patience=1), **options)

    fit(run_dir=tmp_path, keep_every=2)
    assert fit(start_from=Fork(tmp_path, 2, skip_batches=2))["step"] == [2, 4, 6]


def test_an_epoch_that_is_skipped_from_step_0_steps_its_scheduler_without_a_warning(parent):
    assert noisy_job().fit(start_from=Fork(parent, 0, skip_batches=4))["lr"] == pytest.approx([0.035, 0.0245])


@on_purpose("lr-collapses")
def test_a_scheduler_that_has_been_stepped_can_be_loaded_but_not_restarted_or_changed(tmp_path):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainer = trainer_for(model, optimizer=optimizer, scheduler=halving(optimizer))
    trainer.fit(ones(9), steps=4, keep_every=2, run_dir=tmp_path)
    assert trainer.fit(ones(9), steps=3, start_from=Fork(tmp_path, 2))["lr"] == [0.25]
    with pytest.raises(treadle.ResumeError, match="stepped by an earlier fit"):
        trainer.fit(ones(9), steps=4, start_from=Fork(tmp_path, 2, restart_schedule=True))
    optimizer.param_groups[0]["lr"] = 0.3
    with pytest.raises(treadle.ResumeError, match="stepped by an earlier fit"):
        trainer.fit(ones(9), steps=4, start_from=Fork(tmp_path, 2))


def test_a_fork_that_trains_nothing_is_refused_or_says_so(parent, capsys):
    with pytest.raises(treadle.ConfigError, match="count from the start of the parent"):
        noisy_job().fit(steps=2, start_from=Fork(parent, 6))
    noisy_job().fit(start_from=Fork(parent, 6, skip_batches=50))
    assert "Nothing is left to train." in capsys.readouterr().out


def test_step_0_of_a_fork(parent, tmp_path):
    noisy_job().fit(run_dir=tmp_path / "late", start_from=Fork(parent, 8))
    with pytest.raises(treadle.CheckpointError, match=r"has no step 0, as it began at step 8 of .*parent"):
        noisy_job().fit(start_from=Fork(tmp_path / "late", 0))
    noisy_job().fit(run_dir=tmp_path / "early", start_from=Fork(parent, 0, skip_batches=8))
    noisy_job().fit(run_dir=tmp_path / "fork", steps=1, start_from=Fork(tmp_path / "early", 0))
    assert record_of(tmp_path / "fork")["changes"] == [{"step": 0, "name": "skip_batches", "old": 8, "new": 0}]


def test_a_fork_at_step_0_of_a_trainers_second_run_has_that_runs_batches(tmp_path):
    def orders(*calls):
        treadle.seed(0)
        seen = []
        trainer = trainer_for(Weight(), step=lambda model, batch: seen.append(batch.tolist()) or model(batch).mean())
        for options in calls:
            trainer.fit(treadle.Loader(torch.arange(9.0), 9, shuffle=True), epochs=1, **options)
        return seen

    first, second = orders({}, {"run_dir": tmp_path})
    assert orders({"start_from": Fork(tmp_path, 0)}) == [second] != [first]


def test_a_fork_that_was_killed_before_its_first_save_begins_again_and_leaves_no_best_model(parent, tmp_path):
    for name in ("again", "other"):
        with unittest.mock.patch.object(Checkpointer, "save", side_effect=Crash), pytest.raises(Crash):
            noisy_job().fit(run_dir=tmp_path / name, start_from=Fork(parent, 6))
    noisy_job().fit(run_dir=tmp_path / "again", start_from=Fork(parent, 6))
    assert_equal(on_disk(tmp_path / "again"), on_disk(parent))
    trainer_for(Weight()).fit(ones(2), epochs=1, run_dir=tmp_path / "other")
    assert treadle.load_weights(Weight(), tmp_path / "other").w.item() == -2


def test_a_fork_at_step_0_needs_no_intact_checkpoint(parent, tmp_path):
    checkpoints(parent)[0].write_bytes(checkpoints(parent)[0].read_bytes()[:999])
    noisy_job().fit(run_dir=tmp_path / "fork", start_from=Fork(parent, 0))
    assert_equal(on_disk(tmp_path / "fork"), on_disk(parent))
