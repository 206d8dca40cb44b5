"""Callbacks that send a run's log to a tracker. One that fails gives a warning, and the run goes on."""

import atexit
import inspect
import io
import json
import os
import platform
import re
import textwrap
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from treadle.core.errors import ConfigError, missing_extra
from treadle.runs.backlog import Entry
from treadle.runs.environment import git_state
from treadle.runs.experiment import flattened
from treadle.runs.files import replacing
from treadle.runs.logger import Logger, Start
from treadle.runs.media import TEXT, Media
from treadle.runs.stored import as_text

_WANDB_FINISH_SECONDS = 20  # after which W&B gives up uploading. By default it never does, and the process cannot exit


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

    def _write(self, entries: list[Entry]) -> None:
        for step, numbers, media in entries:
            for name, value in numbers.items():
                self._writer.add_scalar(name, value, step)
            for name, item in media.items():
                if item.kind == TEXT:  # indented, because TensorBoard reads any other text as Markdown
                    self._writer.add_text(name, textwrap.indent(item.data.decode(), "    "), step)
                else:
                    self._writer.add_image(name, np.array(_image(item).convert("RGBA")), step, dataformats="HWC")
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
        self._run_id = ""

    @property
    def run_id(self) -> str:
        """The MLflow run's id, or "" if there is none. Early in a `fit`, this waits a limited time for the server."""
        self._wait_until_open()
        return self._run_id

    def _prepare(self) -> None:
        # MLflow would draw the jitter of its retries from `random`, and so change the draws of training.
        os.environ["MLFLOW_HTTP_REQUEST_BACKOFF_JITTER"] = "0"

    def _open(self, start: Start) -> None:
        self._client = client = self._mlflow.MlflowClient(self.tracking_uri)
        settings = {self._key(name): as_text(value)[:5000] for name, value in flattened(start.config).items()}
        id_file = start.run_dir and Path(start.run_dir, "mlflow-run.txt")
        if id_file and id_file.is_file() and start.step:
            self._run_id = id_file.read_text().strip()
            before = client.get_run(self._run_id).data
            # MLflow cannot delete lost steps. Resuming repeats them with the same values, so do not send them again.
            for name in before.metrics:
                self._sent[name] = max(m.step for m in client.get_metric_history(self._run_id, name))
            client.update_run(self._run_id, status="RUNNING")
            for name, value in settings.items():
                if before.params.get(name) != value:  # a parameter cannot change
                    client.set_tag(self._run_id, name, value)
            return
        found = client.get_experiment_by_name(self.experiment)
        experiment_id = client.create_experiment(self.experiment) if found is None else found.experiment_id
        # Always a name, since MLflow would draw one from `random`.
        run_name = self.name or (id_file and id_file.parent.name) or time.strftime("%Y-%m-%d %H:%M:%S")
        self._run_id = client.create_run(experiment_id, run_name=run_name).info.run_id
        if id_file:
            id_file.write_text(f"{self._run_id}\n")
        for name, value in settings.items():
            client.log_param(self._run_id, name, value)

    def _key(self, name: str) -> str:
        return re.sub(r"[^\w.\- ]|\.(?=\.)", "_", name)[:250]

    def _write(self, entries: list[Entry]) -> None:
        now = int(1000 * time.time())
        metric = self._mlflow.entities.Metric
        metrics = [metric(name, value, now, step) for step, numbers, _ in entries for name, value in numbers.items()]
        if metrics:
            self._client.log_batch(self._run_id, metrics)
        for step, _, media in entries:
            for name, item in media.items():
                path = f"media/{step:08d}-{name}.{item.kind}"  # a step that is made again replaces its file
                if item.kind == TEXT:
                    self._client.log_text(self._run_id, item.data.decode(), path)
                else:
                    self._client.log_image(self._run_id, _image(item), path)

    def _close(self, status: str) -> None:
        ends = {"finished": "FINISHED", "stopped early": "FINISHED", "failed": "FAILED"}
        self._client.set_terminated(self._run_id, ends.get(status, "KILLED"))


