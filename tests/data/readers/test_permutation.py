"""Shuffling more examples than there is memory for indices."""

import itertools
import tracemalloc
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import Subset

import treadle
from tests.helpers import Weight, stop_at, trainer_for
from treadle import Loader
from treadle.data.readers import order
from treadle.data.readers.permutation import KeyedPermutation

WINDOWS = 9_000_000_000


def first(loader, count=1):
    return [batch.tolist() for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000, 10_001])
def test_every_row_comes_once(size):
    assert sorted(KeyedPermutation.of(size, 0, 0)) == list(range(size))


@pytest.mark.parametrize("size", [2**31 + 1, WINDOWS, 2**63 - 1])
def test_rows_are_spread_evenly_and_tell_nothing_of_the_next_or_of_another_epoch(size):
    rows, later = (KeyedPermutation.of(size, 0, epoch)[-20_000:].rows() for epoch in (0, 1))
    assert len(set(rows.tolist())) == 20_000
    tenths, later_tenths = ((each / size * 10).astype(int) for each in (rows, later))
    for pairs in (10 * tenths[:-1] + tenths[1:], 10 * tenths + later_tenths, rows % 100):
        counts = np.bincount(pairs)
        assert len(counts) == 100
        assert ((counts - 200) ** 2 / 200).sum() < 150  # chi-squared with 99 degrees of freedom, at 0.1%


def test_the_order_is_that_of_stored_runs():
    assert first(Loader(range(WINDOWS), 3, shuffle=True, seed=0)) == [[3088220631, 6913009809, 8410272986]]


def test_it_takes_no_memory_and_any_position_is_a_seek():
    tracemalloc.start()
    try:
        loader = Loader(range(WINDOWS + 1), 4, shuffle=True, seed=0)
        batches = first(loader, 3)
        state = loader.state_dict()
        loader.load_state_dict(state | {"batch": 2})
        assert first(loader) == batches[2:]
        loader.load_state_dict(state | {"batch": WINDOWS // 4 - 1})
        assert [len(batch) for batch in loader] == [4, 1]
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert first(Loader(range(WINDOWS + 1), 4, shuffle=True, seed=0, num_workers=1), 3) == batches
    assert list(itertools.islice(Loader(range(WINDOWS + 1), None, shuffle=True, seed=0), 4)) == batches[0]


def test_the_limit_is_two_to_the_31():
    assert ["keyed" in Loader(range(2**31 + more), shuffle=True).state_dict() for more in (0, 1)] == [False, True]


def seen_by_fit(loader, *pauses, **options):
    seen = []

    def step(model, batch):
        seen.extend(batch.tolist())
        return model(batch / WINDOWS).mean()

    for pause in pauses:
        trainer_for(Weight(), step=step, callbacks=[stop_at(pause)]).fit(loader, steps=6, run_dir="run", **options)
    return seen


def test_fit_follows_it_and_resumes():
    loader = Loader(Subset(range(WINDOWS), range(5, WINDOWS)), 2, shuffle=True, seed=0)
    assert seen_by_fit(loader, 2, None) == [5 + row for row in KeyedPermutation.of(WINDOWS - 5, 0, 0)[:12]]


def test_a_position_in_a_listed_shuffle_stays_in_it(monkeypatch, capsys):
    def loader():
        return Loader(range(100), 2, shuffle=True, seed=0)

    listed = loader()
    start, state = first(listed, 2), listed.state_dict()
    expected = first(loader(), 6)
    seen = seen_by_fit(loader(), 2)
    monkeypatch.setattr(order, "MOST_LISTED", 10)
    assert first(loader(), 6) != expected
    assert seen + seen_by_fit(loader(), 4, None) == list(itertools.chain(*expected))
    for _ in range(2):
        resumed = loader()
        resumed.load_state_dict(state)
        start, state = start + first(resumed, 2), resumed.state_dict()
    assert start == expected

    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=799))
    resumed.load_state_dict(state)
    assert "keyed" in resumed.state_dict()
    assert "continues in another order" in capsys.readouterr().err


class Windows(torch.utils.data.Dataset):
    def __len__(self):
        return WINDOWS

    def __getitem__(self, index):
        x = torch.randn(4, generator=torch.Generator().manual_seed(index))
        return x, int(x.sum() > 0)


def job_on(train, valid):
    model, windows = torch.nn.Linear(4, 2), Windows()
    trainer = treadle.Trainer(model, torch.optim.Adam(model.parameters(), 0.05), torch.nn.CrossEntropyLoss())
    loaders = Loader(Subset(windows, train), 16, shuffle=True), Loader(Subset(windows, valid), 16)
    return treadle.Job(trainer, *loaders, steps=200, validate_every=100)


@pytest.mark.slow
def test_check_passes_it():
    assert not treadle.check(job_on(range(WINDOWS - 64), range(WINDOWS - 64, WINDOWS))).findings


@pytest.mark.parametrize(
    ("train", "valid", "shared"),
    [
        (range(WINDOWS - 10), range(WINDOWS - 64, WINDOWS), "54"),
        (range(0, WINDOWS, 2), range(3, WINDOWS, 3), "1,499,999,999"),
    ],
)
def test_shared_rows_are_counted_without_listing_them(train, valid, shared):
    with pytest.raises(treadle.TreadleWarning, match=rf"leak\] {shared} of"):
        job_on(train, valid).fit()
