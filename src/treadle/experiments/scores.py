"""`treadle eval`: scoring a run's weights on its job's test sets, or else on its validation sets."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, warn
from treadle.core.modules import bare_state
from treadle.data.encoding import check_agreement
from treadle.data.sources.factory import source_for
from treadle.diagnose.report import Report, columns
from treadle.experiments.recipe_run import RecipeRun
from treadle.experiments.weights import load_weights
from treadle.runs.checkpoint import DamagedFile, read_checkpoint
from treadle.runs.directory import FINAL
from treadle.runs.shards.reading import read_tensors
from treadle.training.checkpointing.frozen import frozen_mismatch
from treadle.training.job import Job
from treadle.training.step.weights import load_bare_state
from treadle.training.trainer import engine_of

_ROUNDING = 0.01  # the share by which a score may differ on another device


@dataclass(frozen=True)
class Scores(Report):
    """The loss and the metrics of each set, named as the history's columns are: `test_loss`, `valid_accuracy`."""

    run_dir: str
    scores: dict[str, float]

    def __str__(self) -> str:
        return "\n".join([self.run_dir, *columns([name, f"{value:.6g}"] for name, value in self.scores.items())])


def score(run: RecipeRun) -> Scores:
    job = run.job()
    sets = _by_prefix("test", job.test) or _by_prefix("valid", job.valid)
    if not sets:
        raise ConfigError("the recipe's Job has nothing to score. Give it test=loader, or a validation set.")
    _check_encodings(run, job, sets)
    load_weights(job.trainer.model, run.run_dir)
    _load_loss_weights(run, job)
    scores: dict[str, float] = {}
    for prefix, loader in sets.items():
        scores |= {f"{prefix}_{name}": value for name, value in job.trainer.evaluate(loader).items()}
    _compare_with_record(run, scores)
    return Scores(run.name, scores)


def _by_prefix(kind: str, data: Any) -> dict[str, Iterable[Any]]:
    if isinstance(data, Mapping):
        return {f"{kind}_{name}": loader for name, loader in data.items()}
    return {} if data is None else {kind: data}


def _check_encodings(run: RecipeRun, job: Job, sets: Mapping[str, Iterable[Any]]) -> None:
    """Refuse data whose classes or features are not numbered as the weights expect."""
    if run.encoding is not None and source_for(job.train, "train").encoding not in (None, run.encoding):
        raise ConfigError(
            f"the recipe's training data has other classes, columns or statistics than {run.name} was trained on, "
            "so its weights do not fit it. Put back the data that the run had, or train a new run."
        )
    for name, loader in sets.items():
        check_agreement(run.encoding, source_for(loader, name).encoding, name)


def _load_loss_weights(run: RecipeRun, job: Job) -> None:
    """A loss that learns, as ArcFace does, is saved beside the model."""
    loss = engine_of(job.trainer).state.modules.get("loss_fn")
    if loss is None or not (live := bare_state(loss)):
        return
    saved = _file_with_best(run)
    if problem := frozen_mismatch(live, saved.get("left_out", {}).get("loss_fn", {}), "loss_fn"):
        raise CheckpointError(f"{run.name} {problem}")
    weights = ((saved.get("best") or {}).get("best") or saved).get("loss_fn", {})
    read_tensors(weights, live)
    load_bare_state(loss, live | weights)  # frozen ones may have been left out


def _file_with_best(run: RecipeRun) -> dict[str, Any]:
    """The content of best.pt, or else of the newest checkpoint."""
    if best := run.directory.file("best.pt"):
        with contextlib.suppress(DamagedFile):  # `load_weights` has warned of it
            return read_checkpoint(best)
    return run.directory.latest() or {}


def _compare_with_record(run: RecipeRun, scores: Mapping[str, float]) -> None:
    """Warn if the weights do not score what the run recorded for them."""
    name, recorded = run.stored.best.get("monitor", ""), run.stored.best.get("score", math.nan)
    if name not in scores or math.isclose(scores[name], recorded, rel_tol=_ROUNDING, abs_tol=1e-6):
        return
    may_be_of_other_weights = run.stored.record["status"] == "running" or run.directory.file(FINAL)
    if not (may_be_of_other_weights or "valid.validate_batches" in run.signature):
        warn(
            "other-score",
            f"{name} is {scores[name]:.6g}, and the run recorded {recorded:.6g} for these weights. If the data or its "
            "split has changed since, examples that the run trained on may be among those scored. Undo the change.",
        )
