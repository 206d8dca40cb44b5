import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import treadle
from tests.helpers import ROOT, Crash, Hooks, Weight, crash_at, noisy_job, ones, trainer_for
from treadle import Loader
from treadle.cli.main import main
from treadle.data import Arrays

BROWSER = shutil.which("chromium-headless-shell") or shutil.which("chromium") or shutil.which("google-chrome")
ODD = '</td><script>document.title=1</script><img src=x> & "é"'


def in_a_browser(path):
    """The page's elements, once Chromium has read it."""
    if BROWSER is None:
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = [BROWSER, *flags.split(), "--user-data-dir=profile", "--dump-dom", Path(path).resolve().as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def text_of(dom):
    return html.unescape(re.sub("<[^>]*>", "\n", dom))


@pytest.mark.slow
def test_a_runs_page_has_everything_and_users_text_stays_text():
    x = torch.randn(40, 3)
    train, valid = Arrays(x, x.argmax(1)), Arrays(x + 0.3, x.argmax(1))
    train.classes = valid.classes = ["cat", "dog", ODD]
    trainer = trainer_for(nn.Linear(3, 3), nn.CrossEntropyLoss(), metrics={ODD: treadle.metrics.Accuracy()})
    with pytest.warns(treadle.TreadleWarning):
        losses = trainer.fit(Loader(train, 5), Loader(valid, 8), epochs=3, run_dir="run", config={ODD: ODD})[
            "valid_loss"
        ]
    dom = in_a_browser("run/report.html")
    assert not re.search('<(script|img|link|iframe)|(src|href)="', dom)
    parts = [
        "Finished at step 24",
        f"best: {min(losses):.5g}",
        "learning rate",
        "examples a second",
        "waiting for data",
    ]
    parts += ["unshuffled", "What the best model confuses", "worst validation examples", str(torch.__version__)]
    assert [part for part in parts if part not in text_of(dom)] == []
    assert (text_of(dom).count(ODD) >= 5, dom.count('class="best"')) == (True, 2)  # on both scales


@pytest.mark.slow
def test_several_runs_share_a_page_and_are_listed_by_what_differs(capsys):
    for lr in (0.01, 0.1):
        noisy_job(lr=lr, config={"lr": lr, "same": 1}).fit(run_dir=f"runs/a/{lr}")
    with pytest.raises(Crash):
        noisy_job(config={"lr": 1, "same": 1}, trainer={"callbacks": [crash_at(1)]}).fit(run_dir="runs/b")
    assert (main(["runs"]), main(["report"])) == (0, 0)
    head, first, _, last, _ = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (head, first[:4]) == (
        ["run", "status", "step", "best", "lr"],
        ["runs/a/0.01", "finished", "9", "valid_loss"],
    )
    assert (last, "failed" in Path("runs/b/report.html").read_text("utf-8").lower()) == (
        ["runs/b", "failed", "1"],
        True,
    )
    assert in_a_browser("runs/report.html").count('class="best"') == 4


def test_a_run_that_says_it_is_running_is_so_only_while_it_holds_its_lock(capsys):
    trainer_for(Weight(), callbacks=[Hooks(on_step=lambda *_: main(["runs", "run"]))]).fit(
        ones(1), epochs=1, run_dir="run"
    )
    Path("run/run.json").write_text(Path("run/run.json").read_text().replace("finished", "running"))
    assert "running" in capsys.readouterr().out
    main(["runs", "run", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["status"] == "killed"


@pytest.mark.parametrize("loss", [0, 1e-320, -1e308, 1e308, 3, None])
def test_any_log_can_be_drawn(loss):
    shutil.copytree(ROOT / "tests/fixtures/format-1", "run")
    with Path("run/metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 9, "train_loss": loss, "valid_x": loss}) + '\n[]\n{"step": 1')
    assert not re.search(r'[", ](nan|inf)[", ]', treadle.report("run").read_text("utf-8"))


@pytest.mark.parametrize("edit", [{"best": {"score": 1}}, {"best": {"score": None, "step": 1}}, {"changes": [{}]}])
def test_an_edited_record_still_has_a_page_and_a_damaged_one_is_named(edit, capsys):
    for name in "ab":
        shutil.copytree(ROOT / "tests/fixtures/format-1", f"runs/{name}")
    Path("runs/a/run.json").write_text(json.dumps(json.loads(Path("runs/a/run.json").read_text()) | edit))
    Path("runs/b/run.json").write_text("{")
    assert "Learning" in treadle.report("runs").read_text("utf-8")
    assert "b is left out" in capsys.readouterr().err


def test_someone_elses_file_is_never_replaced():
    Path("run").mkdir()
    Path("run/report.html").write_text("mine")
    noisy_job().fit(run_dir="run")
    with pytest.raises(treadle.ConfigError, match="no report of Treadle's"):
        treadle.report("run")
    assert Path("run/report.html").read_text() == "mine"
    with pytest.raises(treadle.ConfigError, match="no run in"):
        treadle.report("nowhere")
