"""An experiment's signature, `{dotted name: JSON value}`, and the differences that stop a run from resuming."""

import argparse
import dataclasses
import enum
import inspect
import math
import re
from collections.abc import Collection, Mapping, Set
from datetime import date, timedelta
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.core.errors import ConfigError, ResumeError

# Settings in `config` that are no part of the experiment. `accumulate * ranks` is compared separately.
_MAY_CHANGE = (
    *("epochs", "steps", "time_limit"),
    *("num_workers", "accumulate", "micro_batch", "cuda_graphs"),
    *("save_frozen", "save_sharded"),
)
# Under these prefixes, a name that only one signature has is a change. Elsewhere it only means that another
# version of torch or Treadle records more or fewer names.
_STRICT_PREFIXES = ("config.", "model.", "loss_fn.", "valid.validate_batches")
# Changes to these can never be accepted, because the saved state would not load.
_UNCHANGEABLE = re.compile(r"model\.|loss_fn\.|phases$|(phase\.[^.]+\.)?optimizer\.(class|parameters)$")
_ABSENT = "(absent)"
_MAX_LISTED = 12


class Change(NamedTuple):
    name: str
    old: Any
    new: Any


def plain(value: Any, name: str) -> Any:
    """Convert a setting to JSON values that are the same in every process. `name` is for the error message."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return plain(value.tolist(), name)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or type(value) in (bool, int):
        return value
    if isinstance(value, PurePath):
        return value.as_posix()
    if isinstance(value, str | range | complex | date | timedelta | torch.dtype | torch.device):
        return "".join(str(value))  # joined, so that a subclass of str becomes a str
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__qualname__
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item, f"{name}.{key}") for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, bytes):
        items = [plain(item, name) for item in value]
        return sorted(items, key=repr) if isinstance(value, Set) else items
    raise ConfigError(
        f"{name} is a {type(value).__name__}, which cannot be recorded and compared. "
        "Give a number, a string or a path, or lists and dicts of them."
    )


def flattened(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def changes_between(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Returns the differences between two signatures that make them different experiments."""
    changes = []
    for name in {**old, **new}:
        setting = name.rpartition(".")[2]
        if name.startswith("config.") and (setting in _MAY_CHANGE or setting.endswith("_every")):
            continue
        before, after = old.get(name, _ABSENT), new.get(name, _ABSENT)
        comparable = name.startswith(_STRICT_PREFIXES) or (name in old and name in new)
        lazy = name.startswith(("model.", "loss_fn.")) and None in (before, after)  # a lazy layer has no shape yet
        if comparable and not lazy and before != after:
            changes.append(Change(name, before, after))
    return changes


def refuse_unaccepted(changes: list[Change], accepted: Collection[str], run_dir: str, consequence: str = "") -> None:
    """Raise a ResumeError unless each change is accepted, by its name or by any dotted part of it.

    `consequence` is a sentence on what accepting the changes would do.
    """
    refused = [
        change
        for change in changes
        if _UNCHANGEABLE.match(change.name) or not any(f".{name}." in f".{change.name}." for name in accepted)
    ]
    if not refused:
        return
    lines = [f"{run_dir} holds a run of another experiment:", *_listed(refused)]
    if any({"indices", "values"} & set(change.name.split(".")) for change in refused):
        lines.append("If the data or its split is random, call treadle.seed before making it.")
    lines.append("To start a new run, give another run_dir (--run-dir).")
    if any(_UNCHANGEABLE.match(change.name) for change in refused):
        lines.append("To continue this one, undo the change: the saved state does not fit it.")
    else:
        names = list(dict.fromkeys([*accepted, *(_short(change.name) for change in refused)]))
        lines.append(
            f"To continue this one with the change, pass accept_changes={names} (--accept-changes {' '.join(names)})."
        )
        if consequence:
            lines.append(consequence)
    raise ResumeError("\n".join(lines))


def refuse_unforkable(changes: list[Change], parent: str) -> None:
    """A fork accepts every change that a resume could."""
    if refused := [change for change in changes if _UNCHANGEABLE.match(change.name)]:
        remedy = "Undo the change, or start a new run from its weights alone, with treadle.load_weights."
        raise ResumeError(
            "\n".join([f"the saved state of {parent} does not fit this fork:", *_listed(refused), remedy])
        )


def _listed(changes: list[Change]) -> list[str]:
    lines = [f"  {name}: was {old}, is now {new}" for name, old, new in changes[:_MAX_LISTED]]
    if len(changes) > _MAX_LISTED:
        lines.append(f"  and {len(changes) - _MAX_LISTED} more")
    return lines


def _short(name: str) -> str:
    """Returns the part of a dotted name to suggest for `accept_changes`."""
    parts = name.split(".")
    return parts[-1] if parts[0] in ("config", "optimizer", "phase") or name == "train.batch_size" else parts[0]
