"""What `explain` promises besides the cause: its replay, its cost, its names for examples, and its way round."""

import functools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import treadle
from tests.diagnose.faults import (
    NAN,
    ROW,
    STEP,
    STEPS,
    Root,
    amounts,
    explained,
    index_at,
    input_of,
    job_of,
    rate_times,
    table,
    target_of,
    tokens,
    trained,
    wrong_label,
)
from tests.helpers import (
    Hooks,
    adversaries,
    assert_equal,
    checkpoints,
    files_in,
    finished,
    log_of,
    noisy_job,
    on_purpose,
    stop_at,
    trainer_for,
)
from treadle.data import Arrays, ImageFolder, Mix, Stream
from treadle.runs.logger import Logger

pytestmark = [pytest.mark.slow, on_purpose("unshuffled", "nonfinite-input", "input-scale")]

with_nan = functools.partial(job_of, amounts, input_of(NAN))


def small_job(train, *, inputs=6, **options):
    treadle.seed(0)
    trainer = trainer_for(nn.Sequential(nn.Flatten(), nn.Linear(inputs, 1)), nn.MSELoss(), lr=0.01, **options)
    return treadle.Job(trainer, train, epochs=1, save_every=3)


def rows(size=64, spoilt=None):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(0))
    if spoilt is not None:
        x[spoilt, 0] = NAN
    return Arrays(x, x[:, 1:2].clone())


def counting_passes(job):
    passes = []
    job.trainer.model.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


# The replay


def test_the_run_is_not_changed_and_trackers_and_on_end_hear_nothing():
    heard = []

    class Tracker(Logger):
        def begin(self, start):
            heard.append(start)

    callbacks = [
        Tracker(),
        Hooks(on_step=lambda trainer, _: trainer.log({"note": "text"}), on_end=lambda *_: heard.append(1)),
    ]
    trained(with_nan())
    before = files_in(".")
    assert treadle.explain(with_nan(trainer={"callbacks": callbacks}, run_dir="run"), "run").examples == [index_at()]
    assert (files_in("."), heard) == (before, [])


def test_the_job_is_left_as_it_was_built():
    trained(noisy_job(size=40))
    job = noisy_job(size=40)
    assert [treadle.explain(job, "run", step).reproduced for step in (5, 25, 5)] == [True] * 3
    assert_equal(finished(job), finished(noisy_job(size=40)))


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda: job_of(amounts), "at which the run failed, went well"),
        (lambda: with_nan(lr=0.01), "optimizer.lr was 0.03, and is now 0.01"),
        (lambda: with_nan(layer=(1, lambda: nn.Linear(16, 16))), "model."),
        (lambda: with_nan(trainer=rate_times(2, step=22)), "its mean loss up to step 30 is"),
    ],
    ids=["mended data", "another rate", "another model", "another callback"],
)
def test_a_replay_that_differs_blames_nothing(other, difference):
    result = treadle.explain(other(), trained(with_nan()))
    assert (result.step, result.reproduced, result.examples) == (STEP, False, [])
    assert result.cause is result.layer is result.fork is None
    assert difference in str(result)


def test_a_failure_that_does_not_come_again_is_not_reproduced():
    def spoil(trainer, record):
        if record["step"] == STEP - 1:
            trainer.model[0].bias.data.fill_(NAN)

    trained(job_of(amounts, trainer={"callbacks": [Hooks(on_step=spoil)]}))
    result = treadle.explain(job_of(amounts), "run")
    assert not result.reproduced
    assert f"step {STEP}, at which the run failed, went well" in str(result)


def test_unseeded_noise_is_noticed_even_at_a_spike():
    class Noise(nn.Module):
        def forward(self, x):
            return x * (1 + random.SystemRandom().uniform(0.5, 1.5))

    result = explained(functools.partial(job_of, amounts, input_of(1e4), layer=(0, Noise)))
    assert (result.reproduced, result.examples) == (False, [])


def test_a_damaged_checkpoint_is_passed_over():
    trained(with_nan(save_every=10))
    checkpoints("run")[-1].write_bytes(b"damaged")
    result = treadle.explain(with_nan(), "run")
    assert (result.examples, result.fork.step) == ([index_at()], 20)


def test_a_run_that_was_stopped_on_the_way_replays_through_the_stop():
    def build():
        return job_of(amounts, input_of(1e4), trainer={"callbacks": [stop_at(25)]}, keep_checkpoints=1)

    trained(build())
    assert explained(build).examples == [index_at()]


