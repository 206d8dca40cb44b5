"""A Mix of datasets that are read by index."""

import copy
import itertools
import math
import random
import struct
from fractions import Fraction
from hashlib import blake2b

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import treadle
from tests.helpers import METHODS, Augmented, Weight, noisy_model, stop_at, trainer_for
from treadle import ConfigError, DataError, Loader, ResumeError
from treadle.data import Arrays, Mix, folds, split

BASES = {"code": 0, "math": 10_000, "web": 20_000}  # an example is its row plus its source's base
WEIGHTS = {"web": 0.7, "code": 0.3}


def numbers(weights=WEIGHTS, size=1000, kind=list, **lengths):
    lengths = lengths or {"web": 90, "code": 37}
    return Mix({name: kind(range(BASES[name], BASES[name] + n)) for name, n in lengths.items()}, weights, size)


def flat(batches):
    return [number for batch in batches for number in batch.tolist()]


def of_source(examples, name):
    return [each - BASES[name] for each in examples if 0 <= each - BASES[name] < 10_000]


def assert_laps(rows, length):
    laps = [rows[first : first + length] for first in range(0, len(rows), length)]
    assert all(len(set(lap)) == len(lap) and max(lap) < length for lap in laps)
    assert len({tuple(lap) for lap in laps}) == len(laps)


def trained_on(mix, batch_size=10, *, stop=None, seed=0, loader=None, **fit):
    """The examples that one call of `fit` trains on."""
    seen = []

    def step(model, batch):
        seen.extend(batch.tolist())
        return model(batch.float()).mean()

    trainer = trainer_for(Weight(), step=step, lr=1e-6, callbacks=[stop_at(stop)])
    trainer.fit(Loader(mix, batch_size, seed=seed, **loader or {}), **{"epochs": 1, "run_dir": "run"} | fit)
    return seen


def worst_miss(turns, wanted):
    """The most examples by which any source misses its due, over any 1,000. `wanted` has shares for each position."""
    excess = np.cumsum((np.array(turns)[:, None] == np.arange(wanted.shape[1])) - wanted, axis=0)
    return np.abs(excess[1000:] - excess[:-1000]).max()


@pytest.mark.parametrize(
    "weights",
    [[7, 3], [1e-4, 1], [math.pi, 0, math.e, 1], [100] + [1] * 100, [0.9**k for k in range(70)], [1e308, 1e308]],
    ids=lambda weights: str(weights[:3]),
)
def test_shares_are_right_over_any_thousand_examples_also_across_epochs(weights):
    names = [f"{k:03}" for k in range(len(weights))]
    mix = Mix({name: [k] * 500 for k, name in enumerate(names)}, dict(zip(names, weights, strict=True)), size=1234)
    loader = Loader(mix, 128)
    turns = flat(itertools.chain(loader, loader, loader))
    shares = [float(Fraction(weight) / sum(map(Fraction, weights))) for weight in weights]
    assert worst_miss(turns, np.array([shares])) < math.ceil(math.log2(len(weights))) + 1e-6


def test_a_stage_starts_at_its_very_position_in_every_epoch():
    loader = Loader(numbers([(0, {"web": 1}), (333, {"code": 2, "web": 0})]), 64)
    for _ in range(2):
        assert [each >= BASES["web"] for each in flat(loader)] == [True] * 333 + [False] * 667


def test_many_short_stages_give_a_small_share_its_due():
    shares = np.array([[0.9 - k / 500, 0.07 + k / 500, 0.03] for k in range(400)])
    stages = [(7 * k, dict(zip("abc", each.tolist(), strict=True))) for k, each in enumerate(shares)]
    turns = flat(Loader(Mix({"a": [0], "b": [1], "c": [2]}, stages, size=2800), 100))
    assert worst_miss(turns, shares.repeat(7, axis=0)) < 3


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("weights", [WEIGHTS, [(0, WEIGHTS), (40, {"web": 1, "code": 5})]])
def test_nothing_repeats_before_its_source_is_used_up_also_across_epochs(weights, drop_last):
    loader = Loader(numbers(weights, size=103), 16, drop_last=drop_last)
    examples = flat(batch for _ in range(8) for batch in loader)
    assert len(examples) == 8 * (96 if drop_last else 103)
    assert_laps(of_source(examples, "web"), 90)
    assert_laps(of_source(examples, "code"), 37)


def test_a_source_too_long_to_list_has_laps_too():
    rows = flat(Loader(Mix({"long": np.arange(70_000)}, {"long": 1}, size=150_000), 5000))
    assert_laps(rows, 70_000)


