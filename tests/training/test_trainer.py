"""What `fit` does around the steps: validation, best, schedules, EMA, modes, callbacks."""

import dataclasses
import itertools
import math

import pytest
import torch
import torchmetrics
from torch import nn, tensor
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler

import treadle
from tests.helpers import (
    Augmented,
    Hooks,
    Weight,
    assert_equal,
    finished,
    next_draws,
    noisy_job,
    on_purpose,
    ones,
    stop_at,
    trainer_for,
)
from treadle import Best, Loader, Output, per_epoch, per_step
from treadle.data import Arrays
from treadle.metrics import Accuracy, Perplexity

NAN = math.nan


def scripted(*scores, **options):
    """A Trainer whose weight is minus its step, and whose validation loss at step k is the k-th score."""
    return trainer_for(Weight(), eval_step=lambda model, _: tensor(scores[-int(model.w) - 1]), **options)


def test_history_has_a_row_an_epoch_of_plain_numbers():
    history = noisy_job().fit()
    columns = "epoch step train_loss valid_loss valid_accuracy lr examples_per_s data_wait"
    assert list(history) == columns.split()
    assert (history["epoch"], history["step"]) == ([1, 2, 3], [3, 6, 9])
    assert all(type(value) in (int, float) for column in history.values() for value in column)
    assert all(0 < wait < 1 for wait in history["data_wait"])


@pytest.mark.parametrize("source", [list, lambda batches: type("Unsized", (), {"__iter__": lambda _: iter(batches)})()])
@pytest.mark.parametrize(
    ("options", "steps", "epochs"),
    [
        ({"epochs": 4, "validate_every": 5}, [5, 10, 12], [1, 3, 4]),
        ({"epochs": 2, "validate_every": 3}, [3, 6], [1, 2]),
        ({"epochs": 2}, [3, 6], [1, 2]),
        ({"epochs": 9, "steps": 4, "validate_every": 9}, [4], [1]),
        ({"epochs": 1, "steps": 40, "validate_every": 9}, [3], [1]),
    ],
)
def test_validation_falls_where_asked_and_at_the_end(source, options, steps, epochs):
    history = trainer_for(Weight()).fit(source(ones(3)), ones(1), **options)
    assert (history["step"], history["epoch"], history["valid_loss"]) == (steps, epochs, [-step for step in steps])


def test_train_loss_is_since_the_last_row():
    assert trainer_for(Weight()).fit(ones(3), steps=5)["train_loss"] == [-1, -3.5]


def test_an_endless_stream_is_read_no_further_than_it_is_trained_on():
    numbers = itertools.count()
    history = trainer_for(Weight(), accumulate=2).fit((torch.ones(1) for _ in numbers), steps=3)
    assert (history["step"], next(numbers)) == ([3], 6)


def test_a_length_that_is_too_small_loses_no_batch():
    class Modest(list):
        def __len__(self):
            return 2

    assert trainer_for(Weight()).fit(Modest(ones(5)), epochs=2)["step"] == [5, 10]


def test_validating_never_changes_training():
    def weights(valid, every):
        job = noisy_job(best=None, validate_every=every)
        job.valid = job.valid if valid else None
        return finished(job)["model"]

    assert_equal(weights(True, 1), weights(False, None))
    assert_equal(weights(True, 3), weights(False, None))


@on_purpose("valid-shuffled")
def test_validation_always_reads_the_same_batches_with_the_same_draws():
    job = noisy_job(lr=0, model=lambda: nn.Sequential(nn.Linear(4, 2), nn.Dropout()))
    job.valid = DataLoader(Augmented(5), 2, shuffle=True, generator=torch.Generator())
    losses = job.fit()["valid_loss"]
    assert losses == [job.trainer.evaluate(job.valid)["loss"]] * 3


def test_peeking_and_drawing_before_fit_change_nothing_and_generators_are_left_alone():
    expected, job = finished(noisy_job()), noisy_job()
    next(iter(job.train))
    treadle.seed(7)
    assert_equal(finished(job), expected)
    job.trainer.evaluate(job.valid), job.trainer.predict(job.valid)
    after = next_draws()
    treadle.seed(7)
    assert after == next_draws()


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_second_fit_is_a_new_run_with_new_shuffles_and_draws(kind):
    seen = []

    def step(model, batch):
        seen.append((tuple(batch.tolist()), torch.rand(()).item()))
        return model(1.0)

    model = Weight()
    trainer, loader = trainer_for(model, step=step), kind(range(20), 20, shuffle=True)
    assert [trainer.fit(loader, epochs=2)["step"] for _ in range(2)] == [[1, 2], [1, 2]]
    assert (model.w.item(), *(len(set(column)) for column in zip(*seen, strict=True))) == (-4, 4, 4)


