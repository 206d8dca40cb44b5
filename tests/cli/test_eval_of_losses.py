"""`treadle eval` with a loss that has weights of its own."""

import json
from pathlib import Path

import pytest

import treadle
from tests.helpers import log_of, on_purpose
from treadle.cli.main import main

pytestmark = on_purpose("data-wait")

RECIPE = """
import torch, treadle
from torch import nn

class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.learned = nn.Parameter(torch.ones(()))
        self.pretrained = nn.Parameter(torch.tensor({}), requires_grad=False)
    def forward(self, preds, targets):
        return (preds * self.learned - targets * self.pretrained).square().mean()

def build():
    model, loss, batches = nn.Linear(2, 1), Loss(), [(torch.ones(2, 2), torch.ones(2, 1))]
    trainer = treadle.Trainer(model, torch.optim.SGD([*model.parameters(), loss.learned], lr=0.01), loss)
    return treadle.Job(trainer, batches, {{"a": list(batches)}}, epochs=2, save_frozen=False)
"""


@pytest.fixture(autouse=True)
def _trained(capsys):
    Path("recipe.py").write_text(RECIPE.format(2.0))
    assert main(["train", "recipe.py"]) == 0
    capsys.readouterr()


def test_other_frozen_weights_than_the_runs_are_refused(capsys):
    Path("recipe.py").write_text(RECIPE.format(30.0))
    assert main(["eval", "recipe.py"]) != 0
    assert 'from the loss_fn, and there "pretrained" differs' in capsys.readouterr().err


def test_its_weights_come_from_the_checkpoint_if_the_best_file_is_damaged(capsys):
    Path("runs/recipe/best.pt").write_bytes(b"")
    with pytest.warns(treadle.TreadleWarning, match="damaged-checkpoint"):
        assert main(["eval", "recipe.py", "--json"]) == 0
    best = min(line["valid_a_loss"] for line in log_of("runs/recipe"))
    assert json.loads(capsys.readouterr().out)["scores"] == {"valid_a_loss": best}
