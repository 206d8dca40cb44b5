"""Schedulers that are told the step, that meet a new parameter group, or whose function has changed."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import treadle
from tests.helpers import Hooks, Weight, ones, stop_at, trainer_for


class Told:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, done):
        self.optimizer.param_groups[0]["lr"] = 1 / (1 + done)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def rates(make, *callbacks, model=None, **options):
    model, seen = model or Weight(), []
    optimizer = torch.optim.SGD([next(model.parameters())], lr=1, momentum=0.9)
    note = Hooks(on_step=lambda _, record: seen.append(record["lr"]))
    trainer = trainer_for(model, optimizer=optimizer, scheduler=make(optimizer), callbacks=[note, *callbacks])
    trainer.fit(ones(2), **{"steps": 4} | options)
    return seen


@pytest.mark.parametrize(
    ("per", "expected"), [(treadle.per_step, [1, 1 / 2, 1 / 3, 1 / 4]), (treadle.per_epoch, [1, 1, 0.5, 0.5])]
)
def test_a_scheduler_is_told_how_many_are_done_also_after_a_resume(per, expected):
    def make(optimizer):
        return per(Told(optimizer))

    assert rates(make) == rates(make, stop_at(1), run_dir="run") + rates(make, run_dir="run") == expected


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"step": lambda self, epoch, metric: None}, "and nothing else"),
        ({"step": lambda self, metrics: None}, "ReduceLROnPlateau"),
        ({"t_in_epochs": True}, "would never change the rate"),
    ],
)
def test_one_that_cannot_be_stepped_is_refused_before_training(attributes, message):
    with pytest.raises(treadle.ConfigError, match=message):
        treadle.per_step(type("Odd", (Told,), attributes)(None))


def add_group(trainer, record):
    if record["step"] == 1:
        trainer.optimizer.add_param_group({"params": trainer.model[1].requires_grad_(True).parameters()})


def two_weights():
    return nn.Sequential(Weight(1), Weight(1).requires_grad_(False))


@pytest.mark.parametrize(
    "make",
    [
        Told,
        lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 0.9**step),
        lambda optimizer: schedulers.MultiplicativeLR(optimizer, lambda step: 0.9),
        lambda optimizer: schedulers.OneCycleLR(optimizer, 1, total_steps=4),
        lambda optimizer: schedulers.CyclicLR(optimizer, 0.1, 1, 2),
        lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 4),
    ],
)
def test_a_scheduler_that_cannot_take_a_new_group_says_what_to_do(make):
    with pytest.raises(treadle.ConfigError, match="all of its groups from the start"):
        rates(lambda optimizer: treadle.per_step(make(optimizer)), Hooks(on_step=add_group), model=two_weights())


def test_one_that_can_schedules_it():
    model = two_weights()
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1)
    decay = treadle.per_step(schedulers.ExponentialLR(optimizer, 0.5))
    trainer_for(model, optimizer=optimizer, scheduler=decay, callbacks=[Hooks(on_step=add_group)]).fit(
        ones(3), epochs=1
    )
    assert [group["lr"] for group in optimizer.param_groups] == [1 / 8, 1 / 4]


def cosine(total, nested=False):
    def make(optimizer):
        scheduler = schedulers.LambdaLR(optimizer, lambda step: 0.1 + 0.45 * (1 + math.cos(math.pi * step / total)))
        if nested:
            scheduler = schedulers.SequentialLR(optimizer, [schedulers.ConstantLR(optimizer, 1), scheduler], [2])
        return treadle.per_step(scheduler)

    return make


@pytest.mark.parametrize("nested", [False, True])
def test_a_function_that_gives_another_rate_at_the_saved_step_is_a_changed_schedule(nested):
    rates(cosine(20, nested), steps=20, run_dir="run")
    with pytest.raises(treadle.ResumeError, match=r"(?s)schedule\.rate: was 0\.1.*accept_changes=\['schedule'\]"):
        rates(cosine(100, nested), steps=100, run_dir="run")
    accepted = rates(cosine(100, nested), steps=100, run_dir="run", accept_changes=["schedule"])
    assert accepted == rates(cosine(100, nested), steps=100)[20:]


class Falling:
    def __init__(self, total):
        self.length = total

    def __call__(self, step):
        return 1 - step / self.length


class OwnLambda(schedulers.LambdaLR):
    def __init__(self, optimizer, total):
        super().__init__(optimizer, lambda step: 1 - step / total)


class OwnScheduler(schedulers.LRScheduler):
    def __init__(self, optimizer, total):
        self.length = total
        super().__init__(optimizer)

    def get_lr(self):
        return [base * (1 - self.last_epoch / self.length) for base in self.base_lrs]


def closed_over(optimizer, total):
    class Closed(schedulers.LRScheduler):
        def get_lr(self):
            return [1 - self.last_epoch / total]

    return Closed(optimizer)


@pytest.mark.parametrize(
    "make", [OwnLambda, OwnScheduler, closed_over, lambda optimizer, n: schedulers.LambdaLR(optimizer, Falling(n))]
)
def test_so_is_another_length_in_a_class_of_the_users(make):
    def run(total, steps, **options):
        return rates(lambda optimizer: treadle.per_step(make(optimizer, total)), steps=steps, run_dir="run", **options)

    assert run(8, 2) + run(8, 4) == [1, 7 / 8, 6 / 8, 5 / 8]
    with pytest.raises(treadle.ResumeError, match=r"schedule\.(rate|length)"):
        run(16, 6)
    assert run(16, 6, accept_changes=["schedule"]) == [12 / 16, 11 / 16]


def test_a_class_that_works_from_the_rate_before_resumes():
    class Halving(schedulers.LRScheduler):
        def get_lr(self):
            return [group["lr"] / 2 for group in self.optimizer.param_groups]

    def run(steps):
        return rates(lambda optimizer: treadle.per_step(Halving(optimizer)), steps=steps, run_dir="run")

    assert run(2) + run(4) == [1 / 2, 1 / 4, 1 / 8, 1 / 16]


def test_a_function_that_reads_a_callbacks_state_is_not():
    class Halving:
        factor = 1.0

        def on_validation(self, trainer, record):
            self.factor /= 2

        def state_dict(self):
            return {"factor": self.factor}

        def load_state_dict(self, state):
            self.factor = state["factor"]

    def run(*callbacks, factor=1.0):
        halving = Halving()
        halving.factor = factor

        def make(optimizer):
            return treadle.per_step(schedulers.LambdaLR(optimizer, lambda step: halving.factor if step else 1))

        return rates(make, halving, *callbacks, run_dir="run")

    assert run(stop_at(2), factor=0.25) + run() == [1, 0.25, 0.25, 0.125]


def test_looking_ahead_in_a_sequence_of_schedulers_gives_no_warning():
    def make(optimizer):
        parts = [schedulers.LinearLR(optimizer, total_iters=2), schedulers.CosineAnnealingLR(optimizer, 6)]
        return treadle.per_step(schedulers.SequentialLR(optimizer, parts, [2]))

    with warnings.catch_warnings(record=True, action="always") as caught:
        rates(make, steps=8)
    assert caught == []


class Wrapper(torch.optim.Optimizer):
    """Shaped as Lookahead often is: the optimizer inside has the groups, and the `state_dict` a layout of its own."""

    def __init__(self, inner):
        self.inner, self.state, self.defaults = inner, {}, inner.defaults
        self.zero_grad = inner.zero_grad

    @property
    def param_groups(self):
        return self.inner.param_groups

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"own": {}, "base": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["base"])


def test_an_optimizer_with_its_own_layout_resumes_and_takes_an_accepted_rate():
    def run(lr, steps, **options):
        model = Weight()
        optimizer = Wrapper(torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5))
        halving = treadle.per_epoch(schedulers.ExponentialLR(optimizer, 0.5))
        trainer_for(model, optimizer=optimizer, scheduler=halving).fit(ones(2), steps=steps, run_dir="run", **options)
        return model.w

    assert run(1, 1) == -1
    assert run(1, 2) == -1 - 1.5
    assert run(4, 3, accept_changes=["lr"]) == -1 - 1.5 - 2 * 1.75
