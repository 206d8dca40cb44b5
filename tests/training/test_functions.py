import copy
import math

import pytest
import torch
from torch import nn, tensor
from torch.utils.data import DataLoader

import treadle
from tests.helpers import Weight, assert_equal
from treadle.data import Arrays


def sgd(model, lr=1.0):
    return torch.optim.SGD(model.parameters(), lr=lr)


def mean(preds, _):
    return preds.mean()


def test_train_batch_makes_one_update_and_returns_the_loss_before_it():
    model = Weight(3)
    loss = treadle.train_batch(model, (tensor([2.0]), None), mean, sgd(model))
    assert (loss, type(loss), model.w.item()) == (6, float, 1)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("kind", [treadle.Loader, DataLoader, lambda *args: iter(DataLoader(*args))])
def test_means_are_over_examples(kind, batch_size):
    model, data = Weight(1), Arrays(tensor([0.0, 0, 0, 0, 10]), torch.zeros(5))
    assert treadle.train_epoch(model, kind(data, batch_size), mean, sgd(model, 0)) == pytest.approx(2)
    assert treadle.evaluate(model, kind(data, batch_size), mean) == pytest.approx(2)


def test_they_equal_a_hand_written_loop_even_with_dropout_and_shuffling():
    loader = DataLoader(Arrays(torch.randn(20, 4), torch.randn(20, 1)), 8, shuffle=True)
    model, loss_fn = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)), nn.MSELoss()
    twin = copy.deepcopy(model)
    optimizer = torch.optim.Adam(twin.parameters())
    torch.manual_seed(1)
    for inputs, targets in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        loss_fn(twin(inputs), targets).backward()
        optimizer.step()
    torch.manual_seed(1)
    treadle.train_model(model.eval(), loader, None, loss_fn, torch.optim.Adam(model.parameters()), 2)
    assert_equal(model.state_dict(), twin.state_dict())


def test_evaluate_is_in_eval_mode_and_leaves_a_lazy_layer_trainable():
    model, batches = nn.Sequential(nn.LazyLinear(1), nn.Dropout(0.9)), [(torch.ones(9, 2), None)]
    assert treadle.evaluate(model, batches, mean) == model[0](torch.ones(9, 2)).mean().item()
    assert model.training
    treadle.train_epoch(model, batches, mean, sgd(model))
    assert model[0].weight.grad is not None


def test_train_model_restores_the_best_weights_and_writes_nothing(tmp_path):
    model = Weight()
    train, valid = [(tensor([1.0]), tensor([-9.0]))], [(tensor([1.0]), tensor([-2.0]))]
    history = treadle.train_model(model, train, valid, nn.L1Loss(), sgd(model), 4)
    assert (history["train_loss"], history["valid_loss"]) == ([9, 8, 7, 6], [1, 0, 1, 2])
    assert (history["epoch"], history["step"], history["lr"]) == ([1, 2, 3, 4], [1, 2, 3, 4], [1] * 4)
    assert (model.w.item(), list(tmp_path.iterdir())) == (-2, [])


def test_no_batches_and_nans_are_errors():
    model = Weight()
    with pytest.raises(treadle.DataError, match="only once"):
        treadle.train_model(model, iter([(tensor([1.0]), None)]), None, mean, sgd(model), 2)
    with pytest.raises(treadle.DataError, match="no batches"):
        treadle.evaluate(model, [], mean)
    with pytest.raises(treadle.NonFiniteError):
        treadle.train_batch(model, (tensor([math.nan]), None), mean, sgd(model))
    assert model.w.item() == -1


def test_swapped_arguments_are_named():
    model = Weight()
    with pytest.raises(treadle.ConfigError, match="order of the arguments"):
        treadle.train_epoch(model, [], sgd(model), mean)
