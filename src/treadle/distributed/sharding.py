"""Tensors that FSDP has spread over the ranks. Nothing here imports it for a program that does not use it."""

import sys
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import map_tensors
from treadle.core.tensors import tied_key


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a tensor, which shares its memory. A tensor that is not sharded is returned as it is."""
    return torch_compat.local_shard(tensor) if is_sharded(tensor) else tensor


def tied_key_of(tensor: Tensor) -> Hashable:
    """`tied_key` for a tensor that may be sharded."""
    return tied_key(local(tensor)), tensor.shape


def sharded_parts(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` has been applied to."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [part for part in model.modules() if isinstance(part, kind)] if kind else []


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters back. After a forward pass with no backward one, whole copies are in their place."""
    for part in sharded_parts(model):
        part.reshard()


def gathered(state: Any, *, keep: bool = True, copies: set[int] | None = None) -> Any:
    """`state` with each sharded tensor whole and on the CPU. All ranks must call this.

    Args:
        keep: With False, this rank only helps the others, and gets None for each such tensor.
        copies: The addresses of the new tensors are added to it, so that the caller need not copy them again.
    """
    wholes: dict[object, Tensor | None] = {}

    def whole(tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        key = tied_key_of(tensor)  # tied weights stay tied
        if key not in wholes:
            full = tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # a copy may be on the CPU
            wholes[key] = copy = full.to("cpu", copy=True) if keep else None
            if copies is not None and copy is not None:
                copies.add(copy.data_ptr())
        return wholes[key]

    return map_tensors(whole, state) if "torch.distributed.tensor" in sys.modules else state


def sharded_like(live: Any, saved: Any) -> Any:
    """`saved`, a whole tensor that every rank has, sharded in the same way as `live`."""
    if not (is_sharded(live) and isinstance(saved, Tensor) and saved.shape == live.shape) or is_sharded(saved):
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved.clone(), live.device_mesh, live.placements, src_data_rank=None)
