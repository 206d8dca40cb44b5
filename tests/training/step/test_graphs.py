"""`cuda_graphs`, with a double that records operators and replays them. tests/gpu has the same with CUDA's graphs."""

import collections
import dataclasses
import functools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import treadle
from tests.diagnose.jobs import Apply
from tests.helpers import SAM, Carrying, Hooks, Limit, assert_equal, finished, on_purpose, outcome, stop_at, trainer_for
from tests.recorded_graphs import RecordedCapture, count_graphs
from treadle import Loader, Output
from treadle.data import Arrays
from treadle.training.step.graphs import wrapper
from treadle.training.step.graphs.attributes import Attributes
from treadle.training.step.graphs.trace import Trace

pytestmark = pytest.mark.filterwarnings(r"error:\[not-captured\]")


@pytest.fixture
def counts(monkeypatch):
    return count_graphs(monkeypatch, RecordedCapture)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), *middle, nn.Dropout(0.3), nn.Linear(8, 3))


def job(cuda_graphs, model=network, *, size=24, epochs=3, optimizer=torch.optim.AdamW, make_step=None, **options):
    """Batches of 4."""
    treadle.seed(0)
    model, inputs = model(), torch.randn(size, 4)
    data = Arrays(inputs, inputs[:, :3].argmax(1))
    if make_step is not None:
        options["step"] = make_step()
    loss_fn = None if "step" in options else nn.CrossEntropyLoss()
    optimizer = optimizer(model.parameters(), lr=0.01)
    trainer = trainer_for(model, loss_fn, optimizer=optimizer, cuda_graphs=cuda_graphs, **options)
    return treadle.Job(
        trainer, Loader(data, 4, shuffle=True), Loader(Arrays(-inputs, inputs[:, :3].argmin(1)), 12), epochs=epochs
    )


def assert_as_eager(make):
    assert_equal(finished(make(True)), finished(make(False)))


def assert_falls_back(make, cause):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        assert_as_eager(make)
    [message] = [str(each.message) for each in heard if "[not-captured]" in str(each.message)]
    assert cause in message


def masked(model, batch):
    """A count that is a tensor, differs between batches, and is sometimes 0."""
    is_kept = batch[1] == 0
    preds = model(batch[0])
    total = (F.cross_entropy(preds, batch[1], reduction="none") * is_kept).sum()
    return Output(total / is_kept.sum().clamp(min=1), count=is_kept.sum(), logs={"size": preds.abs().mean(), "one": 1})


