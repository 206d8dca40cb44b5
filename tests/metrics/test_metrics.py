import math

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torch import tensor

import treadle
from treadle.metrics import MAE, Accuracy, Perplexity


def measure(metric, *batches):
    for preds, targets in batches:
        metric.update(preds, targets)
    return metric.compute()


@pytest.mark.parametrize("k", [1, 3])
def test_top_k_over_uneven_batches_agrees_with_scikit_learn(k):
    scores, labels = torch.randn(101, 6), torch.randint(6, (101,))
    measured = measure(Accuracy(top_k=k), *zip(scores.split(40), labels.split(40), strict=True))
    assert measured == pytest.approx(top_k_accuracy_score(labels, scores, k=k))


SCORES = tensor([[[9.0, 0], [0, 9], [9, 0]]])  # one sequence, predicted as 0, 1, 0


@pytest.mark.parametrize(
    ("preds", "targets", "expected"),
    [
        (SCORES, tensor([[0, 0, -100]]), 1 / 2),
        (SCORES.transpose(1, 2), tensor([[0, 1, 1]]), 2 / 3),
        (SCORES[0], tensor([[0], [1], [1]]), 2 / 3),
        (tensor([1, 2, 3]), tensor([1, 2, 0]), 2 / 3),
        (tensor([[-1.0], [0.2], [3.0]]), tensor([0.0, 1.0, 1.0]), 1),
        (tensor([0.1, 0.2, 0.9]), tensor([0, 0, 1]), 1),
        (tensor([[math.nan, 0.0]]), tensor([0]), 0),
        (torch.eye(200)[[156, 3]], tensor([156, 4], dtype=torch.uint8), 1 / 2),
    ],
)
def test_accuracy_of_each_shape(preds, targets, expected):
    assert measure(Accuracy(), (preds, targets)) == expected


def test_logits_stay_logits_in_a_batch_that_looks_like_probabilities():
    assert measure(Accuracy(), (tensor([0.2]), tensor([1])), (tensor([-2.0]), tensor([0]))) == 1


def test_ambiguous_shapes_are_refused_until_settled():
    square = SCORES[:, [0, 0]], tensor([[0, 0]])
    with pytest.raises(treadle.ConfigError, match="class_dim"):
        measure(Accuracy(), square)
    assert measure(Accuracy(class_dim=-1), square) == 1
    with pytest.raises(treadle.ConfigError, match="one-hot"):
        measure(Accuracy(), (torch.randn(4, 3), torch.eye(4, 3)))


def test_mae_does_not_broadcast_or_stall_in_16_bits():
    assert measure(MAE(), (tensor([[1.0], [2.0]]), tensor([1.0, 4.0])), (tensor([0.0]), tensor([4.0]))) == 2
    assert measure(MAE(), *[(torch.ones(1).bfloat16(), torch.zeros(1).bfloat16())] * 300) == 1
    with pytest.raises(treadle.ConfigError, match=r"\(2, 3\)"):
        measure(MAE(), (torch.ones(2, 3), torch.ones(2)))


def test_reset_forgets_and_nothing_gives_nan():
    for metric in (Accuracy(), MAE()):
        measure(metric, (tensor([1]), tensor([1])))
        metric.reset()
        assert math.isnan(metric.compute())


def test_perplexity_of_a_huge_loss_is_infinite():
    assert Perplexity().from_loss(1e4) == math.inf
