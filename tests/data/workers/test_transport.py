"""Batches on their way from workers: they arrive as they were made, and stay so."""

import collections
import dataclasses
import gc
import mmap
import os
import queue
import random
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import default_collate

import treadle
from tests.data.toy_datasets import Large
from tests.helpers import METHODS, assert_equal
from treadle import Loader
from treadle.data import Ragged

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Custom:
    values: torch.Tensor
    names: list


class Image(torch.Tensor):
    pass


def slots():
    """The address range of each slot in this process, by its inode."""
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:treadle" in line]
    return {line[4]: range(*(int(edge, 16) for edge in line[0].split("-"))) for line in lines}


def slot_of(tensor):
    return next((inode for inode, addresses in slots().items() if tensor.data_ptr() in addresses), None)


def holds(images, first):
    return bool((images == torch.arange(first, first + len(images)).view(-1, 1, 1)).all())


def through_a_worker(make):
    return next(iter(Loader([0], collate_fn=lambda _: make(), num_workers=1, multiprocessing_context="fork")))


@pytest.fixture(autouse=True)
def _without_earlier_loaders():
    gc.collect()


@pytest.mark.parametrize("method", METHODS)
def test_large_batches_are_read_in_place_from_a_few_slots(method):
    used = set()
    with Loader(Large(), 4, num_workers=2, multiprocessing_context=method) as loader:
        for images, labels in loader:
            assert holds(images, labels[0])
            used.add(slot_of(images))
    assert None not in used
    assert len(used) <= 8


@pytest.mark.parametrize("side", [3, 200])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, 1:],
        lambda x: x[::2],
        lambda x: x[:1].expand(5, -1),
        lambda x: x[0, 1],
        lambda x: x[:0],
        lambda x: x > 0,
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.uint8)[1:],
        lambda x: torch.complex(x, x).conj(),
        lambda x: x.requires_grad_(),
        lambda x: x.as_subclass(Image),
        lambda x: x.expand(2, 3, -1, -1).contiguous(memory_format=torch.channels_last),
    ],
)
def test_a_tensor_arrives_with_its_values_type_strides_and_alignment(make, side):
    expected = make(torch.randn(side, side))
    arrived = through_a_worker(lambda: expected)
    assert_equal(arrived, expected)
    assert (type(arrived), arrived.requires_grad) == (type(expected), expected.requires_grad)
    if expected.numel():
        assert (arrived.stride(), arrived.data_ptr() % 64) == (expected.stride(), expected.data_ptr() % 64)


def test_any_structure_arrives():
    large, array = torch.randn(300, 300), np.asfortranarray(np.random.rand(200, 200))
    made = {
        "twice": Pair(large, large),
        "custom": Custom(large[:, 5], ["a", None, b"b"]),
        "array": array,
        "sparse": torch.eye(3).to_sparse(),
        "text": "x" * 500_000,
    }
    batch = through_a_worker(lambda: made)
    assert batch["twice"].left is batch["twice"].right
    assert torch.equal(batch["twice"].left, large)
    assert_equal(vars(batch["custom"]), vars(made["custom"]))
    assert np.array_equal(batch["array"], array)
    assert batch["array"].flags.writeable
    assert torch.equal(batch["sparse"].to_dense(), torch.eye(3))
    assert batch["text"] == made["text"]


@pytest.mark.parametrize(
    "examples",
    [
        [torch.ones(200, 200, dtype=torch.int32), torch.full((200, 200), 0.5)],
        [torch.rand(200, 200, 3).permute(2, 0, 1)] * 2,
        [torch.rand(2, 3, 100, 100).contiguous(memory_format=torch.channels_last)] * 2,
        [np.random.rand(200, 200)] * 2,
        [[torch.rand(200, 200) for _ in range(7)]] * 2,
    ],
)
def test_stacking_into_a_slot_gives_what_stacking_gives(examples):
    expected, batch = default_collate(examples), next(iter(Loader(examples, 2, num_workers=1)))
    assert_equal(batch, expected)
    assert batch[0].stride() == expected[0].stride()


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1], lambda x: x.numpy()[1:], lambda x: x.untyped_storage()])
@pytest.mark.parametrize("persistent", [False, True])
def test_whatever_is_kept_never_changes(keep, persistent):
    def values(kept):
        return torch.empty(0).set_(kept) if isinstance(kept, torch.UntypedStorage) else torch.as_tensor(kept)

    kept = []
    with Loader(Large(), 4, shuffle=True, num_workers=2, persistent_workers=persistent) as loader:
        for _ in range(3):
            for images, _ in loader:
                if random.random() < 0.4:
                    kept.append((keep(images), values(keep(images)).clone()))
                if random.random() < 0.1 and kept:
                    assert_equal(*map(values, kept.pop(random.randrange(len(kept)))))
    assert len(kept) > 20
    for pair in kept:
        assert_equal(*map(values, pair))


