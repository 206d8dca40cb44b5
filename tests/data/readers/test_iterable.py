"""Any IterableDataset: each example once, and an exact resume."""

import itertools
import multiprocessing
import os
import random
import time

import pytest
import torch
from torch.utils.data import ChainDataset, IterableDataset, get_worker_info

import treadle
from tests.data.toy_datasets import Counting
from tests.helpers import METHODS, Weight, assert_equal, finished, stop_at, trainer_for, workers_alive
from treadle import Loader

pytestmark = pytest.mark.skipif("fork" not in METHODS, reason="its datasets are local")


class From(IterableDataset):
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function(get_worker_info()))


def forked(dataset, batch_size=None, num_workers=2, **options):
    return Loader(dataset, batch_size, num_workers=num_workers, multiprocessing_context="fork", **options)


def shuffled(_):
    return random.sample(range(12), 12)


@pytest.mark.parametrize("method", METHODS)
def test_one_that_does_not_shard_itself_gives_the_same_batches_whatever_the_workers(method):
    alone = list(Loader(Counting(), 5, seed=0))
    assert torch.cat([batch[0] for batch in alone]).tolist() == list(range(12))
    assert_equal(list(Loader(Counting(), 5, seed=0, num_workers=2, multiprocessing_context=method)), alone)


@pytest.mark.parametrize("method", METHODS)
def test_one_that_shards_itself_is_not_sharded_again(method):
    loader = Loader(Counting(shards_itself=True), 4, num_workers=2, multiprocessing_context=method)
    assert [batch[0].tolist() for batch in loader] == [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10], [9, 11]]


def sharding_late(info):
    yield 0
    yield from range(1, 12)[info.id :: info.num_workers]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("dataset", "readers"),
    [
        (From(shuffled), 1),
        (From(lambda info: shuffled(info)[info.id :: info.num_workers]), 3),
        (From(lambda info: range(12) if info.num_workers else ()), 1),
        (From(lambda info: range(12) if info.id == info.num_workers - 1 else ()), 1),
        (From(sharding_late), 1),
        (ChainDataset([From(lambda info: range(6)[info.id :: info.num_workers]), From(lambda _: range(6, 12))]), 1),
    ],
)
def test_each_example_comes_once_in_every_epoch(dataset, readers, persistent):
    with forked(dataset, 2, 3, collate_fn=lambda rows: (rows, os.getpid()), persistent_workers=persistent) as loader:
        for batches in (list(loader), list(loader)):
            assert sorted(row for rows, _ in batches for row in rows) == list(range(12))
            assert len({process for _, process in batches}) == readers
    assert not workers_alive()


def test_sharding_in_worker_init_fn_counts():
    def shard(worker):
        info = get_worker_info()
        rows = range(12)[worker :: info.num_workers]
        info.dataset.function = lambda _: rows

    assert list(forked(From(lambda _: range(12)), worker_init_fn=shard)) == list(range(12))


def test_one_that_shards_without_asking_for_the_count_loses_nothing_and_is_warned_of():
    given, claimed = [], multiprocessing.get_context("fork").Value("i")

    def from_a_queue(info):
        while info.id >= 0:
            with claimed.get_lock():
                row, claimed.value = claimed.value, claimed.value + 1
            if row >= 12:
                return
            yield row

    by_init = forked(From(lambda _: range(given[0], 12, 2)), worker_init_fn=given.append)
    for loader in (forked(From(lambda info: range(info.id, 12, 2))), by_init, forked(From(from_a_queue))):
        with pytest.warns(treadle.TreadleWarning, match="unsharded-iterable.*num_workers"):
            assert sorted(loader) == list(range(12))


FILES = [[0, 1, 2], [0, 3, 4], [0, 5, 6]]
ALL_NINE = [0, 0, 0, 1, 2, 3, 4, 5, 6]


def asking_late(info):
    yield 0
    yield from FILES[info.id][1:]


