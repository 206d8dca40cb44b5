"""What a run logs of its machine, and its warning when it waits for data."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import treadle
from tests.helpers import Weight, trainer_for
from treadle import Loader
from treadle.runs.usage import Usage
from treadle.training.hooks import data_wait

pytestmark = pytest.mark.filterwarnings(r"error:\[data-wait\]")


class Slow:
    def __init__(self, seconds, length=1000):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(())


@pytest.fixture
def _in_a_tenth_of_the_time(monkeypatch):
    monkeypatch.setattr(data_wait, "_INTERVAL", 0.1)
    monkeypatch.setattr(data_wait, "_WORTH_SAYING", 0.5)


def test_a_starved_run_is_warned_once_with_the_share_the_gain_and_the_remedy():
    with pytest.warns(treadle.TreadleWarning) as caught:
        trainer_for(Weight()).fit(Loader(Slow(0.05), shuffle=True), steps=140)
    [warning] = [each.message for each in caught]
    assert warning.code == "data-wait"
    assert all(part in str(warning) for part in ("% of its time", "times as fast", 'num_workers="auto"'))


def test_a_short_run_is_not_worth_a_warning():
    assert trainer_for(Weight()).fit(Loader(Slow(0.05), shuffle=True), steps=20)["data_wait"][0] > 0.5


@pytest.mark.usefixtures("_in_a_tenth_of_the_time")
def test_neither_is_a_slow_start_a_slow_model_or_a_slow_validation():
    def step(model, batch):
        time.sleep(0.06)
        return model(batch).mean()

    train = Loader(Slow(0), shuffle=True, num_workers=1, worker_init_fn=lambda _: time.sleep(2))
    history = trainer_for(Weight(), step=step).fit(train, Loader(Slow(0.2, 3)), steps=30, validate_every=10)
    assert history["data_wait"][0] > 0.5


@pytest.mark.usefixtures("_in_a_tenth_of_the_time")
def test_an_accelerator_that_is_busy_meanwhile_is_not_starved(monkeypatch):
    monkeypatch.setattr(Usage, "accelerator_busy", lambda _: 0.95)
    trainer_for(Weight()).fit(Loader(Slow(0.02), shuffle=True), steps=60, run_dir="run")
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])["accelerator_busy"] == 0.95


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads private memory")
@pytest.mark.parametrize("persistent", [False, True])
def test_cores_and_memory_include_the_workers(persistent):
    class Greedy(Slow):
        def __getitem__(self, index):
            self.held, end = torch.ones(50 * 2**20), time.process_time() + 0.3
            while time.process_time() < end:
                pass
            return 0

    usage, began = Usage(torch.device("cpu")), time.perf_counter()
    before = Usage(torch.device("cpu")).read()["memory_mib"]
    with Loader(Greedy(0, 2), num_workers=2, persistent_workers=persistent, multiprocessing_context="fork") as loader:
        list(loader)
        reading, seconds = usage.read(), time.perf_counter() - began
    assert reading["cpu_cores"] * seconds > 0.55
    assert (reading["memory_mib"] - before > 350) == persistent


def test_the_log_has_usage_and_the_history_has_not():
    lines = []
    history = trainer_for(Weight(), callbacks=[SimpleNamespace(on_log=lambda _, line: lines.append(line))]).fit(
        [torch.ones(1)], epochs=2, log_every=1
    )
    assert all({"examples_per_s", "data_wait", "cpu_cores", "memory_mib"} <= set(line) for line in lines)
    assert (len(lines), "cpu_cores" in history) == (2, False)


@pytest.mark.gpu
def test_the_accelerator_is_in_the_log():
    trainer_for(Weight(), device="auto").fit([torch.ones(1)], epochs=1, run_dir="run")
    assert json.loads(Path("run/metrics.jsonl").read_text())["accelerator_memory_mib"] > 0