def test_a_nan_is_never_the_best():
    trainer = scripted(NAN, 0.9, NAN, 0.7, NAN)
    trainer.fit(ones(1), ones(1), epochs=5, run_dir="run")
    best = torch.load("run/best.pt", weights_only=True)
    assert (trainer.model.w.item(), best["model"]["w"].item(), best["epoch"], best["step"]) == (-4, -4, 4, 4)
    assert best["score"] == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("best", "rows", "weight"),
    [
        (Best(patience=2), 5, -3),
        (Best(patience=2, min_delta=0.5), 4, -2),
        (Best(patience=2, restore=False), 5, -5),
        (Best("valid_loss", "max", patience=1), 2, -1),
        (None, 6, -6),
    ],
)
def test_patience_min_delta_mode_and_restore(best, rows, weight):
    trainer = scripted(5.0, 3.0, 2.75, 2.75, 4.0, 1.0)
    assert len(trainer.fit(ones(1), ones(1), epochs=6, best=best)["step"]) == rows
    assert trainer.model.w.item() == weight


def test_named_sets_have_their_own_columns_and_the_first_decides():
    model = Weight()
    history = trainer_for(model).fit(ones(1), {"up": [tensor([-1.0])], "down": ones(1)}, epochs=2)
    assert (history["valid_up_loss"], history["valid_down_loss"], model.w.item()) == ([1, 2], [-1, -2], -1)


def test_a_misspelt_monitor_fails_before_training_where_the_names_are_known():
    job = noisy_job(best=Best("valid_acuracy", "max"))
    with pytest.raises(treadle.ConfigError, match="train_loss, valid_loss, valid_accuracy"):
        job.fit()
    assert not job.train.dataset.read


def test_a_misspelt_log_fails_at_the_first_validation_and_the_work_is_kept():
    def fit(monitor):
        trainer = trainer_for(Weight(), step=lambda model, x: Output(model(x), logs={"kl": 1}))
        return trainer.fit(ones(2), ones(1), epochs=2, best=Best(monitor, "min"), run_dir="run")

    with pytest.raises(treadle.ConfigError, match="valid_kl"):
        fit("valid_lk")
    assert torch.load("run/checkpoints/step-00000002.pt")["model"]["w"] == -2
    assert fit("valid_kl")["step"] == [2, 4]


def test_metrics_and_torchmetrics_agree_with_the_whole_set():
    scores, labels = torch.randn(23, 3), torch.randint(3, (23,))
    metrics = {
        "ours": Accuracy(),
        "recall": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "all": torchmetrics.MetricCollection({"right": torchmetrics.Accuracy("multiclass", num_classes=3)}),
        "perplexity": Perplexity(),
    }
    trainer = trainer_for(Weight(1), nn.CrossEntropyLoss(), metrics=metrics)
    trainer.evaluate([(scores[:2], labels[:2])])
    right, loss = (scores.argmax(1) == labels).float(), nn.functional.cross_entropy(scores, labels).item()
    expected = {"loss": loss, "ours": right.mean().item(), "all_right": right.mean().item()}
    expected |= {f"recall_{k}": right[labels == k].mean().item() for k in range(3)} | {"perplexity": math.exp(loss)}
    assert trainer.evaluate(Loader(Arrays(scores, labels), 5)) == pytest.approx(expected)


def test_evaluation_may_have_no_loss():
    trainer = trainer_for(
        Weight(),
        eval_step=lambda model, x: Output(None, preds=model(x), targets=0 * x),
        metrics={"mae": treadle.metrics.MAE()},
    )
    history = trainer.fit(ones(1), ones(1), epochs=2, best=Best("valid_mae", "min"))
    assert (history["valid_mae"], "valid_loss" in history) == ([1, 2], False)


@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_a_schedule_counts_updates(accumulate):
    model, rates = Weight(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    scheduler = per_step(lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4))
    watch = Hooks(on_step=lambda _, record: rates.append(record["lr"]))
    trainer_for(model, optimizer=optimizer, scheduler=scheduler, accumulate=accumulate, callbacks=[watch]).fit(
        ones(5), steps=4
    )
    assert (rates, model.w.item()) == (pytest.approx([1, 0.75, 0.5, 0.25]), pytest.approx(-2.5))


