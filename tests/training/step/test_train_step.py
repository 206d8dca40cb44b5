"""The arithmetic of a step."""

import copy
import functools
import math

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

import treadle
from tests.helpers import Hooks, Weight, assert_equal, checkpoints, next_draws, on_purpose, ones, trainer_for
from treadle import Loader, Output
from treadle.data import Arrays

NAN = math.nan


def classification(examples=10):
    return torch.randn(examples, 4), torch.randint(3, (examples,))


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.parametrize(("accumulate", "clip", "fused"), [(1, None, None), (1, 0.1, True), (3, 0.1, None)])
def test_weights_equal_a_hand_written_loops_bit_for_bit(kind, accumulate, clip, fused):
    data, model = Arrays(*classification(48)), mlp()
    twin = copy.deepcopy(model)

    def parts(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        loader = kind(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1))
        return optimizer, LambdaLR(optimizer, lambda step: 0.9**step), loader

    optimizer, scheduler, loader = parts(twin)
    for _ in range(3):
        for number, (inputs, targets) in enumerate(loader, 1):
            (F.cross_entropy(twin(inputs), targets) / accumulate).backward()
            if number % accumulate == 0:
                if clip:
                    nn.utils.clip_grad_norm_(twin.parameters(), clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    ours, scheduler, loader = parts(model)
    options = {"scheduler": treadle.per_step(scheduler), "accumulate": accumulate, "clip_norm": clip}
    trainer_for(model, nn.CrossEntropyLoss(), optimizer=ours, **options).fit(loader, epochs=3)
    assert_equal([model.state_dict(), ours.state_dict()], [twin.state_dict(), optimizer.state_dict()])


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("accumulate", [1, 2])
@on_purpose("unshuffled", "leak")
def test_the_mean_is_over_examples(batch_size, accumulate):
    loader = Loader(tensor([0.0, 0, 0, 0, 10]), batch_size)
    history = trainer_for(Weight(1), lr=0, accumulate=accumulate).fit(loader, loader, epochs=1)
    assert (history["train_loss"], history["valid_loss"]) == ([pytest.approx(2)], [pytest.approx(2)])


WEIGHTS = tensor([1.0, 5.0, 0.2])


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.CrossEntropyLoss(WEIGHTS, ignore_index=2, label_smoothing=0.1),
        nn.NLLLoss(WEIGHTS),
        functools.partial(F.cross_entropy, weight=WEIGHTS, ignore_index=0),
        lambda preds, targets: (preds[:, 0] - targets).square().mean(),
    ],
)
@pytest.mark.parametrize("tokens", [(), (1,), (300,)])
@on_purpose("softmax-twice")
def test_batches_of_4_4_and_2_make_the_update_and_the_loss_of_one_batch_of_10(loss_fn, tokens):
    model = nn.Conv1d(4, 3, 1) if tokens else nn.Linear(4, 3)
    inputs = torch.randn(10, 4, *tokens)
    targets = torch.randint(3, (10, *tokens)) if tokens == (300,) else tensor([1, 1, 1, 1, 0, 2, 2, 1, 0, 0])
    targets = targets.view(10, *tokens)
    loss = loss_fn(model(inputs), targets)
    expected = [p - g for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True)]

    trainer, loader = trainer_for(model, loss_fn, accumulate=3), Loader(Arrays(inputs, targets), 4)
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert trainer.fit(loader, epochs=1)["train_loss"] == [pytest.approx(loss.item(), abs=1e-6)]
    torch.testing.assert_close(list(model.parameters()), expected)


def test_an_elementwise_loss_counts_elements_and_soft_labels_count_examples():
    batches = [(tensor([[4.0]]), torch.zeros(1, 1)), (torch.zeros(1, 3), torch.zeros(1, 3))]
    assert trainer_for(Weight(1), nn.L1Loss()).evaluate(batches) == {"loss": 1}
    scores, soft, loss_fn = torch.randn(5, 3), torch.rand(5, 3).softmax(1), nn.CrossEntropyLoss(WEIGHTS)
    measured = trainer_for(Weight(1), loss_fn).evaluate(Loader(Arrays(scores, soft), 4))
    assert measured["loss"] == pytest.approx(loss_fn(scores, soft).item())


