import copy
import gc
import inspect
import itertools
import multiprocessing
import os
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset, get_worker_info

import treadle
from tests.data.toy_datasets import Counting, Draws, Epochs, Growing, Large, mark_dataset
from tests.helpers import METHODS, Augmented, assert_equal, next_draws, workers_alive
from treadle import Loader
from treadle.data import Arrays


@pytest.mark.parametrize(
    ("examples", "size", "drop_last", "batches", "last"),
    [(1000, 64, False, 16, 40), (10_050, 128, False, 79, 66), (10_050, 128, True, 78, 128)],
)
def test_batch_counts(examples, size, drop_last, batches, last):
    loader = Loader(Arrays(torch.arange(examples)), size, shuffle=True, drop_last=drop_last)
    rows = [batch[0] for batch in loader]
    assert (len(iter(loader)), len(rows), len(rows[-1])) == (batches, batches, last)
    assert len(torch.cat(rows).unique()) == size * (batches - 1) + last


def test_it_takes_dataloaders_arguments_in_their_order():
    theirs = list(inspect.signature(DataLoader.__init__).parameters)
    assert list(inspect.signature(Loader.__init__).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [4, 0, 0, -1]},
        {"batch_sampler": [[1, 2], [0]]},
        {"batch_size": 2, "collate_fn": len},
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [[{"x": np.ones(2) * k, "s": "a"} for k in range(5)], Arrays(torch.arange(5))])
def test_batches_are_dataloaders(dataset, options, workers):
    assert_equal(list(Loader(dataset, num_workers=workers, **options)), list(DataLoader(dataset, **options)))


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_draws_are_distinct_and_do_not_depend_on_workers(method):
    def two_epochs(**options):
        with Loader(Draws(), 2, shuffle=True, seed=1, **options) as loader:
            return torch.cat([*loader, *loader])

    alone = two_epochs()
    assert len(alone.unique()) == 48
    assert torch.equal(two_epochs(num_workers=2, persistent_workers=True, multiprocessing_context=method), alone)
    assert not workers_alive()


