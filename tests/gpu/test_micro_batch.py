"""`micro_batch`. The model runs out of memory above a size, by asking its device's allocator for far too much."""

import dataclasses
import json
import sys
import weakref
from collections import UserDict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import treadle
from tests.helpers import (
    SAM,
    Carrying,
    Limit,
    Weight,
    adversaries,
    assert_close,
    assert_equal,
    finished,
    noisy_job,
    noisy_model,
    stop_at,
    trainer_for,
)
from treadle import ConfigError, Loader
from treadle.data import Arrays


@pytest.fixture(autouse=True)
def _deterministic():
    treadle.seed(0, deterministic=True)
    yield
    treadle.seed(0)


def data():
    generator = torch.Generator().manual_seed(1)
    targets = torch.randint(3, (23,), generator=generator)
    targets[[0, 1, 2, 7, 12]] = -100  # so that counts differ, and the first micro-batch has none
    return torch.randn(23, 4, generator=generator), targets


def plain_model(*limit):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *limit or [Limit()], nn.Linear(8, 3))


def limited(*arguments, **options):
    """For `noisy_job`. The limit comes last, so that a failed pass has drawn numbers and moved BatchNorm's buffers."""
    return lambda: noisy_model().append(Limit(*arguments, **options))


def noisy(device, micro_batch, model=None, **options):
    options |= {"device": device, "micro_batch": micro_batch}
    job = noisy_job(size=24, batch_size=8, model=model or limited(), trainer=options)
    treadle.seed(0, deterministic=True)
    return job


def record_of(run_dir):
    return json.loads(Path(run_dir, "run.json").read_bytes())


@pytest.mark.parametrize("micro_batch", [3, "auto"])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("options", [{}, {"weight": torch.tensor([1.0, 2.0, 5.0])}, {"reduction": "sum"}])
def test_the_update_is_a_plain_loops_on_whole_batches(device, micro_batch, accumulate, options):
    x, y = data()
    expected, loss_fn = plain_model().to(device), nn.CrossEntropyLoss(**options).to(device)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.1)
    for inputs, targets in zip(x.split(10 * accumulate), y.split(10 * accumulate), strict=True):
        optimizer.zero_grad()
        loss_fn(expected(inputs.to(device)), targets.to(device)).backward()
        nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        optimizer.step()

    model = plain_model(Limit(3))
    settings = {"device": device, "micro_batch": micro_batch, "accumulate": accumulate, "clip_norm": 0.5}
    trainer_for(model, loss_fn, lr=0.1, **settings).fit(Loader(Arrays(x, y), 10), epochs=1)
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_gives_the_whole_batchs_update_to_its_own_rounding(device, precision):
    def update(limit, micro_batch):
        model = plain_model(limit).to(device)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        trainer = trainer_for(model, F.cross_entropy, device=device, precision=precision, micro_batch=micro_batch)
        trainer.fit(Loader(Arrays(*data()), 23), steps=1)
        return nn.utils.parameters_to_vector(model.parameters()).detach() - before

    whole = update(Limit(), None)
    assert (update(Limit(6), "auto") - whole).norm() < 0.03 * whole.norm()


@pytest.mark.parametrize(
    "make", [lambda p: SAM(p, lr=0.1), lambda p: torch.optim.LBFGS(p, lr=0.1, max_iter=2)], ids=["SAM", "L-BFGS"]
)
def test_a_closure_repeats_all_micro_batches(device, make):
    def weights(limit, micro_batch):
        model = plain_model(limit).to(device).double()
        options = {"optimizer": make(model.parameters()), "closure": True, "micro_batch": micro_batch}
        x, y = data()
        trainer_for(model, F.cross_entropy, device=device, **options).fit(Loader(Arrays(x.double(), y), 12), epochs=1)
        return model.state_dict()

    assert_close(weights(Limit(3), "auto"), weights(Limit(), None))


def test_parts_are_of_nearly_equal_sizes(device):
    seen = []
    step = lambda model, batch: seen.append(batch.tolist()) or model(batch).mean()  # noqa: E731
    trainer_for(Weight(), step=step, device=device, micro_batch=4).fit([torch.arange(9.0), torch.ones(4)], epochs=1)
    assert seen == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [1, 1, 1, 1]]


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"precision": "fp16"}, {"on_nonfinite": "skip"}])
def test_a_retry_leaves_no_trace(device, in_backward, options):
    retried = finished(noisy(device, "auto", limited(2, in_backward=in_backward), **options), run_dir="run")
    assert_equal(retried, finished(noisy(device, 2, **options)))
    assert record_of("run")["micro_batch"] == 2


