"""Pickling between processes, with tensors as plain buffers, and finding the object at fault when it fails."""

import contextlib
import io
import mmap
import os
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.errors import DataError
from treadle.data.fetching.resources import parts_of

SMALL = 32 * 1024  # bytes. A smaller buffer is quicker to copy than to share, so it goes inside the pickle
_WORTH_SHARING = 2**20  # bytes of a dataset's tensor, from which a spawned worker shares it instead of copying it
ALIGNMENT = 64  # bytes, as in torch's allocator. BLAS may round by the alignment, so a tensor keeps its offset in it


class Unsendable(DataError):
    """Something cannot go to a worker or come back from one. The same work would succeed without workers."""


def dumps(value: Any, stays_inside: Callable[[pickle.PickleBuffer], bool] | None = None) -> bytes:
    """Pickle `value`. A tensor's or an array's memory is left out of the pickle if `stays_inside` returns False."""
    file = io.BytesIO()
    _Pickler(file, 5, buffer_callback=stays_inside).dump(value)
    return file.getvalue()


class SpawnPayload:
    """A spawned worker's dataset, pickled into `file` while its process starts, as locks and shared values require.

    The bytes are sent afterwards. As an argument of the process, they would make each start wait for the one before,
    and an error in unpickling them could not be reported.
    """

    def __init__(self, value: Any, parts: dict[str, Any]) -> None:
        self._value, self._parts = value, parts
        self.file = io.BytesIO()

    def __reduce__(self) -> tuple[Any, ...]:
        self._pickler = _SharingPickler(self.file, 5)  # it keeps alive the memory whose descriptors are to go
        try:
            self._pickler.dump(self._value)
        except Exception as error:
            raise Unsendable(
                f"{culprit(SimpleNamespace(**self._parts), '').lstrip('.')} cannot be sent to a worker that is not "
                f"forked: {error}\nDefine functions and classes at the top level of a module, open files and "
                "connections through treadle.data.per_worker, or use num_workers=0."
            ) from error
        return type(None), ()


def culprit(value: Any, name: str, depth: int = 0) -> str:
    """The name and the type of the innermost part of `value` that cannot be pickled."""
    if depth < 12:
        for suffix, part in parts_of(value):
            try:
                _TrialPickler(io.BytesIO(), 5).dump(part)
            except Exception:
                return culprit(part, name + suffix, depth + 1)
    kind = getattr(value, "__qualname__", None) or f"a {type(value).__qualname__}"
    return f"{name} ({kind})"


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduced(value) if issubclass(type(value), Tensor) and _is_plain(value) else NotImplemented


class _SharingPickler(ForkingPickler):
    """For a dataset: shares memory maps and large tensors. Each takes a descriptor, so small tensors are copied."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap):
            return _as_mapping(value)
        if not issubclass(type(value), Tensor) or not _is_plain(value) or value.is_shared():
            return NotImplemented
        if value.untyped_storage().nbytes() >= _WORTH_SHARING:
            with contextlib.suppress(RuntimeError):  # there is no room in /dev/shm
                value.share_memory_()
                return NotImplemented
        return _reduced(value)


class _TrialPickler(pickle.Pickler):
    """For `culprit`: skips arrays, which are large, and objects that pickle only while a process is starting."""

    def reducer_override(self, value: Any) -> Any:
        skip = isinstance(value, Tensor | np.ndarray) or type(value).__module__.startswith("multiprocessing.")
        return (tuple, ()) if skip else NotImplemented


def _reduced(value: Tensor) -> tuple[Any, ...]:
    """How to pickle a tensor so that it comes back with the same class, strides and alignment."""
    kind = type(value)
    if kind is not Tensor or value.__dict__:
        return _subclassed, (value.as_subclass(Tensor), kind, vars(value))
    if value.nbytes < SMALL and value.is_contiguous() and value.storage_offset() == 0:  # the common case
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy refuses bfloat16, and tensors that need gradients
            return _small_tensor, (bytearray(value.numpy().data), value.dtype, tuple(value.shape), value.stride())
    tensor = value.detach().resolve_conj().resolve_neg()
    if (span := _span(tensor)) > 4 * tensor.numel():  # a thin view of something large
        tensor, span = tensor.clone(), tensor.numel()
    offset = tensor.storage_offset()
    lead = offset % (ALIGNMENT // tensor.itemsize)
    memory = tensor.as_strided((lead + span,), (1,), offset - lead).view(torch.uint8).numpy()
    layout = (tuple(tensor.shape), tensor.stride(), lead)
    return _tensor, (pickle.PickleBuffer(memory.data), tensor.dtype, layout, value.requires_grad)


def _as_mapping(array: Any) -> Any:
    """Pickle a view of a memory-mapped file as instructions to map it again. NumPy would pickle all its values."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    is_mapped = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode != "c"
    if not (is_mapped and array.size and whole.filename and os.path.isfile(whole.filename)):
        return NotImplemented
    start = whole.offset + array.ctypes.data - whole.ctypes.data
    return _mapped, (whole.filename, "r" if whole.mode == "r" else "r+", array.shape, array.dtype, start, array.strides)


def _mapped(file: str, mode: Any, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(file, np.uint8, mode), start, strides)


def _is_plain(tensor: Tensor) -> bool:
    kind = type(tensor)
    if kind is not Tensor and any(
        getattr(kind, name) is not getattr(Tensor, name) for name in ("__reduce_ex__", "__torch_dispatch__")
    ):
        return False
    dense = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and tensor.numel() > 0


def _span(tensor: Tensor) -> int:
    """The elements from a tensor's first to its last, with any gaps."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _small_tensor(memory: bytearray, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(memory, dtype=dtype).clone().as_strided_(shape, strides)  # the clone is aligned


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
