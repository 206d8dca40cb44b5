"""Finding what a dataset or a function holds that matters to workers: generators, open handles and long lists."""

import contextlib
import functools
import io
import itertools
import logging
import random
import socket
import types
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from treadle.core.seeds import RngStream, derive
from treadle.data.fetching.per_worker import per_worker

MANY_GENERATORS = 16

GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_GLOBAL = (torch.default_generator, random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_HANDLES = {("sqlite3", "Connection"), ("sqlite3", "Cursor"), ("h5py", "File"), ("h5py", "Dataset")}
_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic, torch.Tensor)
OPAQUE = (type, types.ModuleType, logging.Logger, logging.Handler, per_worker)
_MOST_OBJECTS = 20_000  # to visit in one search
_MOST_DEPTH = 12
_SHORT = 64  # items. A longer container is searched last
_LONG = 250_000  # items. A list this long is worth a note, as each forked worker will copy it


@dataclass
class DatasetResources:
    """What was found, each under the expression that reaches it, such as `dataset.transform.rng`."""

    generators: dict[str, Any] = field(default_factory=dict)
    handles: list[str] = field(default_factory=list)
    on_accelerator: list[str] = field(default_factory=list)
    long_lists: list[str] = field(default_factory=list)


def resources_of(roots: Mapping[str, Any]) -> DatasetResources:
    """Search the attributes, closures and containers of named objects, without running any of the user's code."""
    found = DatasetResources()
    seen: set[int] = set()
    long: list[tuple[str, Any, int]] = []

    def visit(name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and not value.is_cpu:
            found.on_accelerator.append(name)
        if issubclass(kind, _PLAIN + OPAQUE) or id(value) in seen or len(seen) > _MOST_OBJECTS:
            return
        seen.add(id(value))
        if issubclass(kind, GENERATORS):
            if value not in _GLOBAL and kind is not random.SystemRandom:
                found.generators[name] = value
        elif is_handle(value):
            found.handles.append(name)
        elif depth < _MOST_DEPTH:
            if kind in (list, tuple) and len(value) >= _LONG and not isinstance(value[0], int):
                found.long_lists.append(name)
            if issubclass(kind, list | tuple | dict) and len(value) > _SHORT:
                long.append((name, value, depth))
            else:
                for suffix, part in parts_of(value):
                    visit(name + suffix, part, depth + 1)

    for name, root in roots.items():
        visit(name, root, 0)
    while long:  # last, and shortest first, so that they cannot use up the budget of everything else
        shortest = min(range(len(long)), key=lambda k: len(long[k][1])) if len(long) < _SHORT else -1
        name, value, depth = long.pop(shortest)
        for suffix, part in itertools.takewhile(lambda _: len(seen) <= _MOST_OBJECTS, parts_of(value)):
            visit(name + suffix, part, depth + 1)
    return found


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `value` refers to, each with the suffix that reaches it. Of a long list of data, the first."""
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        for count, (key, item) in enumerate(items):
            yield f"[{key!r}]", item
            if count == 0 and len(value) > _SHORT and not _may_hold_more(item):
                break
    if kind in (list, tuple, dict):
        return
    if kind is functools.partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield ".__self__", value.__self__
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not assigned yet
                yield f".<{name}>", cell.cell_contents
    else:
        slots = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
        for name, slot in itertools.chain.from_iterable(slots):
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    yield f".{name}", slot.__get__(value)
        with contextlib.suppress(AttributeError):
            yield from ((f".{name}", part) for name, part in list(object.__getattribute__(value, "__dict__").items()))


@contextlib.contextmanager
def seeded_generators(generators: Mapping[str, Any], seed: int, stream: RngStream, *position: int) -> Iterator[None]:
    """Seed the user's own generators, each by its name and the batch's key, and restore them afterwards."""
    key = derive(seed, stream, *position)[0]
    # Saving a state costs ten times as much as seeding, and a great many generators surely serve the dataset alone.
    with restoring(generators.values() if len(generators) <= MANY_GENERATORS else ()):
        for name, generator in generators.items():
            wide, _, narrow = derive(key, RngStream.PRIVATE, zlib.crc32(name.encode(errors="replace")))
            if isinstance(generator, torch.Generator):
                generator.manual_seed(wide)
            elif isinstance(generator, random.Random):
                generator.seed(wide)
            elif isinstance(generator, np.random.RandomState):
                generator.seed(narrow)
            else:
                generator.bit_generator.state = type(generator.bit_generator)(wide).state
        yield


@contextlib.contextmanager
def restoring(generators: Iterable[Any]) -> Iterator[None]:
    """Restore these generators, of torch, `random` or NumPy, at the end of the block."""
    states = [(each, state_of(each)) for each in generators]
    try:
        yield
    finally:
        for generator, state in states:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _may_hold_more(item: Any) -> bool:
    """Whether an item of a long container is a dataset, a function, a generator or a handle, and not plain data."""
    is_dataset = hasattr(type(item), "__getitem__") or hasattr(type(item), "__iter__")
    return not isinstance(item, (*_PLAIN, list, tuple, Mapping)) and (
        is_dataset or callable(item) or isinstance(item, GENERATORS) or is_handle(item)
    )


def is_handle(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase | socket.socket):
        try:
            return bool(value.fileno() > 2)
        except (OSError, ValueError, AttributeError):  # closed, or in memory
            return False
    if (kind.__module__.partition(".")[0], kind.__name__) == ("sqlite3", "Connection"):
        try:
            return bool(value.total_changes >= 0)
        except value.ProgrammingError:  # closed
            return False
    is_connection = all(hasattr(kind, method) for method in ("cursor", "commit", "close"))
    return is_connection or ((kind.__module__.partition(".")[0], kind.__name__) in _HANDLES and bool(value))
