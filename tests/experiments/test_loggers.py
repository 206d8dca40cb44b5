"""Read back through the trackers' own libraries."""

import contextlib
import http.server
import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from PIL import Image

import treadle
from tests.helpers import ROOT, Crash, Hooks, assert_equal, checkpoints, crash_at, finished, log_of, noisy_job
from treadle.runs import backlog
from treadle.runs import logger as base

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


@pytest.fixture(autouse=True)
def _patient(monkeypatch, tmp_path):
    """A busy machine must not make a healthy tracker late."""
    monkeypatch.setattr(base, "_WAIT_SECONDS", 300)
    monkeypatch.setattr(base, "_SILENT_SECONDS", 300)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))


def sampler():
    def on_log(trainer, record):
        step = record["step"]
        trainer.log({"mine": step / 2, "text": f"*{step}*", "grid": torch.full((3, 2, 2), step, dtype=torch.uint8)})

    return Hooks(on_log=on_log, on_end=lambda trainer, _: trainer.log({"test": 0.5, "last": "the end"}))


SAMPLED = [2, 4, 6, 8, 10, 12]


def crash_and_continue(make):
    """Step 8 is logged, lost, and made again. Then the finished run is opened once more."""
    for callbacks in ([crash_at(9)], [], []):
        with contextlib.suppress(Crash):
            job = noisy_job(trainer={"callbacks": [logger := make(), sampler(), *callbacks]}, config={"a (b)": 1})
            job.fit(run_dir="run", epochs=4)
    assert "logger-failed" not in json.loads(Path("run/run.json").read_bytes())["warnings"]
    return logger


def logged(column):
    return [(line["step"], pytest.approx(line[column])) for line in log_of("run") if column in line]


def test_tensorboard_has_one_curve_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as ServersAccumulator

    crash_and_continue(treadle.TensorBoard)
    events = EventAccumulator("run/tensorboard", {"images": 0, "tensors": 0, "scalars": 0}).Reload()
    for column in ("train_loss", "valid_accuracy", "lr", "grad_norm", "count", "mine", "test"):
        assert [(each.step, each.value) for each in events.Scalars(column)] == logged(column)
    assert [each.step for each in events.Images("grid")] == SAMPLED
    events = ServersAccumulator("run/tensorboard").Reload()  # the older reader does not drop the text of lost steps
    texts = [(each.step, each.tensor_proto.string_val[0].decode()) for each in events.Tensors("text/text_summary")]
    assert texts == [(step, f"    *{step}*") for step in SAMPLED]
    assert len(events.Tensors("last/text_summary")) == 1


def test_mlflow_has_one_run_and_one_curve_after_a_resume(tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    logger, client = crash_and_continue(lambda: treadle.MLflow("tests", tracking_uri=uri)), mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params) == (logger.run_id, "FINISHED", {"a _b_": "1"})
    for column in ("train_loss", "valid_accuracy", "mine", "test"):
        assert sorted((m.step, m.value) for m in client.get_metric_history(logger.run_id, column)) == logged(column)
    media = Path(client.download_artifacts(logger.run_id, "media"))
    assert [path.read_text() for path in sorted(media.glob("*text.txt"))] == [f"*{step}*" for step in SAMPLED]
    assert [Image.open(path).getpixel((0, 0))[0] for path in sorted(media.glob("*.png"))] == SAMPLED


def test_a_callback_has_the_mlflow_runs_id_from_the_start(tmp_path):
    ids = []
    logger = treadle.MLflow(tracking_uri=f"sqlite:///{tmp_path / 'mlflow.db'}")
    noisy_job(trainer={"callbacks": [logger, Hooks(on_start=lambda *_: ids.append(logger.run_id))]}).fit(run_dir="run")
    assert ids == Path("run/mlflow-run.txt").read_text().split()


