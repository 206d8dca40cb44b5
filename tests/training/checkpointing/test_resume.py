"""A run that is interrupted and continued equals one that was left alone."""

import contextlib
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset
from transformers import get_linear_schedule_with_warmup

import treadle
from tests.data.toy_datasets import Counting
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
    noisy_model,
    on_disk,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from treadle import Best, Loader, per_epoch, per_step


def calling(*callbacks):
    return {"callbacks": callbacks}


@pytest.mark.parametrize("step", range(1, 10))
@pytest.mark.parametrize("workers", [0, 2])
def test_stop_after_each_step_and_resume_with_other_workers(step, workers):
    expected = finished(noisy_job(), run_dir="reference")
    noisy_job(workers=workers, trainer=calling(stop_at(step))).fit(run_dir="run")
    assert checkpoints("run")[-1].name == f"step-{step:08d}.pt"
    assert_equal(finished(noisy_job(workers=2 - workers), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))


@pytest.mark.slow
@pytest.mark.parametrize("case", range(40))
@on_purpose("batch-of-one")
def test_any_run_with_any_interruptions_equals_the_uninterrupted_one(case):
    draw = random.Random(case)
    shape = {"seed": case, "size": draw.randint(1, 30), "batch_size": draw.randint(1, 8)}
    shape |= draw.choice([{"epochs": draw.randint(2, 4)}, {"epochs": None, "steps": draw.randint(4, 15)}])
    shape |= {"validate_every": draw.choice([None, 1, 2, 5]), "log_every": draw.randint(1, 5)}
    shape |= {"best": draw.choice([None, Best(), Best(patience=3), Best("valid_accuracy", "max")])}
    update = {"accumulate": draw.randint(1, 4), "ema": draw.choice([None, 0.5]), "clip_norm": draw.choice([None, 1])}
    update |= {"precision": draw.choice(["fp32", "fp32", "bf16", "fp16"])}
    expected = finished(noisy_job(**shape, trainer=update), run_dir="reference")

    last = expected["history"]["step"][-1]
    for step in sorted(draw.randint(1, last) for _ in range(3)):
        interruption = draw.choice([stop_at, crash_at])(step, hook=draw.choice(["on_step", "on_log", "on_validation"]))
        varied = {"workers": draw.choice([0, 0, 1, 2]), "save_every": draw.choice([1, 2, 3, "0s", None])}
        with contextlib.suppress(Crash):
            noisy_job(**shape, **varied, trainer=update | calling(interruption)).fit(run_dir="run")
    assert_equal(finished(noisy_job(**shape, trainer=update), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))


def test_resuming_reads_no_consumed_example_and_says_so_in_one_line(capsys):
    noisy_job(trainer=calling(stop_at(8))).fit(run_dir="run")
    job = noisy_job()
    job.fit(run_dir="run")
    assert len(job.train.dataset.read) == 2
    assert capsys.readouterr().out == "Resuming run from step 8, after 2 epochs.\n"


class Tally:
    def __init__(self):
        self.seen = []

    def on_step(self, trainer, record):
        self.seen.append(record["step"])

    def on_validation(self, trainer, record):
        self.seen.append(f"valid {record['step']} {random.random()}")

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_nothing_is_lost_or_repeated_around_an_epochs_end(when):
    expected = finished(noisy_job(trainer=calling(Tally())), run_dir="reference")
    callback = {"before": crash_at(3), "during": stop_at(), "after": stop_at(3, hook="on_validation")}[when]
    job = noisy_job(trainer=calling(Tally(), callback), save_every=1)
    if when == "during":
        job.valid.dataset.read = None  # so reading an example raises
    with contextlib.suppress(Crash, treadle.DataError):
        job.fit(run_dir="run")
    assert torch.load(checkpoints("run")[-1])["position"]["step"] == (2 if when == "before" else 3)
    assert_equal(finished(noisy_job(trainer=calling(Tally())), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))


