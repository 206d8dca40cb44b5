"""A process group for a thread, whose collectives must not mix with those of training."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from treadle.core import torch_compat
from treadle.distributed.communicator import Communicator
from treadle.distributed.groups import control_group


@contextlib.contextmanager
def background_group(communicator: Communicator) -> Iterator[Any]:
    """A context that gives a new gloo group of all ranks, with the timeout of their other messages."""
    # After a restart, torchrun's store still has the old ranks' addresses, so the group gets keys of its own.
    prefix = communicator.broadcast(uuid.uuid4().hex)
    timeout = torch_compat.group_timeout(control_group(torch.device("cpu")))
    known = torch_compat.group_stores()
    backend, store = known[world := dist.group.WORLD]
    known[world] = backend, dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    try:
        group = dist.new_group(backend="gloo", timeout=timeout)
    finally:
        known[world] = backend, store
    try:
        yield group
    finally:
        dist.destroy_process_group(group)