def wandb_records(kind):
    """The records of one kind that W&B wrote offline, over all sessions. Its files are in LevelDB's log format."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # W&B's own process may not have closed the files yet
    for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        data, at, pieces = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left_in_block := -at % 32768) and left_in_block < 7:
                at += left_in_block
                continue
            size, is_whole = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6] in (1, 4)
            pieces += data[at + 7 : at + 7 + size]
            at += 7 + size
            if is_whole and at <= len(data):
                record, pieces = Record.FromString(pieces), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def wandb_curve(name):
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.item}
        for record in wandb_records("history")
    ]
    return [(row["_step"], row[name]) for row in rows if name in row and row["step"] == row["_step"]]


@pytest.mark.slow
def test_wandb_has_one_run_and_one_curve_after_a_resume():
    crash_and_continue(lambda: treadle.WandB("tests", tags=["a"]))
    [(_, project, name, tags)] = {(r.run_id, r.project, r.display_name, *r.tags) for r in wandb_records("run")}
    assert (project, name, tags) == ("tests", "run", "a")
    assert {(each.key, each.value_json) for r in wandb_records("config") for each in r.update} >= {("a (b)", "1")}
    assert [each.exit_code for each in wandb_records("exit")] == [1, 0, 0]
    for column in ("train_loss", "valid_accuracy", "grad_norm", "mine", "test"):
        assert wandb_curve(column) == logged(column)
    assert wandb_curve("text") == [(step, f"*{step}*") for step in SAMPLED]
    pictures = [next(Path("run/wandb").glob(f"offline-*/files/{path}")) for _, path in wandb_curve("grid/path")]
    assert [Image.open(path).getpixel((0, 0))[0] for path in pictures] == SAMPLED


@pytest.mark.parametrize(("settings", "commit"), [({}, "abc123"), ({"disable_git": True}, "")])
def test_wandb_has_the_commit_and_its_thread_runs_no_program(settings, commit, monkeypatch):
    """A worker that is forked meanwhile would keep the program's pipes open, and the thread would wait for ever."""
    threads, start = [], subprocess.Popen.__init__

    def noting_thread(*arguments, **options):
        threads.append(threading.current_thread())
        start(*arguments, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", noting_thread)
    monkeypatch.setattr("platform._uname_cache", None)
    monkeypatch.setattr("platform._platform_cache", {})
    monkeypatch.setattr("treadle.experiments.loggers.git_state", lambda: {"commit": "abc123"})
    noisy_job(trainer={"callbacks": [treadle.WandB("tests", settings=settings), sampler()]}).fit(run_dir="run")
    assert set(threads) == {threading.main_thread()}
    assert {run.git.commit for run in wandb_records("run")} == {commit}


def test_wandb_refuses_a_keyword_that_init_lacks():
    with pytest.raises(treadle.ConfigError, match="has no tag"):
        treadle.WandB("tests", tag="a")


@pytest.mark.parametrize("name", ["TensorBoard", "MLflow", pytest.param("WandB", marks=pytest.mark.slow)])
def test_a_trackers_thread_does_not_draw_from_the_global_generator(name, tmp_path, recwarn):
    arguments = {"MLflow": {"tracking_uri": f"sqlite:///{tmp_path / 'mlflow.db'}"}, "WandB": {"project": "tests"}}
    trackers = base.Loggers([getattr(treadle, name)(**arguments.get(name, {}))])
    before = random.getstate()
    trackers.begin(base.Start(None, {"a": 1}, 0))
    trackers.send({"step": 1, "loss": 0.5})
    trackers.close("finished")
    assert random.getstate() == before
    assert not [each for each in recwarn if each.category is treadle.TreadleWarning]


class Unavailable(http.server.BaseHTTPRequestHandler):
    """Answers 503, once the test lets it answer at all."""

    def do_GET(self):
        self.server.asked.release()
        self.server.may_answer.wait()
        with contextlib.suppress(OSError):  # the client has gone
            self.send_error(503)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")  # so that no thread outlives the test for long
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Unavailable) as server:
        server.asked, server.may_answer = threading.Semaphore(0), threading.Event()
        server.uri = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def one_warning(job):
    with pytest.warns(treadle.TreadleWarning, match="logger-failed") as caught:
        outcome = finished(job, run_dir="run")
    [warning] = [each.message for each in caught if isinstance(each.message, treadle.TreadleWarning)]
    assert json.loads(Path("run/run.json").read_bytes())["warnings"]["logger-failed"] in str(warning)
    assert "logger-failed" in Path("run/report.html").read_text("utf-8")
    assert_equal(outcome, finished(noisy_job()))
    return str(warning)


