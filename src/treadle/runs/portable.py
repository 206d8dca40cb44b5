"""State in the form that `torch.load(weights_only=True)` opens on any machine.

Torch saves much that it then refuses to load, so this is checked when saving.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core.errors import CheckpointError
from treadle.distributed.sharding import is_sharded

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def _on_cpu(tensor: Tensor) -> Tensor:
    is_part = tensor.layout == torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=is_part)  # saving a view would write all its storage


def portable(state: Any, where: str = "", *, move: Callable[[Tensor], Tensor] | None = _on_cpu) -> Any:
    """`state` with its tensors on the CPU, or an error naming the first key that would not load.

    `move` gives what stands for a tensor. With None it only checks, and copies no tensor.
    """
    moved: dict[object, Tensor] = {}

    def convert(value: Any, key: str) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is Tensor or kind is nn.Parameter:
            return value if move is None else _once(move, value.detach(), moved)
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
            if hasattr(value, "_metadata"):  # the versions of a model's modules
                result._metadata = convert(value._metadata, key)
            return result
        raise CheckpointError(
            f'cannot save "{key}": torch.load(weights_only=True) would refuse its type, {kind.__name__}. Make '
            "that state_dict give tensors, numbers, strings, None, and plain lists, tuples and dicts of them."
        )

    return convert(state, where)


def _once(move: Callable[[Tensor], Tensor], tensor: Tensor, moved: dict[object, Tensor]) -> Tensor:
    """Tied weights are written once."""
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.to("cpu", copy=True)
    identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    if identity not in moved:
        moved[identity] = move(tensor)
    return moved[identity]
