"""State in the form that `torch.load(weights_only=True)` opens on any machine.

Torch saves much that it then refuses to load, so this is checked when saving.
"""

from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core.errors import CheckpointError

_AS_THEY_ARE = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)


def portable(state: Any, where: str = "", *, move: bool = True) -> Any:
    """`state` with its tensors on the CPU, or an error naming the first key that would not load.

    With `move=False` it only checks, and copies no tensor.
    """
    moved: dict[object, Tensor] = {}

    def convert(value: Any, key: str) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is Tensor or kind is nn.Parameter:
            return _on_cpu(value, moved) if move else value
        if kind in (nn.UninitializedParameter, nn.UninitializedBuffer) and not move:
            return value  # a lazy layer has real tensors by the first save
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


def _on_cpu(tensor: Tensor, moved: dict[object, Tensor]) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.numel() == 0:
        return tensor.cpu()
    identity = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
    if identity not in moved:  # tied weights are written once
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes  # saving a view writes all its storage
        moved[identity] = tensor.to("cpu", copy=is_part)
    return moved[identity]
