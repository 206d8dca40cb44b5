"""The arguments of `fit`, checked: how long to train, how often to do what, and where."""

import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

from treadle.core import durations
from treadle.core.errors import ConfigError, one_of, whole_number
from treadle.data.encoding import check_agreement
from treadle.data.sources.factory import source_for
from treadle.data.sources.shard import shard_source
from treadle.data.sources.source import BatchSource
from treadle.data.sources.windows import WindowInfo
from treadle.distributed.communicator import Communicator
from treadle.runs.experiment import plain
from treadle.runs.fork import Fork
from treadle.runs.location import RunLocation, location_of
from treadle.training.evaluation.best import Best, unknown_monitor
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.position import Budget
from treadle.training.step.forward import LossForward
from treadle.training.step.phases import PhaseState, loss_columns, no_eval_step, schedules_of


class FitConfig:
    """What one call of `fit` asks for. `train` and `valid` give this rank's share of the batches.

    Attributes:
        callbacks_score: Whether a callback has `on_evaluate`, and so may add any column to the history.
        deadline: When `time_limit` will have passed, on the clock of `time.monotonic`.
    """

    def __init__(
        self,
        train: Any,
        valid: Any,
        communicator: Communicator,
        callbacks_score: bool = False,
        *,
        epochs: int | None,
        steps: int | None,
        run_dir: str | os.PathLike[str] | None,
        config: Any,
        validate_every: int | None,
        save_every: int | str | timedelta | None,
        log_every: int,
        best: Best | None,
        keep_checkpoints: int,
        accept_changes: Collection[str],
        time_limit: str | timedelta | None,
        keep_every: int | None,
        validate_batches: int | None,
        save_frozen: bool,
        save_sharded: bool,
        start_from: Fork | None,
    ) -> None:
        self.deadline = None if time_limit is None else time.monotonic() + _time_limit(time_limit)
        self.train = source_for(train, "train")
        self.valid = _validation_sources(valid)  # by the prefix of their columns
        self.budget = Budget(_optional("epochs", epochs), _optional("steps", steps))
        self.validate_every = _optional("validate_every", validate_every)
        self.log_every = whole_number("log_every", log_every)
        self.save_steps, self.save_seconds = _save_interval(save_every)
        self.keep_checkpoints = whole_number("keep_checkpoints", keep_checkpoints)
        self.keep_every = _optional("keep_every", keep_every)
        self.validate_batches = _optional("validate_batches", validate_batches)
        one_of("save_frozen", save_frozen, (True, False))
        one_of("save_sharded", save_sharded, (True, False))
        self.save_frozen, self.save_sharded = save_frozen, save_sharded
        self.config = plain({} if config is None else config, "config")
        self.accept_changes = plain([accept_changes] if type(accept_changes) is str else accept_changes, "")

        if epochs is None and steps is None:
            raise ConfigError("fit needs to know when to stop. Pass epochs=, steps=, or both.")
        if self.valid and self.train.length is None and steps is not None and validate_every is None:
            raise ConfigError(
                "train has no length, so its epoch may never end and valid would not be used until the last "
                "step. Pass validate_every=, in steps."
            )
        if not isinstance(self.config, dict):
            raise ConfigError(f"config must be a dict, a dataclass or an argparse Namespace, but is {config!r}.")
        if not isinstance(self.accept_changes, list) or not all(type(n) is str for n in self.accept_changes):
            raise ConfigError(f'accept_changes must list names, as in ["lr"], but is {accept_changes!r}.')
        if not isinstance(best, Best | None):
            raise ConfigError(f"best must be a treadle.Best(...) or None, but is {best!r}.")

        for source in self.valid.values():
            check_agreement(self.train.encoding, source.encoding, source.name)

        self.run_dir = None if run_dir is None else location_of(run_dir)
        self.start_from = None if start_from is None else _checked_fork(start_from, self.run_dir)
        if self.start_from is not None:
            self.config = location_of(self.start_from.run_dir).without_credentials(self.config)
        self.callbacks_score = callbacks_score
        may_follow_callback = callbacks_score and best is not None and best.monitor is not None
        self.best = best if self.valid or may_follow_callback else None
        self.monitor = (best and best.monitor) or f"{next(iter(self.valid), 'valid_')}loss"
        self.train = shard_source(self.train, communicator)
        if self.run_dir is not None:
            self.config = self.run_dir.without_credentials(self.config)
            self.train.prepare_for_saves()
        self.valid = {prefix: shard_source(source, communicator) for prefix, source in self.valid.items()}

    def is_logged(self, window: WindowInfo) -> bool:
        """Whether a log line will follow the window's step, as far as that can be known before it."""
        if window.step % self.log_every == 0 or window.step == self.budget.steps:
            return True
        if self.validate_every is None:
            return window.ends_epoch
        ends_run = window.ends_epoch and window.epoch + 1 == self.budget.epochs
        return ends_run or window.step % self.validate_every == 0


