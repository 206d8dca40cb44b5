"""A dataset that is changed between epochs, while workers hold a copy of it."""

import os
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

import treadle
from tests.helpers import METHODS, Hooks, Weight, on_purpose, trainer_for
from treadle import Loader
from treadle.data import Stream

pytestmark = [on_purpose("unshuffled"), pytest.mark.skipif("fork" not in METHODS, reason="its functions are local")]

KEPT = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


class Images(Dataset):
    def __init__(self):
        self.size = 8

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(self.size)


class FlowingImages(IterableDataset):
    size = 8

    def __iter__(self):
        return iter(torch.rand(2, self.size))


def sizes_under_a_callback(loader, *after_change):
    sizes = []

    def step(model, batch):
        sizes.append(batch.shape[1])
        return model(batch).mean()

    def grow(*_):
        loader.dataset.size += 8
        for action in after_change:
            action()

    trainer_for(Weight(), step=step, callbacks=[Hooks(on_validation=grow)]).fit(loader, epochs=3)
    return sizes


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_callback_changes_the_image_size_in_each_epoch(method):
    with Loader(Images(), 2, **KEPT | {"multiprocessing_context": method}) as loader:
        assert sizes_under_a_callback(loader) == [8, 16, 24]


@pytest.mark.parametrize(("kind", "dataset"), [(Loader, FlowingImages), (DataLoader, Images)])
def test_workers_that_cannot_be_replaced_get_a_warning(kind, dataset):
    with pytest.warns(treadle.TreadleWarning, match=r"stale-workers\] dataset\.size has changed.*set_epoch"):
        assert sizes_under_a_callback(kind(dataset(), 2, **KEPT)) == [8, 8, 8]


def test_closing_the_loader_is_a_remedy():
    with Loader(FlowingImages(), 2, **KEPT) as loader:
        assert sizes_under_a_callback(loader, loader.close) == [8, 16, 24]


def test_a_change_between_two_fits_on_a_stock_loader_gets_it_too():
    loader = DataLoader(Images(), 2, **KEPT)
    trainer_for(Weight()).fit(loader, epochs=2)
    loader.dataset.size = 16
    with pytest.warns(treadle.TreadleWarning, match="stale-workers"):
        trainer_for(Weight()).fit(loader, epochs=1)


class Holder:
    def __init__(self, held, read):
        self.held, self.read = held, read

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.read(self.held)


def with_class_setting():
    return type("Settings", (), {"size": 0})()


def set_item(key):
    return lambda dataset: dataset.held.__setitem__(key, 1)


@pytest.mark.parametrize(
    ("held", "read", "change"),
    [
        ([Images()], lambda held: held[0].size, lambda dataset: setattr(dataset.held[0], "size", 1)),
        (lambda: 0, lambda held: held(), lambda dataset: setattr(dataset, "held", lambda: 1)),
        (with_class_setting(), lambda held: held.size, lambda dataset: setattr(type(dataset.held), "size", 1)),
        (type(with_class_setting()), lambda held: held.size, lambda dataset: setattr(dataset.held, "size", 1)),
        ({"size": 0}, lambda held: held["size"], set_item("size")),
        (dict.fromkeys(range(999), 0), lambda held: held.get("new", 0), set_item("new")),
        ([0] * 50_000, lambda held: held[777], set_item(777)),
        (np.zeros(50_000), lambda held: held[777], set_item(777)),
        (torch.zeros(50_000), lambda held: held[777], set_item(777)),
        (torch.zeros(600, 600).T, lambda held: held[0, 0], lambda dataset: dataset.held.add_(1)),
        ([], len, lambda dataset: dataset.held.append({})),
        (set(), len, lambda dataset: dataset.held.add(0)),
    ],
)
def test_a_change_is_seen_wherever_it_is(held, read, change, capsys):
    dataset = Holder(held, read)
    with Loader(Subset(ConcatDataset([dataset]), [0]), None, **KEPT) as loader:
        assert list(loader) != [1]
        change(dataset)
        assert list(loader) == [1]
    assert "dataset.dataset.datasets[0].held" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        lambda function: Loader([0], None, collate_fn=function, **KEPT),
        lambda function: Loader([0], None, batch_transform=function, **KEPT),
        lambda function: Loader(Stream([0], lambda _: [0], transform=function), None, **KEPT),
    ],
)
def test_a_change_to_one_of_the_loaders_functions_is_seen(make):
    with make(lambda _: size) as loader:
        for size in (8, 16):
            assert list(loader) == [size]