def unsharded():
    return pytest.warns(treadle.TreadleWarning, match="unsharded-iterable")


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(
    "dataset", [From(lambda info: FILES[info.id]), From(asking_late), ChainDataset([From(lambda info: FILES[info.id])])]
)
def test_files_that_begin_with_the_same_token_are_all_read(dataset, batch_size):
    with forked(dataset, batch_size, 3, persistent_workers=batch_size == 2) as loader, unsharded():
        epochs = [sorted(torch.cat(list(loader)).tolist()) for _ in range(2)]
    assert epochs == [ALL_NINE] * 2


def test_so_are_those_that_are_chosen_by_the_count_too_or_in_worker_init_fn():
    assert sorted(forked(From(lambda info: FILES[treadle.rank() * info.num_workers + info.id]), None, 3)) == ALL_NINE
    given = []
    with unsharded():
        assert sorted(forked(From(lambda _: FILES[given[0]]), None, 3, worker_init_fn=given.append)) == ALL_NINE


def test_a_header_that_outlasts_the_comparison_loses_nothing():
    dataset = From(lambda info: [0] * 11_000 + [1 + info.id])
    with unsharded():
        assert torch.cat(list(forked(dataset, 500))).bincount().tolist() == [22_000, 1, 1]


def test_nor_does_one_in_files_that_worker_init_fn_hands_out():
    dataset = From(lambda info: [0] * 1500 + [1 + dataset.file])
    with unsharded():
        batches = list(forked(dataset, 500, worker_init_fn=lambda worker: setattr(dataset, "file", worker)))
    assert torch.cat(batches).bincount().tolist() == [3000, 1, 1]


def naming_its_worker_at_the_end(info):
    yield from shuffled(info)
    print(f"worker {info.id} is done")


@pytest.mark.parametrize("function", [lambda info: shuffled(info.id), naming_its_worker_at_the_end])
def test_one_that_reads_the_id_without_sharding_comes_once(function):
    loader = forked(From(function), 5)
    assert [sorted(torch.cat(list(loader)).tolist()) for _ in range(2)] == [list(range(12))] * 2


def test_an_endless_one_that_draws_and_does_not_shard_is_read_by_one_worker():
    dataset = From(lambda _: iter(random.random, None))
    batches = itertools.islice(forked(dataset, 100, worker_init_fn=random.seed, seed=0), 4)
    assert_equal(list(batches), list(itertools.islice(Loader(dataset, 100, seed=0), 4)))


def long_header(info):
    yield from range(3)
    yield from range(10 * info.id + 10, 10 * info.id + 12)


@pytest.mark.filterwarnings(r"ignore:\[unsharded-iterable")
@pytest.mark.parametrize("consumed", [2, 4, 7, 10])
def test_workers_that_join_in_mid_epoch_resume_exactly(consumed):
    loader, resumed = forked(From(long_header)), forked(From(long_header))
    batches = endlessly(loader)
    given = list(itertools.islice(batches, consumed))
    resumed.load_state_dict(loader.state_dict())
    rest = list(itertools.islice(batches, 20 - consumed))
    assert list(itertools.islice(endlessly(resumed), 20 - consumed)) == rest
    assert given + rest == [0, 1, 2, 0, 1, 2, 10, 20, 11, 21] * 2


def test_a_worker_init_fn_that_does_not_shard_leaves_one_reader():
    assert sorted(forked(From(shuffled), worker_init_fn=random.seed)) == list(range(12))


def test_auto_keeps_what_a_pass_changed():
    passes = itertools.count()
    with forked(From(lambda _: [next(passes)]), num_workers="auto") as loader:
        assert [*loader, *loader] == [0, 1]


def test_an_epoch_that_workers_share_is_set_before_they_can_race_for_it():
    class Sharing(From):
        epoch = torch.tensor(0).share_memory_()

        def set_epoch(self, epoch):
            change = epoch - int(self.epoch)
            time.sleep(0.05)
            self.epoch += change

    dataset = Sharing(lambda info: [(int(dataset.epoch), info.id, info.num_workers)])
    for persistent in (False, True):
        with forked(dataset, persistent_workers=persistent) as loader:
            assert [[row[0] for row in loader] for _ in range(3)] == [[0, 0], [1, 1], [2, 2]]


