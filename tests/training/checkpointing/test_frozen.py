"""`save_frozen=False`."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.nn.utils import prune

import treadle
from tests.helpers import (
    Augmented,
    Crash,
    Hooks,
    assert_equal,
    checkpoints,
    crash_at,
    files_in,
    finished,
    on_purpose,
    stop_at,
    trainer_for,
)

BASE = {"base.weight", "base.bias", "twin.weight", "twin.bias"}


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.twin, self.head = nn.Linear(4, 600), nn.Linear(4, 600), nn.Linear(600, 2)
        self.twin.weight = self.base.weight
        self.base.requires_grad_(False)
        self.twin.requires_grad_(False)

    def forward(self, x):
        return self.head(self.base(x).tanh() + self.twin(x).sin())


def probe(seed=0):
    treadle.seed(seed)
    return Probe()


def job(*callbacks, model=None, ema=None, **fit):
    """Three steps an epoch. SGD keeps no state that would show what has trained, and the first epoch is the best."""
    model = model or probe()
    treadle.seed(0)
    epoch = Hooks(on_evaluate=lambda trainer, record: trainer.log({"age_loss": record["epoch"]}))
    trainer = trainer_for(model, nn.CrossEntropyLoss(), lr=0.01, ema=ema, callbacks=[epoch, *callbacks])
    train, valid = treadle.Loader(Augmented(12), 4, shuffle=True), treadle.Loader(Augmented(5), 5)
    return treadle.Job(trainer, train, valid, **{"epochs": 3, "best": treadle.Best("age_loss")} | fit)


def at(**changes):
    """A callback that changes the model after some steps, as in `at(step_4=function)`."""
    return Hooks(on_step=lambda trainer, record: changes.get(f"step_{record['step']}", id)(trainer.model))


def last(run_dir="run"):
    return torch.load(checkpoints(run_dir)[-1], weights_only=True)


def weights(run_dir, which):
    return treadle.load_weights(probe(), run_dir, which).state_dict()


def test_files_hold_a_digest_in_the_place_of_each_frozen_parameter():
    job(ema=0.5).fit(run_dir="run", save_frozen=False)
    checkpoint, best = last(), torch.load("run/best.pt", weights_only=True)
    for held in (checkpoint["model"], checkpoint["ema"], checkpoint["best"]["best"]["model"], best["model"]):
        assert set(held) == {"head.weight", "head.bias"}
    expected = hashlib.sha256(b"torch.float32[600, 4]" + probe().base.weight.numpy().tobytes()).hexdigest()
    for file in (checkpoint, best):
        assert (file["format"], set(file["left_out"]["model"])) == (2, BASE)
        assert file["left_out"]["model"]["twin.weight"] == expected


def swap_rows(model):
    model.base.weight.data[[0, 300]] = model.base.weight.data[[300, 0]]


def replace_data(model):
    model.base.bias.data = model.base.bias.data * 0.5


CHANGES = {
    "unfrozen": (at(step_4=lambda model: model.base.bias.requires_grad_(True)), {"base.bias"}),
    "unfrozen and refrozen between saves": (
        at(step_4=lambda model: model.twin.requires_grad_(True), step_5=lambda model: model.twin.requires_grad_(False)),
        {"twin.weight", "twin.bias", "base.weight"},
    ),
    "rows swapped in .data": (at(step_4=swap_rows), {"base.weight", "twin.weight"}),
    "signs flipped": (at(step_4=lambda model: model.base.weight.data[:, 1::2].neg_()), {"base.weight", "twin.weight"}),
    "new .data": (at(step_4=replace_data), {"base.bias"}),
    "changed in the best model only": (
        Hooks(
            on_step=lambda trainer, record: record["step"] == 2 and trainer.model.base.bias.data.neg_(),
            on_validation=lambda trainer, record: record["step"] == 3 and trainer.model.base.bias.data.neg_(),
        ),
        {"base.bias"},
    ),
}


@pytest.mark.parametrize(
    ("change", "ema"), [*((change, None) for change in CHANGES), ("unfrozen and refrozen between saves", 0.5)]
)
def test_whatever_has_changed_is_saved_and_the_run_equals_one_that_saves_everything(change, ema):
    callback, changed = CHANGES[change]
    expected = finished(job(callback, ema=ema), run_dir="whole")
    job(callback, stop_at(3, hook="on_validation"), ema=ema).fit(run_dir="run", save_frozen=False)
    job(callback, stop_at(7), ema=ema).fit(run_dir="run", save_frozen=False)
    assert_equal(finished(job(callback, ema=ema), run_dir="run", save_frozen=False), expected)
    assert set(last()["left_out"]["model"]) == BASE - changed
    assert_equal(weights("run", "last"), weights("whole", "last"))
    assert_equal(weights("run", "best"), expected["model"])
    Path("run/best.pt").unlink()
    assert_equal(weights("run", "best"), expected["model"])


@pytest.mark.parametrize("first", [True, False])
def test_a_model_that_has_trained_in_this_process_is_not_taken_for_the_one_that_was_built(first):
    callback, changed = CHANGES["unfrozen and refrozen between saves"]
    made = job(callback, stop_at(7), best=None)
    made.fit(run_dir="run", save_frozen=first)
    made.fit(run_dir="run", save_frozen=False)
    assert set(last()["left_out"]["model"]) == BASE - changed
    assert_equal(weights("run", "last"), finished(job(callback, best=None))["model"])


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("spelling", ["run", "run/../run"])
def test_a_model_that_was_given_the_runs_own_weights_is_not_taken_for_the_one_that_was_built(first, spelling):
    callback, _ = CHANGES["unfrozen and refrozen between saves"]
    job(callback, stop_at(7), best=None).fit(run_dir="run", save_frozen=first)
    model = treadle.load_weights(probe(), spelling)
    job(callback, model=model, best=None).fit(run_dir="run", save_frozen=False)
    assert_equal(weights("run", "last"), finished(job(callback, best=None))["model"])


def test_frozen_weights_from_another_run_are_left_out():
    job(CHANGES["unfrozen"][0], best=None).fit(run_dir="earlier")
    job(model=treadle.load_weights(probe(), "earlier")).fit(run_dir="run", save_frozen=False)
    assert set(last()["left_out"]["model"]) == BASE


@pytest.mark.parametrize("trains", ["until step 4", "from step 4"])
def test_what_a_fit_without_a_directory_has_trained_is_saved_even_inside_another_model(trains):
    model = probe()
    model.twin.bias.requires_grad_(trains == "until step 4")
    job(at(step_4=lambda model: model.twin.bias.requires_grad_(trains == "from step 4")), model=model, best=None).fit()
    model.twin.requires_grad_(False)
    job(model=(outer := nn.Sequential(model))).fit(run_dir="run", save_frozen=False)
    assert set(last()["left_out"]["model"]) == {"0.base.weight", "0.base.bias", "0.twin.weight"}
    assert_equal(treadle.load_weights(nn.Sequential(probe()), "run").state_dict(), outer.state_dict())


@on_purpose("params-not-optimized")
def test_what_on_start_freezes_and_what_no_optimizer_has_are_left_out_too():
    model = probe().requires_grad_(True)
    optimizer = torch.optim.SGD([*model.head.parameters(), model.base.bias], lr=0.01)
    freeze = Hooks(on_start=lambda trainer, _: trainer.model.base.bias.requires_grad_(False))
    trainer = trainer_for(model, nn.CrossEntropyLoss(), optimizer=optimizer, callbacks=[freeze])
    trainer.fit(treadle.Loader(Augmented(4), 4), epochs=1, run_dir="run", save_frozen=False)
    assert set(last()["left_out"]["model"]) == BASE
    assert_equal(weights("run", "last"), model.state_dict())


def test_a_loss_with_a_frozen_network_is_left_out_too():
    class Perceptual(nn.Module):
        def __init__(self):
            super().__init__()
            self.features = nn.Linear(2, 2).requires_grad_(False)

        def forward(self, preds, targets):
            return nn.functional.cross_entropy(self.features(preds), targets)

    def fitted(epochs, run_dir, shift=0.0):
        trainer = trainer_for(probe(), loss := Perceptual(), lr=0.01)
        loss.features.bias.add_(shift)
        trainer.fit(treadle.Loader(Augmented(4), 4), epochs=epochs, run_dir=run_dir, save_frozen=False)
        return trainer.model.state_dict()

    fitted(1, "run")
    assert last()["loss_fn"] == {}
    with pytest.raises(treadle.ResumeError, match=r'from the loss_fn, and there "features\.bias"'):
        fitted(2, "run", shift=1.0)
    assert_equal(fitted(2, "run"), fitted(2, None))


def test_a_frozen_parameter_that_a_callback_prunes_is_saved():
    callback = at(step_4=lambda model: prune.l1_unstructured(model.twin, "bias", 0.5))
    job(callback, stop_at(5), best=None).fit(run_dir="run", save_frozen=False)
    expected = finished(job(callback, best=None))
    assert_equal(finished(job(best=None), run_dir="run", save_frozen=False), expected)
    assert_equal(weights("run", "last"), expected["model"])


def test_the_weights_of_an_optimizers_eval_mode_lack_them_too():
    class Shifting(torch.optim.SGD):
        def train(self):
            model.head.bias.data.fill_(0)

        def eval(self):
            model.head.bias.data.fill_(1)

    model = probe()
    trainer = trainer_for(model, nn.CrossEntropyLoss(), optimizer=Shifting(model.parameters(), lr=0.01))
    trainer.fit(treadle.Loader(Augmented(4), 4), epochs=1, run_dir="run", save_frozen=False)
    assert set(last()["eval_model"]) == {"head.weight", "head.bias"}
    assert_equal(weights("run", "last"), model.state_dict())


def test_it_can_be_switched_on_and_off():
    formats = []
    for step, save_frozen in [(4, True), (5, False), (7, True), (8, False)]:
        job(stop_at(step)).fit(run_dir="run", save_frozen=save_frozen)
        best = torch.load("run/best.pt", weights_only=True)
        formats.append((last()["format"], len(last()["model"]), best["format"], len(best["model"])))
    assert formats == [(1, 6, 1, 6), (2, 2, 2, 2)] * 2
    assert_equal(finished(job(), run_dir="run"), finished(job()))


def one_bit_off():
    model = probe()
    model.twin.bias.view(torch.int32)[7] ^= 1
    return model


@pytest.mark.parametrize("other", [one_bit_off, lambda: probe().double()])
def test_a_model_with_other_frozen_weights_is_refused_and_nothing_changes(other):
    job(stop_at(4)).fit(run_dir="run", save_frozen=False)
    before, model = files_in("run"), other()
    message = r"save_frozen=False.*\.(bias|weight)\" differs.*pretrained"
    with pytest.raises(treadle.ResumeError, match=message):
        job(model=model).fit(run_dir="run")
    with pytest.raises(treadle.ResumeError, match=message):
        job(model=model).fit(run_dir="fork", start_from=treadle.Fork("run"))
    for which in ("best", "last", 3):
        with pytest.raises(treadle.CheckpointError, match=message):
            treadle.load_weights(model, "run", which)
    assert_equal(model.state_dict(), other().state_dict())
    assert files_in("run") == before


@pytest.mark.parametrize("save_frozen", [True, False])
def test_a_fork_equals_its_parent(save_frozen):
    expected = finished(job(), run_dir="run", save_frozen=False, keep_every=4)
    fork = finished(job(), run_dir="fork", start_from=treadle.Fork("run", 4), save_frozen=save_frozen)
    assert_equal(fork, expected)
    assert len(last("fork")["model"]) == (6 if save_frozen else 2)


def test_final_weights_hold_the_frozen_ones_that_on_end_changed():
    made = job(Hooks(on_end=lambda trainer, _: trainer.model.base.bias.data.add_(1)))
    made.fit(run_dir="run", save_frozen=False)
    assert set(torch.load("run/final.pt", weights_only=True)["model"]) == {"base.bias", "head.weight", "head.bias"}
    assert_equal(weights("run", None), made.trainer.model.state_dict())


def test_so_does_the_best_model_of_a_trial_that_a_callback_has_pruned():
    made = job(at(step_2=replace_data), crash_at(3, hook="on_validation"))
    with pytest.raises(Crash):
        made.fit(run_dir="run", save_frozen=False)
    assert set(torch.load("run/best.pt", weights_only=True)["model"]) == {"base.bias", "head.weight", "head.bias"}
    assert_equal(weights("run", "best"), made.trainer.model.state_dict())


def test_export_writes_what_the_run_holds_and_says_so(capsys):
    made = job()
    made.fit(run_dir="run", save_frozen=False)
    with safe_open(treadle.export("run"), "pt") as file:
        assert set(json.loads(file.metadata()["left_out"])) == BASE
        exported = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118, as it is no dict
    assert_equal(exported, made.trainer.model.head.state_dict(prefix="head."))
    assert "lacks the 4 frozen tensors" in capsys.readouterr().err
