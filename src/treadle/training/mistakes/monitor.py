"""Refusing, before training, a monitored column that the first validation is sure to lack."""

from collections.abc import Sequence

from treadle.core.errors import ConfigError
from treadle.training.config import FitConfig
from treadle.training.evaluation.best import unknown_monitor
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.step.forward import LossForward
from treadle.training.step.phase_state import PhaseState, loss_columns, schedules_of
from treadle.training.step.phases import no_eval_step


def check_monitor(config: FitConfig, phases: Sequence[PhaseState], evaluator: Evaluator) -> None:
    if config.valid and evaluator.forward.function is no_eval_step:
        no_eval_step(None, None)  # raises
    for schedule in schedules_of(phases, "validation"):
        _check_plateau(schedule.scheduler.mode, config)
    if config.best is None:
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
    if not config.valid:
        raise ConfigError("scheduler: ReduceLROnPlateau follows a validation score. Pass valid to fit.")
    mode = (config.best and config.best.mode) or "min"
    if plateau_mode != mode:
        raise ConfigError(
            f'scheduler has mode="{plateau_mode}", but follows "{config.monitor}", whose mode is "{mode}". '
            "Make them agree, or choose what both follow with best=Best(monitor, mode)."
        )
