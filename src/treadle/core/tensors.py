"""Recognising tied weights: tensors under several names that are one and the same."""

from collections.abc import Hashable

import torch
from torch import Tensor

from treadle.core.torch_compat import storage_id


def tied_key(tensor: Tensor) -> Hashable:
    """A key that two live tensors share only if they are the same view of the same memory."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return storage_id(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
