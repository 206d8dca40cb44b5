"""Tensors that FSDP has spread over the ranks. Nothing here imports it for a program that does not use it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def is_sharded(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """This rank's part, which shares its memory."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def sharded_parts(model: nn.Module) -> list[Any]:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return [part for part in model.modules() if isinstance(part, kind)] if kind else []


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward one leaves whole copies in place of the parameters."""
    for part in sharded_parts(model):
        part.reshard()


def gathered(state: Any, *, keep: bool = True, made: set[int] | None = None) -> Any:
    """`state` with each sharded tensor whole and on the CPU, or unless it is to `keep` them, dropped. On all ranks.

    The addresses of the whole ones are added to `made`.
    """
    wholes: dict[object, Tensor | None] = {}

    def whole(tensor: Any) -> Tensor | None:
        # Tied weights stay tied. An empty part has no address, so the object that holds it stands for it.
        identity = local(tensor).untyped_storage()._cdata, local(tensor).storage_offset(), tensor.shape
        if identity not in wholes:
            full = tensor.detach().full_tensor()
            wholes[identity] = copy = full.to("cpu", copy=True) if keep else None
            if made is not None and copy is not None:
                made.add(copy.data_ptr())
        return wholes[identity]

    return _mapped(whole, state) if "torch.distributed.tensor" in sys.modules else state


def sharded_like(live: Any, saved: Any) -> Any:
    """A whole tensor that every rank has, spread as `live` is."""
    if not (is_sharded(live) and isinstance(saved, Tensor) and saved.shape == live.shape) or is_sharded(saved):
        return saved
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(saved.clone(), live.device_mesh, live.placements, src_data_rank=None)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, dict):
        copied = value.copy()
        for key, part in value.items():
            copied[key] = _mapped(function, part)
        if hasattr(value, "_metadata"):
            copied._metadata = value._metadata  # type: ignore[attr-defined]
        return copied
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, part) for part in value)
    return function(value) if is_sharded(value) else value
