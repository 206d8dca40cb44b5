"""One PyTorch training loop to reuse on every project."""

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
from treadle.core.seeds import seed
from treadle.core.version import __version__
from treadle.data import Loader
from treadle.runs.history import History
from treadle.training.best import Best
from treadle.training.functions import evaluate, train_batch, train_epoch, train_model
from treadle.training.job import Job
from treadle.training.objective import Output
from treadle.training.schedules import per_epoch, per_step
from treadle.training.trainer import Trainer

__all__ = [
    "Best",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "History",
    "Job",
    "Loader",
    "NonFiniteError",
    "Output",
    "ResumeError",
    "Trainer",
    "TreadleError",
    "TreadleWarning",
    "__version__",
    "data",
    "evaluate",
    "metrics",
    "per_epoch",
    "per_step",
    "seed",
    "train_batch",
    "train_epoch",
    "train_model",
]