def test_the_order_is_pinned():
    assert flat(Loader(numbers(size=12), 5, seed=7)) == [
        20086,
        29,
        20048,
        20047,
        32,
        20025,
        20085,
        20027,
        1,
        20000,
        20082,
        33,
    ]
    stages = [(0, {"a": 1, "b": 2, "c": 0.3}), (5000, {"a": 3, "c": 1})]
    loader = Loader(Mix({"a": range(10**12), "b": range(3), "c": range(5000)}, stages, size=20_000), 512, seed=7)
    assert blake2b(repr(flat(loader) + flat(loader)).encode(), digest_size=8).hexdigest() == "aea46d10f9861586"


def test_the_turns_are_those_of_the_plain_rule_in_the_docs():
    stages = [(0, dict(zip("abcde", [5, 1, 0, 2.5, 0.1], strict=True))), (211, dict.fromkeys("bce", 1))]
    credits = {}

    def turn(names, weights):
        if len(names) == 1:
            return names
        left, right = names[: len(names) // 2], names[len(names) // 2 :]
        share = round(2**40 * sum(weights.get(n, 0) for n in left) / sum(weights.get(n, 0) for n in names))
        goes_left, credits[names] = divmod(credits.get(names, 2**39) + share, 2**40)
        return turn(left if goes_left else right, weights)

    mix = Mix({name: [name] for name in "edcba"}, stages, size=500)
    assert list(Loader(mix, None)) == [turn("abcde", stages[position >= 211][1]) for position in range(500)]


def test_the_laps_are_those_of_the_plain_rules_in_the_docs():
    def derive(seed, a=0, b=0, c=0):
        return int.from_bytes(blake2b(struct.pack("<5Q", seed, 1, a, b, c), digest_size=20).digest()[:8], "little")

    def keyed(row, side=317):
        a, b = divmod(row, side)
        for r in range(6):
            x = b ^ derive(seed, 0, 3, r)
            for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
                x = x * factor % 2**64
                x ^= x >> 32
            a, b = b, (a + x % side) % side
        return a * side + b if a * side + b < 100_000 else keyed(a * side + b)

    def rows(length, count):
        return flat(Loader(Mix({"web": range(length)}, {"web": 1}, count), count, seed=7))

    seed = derive(7, int.from_bytes(blake2b(b"web", digest_size=8).digest(), "little"), 4)
    groups = [np.random.RandomState(divmod(derive(seed, group), 2**32)) for group in range(2)]
    assert rows(1500, 6000) == [row for group in groups for _ in range(2) for row in group.permutation(1500)]
    assert rows(100_000, 500) == list(map(keyed, range(500)))


def test_only_the_seed_changes_the_order():
    expected = flat(Loader(numbers(), 10, seed=1))
    assert flat(Loader(numbers(), 10, seed=2)) != expected
    assert flat(Loader(numbers(), 33, shuffle=True, seed=1)) == expected
    assert flat(Loader(numbers({"code": 30, "web": 70}, code=37, web=90), 10, seed=1)) == expected
    assert flat(Loader(numbers(kind=torch.tensor), 10, seed=1)) == expected
    assert flat(Loader(numbers(kind=lambda rows: Subset(list(rows), range(len(rows)))), 10, seed=1)) == expected


@pytest.mark.parametrize("kind", [list, torch.tensor])
def test_by_index_it_is_the_first_epoch_with_seed_0(kind):
    mix = numbers(size=200, kind=kind)
    expected = flat(Loader(mix, 7, seed=0))
    assert list(map(int, mix)) == flat(DataLoader(mix, 7)) == expected
    assert flat(Loader(mix, 7, sampler=[199, -200, ("web", 5)])) == [expected[199], expected[0], 20_005]
    predicting = trainer_for(Weight(1), step=lambda model, batch: treadle.Output(None, preds=batch))
    assert predicting.predict(Loader(mix, 7, seed=5)).tolist() == expected
    assert flat(Loader(Subset(mix, [7, 3, 4]), 2)) == [expected[7], expected[3], expected[4]]
    for key in (200, -201, ("web", 90), ("books", 0)):
        with pytest.raises(DataError, match="IndexError"):
            list(Loader(mix, sampler=[key]))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.bfloat16, torch.float32])
def test_whole_batches_equal_those_read_example_by_example(dtype):
    sources = {name: Arrays(x=(100 * torch.rand(n, 3)).to(dtype), y=torch.arange(n)) for name, n in BASES.items() if n}
    sources["code"] = Subset(sources["web"], [5, 9, 2])
    mix = Mix(sources, [(0, {"web": 5, "code": 1, "math": 2}), (50, {"math": 1})], size=70)
    one_by_one = Loader(mix, 16, seed=0, collate_fn=lambda examples: torch.utils.data.default_collate(examples))
    torch.testing.assert_close(list(Loader(mix, 16, seed=0)), list(one_by_one), rtol=0, atol=0)


