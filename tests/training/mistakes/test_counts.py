"""The warning of a mean over tokens that is weighted by examples."""

import copy
import functools
import re
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import treadle
from tests.helpers import assert_equal, trainer_for
from treadle.training.step.losses import settings_of

WIDTH = 6


def texts(*lengths, prompt=0):
    ids = torch.randint(1, 9, (len(lengths), WIDTH))
    is_scored = (torch.arange(WIDTH) < torch.tensor(lengths)[:, None]) & (torch.arange(WIDTH) >= prompt)
    return {"input_ids": ids, "labels": ids.where(is_scored, -100)}


def language_model():
    return nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))


def masked(model, batch, **options):
    return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten(), **options)


def causal(model, batch):
    return F.cross_entropy(model(batch["input_ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def causal_by_padding(model, batch):
    return masked(model, batch | {"labels": F.pad(batch["labels"], (0, 1), value=-100)[:, 1:]})


def selected(model, batch):
    is_scored = batch["labels"] != -100
    return F.cross_entropy(model(batch["input_ids"])[is_scored], batch["labels"][is_scored])


def tokens(batch):
    return (batch["labels"] != -100).sum()


def by_example(model, batch):
    losses = masked(model, batch, reduction="none").view(-1, WIDTH)
    return (losses.sum(1) / (batch["labels"] != -100).sum(1)).mean()


def warned(batches, model=None, accumulate=8, **how):
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer_for(model or language_model(), accumulate=accumulate, **how).fit(batches, epochs=1)
    return [str(each.message) for each in caught if isinstance(each.message, treadle.TreadleWarning)]


PLAIN, SHIFTED = "(batch['labels'] != -100).sum()", "(batch['labels'][..., 1:] != -100).sum()"


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (masked, PLAIN),
        (selected, PLAIN),
        (causal, SHIFTED),
        (causal_by_padding, SHIFTED),
        (functools.partial(masked, label_smoothing=0.1), PLAIN),
        (lambda model, batch: masked(model, batch) + 0.3 * masked(model, batch, label_smoothing=0.5), PLAIN),
        (lambda model, batch: masked(model, batch, reduction="sum") / tokens(batch), PLAIN),
        (lambda model, batch: masked(model, batch, reduction="none").sum() / tokens(batch), PLAIN),
    ],
)
@pytest.mark.parametrize(("first", "prompt"), [((6, 3), 0), ((6, 6), 0), ((6, 3), 1)])
def test_the_line_that_the_warning_gives_makes_the_update_of_one_batch(step, count, first, prompt):
    batches, model = [texts(*lengths, prompt=prompt) for lengths in (first, first, (2, 3), (5, 2))], language_model()
    [message] = warned(batches, step=step)
    assert re.fullmatch(r"\[uncounted-padding\] .* Return treadle.Output\(loss, count=(.*)\)\.", message)[1] == count

    loss = step(model, {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]})
    expected = [p - g for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True)]
    assert warned(batches, model, step=lambda m, b: treadle.Output(step(m, b), eval(count, {"batch": b}))) == []
    torch.testing.assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize(
    "step",
    [
        by_example,
        lambda model, batch: masked(model, batch, reduction="sum") / len(batch["labels"]),
        lambda model, batch: masked(model, batch) * tokens(batch) / 12,
        lambda model, batch: treadle.Output(masked(model, batch), count=2),
        lambda model, batch: sum(masked(model, {key: batch[key][[row]] for key in batch}) for row in (0, 1)) / 2,
        lambda model, batch: -F.logsigmoid(masked(model, batch, reduction="none").view(2, -1).sum(1).diff()).mean(),
    ],
)
def test_a_loss_that_is_a_mean_over_examples_gets_no_warning(step):
    assert warned([texts(6, 6), texts(3, 3), texts(6, 2), texts(2, 3)][::-1], step=step) == []


def test_a_cross_entropy_for_each_of_some_equally_long_texts_gets_no_warning():
    def step(model, batch):
        return sum(masked(model, {key: batch[key][[row]] for key in batch}) for row in (0, 1)) / 2

    assert warned([texts(6, 6), texts(3, 3)], step=step) == []


def test_equal_padding_and_single_batches_are_weighted_rightly():
    assert warned([texts(6, 2), texts(4, 4), texts(4)], step=masked) == []
    assert warned([texts(6, 2), texts(2, 2)], step=masked, accumulate=1) == []


def test_texts_of_unequal_length_need_a_count_without_any_padding():
    batches = [{key: field[:, :length] for key, field in texts(6).items()} for length in (6, 3)]
    [message] = warned(batches, step=causal)
    assert SHIFTED in message


@pytest.mark.parametrize("padding", [0, -100])
def test_a_lambda_round_torchs_loss_is_warned_of_once(padding):
    pairs = [(b["input_ids"], b["labels"].where(b["labels"] > 0, padding)) for b in (texts(6, 6), texts(2, 3))]
    [message] = warned(pairs, loss_fn=lambda preds, targets: F.cross_entropy(preds.mT, targets, ignore_index=padding))
    assert f" != {padding}).sum()" in message


@pytest.mark.slow
def test_labels_that_repeat_the_inputs_of_a_compiled_loss_are_taken_to_be_shifted():
    [message] = warned([texts(6, 6), texts(6, 3), texts(2, 3)], step=torch.compile(causal, backend="aot_eager"))
    assert SHIFTED in message


@pytest.mark.parametrize("step", [masked, lambda *arguments: checkpoint(masked, *arguments, use_reentrant=False)])
def test_watching_changes_nothing(step):
    model = nn.Sequential(nn.Embedding(9, 8), nn.BatchNorm1d(WIDTH), nn.Linear(8, 9))
    twin, batches = copy.deepcopy(model), [texts(6, 3), texts(2, 3)]
    warned(batches, model, step=step)
    warned(batches, twin, step=lambda m, b: treadle.Output(step(m, b), count=2))
    assert_equal(model.state_dict(), twin.state_dict())


def test_a_signature_describes_only_the_losses_that_stored_runs_describe():
    assert settings_of(functools.partial(F.kl_div, reduction="sum")) == {"class": "KLDivLoss", "reduction": "sum"}
    wrapped = nn.DataParallel(nn.CrossEntropyLoss(ignore_index=0)), nn.MSELoss().forward
    assert [settings_of(loss_fn) for loss_fn in (*wrapped, F.multi_margin_loss)] == [{}, {}, {}]


@pytest.mark.parametrize(("divisor", "warnings_given"), [(torch.sum, 1), (torch.numel, 0)])
def test_tokens_that_a_mask_leaves_out_are_padding_too(divisor, warnings_given):
    def step(model, batch):
        mask, ids = batch["labels"] != -100, batch["input_ids"]
        return (F.cross_entropy(model(ids).transpose(1, 2), ids, reduction="none") * mask).sum() / divisor(mask)

    messages = warned([texts(2, 3), texts(5, 6)], step=step)
    assert len(messages) == warnings_given
    assert all("5 in a batch of 2 and 11 in a batch of 2" in message for message in messages)