def test_a_change_that_was_accepted_at_the_checkpoint_is_replayed():
    trained(with_nan(steps=20))
    trained(with_nan(lr=0.01, accept_changes=["lr"]))
    assert treadle.explain(with_nan(lr=0.01), "run").examples == [index_at()]


def test_validation_runs_in_the_replay_as_a_plateau_schedule_depends_on_it():
    def build():
        treadle.seed(0)
        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        trainer = trainer_for(model, nn.MSELoss(), optimizer=optimizer, scheduler=plateau)
        return treadle.Job(trainer, treadle.Loader(rows(), 16), treadle.Loader(rows(), 64), epochs=6)

    assert explained(build, 14).reproduced


def test_a_job_whose_length_was_given_to_fit_is_replayed():
    with pytest.raises(treadle.NonFiniteError):
        with_nan().fit(run_dir="run", log_every=7, config={"note": 1})
    job = with_nan()
    assert treadle.explain(treadle.Job(job.trainer, job.train), "run").examples == [index_at()]


def test_a_job_that_has_trained_needs_a_checkpoint():
    trained(job := with_nan(save_every=None))
    with pytest.raises(treadle.ConfigError, match="Build it afresh"):
        treadle.explain(job, "run")


def test_a_healthy_run_has_nothing_to_explain():
    trained(job_of(amounts))
    nothing = treadle.explain(job_of(amounts), "run")
    assert (nothing.step, nothing.examples) == (None, [])
    for step in (1, 21, STEP, STEPS):
        result = treadle.explain(job_of(amounts), "run", step)
        assert (result.step, result.reproduced, result.cause, result.examples) == (step, True, None, [])
    for step, message in [(0, "whole number"), (STEPS + 1, f"ended at step {STEPS}")]:
        with pytest.raises(treadle.ConfigError, match=message):
            treadle.explain(job_of(amounts), "run", step)
    with pytest.raises(treadle.ConfigError, match="not a run's directory"):
        treadle.explain(job_of(amounts), "elsewhere")


@pytest.mark.parametrize("batch_size", [16, 128, 1024])
def test_one_culprit_takes_passes_in_proportion_to_the_logarithm_of_the_batch(batch_size):
    def build():
        root = 0, lambda: nn.Sequential(nn.Linear(6, 6, bias=False), Root())
        return job_of(table, input_of(0, everywhere=True), layer=root, batch_size=batch_size)

    trained(build())
    passes = counting_passes(job := build())
    assert treadle.explain(job, "run").examples == [index_at(batch_size=batch_size)]
    replayed = STEP + 1 - 20
    assert replayed < len(passes) <= replayed + 2 * math.log2(batch_size) + 6


# Harder cases


def test_several_culprits_come_worst_first():
    indices = [index_at(row=row) for row in (9, 2, 14)]

    def plant(x, y, _):
        y[indices, 0] += torch.tensor([22.0, 19.0, 16.0])

    assert explained(functools.partial(job_of, amounts, plant), STEP).examples == indices


def test_a_wrong_label_is_found_though_the_mean_loss_stays_within_its_noise():
    def overlapping(size):
        x, y, model, loss_fn = table(size)
        return x + torch.randn(size, 6), y, model, loss_fn

    def plant(x, y, index):
        x[index], y[index] = 3 * torch.eye(6)[0], 1

    result = explained(lambda: job_of(overlapping, plant, batch_size=32), STEP)
    assert (result.cause, result.examples) == ("wrong label", [index_at(batch_size=32)])


def with_own_losses(losses, *, usual=0.5, calm=0.5, step=STEP):
    """A job whose examples have planted squared errors: 4 at first, then `usual`, and `losses` in the step's rows."""
    errors = torch.full((STEPS, 16), usual)
    errors[:12], errors[step - 3, 0] = 4.0, calm
    errors[13::3] *= 2  # so the mean loss is noisy
    errors[step - 1] = torch.tensor(losses + [0.0] * (16 - len(losses)))
    treadle.seed(0)
    model = nn.Linear(1, 1, bias=False)
    data = Arrays(torch.zeros(STEPS * 16, 1), errors.sqrt().view(-1, 1))
    return treadle.Job(trainer_for(model, nn.MSELoss()), treadle.Loader(data, 16), epochs=1)