def test_an_unreadable_example_costs_no_finished_step():
    job = noisy_job(trainer=calling(Hooks(on_step=lambda _, r: r["step"] == 5 and vars(job.train.dataset).pop("read"))))
    with pytest.raises(treadle.DataError):
        job.fit(run_dir="run")
    record = json.loads(Path("run/run.json").read_text())
    assert (record["step"], record["status"]) == (5, "failed")
    assert_equal(finished(noisy_job(), run_dir="run"), finished(noisy_job()))


def scheduled(make, *callbacks, lr=1.0, momentum=0):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=momentum)
    return trainer_for(model, optimizer=optimizer, scheduler=make(optimizer), callbacks=callbacks)


def halving(optimizer):
    return per_epoch(lr_scheduler.StepLR(optimizer, 1, 0.5))


def test_a_halving_rate_continues():
    scheduled(halving).fit(ones(2), epochs=2, run_dir="run")
    assert scheduled(halving).fit(ones(2), epochs=4, run_dir="run")["lr"] == [1, 0.5, 0.25, 0.125]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 1, total_steps=9),
        lambda o: lr_scheduler.CyclicLR(o, 0.1, 1, 2),
        lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
        lambda o: per_step(lr_scheduler.CosineAnnealingLR(o, 9)),
        lambda o: per_step(lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2)),
        lambda o: per_step(lr_scheduler.MultiStepLR(o, [2, 6])),
        lambda o: per_step(lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 9))),
        lambda o: per_step(
            lr_scheduler.SequentialLR(
                o, [lr_scheduler.LinearLR(o, 0.1, 1, 3), lr_scheduler.CosineAnnealingLR(o, 6)], [3]
            )
        ),
    ],
)
def test_each_scheduler_resumes(make):
    def run(*callbacks, **options):
        trainer = scheduled(make, *callbacks, momentum=0.9)
        return finished(treadle.Job(trainer, ones(3), [-torch.ones(1)], epochs=3, validate_every=1), **options)

    for step in (2, 5):
        run(stop_at(step), run_dir="run")
    assert_equal(run(run_dir="run"), run())


def test_a_finished_run_makes_no_update_and_one_more_epoch_starts_from_the_last_weights(capsys):
    def fit(epochs):
        model = Weight()
        return trainer_for(model).fit(ones(2), [-torch.ones(1)], epochs=epochs, run_dir="run"), model.w.item()

    first, before = fit(2), files_in("run")
    assert (fit(2), files_in("run")) == (first, before)
    assert capsys.readouterr().out.startswith("run finished at step 4, after 2 epochs: nothing to train.")
    history, weight = fit(3)
    assert (history["valid_loss"], weight) == ([2, 4, 6], -2)


def test_a_run_that_stopped_early_stays_stopped_unless_given_more_patience(capsys):
    def fit(epochs, patience):
        options = {"epochs": epochs, "best": Best(patience=patience), "run_dir": "run"}
        return trainer_for(Weight()).fit(ones(1), [-torch.ones(1)], **options)["step"]

    assert fit(5, 1) == fit(9, 1) == [1, 2]
    assert "stopped early" in capsys.readouterr().out
    assert fit(9, 2) == [1, 2, 3]