def test_a_summed_loss_keeps_its_gradient_and_only_the_report_divides():
    model, loader = Weight(1), Loader(Arrays(tensor([1.0, 2, 6]), torch.zeros(3)), 2)
    history = trainer_for(model, nn.L1Loss(reduction="sum"), accumulate=2).fit(loader, epochs=1)
    assert (model.w.item(), history["train_loss"]) == (1 - 9, [3])


@pytest.mark.parametrize("order", [1, -1])
def test_tokens_weigh_the_gradient_and_the_logs(order):
    def step(model, batch):
        return Output(model(batch).mean(), count=tensor(batch.numel()), logs={"x": batch.mean()})

    model, batches = Weight(), [tensor([[4.0]]), tensor([[0.0, 0, 0]])][::order]
    history = trainer_for(model, step=step, accumulate=2).fit(batches, batches, epochs=1)
    assert model.w.item() == pytest.approx(-1)
    assert (history["train_x"], history["valid_x"]) == ([1], [1])


@pytest.mark.parametrize("source", [list, iter])
def test_a_short_last_window_is_a_step(source):
    model = Weight()
    history = trainer_for(model, accumulate=4).fit(source(ones(5)), epochs=1)
    assert (history["step"], model.w.item()) == ([2], -2)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_a_fully_masked_batch_is_left_out(accumulate, order):
    def step(model, mask):
        return Output((model(2.0) * mask).sum() / mask.sum(), count=mask.sum())

    model, batches = Weight(1), [torch.ones(3), torch.zeros(3)][::order]
    trainer = trainer_for(model, step=step, accumulate=accumulate)
    assert trainer.evaluate(batches) == {"loss": 2}
    history = trainer.fit(batches, epochs=1)
    assert (history["train_loss"], history["step"], model.w.item()) == ([2], [1], -1)


def test_data_that_is_all_masked_is_an_error():
    with pytest.raises(treadle.DataError, match="count of 0"):
        trainer_for(Weight(), step=lambda model, x: Output(model(x), count=0)).fit(ones(3), steps=5)


def test_a_nan_names_its_step_and_reaches_neither_weights_nor_checkpoint():
    model = Weight()
    with pytest.raises(treadle.NonFiniteError, match="step 14 "):
        trainer_for(model).fit([*ones(13), tensor([NAN]), *ones(5)], epochs=1, run_dir="run", save_every=1)
    assert model.w.item() == torch.load(checkpoints("run")[-1])["model"]["w"].item() == -13


def test_a_nan_left_on_the_device_still_names_its_step_before_any_save(monkeypatch):
    monkeypatch.setattr("treadle.training.step.result.detached", torch.Tensor.detach)  # as on an accelerator
    with pytest.raises(treadle.NonFiniteError, match="step 14 "):
        trainer_for(Weight()).fit([*ones(13), tensor([NAN]), *ones(9)], epochs=1, run_dir="run", save_every=4)
    assert checkpoints("run")[-1].name == "step-00000012.pt"


@on_purpose("unshuffled")
def test_nothing_is_read_off_the_device_between_log_points():
    class Enough(Exception):
        pass

    def on_step(trainer, record):
        if record["step"] == 49:
            raise Enough

    # Reading a value of a tensor on the meta device raises.
    options = {"device": "meta", "accumulate": 2, "clip_norm": 1.0, "ema": 0.9, "callbacks": [Hooks(on_step=on_step)]}
    trainer = trainer_for(mlp().to("meta"), nn.CrossEntropyLoss(), progress=True, **options)
    with pytest.raises(Enough):
        trainer.fit(Loader(Arrays(*classification(400)), 4), epochs=1)


@pytest.mark.parametrize("save_every", [1, None])
def test_a_finite_loss_with_a_nan_gradient_names_its_step_too(save_every):
    def step(model, x):
        return (model(x).square() + x).sqrt().sum()

    with pytest.raises(treadle.NonFiniteError, match="step 3"):
        trainer_for(Weight(1), step=step, lr=0.1).fit(
            [*ones(2), torch.zeros(1), *ones(2)], epochs=1, run_dir="run", save_every=save_every
        )
    assert all(torch.load(path)["model"]["w"].isfinite() for path in checkpoints("run"))


