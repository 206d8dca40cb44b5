import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

import treadle
from tests.helpers import assert_equal
from treadle import Loader
from treadle.data import Arrays

X = torch.arange(60.0).view(10, 2, 3)
FIELDS = [
    X,
    X.transpose(1, 2),
    X.bfloat16(),
    X[:, 0, 0] > 20,
    X.numpy(),
    X.numpy().astype(">f8"),
    np.asfortranarray(X.numpy()),
    np.arange(10, dtype=np.uint8)[::-1],
]


@pytest.mark.parametrize(
    "dataset",
    [
        Arrays(*FIELDS),
        Arrays(image=X, label=np.arange(10)),
        TensorDataset(*FIELDS[:4]),
        Subset(Subset(Arrays(*FIELDS), [9, -2, 3, 3, 0]), torch.tensor([4, 1, 0, 2])),
    ],
)
def test_whole_batches_equal_collated_examples_and_read_none(dataset, monkeypatch):
    expected = list(DataLoader(dataset, 3))
    for kind in (Arrays, TensorDataset):
        monkeypatch.setattr(kind, "__getitem__", lambda *_: pytest.fail("read one example"))
    batches = list(Loader(dataset, 3))
    assert_equal(batches, expected)
    assert type(batches[0]) is type(expected[0])


def test_a_memory_map_works():
    np.save("x.npy", X.numpy())
    assert torch.equal(next(iter(Loader(Arrays(np.load("x.npy", mmap_mode="r")), 4)))[0], X[:4])


def test_a_subclass_that_reads_differently_is_not_bypassed():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    class Batched(list):
        def __getitems__(self, indices):
            return [0] * len(indices)

    class Later(Batched):
        def __getitem__(self, index):
            return 7

    class Forwarding:
        def __getattr__(self, name):
            return getattr(Batched([1, 2]), name)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return 8

    datasets = Subset(Doubled(torch.arange(3)), [1, 2]), Batched([1, 2]), Later([1, 2]), Forwarding()
    assert [next(iter(Loader(each, 2))).tolist() for each in datasets] == [[2, 4], [0, 0], [7, 7], [8, 8]]


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[1:], lambda x: x.detach(), lambda x: x.numpy()])
@pytest.mark.parametrize("workers", [0, 1])
def test_what_is_kept_of_a_batch_never_changes(keep, workers):
    kept = [keep(batch[0]) for batch in Loader(Arrays(X), 2, num_workers=workers)]
    assert [part.tolist() for part in kept] == [keep(rows).tolist() for rows in X.split(2)]


def test_batches_are_aligned_copies():
    data = X.clone()
    for [batch] in Loader(Arrays(data.numpy()), 3):
        assert batch.data_ptr() % 64 == 0
        batch.zero_()
    assert torch.equal(data, X)


def test_tensors_that_are_edited_moved_or_swapped_are_followed():
    dataset = TensorDataset(torch.zeros(4))
    loader = Loader(dataset, 4)
    list(loader)
    dataset.tensors[0].share_memory_().add_(1)
    assert next(iter(loader))[0].tolist() == [1] * 4
    dataset.tensors = (torch.full((4,), 2),)
    assert next(iter(loader))[0].tolist() == [2] * 4


@pytest.mark.parametrize("loader", [Loader(Arrays(X), sampler=[10]), Loader(Subset(Arrays(X), [10]))])
def test_an_index_out_of_range_is_an_error(loader):
    with pytest.raises(treadle.DataError, match="do not fit 10 examples"):
        list(loader)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [((X, X[:3]), "10 rows and array 1 has 3"), (([1, 2],), "list"), ((np.array(["a"]),), "text"), ((), "position")],
)
def test_wrong_arrays_are_refused(arrays, message):
    with pytest.raises(treadle.ConfigError, match=message):
        Arrays(*arrays)


def test_a_subset_edited_between_epochs_is_followed():
    subset = Subset(Arrays(torch.arange(10)), [0, 1])
    loader = Loader(subset, 9)
    list(loader)
    subset.indices[:] = [7, 8, 9]
    assert next(iter(loader))[0].tolist() == [7, 8, 9]


def test_a_dataset_that_outgrows_the_copy_in_persistent_workers_is_followed():
    dataset = TensorDataset(torch.arange(2))
    with Loader(dataset, 4, num_workers=1, persistent_workers=True) as loader:
        list(loader)
        dataset.tensors = (torch.arange(4),)
        assert next(iter(loader))[0].tolist() == [0, 1, 2, 3]
