"""Callbacks that send a run's log to a tracker. One that fails gives a warning, and the run goes on."""

import os
import re
import time
from pathlib import Path

from treadle.core.errors import missing_extra
from treadle.runs.experiment import flattened
from treadle.runs.logger import Logger, Start
from treadle.runs.stored import as_text


class TensorBoard(Logger):
    """A callback that logs to TensorBoard, by default in `<run_dir>/tensorboard`. Resuming drops lost steps."""

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise missing_extra("tensorboard", "tensorboard") from None
        self.log_dir = log_dir
        self._writer_class = SummaryWriter

    def _open(self, start: Start) -> None:
        folder = self.log_dir or (start.run_dir and Path(start.run_dir, "tensorboard"))
        # TensorBoard reads files in name order, and names begin with the time in seconds. So wait for a new second.
        while folder and any(Path(folder).glob(f"events.out.tfevents.{int(time.time()):010d}.*")):
            time.sleep(0.1)
        is_shared = self.log_dir is not None and not start.step  # the folder may hold another run's events
        purge_step = None if is_shared else start.step + 1
        self._writer = self._writer_class(folder and os.fspath(folder), purge_step=purge_step)

    def _write(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def _close(self, status: str) -> None:
        self._writer.close()


class MLflow(Logger):
    """A callback that logs to one MLflow run in `experiment`, also after resuming. The URI defaults to MLflow's own."""

    def __init__(
        self, experiment: str = "treadle", *, tracking_uri: str | None = None, name: str | None = None
    ) -> None:
        super().__init__()
        try:
            import mlflow
        except ImportError:
            raise missing_extra("mlflow", "mlflow") from None
        self.experiment, self.tracking_uri, self.name, self._mlflow = experiment, tracking_uri, name, mlflow
        self.run_id = ""

    def _open(self, start: Start) -> None:
        self._client = client = self._mlflow.MlflowClient(self.tracking_uri)
        settings = {self._key(name): as_text(value)[:5000] for name, value in flattened(start.config).items()}
        id_file = start.run_dir and Path(start.run_dir, "mlflow-run.txt")
        if id_file and id_file.is_file() and start.step:
            self.run_id = id_file.read_text().strip()
            before = client.get_run(self.run_id).data
            # MLflow cannot delete lost steps. Resuming repeats them with the same values, so do not send them again.
            for name in before.metrics:
                self._sent[name] = max(m.step for m in client.get_metric_history(self.run_id, name))
            client.update_run(self.run_id, status="RUNNING")
            for name, value in settings.items():
                if before.params.get(name) != value:  # a parameter cannot change
                    client.set_tag(self.run_id, name, value)
            return
        found = client.get_experiment_by_name(self.experiment)
        experiment_id = client.create_experiment(self.experiment) if found is None else found.experiment_id
        run_name = self.name or (id_file.parent.name if id_file else None)
        self.run_id = client.create_run(experiment_id, run_name=run_name).info.run_id
        if id_file:
            id_file.write_text(f"{self.run_id}\n")
        for name, value in settings.items():
            client.log_param(self.run_id, name, value)

    def _key(self, name: str) -> str:
        return re.sub(r"[^\w.\- ]|\.(?=\.)", "_", name)[:250]

    def _write(self, step: int, values: dict[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [self._mlflow.entities.Metric(name, value, now, step) for name, value in values.items()]
        self._client.log_batch(self.run_id, metrics)

    def _close(self, status: str) -> None:
        ends = {"finished": "FINISHED", "stopped early": "FINISHED", "failed": "FAILED"}
        self._client.set_terminated(self.run_id, ends.get(status, "KILLED"))
