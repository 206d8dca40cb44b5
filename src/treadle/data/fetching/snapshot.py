"""Snapshots of what a dataset and its functions hold, to notice a change that kept workers have not seen."""

import collections
import contextlib
import dis
import enum
import functools
import itertools
import numbers
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.digests import digest
from treadle.core.errors import warn
from treadle.data.fetching.gather import is_dense
from treadle.data.fetching.resources import GENERATORS, OPAQUE, is_handle, parts_of

Snapshot = dict[str, Any]  # a summary of each value, under the expression that reaches it

_SCALARS = (str, bytes, numbers.Number, np.generic, range, PurePath, enum.Enum, torch.dtype, type, type(None))
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(PurePath(__file__).parents[2]), "<frozen")
_MOST_OBJECTS = 5_000
_MOST_PARTS = 256  # of one object, to look into
_WHOLE, _SAMPLED = 2**18, 4096  # items. A list or an array that is longer than the first is sampled down to the second


def snapshot(roots: Mapping[str, Any]) -> Snapshot:
    """Summarize named objects and what they refer to, nearest first, without reading any example."""
    found: Snapshot = {"torch's default dtype": (torch.dtype, torch.get_default_dtype())}
    seen: set[int] = set()
    waiting = collections.deque(roots.items())
    while waiting and len(found) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        kind = type(value)
        if issubclass(kind, _SCALARS):
            found[name] = kind, value if value == value else "nan"
            if issubclass(kind, type) and id(value) not in seen and _is_users(sys.modules.get(value.__module__)):
                seen.add(id(value))  # a class that holds settings, as in `CFG.size`
                waiting.extend((name + suffix, part) for suffix, part in dict(_defaults(value)).items())
        elif issubclass(kind, Tensor | np.ndarray):
            found[name] = kind, _checksum(value)
        elif issubclass(kind, GENERATORS + OPAQUE) or is_handle(value):
            found[name] = type(None), None  # as before it was made: each process has its own
        else:
            found[name] = kind, _identity(value)
            if issubclass(kind, _COLLECTIONS):
                found[f"len({name})"] = len(value)
            if id(value) not in seen:
                seen.add(id(value))
                waiting.extend((name + suffix, part) for suffix, part in dict(_parts(value)).items())
                waiting.extend(_globals_read_by(value))
    return found


def differences(old: Snapshot, new: Snapshot, *, additions: bool) -> list[str]:
    """The names whose values differ. With `additions`, also the new ones, such as those of a cache's entries."""
    changed = [name for name in old if name in new and old[name] != new[name]]
    return changed + [name for name in new if additions and name not in old]


def plain_values(found: Snapshot) -> dict[str, str]:
    """The numbers, texts and paths in a snapshot, which can be compared between processes."""
    entries = {name: entry for name, entry in found.items() if type(entry) is tuple}
    plain = str | numbers.Number | PurePath
    return {name: repr(value) for name, (kind, value) in entries.items() if issubclass(kind, plain)}


def warn_of_stale_workers(name: str, remedy: str) -> None:
    warn(
        "stale-workers",
        f"{name} has changed, but the workers were kept from an earlier epoch, and their copy has not. {remedy}",
    )


def _is_users(module: Any) -> bool:
    """Whether this is a module, and neither a library's nor built into Python."""
    if type(module) is not types.ModuleType:
        return False
    spec = module.__spec__
    return spec is None or (spec.has_location and not str(spec.origin).startswith(_LIBRARIES))


def _defaults(kind: type) -> Iterator[tuple[str, Any]]:
    """The plain values in a class and its bases."""
    for base in reversed(kind.__mro__):
        for name, default in vars(base).items():
            if not name.startswith("__") and issubclass(type(default), (*_SCALARS, *_COLLECTIONS, dict)):
                yield f".{name}", default


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """The defaults in an object's classes, and then its own parts. Of a long dict, the first and the last entries."""
    yield from _defaults(type(value))
    if issubclass(type(value), dict):
        for entries in (dict.items(value), reversed(dict.items(value))):
            yield from ((f"[{key!r}]", item) for key, item in itertools.islice(entries, _MOST_PARTS))
    yield from itertools.islice(parts_of(value), _MOST_PARTS)


def _globals_read_by(value: Any) -> Iterator[tuple[str, Any]]:
    """The global variables that a function of the user's reads, or that the methods of such an object do."""
    methods = (each for base in type(value).__mro__ for name, each in vars(base).items() if name != "__init__")
    for function in (value, *methods):
        if type(function) is types.FunctionType and not function.__code__.co_filename.startswith(_LIBRARIES):
            for name, attribute in _global_names(function.__code__):
                if name in function.__globals__:
                    found = function.__globals__[name]
                    yield f"{function.__module__}.{name}", found
                    if _is_users(found) and attribute in vars(found):  # as in `config.SIZE`
                        yield f"{found.__name__}.{attribute}", vars(found)[attribute]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[tuple[str, str | None]]:
    """The name of each global variable that the code reads, and that of the attribute which it takes from it."""
    inner = [name for each in code.co_consts if type(each) is types.CodeType for name in _global_names(each)]
    return [
        (each.argval, following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None)
        for each, following in itertools.pairwise(dis.get_instructions(code))
        if each.opname == "LOAD_GLOBAL"
    ] + inner


def _identity(value: Any) -> int | None:
    """What tells an object from another of its class, apart from its parts: a hash of its items, or its address."""
    if type(value) in _COLLECTIONS:
        items = value[:: _stride(len(value))] if type(value) in (list, tuple) else value
        with contextlib.suppress(Exception):  # items that cannot be hashed
            return hash(tuple(items))
    return None if type(value) in (*_COLLECTIONS, dict) else id(value)


def _checksum(array: Any) -> Any:
    """The shape of a tensor or an array, and a hash of its values. Memory that workers share has only its address."""
    owner = array
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    if isinstance(owner, Tensor):
        is_private = is_dense(owner) and owner.is_cpu and not (torch.nn.parameter.is_lazy(owner) or owner.is_shared())
    else:
        is_private = isinstance(owner, np.ndarray | bytes | bytearray)
    if not is_private:
        return id(owner)
    if isinstance(array, np.ndarray):
        values = np.asarray(array).flat[:: _stride(array.size)]
        return array.shape, _identity(values.tolist()) if array.dtype.hasobject else digest(values)
    if array.numel() <= _WHOLE:
        return array.shape, digest(array)
    return array.shape, digest(
        array.detach().take(torch.arange(0, array.numel(), _stride(array.numel()), device="cpu"))
    )


def _stride(length: int) -> int:
    return 1 if length <= _WHOLE else length // _SAMPLED | 1
