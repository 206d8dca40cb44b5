"""One PyTorch training loop to reuse on every project."""

from typing import TYPE_CHECKING

from treadle import _startup  # noqa: F401

# isort: split
from treadle import data, metrics
from treadle.core.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    NonFiniteError,
    ResumeError,
    TreadleError,
    TreadleWarning,
)
from treadle.core.lazy import on_use
from treadle.core.ranks import rank, ranks
from treadle.core.seeds import seed
from treadle.core.version import __version__
from treadle.data import Loader
from treadle.runs.fork import Fork
from treadle.runs.history import History
from treadle.training.evaluation.best import Best
from treadle.training.functions import evaluate, predict, train_batch, train_epoch, train_model
from treadle.training.job import Job
from treadle.training.step.ema import EMA
from treadle.training.step.forward import Output
from treadle.training.step.phases import Phase
from treadle.training.step.schedules import per_epoch, per_step
from treadle.training.trainer import Trainer

if TYPE_CHECKING:
    from treadle.diagnose.check import check
    from treadle.diagnose.explain.explanation import explain
    from treadle.diagnose.find_batch_size import find_batch_size
    from treadle.diagnose.find_lr import find_lr
    from treadle.diagnose.profile import profile
    from treadle.diagnose.verify import verify
    from treadle.distributed.groups import join_ranks
    from treadle.experiments.compare import compare
    from treadle.experiments.loggers import MLflow, TensorBoard, WandB
    from treadle.experiments.reports import report
    from treadle.experiments.weights import export, load_weights

__all__ = [
    "EMA",
    "Best",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Fork",
    "History",
    "Job",
    "Loader",
    "MLflow",
    "NonFiniteError",
    "Output",
    "Phase",
    "ResumeError",
    "TensorBoard",
    "Trainer",
    "TreadleError",
    "TreadleWarning",
    "WandB",
    "__version__",
    "check",
    "compare",
    "data",
    "evaluate",
    "explain",
    "export",
    "find_batch_size",
    "find_lr",
    "join_ranks",
    "load_weights",
    "metrics",
    "per_epoch",
    "per_step",
    "predict",
    "profile",
    "rank",
    "ranks",
    "report",
    "seed",
    "train_batch",
    "train_epoch",
    "train_model",
    "verify",
]

_ON_USE = {name: f"diagnose.{name}" for name in ("check", "find_batch_size", "find_lr", "profile", "verify")} | {
    "MLflow": "experiments.loggers",
    "TensorBoard": "experiments.loggers",
    "WandB": "experiments.loggers",
    "compare": "experiments.compare",
    "explain": "diagnose.explain.explanation",
    "export": "experiments.weights",
    "join_ranks": "distributed.groups",
    "load_weights": "experiments.weights",
    "report": "experiments.reports",
}

if not TYPE_CHECKING:  # or a checker would accept any name
    __getattr__, __dir__ = on_use(__name__, _ON_USE), __all__.copy
