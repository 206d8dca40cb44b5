"""Seeding. Every random draw of a run follows from a key: a seed, an `RngStream` and a position.

The way that a key becomes generator states is part of the checkpoint format: changing it would change what a stored
run does next. The tests pin it.
"""

import contextlib
import enum
import os
import random
import struct
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from treadle.core.errors import ConfigError, whole_number


class RngStream(enum.IntEnum):
    """The purpose of some draws. Each has keys of its own, so drawing more for one does not shift the others."""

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
_INT64 = 2**63 - 1  # so that a tensor can hold `torch.initial_seed()`. The CPU's draws use only the low 32 bits

_ACCELERATOR = torch.accelerator.current_accelerator()
_BACKEND: Any = _ACCELERATOR and torch.get_device_module(_ACCELERATOR)  # such as torch.cuda, or None
_NUMPY: Any = np.random  # its stubs do not export get_bit_generator and set_bit_generator

_declared: int | None = None
_made_deterministic = False


def derive(seed: int, stream: RngStream, a: int = 0, b: int = 0, c: int = 0) -> tuple[int, ...]:
    """Hash a key into seeds for torch, `random` and NumPy. Sums of the parts would collide."""
    return _SEEDS.unpack(blake2b(_KEY.pack(seed, stream, a, b, c), digest_size=_SEEDS.size).digest())


def numpy_generator(seed: int) -> np.random.RandomState:
    """A generator for a 64-bit seed. NumPy promises that RandomState's draws never change, and torch does not."""
    return np.random.RandomState(divmod(seed, 2**32))


def reseed(seed: int, stream: RngStream, a: int = 0, b: int = 0, c: int = 0) -> None:
    """Set the global generators from a key, in a few microseconds; `torch.manual_seed` takes hundreds."""
    for_torch, for_python, for_numpy = derive(seed, stream, a, b, c)
    torch.default_generator.manual_seed(for_torch & _INT64)
    random.seed(for_python)
    np.random.seed(for_numpy)
    if _accelerator_is_started():
        getattr(_BACKEND, "manual_seed_all", _BACKEND.manual_seed)(for_torch)


def seed(seed: int, *, deterministic: bool = False) -> None:
    """Seed `random`, NumPy and torch, and make `seed` the seed of the runs that follow.

    Call it before building the model and the loaders. `deterministic=True` also makes torch choose
    deterministic kernels, which an accelerator needs to repeat bit for bit, and which are slower.
    """
    global _declared
    _declared = checked_seed(seed)
    reseed(_declared, RngStream.SCRIPT)
    # Torch gets the seed unhashed, so that a model starts as it would after torch.manual_seed. Its CPU generator
    # reads only 32 bits, so a larger seed is hashed first.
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


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Restore the global generators of torch, `random` and NumPy at the end of the block."""
    torch_state = torch.default_generator.get_state()
    devices = range(_BACKEND.device_count()) if _accelerator_is_started() else ()
    device_states = [_BACKEND.get_rng_state(device) for device in devices]
    python_state = random.getstate()
    numpy_bits = _NUMPY.get_bit_generator()
    numpy_state = _NUMPY.get_state(legacy=False)  # includes the second normal of a pair, if one is pending
    if isinstance(numpy_bits, np.random.MT19937):
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()  # set_state reads a list ten times faster
    else:  # a key must give the same draws, whichever bit generator the program has installed
        _NUMPY.set_bit_generator(np.random.MT19937(0))
    try:
        yield
    finally:
        if _NUMPY.get_bit_generator() is not numpy_bits:
            _NUMPY.set_bit_generator(numpy_bits)
        _NUMPY.set_state(numpy_state)
        random.setstate(python_state)
        for device, state in enumerate(device_states):
            _BACKEND.set_rng_state(state, device)
        torch.default_generator.set_state(torch_state)


def _accelerator_is_started() -> bool:
    """Whether this process already uses an accelerator. Seeding must not be what initializes one."""
    if _BACKEND is None:
        return False
    if hasattr(_BACKEND, "is_initialized"):
        return bool(_BACKEND.is_initialized())
    return torch.utils.data.get_worker_info() is None and _BACKEND.is_available()


def draw_seed(generator: torch.Generator | None = None) -> int:
    """A seed drawn from `generator`, or from torch's global one."""
    return int(torch.randint(2**63 - 1, (), generator=generator, device="cpu"))