def test_sources_of_other_types_are_not_cast_to_one_of_them():
    mix = Mix({"a": torch.tensor([1, 1]), "b": torch.tensor([0.5])}, {"a": 3, "b": 1}, size=4)
    assert sorted(flat(Loader(mix, 4))) == [0.5, 1, 1, 1]


@pytest.mark.parametrize("method", [each for each in METHODS if each != "forkserver"])
def test_workers_change_no_batch(method):
    noisy = Mix({"a": Augmented(9), "b": Augmented(20)}, {"a": 1, "b": 2}, size=50)
    arrays = Mix({"a": torch.rand(9, 20_000), "b": torch.rand(5, 20_000)}, {"a": 1, "b": 2}, size=50)
    for mix in (noisy, arrays) if method == "fork" else (arrays,):
        workers = 2 if method == "fork" else 1
        alone = Loader(mix, 12, seed=0)
        with Loader(
            mix, 12, seed=0, num_workers=workers, multiprocessing_context=method, persistent_workers=True
        ) as many:
            torch.testing.assert_close([list(many), list(many)], [list(alone), list(alone)], rtol=0, atol=0)


class Noted:
    """Too long to list. It notes what is read, and fails at one row."""

    def __init__(self, length=10**12, bad=None):
        self.length, self.bad, self.read = length, bad, []

    def __len__(self):
        return self.length

    def __getitem__(self, row):
        self.read.append(row)
        return 1 // (row != self.bad) * row

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_resume_is_a_seek():
    source = Noted()
    loader = Loader(Mix({"a": source, "b": [0]}, {"a": 3, "b": 1}, size=10**15), 8)
    loader.load_state_dict(loader.state_dict() | {"epoch": 10**6, "batch": 10**13})
    next(iter(loader))
    assert len(source.read) == 6
    assert source.epoch == 10**6


def test_an_example_that_fails_is_named_by_its_source_and_row():
    mix = Mix({"web": Noted(10, bad=4), "code": [7]}, {"web": 1, "code": 1}, size=20)
    with pytest.raises(DataError, match=r"example \('web', 4\) failed with ZeroDivisionError"):
        list(Loader(mix, 5))
    loader = Loader(mix, 5, on_error="skip")
    with pytest.warns(treadle.TreadleWarning, match="examples-skipped"):
        assert len(flat(loader)) == 19
    assert [each.key for each in loader.skipped] == [("web", 4)]


def test_splitting_is_refused_as_the_parts_would_share_examples():
    for divide in (split, folds):
        with pytest.raises(ConfigError, match="Split each source"):
            divide(numbers())


def test_a_source_that_collates_its_own_batches_is_refused():
    class Collating(list):
        def __getitems__(self, rows):
            return torch.tensor(rows), torch.tensor(rows)

    with pytest.raises(DataError, match="__getitems__ of source 'a' does not return a list"):
        list(Loader(Mix({"a": Collating([1, 2])}, {"a": 1}, size=2), 2))


def test_a_loaders_state_and_its_copy_go_on_with_each_source():
    first = Loader(numbers(), 10)
    examples = flat(itertools.islice(first, 13))
    second = Loader(numbers({"web": 1, "code": 4}), 10)
    second.load_state_dict(first.state_dict())
    examples += flat(second)
    following = flat(copy.copy(second))
    assert following == flat(second)
    assert_laps(of_source(examples + following, "code"), 37)
    assert_laps(of_source(examples + following, "web"), 90)


@pytest.mark.parametrize("stop", [3, 7, 9])
def test_a_stopped_run_goes_on_with_the_same_examples(stop):
    mix = numbers([(0, WEIGHTS), (25, {"code": 1})], size=64)
    expected = trained_on(mix, epochs=3, run_dir=None)
    assert trained_on(mix, epochs=3, stop=stop) + trained_on(mix, epochs=3, loader={"shuffle": True}) == expected


def test_new_weights_are_refused_in_words_until_they_are_accepted():
    trained_on(numbers(), stop=3)
    with pytest.raises(ResumeError, match=r"weights: was code 0\.3, web 0\.7, is now code 0\.5, web 0\.5") as refusal:
        trained_on(numbers({"web": 2, "code": 2}))
    assert "epoch restarts" not in str(refusal.value)
    trained_on(numbers({"web": 7, "code": 3}), stop=4)
    examples = trained_on(numbers({"web": 2, "code": 2}), accept_changes=["weights"])
    assert (len(examples), len(of_source(examples, "web"))) == (960, 480)


