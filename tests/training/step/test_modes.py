"""Train and eval mode: of parts of a model, of layers that merge weights, and of optimizers."""

import copy

import pytest
import schedulefree
import torch
from torch import nn

import treadle
from tests.helpers import assert_equal, outcome, stop_at, trainer_for


def data(count=4, scale=1):
    generator = torch.Generator().manual_seed(count)
    return [
        (scale * torch.rand(8, 4, generator=generator), torch.rand(8, 4, generator=generator)) for _ in range(count)
    ]


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(4, 4)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def pretrained():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4)).eval().requires_grad_(False)


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda network: network])
def test_a_network_with_adapters_trains_but_its_batchnorm_keeps_its_mode(wrap):
    network = pretrained()
    network[0] = Adapter(network[0])
    trainer_for(wrap(network), nn.MSELoss(), lr=0.1).fit(data(), data(1), epochs=1)
    assert [part.training for part in (network, *network)] == [True, True, False, True, True]
    assert network[1].num_batches_tracked == 0


def test_a_frozen_reference_beside_a_network_with_adapters_stays_in_eval_mode():
    model = nn.Sequential(pretrained(), pretrained())
    model[1][0] = Adapter(model[1][0])
    trainer_for(model, nn.MSELoss(), lr=0.1).fit(data(), epochs=1)
    assert (model[0][2].training, model[1][2].training) == (False, True)


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * torch.rand(()) if self.training else x


@pytest.mark.parametrize(
    ("layer", "effect"), [(nn.BatchNorm1d(4), "BatchNorm1d frozen"), (StochasticDepth(), "StochasticDepth")]
)
def test_a_trainable_part_that_acts_differently_in_eval_mode_stays_so_with_one_warning(layer, effect):
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), layer).eval(), nn.Linear(4, 4))
    with pytest.warns(treadle.TreadleWarning, match=f'"0" is in eval mode.*{effect}') as caught:
        trainer_for(model, nn.MSELoss(), lr=0.1).fit(data(), epochs=2)
    assert (len(caught), layer.training) == (1, False)


def schedule_free(*callbacks, **options):
    treadle.seed(0)
    model = nn.Linear(4, 4)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)
    return trainer_for(model, nn.MSELoss(), optimizer=optimizer, callbacks=callbacks, **options)


def eval_weights_by_hand(epochs):
    trainer = schedule_free()
    model, optimizer = trainer.model, trainer.optimizer
    optimizer.train()
    for inputs, targets in data() * epochs:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    optimizer.eval()
    return model


@pytest.mark.parametrize("validate_every", [None, 1])
def test_a_schedule_free_optimizer_is_scored_saved_and_left_in_eval_mode(validate_every):
    trainer, expected = schedule_free(), eval_weights_by_hand(2)
    history = trainer.fit(data(), data(1), epochs=2, best=None, validate_every=validate_every, run_dir="run")
    assert_equal(trainer.model.state_dict(), expected.state_dict())
    assert history["valid_loss"][-1] == treadle.evaluate(expected, data(1), nn.MSELoss())
    assert_equal(treadle.load_weights(nn.Linear(4, 4), "run", "last").state_dict(), expected.state_dict())


def test_its_best_model_has_the_eval_weights():
    history = schedule_free().fit(data(), data(1), epochs=3, run_dir="run")
    best_epoch = 1 + history["valid_loss"].index(min(history["valid_loss"]))
    assert_equal(
        treadle.load_weights(nn.Linear(4, 4), "run").state_dict(), eval_weights_by_hand(best_epoch).state_dict()
    )


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "clip_norm": 0.1, "precision": "fp16", "ema": 0.5}])
def test_it_resumes_exactly_also_on_the_same_trainer(options):
    whole, again = schedule_free(**options), schedule_free(stop_at(1), **options)
    whole.fit(data(), data(1), epochs=3)
    for _ in range(2):
        again.fit(data(), data(1), epochs=3, run_dir="same")
    schedule_free(stop_at(3), **options).fit(data(), data(1), epochs=3, run_dir="run")
    resumed = schedule_free(**options)
    resumed.fit(data(), data(1), epochs=3, run_dir="run")
    assert_equal([outcome(resumed), outcome(again)], [outcome(whole)] * 2)


