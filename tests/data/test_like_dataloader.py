"""What programs do with a DataLoader besides iterating over it, each compared with the real one."""

import copy
import inspect
import pickle
import random
import subprocess
import sys
import typing

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import treadle
from tests.data.toy_datasets import Counting, Draws, numbered
from tests.helpers import METHODS, assert_equal, trainer_for, workers_alive
from treadle import Loader
from treadle.core.seeds import RngStream, derive
from treadle.data import Arrays, Ragged, Stream

needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="its functions are local")
FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


def pickled(loader):
    return pickle.loads(pickle.dumps(loader))


@pytest.mark.parametrize("duplicate", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "dataset", [Draws(), Arrays(torch.arange(8)), Counting(), Stream([("a", 5), ("b", 4)], numbered, shuffle=True)]
)
def test_a_copy_made_in_mid_epoch_goes_on_by_itself(dataset, workers, duplicate):
    expected = Loader(dataset, 2, seed=0)
    first, second = list(expected), list(expected)
    with Loader(dataset, 2, seed=0, num_workers=workers, persistent_workers=True) as loader:
        batches = iter(loader)
        taken = next(batches)
        state = loader.state_dict()
        with duplicate(loader) as clone:
            assert clone.state_dict() == state
            assert (clone.dataset is dataset) == (duplicate is copy.copy)
            assert_equal(list(clone), second)
        assert loader.state_dict() == state
        assert_equal([taken, *batches], first)
    assert not workers_alive()


def test_it_is_generic_in_its_examples():
    class Numbers(Loader[int]):
        pass

    assert typing.get_args(Loader[int]) == typing.get_args(DataLoader[int])
    assert_equal(list(pickled(Loader[int]([1, 2, 3]))), list(Numbers([1, 2, 3])))


def test_it_has_dataloaders_attributes():
    options = {"in_order": False, "pin_memory_device": "cuda"}
    theirs, ours = DataLoader([1], **options), Loader([1], **options)
    names = [name for name in dir(theirs) if not name.startswith("_") and not inspect.ismethod(getattr(theirs, name))]
    differing = {name for name in names if getattr(ours, name) != getattr(theirs, name)}
    assert differing == {"sampler", "batch_sampler", "prefetch_factor"}  # as the table of differences says
    with pytest.raises(AttributeError, match="new Loader with that collate_fn"):
        ours.collate_fn = len


class Floats:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.rand(2), torch.tensor(0.1)


@pytest.mark.parametrize("method", METHODS)
def test_workers_have_the_default_dtype(method):
    torch.set_default_dtype(torch.float64)
    try:
        batches = list(Loader(Floats(), seed=0, num_workers=1, multiprocessing_context=method))
        assert_equal(batches, list(Loader(Floats(), seed=0)))
    finally:
        torch.set_default_dtype(torch.float32)
    assert batches[0][1].item() == 0.1


class InitialSeeds:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.initial_seed(), torch.rand(())


@pytest.mark.parametrize("workers", [0, 1])
def test_the_initial_seed_can_be_a_field_and_the_draws_are_those_of_the_whole_key(workers):
    for number, (seed, draw) in enumerate(Loader(InitialSeeds(), seed=7, num_workers=workers)):
        key = derive(7, RngStream.LOAD, 0, number)[0]
        assert seed.item() == key % 2**63
        assert draw == torch.rand((), generator=torch.Generator().manual_seed(key))


@needs_fork
@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_worker_init_fn_sees_one_seed(kind):
    seen = []

    def note_seeds(_):
        seen.extend([get_worker_info().seed, torch.initial_seed()])

    first, second = kind(range(2), collate_fn=lambda _: seen, worker_init_fn=note_seeds, **FORKED)
    assert first[0] == first[1] == second[0] - 1 == second[1] - 1


@needs_fork
def test_worker_init_fn_draws_what_stored_runs_drew():
    seen = []

    def draw(_):
        seen.extend([get_worker_info().seed, torch.rand(()).item(), random.random()])

    for worker, drawn in enumerate(Loader(range(2), collate_fn=lambda _: seen, worker_init_fn=draw, seed=7, **FORKED)):
        for_torch, for_python, _ = derive(7, RngStream.WORKER, 0, worker)
        assert drawn == [
            derive(7, RngStream.WORKER, 0)[0] // 4 + worker,
            torch.rand((), generator=torch.Generator().manual_seed(for_torch)).item(),
            random.Random(for_python).random(),
        ]


