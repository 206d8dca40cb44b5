"""num_workers="auto": the rule on simulated machines, then with real workers."""

import functools
import itertools
import math
import os
import random
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.data.toy_datasets import Counting, mark_dataset
from tests.helpers import METHODS, Weight, assert_equal, trainer_for, workers_alive
from treadle import Loader
from treadle.data import Stream, per_worker
from treadle.data.workers import machine
from treadle.data.workers.tuner import BatchTiming, Limits, Tuner

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's affinity")


def simulate(tuner, *, cpu, io=0.0, step=0.0, cores=4, disk=0.0, seconds=60, start=0.02, batches=math.inf, most=64):
    """The count at each batch. `disk` is the least time between batches that the storage allows."""
    counts, noise, clock, due = [], random.Random(0), 0.0, 0.0
    while clock < seconds:
        count, load = tuner.count, max(cpu + io, disk * tuner.count)
        period = max(load / count, cpu / cores, step + 1e-4) if count else load + step
        period *= noise.uniform(0.97, 1.03)
        clock += period
        if clock >= due and tuner.add(BatchTiming(max(period - step, 0), step, load, cpu)):
            due = clock + tuner.decide(Limits(cores, 0, most, "at most", start, batches))
        counts.append(count)
    return counts


@pytest.mark.parametrize(
    ("machine", "count", "reason"),
    [
        ({"cpu": 2e-4, "seconds": 2}, 0, "quicker to load here"),
        ({"cpu": 0.002, "step": 0.5}, 0, "negligible"),
        ({"cpu": 0.05}, 4, "bound by the CPU"),
        ({"cpu": 0.05, "cores": 1.5}, 2, "1.5 cores"),
        ({"cpu": 0.05, "step": 0.04, "cores": 64}, 2, "keeps up"),
        ({"cpu": 0.01, "io": 0.04}, 20, "waits for I/O"),
        ({"cpu": 0.001, "io": 0.1, "step": 0.01}, 13, "keeps up"),
        ({"cpu": 0.001, "io": 0.1, "most": 6}, 6, "at most"),
        ({"cpu": 0.05, "start": 1.0, "batches": 20}, 0, "too short"),
    ],
)
def test_the_count_that_it_settles_on(machine, count, reason):
    counts = simulate(tuner := Tuner(0), **machine)
    assert set(counts[len(counts) // 2 :]) == {count}
    assert reason in tuner.reason


def test_workers_that_gain_nothing_are_given_up_and_seldom_tried_again():
    counts = simulate(Tuner(0), cpu=0.001, io=0.02, disk=0.021, seconds=600)
    assert counts.count(0) > 0.9 * len(counts)


def test_a_rise_too_small_to_measure_is_not_tried_and_does_not_hold_back_a_larger_one():
    tuner, load = Tuner(0), {"cpu": 0.001, "io": 0.1, "seconds": 2}
    assert simulate(tuner, most=40, **load)[-1] == 40
    assert set(simulate(tuner, most=42, **load)) == {40}
    assert simulate(tuner, most=60, **load)[-1] == 60


def test_it_follows_data_that_becomes_cheap_and_dear_again():
    tuner = Tuner(0)
    phases = [{"io": 0.1, "cpu": 0.002}, {"cpu": 0.002}, {"cpu": 1e-4}, {"io": 0.1, "cpu": 0.002}]
    assert [simulate(tuner, step=0.01, seconds=100, **phase)[-1] for phase in phases] == [13, 1, 0, 13]


@pytest.fixture
def machine_of(monkeypatch):
    def make(cores, files, launcher=None, **variables):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text + "\n")
        monkeypatch.setattr(machine, "_GROUPS", Path("groups"))
        monkeypatch.setattr(machine, "_MEMBERSHIP", Path("member"))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range((pid and launcher) or cores), raising=False)
        monkeypatch.setattr(os, "environ", variables)

    return make


V1 = {"member": "3:cpu,cpuacct:/docker/x", "groups/cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "options", "cores"),
    [
        ({}, {}, 16),
        ({"member": "0::/", "groups/cpu.max": "max 100000"}, {}, 16),
        ({"member": "0::/a/b", "groups/a/b/cpu.max": "max 100000", "groups/a/cpu.max": "250000 100000"}, {}, 2.5),
        (V1 | {"groups/cpu,cpuacct/cpu.cfs_quota_us": "300000"}, {}, 3),
        (V1 | {"groups/cpu,cpuacct/cpu.cfs_quota_us": "-1"}, {}, 16),
        ({}, {"LOCAL_WORLD_SIZE": "4"}, 4),
        ({}, {"SLURM_STEP_TASKS_PER_NODE": "8(x2),3"}, 2),
        ({}, {"LOCAL_WORLD_SIZE": "4", "launcher": 64}, 16),
        ({"member": "0::/", "groups/cpu.max": "800000 100000"}, {"LOCAL_WORLD_SIZE": "4"}, 2),
    ],
)
def test_the_cores_that_a_rank_may_use(machine_of, files, options, cores):
    machine_of(16, files, **options)
    assert machine.usable_cores() == cores


