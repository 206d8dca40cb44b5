"""Each tool leaves a job as it found it."""

import contextlib
import functools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import treadle
from tests.diagnose.jobs import Apply, job, mlp, points
from tests.helpers import (
    Augmented,
    Crash,
    Hooks,
    assert_equal,
    finished,
    next_draws,
    noisy_job,
    noisy_model,
    workers_alive,
)

TOOLS = {
    "check": treadle.check,
    "profile": functools.partial(treadle.profile, seconds=0.3),
    "find_lr": functools.partial(treadle.find_lr, steps=10),
    "find_batch_size": functools.partial(treadle.find_batch_size, most=2),
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


class Forgetful(nn.Module):
    """Has state of every kind that is in no state_dict."""

    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.level = 0, [], torch.zeros(())
        self.generator = torch.Generator().manual_seed(1)
        self.register_buffer("first", None)

    def forward(self, x):
        self.calls += 1
        self.seen.append(len(x))
        self.first = x.detach().mean() if self.first is None else self.first
        return (
            x
            + self.first
            + self.level.add_(0.01)
            + (self.calls + len(self.seen)) / 99 * torch.rand((), generator=self.generator)
        )


class Advancing(IterableDataset):
    def __init__(self):
        self.position = [0]

    def __iter__(self):
        for _ in range(12):
            self.position[0] += 1
            yield torch.randn(4) + self.position[0] / 99, self.position[0] % 2

    def state_dict(self):
        return {"position": self.position[0]}

    def load_state_dict(self, state):
        self.position[0] = state["position"]


DATA = {
    "Loader": lambda: treadle.Loader(Augmented(12), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "DataLoader": lambda: DataLoader(Augmented(12), 4, shuffle=True, generator=torch.Generator()),
    "stateful": lambda: treadle.Loader(Advancing(), 4),
}


@each_tool
@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
@pytest.mark.parametrize("trained", [False, True])
def test_what_follows_is_the_same_bit_for_bit(tool, data, trained):
    def outcome(tool):
        calls = []
        made = noisy_job(
            model=lambda: nn.Sequential(Forgetful(), nn.LazyLinear(4), noisy_model()).eval(),
            trainer={"callbacks": [Hooks(on_step=lambda *_: calls.append(1))], "accumulate": 2},
            best=None,
        )
        made.train = data()
        if trained:
            made.fit(epochs=1)
        tool(made)
        model = made.trainer.model
        left = [[part.training for part in model.modules()], [p.grad for p in model.parameters()], next_draws()]
        with contextlib.closing(made.train) if hasattr(made.train, "close") else contextlib.nullcontext():
            return left, next(iter(made.train)), finished(made), calls

    assert_equal(outcome(tool), outcome(lambda _: None))
    assert workers_alive() == []


@each_tool
def test_nothing_is_written_and_an_error_leaves_no_trace(tool):
    calls = []

    def fail_later(x):
        calls.append(1)
        if len(calls) > 5:
            raise Crash
        return x

    made = job(mlp(Apply(fail_later), middle=[nn.BatchNorm1d(32)]))
    made.options["run_dir"] = "run"
    before = {name: value.clone() for name, value in made.trainer.model.state_dict().items()}
    with pytest.raises(Crash):
        tool(made)
    assert_equal(dict(made.trainer.model.state_dict()), before)
    assert (list(Path().iterdir()), made.trainer.optimizer.state) == ([], {})


@each_tool
def test_what_a_tool_cannot_borrow_is_refused(tool):
    with pytest.raises(treadle.ConfigError, match=r"Call the function"):
        tool(job)
    batches = iter([points(4)])
    with pytest.raises(treadle.ConfigError, match="would use up"):
        tool(job(train=lambda _: batches))
    assert len(list(batches)) == 1


@each_tool
def test_a_teacher_that_the_step_updates_is_put_back(tool):
    teacher = nn.InstanceNorm1d(1, track_running_stats=True)
    tool(job(step=lambda model, batch: nn.functional.cross_entropy(model(teacher(batch[0][:, None])[:, 0]), batch[1])))
    assert teacher.running_mean == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_model_can_be_checked_and_then_trained():
    traced = job(torch.jit.trace(mlp(), points(2)[0]))
    assert treadle.check(traced).findings == []
    assert traced.fit()["train_loss"]