class CFG:
    size = 0


config = types.ModuleType("config")
config.size = config.unread = 0


@pytest.mark.parametrize("holder", [CFG, config])
def test_a_setting_in_a_class_or_a_module_is_followed(holder, monkeypatch, capsys):
    with Loader([0], None, collate_fn=lambda _: CFG.size + config.size, **KEPT) as loader:
        assert list(loader) == [0]
        monkeypatch.setattr(config, "unread", 1)
        assert list(loader) == [0]
        assert not capsys.readouterr().err
        monkeypatch.setattr(holder, "size", 8)
        assert list(loader) == [8]
    assert f"{holder.__name__}.size has changed" in capsys.readouterr().err


SIZE, SETTINGS = 0, {"size": 0}


def sizes_from_settings():
    return [SETTINGS["size"] for _ in range(1)]


class Configured(Images):
    _size = 0

    def __getitem__(self, index):
        return torch.tensor(0.0 + SIZE + sizes_from_settings()[0] + self._size)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setitem(globals(), "SIZE", 1),
        lambda patch: patch.setitem(SETTINGS, "size", 1),
        lambda patch: patch.setattr(Configured, "_size", 1),
    ],
)
def test_a_change_to_a_global_that_the_dataset_reads_is_seen(change, monkeypatch):
    with Loader(Configured(), None, **KEPT) as loader:
        assert list(loader) == [0, 0]
        change(monkeypatch)
        assert list(loader) == [1, 1]


def test_so_is_a_new_default_dtype():
    with Loader(Configured(), None, **KEPT) as loader:
        list(loader)
        torch.set_default_dtype(torch.float64)
        try:
            assert {example.dtype for example in loader} == {torch.float64}
        finally:
            torch.set_default_dtype(torch.float32)


class Scheduled:
    """Changes only in ways that reach its workers."""

    def __init__(self):
        self.shared, self.rng, self.missing = torch.zeros(()).share_memory_(), random.Random(), float("nan")

    def set_epoch(self, epoch):
        self.size, self.order, self.transform = 8 * (epoch // 2), random.sample(range(99), 99), Images()

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return self.size, self.shared.item(), os.getpid()


class FlowingScheduled(Scheduled, IterableDataset):
    def __iter__(self):
        yield self[0]


@pytest.mark.parametrize("kind", [Scheduled, FlowingScheduled])
@pytest.mark.parametrize("who_else", ["nobody", "the user", "another loader"])
def test_set_epoch_and_shared_memory_keep_the_workers(kind, who_else):
    dataset, examples = kind(), []
    with Loader(dataset, None, **KEPT) as loader:
        for epoch in range(4):
            dataset.shared.fill_(epoch)
            dataset.rng.random()
            if who_else == "the user":
                dataset.set_epoch(epoch)
            elif who_else == "another loader":
                list(Loader(dataset))
            examples += loader
    process = examples[0][2]
    assert examples == [[0, 0, process], [0, 1, process], [8, 2, process], [8, 3, process]]


@pytest.mark.parametrize("kind", [Loader, DataLoader])
def test_a_hugging_face_stream_gets_no_warning(kind):
    import datasets

    stream = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2).shuffle(seed=0).map(dict)
    steps = Hooks(on_validation=lambda _, record: stream.set_epoch(record["epoch"]))
    trainer = trainer_for(Weight(), step=lambda model, batch: model(batch["x"].float()).mean(), callbacks=[steps])
    assert trainer.fit(kind(stream, 4, **KEPT), epochs=3)["step"] == [2, 4, 6]
