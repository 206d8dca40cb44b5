"""Turning the settings that a run recorded as JSON back into the types that its recipe declares."""

import collections.abc
import contextlib
import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from datetime import date, datetime, timedelta
from pathlib import PurePath
from typing import Any

import torch

from treadle.core.errors import ConfigError
from treadle.runs.experiment import plain
from treadle.training.recipe import Build, settings_of

_MISFITS = (TypeError, ValueError, LookupError, AttributeError, RuntimeError)  # what a wrong guess at a type raises


def restored_settings(build: Build, config: Mapping[str, Any], run: str) -> dict[str, Any]:
    """The arguments that `build` had in the run. A setting that the run does not know gets its default."""
    settings = {}
    for setting in settings_of(build):
        if setting.name in config:
            settings[setting.name] = _restored_setting(setting, config[setting.name], run)
        elif setting.default is not setting.empty:
            settings[setting.name] = setting.default
        else:
            raise ConfigError(f"{run} recorded no setting {setting.name}. Name its own recipe, or give that a default.")
    return settings


def _restored_setting(setting: inspect.Parameter, value: Any, run: str) -> Any:
    hint = setting.annotation
    if hint is setting.empty:
        hint = Any if setting.default is setting.empty else _type_of(setting.default)
    try:
        return _restored(value, hint, setting.default)
    except _MISFITS:
        raise ConfigError(
            f"{run} recorded {setting.name} as {value!r}, which is not the recipe's {inspect.formatannotation(hint)}. "
            "Declare the setting as it was in that run."
        ) from None


def _type_of(default: Any) -> Any:
    """The type of a setting that has only a default."""
    if type(default) in (list, set, tuple) and len(kinds := set(map(type, default))) == 1:
        return types.GenericAlias(type(default), (*kinds, ...))
    return type(default)


def _restored(value: Any, hint: Any, default: Any = None) -> Any:
    """The value of the type `hint` that is recorded as `value`. Raises one of `_MISFITS` if there is none."""
    with contextlib.suppress(ConfigError):
        if repr(plain(default, "")) == repr(value):  # so a default may be anything, such as a function
            return default
    restored = _converted(value, hint)
    if plain(restored, "") != value:
        raise ValueError(value)
    return restored


def _converted(value: Any, hint: Any) -> Any:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Annotated:
        return _converted(value, parts[0])
    if kind is typing.Literal:
        return parts[[plain(each, "") for each in parts].index(value)]
    if kind in (typing.Union, types.UnionType):
        for part in parts:
            with contextlib.suppress(*_MISFITS):
                return _restored(value, part)
        raise ValueError(value)
    if inner := getattr(kind, "__value__", None) or getattr(kind, "__supertype__", None):  # an alias, or a NewType
        return _converted(value, inner)
    if kind in (Any, object) or not isinstance(kind, type) or typing.is_typeddict(kind):
        return value
    if issubclass(kind, enum.Enum):
        return kind[value]
    if dataclasses.is_dataclass(kind):
        return _dataclass(value, kind)
    if issubclass(kind, collections.abc.Iterable) and not issubclass(kind, str):
        return _collection(value, kind, parts)
    return _PARSERS.get(kind, kind)(value)


def _dataclass(value: Any, kind: Any) -> Any:
    hints = typing.get_type_hints(kind)
    fields = [field for field in dataclasses.fields(kind) if field.init]
    return kind(**{each.name: _restored(value[each.name], hints[each.name], each.default) for each in fields})


def _collection(value: Any, kind: Any, parts: tuple[Any, ...]) -> Any:
    if issubclass(kind, Mapping):
        of_keys, of_items = parts or (Any, Any)
        return {_key(key, of_keys): _restored(item, of_items) for key, item in value.items()}
    if hasattr(kind, "_fields"):  # a named tuple
        return kind(*map(_restored, value, typing.get_type_hints(kind).values()))
    hints = parts if kind is tuple and parts and ... not in parts else [parts[0] if parts else Any] * len(value)
    items = [_restored(item, hint) for item, hint in zip(value, hints, strict=True)]
    return items if inspect.isabstract(kind) else kind(items)


def _key(text: str, hint: Any) -> Any:
    """JSON has only strings as keys."""
    return hint(text) if hint in (int, float) or (isinstance(hint, type) and issubclass(hint, PurePath)) else text


def _timedelta(text: str) -> timedelta:
    *days, hours, minutes, seconds = map(float, re.findall(r"-?[\d.]+", text))
    return timedelta(days=sum(days), hours=hours, minutes=minutes, seconds=seconds)


_PARSERS: dict[type, Callable[[Any], Any]] = {
    date: date.fromisoformat,
    datetime: datetime.fromisoformat,
    timedelta: _timedelta,
    torch.dtype: lambda text: getattr(torch, text.removeprefix("torch.")),
    type(None): lambda value: None,
}
