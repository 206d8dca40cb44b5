"""Converts state to what `torch.load(weights_only=True)` opens on any machine, so that a bad type fails at the save."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core.errors import CheckpointError
from treadle.core.tensors import tied_key
from treadle.core.torch_compat import module_versions, set_module_versions
from treadle.distributed.sharding import is_sharded

_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def _on_cpu(tensor: Tensor) -> Tensor:
    is_view = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=is_view)  # saving a view would write all its storage


def portable(state: Any, where: str = "", *, move: Callable[[Tensor], Tensor] | None = _on_cpu) -> Any:
    """Returns `state` with its tensors on the CPU, or raises an error that names the first key that would not load.

    `move` is applied to each tensor. With None, the state is only checked and no tensor is copied.
    """
    moved: dict[object, Tensor] = {}

    def convert(value: Any, key: str) -> Any:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if kind is Tensor or kind is nn.Parameter:
            return value if move is None else _move_once(move, value.detach(), moved)
        if kind in (nn.UninitializedParameter, nn.UninitializedBuffer) and move is None:
            return value  # a lazy layer has real tensors by the first save
        if is_sharded(value) and move is None:
            return value
        if isinstance(value, np.number | np.bool_):  # as a schedule written with np.cos gives
            return value.item()
        if kind in (list, tuple, set):
            return kind(convert(item, f"{key}[{index}]") for index, item in enumerate(value))
        if kind in (dict, OrderedDict, Counter):
            result: Any = kind({convert(k, key): convert(v, f"{key}.{k}".lstrip(".")) for k, v in value.items()})
            set_module_versions(result, convert(module_versions(value), key))
            return result
        raise CheckpointError(
            f'cannot save "{key}": torch.load(weights_only=True) would refuse its type, {kind.__name__}. Make '
            "that state_dict give tensors, numbers, strings, None, and plain lists, tuples and dicts of them."
        )

    try:
        return convert(state, where)
    finally:
        moved.clear()  # `convert` refers to itself, so the tensors would live until the garbage collector runs


def _move_once(move: Callable[[Tensor], Tensor], tensor: Tensor, moved: dict[object, Tensor]) -> Tensor:
    """Move a tensor, unless one tied to it has been moved, so that tied weights stay tied and are written once."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.to("cpu", copy=True)
    identity = tied_key(tensor)
    if identity not in moved:
        moved[identity] = move(tensor)
    return moved[identity]
