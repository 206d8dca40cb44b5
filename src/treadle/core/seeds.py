"""Every random draw of a run follows from a key: a seed, a stream and a position.

How a key becomes generator states is part of the checkpoint format. Changing it changes what a stored
run does next, so the tests pin it.
"""

import ctypes
import enum
import os
import random
import struct
import sys
import threading
from hashlib import blake2b
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from treadle.core.errors import ConfigError, whole_number


class RngStream(enum.IntEnum):
    """What draws are for. Streams never share a key, so using one leaves the others alone."""

    SCRIPT = 0
    ORDER = 1
    LOAD = 2
    STEP = 3
    UPDATE = 4
    EVALUATE = 5
    CALLBACK = 6
    STAGE = 7
    PRIVATE = 8
    SHARD = 9
    WORKER = 10
    SPLIT = 11


_KEY = struct.Struct("<5Q")
_SEEDS = struct.Struct("<QQI")  # torch, random, NumPy: given one seed, torch and NumPy draw the same bits

_declared: int | None = None
_made_deterministic = False


def derive(seed: int, stream: RngStream, a: int = 0, b: int = 0, c: int = 0) -> tuple[int, ...]:
    """Hash a key into seeds for torch, `random` and NumPy. Sums of the parts would collide."""
    return _SEEDS.unpack(blake2b(_KEY.pack(seed, stream, a, b, c), digest_size=_SEEDS.size).digest())


def reseed(seed: int, stream: RngStream, a: int = 0, b: int = 0, c: int = 0) -> None:
    """Set the global generators from a key, in a few microseconds; `torch.manual_seed` takes hundreds."""
    for_torch, for_python, for_numpy = derive(seed, stream, a, b, c)
    torch.default_generator.manual_seed(for_torch)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if _BACKEND is not None and (backend := _accelerator_in_use()) is not None:
        getattr(backend, "manual_seed_all", backend.manual_seed)(for_torch)


def seed(seed: int, *, deterministic: bool = False) -> None:
    """Seed `random`, NumPy and torch, and make `seed` the seed of the runs that follow.

    Call it before building the model and the loaders. `deterministic=True` also makes torch choose
    deterministic kernels, which an accelerator needs to repeat bit for bit, and which are slower.
    """
    global _declared
    _declared = checked_seed(seed)
    reseed(_declared, RngStream.SCRIPT)
    # Torch gets the seed as it is, so a model starts as it would after torch.manual_seed. Its CPU
    # generator reads only 32 bits, so a larger seed goes in hashed.
    torch.manual_seed(_declared if _declared < 2**32 else derive(_declared, RngStream.SCRIPT)[0])
    choose_kernels(deterministic)


def choose_kernels(deterministic: bool) -> None:
    """Make torch use only deterministic kernels, or undo that."""
    global _made_deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
    if deterministic or _made_deterministic:  # a setting that the user made directly is theirs to undo
        torch.use_deterministic_algorithms(deterministic)
    _made_deterministic = deterministic


def declared_seed() -> int | None:
    """The seed last given to `seed`, if it was ever called."""
    return _declared


def checked_seed(value: object) -> int:
    """Return a user's seed as an int that fits a key, or refuse it."""
    number = whole_number("seed", value, least=0)
    if number >= 2**64:
        raise ConfigError(f"seed must be below 2**64, but is {number}.")
    return number


class preserved_generators:
    """A context that leaves the global generators as it found them."""

    __slots__ = ("_accelerator", "_bits", "_normal", "_python", "_torch")

    def __enter__(self) -> None:
        self._torch = torch.default_generator.get_state()
        self._python: Any = random.getstate() if _TWISTER is None else (bytes(_TWISTER), _PYTHON.gauss_next)
        backend = _accelerator_in_use()
        devices = range(backend.device_count()) if backend else ()
        self._accelerator = [_BACKEND.get_rng_state(device) for device in devices]
        # Setting NumPy's bits aside is forty times cheaper than copying them, but drops a pending normal.
        self._normal = np.random.get_state(legacy=False) if _numpy_holds_a_normal() else None
        self._bits = _NUMPY.get_bit_generator()
        _NUMPY.set_bit_generator(_SPARE.bits.pop() if _SPARE.bits else np.random.MT19937(0))

    def __exit__(self, *_: object) -> None:
        _SPARE.bits.append(_NUMPY.get_bit_generator())
        _NUMPY.set_bit_generator(self._bits)
        if self._normal is not None:
            np.random.set_state(self._normal)
        for device, state in enumerate(self._accelerator):
            _BACKEND.set_rng_state(state, device)
        if _TWISTER is None:
            random.setstate(self._python)
        else:
            _TWISTER[:], _PYTHON.gauss_next = self._python
        torch.default_generator.set_state(self._torch)


class _Spare(threading.local):
    """Bit generators to lend to NumPy, kept because making one is slow."""

    def __init__(self) -> None:
        self.bits: list[np.random.BitGenerator] = []


def _twister_of(generator: Any) -> memoryview | None:
    """The memory of a `random.Random`'s state, if it is where CPython keeps it.

    Copying that is thirty times quicker than `getstate`, which would take a tenth of a cheap batch's time.
    """
    *words, position = generator.getstate()[1]
    state, start = struct.pack("i624I", position, *words), object.__basicsize__
    if sys.implementation.name != "cpython" or type(generator).__basicsize__ < start + len(state):
        return None
    memory = memoryview((ctypes.c_char * len(state)).from_address(id(generator) + start)).cast("B")
    return memory if memory == state else None


_PYTHON: Any = random.seed.__self__  # type: ignore[attr-defined]
_TWISTER = _twister_of(_PYTHON)
_SPARE = _Spare()
_NUMPY: Any = np.random  # its stubs do not export get_bit_generator and set_bit_generator
_NO_BITS = SimpleNamespace(state={"bit_generator": "none"})
_ACCELERATOR = torch.accelerator.current_accelerator()
_BACKEND: Any = _ACCELERATOR and torch.get_device_module(_ACCELERATOR)


def _numpy_holds_a_normal() -> bool:
    """NumPy draws normals in pairs and keeps the second. Ask about it without copying the bits."""
    legacy: Any = np.random.mtrand._rand
    bits, legacy._bit_generator = legacy._bit_generator, _NO_BITS
    try:
        return bool(legacy.get_state(legacy=False)["has_gauss"])
    finally:
        legacy._bit_generator = bits


def _accelerator_in_use() -> Any:
    """Torch's module for the accelerator, once this process has started it; seeding must not start it."""
    if _BACKEND is None:
        return None
    if hasattr(_BACKEND, "is_initialized"):
        return _BACKEND if _BACKEND.is_initialized() else None
    return _BACKEND if torch.utils.data.get_worker_info() is None and _BACKEND.is_available() else None