def test_a_batch_that_the_worker_remembers_is_not_the_consumers():
    remembered = []

    def spoil_the_last(batch):
        total = sum(float(images.sum()) for images in remembered)
        for images in remembered:
            images.zero_()
        remembered[:] = batch[:1]
        return batch[0], total

    options = {"batch_transform": spoil_the_last, "num_workers": 1, "multiprocessing_context": "fork"}
    last, kept = 0, []
    for number, (images, total) in enumerate(Loader(Large(), 4, **options)):
        assert total == pytest.approx(last)
        last = float(images.sum())
        kept.append((images.neg_(), number))
    assert all(holds(-images, 4 * number) for images, number in kept)


def test_a_batch_that_another_loaders_workers_inherited_does_not_change():
    box = queue.SimpleQueue()  # which a loader cannot look into, so that it keeps its workers when the batch is let go

    class Inherited:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            box.put(images := box.get_nowait())
            return images

    with Loader(Large(), 4, num_workers=1) as loader:
        batches = iter(loader)
        box.put(next(batches)[0])
        with Loader(Inherited(), None, num_workers=1, persistent_workers=True, multiprocessing_context="fork") as other:
            list(other)
            box.get_nowait()
            collections.deque(batches, 0)
            assert holds(next(iter(other)), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("persistent", "keeps"), [(False, False), (True, False), (False, True)])
def test_memory_and_descriptors_stay_bounded_over_100_epochs_of_changing_shapes(persistent, keeps):
    class Varying:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return {"fixed": torch.full((40_000,), index), "varying": torch.full((random.randrange(30_000),), index)}

    descriptors, kept, counts = psutil.Process().num_fds(), [], []
    options = {"collate_fn": Ragged("varying"), "persistent_workers": persistent, "multiprocessing_context": "fork"}
    with Loader(Varying(), 2, num_workers=2, **options) as loader:
        for _ in range(100):
            for number, batch in enumerate(loader):
                assert batch["fixed"][:, -1].tolist() == [2 * number, 2 * number + 1]
                assert all((part == 2 * number + k).all() for k, part in enumerate(batch["varying"]))
            kept += [batch] * keeps
            counts.append((len(slots()), sum(map(len, slots().values())), psutil.Process().num_fds() - descriptors))
    most = 40 if keeps else 20
    assert all(count <= most and size < most * 2**20 and files <= 2 * most + 12 for count, size, files in counts)
    del batch, kept
    assert not slots()
    assert psutil.Process().num_fds() <= descriptors + 2  # multiprocessing's own heap


def refuse_large_files(_):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


@pytest.mark.parametrize("method", METHODS)
def test_batches_too_large_for_shared_memory_take_the_pipe(method, capsys):
    loader = Loader(Large(), 16, num_workers=1, worker_init_fn=refuse_large_files, multiprocessing_context=method)
    assert [holds(images, labels[0]) and images.data_ptr() % 64 == 0 for images, labels in loader] == [True] * 10
    assert capsys.readouterr().err.count("slower path, through a pipe. 2,097,152 bytes") == 1


def test_slots_keep_within_the_limit_on_open_files():
    import resource

    limits, examples = (
        resource.getrlimit(resource.RLIMIT_NOFILE),
        [[torch.full((80_000,), float(k))] * 4 for k in range(90)],
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        assert [int(batch[3][0, -1]) for batch in Loader(examples, num_workers=4, prefetch_factor=8)] == list(range(90))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_system_without_linuxs_calls_shares_a_temporary_file(monkeypatch, capsys):
    for module, name in ((os, "memfd_create"), (os, "posix_fallocate"), (mmap, "MAP_POPULATE")):
        monkeypatch.delattr(module, name)
    loader = Loader(Large(), 4, num_workers=2, multiprocessing_context="fork")
    assert sum(holds(images, labels[0]) for images, labels in loader) == 40
    assert not capsys.readouterr().err


def test_a_system_that_cannot_pass_memory_uses_the_pipe(monkeypatch):
    monkeypatch.setattr("treadle.data.workers.slots._CAN_SHARE", False)
    loader = Loader(Large(), 4, num_workers=2, multiprocessing_context="fork")
    assert sum(holds(images, labels[0]) and not slot_of(images) for images, labels in loader) == 40


def test_a_default_timeout_for_sockets_does_no_harm():
    socket.setdefaulttimeout(1e-6)
    try:
        assert len(list(Loader(Large(), 4, num_workers=1))) == 40
    finally:
        socket.setdefaulttimeout(None)


def test_a_part_that_cannot_be_sent_back_is_named():
    with pytest.raises(treadle.DataError, match=r"cannot send back batch\['b'\]\.names\[0\] \(.*lambda"):
        through_a_worker(lambda: {"a": 1, "b": Custom(default_collate([torch.ones(99_999)]), [lambda: 0])})
