import copy
import inspect
import multiprocessing
import os
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Subset, TensorDataset

import treadle
from tests.data.datasets import Counting, Draws, Epochs, Faulty, mark_dataset
from tests.helpers import Augmented, assert_equal, next_draws
from treadle import Loader
from treadle.data import Arrays


def workers_alive():
    return [child for child in multiprocessing.active_children() if psutil.pid_exists(child.pid)]


@pytest.mark.parametrize(
    ("examples", "size", "drop_last", "batches", "last"),
    [(1000, 64, False, 16, 40), (10_050, 128, False, 79, 66), (10_050, 128, True, 78, 128)],
)
def test_batch_counts(examples, size, drop_last, batches, last):
    loader = Loader(Arrays(torch.arange(examples)), size, shuffle=True, drop_last=drop_last)
    rows = [batch[0] for batch in loader]
    assert (len(loader), len(rows), len(rows[-1])) == (batches, batches, last)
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
@pytest.mark.parametrize("dataset", [[{"x": np.ones(2) * k, "s": "a"} for k in range(5)], Arrays(torch.arange(5))])
def test_batches_are_dataloaders(dataset, options):
    assert_equal(list(Loader(dataset, **options)), list(DataLoader(dataset, **options)))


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
        twin = copy.deepcopy(loader)
    assert [[batch[0].tolist() for batch in epoch] for epoch in epochs] == [[[k, k], [k, k]] for k in range(3)]
    assert len({int(batch[1][0]) for epoch in epochs for batch in epoch} - {os.getpid()}) == 2
    assert twin.state_dict()["epoch"] == 3
    assert not workers_alive()


def test_two_passes_at_once_do_not_mix():
    with Loader(range(6), 2, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == [
            ([k, k + 1],) * 2 for k in (0, 2, 4)
        ]


def test_worker_init_fn_reaches_the_users_dataset():
    assert [int(batch) for batch in Loader([0, 1], num_workers=1, worker_init_fn=mark_dataset)] == [100, 1]


@pytest.mark.parametrize("shards_itself", [False, True])
def test_an_iterable_dataset_is_delivered_once_whatever_the_workers(shards_itself):
    alone = list(Loader(Counting(shards_itself), 5, seed=0))
    assert torch.cat([batch[0] for batch in alone]).tolist() == list(range(12))
    assert_equal(list(Loader(Counting(shards_itself), 5, seed=0, num_workers=2)), alone)


class Slow(Epochs):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        time.sleep(0.05)
        return index, torch.rand(()), os.getpid()


def test_auto_turns_to_workers_for_slow_data_and_the_batches_stay_the_same():
    batches = list(Loader(Slow(), num_workers="auto", seed=0))
    assert (batches[0][2] == os.getpid(), batches[-1][2] == os.getpid()) == (True, False)
    assert_equal([b[:2] for b in batches], [b[:2] for b in Loader(Slow(), num_workers=2, seed=0)])


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("raise", 0, r"(?s)example 5 .*ZeroDivisionError.*datasets\.py"),
        ("raise", 2, r"(?s)^reading example 5 .*ZeroDivisionError.*datasets\.py"),
        ("hang", 2, r"(?s)timed out after 3 s, while reading example 5.*datasets\.py"),
        ("die", 2, "exit code 7 while reading example 5"),
    ],
)
def test_a_failing_example_is_an_error_and_leaves_no_worker(fault, workers, message):
    with pytest.raises(treadle.DataError, match=message):
        list(Loader(Faulty(fault), 2, num_workers=workers, timeout=3 if fault == "hang" else 0))
    assert not workers_alive()


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_a_lambda_under_spawn_is_named():
    with pytest.raises(treadle.DataError, match=r"(?s)lambda.*top level"):
        list(Loader(range(4), num_workers=1, collate_fn=lambda x: x, multiprocessing_context="spawn"))


def test_examples_that_do_not_stack_point_to_collate_fn():
    with pytest.raises(treadle.DataError, match="collate_fn"):
        list(Loader([torch.ones(2), torch.ones(3)], 2))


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
        ({"multiprocessing_context": "threads"}, "multiprocessing_context"),
        ({"dataset": Counting(), "shuffle": True}, "IterableDataset"),
        ({"dataset": (x for x in "ab")}, "dataset"),
        ({"dataset": TensorDataset(torch.ones(3), torch.ones(3)).tensors}, "Arrays"),
    ],
)
def test_wrong_arguments_are_named(options, name):
    with pytest.raises(treadle.ConfigError, match=name):
        Loader(**{"dataset": range(4)} | options)


@pytest.mark.filterwarnings("ignore:Got pickle error")
def test_auto_stays_in_this_process_if_workers_cannot_start():
    loader = Loader(Slow(), num_workers="auto", collate_fn=lambda rows: rows[0][0], multiprocessing_context="spawn")
    assert list(loader) == list(range(30))
