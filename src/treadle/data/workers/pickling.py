"""Pickling for the way between processes: tensors as plain buffers, and what to say when it fails."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.errors import DataError
from treadle.data.holdings import parts_of

ALIGNMENT = 64  # torch's own. BLAS may round by the alignment, so a tensor keeps its place within it


class Unsendable(DataError):
    """Something cannot go to a worker or come back from one. The same work would succeed without workers."""


def dumps(value: Any, stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """`value` pickled. The memory of each tensor and array is offered to `stays_inside`, which may take it."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=stays_inside).dump(value)
    return file.getvalue()


def culprit(value: Any, name: str, depth: int = 0) -> str:
    """The innermost part of `value` that pickle refuses, as in `dataset.transform, a function`."""
    if depth < 12:
        for suffix, part in parts_of(value):
            try:
                _Trial(io.BytesIO(), 5).dump(part)
            except Exception:
                return culprit(part, name + suffix, depth + 1)
    kind = getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"
    return f"{name} ({kind})"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if not issubclass(kind, Tensor) or not _is_plain(value):
            return NotImplemented
        if kind is not Tensor or value.__dict__:
            return _subclassed, (value.as_subclass(Tensor), kind, vars(value))
        tensor = value.detach().resolve_conj().resolve_neg()
        if (span := _span(tensor)) > 4 * tensor.numel():  # a thin view of something large
            tensor, span = tensor.clone(), tensor.numel()
        offset = tensor.storage_offset()
        lead = offset % (ALIGNMENT // tensor.itemsize)
        memory = tensor.as_strided((lead + span,), (1,), offset - lead).view(torch.uint8).numpy()
        layout = (tuple(tensor.shape), tensor.stride(), lead)
        return _tensor, (pickle.PickleBuffer(memory), tensor.dtype, layout, value.requires_grad)


class _Trial(pickle.Pickler):
    """Passes over what is large, and what multiprocessing sends only while it starts a process."""

    def reducer_override(self, value: Any) -> Any:
        skip = isinstance(value, Tensor | np.ndarray) or type(value).__module__.startswith("multiprocessing.")
        return (tuple, ()) if skip else NotImplemented


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind is not Tensor and any(getattr(kind, name) is not getattr(Tensor, name) for name in _HOOKS):
        return False
    dense = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and tensor.numel() > 0


_HOOKS = ("__reduce_ex__", "__torch_dispatch__")


def _span(tensor: Tensor) -> int:
    """The elements from a tensor's first to its last, with any gaps."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _tensor(memory: Any, dtype: torch.dtype, layout: tuple[Any, Any, int], requires_grad: bool) -> Tensor:
    flat = torch.frombuffer(memory, dtype=dtype)
    if type(memory) is bytearray:  # it came inside the pickle, and is aligned by chance
        flat = flat.clone()
    tensor = flat.as_strided(*layout).detach()
    return tensor.requires_grad_() if requires_grad else tensor


def _subclassed(tensor: Tensor, kind: type[Tensor], attributes: dict[str, Any]) -> Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor
