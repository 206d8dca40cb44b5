"""A process group for a thread, whose collectives must not mix with those of training."""

import contextlib
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from treadle.core import torch_compat
from treadle.distributed.communicator import Communicator


@contextlib.contextmanager
def background_group(communicator: Communicator) -> Iterator[Any]:
    """A context that gives a new gloo group of all ranks."""
    # After a restart, torchrun's store still has the old ranks' addresses, so the group gets keys of its own.
    prefix = communicator.broadcast(uuid.uuid4().hex)
    known = torch_compat.group_stores()
    backend, store = known[world := dist.group.WORLD]
    known[world] = backend, dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    try:
        group = dist.new_group(backend="gloo")
    finally:
        known[world] = backend, store
    try:
        yield group
    finally:
        dist.destroy_process_group(group)
