"""`treadle train --smoke`: a short rehearsal of all that a long run does, which leaves nothing behind."""

import gc
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.ranks import rank
from treadle.runs.progress import safe_print
from treadle.training.job import Job
from treadle.training.trainer import Trainer, engine_of

_STEPS = 2  # before the save, and again after the resume
_BATCHES = 2  # of each validation set


def smoke(build: Callable[[], Job], options: Mapping[str, Any]) -> None:
    """Train, validate and save, then build the job anew and resume. `options` are for `fit`."""
    with tempfile.TemporaryDirectory(prefix="treadle-smoke-", ignore_cleanup_errors=True) as folder:
        before = _rehearse(build(), folder, options)
        gc.collect()  # the first model's memory is needed for the second
        after = _rehearse(build(), folder, options)
    if rank() == 0:
        validated = "validated, " if before.has_validated else ""
        safe_print(
            f"Smoke test passed: trained to step {before.step}, {validated}saved, and resumed to step {after.step}. "
            "Nothing was kept."
        )


class _StopSoon:
    """A callback that stops a run after a few steps, and notes how far it came."""

    def __init__(self) -> None:
        self.step, self.has_validated = 0, False
        self._last = _STEPS

    def on_start(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self.step, self._last = record["step"], record["step"] + _STEPS

    def on_step(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self.step = record["step"]
        if self.step >= self._last:
            trainer.stop()

    def on_validation(self, trainer: Trainer, record: Mapping[str, Any]) -> None:
        self.has_validated = any(name.startswith("valid_") for name in record)


def _rehearse(job: Job, folder: str, options: Mapping[str, Any]) -> _StopSoon:
    """The job keeps its own length, which its schedule may depend on. Its trackers and `on_end` are left out."""
    engine, observer = engine_of(job.trainer), _StopSoon()
    engine.observe(observer, lambda forward: forward)
    short: dict[str, Any] = {"validate_every": _STEPS, "validate_batches": _BATCHES, "log_every": 1, "time_limit": None}
    if (job.options | dict(options)).get("start_from") is not None:  # to a fork, fewer batches are a change of `valid`
        accepted = options.get("accept_changes") or job.options.get("accept_changes", ())
        short["accept_changes"] = ["valid", *([accepted] if isinstance(accepted, str) else accepted)]
    job.fit(**{**options, **short, "run_dir": engine.communicator.broadcast(folder)})
    return observer
