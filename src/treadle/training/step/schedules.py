"""Learning-rate schedulers, each with the unit that it counts in."""

import contextlib
import copy
import functools
import inspect
import math
import re
import types
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch.optim import lr_scheduler as torch_schedulers

from treadle.core import torch_compat
from treadle.core.errors import ConfigError

Unit = Literal["step", "epoch", "validation"]


class Schedule:
    """A scheduler, and when to step it."""

    def __init__(self, scheduler: Any, unit: Unit) -> None:
        if inspect.isclass(scheduler) or not all(
            callable(getattr(scheduler, method, None)) for method in ("step", "state_dict", "load_state_dict")
        ):
            raise ConfigError(
                f"scheduler must have step, state_dict and load_state_dict, but is {scheduler!r}. For a "
                "function of the step, use treadle.per_step(torch.optim.lr_scheduler.LambdaLR(optimizer, f))."
            )
        if isinstance(scheduler, torch_schedulers.ReduceLROnPlateau) and unit != "validation":
            raise ConfigError(f"ReduceLROnPlateau steps at each validation. Pass it as scheduler= without per_{unit}.")
        self.scheduler = scheduler
        self._told_by = None if unit == "validation" else _method_to_tell(scheduler, unit)
        self._groups = len(_groups_of(scheduler))
        self.unit = unit
        self.ticks = 0

    def tick(self, unit: Unit, *score: float) -> None:
        """Step the scheduler, if it counts in `unit`. A tick is one such call of its `step`."""
        if unit != self.unit:
            return
        self.ticks += 1
        has_new_groups = len(_groups_of(self.scheduler)) > self._groups
        if self._told_by is not None and has_new_groups:  # it would leave them out without a word
            raise self._cannot_take_groups()
        try:
            if self._told_by is None:
                self.scheduler.step(*score)
            else:
                getattr(self.scheduler, self._told_by)(self.ticks)
        except (ValueError, KeyError, IndexError, RuntimeError) as error:
            if has_new_groups:
                raise self._cannot_take_groups() from error
            raise

    def done(self) -> int:
        """The ticks made, as the scheduler counts them."""
        return int(getattr(self.scheduler, "last_epoch", self.ticks))

    def length(self) -> int | None:
        """The ticks after which the schedule ends, for those that do end."""
        return _length(self.scheduler)

    def fails_at_end(self) -> bool:
        """Whether stepping past the end raises."""
        return any(isinstance(each, torch_schedulers.OneCycleLR) for each in _nested(self.scheduler))

    def is_torchs(self) -> bool:
        return all(map(_is_torchs, _nested(self.scheduler)))

    def settings(self) -> dict[str, Any]:
        """The scheduler's class and arguments. Loading its state would silently overwrite new ones."""
        nested = _nested(self.scheduler)
        settings: dict[str, Any] = {"class": f"{'/'.join(type(s).__name__ for s in nested)} per {self.unit}"}
        for number, scheduler in enumerate(nested):
            prefix = f"{number}." if number else ""
            settings |= {prefix + name: value for name, value in _arguments(scheduler).items() if _is_simple(value)}
        return dict(sorted(settings.items()))

    def state_dict(self) -> dict[str, Any]:
        state = self.scheduler.state_dict()
        rates = list(map(_rates_in, _nested(self.scheduler), _nested_states(state)))  # for `differing_rate`
        return {"unit": self.unit, "ticks": self.ticks, "scheduler": state, "rates": rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.scheduler.load_state_dict(state["scheduler"])
        self.ticks = state["ticks"]

    def _cannot_take_groups(self) -> ConfigError:
        return ConfigError(
            f"a parameter group was added to the optimizer, and the {type(self.scheduler).__name__} knows only those "
            "that it was built on. Give the optimizer all of its groups from the start, with requires_grad_(False) on "
            "those that are to wait, and have the callback call requires_grad_(True)."
        )


def per_step(scheduler: Any) -> Schedule:
    """Step `scheduler` after every update, whatever `accumulate` is."""
    return Schedule(scheduler, "step")


def per_epoch(scheduler: Any) -> Schedule:
    """Step `scheduler` at the end of every epoch."""
    return Schedule(scheduler, "epoch")


def as_schedule(scheduler: Any, optimizer: torch.optim.Optimizer) -> Schedule | None:
    """Resolve the Trainer's `scheduler` argument."""
    if scheduler is None:
        return None
    if isinstance(scheduler, Schedule):
        schedule = scheduler
    elif isinstance(scheduler, torch_schedulers.ReduceLROnPlateau):
        schedule = Schedule(scheduler, "validation")
    else:
        schedule = per_step(scheduler)
        if not isinstance(scheduler, torch_schedulers.OneCycleLR | torch_schedulers.CyclicLR):
            raise ConfigError(
                f"scheduler: a {type(scheduler).__name__} may count steps or epochs, and the wrong one ruins "
                "a run quietly. Pass treadle.per_step(scheduler) or treadle.per_epoch(scheduler)."
            )
    if getattr(schedule.scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigError("scheduler was built on another optimizer. Build it on the one given to the Trainer.")
    return schedule


def differing_rate(schedule: Schedule, state: Mapping[str, Any]) -> tuple[float, float] | None:
    """The rate in a saved state and the one that `schedule` gives there, if the user's code gives another now."""
    states = _nested_states(state["scheduler"])
    # The rates last set are second best: a callback may have changed what the function reads since.
    saved_rates = state.get("rates") or map(torch_compat.last_rates, states)
    for scheduler, saved, rates in zip(_nested(schedule.scheduler), states, saved_rates, strict=False):
        for old, new in zip(rates, _rates_in(scheduler, saved), strict=False):
            if not math.isclose(new, float(old), rel_tol=1e-6):
                return float(old), new
    return None


def _rates_in(scheduler: Any, state: Mapping[str, Any]) -> list[float]:
    """The rates that a scheduler gives in a saved state, if the user's code works them out from that alone."""
    is_users_code = isinstance(scheduler, torch_schedulers.LambdaLR) or not _is_torchs(scheduler)
    steps_as_torch = getattr(type(scheduler), "step", None) is torch_schedulers.LRScheduler.step
    if not (is_users_code and steps_as_torch) or _function_objects(scheduler) or state.get("last_epoch", 0) < 1:
        return []
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # that get_lr is for torch to call
        clone = copy.copy(scheduler)
        vars(clone).update(copy.deepcopy({name: value for name, value in state.items() if name != "lr_lambdas"}))
        # Without "lr", so that a scheduler which works from the rate before fails.
        clone.optimizer = types.SimpleNamespace(param_groups=[{"initial_lr": base} for base in state["base_lrs"]])
        rates, again = ([float(rate) for rate in clone.get_lr()] for _ in range(2))
        return rates if rates == again else []  # it may draw at random
    return []


def _function_objects(scheduler: Any) -> list[Any]:
    """Those of a scheduler's functions that are objects, whose attributes torch saves and loads."""
    functions = getattr(scheduler, "lr_lambdas", ())
    return [
        each for each in functions if not isinstance(each, types.FunctionType | types.MethodType | functools.partial)
    ]


def _is_torchs(scheduler: Any) -> bool:
    return type(scheduler).__module__ == torch_schedulers.__name__


def _method_to_tell(scheduler: Any, unit: Unit) -> str | None:
    """The method that takes the number of steps or epochs done, as timm's schedulers have. None if `step()` will do."""
    name = type(scheduler).__name__
    parameters = inspect.signature(scheduler.step).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not required:
        return None
    holds_plateau = any(isinstance(each, torch_schedulers.ReduceLROnPlateau) for each in vars(scheduler).values())
    if len(required) > 1 or holds_plateau or re.search("metric|loss|score|acc", required[0]):
        raise ConfigError(
            f"scheduler: per_{unit} can give {name}.step the number of the {unit}, and nothing else. To follow a "
            "validation score, use torch.optim.lr_scheduler.ReduceLROnPlateau."
        )
    counts_epochs = getattr(scheduler, "t_in_epochs", unit == "epoch")
    if counts_epochs != (unit == "epoch"):
        raise ConfigError(
            f"scheduler: this {name} has t_in_epochs={counts_epochs}, so per_{unit} would never change the rate. Pass "
            f"it as treadle.per_{'epoch' if counts_epochs else 'step'}(scheduler), or build it to count {unit}s."
        )
    return "step_update" if unit == "step" and hasattr(scheduler, "step_update") else "step"


def _groups_of(scheduler: Any) -> list[Any]:
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", [])


def _nested_states(state: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [state, *(each for inner in torch_compat.inner_states(state) for each in _nested_states(inner))]


def _nested(scheduler: Any) -> list[Any]:
    return [scheduler, *(each for inner in torch_compat.inner_schedulers(scheduler) for each in _nested(inner))]


def _arguments(scheduler: Any) -> dict[str, Any]:
    """What a scheduler was built with, as far as it keeps that."""
    names = inspect.signature(type(scheduler).__init__).parameters.keys() - {"last_epoch"}
    arguments = {name: torch_compat.scheduler_argument(scheduler, name) for name in names}
    # The user's own classes may keep a length under any name.
    for holder in _function_objects(scheduler) + ([] if _is_torchs(scheduler) else [scheduler]):
        whole_numbers = {name: value for name, value in getattr(holder, "__dict__", {}).items() if type(value) is int}
        arguments |= {name: value for name, value in whole_numbers.items() if name[0] != "_" and name != "last_epoch"}
    match scheduler:  # these keep some in another form
        case torch_schedulers.MultiStepLR():
            arguments["milestones"] = sorted(scheduler.milestones.elements())
        case torch_schedulers.OneCycleLR():
            arguments |= torch_compat.one_cycle_arguments(scheduler)
        case torch_schedulers.CyclicLR():
            arguments |= {"cycle": scheduler.total_size, "share_up": scheduler.step_ratio}
        case torch_schedulers.LambdaLR():
            arguments |= getattr(scheduler.lr_lambdas[0], "keywords", {})  # Hugging Face's schedules are partials
    return arguments


def _is_simple(value: Any) -> bool:
    return all(isinstance(each, int | float | str) for each in (value if type(value) is list else [value]))


def _length(scheduler: Any) -> int | None:
    """The ticks after which a scheduler raises, climbs back, or stays at zero."""
    match scheduler:
        case torch_schedulers.CosineAnnealingLR():
            return int(scheduler.T_max)
        case torch_schedulers.OneCycleLR():
            return int(scheduler.total_steps)
        case torch_schedulers.PolynomialLR() | torch_schedulers.LinearLR(end_factor=0):
            return int(scheduler.total_iters)
        case torch_schedulers.LambdaLR():
            return _arguments(scheduler).get("num_training_steps")
        case torch_schedulers.SequentialLR():
            last = _length(torch_compat.inner_schedulers(scheduler)[-1])
            last_begins: int = max(torch_compat.scheduler_argument(scheduler, "milestones"), default=0)
            return None if last is None else last_begins + last
    return None