def test_a_server_that_answers_503_costs_one_warning_and_no_draw(server):
    def let_it_fail_during_a_step(*_):
        if not server.may_answer.is_set():
            server.may_answer.set()
            for _ in range(3):
                assert server.asked.acquire(timeout=300)

    job = noisy_job(trainer={"callbacks": [treadle.MLflow(tracking_uri=server.uri)]})
    job.trainer.model.register_forward_pre_hook(let_it_fail_during_a_step)
    assert "503" in one_warning(job)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (None, "after the run ended"),
        ((backlog, "_MAX_BYTES", 2000), "too far behind"),
        ((base, "_SILENT_SECONDS", -1), "not answered"),
    ],
)
def test_a_run_trains_saves_and_ends_while_its_server_hangs(server, monkeypatch, limit, message):
    monkeypatch.setattr(base, "_WAIT_SECONDS", 0)
    if limit:
        monkeypatch.setattr(*limit)
    once_asked = Hooks(on_start=lambda *_: server.asked.acquire(timeout=300))
    job = noisy_job(workers=2, trainer={"callbacks": [treadle.MLflow(tracking_uri=server.uri), once_asked]})
    assert message in one_warning(job)
    assert checkpoints("run")[-1].name == "step-00000009.pt"


# W&B's own process waits for as long as the server hangs, and ends soon after that.
PATIENT = {"init_timeout": 3600, "x_graphql_timeout_seconds": 3600, "x_graphql_retry_max": 1, "finish_timeout": 1}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGTERM")
@pytest.mark.parametrize(
    "tracker", ["MLflow(tracking_uri=uri)", f"WandB('tests', settings={PATIENT})"], ids=["MLflow", "WandB"]
)
def test_a_signalled_process_saves_and_exits_while_its_server_hangs(server, tracker):
    script = f"""
import sys, treadle
from tests.helpers import Hooks, noisy_job
from treadle.runs import logger

logger._WAIT_SECONDS, uri = 0, sys.argv[1]
waiting = Hooks(on_step=lambda *_: print(flush=True) or sys.stdin.read())
noisy_job(trainer={{"callbacks": [treadle.{tracker}, waiting]}}).fit(run_dir="run")
"""
    environment = os.environ | {"WANDB_MODE": "online", "WANDB_BASE_URL": server.uri, "WANDB_API_KEY": "0" * 40}
    environment.pop("WANDB_SERVICE", None)  # the address of W&B's process for the offline tests
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    environment["MLFLOW_HTTP_REQUEST_TIMEOUT"] = "3600"
    with open("errors", "wb") as file:  # not a pipe, which W&B's process would keep open
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": file}
        process = subprocess.Popen([sys.executable, "-c", script, server.uri], env=environment, **streams)
    try:
        process.stdout.readline()
        assert server.asked.acquire(timeout=300)
        process.send_signal(signal.SIGTERM)
        process.stdin.close()
        process.wait(timeout=300)
    finally:
        process.kill()
        process.stdout.close()
    errors = Path("errors").read_text("utf-8")
    assert process.returncode == 128 + signal.SIGTERM, errors
    assert errors.count("[logger-failed]") == 1
    assert checkpoints("run")[-1].name == "step-00000001.pt"


@pytest.mark.parametrize("make", [lambda: treadle.TensorBoard("a file"), lambda: treadle.MLflow(tracking_uri="no://")])
def test_a_logger_that_fails_warns_once_and_changes_nothing(make):
    Path("a file").touch()
    with pytest.warns(treadle.TreadleWarning, match="logger-failed") as caught:
        outcome = finished(noisy_job(trainer={"callbacks": [make()]}))
    assert sum(isinstance(each.message, treadle.TreadleWarning) for each in caught) == 1
    assert_equal(outcome, finished(noisy_job()))
