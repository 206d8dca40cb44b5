"""Signals, kills and locks, with real processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import treadle
from tests.helpers import ROOT, assert_equal, assert_gone, checkpoints, files_in, finished, noisy_job, on_disk
from tests.runs.script import job_with

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@contextlib.contextmanager
def script(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command, env = [sys.executable, "-m", "tests.runs.script", *arguments], os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def paused(process):
    """Wait for the script to pause, and return its workers."""
    assert process.stdout.readline() == "paused\n", process.stderr.read()
    return psutil.Process(process.pid).children(recursive=True)


def assert_resumes_to_the_reference(loader):
    expected = finished(job_with(loader), run_dir="reference")
    assert_equal(finished(job_with(loader), run_dir="run"), expected)
    assert_equal(on_disk("run"), on_disk("reference"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "where", "loader", "step"),
    [
        (signal.SIGTERM, "training", "workers", 13),
        (signal.SIGTERM, "validation", "workers", 20),
        (signal.SIGTERM, "training", "stock", 13),
        (signal.SIGINT, "training", "workers", 13),
        (signal.SIGINT, "validation", "none", 20),
    ],
)
def test_a_signal_to_the_whole_group_finishes_the_step_and_saves(number, where, loader, step):
    with script("pause_in", where, loader) as process:
        workers = paused(process)
        assert len(workers) >= (0 if loader == "none" else 2)
        forked = [worker for worker in workers if worker.cmdline() == process.args]
        os.killpg(process.pid, number)
        if loader == "stock":
            assert len(forked) == 2
            assert_gone(forked)  # they die mid-step, which torch would raise
        output, errors = process.communicate("\n", timeout=60)
        assert process.returncode in (128 + number, -number), errors
        assert_gone(workers)
    assert f"Interrupted at step {step}. Saved in run" in output
    assert checkpoints("run")[-1].name == f"step-{step:08d}.pt"
    assert json.loads(Path("run/run.json").read_text())["status"] == "interrupted"
    assert_resumes_to_the_reference(loader)


@pytest.mark.slow
def test_a_second_ctrl_c_ends_a_step_that_hangs():
    with script("hang") as process:
        workers = paused(process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "heard\n"  # or the two might arrive as one
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) != 0
        assert_gone(workers)
    assert_resumes_to_the_reference("none")


def test_the_programs_own_handler_runs_after_the_save():
    with script("own_handler") as process:
        paused(process)
        process.terminate()
        assert "requeued True" in process.communicate("\n", timeout=60)[0]
        assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_second_process_is_refused_until_the_first_is_killed():
    with script("pause_in", "training", "stock") as process:
        workers, before = paused(process), files_in("run")
        with pytest.raises(treadle.ResumeError, match="in use"):
            job_with("stock").fit(run_dir="run")
        assert files_in("run") == before
        for worker in workers:
            worker.suspend()  # so they outlive their parent, and must not hold its lock
        process.kill()
        process.wait()
        assert_resumes_to_the_reference("stock")
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()
        assert_gone(workers)


@pytest.mark.slow
def test_a_kill_at_any_write_loses_nothing():
    with script("kill_at_each_write") as process:
        errors = process.communicate(timeout=600)[1]
        assert process.returncode == 0, errors
    runs, expected = sorted(Path().glob("run*")), on_disk("reference")
    assert any(list(run.glob("checkpoints/*-tmp")) for run in runs)
    assert any(checkpoints(run) and not (run / "best.pt").exists() for run in runs)
    for run in runs:
        noisy_job().fit(run_dir=run)
        assert_equal(on_disk(run), expected, str(run))
        assert not list(run.rglob("*-tmp"))


def test_fit_puts_handlers_back_and_works_off_the_main_thread():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    expected, job, results = finished(noisy_job()), noisy_job(), []
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    thread = threading.Thread(target=lambda: results.append(finished(job, run_dir="run")))
    thread.start()
    thread.join()
    assert_equal(results, [expected])
