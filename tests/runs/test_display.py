"""Progress and plots."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

import treadle
from tests.helpers import ROOT, Weight, noisy_job, ones, trainer_for
from treadle.runs import progress


def test_without_a_terminal_progress_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress.PlainProgress, "interval", 3600)
    noisy_job(trainer={"progress": True}).fit()
    output = capsys.readouterr().out
    first = r"epoch 1/3  step 3/9  train_loss \S+  valid_loss \S+  valid_accuracy \S+  lr 0.05  \S+ examples/s  "
    assert re.match(first + r"data wait \d+%  \w+s left  best\n", output)
    assert (output.count("\n"), "\x1b" in output, "\r" in output) == (4, False, False)


def test_progress_off_prints_nothing(capsys):
    noisy_job().fit(run_dir="run")
    assert capsys.readouterr() == ("", "")


LIVE = """
import time, treadle
from tests.helpers import *
slow = lambda model, x: (time.sleep(0.1), treadle.Output(model(x), logs={"[/red]:smile:": 1}))[1]
trainer_for(Weight(), step=slow, progress=True).fit(ones(9), epochs=1)
"""


def test_a_terminal_gets_a_live_bar_and_its_cursor_back():
    ours, theirs = pytest.importorskip("pty").openpty()
    env = os.environ | {"PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen([sys.executable, "-c", LIVE], stdout=theirs, env=env) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    text = output.decode()
    assert process.returncode == 0
    assert re.search(r"(?s)━.*step [2-8]/9.*loss -\S+  lr 1  \S+ examples/s  data wait \d+%  \w+s left", text)
    assert re.search(r"train_loss  train_\[/red\]:smile:(?s:.*) 1 +9 +-4.000 +1.000", text)
    assert text.rfind("\x1b[?25h") > text.rfind("\x1b[?25l")


def test_the_plot_has_a_panel_for_each_quantity():
    job = noisy_job()
    job.valid = {"clean": job.valid, "cost in $_$": job.valid}
    history = job.fit()
    loss, accuracy, rate = history.plot("curves.png").axes
    assert [axes.get_title() for axes in (loss, accuracy, rate)] == ["loss", "accuracy", "learning rate"]
    curves = [history[name] for name in ("train_loss", "valid_clean_loss", "valid_cost in $_$_loss")]
    assert [list(line.get_ydata()) for line in loss.lines] == curves
    assert (loss.get_xlabel(), list(loss.lines[0].get_xdata())) == ("epoch", [1, 2, 3])
    assert matplotlib.image.imread("curves.png").std() > 0


def test_a_plot_without_a_path_writes_nothing_and_an_empty_one_works():
    matplotlib.use("agg")
    assert trainer_for(Weight()).fit(ones(3), steps=4).plot().axes[0].get_xlabel() == "step"
    assert not list(Path().iterdir())
    assert not treadle.History().plot("empty.svg").axes[0].lines