def test_a_plateau_follows_the_monitor_at_each_validation():
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    trainer = trainer_for(model, optimizer=optimizer, scheduler=plateau)
    assert trainer.fit(ones(2), [tensor([-1.0])], steps=4, validate_every=1)["lr"] == [1, 1, 0.5, 0.25]


@on_purpose("lr-collapses")
def test_a_run_longer_than_its_schedule_is_told_before_training():
    def fit(make):
        model = Weight()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        trainer_for(model, optimizer=optimizer, scheduler=make(optimizer)).fit(ones(3), epochs=3)

    fit(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=9))
    fit(lambda optimizer: per_epoch(lr_scheduler.CosineAnnealingLR(optimizer, 3)))
    with pytest.raises(treadle.ConfigError, match="OneCycleLR ends 1 step"):
        fit(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=8))
    with pytest.warns(treadle.TreadleWarning, match="schedule-length"):
        fit(lambda optimizer: per_step(lr_scheduler.CosineAnnealingLR(optimizer, 3)))


def test_validation_uses_the_average_buffers_follow_and_the_live_weights_stay():
    class Counting(Weight):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", tensor(0))

        def forward(self, x):
            self.calls += self.training
            return super().forward(x)

    model = Counting()
    trainer = trainer_for(model, ema=0.5, step=lambda m, x: Output(m(x), logs={"calls": m.calls}))
    history = trainer.fit([tensor([-1.0])], ones(1), epochs=3, best=None)
    assert (history["valid_loss"], history["valid_calls"], model.w.item()) == ([0.5, 1.25, 2.125], [1, 2, 3], 3)
    assert [trainer.evaluate(ones(1))["loss"] for _ in range(2)] == [2.125] * 2
    model.load_state_dict({"w": tensor(9.0), "calls": tensor(0)})
    assert trainer.evaluate(ones(1))["loss"] == 9


def test_the_best_model_is_the_average_and_is_what_evaluate_then_uses():
    model = Weight()
    trainer = trainer_for(model, ema=0.5)
    trainer.fit([tensor([-1.0])], ones(1), epochs=3, run_dir="run")
    assert model.w.item() == trainer.evaluate(ones(1))["loss"] == torch.load("run/best.pt")["model"]["w"] == 0.5


@on_purpose("ema-too-slow")
def test_the_average_of_bf16_weights_moves():
    history = trainer_for(Weight(1).bfloat16(), ema=0.999).fit(
        [torch.ones(1), *[torch.zeros(1)] * 199], ones(1), epochs=1
    )
    assert history["valid_loss"] == [pytest.approx(0.999**200, abs=0.01)]


def test_a_part_left_in_eval_mode_stays_so_and_the_rest_trains():
    model, zeros = nn.Sequential(nn.BatchNorm1d(50), nn.Dropout()), []
    model[0].eval()
    model.register_forward_hook(lambda _, __, output: zeros.append(bool((output == 0).any())))
    batches = [torch.randn(4, 50) + 3]
    trainer_for(model).fit(batches, batches, epochs=2)
    assert (zeros, model[0].running_mean.any().item(), model[0].training) == ([True, False] * 2, False, False)


def test_a_model_wholly_in_eval_mode_is_switched():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).eval()
    trainer_for(model).fit([torch.randn(4, 2)], epochs=1)
    assert model[0].num_batches_tracked == 1


def test_a_trainable_part_with_its_dropout_off_gets_one_warning():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Dropout()).eval() for _ in range(2)))
    with pytest.warns(treadle.TreadleWarning, match='"0" is in eval mode') as caught:
        trainer_for(model, lr=0).fit(ones(2), ones(1), epochs=2)
    assert [(warning.message.code, warning.filename) for warning in caught] == [("eval-mode-part", __file__)]


def test_callbacks_are_called_in_order():
    calls = []
    hooks = "on_start", "on_step", "on_log", "on_validation", "on_end"
    callback = Hooks(**{h: lambda _, record, h=h: calls.append(f"{h[3:]} {record['step']}") for h in hooks})
    trainer_for(Weight(), callbacks=[callback]).fit(ones(2), ones(1), steps=3, log_every=2)
    assert ", ".join(calls) == "start 0, step 1, step 2, log 2, validation 2, step 3, validation 3, end 3"