def test_a_retry_undoes_the_batches_before_the_one_that_failed(device):
    class Halving(Carrying):
        def __call__(self, model, batch):
            batch[0].div_(2)
            return super().__call__(model, batch)

    def run(limit, micro_batch):
        treadle.seed(0, deterministic=True)
        batches = [(torch.randn(size, 4).to(device), torch.arange(size) % 2) for size in (4, 8, 8)]
        model = limited(limit)()
        trainer = trainer_for(model, step=Halving(), device=device, accumulate=2, micro_batch=micro_batch)
        history = trainer.fit(batches, [(torch.randn(16, 4).to(device), torch.arange(16) % 2)], epochs=1)
        return model.state_dict(), history["train_loss"], history["valid_loss"]

    assert_equal(run(4, "auto"), run(None, 4))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.passes = 0

    def forward(self, x):
        self.passes += 1
        return x * (1 + 1 / self.passes)


class Centring(nn.Module):
    """Takes its centre from the first batch that it sees, into a buffer that starts as None or does not exist."""

    def __init__(self, is_declared):
        super().__init__()
        if is_declared:
            self.register_buffer("centre", None)

    def forward(self, x):
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", x.detach().mean(0))
        return x - self.centre


class Caching(nn.Module):
    """Grows a table when it needs to, and keeps its length in an attribute, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.zeros(1), persistent=False)

    def forward(self, x):
        if x.size(1) > self.length:
            self.length = x.size(1)
            self.table = torch.arange(self.length, device=x.device) / 8
        return x + self.table


@pytest.mark.parametrize(
    "layer",
    [Counting, lambda: Centring(True), lambda: Centring(False), Caching, nn.LazyBatchNorm1d],
    ids=["counter", "None buffer", "new buffer", "cache", "lazy norm"],
)
def test_a_retry_undoes_what_a_module_has_set_on_itself(device, layer):
    def run(most, micro_batch):
        model = plain_model(layer(), Limit(most))
        trainer = trainer_for(model, F.cross_entropy, lr=0.1, device=device, micro_batch=micro_batch)
        trainer.fit(Loader(Arrays(*data()), 8, drop_last=True), epochs=1)
        return model.state_dict()

    assert_equal(run(4, "auto"), run(None, 4))


def test_a_compiled_model_is_retried(device, compiled):
    def run(wrap, most, micro_batch):
        model = plain_model(Limit()).to(device)
        whole = nn.Sequential(wrap(model), Limit(most))
        trainer = trainer_for(whole, F.cross_entropy, lr=0.1, device=device, micro_batch=micro_batch)
        trainer.fit(Loader(Arrays(*data()), 8, drop_last=True), epochs=1)
        return model.state_dict()

    assert_close(run(compiled, 4, "auto"), run(lambda model: model, None, None))


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_failed_pass_has_given_back_its_memory_before_the_next_begins(device, in_backward):
    model, activations, still_held = plain_model(Limit(2, in_backward=in_backward)), [], []

    def step(model, batch):
        still_held.append(sum(each() is not None for each in activations))
        hidden = model[:2](batch)
        activations.append(weakref.ref(hidden.untyped_storage()))
        return model[2:](hidden).mean()

    trainer_for(model, step=step, device=device, micro_batch="auto").fit([torch.ones(8, 4)], epochs=1)
    assert still_held == [0] * 6  # passes of 8, of 4, and four of 2


def test_each_phase_is_retried_by_itself():
    def run(most, micro_batch):
        job = adversaries(every=1, micro_batch=micro_batch)
        job.trainer.model.d.append(Limit(most))
        job.fit()
        return job.trainer.model.state_dict(), job.trainer.history["train_g_loss"]

    assert_equal(run(2, "auto"), run(None, 2))


def test_a_retry_in_evaluation_starts_from_the_same_inputs_and_state(device):
    class Halving(Carrying):
        def __call__(self, model, batch):
            self.carried = self.carried + 1
            return model(batch.div_(2)).mean() + self.carried

    trainer = trainer_for(nn.Sequential(Weight(1), Limit(2)), step=Halving(), device=device, micro_batch="auto")
    assert trainer.evaluate([torch.full((4,), 8.0, device=device)]) == {"loss": 4 + (1 + 2) / 2}


def test_the_size_in_force_is_saved(device):
    whole = finished(noisy(device, "auto", limited(2)))
    noisy(device, "auto", limited(2), callbacks=[stop_at(4)]).fit(run_dir="run")
    assert_equal(finished(noisy(device, "auto"), run_dir="run"), whole)  # though memory would now allow more


def test_resuming_with_another_size_is_allowed_and_recorded(device):
    noisy(device, None, callbacks=[stop_at(4)]).fit(run_dir="run")
    assert noisy(device, 4, limited(4)).fit(run_dir="run")["step"][-1] == 9
    assert "micro_batch" in json.dumps(record_of("run")["changes"])


RECIPE = """
from typing import Literal
from tests.gpu.test_micro_batch import noisy

