"""What datasets hold: generators, connections, long lists."""

import contextlib
import functools
import io
import logging
import sqlite3
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset

import treadle
from tests.data.toy_datasets import Counting, Database, Draws, Private
from tests.helpers import METHODS
from treadle import Loader
from treadle.data import Compact, per_worker

forks = pytest.mark.skipif("fork" not in METHODS, reason="needs fork")


class Holding(list):
    def __init__(self, held):
        super().__init__([1])
        self.held = held


def forked(dataset):
    return list(Loader(dataset, None, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("method", METHODS)
def test_a_generator_on_the_dataset_is_seeded_like_the_global_ones(method):
    def two_epochs(dataset, **options):
        with Loader(dataset, 2, seed=1, **options) as loader:
            return torch.cat([*loader, *loader])

    alone = two_epochs(dataset := Private())
    assert len(alone.unique()) == 64
    assert torch.equal(dataset[0], Private()[0])  # and is put back
    assert torch.equal(
        two_epochs(dataset, num_workers=2, persistent_workers=True, multiprocessing_context=method), alone
    )


@forks
def test_generators_are_found_in_closures_and_in_each_of_many_parts():
    rng = np.random.default_rng(0)
    options = {"batch_transform": lambda batch: batch + rng.integers(2**40), "multiprocessing_context": "fork"}
    dataset = ConcatDataset([Private() for _ in range(70)])
    assert torch.equal(*(torch.cat(list(Loader(dataset, 8, seed=0, num_workers=n, **options))) for n in (0, 2)))


@pytest.mark.slow
@forks
def test_a_generator_that_is_made_on_first_use_or_stands_behind_many_objects_is_seeded_too():
    class Lazy:
        rng = None

        def __call__(self, rows):
            self.rng = self.rng or np.random.default_rng(3)
            return int(self.rng.integers(2**40))

    def draws(workers):
        dataset = Holding([Private() for _ in range(10)] + [Draws() for _ in range(30_000)])
        loader = Loader(
            dataset, sampler=[0] * 4, collate_fn=Lazy(), seed=0, num_workers=workers, multiprocessing_context="fork"
        )
        return [*loader, *loader]

    assert draws(0) == draws(2)
    assert len(set(draws(2))) == 8
    with pytest.warns(treadle.TreadleWarning, match=r"private-generator\] collate_fn\.rng is made on first use"):
        list(Loader(Counting(), collate_fn=Lazy()))


@pytest.mark.parametrize("method", METHODS)
def test_per_worker_gives_each_process_a_connection_of_its_own(method):
    with contextlib.closing(sqlite3.connect("numbers.db")) as connection, connection:
        connection.execute("create table numbers (number, square)")
        connection.executemany("insert into numbers values (?, ?)", [(k, k * k) for k in range(12)])
    dataset = Database("numbers.db")
    here = list(Loader(dataset, None, seed=0))  # so the parent has one open too
    rows = list(Loader(dataset, None, seed=0, num_workers=2, multiprocessing_context=method))
    squares, openers, connections, readers, draws = zip(*rows, strict=True)
    assert squares == tuple(k * k for k in range(12))
    assert openers == readers
    assert len(set(connections)) == len(set(readers)) == 2
    assert list(draws) == [row[-1] for row in here]
    opened = dataset.connection()
    dataset.connection.close()
    with pytest.raises(sqlite3.ProgrammingError):
        opened.execute("select 1")


def test_per_worker_refuses_a_connection_in_place_of_a_function():
    with contextlib.closing(sqlite3.connect(":memory:")) as opened, pytest.raises(treadle.ConfigError, match="partial"):
        per_worker(opened)


@forks
@pytest.mark.parametrize(
    "opener",
    [functools.partial(open, __file__), lambda: sqlite3.connect("x.db"), lambda: zipfile.ZipFile("x.zip", "w")],
)
def test_an_open_handle_is_warned_of_until_it_is_closed(opener):
    dataset = Holding(SimpleNamespace(source=opener()))
    list(Loader(dataset))
    with pytest.warns(treadle.TreadleWarning, match=r"open-handle\] dataset\.held\.source.*per_worker"):
        forked(dataset)
    dataset.held.source.close()
    assert forked(dataset) == [1]


@forks
def test_what_is_safe_to_share_gets_no_warning():
    np.save("x.npy", np.ones(3))
    with contextlib.closing(logging.FileHandler("log")) as handler:
        held = [handler, logging.getLogger(), io.BytesIO(), sys.__stdout__, np.load("x.npy", mmap_mode="r"), np.random]
        assert forked(Holding(held)) == [1]


def test_compact_is_a_sequence():
    items = ["é\udc80", (Path("a"), 3), None, {"k": [1.5]}]
    compact = Compact(iter(items))
    assert (list(compact), compact[-1], compact[1:3], compact[np.int64(0)]) == (items, items[-1], items[1:3], items[0])
    for index in (4, -5):
        with pytest.raises(IndexError):
            compact[index]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="measures forked workers")
def test_workers_do_not_come_to_copy_a_compact_list_of_500_000_paths(capsys):
    def growth(paths):
        def private(_):
            return psutil.Process().memory_full_info().uss / 2**20

        sizes = list(Loader(paths, 2000, True, num_workers=2, collate_fn=private, multiprocessing_context="fork"))
        return max(sizes) - max(sizes[:2])

    paths = [f"/data/images/class-{k % 1000:04d}/image-{k:09d}.jpeg" for k in range(500_000)]
    assert growth(paths) > 25
    assert "dataset is a long list" in capsys.readouterr().err
    assert growth(Compact(paths)) < 8
    assert not capsys.readouterr().err
