"""Undoing what a trial run changes. It cannot run on copies, as a step function may refer to the user's own model."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset

from treadle.core.digests import digest
from treadle.core.torch_compat import buffers_of, parameters_of
from treadle.data.loader import Loader
from treadle.data.protocol import has_state, is_hugging_face, walk
from treadle.data.readers.order import samplers_of
from treadle.data.sources.clone import can_clone


class Snapshot:
    """Saves modules for `restore`: their tensors, gradients, modes and attributes, and whether they are still lazy."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        modules = {id(part): part for root in roots for part in root.modules()}.values()
        self._modules = [(part, type(part), dict(vars(part))) for part in modules]
        held = [value for part in modules for value in vars(part).values()]
        self._containers = [(each, each.copy()) for each in held if isinstance(each, dict | list | set)]
        held += [value for part in modules for value in (*parameters_of(part).values(), *buffers_of(part).values())]
        tensors = {id(each): each for each in held if isinstance(each, Tensor) and each.is_leaf}
        self._tensors = [_SavedTensor(each) for each in tensors.values()]

    def restore(self) -> None:
        for part, kind, attributes in self._modules:
            object.__setattr__(part, "__class__", kind)  # a traced module would pass it on to the one inside
            _refill(vars(part), attributes)
        for container, content in self._containers:
            _refill(container, content)
        for tensor in self._tensors:
            tensor.restore()

    def restore_gradients(self) -> None:
        for saved in self._tensors:
            saved.tensor.grad = saved.grad


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.kind, self.memory = tensor, type(tensor), tensor.data
        self.grad, self.requires_grad = tensor.grad, tensor.requires_grad
        self.values = self.memory.to("cpu", copy=True)
        tensor.grad = None  # or a backward pass would add to it

    def restore(self) -> None:
        tensor = self.tensor
        if self.memory.layout != torch.strided or digest(self.memory) != digest(self.values):
            self.memory.copy_(self.values)  # only if it changed, as it may be read-only or an expanded view
        tensor.grad, tensor.data, tensor.__class__ = None, self.memory, self.kind
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad = self.requires_grad


@contextlib.contextmanager
def modules_kept(roots: Iterable[nn.Module]) -> Iterator[Snapshot]:
    snapshot = Snapshot(roots)
    try:
        yield snapshot
    finally:
        snapshot.restore()
        snapshot.restore_gradients()


@contextlib.contextmanager
def data_kept(sources: Iterable[Any]) -> Iterator[None]:
    """Restore the attributes of datasets, samplers and other iterables afterwards, such as an epoch or a position."""
    parts = {id(part): part for data in sources for part in _parts_of(data) if hasattr(part, "__dict__")}.values()
    attributes = [(part, dict(vars(part))) for part in parts]
    # A Hugging Face stream starts again by itself, unless it has been given a state.
    stateful = [part for part in parts if has_state(part) and not is_hugging_face(part)]
    states = [(part, copy.deepcopy(part.state_dict())) for part in stateful]
    try:
        yield
    finally:
        for part, own in attributes:
            _refill(vars(part), own)
        for part, state in states:
            if digest(part.state_dict()) != digest(state):
                part.load_state_dict(state)


def _parts_of(data: Any) -> list[Any]:
    """The objects whose attributes reading `data` may change. A Loader is not one: trials read only its clones."""
    if not can_clone(data):
        return list(walk(data, _inner_datasets))
    parts = [*samplers_of(data), *_parts_of(data.dataset)]
    return parts if isinstance(data, Loader) else [data, *parts]


def _inner_datasets(data: Any) -> list[Any]:
    held = data.datasets if isinstance(data, ConcatDataset) else getattr(data, "__dict__", {}).values()
    return [each for each in held if isinstance(each, Dataset)] if isinstance(data, Dataset) else []


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)