def test_a_run_extended_from_mid_epoch_has_the_longer_runs_weights():
    def job(steps):
        trainer = scheduled(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        return treadle.Job(trainer, ones(3), [-torch.ones(1)], steps=steps, best=None)

    job(4).fit(run_dir="run")
    extended = finished(job(9), run_dir="run")
    assert extended["history"]["step"] == [3, 4, 6, 9]
    assert_equal(extended["model"], finished(job(9))["model"])


def test_the_same_trainer_can_continue_its_own_run():
    job = noisy_job(trainer=calling(stop_at(4)))
    job.fit(run_dir="run")
    assert_equal(finished(job, run_dir="run"), finished(noisy_job()))
    job.trainer.optimizer.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(treadle.ResumeError, match="weight_decay"):
        job.fit(run_dir="run", epochs=4)


def test_stages_resume_when_the_whole_script_runs_again():
    def script(folder, *callbacks):
        job = noisy_job(trainer=calling(*callbacks))
        job.fit(run_dir=f"{folder}/first", epochs=1)
        return finished(job, run_dir=f"{folder}/second")

    script("run", stop_at(5))
    assert_equal(script("run"), script("reference"))


@pytest.mark.parametrize(
    "make",
    [
        lambda o, n: per_step(lr_scheduler.CosineAnnealingLR(o, n)),
        lambda o, n: lr_scheduler.OneCycleLR(o, 1, total_steps=n),
        lambda o, n: per_step(lr_scheduler.LambdaLR(o, lambda step: 1 - step / n)),
    ],
)
def test_extending_past_the_schedule_is_refused_until_a_longer_one_is_accepted(make):
    def fit(length, epochs, **options):
        trainer = scheduled(lambda optimizer: make(optimizer, length), momentum=0.9)
        return trainer.fit(ones(4), epochs=epochs, validate_every=1, **options)["lr"]

    fit(8, 2, run_dir="run")
    before = files_in("run")
    for length in (8, 12):
        with pytest.raises(treadle.ResumeError, match=r"accept_changes=\['schedule'\]"):
            fit(length, 3, run_dir="run")
    assert files_in("run") == before
    assert fit(12, 3, run_dir="run", accept_changes=["schedule"])[8:] == fit(12, 3)[8:]


def frozen_model():
    model = noisy_model()
    model[0].bias.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"batch_size": 5}, "train.batch_size: was 4, is now 5"),
        ({"lr": 0.1}, "optimizer.lr: was 0.05, is now 0.1"),
        ({"seed": 1}, "seed: was 0, is now 1"),
        ({"size": 11}, "train.length: was 10, is now 11"),
        ({"config": {"net": {"width": 2}}}, "config.net.width: was 1, is now 2"),
        ({"trainer": {"accumulate": 2}}, "accumulate: was 1, is now 2"),
        ({"trainer": {"ema": None}}, "ema: was 0.5, is now None"),
        ({"trainer": {"scheduler": None}}, "schedule.class: was ExponentialLR per epoch, is now None"),
        ({"best": Best("valid_accuracy", "max")}, "best: was min valid_loss, is now max valid_accuracy"),
        ({"model": frozen_model}, "trainable.0.bias: was True, is now False"),
    ],
)
def test_another_experiment_is_refused_with_both_values_and_can_be_accepted(change, line):
    noisy_job(trainer=calling(stop_at(4)), config={"net": {"width": 1}}).fit(run_dir="run")
    before, change = files_in("run"), {"config": {"net": {"width": 1}}} | change
    with pytest.raises(treadle.ResumeError, match="another run_dir") as caught:
        noisy_job(**change).fit(run_dir="run")
    assert line in str(caught.value)
    assert files_in("run") == before

    names = str(caught.value).rpartition("--accept-changes ")[2].partition(")")[0].split()
    assert noisy_job(**change).fit(run_dir="run", accept_changes=names)["epoch"] == [1, 2, 3]
    assert json.loads(Path("run/run.json").read_text())["changes"][0]["step"] == 4
    assert noisy_job(**change).fit(run_dir="run", epochs=4)["epoch"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make", "rates"),
    [
        (lambda _: None, [1, 1, 4, 4]),
        (halving, [1, 0.5, 1, 0.5]),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, factor=0.5, patience=0), [1, 1, 4, 2]),
    ],
)
def test_an_accepted_learning_rate_takes_effect(make, rates):
    valid = [-torch.ones(1)]
    scheduled(make).fit(ones(1), valid, epochs=2, run_dir="run")
    assert scheduled(make, lr=4).fit(ones(1), valid, epochs=4, run_dir="run", accept_changes=["lr"])["lr"] == rates


def test_another_model_cannot_be_accepted():
    trainer_for(nn.Linear(1, 1)).fit(ones(1), epochs=1, run_dir="run")
    with pytest.raises(treadle.ResumeError, match=r"(?s)model.weight: was \[1, 1\], is now \[2, 1\].*undo"):
        trainer_for(nn.Linear(1, 2)).fit(ones(1), epochs=2, run_dir="run", accept_changes=["model"])


