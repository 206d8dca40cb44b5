"""Noticing a change in the Python values that a step may read. A replay runs no Python, so it would miss one."""

import contextlib
import functools
import inspect
import itertools
import operator
import pickle
import random
import types
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core.torch_compat import hooks_of_tensor

_DEPTH = 4  # how many references are followed from a module or from the step function
_MOST_ITEMS = 1000  # of a longer list, set or dict, only the length is watched
_LIBRARIES = ("torch", "treadle", "logging")  # their functions are not looked into, nor all of their objects
_PLAIN = (int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# These are seeded anew for each batch, so a change says nothing. A draw from them is noticed while the step is traced.
_GLOBAL_GENERATORS = (random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class Attributes:
    """What some modules and functions refer to now: attributes, hooks, closures and globals.

    A tensor is watched for where its memory is. What it holds may change, since a replay reads that afresh.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._depths: dict[int, int] = {}  # to which each object has been followed
        self._containers: list[tuple[str, Any, dict[Any, Any]]] = []  # each with its name, and a copy of its items
        self._readings: list[tuple[str, Callable[[], Any], Any]] = []  # a name, how to read it, and what that gave
        self._tensors: list[Tensor] = []
        self._tensor_names: list[str] = []
        self._names = {"forward", "backward"}  # which torch calls, and the globals and attributes in the code so far
        # Classes and the like, by their attributes. An attribute is watched only if it has one of those names.
        self._owners = defaultdict[str, list[tuple[str, Any, int]]](list)
        for name, root in roots.items():
            self._add(name, root, _DEPTH)
        while named := sorted(self._names & self._owners.keys()):  # a method brings more names
            for attribute in named:
                for name, owner, depth in self._owners.pop(attribute):
                    with contextlib.suppress(AttributeError):  # one that a lazy module lists, and has not imported
                        self._add_attribute(f"{name}.{attribute}", owner, attribute, depth)
        self._live = [container for _, container, _ in self._containers]
        self._lengths = list(map(len, self._live))
        filled = list(filter(len, self._live))  # most are empty tables of hooks
        self._views = filled + [each.values() for each in filled if isinstance(each, dict)]
        self._values = list(itertools.chain.from_iterable(self._views))
        self._places = self._places_of_tensors()

    def changed(self) -> str | None:
        """The name of something that has changed, or None. This runs before every replay, so it must be quick."""
        values = list(itertools.chain.from_iterable(self._views))
        if list(map(len, self._live)) != self._lengths or any(map(operator.is_not, values, self._values)):
            if name := next(self._changed_items(), None):
                return name
            self._values = values  # other objects, but equal ones
        if (places := self._places_of_tensors()) != self._places:
            return next(itertools.compress(self._tensor_names, map(operator.ne, places, self._places)))
        return next((name for name, read, before in self._readings if not _same(read(), before)), None)

    def _changed_items(self) -> Iterator[str]:
        for name, container, before in self._containers:
            now = _items_of(container)
            for key in before | now:
                if key not in now or key not in before or not _same(now[key], before[key]):
                    yield _joined(name, key)

    def _places_of_tensors(self) -> list[Any]:
        return [(each.data_ptr(), each.requires_grad, hooks_of_tensor(each)) for each in self._tensors]

    def _add(self, name: str, value: Any, depth: int) -> None:
        depth = _DEPTH if isinstance(value, nn.Module) else depth
        if isinstance(value, (*_PLAIN, types.NoneType)) or depth <= self._depths.get(id(value), -1):
            return
        self._depths[id(value)] = depth
        if isinstance(value, Tensor):
            if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
                self._tensors.append(value)
                self._tensor_names.append(name)
                for hooks in hooks_of_tensor(value):
                    self._add(f"the hooks of {name}", hooks, _DEPTH)
        elif isinstance(value, nn.Module):
            for key, part in (*value.named_children(), *value.named_parameters(recurse=False)):
                self._add(f"{name}.{key}", part, _DEPTH)
            self._add_container(name, vars(value), _DEPTH)
            self._add(type(value).__name__, type(value), _DEPTH - 1)
        elif isinstance(value, torch.Generator):
            self._watch(name, lambda: value.get_state().numpy().tobytes())
        elif isinstance(value, _GENERATORS):
            if value not in _GLOBAL_GENERATORS:
                self._watch(name, lambda: pickle.dumps(value))
        elif isinstance(value, dict | list | set | tuple | deque):
            self._add_container(name, value, depth)
        elif isinstance(value, types.MethodType):
            self._add("self", value.__self__, depth)
            self._add(name, value.__func__, depth)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._add(name, part, depth)
        elif isinstance(value, types.FunctionType):
            self._add_function(name, value, depth)
        elif isinstance(value, type | types.ModuleType):
            if not _is_library(value.__module__ if isinstance(value, type) else value.__name__):
                self._add_owner(name, value, depth)
        elif hasattr(value, "__dict__") and not _is_library(type(value).__module__):
            self._add_container(name, vars(value), depth)
            self._add(type(value).__name__, type(value), depth)
            if callable(value):
                self._add(name, type(value).__call__, depth)
        else:
            self._add_owner(name, value, depth)

    def _add_owner(self, name: str, owner: Any, depth: int) -> None:
        for attribute in dir(owner):
            if not attribute.startswith("__"):
                self._owners[attribute].append((name, owner, depth))

    def _add_attribute(self, name: str, owner: Any, attribute: str, depth: int) -> None:
        """Such as `config.beta` of a Python module, a class's method, or `trainer.history`."""
        value = inspect.getattr_static(owner, attribute)
        is_ours = isinstance(value, property) and type(owner).__module__.startswith("treadle.")  # so safe to read
        if is_ours or isinstance(value, types.MemberDescriptorType) or not hasattr(type(value), "__get__"):
            self._add(name, self._watch(name, functools.partial(getattr, owner, attribute, None)), depth - 1)
        else:
            function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
            self._add(name, function, depth - 1)

    def _add_container(self, name: str, container: Collection[Any], depth: int) -> None:
        if len(container) > _MOST_ITEMS:
            self._watch(name, container.__len__)
            return
        items = _items_of(container)
        self._containers.append((name, container, items))
        for key, item in items.items():
            self._add(_joined(name, key), item, depth - 1)

    def _add_function(self, name: str, function: types.FunctionType, depth: int) -> None:
        self._add(name, getattr(function, "__wrapped__", None), depth)
        if _is_library(function.__globals__.get("__name__")):
            return
        self._add(name, function.__defaults__, depth)
        self._add(name, function.__kwdefaults__, depth)
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it has no value yet
                self._add(variable, self._watch(variable, functools.partial(getattr, cell, "cell_contents")), depth - 1)
        names = dict.fromkeys(_names_in(function.__code__))
        self._names.update(names)
        for variable in names:
            if variable in function.__globals__:
                read = functools.partial(function.__globals__.get, variable)
                self._add(variable, self._watch(variable, read), depth - 1)

    def _watch(self, name: str, read: Callable[[], Any]) -> Any:
        value = read()
        self._readings.append((name, read, value))
        return value


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _PLAIN) and bool(a == b)


def _items_of(container: Iterable[Any]) -> dict[Any, Any]:
    return dict(container) if isinstance(container, dict) else dict(enumerate(container))


def _joined(name: str, key: object) -> str:
    return f"{name}.{key}" if isinstance(key, str) else f"{name}[{key!r}]"


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> Iterator[str]:
    """The names that may be globals or attributes, also in inner functions and comprehensions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