def test_a_callback_that_draws_and_evaluates_changes_nothing():
    meddler = Hooks(on_step=lambda trainer, _: (next_draws(), trainer.evaluate(Loader(Augmented(3), seed=0))))
    assert_equal(finished(noisy_job(trainer={"callbacks": [meddler]})), finished(noisy_job()))


@pytest.mark.parametrize("hook", ["on_step", "on_log"])
def test_stop_without_a_directory_closes_the_history(hook):
    history = trainer_for(Weight(), callbacks=[stop_at(4, hook=hook)]).fit(ones(3), ones(1), epochs=9, log_every=4)
    assert (history["step"], history["valid_loss"]) == ([3, 4], [-3, -4])


def test_a_misnamed_hook_is_pointed_out():
    with pytest.warns(treadle.TreadleWarning, match="on_epoch_end will never be called"):
        trainer_for(Weight(), callbacks=[Hooks(on_step=print, on_epoch_end=print)])


VALUES = torch.arange(7.0)


@pytest.mark.parametrize(
    "loader",
    [
        Loader(Arrays(VALUES, VALUES), 3, shuffle=True, drop_last=True),
        Loader(Arrays(VALUES), 3, sampler=RandomSampler(VALUES), num_workers=1),
        Loader(VALUES, batch_sampler=[[6, 2], [0, 5, 1], [4, 3]]),
        DataLoader(Arrays(VALUES, VALUES), 3, shuffle=True, drop_last=True),
        DataLoader(VALUES, batch_sampler=[[6, 2], [0, 5, 1], [4, 3]]),
        list(VALUES.split(4)),
    ],
)
def test_predictions_come_in_dataset_order(loader):
    preds = trainer_for(Weight(2), nn.MSELoss()).predict(loader)
    assert (preds.tolist(), preds.requires_grad) == ((2 * VALUES).tolist(), False)


def test_structured_and_ragged_predictions_are_joined():
    def eval_step(model, x):
        return Output(None, preds={"pair": (x, None), "ragged": torch.ones(len(x), len(x)), "text": ["a"] * len(x)})

    preds = trainer_for(Weight(), eval_step=eval_step).predict(Loader(VALUES, 4))
    assert (preds["pair"][0].tolist(), preds["pair"][1], preds["text"]) == (VALUES.tolist(), None, ["a"] * 7)
    assert [len(row) for row in preds["ragged"]] == [4] * 4 + [3] * 3


def test_a_step_function_takes_any_batch():
    @dataclasses.dataclass
    class Batch:
        images: list

    dataset = [torch.full((3, 1 + k, 2), 10.0 * (k == 6)) for k in range(7)]
    trainer = trainer_for(Weight(1), step=lambda model, b: sum(model(x).mean() for x in b.images) / len(b.images))
    for kind in (Loader, DataLoader):
        assert trainer.evaluate(kind(dataset, 5, collate_fn=Batch))["loss"] == pytest.approx(10 / 7)


@pytest.mark.parametrize(
    ("train", "valid", "cause"),
    [
        (Loader(range(3), 4, drop_last=True), None, "drop_last"),
        (DataLoader(range(3), 4, drop_last=True), None, "drop_last"),
        (Loader([]), None, "empty"),
        (ones(1), [], "valid"),
        (iter(ones(2)), None, "only once"),
        (ones(1), iter(ones(2)), "only once"),
    ],
)
def test_there_is_never_an_empty_epoch(train, valid, cause):
    with pytest.raises(treadle.TreadleError, match=cause):
        trainer_for(Weight()).fit(train, valid, epochs=2)


