import json
import subprocess
import sys
from pathlib import Path

import pytest

import treadle

RECIPE = """
import numpy as np, torch, treadle
from torch import nn

class Points:
    def __init__(self, fault):
        self.fault, self.x, self.reads = fault, torch.randn(24, 3), 0
    def __len__(self):
        return 24
    def __getitem__(self, index):
        x = self.x[index] + torch.randn(3)
        if self.fault == "counter":
            self.reads += 1
            x = x + self.reads / 100
        return x, index % 2

class Model(nn.Sequential):
    def forward(self, x):
        if self.fault == "generator":
            x = x + self.rng.normal()
        if self.fault == "state" and self.training:
            self.level = 0.9 * self.level + 0.1 * x.mean()
        return super().forward(x - self.level)

def build(fault: str = ""):
    print("building")
    model = Model(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2))
    model.fault, model.level, model.rng = fault, 0.0, np.random.default_rng()
    trainer = treadle.Trainer(model, torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss(), ema=0.5)
    train, valid = treadle.Loader(Points(fault), 8, shuffle=True), treadle.Loader(Points(""), 4)
    return treadle.Job(trainer, train, valid, epochs=9, run_dir="run")
"""


def verified(fault):
    Path("recipe.py").write_text(RECIPE)
    command = [sys.executable, "-m", "treadle", "verify", "recipe.py", "--fault", fault, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {"recipe.py"}
    report = json.loads(result.stdout)
    assert result.returncode == (not report["exact"])
    return report["comparisons"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "exact", "step", "what", "cause"),
    [
        ("generator", [False], 1, "the loss", "See the generator model.rng."),
        ("counter", [True, False, False], 6, "batch[0]", "See dataset.reads."),
        ("state", [True, False, True], 6, "the loss", "See model.level."),
    ],
)
def test_the_first_difference_is_named_with_its_cause(fault, exact, step, what, cause):
    comparisons = verified(fault)
    first = next(each for each in comparisons if not each["exact"])
    assert ([each["exact"] for each in comparisons], first["step"], first["what"]) == (exact, step, what)
    assert first["cause"].endswith(cause)


@pytest.mark.slow
def test_a_sound_function_without_a_file_is_exact(capsys):
    exec(RECIPE, names := {"__name__": "a_notebook"})
    report = treadle.verify(names["build"], steps=7)
    assert (report.exact, report.steps, len(report.comparisons)) == (True, 7, 3)
    assert "Exact" in capsys.readouterr().out


@pytest.mark.slow
def test_a_script_that_would_verify_itself_for_ever_is_told_why():
    Path("script.py").write_text(RECIPE + "treadle.verify(build)")
    assert "Put the call under" in subprocess.run([sys.executable, "script.py"], capture_output=True, text=True).stderr


def test_a_job_is_not_a_recipe():
    with pytest.raises(treadle.ConfigError, match="function that builds"):
        treadle.verify(object())