def test_three_batches_run_eagerly_and_the_rest_run_no_python(counts):
    passes = []
    made = job(True, callbacks=[Hooks(on_step=lambda *_: passes.append(counts.replays // 2))])
    made.fit()
    assert (counts.captures, passes) == (2, [0, 0, 0, 0, *range(2, 16)])  # the first is the inspector's


@on_purpose("ema-decay")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate": 4, "clip_norm": 0.1, "ema": 0.5},
        {"accumulate": 2, "size": 23, "epochs": 6},
        {"precision": "bf16", "accumulate": 2},
        {"precision": "fp16", "accumulate": 2, "clip_norm": 1},
        {"step": masked, "accumulate": 3},
        {"micro_batch": 2, "accumulate": 2},
        {"micro_batch": "auto", "accumulate": 2},
        {"micro_batch": 3, "size": 23, "accumulate": 2, "clip_norm": 0.1, "ema": 0.5, "precision": "bf16", "epochs": 6},
        {"optimizer": SAM, "closure": True},
        {"optimizer": SAM, "closure": True, "micro_batch": 2, "clip_norm": 0.1},
        {"optimizer": functools.partial(torch.optim.LBFGS, max_iter=2), "accumulate": 2},
        {"optimizer": functools.partial(torch.optim.AdamW, fused=True)},
    ],
)
def test_replays_give_the_eager_run_bit_for_bit(counts, options):
    assert_as_eager(functools.partial(job, **options))
    assert (counts.captures, counts.replays > 20) == (4 if "size" in options else 2, True)


def test_no_gradient_is_the_graphs_own_tensor(counts):
    def make(cuda_graphs):
        kept = seen.setdefault(cuda_graphs, [])
        return job(cuda_graphs, callbacks=[Hooks(on_step=lambda trainer, _: kept.append(trainer.model[0].weight.grad))])

    seen = {}
    assert_as_eager(make)
    assert_equal(seen[True], seen[False])
    assert counts.replays


def test_a_parameter_that_the_loss_does_not_use_gets_no_gradient(counts):
    def model():
        made = network()
        made[0].spare = nn.Parameter(torch.ones(2))
        return made

    made = job(True, model)
    made.fit()
    assert (made.trainer.model[0].spare.tolist(), counts.replays > 0) == ([1, 1], True)


@pytest.mark.parametrize("bad", [3, 4, 8])
def test_a_batch_that_is_not_finite_is_skipped_whenever_it_comes(counts, bad):
    def run(cuda_graphs):
        made = job(cuda_graphs, on_nonfinite="skip")
        batches = [(torch.randn(4, 4) * (torch.nan if k == bad else 1), torch.arange(4) % 3) for k in range(12)]
        made.trainer.fit(batches, epochs=1)
        return outcome(made.trainer)

    with pytest.warns(treadle.TreadleWarning):
        assert_equal(run(True), run(False))
    assert counts.replays


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_a_run_resumes_exactly_with_graphs_on_or_off(counts, before, after):
    job(before, ema=0.5, callbacks=[stop_at(8)]).fit(run_dir="run", config={"cuda_graphs": before})
    resumed = finished(job(after, ema=0.5), run_dir="run", config={"cuda_graphs": after})
    assert_equal(resumed, finished(job(False, ema=0.5)))
    assert counts.captures == 2 * (before + after)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_run_whose_micro_batches_were_halved_resumes_exactly(counts, in_backward):
    def make(cuda_graphs, *callbacks):
        limited = functools.partial(network, Limit(2, in_backward=in_backward))
        return job(cuda_graphs, limited, micro_batch="auto", accumulate=2, ema=0.5, callbacks=callbacks)

    make(True, stop_at(5)).fit(run_dir="run")
    assert_equal(finished(make(True), run_dir="run"), finished(make(False)))
    assert (counts.captures, counts.replays > 40) == (4, True)


def test_each_phase_has_graphs_of_its_own(counts):
    def run(cuda_graphs):
        treadle.seed(0)
        model = nn.ModuleDict({"g": nn.Linear(2, 4), "d": network()})

        def fooled(model, batch):
            return F.softplus(-model.d(model.g(torch.randn(4, 2)))).mean()

        def judged(model, batch):
            return F.softplus(-model.d(batch)).mean() - fooled(model, batch)

        steps = {"d": judged, "g": fooled}
        phases = [treadle.Phase(name, steps[name], torch.optim.Adam(model[name].parameters())) for name in steps]
        trainer = treadle.Trainer(model, phases, device="cpu", progress=False, cuda_graphs=cuda_graphs)
        trainer.fit(list(torch.randn(10, 4, 4)), epochs=1)
        return outcome(trainer)

    assert_equal(run(True), run(False))
    assert counts.captures == 4


def test_a_tensor_that_the_step_changes_in_place_is_changed_once_for_each_batch(counts):
    def make_step():
        calls, teacher = torch.zeros(()), nn.BatchNorm1d(4, affine=False)

        def step(model, batch):
            calls.add_(model.training)
            return F.cross_entropy(model(teacher(batch[0]) + teacher.running_mean.clone()), batch[1]) * calls

        return step

    assert_as_eager(functools.partial(job, make_step=make_step))
    assert counts.replays > 20


CHANGES = {
    "dropout": lambda model: setattr(model[3], "p", 0.6),
    "mode": lambda model: model[1].eval(),
    "frozen": lambda model: model[0].requires_grad_(False),
    "memory": lambda model: setattr(model[0].weight, "data", model[0].weight.data * 0.5),
    "buffer": lambda model: setattr(model[1], "running_mean", torch.ones(8)),
    "module": lambda model: model.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model[0].register_forward_hook(lambda _, __, output: -output),
    "gradient hook": lambda model: model[0].weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("change", CHANGES)
def test_after_a_callback_changes_the_model_it_is_captured_again(counts, change):
    changing = Hooks(on_step=lambda trainer, record: record["step"] == 8 and CHANGES[change](trainer.model))
    assert_as_eager(functools.partial(job, callbacks=[changing]))
    assert counts.captures == 4


def test_changes_that_are_far_apart_never_end_the_use_of_graphs(counts, monkeypatch):
    monkeypatch.setattr(wrapper, "_SOON", 5)
    anneal = Hooks(on_validation=lambda trainer, _: setattr(trainer.model[3], "p", trainer.model[3].p / 2))
    assert_as_eager(functools.partial(job, epochs=6, callbacks=[anneal]))
    assert counts.captures == 12


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * min(self.calls / 10, 1)


def test_a_draw_that_the_step_never_reaches_does_not_stop_graphs(counts):
    layer = Apply(lambda x: x if len(x) else x * np.random.rand() * random.randint(0, 1))
    assert_as_eager(functools.partial(job, model=lambda: network(layer)))
    assert counts.replays > 2


def private_draws():
    generator = np.random.default_rng(0)
    return Apply(lambda x: x * 2 if generator.random() < 0.1 else x)


def with_average_of_all_batches():
    return nn.BatchNorm1d(8, momentum=None)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: Apply(lambda x: x / x.max().item()), "do (_local_scalar_dense at test_graphs.py:"),
        (lambda: Apply(lambda x: x * 2 if x.sum() > 100 else x), "reads a tensor's value on the host"),
        (with_average_of_all_batches, "reads a tensor's value on the host"),
        (lambda: Apply(lambda x: x - x[x > 0].mean()), "shape depends on values"),
        (lambda: Apply(lambda x: x * 2 if random.random() < 0.1 else x), "random numbers on the host"),
        (lambda: Apply(lambda x: x * 2 if np.random.rand() < 0.1 else x), "random numbers on the host"),
        (private_draws, "`generator` keeps changing"),
        (Counting, "`model.3.calls` keeps changing"),
        (lambda: Apply(lambda x: x / max(x.flatten().tolist())), "same operators with the same numbers"),
        (lambda: Apply(lambda x: x - torch.tensor(x.mean(0).tolist())), "did not match an eager pass, in the loss"),
        (lambda: Apply(lambda x: x.to_sparse().to_dense()), "sparse, nested or of a subclass"),
    ],
)
def test_a_model_that_a_graph_could_not_repeat_runs_eagerly_after_one_warning(counts, layer, cause):
    assert_falls_back(functools.partial(job, model=lambda: network(layer())), cause)
    assert counts.replays <= 2  # the check