def _validation_sources(valid: Any) -> dict[str, BatchSource]:
    if valid is None:
        return {}
    if not isinstance(valid, Mapping):
        return {"valid_": source_for(valid, "valid")}
    if not all(isinstance(name, str) and name for name in valid):
        raise ConfigError(f'valid must name each loader with a string, as in {{"clean": loader}}, not {list(valid)}.')
    return {f"valid_{name}_": source_for(data, f'valid["{name}"]') for name, data in valid.items()}


def _optional(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value)


def _save_interval(value: object) -> tuple[int | None, float]:
    """`save_every` as a number of steps, or as seconds."""
    if isinstance(value, str) and value.isdecimal():  # as from a command line
        value = int(value)
    if not isinstance(value, str | timedelta):
        return _optional('save_every, unless it is a duration such as "10min",', value), math.inf
    if (seconds := durations.seconds_in(value)) is None:
        raise ConfigError(
            f"save_every must be a number of steps, or a duration: {durations.EXAMPLES}. It is {value!r}."
        )
    return None, seconds


def _time_limit(value: object) -> float:
    if (seconds := durations.seconds_in(value)) is None or seconds < 0:
        raise ConfigError(
            f'time_limit must be a duration, with its unit: {durations.EXAMPLES}, "11:50:00". It is {value!r}.'
        )
    return seconds


def _checked_fork(fork: object, run_dir: RunLocation | None) -> Fork:
    if not isinstance(fork, Fork):
        raise ConfigError(
            f'start_from must be a treadle.Fork, as in Fork("runs/first", step=800), not a {type(fork).__name__}.'
        )
    if run_dir is not None and location_of(fork.run_dir).path.resolve() == run_dir.path.resolve():
        raise ConfigError(
            f"a fork is a new run, and its parent is in {run_dir} already. Give it another run_dir (--run-dir)."
        )
    return fork


def check_monitor(config: FitConfig, phases: Sequence[PhaseState], evaluator: Evaluator) -> None:
    """Refuse, before training, a monitored column that the first validation is sure to lack."""
    if config.valid and evaluator.forward.function is no_eval_step:
        no_eval_step(None, None)  # raises
    for schedule in schedules_of(phases, "validation"):
        _check_plateau(schedule.scheduler.mode, config)
    if config.best is None or config.callbacks_score:
        return
    known = loss_columns(phases) + [prefix + name for prefix in config.valid for name in ["loss", *evaluator.metrics]]
    # Some columns are known only by how they begin: a metric may give a dict, and a step function may log anything.
    beginnings = [f"{prefix}{name}_" for prefix in config.valid for name in evaluator.metrics]
    if not isinstance(evaluator.forward, LossForward):
        beginnings += config.valid
    if not isinstance(phases[0].forward, LossForward):
        beginnings.append("train_")
    if config.monitor not in known and not config.monitor.startswith(tuple(beginnings)):
        raise unknown_monitor(config.monitor, known)


def _check_plateau(plateau_mode: str, config: FitConfig) -> None:
    if not config.valid and config.best is None:
        raise ConfigError(
            "scheduler: ReduceLROnPlateau follows a validation score. Pass valid to fit, or log a score in a "
            "callback's on_evaluate and name it with best=Best(monitor, mode)."
        )
    mode = (config.best and config.best.mode) or "min"
    if plateau_mode != mode:
        raise ConfigError(
            f'scheduler has mode="{plateau_mode}", but follows "{config.monitor}", whose mode is "{mode}". '
            "Make them agree, or choose what both follow with best=Best(monitor, mode)."
        )
