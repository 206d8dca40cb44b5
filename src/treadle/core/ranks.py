"""Which rank this process is, and how many there are."""

import os

import torch.distributed as dist


def rank() -> int:
    """This process's number among those that train together, from 0."""
    return dist.get_rank() if _has_group() else _from_torchrun("RANK", 0)


def ranks() -> int:
    """How many processes train together. It is 1 unless torchrun started this one, or it has a process group."""
    return dist.get_world_size() if _has_group() else _from_torchrun("WORLD_SIZE", 1)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _from_torchrun(name: str, default: int) -> int:
    """Or from any launcher that sets the same variables."""
    is_launched = "TORCHELASTIC_RUN_ID" in os.environ or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= set(os.environ)
    return int(os.environ.get(name, default)) if is_launched else default