def test_a_backward_pass_that_a_replay_gets_wrong_is_noticed(counts):
    class Centred(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: gradient - torch.tensor(gradient.mean(0).tolist()))

    model = functools.partial(network, Apply(Centred.apply))
    assert_falls_back(functools.partial(job, model=model), 'in the gradient of "model.')


def test_a_step_that_carries_state_runs_eagerly(counts):
    assert_falls_back(functools.partial(job, make_step=Carrying), "`step.carried` keeps changing")


def test_a_step_that_changes_its_batch_runs_eagerly(counts):
    def step(model, batch):
        return F.cross_entropy(model(batch[0].mul_(2)), batch[1])

    assert_falls_back(functools.partial(job, step=step), "changes its batch in place")


def test_a_hook_on_the_accumulated_gradient_makes_the_step_run_eagerly(counts):
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    def model():
        made = network()
        made[0].weight.register_post_accumulate_grad_hook(clamp)
        return made

    assert_falls_back(functools.partial(job, model=model, accumulate=2), "`model.0.weight` has a hook that runs after")


def test_an_lstm_with_dropout_runs_eagerly(counts):
    def model():
        return network(nn.LSTM(8, 8, 2, dropout=0.1), Apply(lambda output: output[0]))

    assert_falls_back(functools.partial(job, model=model), "`model.3` has dropout")


