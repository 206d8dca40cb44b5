"""Process groups: the default one, unless the user has made it, and one on gloo for what hosts tell each other."""

import atexit
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from treadle.core import torch_compat
from treadle.core.device import choose_device
from treadle.core.ranks import ranks

_control: dict[Any, Any] = {}  # for a default group


def join_ranks() -> None:
    """Make the process group, if this is one of several ranks. The Trainer does that; call it before `fully_shard`."""
    if ranks() > 1:
        control_group(choose_device("auto", torch.nn.Identity()))


def control_group(device: torch.device) -> Any:
    """On an accelerator's own group, reading an answer would wait for all the work that is queued there."""
    if not dist.is_initialized():
        store, rank, count = next(rendezvous("env://"))
        backend = dist.Backend.default_device_backend_map[device.type]
        backends = "gloo" if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
        dist.init_process_group(backends, store=_fresh(store, rank, count), rank=rank, world_size=count)
        atexit.register(_close)
    if dist.group.WORLD not in _control:
        _control.clear()
        atexit.register(_control.clear)  # a group that outlives the interpreter aborts the process
        # Torch gives a new group the store of the default one, and has no argument for another.
        known = torch_compat.group_stores()
        backend, store = known[world := dist.group.WORLD]
        known[world] = backend, _fresh(store, dist.get_rank(), dist.get_world_size())
        try:
            _control[world] = dist.new_group(backend="gloo")
        finally:
            known[world] = backend, store
    return _control[dist.group.WORLD]


def _fresh(store: Any, rank: int, count: int) -> Any:
    return dist.PrefixStore(_attempt(store, rank, count), store)  # type: ignore[attr-defined]


def _attempt(store: Any, rank: int, count: int) -> str:
    """A name that only this start of the ranks has.

    After a restart, torchrun's store still holds the addresses of the dead, and its agents may count restarts apart.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/asks/{rank}", own)
        name: str = store.get(f"treadle/answer/{own}").decode()
        store.add(f"treadle/knows/{name}", 1)
        return name
    while store.add(f"treadle/knows/{own}", 0) < count - 1:
        for other in range(1, count):
            store.set(f"treadle/answer/{store.get(f'treadle/asks/{other}').decode()}", own)
        time.sleep(0.01)
    return own


def _close() -> None:
    _control.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