class WandB(Logger):
    """A callback that logs to one Weights & Biases run in `project`, also after resuming. `init` is `wandb.init`'s."""

    def __init__(self, project: str, **init: Any) -> None:
        super().__init__()
        try:
            import wandb
        except ImportError:
            raise missing_extra("wandb", "wandb") from None
        if unknown := sorted(init.keys() - inspect.signature(wandb.init).parameters.keys()):
            raise ConfigError(f"WandB passes its keywords to wandb.init, which has no {unknown[0]}.")
        self.project = project
        self.init = init
        self._wandb: Any = wandb

    def _abandon(self) -> None:
        atexit.register(self._bound_the_exit)  # which runs before W&B's own, as it is registered later

    def _bound_the_exit(self) -> None:
        """At exit W&B waits for its process, which ignores `finish_timeout` while `wandb.init` awaits the server."""
        if not self._first_try.is_set():
            teardown = threading.Thread(target=self._wandb.teardown, daemon=True)
            teardown.start()
            teardown.join(self._settings()["finish_timeout"] or None)

    def _prepare(self) -> None:
        """Run here the programs that `wandb.init` would run on the other thread: W&B's own, git and uname."""
        platform.processor()  # which keeps the answer
        self._commit = None
        defaults = self._wandb.setup().settings
        if not (self._given_settings().get("disable_git") or defaults.disable_git):
            self._commit = defaults.git_commit or (git_state() or {}).get("commit")

    def _open(self, start: Start) -> None:
        self._file = start.run_dir and start.run_dir.absolute() / "wandb-run.json"
        options: dict[str, Any] = {"reinit": "create_new"}  # any W&B run of the program's own is left alone
        if start.run_dir is not None:
            options |= {"name": os.environ.get("WANDB_NAME") or start.run_dir.name}
            options |= {"dir": os.environ.get("WANDB_DIR") or start.run_dir}
        options |= self.init
        if self._file and self._file.is_file() and start.step:
            before = json.loads(self._file.read_bytes())
            options |= {"id": before["id"], "resume": "allow"}
            # W&B cannot delete lost steps. Resuming repeats them with the same values, so do not send them again.
            self._sent |= before["sent"]
        options["settings"] = self._settings()
        self._wandb_run = self._wandb.init(project=self.project, **options)
        self._first_step = self._wandb_run.step
        self._note_sent()
        self._wandb_run.config.update(dict(start.config), allow_val_change=True)
        self._wandb_run.define_metric("*", step_metric="step")

    def _settings(self) -> Any:
        # Capturing the console would make every print of the training thread go through W&B.
        ours = {"console": "off", "finish_timeout": _WANDB_FINISH_SECONDS}
        return ours | {"disable_git": True, "git_commit": self._commit} | self._given_settings()

    def _given_settings(self) -> Any:
        given = self.init.get("settings") or {}
        return given if isinstance(given, dict) else given.model_dump(include=given.model_fields_set)

    def _write(self, entries: list[Entry]) -> None:
        self._note_sent()  # first, so that a kill cannot lead to anything being sent twice
        for step, numbers, media in entries:
            shown = {
                name: item.data.decode() if item.kind == TEXT else self._wandb.Image(_image(item))
                for name, item in media.items()
            }
            # W&B refuses a step that an earlier session has closed. The charts go by the column "step".
            self._wandb_run.log({"step": step, **numbers, **shown}, step=max(step, self._first_step))

    def _close(self, status: str) -> None:
        self._wandb_run.finish(exit_code=int(status == "failed"))

    def _note_sent(self) -> None:
        if self._file:
            with replacing(self._file, durably=False) as file:
                file.write(json.dumps({"id": self._wandb_run.id, "sent": self._sent}).encode())


def _image(media: Media) -> Image.Image:
    return Image.open(io.BytesIO(media.data))
