"""Read back through the trackers' own libraries."""

import contextlib
import os
from pathlib import Path

import pytest

import treadle
from tests.helpers import Crash, assert_equal, crash_at, finished, log_of, noisy_job

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


def crash_and_continue(make):
    """Step 8 is logged, lost, and made again."""
    for callbacks in ([crash_at(9)], []):
        with contextlib.suppress(Crash):
            job = noisy_job(trainer={"callbacks": [logger := make(), *callbacks]}, config={"a (b)": 1})
            job.fit(run_dir="run", epochs=4)
    return logger


def logged(column):
    return [(line["step"], pytest.approx(line[column])) for line in log_of("run") if column in line]


def test_tensorboard_has_one_curve_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_continue(treadle.TensorBoard)
    events = EventAccumulator("run/tensorboard").Reload()
    for column in ("train_loss", "valid_accuracy", "lr"):
        assert [(each.step, each.value) for each in events.Scalars(column)] == logged(column)


def test_mlflow_has_one_run_and_one_curve_after_a_resume(tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path / 'mlflow.db'}"
    logger, client = crash_and_continue(lambda: treadle.MLflow("tests", tracking_uri=uri)), mlflow.MlflowClient(uri)
    [run] = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    assert (run.info.run_id, run.info.status, run.data.params) == (logger.run_id, "FINISHED", {"a _b_": "1"})
    for column in ("train_loss", "valid_accuracy"):
        assert sorted((m.step, m.value) for m in client.get_metric_history(logger.run_id, column)) == logged(column)


@pytest.mark.parametrize("make", [lambda: treadle.TensorBoard("a file"), lambda: treadle.MLflow(tracking_uri="no://")])
def test_a_logger_that_fails_warns_once_and_changes_nothing(make):
    Path("a file").touch()
    with pytest.warns(treadle.TreadleWarning, match="logger-failed") as caught:
        outcome = finished(noisy_job(trainer={"callbacks": [make()]}))
    assert sum(isinstance(each.message, treadle.TreadleWarning) for each in caught) == 1
    assert_equal(outcome, finished(noisy_job()))