VALUES = torch.arange(1000.0)


class Own:
    def __init__(self, rows):
        self.x, self.reads = VALUES[rows], torch.zeros(len(rows))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads[index] += 1
        return (self.x[index],)


class Folder:
    def __init__(self, root, names):
        self.samples = [(f"{root}/{name}.png", 0) for name in names]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return (torch.tensor(1.0),)


@pytest.mark.parametrize(
    "fold",
    [
        lambda rows: Loader(Subset(TensorDataset(VALUES), rows), 400),
        lambda rows: Loader(TensorDataset(VALUES[rows]), 400),
        lambda rows: Loader(Own(rows), 400),
        lambda rows: Loader(Folder(f"/mount{random.SystemRandom().random()}", rows), 400),
        lambda rows: DataLoader(TensorDataset(VALUES), 400, sampler=SubsetRandomSampler(rows)),
        lambda rows: [(part,) for part in VALUES[rows].split(400)],
    ],
)
def test_another_fold_of_the_same_size_is_refused(fold):
    def fit(held_out, epochs):
        trainer = trainer_for(Weight(), step=lambda model, batch: model(batch[0]).mean())
        return trainer.fit(fold([k for k in range(1000) if k // 100 != held_out]), epochs=epochs, run_dir="run")

    fit(3, 1)
    assert fit(3, 2)["epoch"] == [1, 2]
    with pytest.raises(treadle.ResumeError, match=r"train\."):
        fit(4, 3)


def test_length_workers_and_intervals_may_change():
    noisy_job(config={"epochs": 1, "num_workers": 0, "log_every": 1, "x": float("nan")}).fit(run_dir="run", epochs=1)
    job = noisy_job(config={"epochs": 3, "steps": 99, "num_workers": 2, "log_every": 7, "x": float("nan")})
    assert_equal(finished(job, run_dir="run"), finished(noisy_job()))


def test_a_script_that_never_seeded_takes_the_checkpoints_seeds(monkeypatch):
    def job(entropy, *callbacks):
        monkeypatch.setattr("treadle.core.seeds._declared", None)
        torch.manual_seed(entropy)
        return noisy_job(seed=None, trainer=calling(*callbacks))

    job(1, stop_at(2)).fit(run_dir="run")
    job(2, stop_at(5)).fit(run_dir="run")
    assert_equal(finished(job(3), run_dir="run"), finished(job(1)))


class Shuffler:
    """An iterable with a state of its own, which must not be replayed."""

    def __init__(self):
        self.position, self.given = 0, 0

    def __iter__(self):
        while True:
            self.position += 1
            if self.position % 4 == 0:
                return
            self.given += 1
            yield torch.full((2, 4), self.position / 10) + torch.randn(2, 4), torch.tensor([0, 1])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def as_classes(batch):
    return batch[1].float().outer(torch.arange(4.0)), batch[0] % 2


@pytest.mark.parametrize("step", [1, 3, 5])
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Augmented(10), 4, shuffle=True),
        lambda: DataLoader(Augmented(10), 4, shuffle=True, num_workers=2),
        lambda: DataLoader(Augmented(10), 4, shuffle=True, generator=torch.Generator().manual_seed(5)),
        lambda: Loader(Counting(), 4, batch_transform=as_classes, num_workers=1),
        Shuffler,
    ],
)
def test_other_iterables_resume_exactly(make, step):
    def run(*callbacks, **options):
        job = noisy_job(trainer=calling(*callbacks))
        job.train = make()
        return finished(job, **options), job.train

    run(stop_at(step), run_dir="run")
    resumed, data = run(run_dir="run")
    assert_equal(resumed, run()[0])
    if isinstance(data, Shuffler):
        assert data.given == 9 - step


