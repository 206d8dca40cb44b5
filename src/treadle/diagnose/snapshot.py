"""Putting back what a trial changes. Copies would not do: a step function may refer to the user's own model."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset

from treadle.core.digests import digest
from treadle.data.loader import Loader
from treadle.data.readers.iterable import has_state
from treadle.data.readers.order import samplers_within
from treadle.data.sources.clone import can_clone


class Snapshot:
    """Modules as they are now: their tensors, gradients, modes and attributes, and whether they are still lazy."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = {id(part): part for root in roots for part in root.modules()}.values()
        self._modules = [(part, type(part), dict(vars(part))) for part in modules]
        held = [value for part in modules for value in vars(part).values()]
        self._containers = [(each, each.copy()) for each in held if isinstance(each, dict | list | set)]
        held += [value for part in modules for value in (*part._parameters.values(), *part._buffers.values())]
        tensors = {id(each): each for each in held if isinstance(each, Tensor) and each.is_leaf}
        self._tensors = [_KeptTensor(each) for each in tensors.values()]

    def restore(self) -> None:
        for part, kind, attributes in self._modules:
            part.__class__ = kind
            _refill(vars(part), attributes)
        for container, content in self._containers:
            _refill(container, content)
        for tensor in self._tensors:
            tensor.restore()


class _KeptTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.kind, self.memory = tensor, type(tensor), tensor.data
        self.grad, self.requires_grad = tensor.grad, tensor.requires_grad
        self.values = self.memory.to("cpu", copy=True)
        tensor.grad = None  # or a backward pass would add to it

    def restore(self) -> None:
        tensor = self.tensor
        if self.memory.layout != torch.strided or digest(self.memory) != digest(self.values):
            self.memory.copy_(self.values)  # only then, as it may be read-only, or a view that repeats itself
        tensor.grad, tensor.data, tensor.__class__ = None, self.memory, self.kind
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad

    def restore_gradient(self) -> None:
        self.tensor.grad = self.grad


@contextlib.contextmanager
def modules_kept(roots: Iterable[nn.Module]) -> Iterator[Snapshot]:
    snapshot = Snapshot(roots)
    try:
        yield snapshot
    finally:
        snapshot.restore()
        for tensor in snapshot._tensors:
            tensor.restore_gradient()


@contextlib.contextmanager
def data_kept(sources: Iterable[Any]) -> Iterator[None]:
    """Put back the attributes of datasets, samplers and other iterables, such as an epoch or a position."""
    parts = {id(part): part for data in sources for part in _parts_of(data) if hasattr(part, "__dict__")}.values()
    attributes = [(part, dict(vars(part))) for part in parts]
    # A stream of Hugging Face's starts again by itself, unless it has been given a state.
    stateful = [part for part in parts if has_state(part) and not type(part).__module__.startswith("datasets.")]
    states = [(part, copy.deepcopy(part.state_dict())) for part in stateful]
    try:
        yield
    finally:
        for part, own in attributes:
            _refill(vars(part), own)
        for part, state in states:
            if digest(part.state_dict()) != digest(state):
                part.load_state_dict(state)


def _parts_of(data: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    if not isinstance(data, Loader):  # only its twins are read
        yield data
    if can_clone(data):
        yield from samplers_within(data.sampler if data.batch_sampler is None else data.batch_sampler)
        yield from _parts_of(data.dataset)
    elif isinstance(data, Dataset):
        inner = data.datasets if isinstance(data, ConcatDataset) else getattr(data, "__dict__", {}).values()
        for dataset in inner:
            if isinstance(dataset, Dataset) and id(dataset) not in above:
                yield from _parts_of(dataset, (*above, id(data)))


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)