def test_a_generator_that_would_repeat_in_each_epoch_is_named():
    dataset = From(shuffled)
    dataset.rng = random.Random(0)
    with pytest.warns(treadle.TreadleWarning, match=r"private-generator\] dataset\.rng"):
        list(forked(dataset))
    with forked(dataset, persistent_workers=True) as loader:
        list(loader)


@pytest.mark.parametrize(("fault", "message"), [(lambda: 1 / 0, "ZeroDivision"), (lambda: os._exit(3), "exit code 3")])
def test_a_failure_names_the_position(fault, message):
    with pytest.raises(treadle.DataError, match=message) as caught:
        list(forked(From(lambda _: (fault() if row == 7 else row for row in range(12))), 3))
    assert "example 7 of the dataset" in str(caught.value)


def test_drop_last_drops_each_readers_short_batch():
    assert [batch[0].tolist() for batch in forked(Counting(True), 4, drop_last=True)] == [[0, 2, 4, 6], [1, 3, 5, 7]]


class Resumable(IterableDataset):
    """Shards 11 numbers, which grow with each pass."""

    def __init__(self):
        self.at = self.passes = 0

    def __iter__(self):
        info = get_worker_info()
        rows = range(11)[info.id :: info.num_workers] if info else range(11)
        while self.at < len(rows):
            self.at += 1
            yield torch.tensor(100.0 * self.passes + rows[self.at - 1])
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def endlessly(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


@pytest.mark.parametrize("consumed", range(0, 14))
@pytest.mark.parametrize(("first", "then"), [(0, 2), (1, 0), (2, 2), (3, 0)])
def test_a_state_is_what_was_consumed_and_resumes_at_any_worker_count(first, then, consumed):
    with forked(Resumable(), 2, first) as loader, forked(Resumable(), 2, then if consumed else first) as resumed:
        batches = endlessly(loader)
        given = list(itertools.islice(batches, consumed))
        resumed.load_state_dict(loader.state_dict())
        rest = list(itertools.islice(batches, 18 - consumed))
        assert_equal(list(itertools.islice(endlessly(resumed), 18 - consumed)), rest)
    assert sorted(torch.cat(given + rest).tolist())[:22] == [*range(11), *range(100, 111)]


@pytest.mark.parametrize("step", [1, 4, 6, 7])
@pytest.mark.parametrize("dataset", [Resumable, lambda: From(lambda info: torch.rand(11)[info.id :: info.num_workers])])
def test_a_run_on_several_readers_resumes_exactly_with_other_workers(dataset, step):
    def run(workers, *callbacks, **options):
        trainer = trainer_for(Weight(), callbacks=callbacks)
        with forked(dataset(), 2, workers, seed=0) as loader:
            return finished(treadle.Job(trainer, loader, epochs=2, log_every=1), **options)

    run(2, stop_at(step), run_dir="run")
    assert_equal(run(3 if step == 7 else 2, run_dir="run"), run(2))


def test_a_peek_through_workers_consumes_nothing():
    with forked(Resumable(), num_workers=1) as loader:
        next(iter(loader))
        assert torch.stack(list(loader)).tolist() == list(range(11))


@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_hugging_face_stream_is_delivered_once_and_resumes(workers, shuffles):
    import datasets

    def loader():
        stream = datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=5) if shuffles else stream
        return forked(stream, 3, workers, batch_transform=lambda batch: batch["x"].tolist())

    with loader() as whole, loader() as resumed:
        batches = iter(whole)
        given = [next(batches) for _ in range(3)]
        resumed.load_state_dict(whole.state_dict())
        rest = list(batches)
        assert sorted(itertools.chain(*given, *rest)) == list(range(24))
        assert list(resumed) == rest
        assert list(resumed) == list(whole)
