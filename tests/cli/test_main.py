import json
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from tests.helpers import assert_equal, log_of, on_disk
from treadle.cli.main import main

RECIPE = '''
from __future__ import annotations
from pathlib import Path
from typing import Literal
import torch, treadle

class Points:
    def __len__(self): return 8
    def __getitem__(self, index): return torch.randn(2), torch.ones(1)

def build(width: int, lr=0.1, kind: Literal["a", "b"] = "a", wide: bool = False, sizes: tuple[int, ...] = (1,),
          folder: Path | None = None, num_workers: int = 0, epochs: int = 1):
    """Fit some points.

    Args:
        width: How many units.
    """
    model = torch.nn.Linear(2, 1)
    trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters(), lr=lr), torch.nn.MSELoss())
    loader = treadle.Loader(Points(), 4, num_workers=num_workers, multiprocessing_context="spawn")
    return treadle.Job(trainer, loader, epochs=epochs)
'''


def run(command):
    return main(command.split())


def record(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def test_a_new_recipe_trains_as_written_and_is_never_overwritten(capsys):
    assert (run("new"), run("check recipe.py"), run("train recipe.py")) == (0, 0, 0)
    assert log_of("runs/recipe")[-1]["valid_accuracy"] > 0.9
    Path("recipe.py").write_text("mine")
    assert (run("new"), Path("recipe.py").read_text()) == (1, "mine")
    assert "exists already" in capsys.readouterr().err


def test_the_demo_learns_and_can_be_extended():
    assert (run("demo --epochs 3"), run("demo --epochs 4")) == (0, 0)
    assert (record("runs/demo")["epoch"], log_of("runs/demo")[-1]["valid_accuracy"] > 0.95) == (4, True)


def test_the_demo_without_its_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert run("demo") == 1
    assert "pip install scikit-learn" in capsys.readouterr().err


def test_settings_become_flags_and_are_recorded():
    Path("points.py").write_text(RECIPE)
    assert run("train points.py --width 3 --lr 3e-4 --kind b --wide --sizes 2 3 --folder a --seed 5 --run-dir r") == 0
    expected = {"width": 3, "lr": 3e-4, "kind": "b", "wide": True, "sizes": [2, 3], "folder": "a"}
    assert (record("r")["config"], record("r")["seed"]) == (expected | {"num_workers": 0, "epochs": 1}, 5)


def test_help_lists_the_settings_and_a_wrong_flag_is_named(capsys):
    Path("points.py").write_text(RECIPE)
    for flags, status, text in [("--help", 0, "How many units"), ("--width 1 --lrr 1", 2, "--lrr"), ("", 2, "--width")]:
        with pytest.raises(SystemExit) as caught:
            run(f"train points.py {flags}")
        assert (caught.value.code, text in "".join(capsys.readouterr())) == (status, True)


def test_a_changed_setting_is_a_message_with_a_flag_that_works(capsys):
    Path("points.py").write_text(RECIPE)
    assert (run("train points.py --width 1"), run("train points.py --width 1 --lr 0.2 --epochs 2")) == (0, 1)
    message = capsys.readouterr().err
    assert message.startswith("ResumeError: ")
    assert "(--accept-changes lr)" in message
    assert run("train points.py --width 1 --lr 0.2 --epochs 2 --accept-changes lr") == 0
    assert [line["lr"] for line in log_of("runs/points")] == [0.1, 0.2]


@pytest.mark.slow
def test_the_seed_decides_the_run_also_with_spawned_workers_in_another_process():
    Path("my recipes").mkdir()
    Path("my recipes/points.py").write_text(RECIPE)
    train = ["train", "my recipes/points.py", "--width", "1"]
    subprocess.run([sys.executable, "-m", "treadle", *train, "--num-workers", "1", "--run-dir", "a"], check=True)
    assert (main([*train, "--run-dir", "b"]), main([*train, "--run-dir", "c", "--seed", "1"])) == (0, 0)
    assert_equal(on_disk("a"), on_disk("b"))
    assert log_of("a") != log_of("c")


def test_a_recipe_may_have_its_own_seed_and_a_modules_name():
    Path("random.py").write_text(RECIPE.replace("width: int,", "seed: int = 7,"))
    assert run("train random.py") == 0
    assert (record("runs/random")["seed"], record("runs/random")["config"]["seed"]) == (7, 7)
    assert hasattr(sys.modules["random"], "shuffle")


@pytest.mark.parametrize(
    ("text", "message"), [(None, "no recipe at"), ("", "no function build"), ("def build(): pass", "treadle.Job")]
)
def test_a_wrong_recipe_is_a_message(text, message, capsys):
    if text is not None:
        Path("recipe.py").write_text(text)
    assert run("train recipe.py") == 1
    assert message in capsys.readouterr().err


def test_importing_treadle_imports_nothing_heavy():
    code = "import sys, torch; before = set(sys.modules); import treadle; print(*set(sys.modules) - before)"
    added = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {name.partition(".")[0] for name in added if "cython" not in name}  # NumPy's runtime
    packages = {name for name in packages if not name.startswith("_sysconfigdata")}  # Python's own, though unlisted
    assert packages - sys.stdlib_module_names <= {"treadle", "numpy"}


def test_a_recipe_that_seeds_itself_is_told_and_stays_deterministic():
    Path("points.py").write_text(
        RECIPE.replace("    model =", "    treadle.seed(3)\n    model =").replace("folder: Path | None", "name")
    )
    with pytest.warns(treadle.TreadleWarning, match="seed-overridden"):
        assert run("train points.py --width 1 --seed 5 --deterministic --name first") == 0
    assert (record("runs/points")["deterministic"], record("runs/points")["config"]["name"]) == (True, "first")