@pytest.mark.parametrize("failing_call", [1, 2])
@pytest.mark.parametrize("error", [RuntimeError, torch.OutOfMemoryError])
def test_a_failed_capture_leaves_no_trace(monkeypatch, failing_call, error):
    class Failing(RecordedCapture):
        calls = 0

        def capture(self, function):
            replay = super().capture(function)
            self.calls += 1
            if self.calls == failing_call:
                raise error("not permitted\nmore")
            return replay

    count_graphs(monkeypatch, Failing)
    assert_falls_back(functools.partial(job, accumulate=3), f"failed with {error.__name__}: not permitted. Only")


def test_running_out_of_memory_frees_the_graphs_and_micro_batches_get_new_ones(counts):
    def run(cuda_graphs):
        def tight(x):
            if len(x) > 4:
                raise torch.OutOfMemoryError("out of memory")
            return x

        made = job(cuda_graphs, lambda: network(Apply(tight)), micro_batch="auto")
        made.trainer.fit([(torch.randn(size, 4), torch.arange(size) % 3) for size in [4] * 6 + [8] * 6], epochs=1)
        return outcome(made.trainer)

    assert_equal(run(True), run(False))
    assert counts.captures == 4


def test_shapes_beyond_the_limit_run_eagerly(counts, monkeypatch):
    monkeypatch.setattr(wrapper, "MOST_GRAPHS", 2)

    def run(cuda_graphs):
        trainer = job(cuda_graphs, accumulate=3).trainer
        trainer.fit([(torch.randn(size, 4), torch.arange(size) % 3) for size in [2, 3, 4] * 7], epochs=1)
        return outcome(trainer)

    with pytest.warns(treadle.TreadleWarning, match="more than 2 shapes") as heard:
        assert_equal(run(True), run(False))
    assert (len(heard), counts.captures, counts.replays > 12) == (1, 4, True)


def test_a_number_in_a_batch_is_part_of_its_shape(counts):
    def run(cuda_graphs):
        trainer = job(cuda_graphs, step=lambda model, batch: model(batch["x"]).mean() * batch["factor"]).trainer
        trainer.fit([{"x": torch.randn(4, 4), "factor": 1 + (k > 6)} for k in range(14)], epochs=1)
        return outcome(trainer)

    assert_equal(run(True), run(False))
    assert counts.captures == 4


def test_a_batch_with_an_array_runs_eagerly(counts):
    trainer = job(True, step=lambda model, batch: model(torch.from_numpy(batch["x"])).mean()).trainer
    with pytest.warns(treadle.TreadleWarning, match=r"batch\['x'\] is a ndarray"):
        trainer.fit([{"x": np.ones((4, 4), np.float32)}] * 6, epochs=1)


def test_graphs_wait_until_the_counts_have_been_watched(counts):
    def step(model, batch):
        return F.cross_entropy(model(batch[0].flatten(0, 1)), batch[1].flatten())

    batches = [(torch.randn(2, 3, 4), torch.tensor([[0, 1, 2], [0, 1, 2 if k < 8 else -100]])) for k in range(16)]
    with pytest.warns(treadle.TreadleWarning, match="uncounted-padding"):
        job(True, step=step, accumulate=2).trainer.fit(batches, epochs=1)
    assert counts.replays


def test_it_has_no_effect_on_a_cpu_and_refuses_other_values(monkeypatch):
    monkeypatch.setattr(wrapper.ReplayGraphs, "__init__", lambda *_: pytest.fail("it was built"))
    assert_as_eager(functools.partial(job, model=lambda: network(Counting())))
    with pytest.raises(treadle.ConfigError, match="cuda_graphs must be one of False, True"):
        job("auto")