def test_an_accepted_schedule_keeps_the_counters_in_its_groups():
    def run(*callbacks, **options):
        treadle.seed(0)
        model = nn.Linear(4, 4)
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)
        decay = treadle.per_step(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))
        trainer = trainer_for(model, nn.MSELoss(), optimizer=optimizer, scheduler=decay, callbacks=callbacks)
        trainer.fit(data(), epochs=2, **options)
        return outcome(trainer)

    run(stop_at(3), run_dir="run")
    assert_equal(run(run_dir="run", accept_changes=["schedule"]), run())


def test_its_mode_before_fit_is_no_part_of_the_experiment():
    first, resumed, whole = schedule_free(stop_at(3)), schedule_free(), schedule_free()
    first.optimizer.train()
    first.fit(data(), epochs=2, run_dir="run")
    resumed.fit(data(), epochs=2, run_dir="run")
    whole.fit(data(), epochs=2)
    assert_equal(outcome(resumed), outcome(whole))


def test_train_model_switches_it_too():
    trainer = schedule_free()
    treadle.train_model(trainer.model, data(), None, nn.MSELoss(), trainer.optimizer, 2)
    assert_equal(trainer.model.state_dict(), eval_weights_by_hand(2).state_dict())


class Merging(nn.Linear):
    """Adds its trained part to its frozen weight in eval mode, as loralib's layers do."""

    def __init__(self):
        super().__init__(4, 4)
        self.weight.requires_grad_(False)
        self.delta, self.merged = nn.Parameter(torch.zeros(4, 4)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.delta.data if mode else self.delta.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return nn.functional.linear(x, self.weight if self.merged else self.weight + self.delta, self.bias)


@pytest.mark.parametrize("ema", [None, 0.5])
def test_a_layer_that_merges_weights_is_unchanged_by_validation_and_loads_in_either_mode(ema):
    fresh = Merging()
    often, never = (trainer_for(copy.deepcopy(fresh), nn.MSELoss(), lr=0.3, ema=ema) for _ in range(2))
    history = often.fit(data(), data(1), epochs=2, validate_every=1, best=None, run_dir="run")
    never.fit(data(), epochs=2)
    assert_equal(often.model.state_dict(), never.model.state_dict())
    score = pytest.approx(history["valid_loss"][-1], rel=1e-5)
    for mode in (True, False):
        loaded = treadle.load_weights(Merging().train(mode), "run")
        assert (treadle.evaluate(loaded, data(1), nn.MSELoss()), loaded.training) == (score, mode)
    often.model.eval()
    assert often.evaluate(data(1))["loss"] == score


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_quantization_observer_never_learns_from_validation():
    def run(valid, **options):
        treadle.seed(0)
        model = nn.Sequential(torch.ao.quantization.FakeQuantize(), nn.Linear(4, 4))
        trainer = trainer_for(model, nn.MSELoss(), lr=0.1)
        trainer.fit(data(), valid, epochs=2, best=None, **options)
        trainer.predict(data(1, 100))
        treadle.evaluate(model, data(1, 100), nn.MSELoss())
        return model

    validated = run(data(2, 100), validate_every=1)
    assert validated[0].activation_post_process.max_val <= 1
    assert_equal(validated.state_dict(), run(None).state_dict())


def test_validation_shrinks_no_row_of_an_embedding():
    def run(valid):
        treadle.seed(0)
        model = nn.Embedding(4, 8, max_norm=1)
        trainer_for(model).fit([torch.tensor([0, 1])], valid, epochs=2, best=None)
        return model.state_dict()

    assert_equal(run([torch.arange(4)]), run(None))