def test_a_stock_loader_with_persistent_workers_resumes_its_order_and_warns_of_the_rest():
    def run(*callbacks, **options):
        job = noisy_job(trainer=calling(*callbacks))
        data = TensorDataset(torch.randn(10, 4), torch.arange(10) % 2)
        job.train = DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True)
        return finished(job, **options)

    run(stop_at(4), run_dir="run")
    with pytest.warns(treadle.TreadleWarning, match="inexact-resume"):
        assert_equal(run(run_dir="run"), run())


def test_a_loss_module_is_trained_saved_and_restored_with_the_best():
    class Scaled(Weight):
        def forward(self, preds, targets):
            return self.w * targets.mean() + preds.mean()

    def run(epochs):
        model, loss_fn = Weight(), Scaled()
        optimizer = torch.optim.SGD([model.w, loss_fn.w], lr=1)
        pair = torch.ones(1), torch.ones(1)
        trainer = trainer_for(model, loss_fn, optimizer=optimizer)
        return trainer.fit([pair], [(-pair[0], -pair[1])], epochs=epochs, run_dir="run")["valid_loss"], loss_fn.w.item()

    run(2)
    assert run(3) == ([2, 4, 6], -1)


def test_a_lazy_model_resumes():
    def job(*callbacks):
        return noisy_job(model=lambda: nn.Sequential(nn.LazyLinear(2)), trainer=calling(*callbacks))

    job(stop_at(2)).fit(run_dir="run")
    assert_equal(finished(job(), run_dir="run"), finished(job()))


def test_fused_state_follows_a_change_of_memory_format():
    def run(layout, epochs, run_dir):
        treadle.seed(0)
        model = nn.Conv2d(3, 2, 2).to(memory_format=layout)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
        trainer_for(model, optimizer=optimizer).fit([torch.randn(2, 3, 2, 2)], epochs=epochs, run_dir=run_dir)
        return model.weight

    run(torch.contiguous_format, 2, "run")
    torch.testing.assert_close(run(torch.channels_last, 4, "run"), run(torch.contiguous_format, 4, None))


def test_the_log_has_each_step_once_when_an_epochs_end_shows_late():
    class Unsized:
        def __iter__(self):
            return iter(ones(2))

    trainer_for(Weight()).fit(Unsized(), ones(1), epochs=2, log_every=1, run_dir="run")
    lines = [(line["step"], line["train_loss"], line.get("valid_loss")) for line in log_of("run")]
    assert lines == [(1, 0, None), (2, -1, -2), (3, -2, None), (4, -3, -4)]


class Wrapper:
    """As tqdm is, or a class that moves batches."""

    def __init__(self, loader, passes=1):
        self.loader, self.passes = loader, passes

    def __iter__(self):
        for _ in range(self.passes):
            yield from self.loader


@pytest.mark.parametrize("passes", [1, 2])
def test_a_wrapped_loader_resumes_exactly_reshuffles_and_validates_alike(passes):
    def job(*callbacks):
        job = noisy_job(trainer=calling(*callbacks))
        job.train, job.valid = Wrapper(job.train, passes), Wrapper(job.valid)
        return job

    for step in (4, 7):
        job(stop_at(step)).fit(run_dir="run")
    reference = job()
    assert_equal(finished(job(), run_dir="run"), finished(reference))
    read = reference.train.loader.dataset.read
    assert len({tuple(read[k : k + 10]) for k in range(0, len(read), 10)}) == 3 * passes
    assert reference.trainer.evaluate(reference.valid)["loss"] == min(reference.trainer.history["valid_loss"])


class Cursor(IterableDataset):
    """Seven numbers an epoch, each larger than the last. It rewinds when told of an epoch, and at its end."""

    def __init__(self):
        self.at = self.total = 0

    def set_epoch(self, epoch):
        self.at = 0

    def __iter__(self):
        while self.at < 7:
            self.at, self.total = self.at + 1, self.total + 1
            yield torch.tensor(float(self.total))
        self.at = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.slow