def other_optimizer():
    return torch.optim.SGD(Weight().parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda _: {"model": "resnet"}, "model must"),
        (lambda _: {"optimizer": torch.optim.SGD}, "optimizer must"),
        (lambda _: {"optimizer": other_optimizer()}, "none of this model's"),
        (lambda o: {"optimizer": torch.optim.SGD([*o.param_groups[0]["params"], Weight().w])}, "neither"),
        (lambda o: {"optimizer": torch.optim.LBFGS(o.param_groups[0]["params"]), "closure": False}, "needs a closure"),
        (lambda _: {"loss_fn": None}, "loss_fn and step"),
        (lambda _: {"step": print}, "loss_fn and step"),
        (lambda _: {"loss_fn": nn.MSELoss}, r"MSELoss\(\)"),
        (lambda _: {"loss_fn": nn.MSELoss(reduction="none")}, "reduction"),
        (lambda _: {"loss_fn": None, "step": lambda batch: 0}, r"step\(model, batch\)"),
        (lambda o: {"scheduler": lr_scheduler.StepLR(o, 1)}, r"per_step\(scheduler\) or treadle.per_epoch"),
        (lambda _: {"scheduler": per_step(lr_scheduler.StepLR(other_optimizer(), 1))}, "another optimizer"),
        (lambda o: {"scheduler": per_epoch(lr_scheduler.ReduceLROnPlateau(o))}, "without per_epoch"),
        (lambda _: {"scheduler": "cosine"}, "scheduler"),
        (lambda _: {"metrics": [Accuracy()]}, "metrics"),
        (lambda _: {"metrics": {"a": Accuracy}}, r"Accuracy\(\)"),
        (lambda _: {"metrics": {"a": print}}, "update"),
        (lambda _: {"metrics": {"loss": Accuracy()}}, "name"),
        (lambda _: {"device": "gpu"}, "device"),
        (lambda _: {"device": "cuda:99"}, "device"),
        (lambda _: {"precision": 16}, "precision.*'bf16'"),
        (lambda _: {"accumulate": 0}, "accumulate"),
        (lambda _: {"clip_norm": 0}, "clip_norm"),
        (lambda _: {"ema": 1}, "ema"),
        (lambda _: {"ema": True}, "ema"),
        (lambda _: {"on_nonfinite": "ignore"}, "on_nonfinite"),
        (lambda _: {"callbacks": Hooks(on_step=print)}, "callbacks"),
        (lambda _: {"callbacks": [print]}, "on_step"),
        (lambda _: {"callbacks": [Hooks(on_step=lambda: 0)]}, r"\(trainer, record\)"),
    ],
)
def test_wrong_trainer_arguments_are_named(options, message):
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(treadle.ConfigError, match=message):
        treadle.Trainer(**{"model": model, "optimizer": optimizer, "loss_fn": nn.MSELoss()} | options(optimizer))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "epochs=, steps="),
        ({"epochs": 0}, "epochs"),
        ({"steps": 1e3}, "steps"),
        ({"validate_every": "epoch"}, "validate_every"),
        ({"log_every": 0}, "log_every"),
        ({"save_every": "often"}, "save_every"),
        ({"save_every": -1}, "save_every"),
        ({"keep_checkpoints": 0}, "keep_checkpoints"),
        ({"best": "valid_loss"}, "best"),
        ({"run_dir": 3}, "run_dir"),
        ({"run_dir": __file__}, "run_dir"),
        ({"config": {"a": {"b": object()}}}, "config.a.b"),
        ({"config": "lr=1"}, "config"),
        ({"accept_changes": True}, "accept_changes"),
        ({"train": Arrays(VALUES)}, r"train .*Loader\(dataset"),
        ({"train": (VALUES, VALUES)}, "Arrays"),
        ({"valid": [Loader(VALUES), Loader(VALUES)]}, "by name"),
        ({"valid": {"a": 3}}, r'valid\["a"\]'),
        ({"train": iter(ones(9)), "valid": ones(1), "steps": 3}, "validate_every"),
        ({"train": Loader(VALUES, sampler=DistributedSampler(VALUES, 2, 0))}, "DistributedSampler"),
    ],
)
def test_wrong_fit_arguments_are_named_before_anything_happens(options, message, tmp_path):
    model = Weight()
    with pytest.raises(treadle.ConfigError, match=message):
        trainer_for(model).fit(**{"train": ones(1), "epochs": 1, "run_dir": "run"} | options)
    assert (model.w.item(), list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda model, x: model(torch.ones(2)), r"shape \(2,\)"),
        (lambda model, x: {"loss": model(x)}, "Output"),
        (lambda model, x: model(x).detach(), "no gradient"),
        (lambda model, x: Output(model(x), count=-1), "count"),
        (lambda model, x: Output(model(x), logs={"h": torch.ones(2)}), r'logs\["h"\]'),
    ],
)
def test_a_wrong_step_result_is_explained(step, message):
    with pytest.raises(treadle.ConfigError, match=message):
        trainer_for(Weight(), step=step).fit(ones(1), epochs=1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Best("valid_accuracy"), "mode"),
        (lambda: Best(mode="highest"), "mode"),
        (lambda: Best(patience=-1), "patience"),
        (lambda: Best(min_delta=-1), "min_delta"),
        (lambda: treadle.Job(trainer_for(Weight()), ones(1), epoch=1), "epochs"),
        (lambda: treadle.Job(trainer_for(Weight()), ones(1), accumulate=2), "of the Trainer"),
        (lambda: trainer_for(Weight(), nn.MSELoss()).fit([{"x": 1}], epochs=1), "step="),
        (lambda: trainer_for(Weight()).predict(ones(1)), "preds"),
        (lambda: trainer_for(Weight(), metrics={"a": Accuracy()}).evaluate(ones(1)), "preds"),
    ],
)
def test_other_mistakes_are_named(make, message):
    with pytest.raises(treadle.ConfigError, match=message):
        make()


