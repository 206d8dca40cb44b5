import numpy as np
import pytest
import torch

import treadle
from tests.data.toy_datasets import Counting
from treadle.data import Arrays, folds, split


def rows(parts):
    return [list(part.indices) for part in parts]


def test_a_split_has_each_example_once_and_follows_from_its_seed_alone():
    parts = split(range(101), 0.2, 10)
    assert [len(part) for part in parts] == [71, 20, 10]
    assert sorted(example for part in parts for example in part) == list(range(101))
    treadle.seed(1)
    assert rows(split(range(101), 0.2, 10)) == rows(parts) != rows(split(range(101), 0.2, 10, seed=1))


@pytest.mark.parametrize("seed", range(10))
def test_stratifying_keeps_each_classs_share_and_a_lone_example_for_training(seed):
    sizes = np.array([1, *np.random.RandomState(seed).randint(2, 200, 6)])
    labels = torch.arange(7).repeat_interleave(torch.tensor(sizes))
    dataset = Arrays(labels, labels)
    train, valid = split(dataset, 0.25, stratify=True, seed=seed)
    assert len(valid) == round(len(labels) / 4)
    assert np.abs(np.bincount(labels[list(valid.indices)], minlength=7) - sizes / 4).max() < 1.5
    assert 0 in train.indices
    for _, fold in folds(train, 4, stratify=True, seed=seed):
        held, whole = (np.bincount([int(label) for _, label in part], minlength=7) for part in (fold, train))
        assert np.abs(held - whole / 4).max() < 2


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_in_one_part(seed, stratify):
    groups = np.random.RandomState(seed).randint(100, size=1000)
    dataset = Arrays(patient=groups, label=groups % 10 == 0)
    options = {"groups": "patient", "stratify": stratify, "seed": seed}
    pairs = folds(dataset, 5, **options)
    assert sorted(row for _, valid in pairs for row in valid.indices) == list(range(1000))
    for train, valid in map(rows, [split(dataset, **options), *pairs]):
        assert not set(groups[train]) & set(groups[valid])
        assert (len(train) + len(valid), abs(len(valid) - 200) < 20) == (1000, True)
        assert not stratify or 1 <= len({group for group in groups[valid] if group % 10 == 0}) <= 3


@pytest.mark.parametrize("seed", range(6))
def test_no_part_is_empty_however_large_a_group_is(seed):
    assert sorted(map(len, split(range(100), 0.1, 0.1, groups=["a"] * 98 + ["b", "c"], seed=seed))) == [1, 1, 98]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: split(range(9), [0.8, 0.2]), "valid must be a share"),
        (lambda: split(range(9), 0.5, 5), "none for training"),
        (lambda: split(range(9), stratify=True), "finds no such values"),
        (lambda: split(range(9), stratify=[0, 1]), "one value for each of 9"),
        (lambda: split(range(9), stratify=np.random.rand(9)), "Bin the values"),
        (lambda: split(range(9), groups=[0] * 9), "1 groups cannot"),
        (lambda: split(Counting()), "read by index"),
        (lambda: folds(range(3), 4), "3 examples cannot"),
    ],
)
def test_wrong_arguments_are_named(make, message):
    with pytest.raises(treadle.ConfigError, match=message):
        make()


@pytest.mark.parametrize("size", [1, 2, 4])
def test_many_small_classes_do_not_crowd_out_a_large_one(size):
    labels = np.r_[np.zeros(500, int), np.arange(1, 1 + 500 // size).repeat(size)]
    parts = [*split(range(1000), 0.1, 0.1, stratify=labels), *(v for _, v in folds(range(1000), 5, stratify=labels))]
    assert [np.mean(labels[part] == 0) for part in rows(parts)] == pytest.approx([0.5] * 8, abs=0.03)


def test_too_many_examples_to_list_get_the_remedy():
    with pytest.raises(treadle.ConfigError, match=r"Subset\(dataset, range"):
        split(range(2**55))
