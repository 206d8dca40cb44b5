"""Process groups: the default one, unless the user has made it, and a gloo group for messages between the CPUs."""

import atexit
import contextlib
import signal
import threading
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from treadle.core import torch_compat
from treadle.core.device import choose_device
from treadle.core.ranks import ranks

_control: dict[Any, Any] = {}  # the control group of the present default group


def join_ranks() -> None:
    """Make the process group, if this is one of several ranks. The Trainer does that; call it before `fully_shard`."""
    if ranks() > 1:
        control_group(choose_device("auto", torch.nn.Identity()))


def control_group(device: torch.device) -> Any:
    """The gloo group for small messages. On an accelerator's group, reading one would wait for all queued work."""
    if dist.group.WORLD not in _control:
        with _killed_by_ctrl_c():
            if not dist.is_initialized():
                _make_default_group(device)
            _make_control_group()
    return _control[dist.group.WORLD]


def new_gloo_group() -> Any:
    """A gloo group of all ranks, whose keys in the store no earlier start of the ranks has used."""
    # Torch gives a new group the store of the default one, and has no argument for another.
    known = torch_compat.group_stores()
    backend, store = known[world := dist.group.WORLD]
    known[world] = backend, _fresh_store(store, dist.get_rank(), dist.get_world_size())
    try:
        return dist.new_group(backend="gloo", timeout=_chosen_timeout(world))
    finally:
        known[world] = backend, store


def roll_call(name: str, seconds: float) -> list[int]:
    """This rank, and those that call this with the same name before `seconds` have passed. It uses no collective."""
    present = {dist.get_rank()}
    with contextlib.suppress(KeyError, RuntimeError):  # the ranks have yet to meet, or the store's machine has gone
        _, store = torch_compat.group_stores()[_control[dist.group.WORLD]]
        store.append(f"treadle/{name}", f"{dist.get_rank()} ")
        time.sleep(seconds)
        present.update(map(int, store.get(f"treadle/{name}").split()))
    return sorted(present)


@contextlib.contextmanager
def _killed_by_ctrl_c() -> Iterator[None]:
    """Torch waits for the other ranks in C++, where no KeyboardInterrupt can be raised."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        yield


def _make_default_group(device: torch.device) -> None:
    from torch.distributed.rendezvous import rendezvous  # some builds of torch have none

    store, rank, world_size = next(rendezvous("env://"))
    backend = dist.Backend.default_device_backend_map[device.type]
    backends = "gloo" if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
    dist.init_process_group(backends, store=_fresh_store(store, rank, world_size), rank=rank, world_size=world_size)
    atexit.register(_close)


def _make_control_group() -> None:
    _control.clear()
    atexit.register(_control.clear)  # a group that outlives the interpreter aborts the process
    _control[dist.group.WORLD] = new_gloo_group()


def _chosen_timeout(group: Any) -> timedelta | None:
    """The timeout given to `init_process_group`. NCCL's default is not taken over, as it is shorter than gloo's."""
    timeout = torch_compat.group_timeout(group)
    is_default = "nccl" in dist.get_backend(group) and timeout == dist.constants.default_pg_nccl_timeout
    return None if is_default else timeout


def _fresh_store(store: Any, rank: int, world_size: int) -> Any:
    prefix = _agree_on_attempt(store, rank, world_size)
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def _agree_on_attempt(store: Any, rank: int, world_size: int) -> str:
    """Agree on a name that only this start of the ranks has, as a prefix for their keys in the store.

    After a restart, torchrun's store still holds the addresses of the old ranks. Its count of restarts would not do
    as the name, since that can differ between machines.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"treadle/asks/{rank}", own)
        name: str = store.get(f"treadle/answer/{own}").decode()
        store.add(f"treadle/knows/{name}", 1)
        return name
    while store.add(f"treadle/knows/{own}", 0) < world_size - 1:
        for other in range(1, world_size):
            asker = store.get(f"treadle/asks/{other}").decode()
            store.set(f"treadle/answer/{asker}", own)
        time.sleep(0.01)
    return own


def _close() -> None:
    _control.clear()
    if dist.is_initialized():
        dist.destroy_process_group()
