import copy

import pytest
import torch
from torch import nn

import treadle
from tests.helpers import SAM, Weight, assert_close, assert_equal, noisy_model, ones, outcome, stop_at, trainer_for


def regression(*sizes):
    return [(torch.randn(size, 3), torch.randn(size, 1)) for size in sizes]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


def by_hand(model, optimizer, batches, clip_norm=None):
    """Returns the loss before each step, and the number of passes."""
    losses, passes = [], []
    for inputs, targets in batches:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            passes.append(loss := nn.functional.mse_loss(model(inputs), targets))
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            return loss

        first = len(passes)
        if isinstance(optimizer, SAM):
            closure()
        optimizer.step(closure)
        losses.append(passes[first].item())
    return losses, len(passes)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")


def sam(model):
    return SAM(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("clip_norm", [None, 0.3])
@pytest.mark.parametrize(("make", "closure"), [(lbfgs, None), (sam, True)])
def test_it_equals_a_hand_written_loop_in_as_many_passes(make, closure, clip_norm):
    model, data, calls = network(), regression(8, 8, 8), []
    plain = copy.deepcopy(model)
    losses, passes = by_hand(plain, make(plain), data, clip_norm)
    model.register_forward_hook(lambda *_: calls.append(None))
    trainer = trainer_for(model, nn.MSELoss(), optimizer=make(model), closure=closure, clip_norm=clip_norm)
    assert trainer.fit(data, epochs=1, validate_every=1)["train_loss"] == losses
    assert_equal(model.state_dict(), plain.state_dict())
    assert len(calls) == passes


@pytest.mark.parametrize("make", [lbfgs, sam])
def test_a_closure_covers_all_accumulated_batches(make):
    model = network().double()
    data = [(x.double(), y.double()) for x, y in regression(2, 6)]
    plain = copy.deepcopy(model)
    by_hand(plain, make(plain), [tuple(map(torch.cat, zip(*data, strict=True)))])
    trainer_for(model, nn.MSELoss(), optimizer=make(model), closure=True, accumulate=2).fit(data, epochs=1)
    assert_close(dict(model.state_dict()), dict(plain.state_dict()))


def test_the_plain_functions_give_lbfgs_its_closure():
    model, data = network(), regression(8, 8)
    plain = copy.deepcopy(model)
    by_hand(plain, lbfgs(plain), data)
    treadle.train_epoch(model, data, nn.MSELoss(), lbfgs(model))
    assert_equal(model.state_dict(), plain.state_dict())


def test_a_repeat_has_the_same_draws_and_leaves_the_buffers_of_the_first_pass():
    def run(make, **options):
        treadle.seed(0)
        model = noisy_model()
        trainer = trainer_for(model, nn.CrossEntropyLoss(), optimizer=make(model), accumulate=2, **options)
        trainer.fit([(torch.randn(4, 4), torch.arange(4) % 2) for _ in range(6)], epochs=1)
        return model.state_dict()

    without_a_climb = run(lambda model: SAM(model.parameters(), rho=0, lr=0.1), closure=True)
    assert_equal(without_a_climb, run(lambda model: torch.optim.SGD(model.parameters(), lr=0.1)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("make", [lbfgs, sam])
def test_it_resumes_exactly_with_the_state_of_an_inner_optimizer(make, precision):
    def run(*callbacks, **options):
        treadle.seed(0)
        model = nn.Sequential(nn.Dropout(0.1), network())
        optimizer = make(model)
        decay = treadle.per_step(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8))
        settings = {"closure": True, "scheduler": decay, "callbacks": callbacks, "precision": precision}
        trainer = trainer_for(model, nn.MSELoss(), optimizer=optimizer, **settings)
        trainer.fit(regression(8, 8, 8), epochs=2, **options)
        return outcome(trainer)

    run(stop_at(2), run_dir="run")
    assert_equal(run(run_dir="run"), run())


@pytest.mark.parametrize(
    ("options", "message"), [({"closure": False}, "needs a closure"), ({"precision": "fp16"}, 'Use "bf16"')]
)
def test_what_cannot_work_is_refused_before_training(options, message):
    with pytest.raises(treadle.ConfigError, match=message):
        trainer_for(model := Weight(), optimizer=lbfgs(model), **options)


def test_an_optimizer_that_insists_on_its_optional_closure_is_told_the_argument():
    with pytest.raises(AssertionError) as caught:
        trainer_for(model := Weight(), optimizer=sam(model)).fit(ones(1), epochs=1)
    assert "closure=True" in caught.value.__notes__[0]


@pytest.mark.parametrize("make", [lbfgs, sam])
def test_a_repeat_starts_from_the_same_inputs_and_attributes(make):
    def mixing_in_place(model, batch):
        inputs, targets = batch
        model.passes += 1
        inputs.lerp_(inputs.flip(0), 1 / (2 + model.passes))
        return nn.functional.mse_loss(model(inputs), targets)

    model, data = network(), regression(8, 8)
    plain = copy.deepcopy(model)
    by_hand(plain, make(plain), [(x.lerp(x.flip(0), 1 / n), y) for n, (x, y) in enumerate(data, 3)])
    model.passes = 0
    trainer_for(model, step=mixing_in_place, optimizer=make(model), closure=True).fit(data, epochs=1)
    assert_equal(model.state_dict(), plain.state_dict())
    assert model.passes == 2
