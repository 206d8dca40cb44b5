import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import treadle
from tests.helpers import Hooks, Weight, assert_close, assert_equal, finished, noisy_job, ones, stop_at, trainer_for
from treadle import EMA


def batches(count=6):
    return [(torch.randn(8, 3) + 2, torch.randn(8, 2)) for _ in range(count)]


@pytest.mark.parametrize(
    ("ema", "decay"),
    [
        (0.7, lambda n: 0.7),
        (EMA(0.4, warmup=True), lambda n: min(0.4, (1 + n) / (10 + n))),
        (EMA(lambda n: 1 / (n + 1)),) * 2,
    ],
)
def test_parameters_and_floating_point_buffers_are_averaged_and_counts_are_copied(ema, decay):
    decay = getattr(decay, "decay", decay)
    model, data = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), batches()
    plain, expected = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for n, (inputs, targets) in enumerate(data, 1):
        optimizer.zero_grad()
        nn.functional.mse_loss(plain(inputs), targets).backward()
        optimizer.step()
        for name, live in plain.state_dict().items():
            expected[name] = decay(n) * expected[name] + (1 - decay(n)) * live if live.is_floating_point() else live

    trainer = trainer_for(model, nn.MSELoss(), lr=0.1, ema=ema)
    trainer.fit(data, epochs=1, run_dir="run")
    with trainer.averaged():
        assert_close(dict(model.state_dict()), dict(expected))
    assert_equal(model.state_dict(), plain.state_dict())
    assert_close(dict(treadle.load_weights(plain, "run").state_dict()), dict(expected))


class OddBuffers(Weight):
    def __init__(self):
        super().__init__(1)
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("constant", torch.tensor(0.3).expand(4))
        self.register_buffer("replaced", torch.tensor(0.0))
        self.register_buffer("made_later", None)

    def forward(self, x):
        if self.training:
            self.replaced = self.replaced + 1
            self.made_later = self.replaced * 2
        return super().forward(x)


def test_buffers_that_are_infinite_expanded_replaced_or_made_later():
    trainer = trainer_for(model := OddBuffers(), ema=0.5)
    trainer.fit(ones(2), ones(1), epochs=1, best=None)
    with trainer.averaged():
        assert (model.mask.tolist(), model.replaced.item(), model.made_later.item()) == ([0, -torch.inf], 1.25, 3)
    assert (model.replaced.item(), model.made_later.item()) == (2, 4)


@pytest.mark.parametrize("ema", [EMA(0.9, warmup=True), EMA(lambda n: n / (n + 3))])
def test_a_changing_decay_resumes_exactly(ema):
    noisy_job(trainer={"ema": ema, "callbacks": [stop_at(4)]}).fit(run_dir="run")
    assert_equal(finished(noisy_job(trainer={"ema": ema}), run_dir="run"), finished(noisy_job(trainer={"ema": ema})))


@pytest.mark.parametrize("other", [0.5, EMA(lambda n: 0.5)])
def test_another_rule_is_another_experiment(other):
    noisy_job(trainer={"ema": EMA(0.5, warmup=True), "callbacks": [stop_at(4)]}).fit(run_dir="run")
    with pytest.raises(treadle.ResumeError, match=r"ema: was 0\.5 with warm-up"):
        noisy_job(trainer={"ema": other}).fit(run_dir="run")


def test_an_average_that_is_longer_than_the_run_gets_a_warning_unless_it_warms_up():
    with pytest.warns(treadle.TreadleWarning, match=r"\[ema-too-slow\].* 100 steps, and the run has 99,.* 37% "):
        trainer_for(Weight(), ema=0.99).fit(ones(99), epochs=1)
    trainer_for(Weight(), ema=0.99).fit(ones(100), epochs=1)
    trainer_for(Weight(), ema=EMA(0.99, warmup=True)).fit(ones(5), epochs=1)


@pytest.mark.parametrize(
    "make", [lambda: EMA(1), lambda: EMA(0.9, "yes"), lambda: EMA(lambda n: 2), lambda: trainer_for(Weight(), ema=abs)]
)
def test_a_bad_rule_is_refused(make):
    with pytest.raises(treadle.ConfigError, match=r"ema|warmup"):
        make()


def test_a_callback_sees_the_live_buffers_again_after_the_average():
    def sample(trainer, record):
        with trainer.averaged():
            trainer.model(torch.randn(4, 4))  # in training mode, so BatchNorm moves

    with_samples = finished(noisy_job(trainer={"callbacks": [Hooks(on_step=sample)]}))
    assert_equal(with_samples["history"], finished(noisy_job())["history"])


def with_batch_norm():
    treadle.seed(0)
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))


def test_evaluating_inside_averaged_keeps_the_average():
    trainer, data = trainer_for(model := with_batch_norm(), nn.MSELoss(), lr=0.1, ema=0.7), batches()
    [loss] = trainer.fit(data, data, epochs=1, best=None)["valid_loss"]
    last = copy.deepcopy(model.state_dict())
    with trainer.averaged():
        assert trainer.evaluate(data)["loss"] == loss
    assert_equal(model.state_dict(), last)
    assert trainer.evaluate(data)["loss"] == loss


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_averaged_as_the_plain_one():
    plain, scripted, data = with_batch_norm(), torch.jit.script(with_batch_norm()), batches()
    for model in (plain, scripted):
        trainer_for(model, nn.MSELoss(), lr=0.1, ema=0.7).fit(data, data, epochs=1)
    assert_close(dict(scripted.state_dict()), dict(plain.state_dict()))


def test_the_average_is_as_pruned_as_the_model():
    def prune_more(trainer, record):
        if record["step"] == 4:
            prune.l1_unstructured(layer, "weight", 2)

    layer = prune.l1_unstructured(nn.Linear(3, 2), "weight", 1)
    trainer = trainer_for(layer, nn.MSELoss(), lr=0.1, ema=0.7, callbacks=[Hooks(on_step=prune_more)])
    trainer.fit(batches(), batches(), epochs=1)
    assert sorted(layer.weight_mask.flatten().tolist()) == [0, 0, 0, 1, 1, 1]


def test_a_callback_may_clear_a_buffer_before_a_validation():
    clear = Hooks(on_step=lambda trainer, _: setattr(trainer.model, "made_later", None))
    history = trainer_for(OddBuffers(), ema=0.5, callbacks=[clear]).fit(ones(2), ones(1), epochs=1, best=None)
    assert history["step"] == [2]
