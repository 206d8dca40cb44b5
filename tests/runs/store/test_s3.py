"""Runs in S3, against a server on loopback."""

import os
import random
import shutil
import threading

import pytest
import torch

import treadle
from tests.helpers import Hooks, assert_equal, finished, log_of, noisy_job, noisy_model, stop_at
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


def test_training_goes_on_through_an_outage_and_the_retries_draw_no_random_number(url, proxy):
    expected = finished(noisy_job(), run_dir="local")
    undisturbed = []

    def on_step(trainer, record):
        if record["step"] == 2:
            proxy.down()
        if record["step"] == 8:
            before, refused = random.getstate(), proxy.refused
            while proxy.refused < refused + 2:
                threading.Event().wait(0.01)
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