def test_a_wrong_label_that_stands_out_is_found_though_its_batch_was_easy():
    result = explained(lambda: with_own_losses([0.0, 0.0, 15.0]), STEP)
    assert (result.cause, result.examples) == ("wrong label", [(STEP - 1) * 16 + 2])


def test_an_example_that_is_about_as_hard_as_another_is_named_but_not_blamed():
    result = explained(lambda: with_own_losses([0.0, 0.0, 15.0], calm=12.0), STEP)
    assert (result.cause, result.examples, result.fork) == (None, [], None)
    assert f"The hardest is example {(STEP - 1) * 16 + 2}, with a loss of about 15." in str(result)


@pytest.mark.parametrize(
    ("losses", "usual"), [([3.0] * 16, 0.5), ([0.09], 0.001)], ids=["a harder batch", "an error below the first ones"]
)
def test_a_step_that_only_strays_a_little_blames_nothing(losses, usual):
    result = explained(lambda: with_own_losses(losses, usual=usual, calm=usual), STEP)
    assert (result.reproduced, result.cause, result.examples) == (True, None, [])


def test_several_culprits_without_odd_values_are_all_found():
    indices = [index_at(row=row) for row in (0, 3, 12)]

    def plant(x, y, _):
        x[indices] = 0

    assert sorted(explained(lambda: job_of(functools.partial(tokens, pool=True), plant)).examples) == sorted(indices)


def test_a_batch_that_is_wrong_throughout_is_not_taken_for_a_high_rate():
    indices = [index_at(row=row) for row in range(16)]
    result = explained(lambda: job_of(table, lambda x, y, _: wrong_label(x, y, indices), save_every=STEP - 1), STEP)
    assert (result.cause, result.examples) == ("bad batch", indices)


def test_a_stretch_of_bad_data_that_has_spoilt_the_weights_is_not_taken_for_a_high_rate():
    first, *later = ([index_at(step, row) for row in range(16)] for step in range(STEP, STEP + 4))

    def plant(x, y, _):
        y[torch.tensor([first, *later])] += 6

    result = explained(lambda: job_of(amounts, plant), STEP + 3)
    assert (result.step, result.cause, result.examples) == (STEP, "bad batch", first)


def test_a_few_examples_are_not_confirmed_while_the_step_is_still_far_off_without_them():
    indices = [index_at(row=row) for row in range(16)]

    def plant(x, y, _):
        y[indices[:12]] += 7
        y[indices[0]] = 60

    assert explained(lambda: job_of(amounts, plant), STEP).examples == indices


def test_the_mistakes_of_weights_that_have_blown_up_are_not_taken_for_wrong_labels():
    def blow_up(trainer, record):
        if record["step"] == STEP - 4:
            for parameter in trainer.model.parameters():
                parameter.data *= 10

    def plant(x, y, index):
        x[index] = 1.2 * torch.eye(6)[y[index]] + 1.8 * torch.eye(6)[(y[index] + 1) % 4]  # just across a boundary

    result = explained(lambda: job_of(table, plant, trainer={"callbacks": [Hooks(on_step=blow_up)]}), STEP)
    assert (result.cause, result.examples) == ("learning rate too high", [])
    assert "the weights have grown to" in str(result)


def test_a_culprit_before_the_nearest_checkpoint_is_found():
    result = explained(lambda: job_of(amounts, target_of(1e4), sgd=0.05, save_every=1, keep_checkpoints=50))
    assert (result.step, result.examples, result.fork.step) == (STEP, [index_at()], STEP - 1)


def test_a_culprit_in_the_very_first_step_is_found():
    index = index_at(step=1)
    result = explained(lambda: job_of(amounts, lambda x, y, _: x[index].fill_(1e3), sgd=0.05))
    assert (result.step, result.cause, result.examples) == (1, "extreme input", [index])


def test_missing_targets_that_the_step_masks_are_not_blamed():
    def masked(model, batch):
        known = batch[1].isfinite()
        return (model(batch[0]) - batch[1].nan_to_num())[known].square().mean()

    def build():
        dataset = rows(spoilt=45)
        dataset.arrays[1][::3] = NAN
        treadle.seed(0)
        return treadle.Job(trainer_for(nn.Linear(6, 1), step=masked, lr=0.01), treadle.Loader(dataset, 8), epochs=1)

    result = explained(build)
    assert (result.cause, result.examples) == ("non-finite input", [45])