@pytest.mark.parametrize("step", range(1, 8))
@pytest.mark.parametrize("make", [Cursor, lambda: Loader(Cursor(), 2), lambda: Loader(Cursor(), 2, num_workers=1)])
def test_a_streams_own_state_is_kept(make, step):
    def run(*callbacks, **options):
        trainer = trainer_for(Weight(), callbacks=callbacks)
        valid = Loader(Cursor(), 7, batch_transform=torch.zeros_like)
        return finished(treadle.Job(trainer, make(), valid, epochs=2, validate_every=3, best=None), **options)

    run(stop_at(step), run_dir="run")
    expected = -105 if make is Cursor else -(17.5 + 45.5)
    assert run(run_dir="run")["model"]["w"] == run()["model"]["w"] == expected


@pytest.mark.parametrize("same_trainer", [False, True])
def test_what_a_callback_unfroze_or_added_to_the_optimizer_resumes(same_trainer):
    def unfreeze(trainer, record):
        if record["epoch"] == 1:
            trainer.model[0].requires_grad_(True)
            trainer.optimizer.add_param_group({"params": trainer.model[0].parameters(), "lr": 0.01})

    def job(*callbacks):
        treadle.seed(0)
        model = noisy_model()
        model[0].requires_grad_(False)
        options = {"optimizer": torch.optim.Adam(model[1:].parameters()), "ema": 0.5}
        trainer = trainer_for(
            model, nn.CrossEntropyLoss(), callbacks=[Hooks(on_validation=unfreeze), *callbacks], **options
        )
        return treadle.Job(trainer, Loader(Augmented(10), 4), epochs=3)

    (stopped := job(stop_at(5))).fit(run_dir="run")
    assert_equal(finished(stopped if same_trainer else job(), run_dir="run"), finished(job()))


def test_a_buffer_that_starts_as_none_resumes():
    class Remembering(Weight):
        def __init__(self):
            super().__init__()
            self.register_buffer("first", None)

        def forward(self, x):
            self.first = x if self.first is None else self.first
            return super().forward(self.first)

    trainer_for(Remembering()).fit([torch.ones(1), torch.zeros(1)], steps=1, run_dir="run")
    trainer_for(model := Remembering()).fit([torch.ones(1), torch.zeros(1)], steps=2, run_dir="run")
    assert model.w == -2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD, torch.optim.Adagrad, torch.optim.RMSprop])
def test_optimizer_state_keeps_its_own_precision(kind, dtype):
    def run(steps, **options):
        model = Weight(1).to(dtype)
        return finished(
            treadle.Job(trainer_for(model, optimizer=kind(model.parameters())), ones(2), steps=steps), **options
        )

    run(2, run_dir="run")
    assert_equal(run(6, run_dir="run"), run(6))


def test_a_refusal_touches_nothing_so_its_advice_works_on_the_same_trainer():
    def decaying(length):
        return scheduled(lambda optimizer: per_step(lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / length)))

    decaying(4).fit(ones(1), steps=4, run_dir="run")
    trainer = decaying(8)
    with pytest.raises(treadle.ResumeError):
        trainer.fit(ones(1), steps=8, run_dir="run")
    assert trainer.model.w == 0
    assert trainer.fit(ones(1), steps=8, run_dir="run", accept_changes=["schedule"])["lr"][4:] == [
        0.5,
        0.375,
        0.25,
        0.125,
    ]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda o, k: lr_scheduler.OneCycleLR(o, 1, total_steps=10, pct_start=k / 5), "pct_start"),
        (lambda o, k: lr_scheduler.CyclicLR(o, 0.1, 1, step_size_up=k), "cycle"),
        (lambda o, k: per_step(lr_scheduler.MultiStepLR(o, [k])), "milestones"),
        (lambda o, k: per_step(get_linear_schedule_with_warmup(o, k, 10)), "num_warmup_steps"),
    ],
)
def test_a_schedulers_changed_argument_is_refused(make, name):
    scheduled(lambda optimizer: make(optimizer, 2), momentum=0.9).fit(ones(1), steps=1, run_dir="run")
    with pytest.raises(treadle.ResumeError, match=f"schedule.{name}"):
        scheduled(lambda optimizer: make(optimizer, 4), momentum=0.9).fit(ones(1), steps=9, run_dir="run")


