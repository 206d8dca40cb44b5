import json
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch

import treadle
from tests.helpers import Weight, log_of, trainer_for
from treadle.cli.main import main
from treadle.experiments.comparison import Result, compared, confidence_interval


def of(*rows, mode="min"):
    results = [
        (f"s{k}", {}, {seed: Result(float(score)) for seed, score in enumerate(row)}) for k, row in enumerate(rows)
    ]
    return compared(results, "loss", mode)


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 301])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_an_interval_covers_its_confidence_of_the_t_distribution(freedom, confidence):
    values = np.arange(freedom + 1.0)
    low, high = confidence_interval(values.tolist(), confidence)
    t = (high - values.mean()) / (values.std(ddof=1) / np.sqrt(len(values)))

    def area(end):  # with t = sqrt(freedom) * tan(angle), the density is proportional to a power of the cosine
        return end * np.mean(np.cos(end * (np.arange(10_000) + 0.5) / 10_000) ** (freedom - 1))

    assert area(np.arctan(t / np.sqrt(freedom))) / area(np.pi / 2) == pytest.approx(confidence)
    assert (low + high) / 2 == pytest.approx(values.mean())


def test_the_difference_is_paired_by_seed_as_in_scipy():
    first, second = [1, 5, 9, 2], [1.2, 5.3, 9.2, 2.25]
    _, other = of(first, second).results
    assert other.interval == pytest.approx(tuple(scipy.stats.ttest_rel(second, first).confidence_interval()))
    assert (other.mean, other.std) == pytest.approx((np.mean(second), np.std(second, ddof=1)))
    assert [of(first, second, mode=mode).results[1].verdict for mode in ("min", "max")] == ["worse", "better"]
    assert [of(*rows).results[1].verdict for rows in ([[1], [2]], [[1, 2], [1, 2]])] == ["unknown", "noise"]


@pytest.mark.parametrize("settings", [2, 5])
def test_identical_settings_are_rarely_called_different(settings):
    trials = np.random.default_rng(0).normal(size=(1000, settings, 3))
    alarms = [any(each.verdict in ("better", "worse") for each in of(*rows).results) for rows in trials]
    assert 0.02 < statistics.fmean(alarms) < 0.07


RECIPE = """
import os, torch
from tests.diagnose.jobs import job

def build(lr: float = 0.01, epochs: int = 2, fast: bool = False):
    with open("started", "a") as file:
        print(os.getpid(), file=file)
    if lr == 0.5 and torch.initial_seed() == 1 and not os.path.exists("mended"):
        raise ValueError("planted")
    made = job(lr=lr)
    made.options["epochs"] = epochs
    return made
"""


@pytest.mark.slow
def test_runs_are_ordinary_a_failure_is_reported_and_only_what_is_missing_runs_again(capsys, monkeypatch):
    def compare():
        status = main(["compare", "recipe.py", "--vary", "lr=1e-5,0.01,0.5", "--vary", "fast=true", "--json"])
        return status, json.loads(capsys.readouterr().out)["results"], Path("started").read_text().split()

    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("recipe.py").write_text(RECIPE)
    status, (_, good, failing), started = compare()
    assert (status, len(set(started)), good["verdict"]) == (1, 9, "better")
    assert (list(failing["scores"]), failing["failures"]) == (["0", "2"], {"1": "ValueError: planted"})
    assert failing["mean"] == pytest.approx(statistics.fmean(failing["scores"].values()))

    Path("mended").touch()
    status, results, started = compare()
    assert (status, len(started), results[1]) == (0, 11, good)
    assert json.loads(Path("runs/recipe-compare/comparison.json").read_text())["results"] == results
    assert Path("runs/recipe-compare/comparison.png").read_bytes().startswith(b"\x89PNG")
    assert main(["train", "recipe.py", "--fast", "--seed", "2"]) == 0
    assert log_of("runs/recipe") == log_of("runs/recipe-compare/lr=0.01,fast=true/seed-2")
    assert good["scores"]["2"] == min(line["valid_loss"] for line in log_of("runs/recipe"))
    assert (compare()[2][:-1], Path("started").read_text().count("\n")) == (started, 12)

    Path("recipe.py").write_text(RECIPE.replace("job(lr=lr)", "job(lr=2 * lr)"))
    assert main(["compare", "recipe.py", "--vary", "lr=0.01", "--vary", "fast=true", "--seeds", "1"]) == 1
    assert "optimizer.lr: was 0.01" in " ".join(capsys.readouterr().out.split())
    for name in ("recipe", "treadle_recipe"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_without_validation_the_score_is_the_last_epochs_and_longer_runs_do_not_count():
    def build(scale=1, epochs=1):
        return treadle.Job(
            trainer_for(Weight(1), lr=0), [scale * torch.tensor([k]) for k in (1.0, 1, 10)], epochs=epochs, log_every=2
        )

    assert treadle.compare(build, {"scale": [2]}, seeds=1, settings={"epochs": 2}).results[0].scores == {0: 8}
    assert "trained with epochs=2" in treadle.compare(build, {"scale": [2]}, seeds=1).results[0].failures[0]


@pytest.mark.parametrize("vary", [{}, {"rate": [1]}, {"lr": 0.1}, {"lr": [1, 1]}, {"seed": [1, 2]}])
def test_what_cannot_be_varied_is_refused_before_anything_runs(vary):
    with pytest.raises(treadle.ConfigError):
        treadle.compare(lambda lr=1: None, vary)
    assert not Path("runs").exists()