def test_an_operation_that_fails_for_every_example_blames_none():
    def build():
        treadle.seed(0)
        trainer = trainer_for(nn.Linear(6, 1), step=lambda model, batch: (model(batch[0]) * 0).sqrt().mean())
        return treadle.Job(trainer, treadle.Loader(rows(), 8), epochs=1)

    result = explained(build)
    assert (result.step, result.cause, result.examples) == (1, "non-finite gradient", [])
    assert "SqrtBackward0, in the loss or the step function" in str(result)


def test_an_update_that_breaks_the_weights_is_told_from_a_bad_example():
    def build():
        treadle.seed(0)
        model = nn.Sequential(nn.Linear(6, 4), nn.Threshold(100, 0), nn.Linear(4, 1))  # its first gradients are 0
        trainer = trainer_for(model, nn.MSELoss(), optimizer=torch.optim.Adam(model.parameters(), eps=0))
        return treadle.Job(trainer, treadle.Loader(rows(), 8), epochs=1)

    result = explained(build)
    assert (result.cause, result.examples) == ("non-finite update", [])


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"micro_batch": 5}, {"ema": 0.9, "clip_norm": 1.0}], ids=str)
def test_options_of_the_step(options):
    step = STEP // options.get("accumulate", 1)
    result = explained(lambda: job_of(table, wrong_label, lr=0.1, trainer=options), step)
    assert (result.step, result.examples) == (step, [index_at()])


@on_purpose("nonfinite-skipped")
def test_a_step_that_was_skipped_can_be_explained():
    result = explained(lambda: with_nan(trainer={"on_nonfinite": "skip"}), STEP)
    assert (result.reproduced, result.cause, result.examples) == (True, "non-finite input", [index_at()])


def test_an_extreme_target_is_found_though_fp16_skipped_its_step():
    result = explained(lambda: job_of(amounts, target_of(200), trainer={"precision": "fp16"}))
    assert (result.cause, result.examples) == ("extreme target", [index_at()])


def test_the_phase_at_fault_is_named():
    def build():
        job = adversaries()
        job.train.dataset.inputs[7] = NAN
        return job

    result = explained(build)
    assert (result.examples, result.layer) == ([7], "d.0")
    assert 'in the phase "d"' in str(result)


def test_a_step_that_changes_its_inputs_in_place_is_made_again_from_the_same_ones():
    class Negate(nn.Module):
        def forward(self, x):
            return x.neg_()

    assert explained(lambda: job_of(table, wrong_label, layer=(0, Negate)), STEP).examples == [index_at()]


@pytest.mark.parametrize("is_loader", [True, False])
def test_a_batch_with_time_first_is_divided_only_if_it_can_be_collated_again(is_loader):
    def time_first(examples):
        x, y = default_collate(examples)
        return x.T, y

    def step(model, batch):
        return (model(batch[0].T) - batch[1]).square().mean()

    def build():
        treadle.seed(0)
        loader = treadle.Loader(rows(spoilt=45), 8, collate_fn=time_first)
        trainer = trainer_for(nn.Linear(6, 1), step=step, lr=0.01)
        return treadle.Job(trainer, loader if is_loader else list(loader), epochs=1)

    result = explained(build)
    assert (result.cause, result.examples) == ("non-finite input", [45] if is_loader else [(5, k) for k in range(8)])


def test_a_run_at_a_url_is_explained():
    result = treadle.explain(with_nan(), trained(with_nan(), "memory://explained/run"))
    assert (result.examples, result.fork.run_dir) == ([index_at()], "memory://explained/run")


# Naming the examples


def sorted_by_target(examples):
    return default_collate(sorted(examples, key=lambda example: example[1].item()))


@pytest.mark.parametrize(
    "loader",
    [
        lambda data: DataLoader(data, 8, shuffle=True),
        lambda data: DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(3)),
        lambda data: DataLoader(data, 8, shuffle=True, collate_fn=sorted_by_target),
        lambda data: treadle.Loader(data, 8, shuffle=True, collate_fn=sorted_by_target, seed=2),
        lambda data: treadle.Loader(data, 8, shuffle=True, seed=2, batch_transform=lambda b: [t.flip(0) for t in b]),
        lambda data: treadle.Loader(data, batch_sampler=[[1, 2], [9, 45, 3]]),
        lambda data: treadle.Loader(data, 1),
        lambda data: list(treadle.Loader(data, 7)),
        lambda data: treadle.Loader(data, 8, True, num_workers=2, seed=2),
        lambda data: DataLoader(data, 8, True, num_workers=1),
    ],
)
def test_the_index_is_that_in_the_dataset(loader):
    result = explained(lambda: small_job(loader(rows(spoilt=45))))
    assert (result.cause, result.examples) == ("non-finite input", [45])