def test_a_rate_set_by_hand_after_a_scheduler_is_compared():
    def fit(lr):
        trainer = scheduled(halving)
        trainer.optimizer.param_groups[0]["lr"] = lr
        trainer.fit(ones(1), epochs=1, run_dir="run")

    fit(0.1)
    with pytest.raises(treadle.ResumeError, match=r"optimizer\.lr"):
        fit(0.001)


@pytest.mark.parametrize(
    ("loss_fn", "line"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 50.0])), r"loss.weight: was \[1, 1\], is now \[1, 50\]"),
        (nn.CrossEntropyLoss(), "loss.weight"),
        (nn.CrossEntropyLoss(torch.ones(2), label_smoothing=0.1), "loss.label_smoothing"),
        (nn.NLLLoss(torch.ones(2)), "loss.class"),
    ],
)
def test_another_loss_is_refused_and_if_accepted_is_the_one_used(loss_fn, line):
    scores, labels = torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([0, 1])
    expected = loss_fn(scores, labels).item()

    def fit(loss_fn, **options):
        return trainer_for(Weight(1), loss_fn, lr=0).fit(
            [(scores, labels)], [(scores, labels)], run_dir="run", **options
        )

    fit(nn.CrossEntropyLoss(torch.ones(2)), epochs=1)
    with pytest.raises(treadle.ResumeError, match=line):
        fit(loss_fn, epochs=2)
    assert fit(loss_fn, epochs=2, accept_changes=["loss"])["valid_loss"][-1] == pytest.approx(expected)


def test_accepting_a_change_to_a_finished_run_changes_nothing_on_disk():
    noisy_job().fit(run_dir="run")
    before = files_in("run")
    noisy_job(lr=0.5).fit(run_dir="run", accept_changes=["lr"])
    assert files_in("run") == before


def test_a_plateau_forgets_the_scores_of_another_validation_set():
    def fit(valid, epochs):
        trainer = scheduled(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        return trainer.fit(ones(1), [torch.tensor([valid])], epochs=epochs, run_dir="run", accept_changes=["valid"])

    fit(100.0, 1)
    assert fit(1.0, 4)["lr"] == [1, 1, 1, 1]


def test_a_closing_row_that_is_the_best_does_not_move_patience():
    def fit(steps):
        trainer = trainer_for(Weight(), eval_step=lambda model, _: torch.tensor(-9.0) if model.w == -3 else model.w)
        return trainer.fit(ones(2), ones(1), steps=steps, best=Best(patience=1), run_dir="run")["step"]

    assert (fit(3), fit(8)) == ([2, 3], [2, 3, 4, 6, 8])


def test_a_fit_that_failed_before_its_first_step_can_be_tried_again():
    job = noisy_job()
    job.train.dataset.read = None
    with pytest.raises(treadle.DataError):
        job.fit(run_dir="run")
    job.train.dataset.read = []
    assert_equal(finished(job, run_dir="run"), finished(noisy_job()))


def test_a_pause_before_the_first_row_and_a_change_of_folder_do_no_harm(tmp_path):
    Path("elsewhere").mkdir()
    callbacks = Hooks(on_start=lambda *_: os.chdir("elsewhere")), stop_at(1)
    assert noisy_job(trainer=calling(*callbacks)).fit(run_dir="run")["step"] == []
    assert checkpoints(tmp_path / "run")[0].name == "step-00000001.pt"


def test_a_run_that_resumes_out_of_patience_gets_its_closing_validation():
    noisy_job(trainer={"callbacks": [stop_at(7)]}).fit(run_dir="run", best=treadle.Best(patience=5, min_delta=5))
    assert noisy_job().fit(run_dir="run", best=treadle.Best(patience=1, min_delta=5))["step"] == [3, 6, 7]
