"""Runs in S3, against a server on loopback."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

import treadle
from tests.distributed.launching import ENVIRONMENT, free_port
from tests.helpers import Hooks, assert_equal, finished, log_of, noisy_job, noisy_model, stop_at
from tests.runs.store import script
from tests.s3 import BUCKET, Proxy, environment, s3_server
from treadle.runs.location import location_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with s3_server() as port:
        yield port


@pytest.fixture
def proxy(server, tmp_path, monkeypatch):
    with Proxy(server) as proxy:
        for name, value in environment(proxy.port, tmp_path / "cache").items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(proxy, tmp_path):
    return f"s3://{BUCKET}/runs/{tmp_path.name}"


def wait_for_retries(proxy):
    refused = proxy.refused
    for _ in range(30_000):
        if proxy.refused >= refused + 2:
            return
        threading.Event().wait(0.01)
    raise TimeoutError


def test_a_machine_with_an_empty_disk_resumes_to_the_same_bits_and_log(url):
    expected = finished(noisy_job(), run_dir="local")
    noisy_job(trainer={"callbacks": [stop_at(4)]}).fit(run_dir=url)
    shutil.rmtree(os.environ["TREADLE_CACHE"])
    job = noisy_job()
    assert_equal(finished(job, run_dir=url), expected)
    assert len(job.train.dataset.read) < 30
    assert log_of(location_of(url).to_read().file("metrics.jsonl").parent) == log_of("local")
    loaded = [treadle.load_weights(noisy_model(), each).state_dict() for each in (url, "local")]
    assert_equal(*loaded)


@contextlib.contextmanager
def ranks_training(url, count):
    """Yields the processes once they are in step 13."""
    group = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", script.__name__, url]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(count):
            env = ENVIRONMENT | os.environ | (group | {"RANK": str(rank)} if count > 1 else {})
            env["PYTHONPATH"] = ENVIRONMENT["PYTHONPATH"]
            processes.append(stack.enter_context(subprocess.Popen(command, env=env, **options)))
            stack.callback(processes[-1].kill)
        assert processes[0].stdout.readline() == "paused\n"
        yield processes


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_after_sigterm_in_an_outage_no_rank_exits_until_the_store_has_the_checkpoint(url, proxy):
    with ranks_training(url, 2) as processes:
        proxy.down()
        for process in processes:
            os.killpg(process.pid, signal.SIGTERM)
        print(file=processes[0].stdin, flush=True)
        while not list(location_of(url).path.glob("checkpoints/step-00000013.pt")):
            assert processes[0].poll() is None
            threading.Event().wait(0.01)
        wait_for_retries(proxy)
        assert [process.poll() for process in processes] == [None, None]
        proxy.up()
        assert processes[1].wait(300) == 128 + signal.SIGTERM
        run = location_of(url).to_read()
        assert run.latest()["position"]["step"] == 13
        assert run.record["status"] == "interrupted"
        assert "imported" not in processes[0].stdout.read()
    assert {2, 4, 9} <= set(location_of(f"{url}-sharded").to_read().steps())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_after_a_kill_in_an_outage_the_local_copy_is_continued_and_uploaded(url, proxy):
    expected = finished(script.job(), run_dir="local")
    with ranks_training(url, 1) as (process,):
        proxy.down()
        os.killpg(process.pid, signal.SIGKILL)
    proxy.up()
    steps = []
    assert_equal(finished(script.job(Hooks(on_step=lambda _, line: steps.append(line["step"]))), run_dir=url), expected)
    assert steps[0] in (11, 13)  # the save of step 12 may not have finished
    assert log_of(location_of(url).to_read().file("metrics.jsonl").parent) == log_of("local")


def test_training_goes_on_through_an_outage_and_the_retries_draw_no_random_number(url, proxy):
    expected = finished(noisy_job(), run_dir="local")
    undisturbed = []

    def on_step(trainer, record):
        if record["step"] == 2:
            proxy.down()
        if record["step"] == 8:
            before = random.getstate()
            wait_for_retries(proxy)
            undisturbed.append(random.getstate() == before)
            proxy.up()

    assert_equal(finished(noisy_job(trainer={"callbacks": [Hooks(on_step=on_step)]}), run_dir=url), expected)
    assert undisturbed == [True]
    assert location_of(url).to_read().latest()["position"]["step"] == 9


def test_an_upload_that_is_cut_in_the_middle_is_sent_again(url, proxy):
    def wide():
        return torch.nn.Sequential(torch.nn.Linear(4, 20_000), torch.nn.Linear(20_000, 2))

    noisy_job(model=wide, epochs=1).fit(run_dir="local")
    proxy.cut_after(1_000_000)
    noisy_job(model=wide, epochs=1).fit(run_dir=url)
    assert proxy.was_cut.is_set()
    assert_equal(*(treadle.load_weights(wide(), each, "last").state_dict() for each in (url, "local")))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("s3://no-such-bucket/run", "s3://no-such-bucket/run .*does not exist.*that its bucket exists"),
        ("s3://bad bucket/run", "Invalid bucket name.*Check the URL"),
        ("s3://", "names no place in a store"),
        (f"s3://KEY:hunter2/hunter2@{BUCKET}/run", "takes no user, password or query .* Give s3://bucket/run,"),
        (f"s3://{BUCKET}/run?token=hunter2", "takes no user, password or query .* Give s3://bucket/run,"),
    ],
)
def test_a_bad_url_is_refused_before_training(proxy, bad, message):
    job = noisy_job()
    with pytest.raises(treadle.ConfigError, match=message) as caught:
        job.fit(run_dir=bad)
    assert "hunter2" not in str(caught.value)
    assert job.train.dataset.read == []
    assert os.listdir() == []


def test_keys_that_the_store_rejects_are_refused_before_training(url, monkeypatch):
    monkeypatch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)  # from now on, moto checks the keys
    job = noisy_job()
    with pytest.raises(treadle.ConfigError, match=rf"cannot write to {url} \(PermissionError.*Check the credentials"):
        job.fit(run_dir=url)
    assert job.train.dataset.read == []
