"""Calling the user's callbacks, and saving those that have state."""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from torch import nn

from treadle.core.errors import ConfigError, warn
from treadle.core.modules import modes_of, set_modes, unwrapped
from treadle.core.seeds import RngStream, reseed
from treadle.distributed.communicator import Communicator
from treadle.distributed.sharding import sharded_parts
from treadle.runs.logger import Logger
from treadle.training.hooks.records import Records
from treadle.training.hooks.validation import Validation
from treadle.training.step.result import StepResult

# An event's index is part of the seed of its draws, so a new one goes at the end.
EVENTS = ("on_start", "on_step", "on_log", "on_validation", "on_end", "on_evaluate")


class Callbacks:
    """The `callbacks` of one Trainer, checked."""

    def __init__(self, trainer: object, callbacks: Iterable[Any]) -> None:
        if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
            raise ConfigError("callbacks must be a list, as in callbacks=[callback].")
        callbacks = list(callbacks)
        self.loggers = [callback for callback in callbacks if isinstance(callback, Logger)]
        callbacks = [_checked(callback) for callback in callbacks if not isinstance(callback, Logger)]
        self._trainer = trainer
        self._methods = {event: [getattr(c, event) for c in callbacks if hasattr(c, event)] for event in EVENTS}
        # By class and not by position, so that adding a callback between runs does not hand it another's state.
        self.stateful: dict[str, Any] = {}
        seen = Counter[str]()
        for callback in callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                seen[name] += 1
                self.stateful[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback

    def listen_to(self, event: str) -> bool:
        return bool(self._methods[event])

    def call(self, event: str, record: Mapping[str, Any]) -> None:
        for method in self._methods[event]:
            method(self._trainer, dict(record))

    def for_rehearsal(self, observer: Any) -> Self:
        """A copy that calls `observer` last, and has no trackers and no `on_end`, which might publish the model."""
        clone = copy.copy(self)
        clone.loggers = []
        clone._methods = {event: [] if event == "on_end" else list(self._methods[event]) for event in EVENTS}
        for event in EVENTS:
            if hasattr(observer, event):
                clone._methods[event].append(getattr(observer, event))
        return clone

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self.stateful.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self.stateful.items():
            if name in state:
                callback.load_state_dict(state[name])


class CallbackRunner:
    """Calls the callbacks during one `fit`, in such a way that what they draw or switch does not disturb training."""

    def __init__(
        self, callbacks: Callbacks, model: nn.Module, records: Records, communicator: Communicator, seed: int
    ) -> None:
        self._callbacks, self._records, self._communicator, self._seed = callbacks, records, communicator, seed
        self._model, self._modes, self._sharded = unwrapped(model), modes_of(model), sharded_parts(model)

    def after_step(self, result: StepResult) -> None:
        if result.stepped and self._callbacks.listen_to("on_step"):
            self.call("on_step", self._records.of_step())

    def on_evaluate(self) -> Callable[[Mapping[str, Any]], None] | None:
        """A function that calls the callbacks' `on_evaluate`, if any has one."""
        return functools.partial(self.call, "on_evaluate") if self._callbacks.listen_to("on_evaluate") else None

    def after_validation(self, validation: Validation) -> None:
        self.call("on_validation", validation.row)

    def call(self, event: str, record: Mapping[str, Any]) -> None:
        if not self._callbacks.listen_to(event):
            return
        was_training = self._model.training
        reseed(self._seed, RngStream.CALLBACK, record["step"], EVENTS.index(event))
        self._callbacks.call(event, record)
        if was_training and not self._model.training and event != "on_end":  # one called model.eval(), to draw samples
            set_modes(self._modes)
        for module in self._sharded:  # one may have run the model
            module.reshard()
        self._communicator.barrier()  # one may have asked to stop


def _checked(callback: Any) -> Any:
    if inspect.isclass(callback):
        raise ConfigError(f"callbacks has the class {callback.__name__}. Pass an instance: {callback.__name__}().")
    name, events = type(callback).__name__, ", ".join(EVENTS)
    if not any(hasattr(callback, method) for method in (*EVENTS, "state_dict")):
        raise ConfigError(f"callbacks has a {name}, which has none of the methods {events}. Give it one.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise ConfigError(f"callbacks has a {name}, which needs both state_dict and load_state_dict, or neither.")
    for method in dir(callback):
        if method in EVENTS:
            try:
                inspect.signature(getattr(callback, method)).bind(None, None)
            except TypeError:
                raise ConfigError(f"callbacks: {name}.{method} must take (trainer, record).") from None
        elif method.startswith("on_") and callable(getattr(callback, method)):
            warn("unknown-hook", f"{name}.{method} will never be called. The hooks are {events}.")
    return callback