def build(epochs: int = 1, micro_batch: int | Literal["auto"] | None = None):
    job = noisy("cpu", micro_batch)
    job.options["epochs"] = epochs
    return job
"""


def test_a_recipes_setting_may_change_on_resuming(monkeypatch):
    pytest.importorskip("tyro")  # the command needs it, and `make test-gpu` does not
    from treadle.cli.main import main

    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("splitting.py").write_text(RECIPE)
    for flags in ("", "--epochs 2 --micro-batch 4", "--epochs 3 --micro-batch auto"):
        assert main(f"train splitting.py --run-dir run {flags}".split()) == 0
    changes = [tuple(change.values()) for change in record_of("run")["changes"]]
    assert changes == [(3, "micro_batch", None, 4), (6, "micro_batch", 4, "auto")]


@pytest.mark.parametrize("micro_batch", [3, "auto"])
def test_evaluation_gives_what_whole_batches_give(device, micro_batch):
    def results(limit, micro_batch):
        metrics = {"accuracy": treadle.metrics.Accuracy()}
        model, loader = plain_model(limit), Loader(Arrays(data()[0], data()[1].abs() % 3), 10, shuffle=True, seed=0)
        trainer = trainer_for(model, nn.CrossEntropyLoss(), device=device, metrics=metrics, micro_batch=micro_batch)
        return trainer.evaluate(loader), trainer.predict(loader), trainer.analyze(loader).losses

    assert_close(results(Limit(3), micro_batch), results(Limit(), None))


def test_running_out_of_memory_in_validation_does_not_change_training(device):
    def weights(valid):
        job = noisy(device, "auto", limited(8))
        job.trainer.fit(job.train, valid, epochs=2, best=None)
        return job.trainer.model.state_dict()

    assert_equal(weights([(torch.ones(9, 4), torch.arange(9) % 2)]), weights(None))


Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Fields:
    x: torch.Tensor
    scale: float = 2.0


class Own:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Own(self.x.to(device))


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


def ragged(x):
    return [value.repeat(1 + row % 3) for row, value in enumerate(x)]


def firsts(rows):
    return torch.stack([row[0] for row in rows])


STRUCTURES = {  # how to make a batch of the values `x`, and how to get them out of it
    "nested": (lambda x: {"a": [x, {"b": -x}], "none": None, "one": torch.tensor(1)}, lambda b: -b["a"][1]["b"]),
    "text": (lambda x: Pair(x, [str(int(each)) for each in x]), lambda b: b.x.new_tensor(list(map(int, b.name)))),
    "dataclass": (Fields, lambda b: b.x),
    "mapping": (lambda x: UserDict(x=x), lambda b: b["x"]),
    "own class": (Own, lambda b: b.x),
    "numpy": (lambda x: (x, x.numpy()), lambda b: b[0].new_tensor(np.array(b[1]))),
    "ragged": (lambda x: (ragged(x), x), lambda b: firsts(b[0])),
    "records": (lambda x: [{"x": each} for each in x], lambda b: torch.stack([each["x"] for each in b])),
    "detection": (lambda x: (tuple(ragged(x)), tuple({"y": each} for each in x)), lambda b: firsts(b[0])),
    "packed": (lambda x: pack_sequence(ragged(x), enforce_sorted=False), lambda b: firsts(unpack_sequence(b))),
    "sparse": (lambda x: x.to_sparse(), lambda b: b.to_dense()),
}


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(("examples", "most", "parts"), [(5, 2, [[1, 2], [3, 4], [5]]), (2, 1, [[1], [2]])])
def test_batches_of_any_structure_are_split(device, structure, examples, most, parts):
    treadle.seed(0)  # not all of these structures have deterministic kernels
    (make, values_in), seen = STRUCTURES[structure], []

    def step(model, batch):
        seen.append(values_in(batch).tolist())
        return model(values_in(batch)).mean()

    loader = Loader(torch.arange(1.0, examples + 1), examples, collate_fn=lambda rows: make(torch.stack(rows)))
    trainer_for(model := Weight(), step=step, device=device, micro_batch=most).fit(loader, epochs=1)
    assert seen == parts
    assert model.w.item() == pytest.approx(-(examples + 1) / 2)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"x": torch.ones(4), "edges": torch.ones(2, 7)}, r"batch\['edges'\] has 2 rows in its shape \(2, 7\)"),
        ({"x": torch.ones(4), "names": ["a", "b"]}, r"batch\['names'\] has 2 items"),
        ((torch.ones(4), Slotted(torch.ones(4))), r"batch\[1\] is a Slotted, which keeps its tensors in __slots__"),
        ({"scale": 2}, "nothing in it has one row for each example"),
    ],
)
def test_a_batch_that_cannot_be_split_gets_a_message(device, batch, message):
    loader = Loader(range(4), 4, collate_fn=lambda _: batch)
    with pytest.raises(ConfigError, match=f"cannot split a batch of 4 examples: {message}"):
        trainer_for(Weight(), device=device, micro_batch=2).fit(loader, epochs=1)


@pytest.mark.parametrize("micro_batch", [0, -1, 2.5, True, "half"])
def test_a_wrong_size_is_refused(micro_batch):
    with pytest.raises(ConfigError, match="micro_batch"):
        trainer_for(Weight(), micro_batch=micro_batch)


@pytest.mark.parametrize(
    ("micro_batch", "most", "advice"),
    [(None, 2, 'micro_batch="auto"'), (4, 2, "Try micro_batch=2"), ("auto", 0, "One example does not fit")],
)
def test_memory_that_still_runs_out_gets_advice(device, micro_batch, most, advice):
    trainer = trainer_for(plain_model(Limit(most)), F.cross_entropy, device=device, micro_batch=micro_batch)
    with pytest.raises(RuntimeError, match=advice):
        trainer.fit(Loader(Arrays(*data()), 8), epochs=1)


def test_other_errors_are_not_tried_again(device):
    calls = []
    trainer = trainer_for(Weight(), step=lambda *_: calls.append(1) or 1 / 0, device=device, micro_batch="auto")
    with pytest.raises(ZeroDivisionError):
        trainer.fit([torch.ones(8)], epochs=1)
    assert calls == [1]


def test_check_splits_batches_as_fit_does(device):
    x = torch.randn(64, 4)
    model = plain_model(Limit(4))
    trainer = trainer_for(model, nn.CrossEntropyLoss(), lr=0.3, device=device, micro_batch="auto")
    report = treadle.check(treadle.Job(trainer, Loader(Arrays(x, (x[:, 0] > 0).long()), 16, True), epochs=2))
    assert not report.findings
    assert "pass     One batch can be overfitted" in str(report)


@pytest.mark.gpu
def test_auto_finds_what_fits_in_the_memory_that_there_is(device):
    """An example keeps 64 MiB for the backward pass, and the process may take 1 GiB more than it has."""

    def step(model, batch):
        return model(batch[:, None].expand(-1, 2**24)).tanh().mean()

    def weight(micro_batch):
        trainer = trainer_for(Weight(0.5), step=step, device=device, micro_batch=micro_batch)
        trainer.fit([torch.linspace(-1, 2, 64)], epochs=2, run_dir=f"run-{micro_batch}")
        return trainer.model.w.item()

    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + 2**30) / total, device)
    try:
        found = weight("auto")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    size = record_of("run-auto")["micro_batch"]
    assert size < 64
    assert found == weight(size)