def test_user_code_runs_on_one_thread_and_the_callers_count_returns():
    torch.set_num_threads(2)
    try:
        assert list(Loader(range(2), 2, batch_transform=lambda _: torch.get_num_threads())) == [1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_callers_generators_alone(workers):
    loader = Loader(Draws(), 4, sampler=RandomSampler(range(8)), num_workers=workers)
    treadle.seed(5)
    among_batches = [next_draws() for _ in loader]
    treadle.seed(5)
    assert among_batches == [next_draws(), next_draws()]


def test_a_pass_that_breaks_off_is_followed_by_a_new_shuffle():
    loader, whole = (Loader(range(100), 5, shuffle=True, seed=0) for _ in range(2))
    passes = [[batch for batch, _ in zip(loader, range(3), strict=False)] for _ in range(2)]
    assert_equal(passes, [list(whole)[:3], list(whole)[:3]])
    assert not torch.equal(passes[0][0], passes[1][0])


@pytest.mark.parametrize("consumed", [0, 2, 5])
@pytest.mark.parametrize("workers", [0, 2])
def test_state_is_the_position_consumed_and_resuming_is_a_seek(workers, consumed):
    reference = Loader(Augmented(10), 2, shuffle=True, seed=1)
    expected = [*reference, *reference][consumed:]
    with Loader(Augmented(10), 2, shuffle=True, seed=1, num_workers=workers) as loader:
        batches = iter(loader)
        for _ in range(consumed):
            next(batches)
        resumed = Loader(Augmented(10), 2, shuffle=True)
        resumed.load_state_dict(loader.state_dict())
    assert_equal([*resumed] if consumed == 5 else [*resumed, *resumed], expected)
    assert len(resumed.dataset.read) == 2 * len(expected)


def test_a_sampler_with_its_own_generator_is_a_function_of_the_epoch():
    def loader():
        sampler = RandomSampler(range(20), generator=torch.Generator().manual_seed(3))
        return Loader(range(20), batch_sampler=BatchSampler(sampler, 20, False), seed=0)

    whole, sought = loader(), loader()
    epochs = [*whole, *whole]
    sought.load_state_dict({"seed": 0, "epoch": 1, "batch": 0})
    assert torch.equal(next(iter(sought)), epochs[1])
    assert not torch.equal(*epochs)


def test_persistent_workers_persist_and_their_dataset_hears_of_each_epoch():
    with Loader(Subset(Epochs(), range(4)), 2, num_workers=2, persistent_workers=True) as loader:
        epochs = [list(loader) for _ in range(3)]
        clone = copy.deepcopy(loader)
    assert [[batch[0].tolist() for batch in epoch] for epoch in epochs] == [[[k, k], [k, k]] for k in range(3)]
    assert len({int(batch[1][0]) for epoch in epochs for batch in epoch} - {os.getpid()}) == 2
    assert clone.state_dict()["epoch"] == 3
    assert not workers_alive()


def test_two_passes_at_once_do_not_mix():
    with Loader(range(6), 2, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == [
            ([k, k + 1],) * 2 for k in (0, 2, 4)
        ]


def test_worker_init_fn_reaches_the_users_dataset():
    assert [int(batch) for batch in Loader([0, 1], num_workers=1, worker_init_fn=mark_dataset)] == [100, 1]


@pytest.mark.parametrize(
    ("loader", "cause"), [(Loader([]), "empty"), (Loader(range(3), 4, drop_last=True), "drop_last")]
)
def test_an_empty_epoch_is_an_error(loader, cause):
    with pytest.raises(treadle.DataError, match=cause):
        list(loader)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": "many"}, "num_workers"),
        ({"shuffle": True, "sampler": [0]}, "sampler and shuffle"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_sampler"),
        ({"batch_size": None, "drop_last": True}, "drop_last"),
        ({"collate_fn": "pad"}, "collate_fn"),
        ({"timeout": -1}, "timeout"),
        ({"seed": -1}, "seed"),
        ({"generator": 3}, "seed="),
        ({"on_error": "ignore"}, "on_error"),
        ({"max_skipped": 3}, "max_skipped"),
        ({"dataset": Counting(), "on_error": "skip"}, "Stream"),
        ({"multiprocessing_context": "threads"}, "multiprocessing_context"),
        ({"dataset": Counting(), "shuffle": True}, "IterableDataset"),
        ({"dataset": (x for x in "ab")}, "dataset"),
        ({"dataset": TensorDataset(torch.ones(3), torch.ones(3)).tensors}, "Arrays"),
    ],
)
def test_wrong_arguments_are_named(options, name):
    with pytest.raises(treadle.ConfigError, match=name):
        Loader(**{"dataset": range(4)} | options)


@pytest.mark.parametrize("workers", [0, 2])
def test_keys_need_not_be_numbers(workers):
    dataset = {"a": 1, ("b", 2): 2, None: 3}
    assert_equal(
        list(Loader(dataset, 2, sampler=list(dataset), num_workers=workers)), [torch.tensor([1, 2]), torch.tensor([3])]
    )
    assert list(Loader(dataset, None, sampler=[("b", 2), "a"], num_workers=workers)) == [2, 1]


@pytest.mark.parametrize("claimed", [None, 10, sys.maxsize])
def test_an_endless_sampler_is_read_as_it_comes_and_any_position_is_the_same(claimed):
    class Endless:
        def __iter__(self):
            while True:
                yield from torch.randperm(10).tolist()

        def __len__(self):
            return claimed

    def loader():
        return Loader(range(10), 1000, sampler=Endless(), seed=0)

    whole, sought = list(itertools.islice(loader(), 12)), loader()
    sought.load_state_dict({"seed": 0, "epoch": 0, "batch": 9})
    assert_equal(list(itertools.islice(sought, 3)), whole[9:])
    assert torch.cat(whole).bincount().tolist() == [1200] * 10
    assert len({tuple(batch.tolist()) for batch in whole}) == 12


@pytest.mark.parametrize("method", METHODS)
def test_set_epoch_is_called_once_for_each_copy_and_before_the_length_is_taken(method):
    loader = Loader(Growing(), 9, num_workers=1, multiprocessing_context=method)
    assert [batch.tolist() for batch in [*loader, *loader]] == [[0], [0, 1]]


def test_the_generator_argument_decides_the_order():
    def order(seed):
        return next(iter(Loader(range(50), 50, True, generator=torch.Generator().manual_seed(seed)))).tolist()

    assert order(1) == order(1) != order(2)


def test_workers_know_who_they_are_and_take_batches_in_turn():
    def describe(_):
        info = get_worker_info()
        return info.id, info.num_workers, info.seed - info.id, len(info.dataset)

    loader = Loader(range(6), collate_fn=describe, num_workers=3)
    first, second = list(loader), list(loader)
    assert first == [(worker, 3, first[0][2], 6) for worker in (0, 1, 2, 0, 1, 2)]
    assert first[0][2] != second[0][2]


@pytest.mark.parametrize("prefetch", [1, 3])
def test_prefetching_goes_as_far_as_it_is_told(prefetch):
    reached = multiprocessing.get_context("fork").Value("i")

    def note(rows):
        reached.value = rows[0]

    options = {"num_workers": 1, "prefetch_factor": prefetch, "multiprocessing_context": "fork"}
    with Loader(range(20), collate_fn=note, **options) as loader:
        batches = iter(loader)
        next(batches)
        while reached.value < prefetch:
            time.sleep(0.01)
        time.sleep(0.2)
        assert reached.value == prefetch


def test_persistent_workers_outlast_a_break_and_give_nothing_stale():
    with Loader(Epochs(), num_workers=2, persistent_workers=True) as loader:
        firsts = [next(iter(loader)) for _ in range(3)]
    assert [int(batch[0]) for batch in firsts] == [0, 1, 2]
    assert len({int(batch[1]) for batch in firsts}) == 1


def test_a_loader_that_is_dropped_or_closed_midway_leaves_no_worker():
    loader = Loader(range(9), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    loader.num_workers = 1
    loader.close()
    with pytest.raises(treadle.DataError, match="closed"):
        next(batches)
    assert len(list(loader)) == 9
    assert len(workers_alive()) == 1
    del loader, batches
    gc.collect()
    assert not workers_alive()


def test_large_tasks_and_large_answers_do_not_block_each_other():
    keys = ["k" * 300_000 + str(number) for number in range(12)]
    loader = Loader(
        dict(zip(keys, keys, strict=True)), None, sampler=keys, num_workers=1, prefetch_factor=8, timeout=60
    )
    assert list(loader) == keys
    assert len(list(Loader(range(3000), num_workers=1, prefetch_factor=3000, timeout=60))) == 3000


def test_the_arguments_can_be_read_back():
    options = {"pin_memory": True, "timeout": 2, "prefetch_factor": 3, "persistent_workers": True, "drop_last": True}
    loader = Loader(range(4), 2, num_workers=1, **options)
    assert {name: getattr(loader, name) for name in options} == options
    assert len(list(loader)) == 2  # pinning is for an accelerator, and harmless without one
    loader.close()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="pinning is for CUDA")
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning_reaches_tensors_and_a_classs_own_method(workers):
    assert all(batch[0].is_pinned() for batch in Loader(Large(), 8, num_workers=workers, pin_memory=True))
    assert next(iter(Loader([1], collate_fn=Pinnable, num_workers=workers, pin_memory=True))) == "pinned"


class Pinnable(list):
    def pin_memory(self):
        return "pinned"