def test_examples_that_were_skipped_do_not_shift_the_index():
    class Flaky(Subset):
        def __getitems__(self, indices):
            return [self.dataset[1 // (index != 42) * index] for index in indices]

    with pytest.warns(treadle.TreadleWarning, match="examples-skipped"):
        result = explained(lambda: small_job(treadle.Loader(Flaky(rows(spoilt=45), range(64)), 8, on_error="skip")))
    assert result.examples == [45]


def test_other_data_is_named_by_batch_and_row():
    result = explained(lambda: small_job(iter(treadle.Loader(rows(spoilt=45), 8))))
    assert result.examples == [(5, 5)]
    assert "row 5 of batch 5 in epoch 0" in str(result)


def test_an_image_is_named_by_its_file_through_torchs_wrappers():
    from PIL import Image

    for number in range(12):
        Path(f"photos/{'ab'[number % 2]}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (0 if number == 9 else 100,) * 3).save(f"photos/{'ab'[number % 2]}/{number}.png")

    def build():
        treadle.seed(0)
        photos = ImageFolder("photos", lambda image: image.float().flatten() / image.float().mean())
        dataset = ConcatDataset([Subset(photos, [0, 1, 2]), Subset(photos, range(11, 2, -1))])
        trainer = trainer_for(nn.Linear(12, 2), nn.CrossEntropyLoss(), lr=0.01)
        return treadle.Job(trainer, treadle.Loader(dataset, 3), epochs=1)

    result = explained(build)
    assert result.examples == [3]  # b/9.png is the last file
    assert str(Path("photos/b/9.png")) in str(result)


def test_an_example_of_a_split_table_is_named_by_its_row_and_column():
    cells = [f"{1e6 if k == 40 else 20 + k * 7 % 50},{k % 5},{k % 3 / 2}" for k in range(64)]
    Path("people.csv").write_text("\n".join(["age,rank,score", *cells]))

    def build():
        train, _ = treadle.data.split(treadle.data.Table("people.csv", "score"), 2)
        job = small_job(treadle.Loader(train, 8), inputs=2)
        job.trainer.optimizer.param_groups[0]["lr"] = 1e-5
        return job

    assert 'people.csv, row 42): the feature "age" is 1e+06' in str(explained(build, 5))


def test_an_example_of_a_text_file_is_named_by_its_line():
    Path("data.jsonl").write_text("[1, 2]\n\n" * 10 + "[NaN, 2]\n[1, 2]\n")
    lines = treadle.data.Lines("data.jsonl", lambda pair: torch.tensor(pair).float().split(1))
    assert "data.jsonl, line 21)" in str(explained(lambda: small_job(treadle.Loader(lines, 4), inputs=1)))


def read_rows(path):
    return [(row, row[1:2]) for row in np.loadtxt(path, np.float32)]


def shards_with_a_nan():
    values = np.random.RandomState(0).randn(3, 40, 6)
    values[1, 29, 0] = NAN
    for number, shard in enumerate(values):
        np.savetxt(f"{number}.txt", shard)
    return [Path(f"{number}.txt") for number in range(3)]


@pytest.mark.parametrize("collate_fn", [None, sorted_by_target])
def test_a_record_of_a_stream_is_named_by_its_shard(collate_fn):
    stream = Stream(shards_with_a_nan(), read_rows, shuffle=True, buffer=8)
    result = explained(lambda: small_job(treadle.Loader(stream, 4, seed=0, collate_fn=collate_fn), accumulate=2))
    assert result.examples == [(Path("1.txt"), 29)]
    assert "1.txt, record 30" in str(result)
    assert json.loads(json.dumps(result.as_dict()))["examples"] == [["1.txt", 29]]


def test_an_example_of_a_mix_is_named_by_its_source():
    mix = Mix({"clean": rows(), "dirty": rows(spoilt=45)}, {"clean": 1, "dirty": 1}, size=128)
    assert explained(lambda: small_job(treadle.Loader(mix, 8, seed=0))).examples == [("dirty", 45)]


def test_a_record_of_a_stream_in_a_mix_is_named_by_its_source_and_its_shard():
    mix = Mix(
        {"files": Stream(shards_with_a_nan(), read_rows), "more": Stream(["0.txt"], read_rows)}, {"files": 3, "more": 1}
    )
    result = explained(lambda: small_job(treadle.Loader(mix, 8, seed=0)))
    assert result.examples == [("files", (Path("1.txt"), 29))]
    assert "1.txt, record 30" in str(result)


# The way round


def test_as_dict_is_json():
    assert json.loads(json.dumps(explained(with_nan).as_dict())) | {"verdict": ""} == {
        "step": STEP,
        "reproduced": True,
        "verdict": "",
        "cause": "non-finite input",
        "examples": [index_at()],
        "layer": "0",
        "fork": {"run_dir": "run", "step": 20, "skip_batches": STEP - 20, "restart_schedule": False},
    }


@pytest.mark.parametrize(("save_every", "accumulate"), [(None, 1), (20, 1), (STEP - 1, 1), (5, 2)])
def test_the_printed_fork_steps_round_the_cause(save_every, accumulate):
    def build():
        return with_nan(save_every=save_every, trainer={"accumulate": accumulate})

    result = explained(build)
    [code] = [line.strip() for line in str(result).splitlines() if "treadle.Fork" in line]
    history = eval(code, {"job": build(), "NEW": "fork", "treadle": treadle})
    assert history["step"][-1] == result.fork.step + math.ceil((STEPS - STEP) / accumulate)
    assert ("up to and including" in str(result)) == (save_every != STEP - 1)


@pytest.mark.parametrize("start", [0, 20])
def test_a_fork_that_meets_the_next_fault_is_explained_in_turn(start):
    later = index_at(step=STEP + 4, row=ROW)

    def build(**options):
        options["save_every"] = start or None
        return job_of(amounts, lambda x, y, index: x.index_fill_(0, torch.tensor([index, later]), NAN), **options)

    fork = explained(build).fork
    result = treadle.explain(build(start_from=fork), trained(build(start_from=fork), "second"))
    assert (result.step, result.examples) == (start + 4, [later])
    assert build().fit(run_dir="third", start_from=result.fork)["step"][-1] == start + STEPS - STEP - 4


def test_a_fork_leaves_the_steps_before_it_to_its_parent():
    def build(**options):
        return job_of(amounts, target_of(-999), **options)

    trained(build())
    trained(build(start_from=treadle.Fork("run", 40)), "fork")
    assert [line["spike_step"] for line in log_of("fork") if "spike_step" in line] == [STEP]
    assert treadle.explain(build(), "fork").step is None
    assert "treadle explain" not in Path("fork/report.html").read_text()
    with pytest.raises(treadle.ConfigError, match=f"forked from run at step 40, so step {STEP} is that run's"):
        treadle.explain(build(), "fork", STEP)


@pytest.mark.parametrize(("start", "skipped"), [(20, 0), (0, 2)])
def test_a_fork_whose_rate_is_too_high_is_sent_back_to_its_own_start(start, skipped):
    trained(job_of(amounts, sgd=0.05))
    trained(job_of(amounts, sgd=1e12, start_from=treadle.Fork("run", start, skip_batches=2)), "fork")
    result = treadle.explain(job_of(amounts, sgd=1e12), "fork")
    assert (result.cause, result.fork) == ("learning rate too high", treadle.Fork("fork", start, skipped))
    assert "Once that is changed" in str(result)


@pytest.mark.parametrize("option", [{"save_frozen": False}, {"save_sharded": True}], ids=str)
def test_a_run_is_explained_from_any_kind_of_checkpoint(option):
    def build():
        return with_nan(layer=(0, lambda: nn.Linear(6, 6).requires_grad_(False)), **option)

    result = explained(build)
    assert (result.examples, result.fork.step) == ([index_at()], 20)


def test_the_replay_validates_on_as_many_batches_as_the_run_did():
    read = []

    class Valid:
        def __iter__(self):
            for number in range(5):
                read.append(number)
                yield torch.ones(2, 6), torch.ones(2, 1)

    def build():
        job = with_nan(validate_every=10)
        return treadle.Job(job.trainer, job.train, Valid(), **job.options)

    with pytest.raises(treadle.NonFiniteError):
        build().fit(run_dir="run", validate_batches=1)
    furthest = max(read)
    assert treadle.explain(build(), "run").reproduced
    assert max(read) == furthest < 4
