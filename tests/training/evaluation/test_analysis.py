import json
from pathlib import Path

import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F

import treadle
from tests.helpers import trainer_for
from treadle import Loader
from treadle.data import Arrays

X, Y = torch.randn(23, 4, generator=torch.Generator().manual_seed(0)), torch.arange(23) % 3


def step(model, batch):
    return treadle.Output(F.cross_entropy(preds := model(batch[0]), batch[1]), preds=preds, targets=batch[1])


@pytest.mark.parametrize("how", [{"loss_fn": nn.CrossEntropyLoss()}, {"step": step}])
def test_losses_come_in_dataset_order_with_the_worst_and_the_confusion(how):
    model = nn.Linear(4, 3)
    analysis = trainer_for(model, **how).analyze(Loader(Arrays(X, Y), 5, shuffle=True, drop_last=True))
    expected = F.cross_entropy(model(X), Y, reduction="none").detach()
    torch.testing.assert_close(analysis.losses, expected)
    assert analysis.worst(3) == expected.topk(3).indices.tolist()
    assert analysis.confusion.tolist() == confusion_matrix(Y, model(X).argmax(1)).tolist()


def test_regression_has_no_classes_and_an_ignored_example_is_never_the_worst():
    model = nn.Linear(4, 2)
    analysis = trainer_for(model, nn.MSELoss()).analyze(Loader(Arrays(X, X[:, :2]), 5))
    torch.testing.assert_close(analysis.losses, (model(X) - X[:, :2]).square().mean(1).detach())
    assert analysis.confusion is None
    ignoring = trainer_for(model, nn.CrossEntropyLoss(ignore_index=2)).analyze(Loader(Arrays(X, Y), 5))
    assert (len(ignoring.worst(99)), ignoring.confusion.sum()) == (16, 16)


def test_one_logit_is_a_classifier_of_two():
    model, targets = nn.Linear(4, 1), (Y > 0).float()[:, None]
    analysis = trainer_for(model, nn.BCEWithLogitsLoss()).analyze(Loader(Arrays(X, targets), 5))
    assert analysis.confusion.tolist() == confusion_matrix(Y > 0, model(X) > 0).tolist()


def test_a_batch_that_cannot_be_taken_apart_needs_batches_of_one():
    trainer = trainer_for(nn.Linear(4, 1), step=lambda model, batch: model(torch.stack(batch)).mean())
    with pytest.raises(treadle.ConfigError, match="batch_size=1"):
        trainer.analyze(Loader(list(X), 2, collate_fn=list))
    assert len(trainer.analyze(Loader(list(X), 1, collate_fn=list)).losses) == 23


def test_a_run_keeps_the_errors_of_its_best_model():
    trainer, valid = trainer_for(nn.Linear(4, 3), nn.CrossEntropyLoss(), lr=3), Loader(Arrays(X, Y), 5)
    losses = trainer.fit([(-X, Y)], valid, epochs=4, run_dir="run")["valid_loss"]
    kept, analysis = json.loads(Path("run/run.json").read_text())["analysis"], trainer.analyze(valid)
    assert min(losses) < losses[-1]
    assert (kept["confusion"], [each["index"] for each in kept["worst"]]) == (
        analysis.confusion.tolist(),
        analysis.worst(),
    )


def test_tokens_are_not_taken_for_examples():
    def flattened(model, batch):
        return step(model, (batch[0].flatten(0, 1), batch[1].flatten()))

    loader = Loader(Arrays(X[:20].view(5, 4, 4), Y[:20].view(5, 4)), 2)
    analysis = trainer_for(nn.Linear(4, 3), step=flattened).analyze(loader)
    assert (len(analysis.losses), analysis.confusion) == (5, None)


def test_the_worst_are_named_by_their_index_and_a_nan_comes_first():
    spoilt, model = X.index_fill(0, torch.tensor([17]), torch.nan), nn.Linear(4, 3)
    loader = torch.utils.data.DataLoader(
        Arrays(spoilt, Y), 4, sampler=torch.utils.data.SubsetRandomSampler(range(10, 23))
    )
    losses = F.cross_entropy(model(X), Y, reduction="none").index_fill(0, torch.tensor([*range(10), 17]), 0)
    assert trainer_for(model, nn.CrossEntropyLoss()).analyze(loader).worst(2) == [17, losses.argmax()]
