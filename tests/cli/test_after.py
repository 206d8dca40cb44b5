"""`treadle eval`, `treadle explain` and `treadle train --smoke`."""

import json
import tempfile
from pathlib import Path

import pytest
import torch

import treadle
from tests.helpers import Weight, files_in, log_of, on_purpose, ones, trainer_for
from treadle.cli.main import main

pytestmark = on_purpose("data-wait")

RECIPE = """
from pathlib import Path
import torch, treadle
from torch import nn
from treadle.data import Arrays, split

class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
    def forward(self, preds, targets):
        return (preds * self.scale - targets).square().mean()

class Notes:
    def on_step(self, trainer, record): print("step", record["step"], "at", round(record["lr"], 4))
    def on_end(self, trainer, record): print("published")

def build(name: Path = Path("a"), sizes: tuple[int, ...] = (2,), lr: float = 0.1, bad: int = -1):
    print("built", name.suffix, sizes + (0,), torch.are_deterministic_algorithms_enabled())
    inputs = torch.randn(40, 2)
    train_set, valid_set = split(Arrays(inputs, inputs.sum(1, keepdim=True)), 0.25)
    if bad >= 0:
        train_set = Arrays(inputs.index_fill(0, torch.tensor(bad), torch.nan), inputs[:, :1])
    model, loss = nn.Sequential(nn.Linear(2, sizes[0]), nn.Linear(sizes[0], 1)), Scaled()
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()], lr=lr)
    trainer = treadle.Trainer(model, optimizer, loss, metrics={{"mae": treadle.metrics.MAE()}}, {trainer})
    train, valid = treadle.Loader(train_set, 6, shuffle=True), treadle.Loader(valid_set, 2)
    return treadle.Job(trainer, train, {valid}, epochs=2, {job})
"""
ZEROS = "[(torch.zeros(1, 2), torch.full((1, 1), {}))]"


def run(command):
    return main(command.split())


def write(trainer="", valid="valid", job=""):
    Path("recipe.py").write_text(RECIPE.format(trainer=trainer, valid=valid, job=job))


def result_of(command, capsys):
    capsys.readouterr()
    assert run(f"{command} --json") == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("trainer", "job"), [("", ""), ("ema=0.5", "save_sharded=True")])
def test_eval_rebuilds_the_run_and_gives_its_best_scores(trainer, job, capsys):
    write(trainer, job=job)
    assert run("train recipe.py --name b.txt --sizes 3 4 --seed 7 --deterministic") == 0
    treadle.seed(0)
    before, best = files_in("runs"), min(log_of("runs/recipe"), key=lambda line: line["valid_loss"])
    assert result_of("eval recipe.py", capsys)["scores"] == {name: best[name] for name in ("valid_loss", "valid_mae")}
    assert run("eval recipe.py") == 0
    printed = capsys.readouterr().out
    assert ("built .txt (3, 4, 0) True" in printed, f"{best['valid_mae']:.6g}" in printed) == (True, True)
    assert files_in("runs") == before


def test_eval_scores_the_test_sets_in_place_of_validation(capsys):
    write(job=f'test={{"near": {ZEROS.format(10.0)}, "far": {ZEROS.format(100.0)}}}, run_dir="own"')
    Path("runs/recipe").mkdir(parents=True)  # of an earlier version of the recipe
    assert run("train recipe.py") == 0
    weights = torch.load("own/best.pt")["model"]
    output = (weights["1.weight"] @ weights["0.bias"] + weights["1.bias"]).item()
    scores = result_of("eval recipe.py", capsys)["scores"]
    assert list(scores) == ["test_near_loss", "test_near_mae", "test_far_loss", "test_far_mae"]
    assert (scores["test_near_mae"], scores["test_far_mae"]) == pytest.approx((10 - output, 100 - output))


@pytest.mark.slow
def test_eval_warns_if_the_split_is_no_longer_the_runs():
    write()
    assert run("train recipe.py --lr 0.01 --validate-batches 1 --run-dir partly") == 0
    assert run("eval recipe.py --run-dir partly") == 0  # which scores all batches, and has nothing to warn of
    assert run("train recipe.py --lr 0.01") == 0
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace("0.25", "0.5"))
    with pytest.warns(treadle.TreadleWarning, match="other-score"):
        assert run("eval recipe.py") == 0


