"""Copying chosen rows of one array into a new tensor, as quickly as memory allows."""

import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = Tensor | NDArray[Any]
Rows = NDArray[np.int64]

_MOST_BUFFERS = 2  # the batch in use, and the next


class Gather:
    """Takes rows from an array.

    NumPy's `take` is quicker to start than `index_select`. It writes into memory that torch allocated, since
    NumPy's own is aligned by chance and BLAS may round by the alignment. That memory is used again only once
    nothing refers to the batch in it.
    """

    # In a worker, large batches go straight into the memory that the consumer will read.
    lender: ClassVar[Callable[[tuple[int, ...], torch.dtype], Tensor | None] | None] = None
    least_lent: ClassVar[int] = 0

    def __init__(self, array: Array) -> None:
        self.array = array
        self._address = array.data_ptr() if isinstance(array, Tensor) else None
        self._source = _contiguous_view(array)
        self._buffers: list[list[Any]] = []  # memory, and a weak reference to the batch in it

    def __reduce__(self) -> tuple[Any, ...]:
        return Gather, (self.array,)

    def __call__(self, rows: Rows) -> Tensor:
        """The rows, which must be in range."""
        array = self.array
        if self._address is not None and self._address != array.data_ptr():  # type: ignore[union-attr]
            Gather.__init__(self, array)  # it has moved, as into shared memory
        if self._source is None:
            if isinstance(array, Tensor):
                return array.index_select(0, torch.from_numpy(rows).to(array.device))
            return copied(array[rows])
        if Gather.lender is not None and self._source[:1].nbytes * len(rows) >= Gather.least_lent:
            out = Gather.lender((len(rows), *array.shape[1:]), _in_torch(self._source.dtype))
            if out is not None:
                self._source.take(rows, 0, out.numpy(), "clip")
                return out
        for buffer in self._buffers:
            if buffer[1]() is None and len(buffer[0]) >= len(rows):
                break
        else:
            buffer = [_empty((len(rows), *array.shape[1:]), self._source.dtype).numpy(), None]
            self._buffers = [buffer, *self._buffers[: _MOST_BUFFERS - 1]]
        batch = buffer[0][: len(rows)]
        buffer[1] = weakref.ref(batch)
        return torch.from_numpy(self._source.take(rows, 0, batch, "clip"))  # "raise" would copy twice


def copied(array: NDArray[Any]) -> Tensor:
    """An array's values in a tensor of their own."""
    tensor = _empty(array.shape, array.dtype)
    tensor.numpy()[...] = array
    return tensor


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return torch.empty(shape, dtype=_in_torch(dtype), device="cpu")


def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _contiguous_view(array: Array) -> NDArray[Any] | None:
    """The array as NumPy's `take` can read it without first copying all of it."""
    if isinstance(array, Tensor):
        if type(array) is not Tensor:
            return None
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # on an accelerator, in bfloat16, or part of a graph
            return None
    usable = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    return np.asarray(array) if usable else None