def test_a_mask_of_infinities_is_no_fault():
    model = Weight()
    model.register_buffer("mask", tensor([-math.inf]))
    assert trainer_for(model, on_nonfinite="skip").fit(ones(2), epochs=1, run_dir="run")["step"] == [2]


@pytest.mark.parametrize("bad", [NAN, math.inf, 1e25])
def test_skipping_leaves_all_as_if_the_batch_had_not_been(bad):
    batches = [classification(4) for _ in range(4)]
    spoilt = batches[0][0].clone()
    spoilt[0, 0] = bad
    models = [mlp()]
    models.append(copy.deepcopy(models[0]))
    clean, skipping = (
        trainer_for(m, nn.CrossEntropyLoss(), optimizer=torch.optim.Adam(m.parameters()), on_nonfinite="skip")
        for m in models
    )
    expected = clean.fit(batches, epochs=1)
    with pytest.warns(treadle.TreadleWarning, match="step 3") as caught:
        history = skipping.fit([*batches[:2], (spoilt, batches[0][1]), *batches[2:]], epochs=1)
    assert [warning.message.code for warning in caught] == ["nonfinite-skipped"]
    assert (history["step"], history["skipped"], history["train_loss"]) == ([4], [1], expected["train_loss"])
    assert_equal(models[1].state_dict(), models[0].state_dict())
    assert_equal(skipping.optimizer.state_dict(), clean.optimizer.state_dict())


@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")
@pytest.mark.parametrize(
    "batches", [[tensor([NAN])], [tensor([NAN])] * 3, iter([tensor([NAN])] * 3), iter(lambda: tensor([NAN]), None)]
)
def test_endless_skipping_is_an_error(batches):
    with pytest.raises(treadle.NonFiniteError, match="in a row"):
        trainer_for(Weight(), on_nonfinite="skip").fit(batches, epochs=1)


@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_moves_neither_weights_nor_schedule_nor_average(fused):
    model, factors = Weight(), iter([1, math.inf, 1, 1])
    model.w.register_hook(lambda gradient: gradient * next(factors))
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=fused)
    scheduler = LambdaLR(optimizer, lambda _: 1)
    options = {"precision": "fp16", "scheduler": treadle.per_step(scheduler), "ema": 0.5}
    history = trainer_for(model, optimizer=optimizer, **options).fit(ones(4), ones(1), epochs=1, best=None)
    assert (model.w.item(), scheduler.last_epoch, history["valid_loss"]) == (-3, 3, [-2.125])
    assert (history["step"], history["skipped"]) == ([3], [1])


def test_clipping_sees_unscaled_accumulated_gradients():
    for clip, moved in [(2.0, 2), (100.0, 4)]:
        model = Weight()
        trainer_for(model, precision="fp16", clip_norm=clip, accumulate=2).fit([tensor([3.0]), tensor([5.0])], epochs=1)
        assert model.w.item() == pytest.approx(-moved, rel=1e-5)


def test_sparse_gradients_accumulate_and_clip():
    model = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    trainer_for(model, accumulate=2, clip_norm=0.5).fit([tensor([1, 1]), tensor([1])], epochs=1)
    assert model.weight.flatten().tolist() == pytest.approx([0, -0.5, 0], rel=1e-5)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.half)]
)
def test_only_the_forward_pass_runs_at_the_precision(precision, dtype):
    model, seen, in_backward = nn.Linear(4, 3), set(), set()
    model.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    model.bias.register_hook(lambda _: in_backward.add(torch.is_autocast_enabled("cpu")))
    batches = [classification()] * 8
    history = trainer_for(model, nn.CrossEntropyLoss(), lr=0.1, precision=precision).fit(batches, batches, epochs=2)
    assert (seen, in_backward, model.weight.dtype) == ({dtype}, {False}, torch.float32)
    assert history["valid_loss"][1] < history["valid_loss"][0]


def test_a_bf16_loss_is_not_summed_in_bf16():
    history = trainer_for(Weight(1).bfloat16(), lr=0).fit([torch.ones(1).bfloat16()] * 300, epochs=1)
    assert history["train_loss"] == [1]


