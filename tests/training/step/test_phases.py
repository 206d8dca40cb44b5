import pytest
import torch
from torch import nn

import treadle
from tests.helpers import Weight, adversaries, assert_equal, finished, on_disk, ones, stop_at
from treadle import Phase


def two(first, second, *, every=1, **options):
    """Each step is a function of the two weights."""
    model = nn.ModuleList([Weight(1), Weight(2)])

    def phase(name, function, part, every):
        def step(model, batch):
            return function(model[0].w, model[1].w) * batch.mean()

        return Phase(name, step, torch.optim.SGD(part.parameters(), 0.5), every=every)

    phases = [phase("a", first, model[0], 1), phase("b", second, model[1], every)]
    return treadle.Trainer(model, phases, **{"device": "cpu", "progress": False} | options)


def weights(trainer):
    return [part.w.item() for part in trainer.model]


def test_due_phases_run_in_order_each_with_only_its_own_gradients():
    trainer = two(torch.mul, torch.mul, every=2)
    history = trainer.fit(ones(3), epochs=1, validate_every=1)
    assert weights(trainer) == [1 - 1 - 1 - 1.25, 2 + 0.5]
    assert (history["train_a_loss"], history["train_b_loss"]) == ([2, 0, -2.5], [None, -2, None])
    assert ("train_loss" in history, all(p.requires_grad for p in trainer.model.parameters())) == (False, True)


def test_accumulation_weights_each_phase_by_its_examples():
    batches = [torch.tensor([1.0, 2, 3]), torch.tensor([10.0])]
    apart, whole = two(torch.mul, torch.mul, accumulate=2), two(torch.mul, torch.mul)
    apart.fit(batches, epochs=1)
    whole.fit([torch.cat(batches)], epochs=1)
    assert weights(apart) == pytest.approx(weights(whole))


def test_each_phase_has_its_own_draws():
    draws = []

    def drawing(a, b):
        draws.append(torch.rand(()).item())
        return a + b

    two(drawing, drawing).fit(ones(2), epochs=1)
    assert len(set(draws)) == 4


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_is_exact(precision):
    options = {"precision": precision, "accumulate": 2}
    expected = finished(adversaries(**options), run_dir="reference")
    for step in (1, 2, 5):
        adversaries(**options, callbacks=[stop_at(step)]).fit(run_dir="run")
    assert_equal(finished(adversaries(**options), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))
    assert {"train_d_loss", "train_d_real", "train_g_loss", "valid_loss"} <= set(expected["history"])


def test_a_change_in_one_phase_is_named_and_can_be_accepted():
    adversaries().fit(run_dir="run", steps=4)
    with pytest.raises(treadle.ResumeError, match=r"phase\.g\.optimizer\.lr: was 0\.05, is now 0\.1"):
        adversaries(lr=0.1).fit(run_dir="run")
    adversaries(lr=0.1).fit(run_dir="run", steps=6, accept_changes=["lr"])
    assert [update["lr"] for update in on_disk("run")["updates"]] == pytest.approx([0.02, 0.1 * 0.9**2])


def test_a_phase_that_meets_a_nan_is_skipped_alone_but_not_for_ever():
    trainer = two(lambda a, b: a, lambda a, b: b * torch.nan, on_nonfinite="skip")
    with pytest.warns(treadle.TreadleWarning, match="nonfinite-skipped"):
        assert (trainer.fit(ones(2), epochs=1)["skipped"], weights(trainer)) == ([2], [0, 2])
    with pytest.warns(treadle.TreadleWarning), pytest.raises(treadle.NonFiniteError, match='phase "b"'):
        trainer.fit(ones(200), epochs=1)


def test_the_tools_take_every_phase():
    assert [rung.name[-4:] for rung in treadle.check(adversaries()).rungs] == ["in d"] * 3 + ["in g"] * 3
    assert treadle.profile(adversaries(), seconds=0.2).seconds["backward"] > 0
    assert treadle.find_lr(adversaries(), steps=10, phase="g").current == 0.05
    assert treadle.find_batch_size(adversaries(), most=2).largest == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: two(min, min, clip_norm=1), "takes no clip_norm"),
        (lambda: two(min, min).fit(ones(1), ones(1), epochs=1), "eval_step"),
        (lambda: treadle.Trainer(Weight(), [torch.optim.SGD(Weight().parameters())]), "list of treadle.Phase"),
        (lambda: treadle.Trainer(Weight(), [Phase("a", min, None, every=2)]), "no phase"),
        (lambda: Phase(min, "a", None), "name comes first"),
    ],
)
def test_wrong_phases_are_explained(make, message):
    with pytest.raises(treadle.ConfigError, match=message):
        make()


def test_mistakes_are_seen_at_the_first_step_though_the_first_phase_is_not_due():
    model = nn.ModuleList([Weight(), Weight()])
    phases = [
        treadle.Phase(name, lambda _, x, part=part: part(x).mean(), torch.optim.SGD(part.parameters()), every=every)
        for name, part, every in zip("ab", model, (5, 1), strict=True)
    ]
    with pytest.warns(treadle.TreadleWarning, match="unshuffled"):
        treadle.Trainer(model, phases, device="cpu", progress=False).fit(treadle.Loader([1.0] * 8), steps=1)
