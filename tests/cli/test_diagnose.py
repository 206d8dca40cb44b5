import json
from pathlib import Path

import pytest

from treadle.cli.main import main

RECIPE = """
from tests.diagnose.jobs import job

def build(lr: float = 0.01, steps: int = 5):
    print("building")
    return job(lr=lr)
"""


@pytest.fixture(autouse=True)
def _recipe(_seeded_in_a_scratch_folder):
    Path("recipe.py").write_text(RECIPE)


def reported(command, capsys):
    status = main([*command.split(), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_check_exits_with_1_on_a_finding_that_is_not_ignored(capsys):
    status, report = reported("check recipe.py --lr 0", capsys)
    assert (status, [each["code"] for each in report["findings"]]) == (1, ["weights-unchanged"])
    assert reported("check recipe.py --lr 0 --ignore weights-unchanged", capsys)[0] == 0
    assert (main(["check", "demo"]), capsys.readouterr().out.endswith("No findings.\n")) == (0, True)


def test_the_other_tools_take_their_flags(capsys):
    assert "forward" in reported("profile recipe.py --for-seconds 0.2 --trace t.json", capsys)[1]["seconds"]
    assert len(reported("find-lr recipe.py --for-steps 20 --to-lr 0.1 --plot lr.png", capsys)[1]["rates"]) == 20
    assert reported("find-batch-size recipe.py --up-to 3", capsys)[1]["largest"] == 3
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {"recipe.py", "t.json", "lr.png"}
