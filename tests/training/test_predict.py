"""`predict`, the function."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from tests.helpers import Augmented, assert_equal, next_draws, noisy_model, trainer_for
from treadle.data import Arrays, ByLength

INPUTS = torch.arange(10.0).view(10, 1)


@pytest.mark.parametrize(
    "loader",
    [
        lambda: treadle.Loader(Arrays(INPUTS, INPUTS), 4, shuffle=True, drop_last=True),
        lambda: DataLoader(Arrays(INPUTS), 4, shuffle=True),
        lambda: treadle.Loader(Arrays(INPUTS), batch_sampler=ByLength(list(range(10, 0, -1)), 3)),
        lambda: iter(INPUTS.split(3)),
    ],
)
def test_every_example_gets_its_output_in_dataset_order(loader):
    model = nn.Sequential(nn.Linear(1, 1), nn.Dropout(0.5))
    nn.init.constant_(model[0].weight, 2)
    nn.init.constant_(model[0].bias, 1)
    outputs = treadle.predict(model, loader())
    assert (outputs.tolist(), outputs.requires_grad, model.training) == ((2 * INPUTS + 1).tolist(), False, True)


def test_it_draws_what_the_trainer_draws_and_leaves_the_generators_alone():
    model, loader = noisy_model(), treadle.Loader(Augmented(7), 3)
    expected = trainer_for(model, nn.CrossEntropyLoss()).predict(loader)
    treadle.seed(0)
    draws = next_draws()
    treadle.seed(0)
    assert_equal(treadle.predict(model, loader), expected)
    assert next_draws() == draws


@pytest.mark.parametrize(
    ("model", "loader", "message"),
    [
        (None, [INPUTS], "must be a torch"),
        (nn.Identity(), INPUTS, "give batches"),
        (nn.Identity(), iter([]), "no batch"),
    ],
)
def test_wrong_arguments_are_explained(model, loader, message):
    with pytest.raises(treadle.TreadleError, match=message):
        treadle.predict(model, loader)