def test_a_trainer_from_before_the_ranks_joined_is_refused(monkeypatch):
    job = noisy_job()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(treadle.ConfigError, match="after init_process_group"):
        job.fit()


def test_the_model_the_loss_the_metrics_and_optimizer_state_move_to_the_device():
    model, loss_fn = nn.Linear(2, 2), nn.CrossEntropyLoss(torch.ones(2))
    metric = torchmetrics.MeanSquaredError()
    optimizer = torch.optim.Adam(model.parameters())
    treadle.train_batch(model, (torch.ones(1, 2), tensor([0])), loss_fn, optimizer)
    # Torch makes new parameters for the meta device unless it is told to swap their contents.
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        treadle.Trainer(model, optimizer, loss_fn, metrics={"mse": metric}, device="meta")
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    moved = model.weight, loss_fn.weight, optimizer.state[model.weight]["exp_avg"], metric
    assert {each.device.type for each in moved} == {"meta"}
    assert treadle.Trainer(model, optimizer, loss_fn).device.type == "meta"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_deterministic_run_resumes_exactly_on_an_accelerator(precision):
    def job(*callbacks):
        job = noisy_job(workers=2, trainer={"device": "auto", "precision": precision, "callbacks": callbacks})
        treadle.seed(0, deterministic=True)
        assert job.trainer.device.type != "cpu"
        return job

    job(stop_at(4)).fit(run_dir="run")
    assert_equal(finished(job(), run_dir="run"), finished(job()))
    assert torch.load("run/best.pt", weights_only=True)["model"]["0.weight"].is_cpu


def test_a_models_own_train_method_takes_effect():
    class FrozenNorm(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[0].eval()
            return self

    model = FrozenNorm(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    trainer_for(model).fit([torch.randn(4, 2)], [torch.randn(4, 2)], epochs=2, best=None)
    assert [int(norm.num_batches_tracked) for norm in model] == [0, 2]


@pytest.mark.parametrize(
    ("fine_tune", "tracked"), [(True, 1), pytest.param(False, 0, marks=on_purpose("eval-mode-part"))]
)
@on_purpose("params-not-optimized")
def test_a_pretrained_model_with_a_new_head_is_switched_unless_only_the_head_trains(fine_tune, tracked):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Identity()).eval()
    model[1] = nn.Linear(2, 1)
    optimizer = torch.optim.SGD((model if fine_tune else model[1]).parameters())
    trainer_for(model, optimizer=optimizer).fit([torch.randn(4, 2)], epochs=1)
    assert model[0].num_batches_tracked == tracked


def test_a_callback_that_leaves_the_model_in_eval_mode_changes_nothing():
    sampler = Hooks(on_validation=lambda trainer, _: trainer.model.eval())
    assert_equal(finished(noisy_job(trainer={"callbacks": [sampler]})), finished(noisy_job()))


def test_the_averaged_weights_can_be_had_without_validation():
    trainer = trainer_for(Weight(), ema=0.5)
    trainer.fit([tensor([-1.0])], epochs=3)
    with trainer.averaged():
        assert trainer.model.w == 2.125
    assert trainer.model.w == 3


def test_accuracy_follows_the_losss_padding_and_logits():
    def accuracy(loss_fn, *batch):
        return trainer_for(Weight(1), loss_fn, metrics={"a": Accuracy()}).evaluate([batch])["a"]

    assert accuracy(nn.CrossEntropyLoss(ignore_index=0), tensor([[0.0, 1], [0, 1]]), tensor([1, 0])) == 1
    assert accuracy(nn.BCEWithLogitsLoss(), tensor([0.1, 0.4]), torch.ones(2)) == 1
    with pytest.raises(treadle.ConfigError, match="MAE"):
        accuracy(nn.MSELoss(), tensor([0.1, 0.4]), tensor([0.1, 0.4]))
