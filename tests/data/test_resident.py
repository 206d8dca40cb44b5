"""What a Loader sends to the device that its data is on. The meta device stands for it: reading from that raises."""

import itertools

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, StackDataset, Subset

import treadle
from tests.helpers import assert_equal, workers_alive
from treadle import Loader
from treadle.data import Arrays, Normalize, RandomCrop, RandomFlip
from treadle.data.fetching import resident
from treadle.data.loader import pipeline_of
from treadle.distributed.communicator import Share


class Uploads(TorchDispatchMode):
    """Keeps each tensor that is copied from the CPU to the device."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and args[0].is_cpu and result.is_meta:
            self.tensors.append(args[0])
        return result


def uploads_of(batches):
    with Uploads() as uploads:
        list(batches)
    return uploads.tensors


def on_device(size=10):
    return Arrays(torch.empty(size, 1, 6, 6, device="meta"), torch.empty(size, dtype=torch.int64, device="meta"))


def test_the_order_is_uploaded_once_an_epoch_as_rows_of_the_tensors():
    indices = [9, 2, 7, 4, 0, 3, 8]
    loader, plain = (Loader(Subset(data, indices), 2, True, seed=0) for data in (on_device(), torch.arange(10)))
    for _ in range(2):
        assert_equal(uploads_of(loader), [torch.cat(list(plain))])


def test_a_rank_that_resumes_uploads_only_the_rows_of_its_own_batches_to_come():
    plain = list(Loader(torch.arange(20), 3, True, seed=0))
    _, batches = pipeline_of(Loader(on_device(20), 3, True)).read(0, 0, 2, share=Share(1, 2))
    with Uploads() as uploads:
        assert [examples for _, examples in batches] == [0, 3, 0, 3, 0]
    assert_equal(uploads.tensors, [torch.cat([plain[3], plain[5]])])


def test_a_long_epoch_is_uploaded_in_pieces(monkeypatch):
    monkeypatch.setattr(resident, "_MOST_ROWS", 4)
    assert [rows.tolist() for rows in uploads_of(Loader(on_device(), 2))] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_an_endless_order_is_uploaded_a_batch_at_a_time():
    batches = itertools.islice(Loader(on_device(), 2, sampler=itertools.cycle([5, 6, 7])), 2)
    assert [rows.tolist() for rows in uploads_of(batches)] == [[5, 6], [7, 5]]


def test_an_index_out_of_range_is_an_error_at_its_own_batch_and_never_reaches_the_device():
    batches = iter(Loader(on_device(), 2, sampler=[0, 1, 2, 10]))
    with Uploads() as uploads:
        next(batches)
        with pytest.raises(treadle.DataError, match="indices from 2 to 10 do not fit 10 examples"):
            next(batches)
    assert [rows.tolist() for rows in uploads.tensors] == [[0, 1]]


def test_workers_and_pinning_are_left_out(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda _: pytest.fail("pinned"))
    loader = Loader(Arrays(on_device().arrays[0], torch.arange(10)), 5, num_workers=2, pin_memory=True)
    assert [(workers_alive(), x.is_meta, y.sum()) for x, y in loader] == [([], True, 10), ([], True, 35)]


def test_augmentations_draw_on_the_host_in_a_loader_and_on_the_device_in_a_model():
    augment = nn.Sequential(RandomCrop(6, 2), RandomFlip())
    draws = lambda batch: [torch.randint(5, (10,)), torch.randint(5, (10,)), torch.rand(10) < 0.5]  # noqa: E731
    [expected] = Loader(torch.arange(10), 10, seed=0, batch_transform=draws)
    assert_equal(uploads_of(Loader(on_device(), 10, seed=0, batch_transform=augment))[1:], expected)
    assert uploads_of(map(augment, [on_device().arrays[0]])) == []


@pytest.mark.slow
def test_augmentations_in_a_model_compile_to_one_graph():
    augment = nn.Sequential(RandomCrop(4, 1), RandomFlip(), Normalize(0.5, 0.25))
    assert torch.compile(augment, backend="eager", fullgraph=True)(torch.ones(2, 1, 6, 6)).shape == (2, 1, 4, 4)


@pytest.mark.parametrize("stack", [StackDataset, lambda x, y: StackDataset(x=x, y=y)])
@pytest.mark.parametrize("labels", [torch.arange(5), torch.arange(5.0).numpy(), list("abcde")])
def test_a_stack_of_tensors_gives_dataloaders_batches(stack, labels):
    dataset = stack(torch.randn(5, 3), labels)
    assert_equal(list(Loader(dataset, 2)), list(DataLoader(dataset, 2)))


@pytest.mark.slow
def test_no_copy_to_cuda_waits():
    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and args[0].device != result.device:
                copies.append((result.device.type, kwargs.get("non_blocking")))
            return result

    copies, augment = [], nn.Sequential(RandomFlip(), Normalize(0.5, 0.25))
    with FakeTensorMode(allow_non_fake_inputs=True):
        images = torch.empty(10, 1, 6, 6, dtype=torch.uint8, device="cuda")
        with Copies():
            batches = list(Loader(Arrays(images), 5, True, seed=0, batch_transform=augment))
    assert [x.device.type for [x] in batches] == ["cuda"] * 2
    assert copies == [("cuda", True)] * (1 + 2 * 3)  # the order, and each batch's draws, scale and shift
