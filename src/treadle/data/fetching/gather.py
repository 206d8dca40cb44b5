"""Reading a whole batch from arrays in one operation for each field, instead of example by example."""

import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import StackDataset, Subset, TensorDataset

from treadle.data.protocol import Rows, Unwrapped, ask, reads_as

Array = Tensor | NDArray[Any]
Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor | None]

LARGE = 256 * 1024  # bytes. In a worker, a field of this size is written straight into shared memory
SHARED_MEMORY: ContextVar[Allocator | None] = ContextVar("shared_memory", default=None)  # set in each worker
_MOST_BUFFERS = 2  # the batch in use, and the next


def whole_batches(dataset: Any) -> Callable[[Rows], Any] | None:
    """A function from rows to the batch that default collation would give, if the dataset allows a fast one."""
    if reads_as(dataset, Subset):
        unwrapped = Unwrapped(dataset, lambda each: reads_as(each, Subset))
        gather = whole_batches(unwrapped.base)
        return None if gather is None else GatherSubset(gather, unwrapped)
    if reads_as(dataset, TensorDataset) and all(map(is_dense, dataset.tensors)):
        return GatherFields(dataset.tensors)
    if reads_as(dataset, StackDataset):
        names = list(dataset.datasets) if isinstance(dataset.datasets, dict) else []
        arrays = list(dataset.datasets.values() if names else dataset.datasets)
        return GatherFields(arrays, names) if all(map(_is_array, arrays)) else None
    if _is_array(dataset):
        return Gather(dataset)
    owner = next((kind for kind in type(dataset).__mro__ if "_whole_batches" in vars(kind)), None)
    return ask(dataset, "_whole_batches") if owner is not None and reads_as(dataset, owner) else None


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary block of numbers: neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def _is_array(dataset: Any) -> bool:
    is_tensor = type(dataset) is Tensor and is_dense(dataset)
    is_numpy = type(dataset) in (np.ndarray, np.memmap) and dataset.dtype.kind in "biufc"
    return (is_tensor or is_numpy) and dataset.ndim > 0


class GatherSubset:
    """Copies rows of a `Subset`, by the function `base` of the dataset below it."""

    def __init__(self, base: Callable[[Rows], Any], unwrapped: Unwrapped) -> None:
        self.base, self.base_rows = base, unwrapped.rows

    def __call__(self, rows: Rows) -> Any:
        return self.base(self.base_rows(rows))


class GatherFields:
    """Copies rows of several arrays into a batch: a dict if they have `names`, or else a list."""

    def __init__(self, arrays: Sequence[Array], names: Sequence[str] = ()) -> None:
        self.gathers = [Gather(array) for array in arrays]
        self.names = names

    def __call__(self, rows: Rows) -> Any:
        return self.batch_of([gather(rows) for gather in self.gathers])

    def batch_of(self, fields: list[Tensor]) -> Any:
        return dict(zip(self.names, fields, strict=True)) if self.names else fields


class Gather:
    """Copies rows of one array into a tensor.

    The output is memory that torch allocated, since NumPy's alignment varies and BLAS may round by the alignment. It
    is reused once nothing refers to the batch in it, because fresh memory makes a large batch several times slower.
    """

    def __init__(self, array: Array) -> None:
        self.array = array
        self._buffers: dict[int, tuple[NDArray[Any], weakref.ref[Any]]] = {}  # memory, and the batch that is in it
        self._take_view()

    def __reduce__(self) -> tuple[Any, ...]:
        return Gather, (self.array,)

    def __call__(self, rows: Rows) -> Tensor:
        """The given rows, which must be in range: "clip" does not check them, but "raise" would copy twice."""
        array = self.array
        if isinstance(array, Tensor) and self._address != array.data_ptr():  # it has moved, say into shared memory
            self._buffers.clear()
            self._take_view()
        if self._view is None:
            if isinstance(array, Tensor):
                return array.index_select(0, torch.from_numpy(rows).to(array.device))
            return copied(array[rows])
        allocate = SHARED_MEMORY.get()
        if allocate is not None and self._view[:1].nbytes * len(rows) >= LARGE:
            shared = allocate((len(rows), *array.shape[1:]), _in_torch(self._view.dtype))
            if shared is not None:
                self._view.take(rows, 0, shared.numpy(), "clip")
                return shared
        return torch.from_numpy(self._view.take(rows, 0, self._output(len(rows), self._view), "clip"))

    def _take_view(self) -> None:
        self._address = self.array.data_ptr() if isinstance(self.array, Tensor) else None
        self._view = _contiguous_view(self.array)

    def _output(self, count: int, like: NDArray[Any]) -> NDArray[Any]:
        """Room for `count` rows, in a buffer whose last batch is gone if there is one."""
        for memory, last_batch in self._buffers.values():
            if last_batch() is None and len(memory) >= count:
                break
        else:
            memory = _empty((count, *like.shape[1:]), like.dtype).numpy()
            if len(self._buffers) >= _MOST_BUFFERS:
                del self._buffers[next(iter(self._buffers))]
        batch = memory[:count]
        self._buffers[id(memory)] = (memory, weakref.ref(batch))
        return batch


def copied(array: NDArray[Any]) -> Tensor:
    """Copy a NumPy array into a new tensor."""
    tensor = _empty(array.shape, array.dtype)
    tensor.numpy()[...] = array
    return tensor


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Tensor:
    return torch.empty(shape, dtype=_in_torch(dtype), device="cpu")


def _in_torch(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def _contiguous_view(array: Array) -> NDArray[Any] | None:
    """A NumPy view of the array, if `take` can read it without first copying all of it."""
    if isinstance(array, Tensor):
        if type(array) is not Tensor or not array.is_cpu:
            return None
        try:
            array = array.numpy()
        except (TypeError, RuntimeError):  # in bfloat16, or part of a graph
            return None
    usable = array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative
    return np.asarray(array) if usable else None
