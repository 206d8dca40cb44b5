"""A run's signature: all that defines the experiment, as `{dotted name: plain value}`. A resume compares it."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError
from treadle.core.modules import bare_name
from treadle.runs.experiment import flattened, plain
from treadle.training.checkpointing.run_state import RunState
from treadle.training.state import TrainState
from treadle.training.step.ema import ema_setting
from treadle.training.step.losses import is_torchs_module, settings_of
from treadle.training.step.optimizers import group_names
from treadle.training.step.phases import PhaseState

Signature = dict[str, Any]

_CONTENT = ("length", "indices", "values", "files", "weights", "sources")  # in the description of a dataset
_NOT_SETTINGS = ("params", "param_names", "initial_lr", "train_mode")  # among the entries of a parameter group

# For each optimizer that a run has used: the settings that it started with, and those that it left.
_SETTINGS: weakref.WeakKeyDictionary[torch.optim.Optimizer, tuple[Signature, Signature]]
_SETTINGS = weakref.WeakKeyDictionary()


def signature_of(run: RunState) -> Signature:
    """The experiment as it stands before a checkpoint is loaded. Its names and values are part of the format."""
    state, config = run.state, run.config
    valid = {prefix[:-1].replace("_", ".", 1): source.describe() for prefix, source in config.valid.items()}
    loss = state.modules.get("loss_fn")
    signature = {
        "config": config.config,
        "seed": run.seeds.run,
        "loss_fn": {} if loss is None or is_torchs_module(loss) else _shapes(loss),
        "phases": [phase.name for phase in state.phases if phase.name],
        "accumulate": run.length.window_size,
        "precision": state.precision,
        "clip_norm": None if state.has_phases else state.phases[0].clip_norm,
        "ema": None if state.average is None else ema_setting(state.average.rule),
        "train": config.train.describe(),
        "valid.sets": list(valid),
        **{name: _what_is_scored(data, config.validate_batches) for name, data in valid.items()},
        **({"valid.validate_batches": config.validate_batches} if valid and config.validate_batches else {}),
        "best": None if run.best is None else f"{run.best.mode} {run.best.monitor}",
    }
    return flattened(signature) | _initial_settings(state)


def _what_is_scored(description: Mapping[str, Any], batches: int | None) -> dict[str, Any]:
    """How a validation set is batched does not change its score, unless only its first batches count."""
    return {name: value for name, value in description.items() if batches or name.startswith(_CONTENT)}


@contextlib.contextmanager
def settings_remembered(state: TrainState) -> Iterator[None]:
    """The context of a run. It notes what the run does to the settings, such as lowering the learning rate, so that a
    later `fit` in this process does not take that for a change by the user.
    """
    initial = _initial_settings(state)
    try:
        yield
    finally:
        _SETTINGS[state.phases[0].optimizer] = initial, _settings(state)


def _initial_settings(state: TrainState) -> Signature:
    """The settings that a run may change, as the user made them."""
    initial, final = _SETTINGS.get(state.phases[0].optimizer, ({}, {}))
    settings = _settings(state)
    if settings == final and _model_names(initial) != _model_names(final):  # it has pruned the model
        return initial
    as_a_run_left_them = [name for name, value in settings.items() if name in final and final[name] == value]
    kept = [name for name in as_a_run_left_them if name in initial and not name.startswith("model.")]
    return settings | {name: initial[name] for name in kept}


def _model_names(settings: Signature) -> set[str]:
    return {name for name in settings if name.startswith("model.")}


def prefix_of(phase: PhaseState) -> str:
    """What the names of a phase's settings begin with."""
    return f"phase.{phase.name}." if phase.name else ""


def setting_name(key: str, group: int) -> str:
    """The name of a setting of one of the optimizer's parameter groups."""
    return f"optimizer.{group}.{key}" if group else f"optimizer.{key}"


def _settings(state: TrainState) -> Signature:
    parameters = state.parameters()
    trainable = {name: parameter.requires_grad for name, parameter in parameters.items()}
    settings = flattened({"model": _shapes(state.model), "trainable": trainable})
    for phase in state.phases:
        settings |= {prefix_of(phase) + name: value for name, value in _settings_of(phase, parameters).items()}
    return {name: _recordable(value) for name, value in settings.items()}


def _settings_of(phase: PhaseState, parameters: Mapping[str, Tensor]) -> Signature:
    groups = group_names(phase.optimizer, parameters)
    digest = blake2b(repr(groups).encode(), digest_size=4).hexdigest()  # its state is matched by position
    settings = flattened(
        {
            "loss": settings_of(phase.forward.function),
            "optimizer.class": type(phase.optimizer).__name__,
            "optimizer.parameters": f"{'+'.join(str(len(group)) for group in groups)} tensors ({digest})",
            "schedule": {"class": None} if phase.schedule is None else phase.schedule.settings(),
            "closure": phase.uses_closure,
            **({"every": phase.every, "clip_norm": phase.clip_norm} if phase.name else {}),
        }
    )
    for number, group in enumerate(phase.optimizer.param_groups):
        chosen = _chosen(group, scheduled=phase.schedule is not None)
        settings |= {setting_name(key, number): value for key, value in chosen.items()}
    return settings


def _chosen(group: Mapping[str, Any], scheduled: bool) -> dict[str, Any]:
    """A parameter group's settings, without what a scheduler derived from them."""
    chosen = {key: value for key, value in group.items() if key not in _NOT_SETTINGS}
    if scheduled and "initial_lr" in group:
        base, now = (f"{float(group[key]):.6g}" for key in ("initial_lr", "lr"))
        chosen["lr"] = group["initial_lr"] if base == now else f"{base} (starting at {now})"
    if scheduled and "max_momentum" in group:
        chosen.pop("momentum", None)
        chosen["betas"] = chosen.get("betas", ())[1:]
    return chosen


def _recordable(value: Any) -> Any:
    try:
        return plain(value, "")
    except ConfigError:
        return type(value).__name__


def _shapes(module: nn.Module) -> dict[str, list[int] | None]:
    return {
        bare_name(module, name): None if nn.parameter.is_lazy(value) else list(value.shape)
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor)
    }