@on_purpose("batch-of-one")
def test_five_rows_at_batch_4_into_batchnorm_name_drop_last():
    with pytest.raises(treadle.ConfigError, match="drop_last"):
        trainer_for(mlp(), nn.CrossEntropyLoss()).fit(Loader(Arrays(*classification(5)), 4), epochs=1)


def test_hooks_patches_and_the_profiler_see_the_optimizers_step():
    calls = []

    def steps_seen(prepare):
        trainer = trainer_for(Weight())
        handle = prepare(trainer.optimizer)
        calls.clear()
        trainer.fit(ones(2), epochs=1)
        if handle:
            handle.remove()
        return len(calls)

    def note(*_):
        calls.append(None)

    assert steps_seen(lambda optimizer: optimizer.register_step_pre_hook(note)) == 2
    assert steps_seen(lambda optimizer: optimizer.register_step_post_hook(note)) == 2
    assert steps_seen(lambda _: register_optimizer_step_post_hook(note)) == 2
    assert steps_seen(lambda optimizer: setattr(optimizer, "step", note)) == 2
    assert steps_seen(lambda optimizer: setattr(optimizer, "zero_grad", note)) == 2
    with torch.profiler.profile() as profile:
        trainer_for(Weight()).fit(ones(2), epochs=1)
    assert sum(event.name == "Optimizer.step#SGD.step" for event in profile.events()) == 2


def test_an_optimizers_draws_depend_on_the_step_and_not_on_the_batches_in_it():
    class Noisy(torch.optim.SGD):
        def step(self):
            self.drawn.append(next_draws())

    def draws(accumulate):
        model = Weight()
        optimizer = Noisy(model.parameters())
        optimizer.drawn = []
        trainer_for(model, optimizer=optimizer, accumulate=accumulate).fit(ones(6), steps=3)
        return optimizer.drawn

    assert draws(1) == draws(2)
    assert len(set(draws(1))) == 3


class Focal(nn.CrossEntropyLoss):
    def forward(self, preds, targets):
        return super().forward(preds, targets.long()).square().mean()


class PerExample(nn.CrossEntropyLoss):
    def forward(self, preds, targets):
        return super().forward(preds, targets.long()) / (len(targets) if self.reduction == "sum" else 1)


@pytest.mark.parametrize("loss_fn", [Focal(reduction="none"), PerExample(reduction="sum"), PerExample()])
def test_a_subclass_that_reduces_in_its_own_way_is_a_mean_over_examples(loss_fn):
    scores, labels = torch.randn(5, 3), tensor([0.0, 1, 2, 1, 0])
    measured = trainer_for(Weight(1), loss_fn).evaluate(Loader(Arrays(scores, labels), 4))
    assert measured["loss"] == pytest.approx(loss_fn(scores, labels).item())


def test_padding_that_a_users_loss_hides_is_pointed_out_once():
    trainer = trainer_for(Weight(1), lambda preds, targets: F.cross_entropy(preds.flatten(0, 1), targets.flatten()))
    with pytest.warns(treadle.TreadleWarning, match="uncounted-padding") as caught:
        trainer.fit([(torch.randn(1, 2, 3), tensor([[1, -100]]))], epochs=2)
    assert len(caught) == 1


def test_three_stacked_fields_are_not_taken_for_three_images():
    values = tensor([0.0, 0, 0, 0, 10]).view(5, 1, 1)
    loader = DataLoader(Arrays(values, values.expand(5, 2, 1), values), batch_sampler=[[0, 1, 2, 3], [4]])
    assert trainer_for(Weight(1), step=lambda model, batch: model(batch[0]).mean()).evaluate(loader) == {"loss": 2}


@pytest.mark.filterwarnings("ignore:Anomaly Detection", r"ignore:\[nonfinite")
def test_no_backward_pass_is_made_on_a_nan_loss():
    batches, squared = [torch.ones(1), tensor([NAN])], lambda model, x: model(x).square().sum()
    with torch.autograd.detect_anomaly():
        assert trainer_for(Weight(1), step=squared, on_nonfinite="skip").fit(batches, epochs=1)["skipped"] == [1]
        with pytest.raises(treadle.NonFiniteError):
            trainer_for(Weight(1), step=squared).fit(batches, epochs=1)
