"""Metrics with very many numbers, and validation that needs gradients."""

from pathlib import Path

import pytest
import torch
from torch import nn

import treadle
from tests.helpers import Weight, on_purpose, ones, trainer_for


class Gives:
    def __init__(self, value):
        self.compute = lambda: value
        self.update = self.reset = lambda *_: None


def classifier(**metrics):
    inputs = torch.randn(500, 2)
    batches = [(inputs, (inputs.sum(1, keepdim=True) > 0).long())]
    loss = nn.functional.binary_cross_entropy_with_logits
    return trainer_for(nn.Linear(2, 1), lambda preds, targets: loss(preds, targets.float()), metrics=metrics), batches


@pytest.mark.slow
def test_a_roc_curve_is_left_out_of_the_history_with_one_warning():
    from torchmetrics.classification import BinaryAUROC, BinaryROC

    trainer, batches = classifier(roc=BinaryROC(), auroc=BinaryAUROC())
    with pytest.warns(treadle.TreadleWarning, match=r'wide-metric.*"roc" gives 1,5') as caught:
        history = trainer.fit(batches, batches, epochs=2)
    assert len(caught) == 1
    assert [name for name in history if name.startswith("valid_")] == ["valid_loss", "valid_auroc"]
    assert len(trainer.evaluate(batches)) > 1400


@on_purpose("wide-metric")
def test_the_scalars_beside_a_curve_and_the_monitored_column_are_kept():
    trainer, batches = classifier(m=Gives({"map": 0.5, "curve": torch.arange(300.0)}))
    history = trainer.fit(batches, batches, epochs=1, best=treadle.Best("valid_m_curve_7", "max"))
    assert {k: v for k, v in history.items() if "_m_" in k} == {"valid_m_map": [0.5], "valid_m_curve_7": [7]}


def test_a_score_for_each_of_a_hundred_classes_is_kept_and_the_report_draws_some():
    trainer, batches = classifier(m=Gives(torch.arange(100.0)))
    history = trainer.fit(batches, batches, epochs=1, best=treadle.Best("valid_m_99", "max"), run_dir="run")
    assert [history[f"valid_m_{number}"] for number in range(100)] == [[number] for number in range(100)]
    page = Path("run/report.html").read_text("utf-8")
    assert "60 of 101 charts" in page
    assert ("<figcaption>m_99<" in page, "<figcaption>m_98<" in page) == (True, False)


def slope(model, batch):
    inputs = batch.clone().requires_grad_()
    return torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)[0].mean()


def test_validation_that_differentiates_is_told_of_enable_grad_which_works():
    with pytest.raises(RuntimeError, match=r"torch\.enable_grad\(\)"):
        trainer_for(Weight(), step=slope).fit(ones(1), ones(1), epochs=1)
    with pytest.raises(RuntimeError, match=r"torch\.enable_grad\(\)"):
        trainer_for(Weight(), step=slope).evaluate(ones(1))
    history = trainer_for(Weight(), step=torch.enable_grad()(slope)).fit(ones(1), ones(1), epochs=2)
    assert history["valid_loss"] == [-1, -2]