TEMPERATURE = 1.0


def test_globals_closures_and_settings_are_watched(monkeypatch):
    settings, weights = Hooks(inner={"rate": 0.5}), [0.0] * 2000

    def step(model, batch):
        return [TEMPERATURE * settings.inner["rate"] * weights[0] for _ in batch]

    def changed_by(change):
        attributes = Attributes({"step": functools.partial(step)})
        change()
        return attributes.changed()

    assert changed_by(lambda: settings.inner.update(rate=float("0.5"))) is None
    assert changed_by(lambda: settings.inner.update(rate=0.6)) == "settings.inner.rate"
    assert changed_by(lambda: weights.append(1)) == "weights"
    assert changed_by(lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0)) == "TEMPERATURE"


def test_a_change_is_noticed_wherever_the_step_could_read_it(monkeypatch):
    recent, waiting, begun, weights = collections.deque([1.0], 1), [2.0], [], {"first": 1.0}
    config = types.ModuleType("config")
    config.loss, config.limit = Hooks(beta=1.0), None

    class Model(nn.Module):
        scale = 1.0

        def scaled(self, x):
            return x * self.scale * TEMPERATURE

    def step(model, batch, *, weights=weights):
        return model.scaled(batch), recent, begun, waiting, config.loss.beta, config.limit

    def changed_by(change):
        attributes = Attributes({"model": Model(), "step": step})
        change()
        return attributes.changed()

    assert changed_by(lambda: None) is None
    assert changed_by(lambda: recent.append(3.0)) == "recent[0]"
    assert changed_by(lambda: begun.append(waiting.pop())) == "begun[0]"
    assert changed_by(lambda: weights.update(second=weights.pop("first"))) == "step.weights.first"
    assert changed_by(lambda: setattr(config.loss, "beta", 2.0)) == "config.loss.beta"
    assert changed_by(lambda: setattr(config, "limit", 2.0)) == "config.limit"
    assert changed_by(lambda: setattr(Model, "scale", 2.0)) == "Model.scale"
    assert changed_by(lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 2.0)) == "TEMPERATURE"


def test_a_step_may_read_the_epoch_from_the_trainers_history(counts):
    def make(cuda_graphs):
        def step(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1]) * (1 + len(trainer.history["step"]))

        made = job(cuda_graphs, step=step)
        trainer = made.trainer
        return made

    assert_as_eager(make)
    assert counts.captures == 6


@dataclasses.dataclass(slots=True)
class Slotted:
    last_epoch: int = 0


@pytest.mark.parametrize("kind", ["class", "class of an object", "module", "slots", "scheduler"])
def test_a_change_of_an_attribute_that_the_step_names_is_followed(counts, kind):
    def make(cuda_graphs):
        changed = {
            "module": lambda: types.ModuleType("config"),
            "slots": Slotted,
            "scheduler": lambda: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(network().parameters()), 1),
        }.get(kind, lambda: type("Config", (), {}))()
        changed.last_epoch = 0
        read = changed() if kind == "class of an object" else changed

        def step(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1]) * (1 + read.last_epoch)

        advance = Hooks(on_validation=lambda *_: setattr(changed, "last_epoch", changed.last_epoch + 1))
        return job(cuda_graphs, step=step, callbacks=[advance])

    assert_as_eager(make)
    assert counts.captures == 6


ON_THE_HOST = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: x + torch.ones(2).to(x.device), "between the host and the device"),
        (lambda x: x * ON_THE_HOST, "not on meta"),
        (lambda x: x * torch.tensor(2.0) + torch.ones(2, device=x.device)[torch.arange(2, device=x.device)], None),
    ],
)
def test_tensors_on_the_host_are_an_obstacle_unless_they_are_constants(function, obstacle):
    x = torch.ones(2, device="meta")
    with Trace(x.device, [x]) as trace:
        function(x)
    assert obstacle in trace.obstacle if obstacle else trace.obstacle is None