class OnlyBatches:
    def __len__(self):
        return 5

    def __getitems__(self, indices):
        return [10 * index for index in indices]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [OnlyBatches(), Subset(OnlyBatches(), [4, 0, 1])])
def test_a_dataset_may_have_only_getitems(dataset, workers):
    assert_equal(list(Loader(dataset, 2, num_workers=workers)), list(DataLoader(dataset, 2)))
    with pytest.raises(treadle.ConfigError, match="only __getitems__"):
        Loader(OnlyBatches(), None)


@pytest.mark.parametrize("workers", [0, 2])
def test_shuffle_turns_on_a_datapipes_shuffler(workers):
    def epochs(kind, **options):
        loader = kind(IterableWrapper(range(30)).shuffle().set_shuffle(False).sharding_filter(), None, True, **options)
        return list(loader), list(loader)

    ours = epochs(Loader, seed=0, num_workers=workers)
    for first, second in (ours, epochs(DataLoader)):
        assert sorted(first) == sorted(second) == list(range(30))
        assert sorted(first) != first != second
    assert ours == epochs(Loader, seed=0)


def test_a_datapipe_without_a_shuffler_gets_one():
    with pytest.warns(UserWarning, match="Adding one"):
        rows = list(Loader(IterableWrapper(range(30)), None, shuffle=True, seed=0))
    assert rows != sorted(rows) == list(range(30))


@needs_fork
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("workers", [{}, FORKED, {"num_workers": "auto"}])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
class TestNestedTensors:
    ROWS = tuple(torch.full((size, 2), float(size)) for size in (1, 3, 2, 4))

    def test_they_can_be_batches(self, layout, workers):
        def nest(rows):
            return torch.nested.nested_tensor(rows, layout=layout)

        loader = Loader(list(self.ROWS), 2, collate_fn=nest, **workers)
        assert_equal([row for batch in loader for row in batch.unbind()], list(self.ROWS))

    def test_they_can_be_trained_on_without_batching(self, layout, workers):
        batches = [torch.nested.nested_tensor(list(self.ROWS[k:]), layout=layout) for k in (0, 1)]
        trainer = trainer_for(torch.nn.Linear(2, 1), step=lambda model, x: model(torch.cat(x.unbind())).mean())
        assert trainer.fit(Loader(batches, None, **workers), epochs=1)["step"][-1] == 2

    def test_a_model_can_take_them(self, layout, workers):
        class Pooling(torch.nn.Linear):
            def forward(self, x):
                return super().forward(torch.stack([row.mean(0) for row in x.unbind()]))

        def nest(rows):
            return torch.nested.nested_tensor(rows, layout=layout), torch.arange(2)

        model = Pooling(2, 2)
        trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss())
        loader = Loader(list(self.ROWS), 2, collate_fn=nest, **workers)
        trainer.fit(loader, epochs=1)
        assert_equal(trainer.predict(loader), torch.cat([model(x) for x, _ in loader]).detach())

    def test_one_can_be_the_dataset(self, layout, workers):
        dataset = TensorDataset(torch.nested.nested_tensor(list(self.ROWS), layout=layout))
        assert_equal(list(Loader(dataset, **workers)), list(DataLoader(dataset)))

    def test_as_examples_they_need_a_collate_fn(self, layout, workers):
        dataset = [{"x": torch.nested.nested_tensor(list(self.ROWS), layout=layout)}] * 2
        with pytest.raises(RuntimeError, match="collate_fn"):
            list(DataLoader(dataset, 2))
        with pytest.raises(treadle.DataError, match=r'(?s)field "x".*nested.*Ragged\("x"\)'):
            list(Loader(dataset, 2, **workers))
        (batch,) = Loader(dataset, 2, collate_fn=Ragged("x"), **workers)
        assert_equal(list(batch["x"][1].unbind()), list(self.ROWS))


@pytest.mark.slow
def test_a_user_of_accelerate_is_told_once_that_it_is_not_prepared():
    script = """
import accelerate, treadle
list(treadle.Loader(range(4)))
loader = accelerate.Accelerator(cpu=True).prepare(treadle.Loader(range(4)))
print(len([*loader, *loader]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "8"
    assert done.stderr.count("Give prepare() a DataLoader") == 1
