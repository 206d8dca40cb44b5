"""Errors, warnings and notes. Each message says what happened, where, and what to do."""

import contextlib
import math
import numbers
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

_PACKAGE = Path(__file__).parents[1]
_NOTES: ContextVar[Callable[[str], None] | None] = ContextVar("notes", default=None)
_WARNED: ContextVar[dict[str, str] | None] = ContextVar("warned", default=None)


class TreadleError(Exception):
    """The base of every error that Treadle raises on purpose."""


class ConfigError(TreadleError, ValueError):
    """An argument is wrong, or two do not go together."""


class DataError(TreadleError):
    """The data could not be read or batched, or there is none."""


class CheckpointError(TreadleError):
    """A run directory could not be written or read."""


class ResumeError(TreadleError):
    """A run directory holds another experiment, or another process is using it."""


class NonFiniteError(TreadleError):
    """Training met a NaN or an infinity. `step` is the step at which that was noticed."""

    def __init__(self, *args: object, step: int | None = None) -> None:
        super().__init__(*args)
        named = re.search(r"\bstep (\d+)", str(self))  # the error of another rank arrives as its text alone
        self.step = int(named[1]) if step is None and named else step


class TreadleWarning(UserWarning):
    """A likely mistake. `code` names its kind, and the text starts with `[code]`."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return f"[{self.code}] {self.args[0]}"


def warn(code: str, message: str) -> None:
    """Warn at the user's own line, however deep in Treadle the cause was found."""
    if (heard := _WARNED.get()) is not None:
        heard.setdefault(code, message)
    level, inner = 1, (_PACKAGE, Path(contextlib.__file__))
    frame: FrameType | None = sys._getframe()
    while frame is not None and any(map(Path(frame.f_code.co_filename).is_relative_to, inner)):
        level, frame = level + 1, frame.f_back
    warnings.warn(TreadleWarning(message, code), stacklevel=level)


@contextlib.contextmanager
def warnings_kept_in(heard: dict[str, str]) -> Iterator[None]:
    """A context in which the first warning of each code is also put in `heard`."""
    token = _WARNED.set(heard)
    try:
        yield
    finally:
        _WARNED.reset(token)


def missing_extra(package: str, extra: str) -> ConfigError:
    return ConfigError(
        f"this needs {package}, which is not installed. Install it with: pip install {package} "
        f'(or install Treadle with its extra: pip install ".[{extra}]")'
    )


def note(line: str) -> None:
    """Tell the user of a choice or a count, which is no mistake. It goes to a run's display, or to stderr."""
    if (show := _NOTES.get()) is not None:
        show(line)
    elif sys.stderr is not None:
        with contextlib.suppress(OSError):  # the terminal has closed
            print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def notes_to(show: Callable[[str], None]) -> Iterator[None]:
    """A context in which notes go to `show`."""
    token = _NOTES.set(show)
    try:
        yield
    finally:
        _NOTES.reset(token)


def whole_number(name: str, value: object, *, least: int = 1) -> int:
    """Return the argument `name` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, but is {value!r}.")
    return int(value)


def real_number(name: str, value: object, wanted: str, *, least: float = 0, below: float = math.inf) -> float:
    """Return the argument `name` as a float in [least, below), or refuse it as not being `wanted`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) < below:
        raise ConfigError(f"{name} must be {wanted}, but is {value!r}.")
    return float(value)


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    """Refuse the argument `name` unless it is among `choices`."""
    if value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")