def test_eval_refuses_a_table_whose_scaling_has_changed(capsys):
    Path("t.csv").write_text("x,kind\n" + "".join(f"{k * 7 % 10}.5,{'ab'[k % 2]}\n" for k in range(20)))
    assert (run("new --table t.csv --target kind"), run("train recipe.py --epochs 1")) == (0, 0)
    Path("t.csv").write_text(Path("t.csv").read_text().replace(".5", "00.5"))
    assert (run("eval recipe.py"), "other classes, columns or statistics" in capsys.readouterr().err) == (1, True)


def test_eval_says_what_is_missing(capsys):
    write(valid="None")
    assert (run("eval recipe.py"), "no run in runs" in capsys.readouterr().err) == (1, True)
    assert (run("train recipe.py"), run("eval recipe.py"), "test=loader" in capsys.readouterr().err) == (0, 1, True)
    Path("runs/recipe/run.json").write_text("{")
    assert (run("eval recipe.py"), "no readable run.json" in capsys.readouterr().err) == (1, True)


def test_a_job_refuses_a_test_set_that_gives_no_batches():
    with pytest.raises(treadle.ConfigError, match="test must give batches"):
        treadle.Job(trainer_for(Weight()), ones(1), test=treadle.data.Arrays(torch.ones(3)))


def test_explain_finds_the_example_with_the_runs_settings_and_seed(capsys):
    write()
    assert run("train recipe.py --bad 17 --seed 3") == 1
    found = result_of("explain recipe.py", capsys)
    assert (found["reproduced"], found["examples"]) == (True, [17])
    assert result_of(f"explain recipe.py --run-dir runs/recipe --step {found['step']}", capsys) == found


@pytest.mark.slow
def test_explain_fails_only_if_its_replay_differs(capsys):
    write(job="log_every=1")
    assert run("train recipe.py --lr 0.01 --validate-batches 1 --keep-every 100") == 0
    assert result_of("explain recipe.py", capsys)["step"] is None
    assert result_of("explain recipe.py --step 3", capsys)["reproduced"]
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace(".square()", ".abs()"))
    assert run("explain recipe.py --step 3") == 1


def test_smoke_trains_validates_and_resumes_on_the_real_schedule_and_leaves_nothing(monkeypatch, capsys):
    schedule = "treadle.per_step(torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=10))"
    write(f"callbacks=[Notes()], scheduler={schedule}", "[*valid][:2] + [None]", 'run_dir="own"')
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "scratch")
    assert run("train recipe.py --smoke --lr 0.01") == 0
    printed = capsys.readouterr().out
    steps = [line for line in printed.splitlines() if line.startswith("step")]
    assert steps == ["step 1 at 0.01", "step 2 at 0.009", "step 3 at 0.008", "step 4 at 0.007"]
    assert (printed.count("built"), "published" in printed) == (2, False)
    assert "trained to step 2, validated, saved, and resumed to step 4" in printed
    assert list(files_in(".")) == [Path("recipe.py")]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"valid": "[torch.ones(2, 2)]"}, "a batch must be (inputs, targets)"),
        ({"job": 'config={"id": __import__("uuid").uuid4().hex}'}, "config.id"),
    ],
)
def test_smoke_fails_on_what_would_fail_at_a_validation_or_a_resume(parts, message, capsys):
    write(**parts)
    assert run("train recipe.py --smoke") == 1
    printed = capsys.readouterr()
    assert (message in printed.err, "passed" in printed.out) == (True, False)


@pytest.mark.slow
def test_smoke_tries_a_fork_and_leaves_its_parent_alone(capsys):
    write()
    assert run("train recipe.py --run-dir parent") == 0
    before = files_in("parent")
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace("epochs=2", "epochs=3"))
    assert run("train recipe.py --smoke --from parent") == 0
    assert ("resumed to step 14" in capsys.readouterr().out, files_in("parent")) == (True, before)


def test_a_setting_named_smoke_keeps_the_flag():
    write()
    Path("recipe.py").write_text(Path("recipe.py").read_text().replace("bad: int", "smoke: bool = False, bad: int"))
    assert run("train recipe.py --smoke") == 0
    assert json.loads(Path("runs/recipe/run.json").read_text())["config"]["smoke"] is True
