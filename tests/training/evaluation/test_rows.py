"""Batches and outputs whose first dimension is not the examples."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset

import treadle
from tests.helpers import Weight, trainer_for
from treadle import Loader
from treadle.core.batch import count_examples

SEQUENCES = [torch.full((7,), value) for value in (0.0, 0, 0, 0, 10)]  # whose mean is 2


def time_first(examples):
    return torch.stack(examples, 1)


class Flowing(IterableDataset):
    def __iter__(self):
        return iter(SEQUENCES)


class Uneven:
    """A batch sampler with no length, which gives other sizes in each epoch."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        cut = 1 + self.epoch % 4
        yield from (range(cut), range(cut, 5))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_sampler": [[0, 1, 2, 3], [4]]},
        {"batch_sampler": Uneven()},
        {"batch_sampler": Uneven(), "num_workers": 1},
        {"batch_sampler": Uneven(), "num_workers": 1, "persistent_workers": True},
        {"batch_size": 4, "num_workers": 1, "in_order": False},
        {"batch_size": 4, "dataset": Flowing()},
    ],
)
def test_a_data_loader_knows_the_examples_in_a_time_first_batch(options):
    loader = DataLoader(**{"dataset": SEQUENCES} | options, collate_fn=time_first)
    assert sum(batch.shape[1] for batch in loader) == 5
    model = Weight(1)
    history = trainer_for(model, accumulate=2).fit(loader, epochs=3)
    assert (history["train_loss"], model.w.item()) == (pytest.approx([2, -2, -6]), pytest.approx(-5))
    assert sum(batch.shape[1] for batch in loader) == 5


def worker_seed(_):
    return torch.tensor([torch.utils.data.get_worker_info().seed % 1000.0])


def test_persistent_workers_stay_the_loaders_own():
    loader = DataLoader(SEQUENCES, batch_sampler=[[0]], collate_fn=worker_seed, num_workers=1, persistent_workers=True)
    assert trainer_for(Weight(1)).evaluate(loader)["loss"] == next(iter(loader)).item()


class Graphs:
    num_graphs = 3

    def __init__(self):
        self.x = torch.zeros(11, 2)


@pytest.mark.parametrize(
    "batch",
    [
        Graphs(),
        {"graphs": Graphs()},
        (pack_sequence(SEQUENCES[:3]), torch.zeros(21)),
        tuple(zip(*[(torch.zeros(1, 4, 4), {"boxes": torch.zeros(5, 4)})] * 3, strict=True)),
    ],
)
def test_a_ready_made_batch_may_state_its_examples(batch):
    assert count_examples(batch) == 3


class Apply(Weight):
    def __init__(self, function):
        super().__init__(1)
        self.function = function

    def forward(self, x):
        return self.function(x)


SQUARE = list(torch.arange(18.0).view(6, 3))


@pytest.mark.parametrize(
    ("function", "loader"),
    [
        (torch.clone, Loader(SQUARE, 3, collate_fn=time_first)),
        (torch.clone, DataLoader(SQUARE, batch_sampler=[[3, 4, 5], [0, 1, 2]], collate_fn=time_first)),
        (torch.clone, Loader(SQUARE, 2, collate_fn=time_first)),
        (torch.t, Loader(SQUARE, 3)),
        (torch.t, list(Loader(SQUARE, 3))),
        (torch.flatten, Loader(SQUARE, 3)),
        (lambda x: {"output": x, "state": x.t()}, Loader(SQUARE, 3)),
        (lambda x: [x, -x], Loader(SQUARE, 2)),
    ],
)
def test_predict_refuses_rows_that_are_not_examples(function, loader):
    with pytest.raises(treadle.DataError, match="one row an example"):
        trainer_for(Apply(function), nn.MSELoss()).predict(loader)


@pytest.mark.parametrize(("function", "collate"), [(torch.clone, None), (torch.squeeze, None), (torch.t, time_first)])
def test_square_predictions_with_a_row_an_example_are_joined(function, collate):
    preds = trainer_for(Apply(function), nn.MSELoss()).predict(Loader(SQUARE, 3, collate_fn=collate))
    assert torch.equal(preds, torch.stack(SQUARE))


@pytest.mark.parametrize("how", [{"loss_fn": nn.L1Loss()}, {"step": lambda model, batch: model(batch[0]).mean()}])
def test_analyze_does_not_take_time_steps_for_examples(how):
    def collate(examples):
        return time_first(examples), 0 * time_first(examples)

    trainer = trainer_for(Weight(1), **how)
    with pytest.raises(treadle.DataError, match="batch_size=1"):
        trainer.analyze(Loader(SQUARE, 3, collate_fn=collate))
    assert trainer.analyze(Loader(SQUARE, 1, collate_fn=collate)).losses.tolist() == [1, 4, 7, 10, 13, 16]
    assert trainer.analyze(Loader([(x, 0 * x) for x in SQUARE], 3)).losses.tolist() == [1, 4, 7, 10, 13, 16]
