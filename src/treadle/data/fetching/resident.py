"""Resident data: tensors that are on an accelerator already. Their batches are gathered there, and never waited for."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.torch_compat import version_of
from treadle.data.fetching.gather import Gather, GatherFields, GatherSubset, is_dense
from treadle.data.protocol import Rows, as_rows

_MOST_ROWS = 2**22  # in one upload, which then takes 32 MiB on the device

_draws_on_host = ContextVar("draws_on_host", default=False)
# By the memory of a batch's labels: their field, their rows in it, and their version when they were gathered.
_origins = weakref.WeakKeyDictionary[torch.UntypedStorage, "tuple[_DeviceField, Rows, int]"]()


def resident_data(gather: Callable[[Rows], Any] | None, dataset: Any) -> "ResidentData | None":
    """None unless `gather`, which `whole_batches` has given for the dataset, reads a tensor on an accelerator."""
    base = gather.base if isinstance(gather, GatherSubset) else gather
    if not isinstance(base, Gather | GatherFields) or not any(map(_is_on_accelerator, _fields_of(base))):
        return None
    return ResidentData(base, gather if isinstance(gather, GatherSubset) else None, dataset)


class ResidentData:
    """One epoch's way to the batches of a dataset with fields on an accelerator. Its other fields stay on the host."""

    def __init__(self, base: Gather | GatherFields, subset: GatherSubset | None, dataset: Any) -> None:
        self._base, self._subset, self._dataset = base, subset, dataset
        self._fields = [_DeviceField(each.array) if _is_on_accelerator(each) else each for each in _fields_of(base)]
        self._devices = {field.tensor.device for field in self._fields if isinstance(field, _DeviceField)}

    def uploaded(self, tasks: Iterator[tuple[int, Any]], *, is_finite: bool) -> Iterator[tuple[int, Any]]:
        """Give each batch's number with `UploadedRows` for its indices. An order that may not end is not read ahead."""
        listed: dict[int, Rows] = {}
        total = 0
        for number, indices in tasks:
            try:
                listed[number] = self._rows_of(indices)
            except (IndexError, TypeError):  # the Fetcher reports these, after the batches that come before
                yield from self._upload(listed)
                yield number, indices
                return
            total += len(listed[number])
            if total >= _MOST_ROWS or not is_finite:
                yield from self._upload(listed)
                listed, total = {}, 0
        yield from self._upload(listed)

    def gather(self, rows: Rows, on_devices: dict[torch.device, Tensor]) -> Any:
        fields = [field(rows) if isinstance(field, Gather) else field(rows, on_devices) for field in self._fields]
        return fields[0] if isinstance(self._base, Gather) else self._base.batch_of(fields)

    def _rows_of(self, indices: Any) -> Rows:
        """A batch's rows in the tensors. They are checked here, as one out of range would be a device-side assert."""
        rows = indices if isinstance(indices, np.ndarray) else as_rows(indices, len(self._dataset))
        return rows if self._subset is None else self._subset.base_rows(rows)

    def _upload(self, listed: dict[int, Rows]) -> Iterator[tuple[int, "UploadedRows"]]:
        if not listed:
            return
        order = torch.from_numpy(np.concatenate(list(listed.values())))
        copies = {device: upload(order, device) for device in self._devices}
        start = 0
        for number, rows in listed.items():
            on_devices = {device: copy.narrow(0, start, len(rows)) for device, copy in copies.items()}
            yield number, UploadedRows(self, rows, on_devices)
            start += len(rows)


@dataclass(slots=True)
class UploadedRows:
    """The rows of one batch, both on the host and on each device that has a field."""

    data: ResidentData
    rows: Rows
    on_devices: dict[torch.device, Tensor]

    def __len__(self) -> int:
        return len(self.rows)

    def gather(self) -> Any:
        return self.data.gather(self.rows, self.on_devices)


class _DeviceField:
    """Gathers rows of one tensor. If they may be class labels, it notes where they came from, for `labels_on_host`."""

    def __init__(self, tensor: Any) -> None:
        self.tensor: Tensor = tensor
        may_be_labels = type(tensor) is Tensor and tensor.dtype == torch.int64 and is_dense(tensor)
        self._version = version_of(tensor) if may_be_labels and not tensor.is_inference() else None

    def __call__(self, rows: Rows, on_devices: dict[torch.device, Tensor]) -> Tensor:
        gathered = self.tensor.index_select(0, on_devices[self.tensor.device])
        if self._version is not None and not gathered.is_inference():
            _origins[gathered.untyped_storage()] = self, rows, version_of(gathered)
        return gathered

    @property
    def is_unchanged(self) -> bool:
        return version_of(self.tensor) == self._version

    @functools.cached_property
    def on_host(self) -> Tensor:
        return self.tensor.cpu()


def labels_on_host(labels: Tensor) -> Tensor:
    """A batch's labels, or a view of them, on the host, where they can be counted.

    Those of resident data come from a copy of their field, which is read once an epoch. Any others on a device, and
    any that have been changed in place, are read now, which waits for the device.
    """
    if labels.is_cpu:
        return labels
    origin = _origins.get(labels.untyped_storage()) if type(labels) is Tensor and is_dense(labels) else None
    if origin is not None:
        field, rows, version = origin
        if field.is_unchanged and version_of(labels) == version and labels.dtype == field.tensor.dtype:
            gathered = field.on_host.index_select(0, torch.from_numpy(rows))
            return gathered.as_strided(labels.shape, labels.stride(), labels.storage_offset())
    return labels.cpu()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without the wait for CUDA's queue. CUDA has copied memory that is not pinned on return."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type == "cuda")


@contextlib.contextmanager
def drawing_on_host() -> Iterator[None]:
    """In this context, Treadle's augmentations draw what they would for a batch on the CPU, wherever the batch is."""
    token = _draws_on_host.set(True)
    try:
        yield
    finally:
        _draws_on_host.reset(token)


def device_for_draws(images: Tensor) -> torch.device:
    """Where to make the random draws for these images. In a model it is their own device, as a CUDA graph needs."""
    is_on_host = not torch.compiler.is_compiling() and _draws_on_host.get()
    return torch.device("cpu") if is_on_host else images.device


def _fields_of(gather: Gather | GatherFields) -> list[Gather]:
    return [gather] if isinstance(gather, Gather) else gather.gathers


def _is_on_accelerator(gather: Gather) -> bool:
    return isinstance(gather.array, Tensor) and not gather.array.is_cpu