def test_a_containers_memory_limit_counts(machine_of):
    machine_of(1, {"member": "0::/", "groups/memory.max": "1000"})
    assert sum(machine.usable_memory()) == 1000


class Costly:
    def __init__(self, size, wait=0.0, compute=0.0):
        self.size, self.wait, self.compute = size, wait, compute

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        until = time.thread_time() + self.compute
        while time.thread_time() < until:
            pass
        if self.wait:
            time.sleep(self.wait)
        return index, torch.rand(()), os.getpid()


def forked(dataset, **options):
    if "fork" not in METHODS:
        pytest.skip("needs workers that start quickly")
    return Loader(dataset, **{"num_workers": "auto", "seed": 0, "multiprocessing_context": "fork"} | options)


def processes(batches):
    return {int(batch[2]) for batch in batches} - {os.getpid()}


def test_cheap_data_stays_here_and_it_says_so_once(capsys):
    loader = forked(Costly(300))
    assert not processes([*loader, *loader])
    assert capsys.readouterr().err.count('num_workers="auto" chose 0: ') == 1


@linux
def test_reads_that_wait_get_more_workers_than_cores_and_the_batches_stay_the_same():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        waiting, computing = list(forked(Costly(300, wait=0.02))), list(forked(Costly(100, compute=0.01)))
    finally:
        os.sched_setaffinity(0, allowed)
    assert len(processes(waiting)) > 4
    assert len(processes(computing[-10:])) <= 1
    assert_equal([batch[:2] for batch in waiting], [batch[:2] for batch in forked(Costly(300), num_workers=0)])
    assert not workers_alive()


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    "dataset", [Costly(90), Stream([range(30)] * 3, iter, shuffle=True, buffer=7, transform=Costly(0).__getitem__)]
)
def test_any_changes_of_count_in_the_middle_of_an_epoch_leave_the_batches_alone(dataset, persistent, monkeypatch):
    counts, draw = itertools.cycle([2, 2, 3, 1, 0, 1, 0, 0, 3, 0, 2]), random.Random(0)

    def decide(tuner, _):
        tuner.count = next(counts)
        return 0

    monkeypatch.setattr(Tuner, "add", lambda *_: draw.random() < 0.3)
    monkeypatch.setattr(Tuner, "decide", decide)
    with forked(dataset, persistent_workers=persistent) as loader, forked(dataset, num_workers=0) as alone:
        batches = [*loader, *loader]
        assert_equal([batch[:2] for batch in batches], [batch[:2] for batch in [*alone, *alone]])
    assert len(processes(batches)) > 5
    assert not workers_alive()


def test_it_stays_here_with_an_open_file_or_a_batch_that_cannot_be_sent(capsys):
    dataset = Costly(40, wait=0.02)
    assert [batch() for batch in forked(dataset, collate_fn=lambda rows: lambda: rows[0][0])] == list(range(40))
    assert "chose 0: a worker cannot send back batch" in capsys.readouterr().err
    with open(__file__) as dataset.file:
        assert not processes(forked(dataset))
    assert "chose 0: dataset.file is open" in capsys.readouterr().err


@pytest.mark.parametrize("dataset", [Costly(120, wait=0.025), Counting()])
def test_it_stays_here_if_workers_cannot_start(dataset, capsys):
    options = {"collate_fn": lambda rows: rows[0][0], "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = Loader(dataset, num_workers="auto", **options)
    assert list(loader) == list(range(getattr(dataset, "size", 12)))
    assert loader.chosen_workers == 0
    assert "chose 0: collate_fn" in capsys.readouterr().err


@linux
@pytest.mark.parametrize(
    ("mode", "wrap", "gets_workers"),
    [("rb", functools.cache, True), ("r+b", functools.cache, False), ("r+b", per_worker, True)],
)
def test_a_file_that_is_opened_on_first_use_is_never_shared(mode, wrap, gets_workers):
    Path("bytes").write_bytes(bytes(range(200)))
    file = wrap(lambda: open("bytes", mode, buffering=0))  # noqa: SIM115

    def read(rows):
        file().seek(rows[0])
        time.sleep(0.01)
        return file().read(1)[0], None, os.getpid()

    batches = list(forked(range(120), collate_fn=read))
    file().close()
    assert [batch[0] for batch in batches] == list(range(120))
    assert (len(processes(batches)) > 1) == gets_workers


def test_a_worker_init_fn_always_gets_its_worker():
    assert list(Loader([0, 1], None, num_workers="auto", worker_init_fn=mark_dataset)) == [100, 1]


@pytest.mark.parametrize("progress", [False, True])
def test_in_a_run_it_speaks_through_the_display(progress, capsys):
    trainer_for(Weight(), progress=progress).fit(Loader(torch.ones(3), num_workers="auto"), epochs=1)
    output = capsys.readouterr()
    assert ("chose 0" in output.out, output.err) == (progress, "")