def test_each_source_goes_on_where_it_was_through_any_accepted_changes():
    draw = random.Random(0)
    lengths = {"web": 90, "code": 37, "math": 11}
    examples, step = [], 0
    for _ in range(14):
        names = draw.sample(list(lengths), draw.randint(1, 3))
        weights = [(start, {name: draw.random() for name in names}) for start in (0, 30)[: draw.randint(1, 2)]]
        mix = numbers(weights, draw.choice([50, 77, 120]), **{name: lengths[name] for name in names})
        step += draw.randint(1, 9)
        loader = {"drop_last": draw.random() < 0.5}
        examples += trained_on(mix, draw.choice([4, 9]), stop=step, epochs=99, loader=loader, accept_changes=["train"])
    for name, length in lengths.items():
        rows = of_source(examples, name)
        assert len(rows) > 10
        assert rows == of_source(flat(Loader(numbers({name: 1}, len(rows), **{name: length}), 50, seed=0)), name)


def test_a_source_of_another_length_begins_a_new_lap_and_the_others_go_on():
    before = trained_on(numbers(), stop=5)
    after = trained_on(numbers(web=90, code=50), accept_changes=["train"])
    assert_laps(of_source(after, "code"), 50)
    assert_laps(of_source(before + after, "web"), 90)


def test_a_mix_in_place_of_a_plain_dataset_restarts_the_epoch():
    trained_on(list(range(30)), stop=1)
    with pytest.raises(ResumeError, match="epoch restarts"):
        trained_on(numbers(size=30))
    assert trained_on(numbers(size=30), accept_changes=["train"]) == flat(Loader(numbers(size=30), 10, seed=0))


def test_validation_scores_the_same_examples_each_time_and_notices_new_weights():
    def fit(weights, epochs):
        trainer = trainer_for(Weight(1), lr=0.0)
        valid = Loader(numbers(weights, size=30, kind=lambda rows: torch.tensor(rows).double()), 8, seed=0)
        return trainer.fit([torch.ones(1)], valid, epochs=epochs, run_dir="run")["valid_loss"]

    assert fit(WEIGHTS, 2) == pytest.approx([np.mean(list(numbers(size=30)))] * 2)
    with pytest.raises(ResumeError, match=r"valid\.weights"):
        fit({"web": 1, "code": 1}, 3)


@pytest.mark.slow
def test_check_and_verify_find_nothing_wrong_with_a_mix():
    def job():
        treadle.seed(0)
        mix = Mix({"a": Augmented(90), "b": Augmented(40)}, {"a": 1, "b": 2}, size=48)
        return treadle.Job(trainer_for(noisy_model(), nn.CrossEntropyLoss(), lr=0.1), Loader(mix, 8), epochs=2)

    assert not treadle.check(job()).findings
    assert treadle.verify(job).exact


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"a": -1, "b": 2}}, "weight of 'a' must be a finite number, 0 or more, but is -1"),
        ({"weights": {"a": math.nan, "b": 2}}, "weight of 'a' must be a finite number"),
        ({"weights": {"a": math.inf, "b": 2}}, "weight of 'a' must be a finite number"),
        ({"weights": {"a": "1", "b": 2}}, "weight of 'a' must be a finite number"),
        ({"weights": {"a": 0, "b": 0}}, "the weights are all 0"),
        ({"weights": {"a": 1, "b": 1, "c": 0}}, r"weight of 'c' names no source. The sources are \['a', 'b'\]"),
        ({"weights": {"a": 1}}, "source 'b' has no weight"),
        ({"weights": [0.5, 0.5]}, "weights must be by name"),
        ({"weights": []}, "weights must be by name"),
        ({"weights": [(1, {"a": 1, "b": 1})]}, "must start at 0"),
        ({"weights": [(0, {"a": 1}), (0, {"b": 1})]}, "each later than the last"),
        ({"weights": [(0, {"a": 1}), (0.8, {"b": 1})]}, "position of a stage must be a whole number"),
        ({"weights": [(0, {"a": 1}), (10, {"b": 1})]}, "stage at 10 would never start"),
        ({"weights": [(0, {"a": 1, "b": 1}), (5, {})]}, "weights in the stage at 5 are all 0"),
        ({"size": None}, "needs size="),
        ({"size": 0}, "size must be a whole number"),
        ({"size": 2**63}, "size must be below"),
        ({"sources": [[1], [2]]}, "sources must be datasets by name"),
        ({"sources": {}}, "sources must be datasets by name"),
        ({"sources": {"a": [], "b": [1]}}, "source 'a' is empty"),
        ({"sources": {"a": "web.txt", "b": [1]}}, "source 'a' must have __getitem__ and __len__"),
        ({"sources": {"a": iter([1]), "b": [1]}}, "read its files with a Stream"),
        ({"sources": {"a": DataLoader([1]), "b": [1]}}, "source 'a' is a loader"),
    ],
)
def test_bad_arguments_are_refused_at_once(changes, message):
    with pytest.raises(ConfigError, match=message):
        Mix(**{"sources": {"a": [1], "b": [2]}, "weights": {"a": 1, "b": 1}, "size": 10} | changes)
