"""The commands that a NaN's error, the report and `treadle explain` print, typed as they are."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import on_purpose
from treadle.cli.main import main

pytestmark = [pytest.mark.slow, on_purpose("data-wait", "unshuffled")]

RECIPE = """
import dataclasses, datetime, enum
from pathlib import Path
import torch, treadle

class Kind(enum.Enum):
    small = 1
    large = 2

@dataclasses.dataclass(frozen=True)
class Optimizer:
    lr: float = 0.1
    use_momentum: bool = True

def build(
    data: Path = Path("a"), sizes: tuple[int, ...] = (2,), opt: Optimizer = Optimizer(), kind: Kind = Kind.small,
    note: str = "", bias: bool = False, cap: int | None = 3, shift: float = 0.0, untouched: int = 1,
    wait: datetime.timedelta = datetime.timedelta(0),
):
    x = torch.randn(24, 2)
    valid = treadle.Loader(treadle.data.Arrays(x.clone(), x[:, :1].clone()), 4)
    x[13] = torch.nan
    model = torch.nn.Linear(2, 1)
    trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters(), opt.lr), torch.nn.MSELoss())
    return treadle.Job(trainer, treadle.Loader(treadle.data.Arrays(x, x[:, :1]), 4), valid, epochs=1, save_every=2)
"""
NAME = "my $(recipe).py"


@pytest.fixture
def typed(monkeypatch, capsys):
    """Runs a command line, and returns its status and all that it printed."""
    Path(NAME).write_text(RECIPE)

    def run(line):
        monkeypatch.setattr(sys, "argv", shlex.split(line))
        status = main()
        return status, "".join(capsys.readouterr())

    return run


def command_in(text, name):
    return re.search(f"treadle {name} .*", text)[0]


def test_the_printed_fork_is_the_same_experiment(typed):
    flags = "--data 'b c' --sizes 3 4 --opt.lr 0.01 --opt.no-use-momentum --kind large --note='--x; ls' --bias"
    flags += " --cap None --shift=-1e-9 --seed 3 --validate-batches 2 --run-dir=-run"
    _, error = typed(f"treadle train '{NAME}' {flags}")
    assert "my $(recipe).py" in Path("-run/report.html").read_text()
    _, verdict = typed(command_in(error, "explain"))
    assert "untouched" not in verdict
    status, printed = typed(command_in(verdict, "train"))
    assert (status, "Forking -run at step 2. Skipping 2 batches." in printed) == (0, True)
    parent, fork = (json.loads(Path(name, "run.json").read_text()) for name in ("-run", "-run-fork"))
    assert (fork["config"], fork["seed"], fork.get("changes")) == (parent["config"], 3, None)


def test_the_printed_fork_has_the_ranks_of_its_parent_and_a_directory_that_is_free(typed):
    typed(f"treadle train '{NAME}' --run-dir run")
    Path("run-fork").mkdir()
    Path("run/run.json").write_text(json.dumps(json.loads(Path("run/run.json").read_text()) | {"ranks": 2}))
    _, verdict = typed(f"treadle explain '{NAME}' --run-dir run")
    assert "--ranks 2 --run-dir run-fork2 --from run " in command_in(verdict, "train")


def test_no_command_is_printed_that_would_change_a_setting(typed):
    typed(f"treadle train '{NAME}' --run-dir run --wait P1DT2H")
    status, verdict = typed(f"treadle explain '{NAME}' --run-dir run")
    assert (status, "--from" in verdict, "Fork it in Python" in verdict) == (0, False, True)
