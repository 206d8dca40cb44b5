"""Calling the user's callbacks, and saving those that have state."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.core.errors import ConfigError, warn
from treadle.core.seeds import RngStream, reseed
from treadle.runs.logger import Logger

HOOKS = ("on_start", "on_step", "on_log", "on_validation", "on_end")


class Callbacks:
    """The callbacks of one Trainer."""

    def __init__(self, trainer: object, callbacks: Iterable[Any]) -> None:
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
            raise ConfigError("callbacks must be a list, as in callbacks=[callback].")
        callbacks = list(callbacks)
        self.loggers = [callback for callback in callbacks if isinstance(callback, Logger)]
        callbacks = [_checked(callback) for callback in callbacks if not isinstance(callback, Logger)]
        self._trainer = trainer
        self.hooks = {hook: [getattr(c, hook) for c in callbacks if hasattr(c, hook)] for hook in HOOKS}
        # By class, so that adding a logger between runs does not hand one callback another's state.
        self._stateful: dict[str, Any] = {}
        seen = Counter[str]()
        for callback in callbacks:
            if hasattr(callback, "state_dict"):
                seen[name := type(callback).__name__] += 1
                self._stateful[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback

    def call(self, hook: str, record: Mapping[str, Any], seed: int) -> None:
        """Call a hook of every callback. Their draws depend on the step, and disturb nothing."""
        if methods := self.hooks[hook]:
            reseed(seed, RngStream.CALLBACK, record["step"], HOOKS.index(hook))
            for method in methods:
                method(self._trainer, dict(record))

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._stateful.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self._stateful.items():
            if name in state:
                callback.load_state_dict(state[name])


def _checked(callback: Any) -> Any:
    if inspect.isclass(callback):
        raise ConfigError(f"callbacks has the class {callback.__name__}. Pass an instance: {callback.__name__}().")
    name, hooks = type(callback).__name__, ", ".join(HOOKS)
    if not any(hasattr(callback, hook) for hook in (*HOOKS, "state_dict")):
        raise ConfigError(f"callbacks has a {name}, which has none of the methods {hooks}. Give it one.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(f"callbacks has a {name}, which needs both state_dict and load_state_dict, or neither.")
    for method in dir(callback):
        if method in HOOKS:
            try:
                inspect.signature(getattr(callback, method)).bind(None, None)
            except TypeError:
                raise ConfigError(f"callbacks: {name}.{method} must take (trainer, record).") from None
        elif method.startswith("on_") and callable(getattr(callback, method)):
            warn("unknown-hook", f"{name}.{method} will never be called. The hooks are {hooks}.")
    return callback
