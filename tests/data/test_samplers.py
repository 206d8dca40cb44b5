import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import treadle
from tests.helpers import Augmented, Weight, assert_equal, finished, noisy_job, on_purpose, stop_at, trainer_for
from treadle import Loader
from treadle.data import Arrays, ByLength, Pad, Weighted


def test_a_token_budget_by_hand():
    examples = [[index + 1] * length for index, length in enumerate([2, 2, 2, 2, 8])]
    loader = Loader(examples, batch_sampler=ByLength(list(map(len, examples)), max_tokens=8), collate_fn=Pad(0))
    assert sorted((tuple(ids.shape), sorted(ids[:, 0].tolist())) for ids, _ in loader) == [
        ((1, 8), [5]),
        ((4, 2), [1, 2, 3, 4]),
    ]


@pytest.mark.parametrize("seed", range(30))
def test_any_lengths_keep_to_the_limits_with_each_example_once(seed):
    draw = random.Random(seed)
    lengths = [draw.randrange(draw.choice([3, 60, 200])) for _ in range(draw.randrange(1, 300))]
    size, budget = draw.choice([(7, None), (None, 208), (None, 900), (5, 400)])
    multiple = draw.choice([1, 8])
    order = ByLength(lengths, size, max_tokens=budget, multiple_of=multiple, shuffle=seed % 3 > 0)
    for batches in (list(order), list(order)):
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert len(batches) == len(order) == (len(order) if budget else -(-len(lengths) // size))
        for batch in batches:
            width = -(-max(lengths[index] for index in batch) // multiple) * multiple
            assert 0 < len(batch) <= (size or 999)
            assert len(batch) * width <= (budget or 9999)


def test_buckets_leave_little_padding_and_mix_anew_each_epoch():
    lengths = np.random.randint(10, 500, 5000)
    loader = Loader(range(5000), batch_sampler=ByLength(lengths, 32))
    first, second = ([batch.numpy() for batch in loader] for _ in range(2))
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.07 * lengths.sum()
    assert not {frozenset(batch) for batch in first if lengths[batch].min() > 50} & set(map(frozenset, second))
    assert abs(np.corrcoef([lengths[batch].max() for batch in first], range(len(first)))[0, 1]) < 0.3


def test_draws_follow_the_weights():
    drawn = torch.cat([rows for [rows] in Loader(Arrays(torch.arange(4)), 999, sampler=Weighted([1, 0, 3, 4], 40_000))])
    assert (drawn.bincount() / 40_000).tolist() == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.01)


def test_balanced_draws_each_class_alike_also_in_a_stock_loader():
    labels = ["cat"] * 9000 + ["dog"] * 900 + ["eel"] * 100
    drawn = next(iter(DataLoader(labels, 10_000, sampler=Weighted.balanced(labels))))
    assert [drawn.count(name) / 10_000 for name in ("cat", "dog", "eel")] == pytest.approx([1 / 3] * 3, abs=0.02)


def test_without_replacement_none_repeats_and_the_heavy_come_first():
    epochs = [list(Weighted([1, 0, 3], 2, replacement=False)) for _ in range(2000)]
    assert {tuple(epoch) for epoch in epochs} == {(0, 2), (2, 0)}
    assert epochs.count([2, 0]) / 2000 == pytest.approx(0.75, abs=0.03)


def ordered(kind, values):
    if kind is ByLength:
        return Loader(Augmented(10), batch_sampler=ByLength(values, max_tokens=20))
    return Loader(Augmented(10), 3, sampler=Weighted(values))


@pytest.mark.parametrize("kind", [ByLength, Weighted])
@on_purpose("batch-of-one")
def test_a_run_resumes_exactly_and_refuses_other_lengths_or_weights(kind):
    def run(*callbacks, values=(5, 5, 5, 5, 5, 5, 9, 9, 9, 9), **options):
        job = noisy_job(trainer={"callbacks": callbacks})
        job.train = ordered(kind, values)
        return finished(job, **options)

    run(stop_at(5), run_dir="run")
    with pytest.raises(treadle.ResumeError, match=r"train\.order"):
        run(values=(9, 5, 5, 5, 5, 5, 5, 9, 9, 9), run_dir="run")
    assert_equal(run(run_dir="run"), run())


def test_predictions_by_length_come_in_dataset_order():
    loader = Loader(torch.arange(6.0), batch_sampler=ByLength([3, 9, 1, 9, 3, 1], 2))
    assert trainer_for(Weight(1), torch.nn.MSELoss()).predict(loader).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ByLength([1]), "batch_size, max_tokens"),
        (lambda: ByLength([2, 9], max_tokens=8), "example 1 takes 9 tokens"),
        (lambda: ByLength([[1], [1, 2]], 2), "one whole number for each"),
        (lambda: ByLength([1, -1], 2), "example 1 is -1"),
        (lambda: Loader([1], sampler=ByLength([1], 1)), "as batch_sampler"),
        (lambda: Loader([1, 2], batch_sampler=ByLength([1], 1)), "lengths for 1 examples, and the dataset has 2"),
        (lambda: Weighted([1, float("nan")]), "example 1 is nan"),
        (lambda: Weighted([0, 0]), "all 0"),
        (lambda: Weighted([1, 0], replacement=False), "Lower num_samples"),
        (lambda: Weighted.balanced(torch.eye(2)), "one class for each"),
        (lambda: Loader([1], batch_sampler=Weighted([1])), "as sampler"),
        (lambda: Loader(range(100), sampler=Weighted([0.1, 0.9])), "weights for 2 examples"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(treadle.ConfigError, match=message):
        make()
