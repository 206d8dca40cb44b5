import json
from pathlib import Path

import pytest

from tests.helpers import checkpoints
from treadle.cli.main import main

RECIPE = """
import torch, treadle
from tests.helpers import Weight, trainer_for

def build(steps: int = 6, {setting}):
    trainer = trainer_for(Weight())
    batches = [torch.full((1,), 10.0**n) for n in range(6)]
    return treadle.Job(trainer, batches, batches, steps=steps)
"""


def train(flags, setting=""):
    Path("recipe.py").write_text(RECIPE.format(setting=setting))
    return main(["train", "recipe.py", *flags.split()])


def record(run_dir="runs/recipe"):
    return json.loads(Path(run_dir, "run.json").read_text())


def test_the_flags_of_long_runs_reach_fit():
    assert train("--time-limit 0s --keep-every 2 --validate-batches 1") == 0
    assert (record()["status"], record()["step"]) == ("stopped", 1)
    assert train("--keep-every 2 --validate-batches 1") == 0
    assert [path.name[-4] for path in checkpoints("runs/recipe")] == ["2", "4", "6"]
    assert record()["best"]["score"] == -111111
    assert train("--run-dir fork --from runs/recipe --from-step 2 --skip-batches 3 --steps 3 --validate-batches 1") == 0
    assert record("fork")["best"]["score"] == -100011
    assert record("fork")["parent"]["run_dir"] == str(Path("runs/recipe"))


def test_a_setting_named_like_such_a_flag_stays_the_recipes_alone():
    assert train("--time-limit 0 --skip-batches 3", "time_limit: int = 5, skip_batches: int = 0") == 0
    assert (record()["status"], record()["config"]["skip_batches"]) == ("finished", 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--from-step 2", "Name its parent"), ("--from runs/recipe", "another run_dir"), ("--time-limit 5", "its unit")],
)
def test_wrong_flags_get_a_message(flags, message, capsys):
    assert train(flags) == 1
    assert message in capsys.readouterr().err
