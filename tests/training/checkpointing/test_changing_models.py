"""Runs in which a step function has state, or a callback prunes the model or sets its weights."""

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import treadle
from tests.helpers import (
    Augmented,
    Carrying,
    Hooks,
    Weight,
    assert_equal,
    noisy_job,
    noisy_model,
    ones,
    outcome,
    stop_at,
    trainer_for,
)


def carrying(*callbacks, steps=lambda: {"step": Carrying()}, valid=True, **options):
    treadle.seed(0)
    trainer = trainer_for(noisy_model(), **steps(), lr=0.1, callbacks=callbacks)
    loaders = treadle.Loader(Augmented(12), 4, shuffle=True), treadle.Loader(Augmented(4), 2) if valid else None
    trainer.fit(*loaders, epochs=3, best=None, **options)
    return outcome(trainer)


class NoCallback(Carrying):
    def on_gpu(self):
        return False


STEPS = {
    "object": lambda: {"step": Carrying()},
    "method": lambda: {"step": NoCallback().__call__},
    "decorated": lambda: {"step": torch.enable_grad()(Carrying().__call__)},
    "compiled": lambda: {"step": torch.compile(Carrying(), backend="eager")},
    "eval_step": lambda: {"step": Carrying(), "eval_step": Carrying()},
}


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] if k == "compiled" else []) for k in STEPS])
def test_a_step_function_with_state_resumes_exactly(kind):
    carrying(stop_at(4), steps=STEPS[kind], run_dir="run")
    assert_equal(carrying(steps=STEPS[kind], run_dir="run"), carrying(steps=STEPS[kind]))


def test_validation_leaves_its_state_as_it_was():
    assert_equal(carrying(validate_every=1)["model"], carrying(valid=False)["model"])


@pytest.mark.filterwarnings(r"ignore:\[nonfinite")
def test_a_skipped_step_does_too():
    def run(batches):
        treadle.seed(0)
        trainer = trainer_for(nn.Linear(2, 2), step=Carrying(), on_nonfinite="skip")
        trainer.fit([(x, torch.tensor([0])) for x in batches], epochs=1)
        return trainer.model.state_dict()

    good = torch.ones(1, 2)
    assert_equal(run([good, good * torch.nan, good]), run([good, good]))


def test_half_of_the_state_protocol_is_refused():
    step = type("Half", (), {"__call__": lambda self, model, batch: 0, "state_dict": dict})()
    with pytest.raises(treadle.ConfigError, match="both state_dict and load_state_dict"):
        trainer_for(Weight(), step=step)


def prune_at(*steps):
    def callback(trainer, record):
        if record["step"] in steps:
            prune.l1_unstructured(trainer.model[0], "weight", 0.25)

    return Hooks(on_step=callback)


def pruned_job(*callbacks):
    return noisy_job(trainer={"callbacks": [prune_at(4, 7), *callbacks]}, best=treadle.Best("train_loss", "max"))


@pytest.mark.parametrize("same_job", [False, True])
def test_a_model_that_is_pruned_after_its_best_epoch_keeps_its_last_weights_and_resumes(same_job, capsys):
    whole = pruned_job()
    whole.fit()
    assert "keeps its last weights, of step 9" in capsys.readouterr().out
    assert (whole.trainer.model[0].weight_mask == 0).sum() == 8 + 6

    job = pruned_job(stop_at(5))
    job.fit(run_dir="run")
    job = job if same_job else pruned_job()
    job.fit(run_dir="run")
    assert_equal(outcome(job.trainer), outcome(whole.trainer))
    assert_equal(treadle.load_weights(noisy_model(), "run", "last")[0].weight_mask, whole.trainer.model[0].weight_mask)
    assert not prune.is_pruned(treadle.load_weights(noisy_model(), "run", "best"))


def test_weights_that_are_set_at_the_end_are_the_runs_until_it_trains_on():
    set_weight = Hooks(on_end=lambda trainer, _: trainer.model.w.data.fill_(7))
    trainer_for(Weight(), callbacks=[set_weight]).fit(ones(2), epochs=1, run_dir="run")
    assert treadle.load_weights(Weight(), "run").w == safetensors.torch.load_file(treadle.export("run"))["w"] == 7
    assert treadle.load_weights(Weight(), "run", "last").w == -2

    trainer_for(Weight(), callbacks=[Hooks(on_end=lambda *_: None)]).fit(ones(2), epochs=2, run_dir="run")
    assert treadle.load_weights(Weight(), "run").w == -4


@pytest.mark.parametrize("convert", [nn.Module.half, lambda model: model.pop(1)])
def test_a_model_that_is_converted_at_the_end_leaves_the_trained_weights_in_the_run(convert, capsys):
    def build():
        return nn.Sequential(Weight(1), Weight(1))

    at_end = Hooks(on_end=lambda trainer, _: convert(trainer.model))
    trainer_for(build(), lr=0.1, callbacks=[at_end], progress=True).fit(ones(1), epochs=1, run_dir="run")
    assert [layer.w for layer in treadle.load_weights(build(), "run")] == [torch.tensor(0.9)] * 2
    assert "does not keep them" in "".join(capsys.readouterr())


def test_weights_that_are_set_at_the_end_replace_the_ema():
    at_end = Hooks(on_end=lambda trainer, _: trainer.model.load_state_dict({"w": torch.tensor(7.0)}))
    trainer = trainer_for(Weight(), ema=0.5, callbacks=[at_end])
    trainer.fit(ones(2), epochs=1)
    assert trainer.evaluate(ones(1))["loss"] == 7
