"""Undoing what forward passes change: buffers such as BatchNorm's statistics, and the state of a step function."""

import contextlib
import copy
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of
from treadle.core.errors import ConfigError
from treadle.core.modules import overrides_train
from treadle.core.tensors import tied_key
from treadle.distributed.sharding import is_sharded, local


def state_holder(function: Any, modules: Collection[nn.Module], callbacks: Collection[Any]) -> Any:
    """The object with the state of a step function or a loss, or None if it has none or it is saved as something else.

    That is the function itself, or the object whose method it is, unless that is a callback. It may be inside
    `functools.partial`, `torch.compile` or a decorator.
    """
    holder = getattr(function, "__self__", function)
    if isinstance(function, functools.partial):
        return state_holder(function.func, modules, callbacks)
    if not hasattr(holder, "state_dict") or isinstance(holder, type):
        return state_holder(function.__wrapped__, modules, callbacks) if hasattr(function, "__wrapped__") else None
    if holder is not function and any(holder is callback for callback in callbacks):
        return None
    if any(holder is module for root in modules for module in root.modules()):
        return None
    if not hasattr(holder, "load_state_dict"):
        raise ConfigError(
            f"step is a {type(holder).__name__}, which needs both state_dict and load_state_dict, or neither."
        )
    return holder


class ForwardState:
    """A copy of the buffers of some modules, and of the state of some step functions, as they are now."""

    def __init__(self, roots: Collection[nn.Module], holders: Collection[Any], *, with_caches: bool = True) -> None:
        """Without `with_caches`, buffers that are not saved, or that will have changed their shape, are left alone."""
        self._with_caches = with_caches
        self._states = [(holder, _copy_of_state(holder)) for holder in holders]
        self._buffers = [
            (module, name, buffer.detach().clone())
            for root in roots
            for module in root.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if not nn.parameter.is_lazy(buffer)
            and (with_caches or name not in torch_compat.unsaved_buffer_names(module))
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for holder, state in self._states:
            holder.load_state_dict(copy.deepcopy(state, _parameters_in(state, holder)))
        for module, name, saved in self._buffers:
            live = getattr(module, name, None)
            if live is not None and live.shape == saved.shape:
                _write(live, saved)
            elif self._with_caches:
                setattr(module, name, saved.clone())


@contextlib.contextmanager
def left_unchanged(roots: Collection[nn.Module], holders: Collection[Any] = ()) -> Iterator[None]:
    """The context of an evaluation, after which training goes on as if there had been none.

    Quantization observers move their buffers in eval mode too. And some layers, as LoRA's may, merge their weights in
    `eval()` and take them apart in `train()`, which rounds. An embedding with `max_norm` shrinks the rows it reads.
    """
    state = ForwardState(roots, holders, with_caches=False)
    weights = [(parameter, parameter.detach().to("cpu", copy=True)) for parameter in _changed_by_evaluation(roots)]
    try:
        yield
    finally:
        state.restore()
        with torch.no_grad():
            for parameter, saved in weights:
                parameter.data.copy_(saved)


def _changed_by_evaluation(roots: Collection[nn.Module]) -> list[Tensor]:
    """The weights of layers with `max_norm` or a `train` of their own. Not of whole networks: they can be large."""
    modules = [module for root in roots for module in root.modules()]
    embeddings = [module for module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    found: list[Tensor] = [embedding.weight for embedding in embeddings if embedding.max_norm is not None]
    for module in filter(overrides_train, modules):
        leaves = [child for child in module.children() if next(child.children(), None) is None]
        own = list(module.parameters(recurse=False))
        if own or len(leaves) == len(list(module.children())):
            found += [*own, *(parameter for leaf in leaves for parameter in leaf.parameters())]
    return [p for p in found if not (nn.parameter.is_lazy(p) or is_sharded(p) or p.is_meta)]


def _write(live: Tensor, saved: Tensor) -> None:
    if live.layout != torch.strided or 0 not in local(live).stride():  # an expanded buffer is a constant
        live.copy_(saved)


def _copy_of_state(holder: Any) -> Any:
    state = holder.state_dict()
    detached = {id(leaf): leaf.detach().clone() for _, leaf in leaves_of(state) if getattr(leaf, "grad_fn", None)}
    return copy.deepcopy(state, detached | _parameters_in(state, holder))


def _parameters_in(state: Any, holder: Any) -> dict[int, Any]:
    """For `deepcopy` to leave out: a step function that is a module may hold a whole teacher, which does not change."""
    keys = {tied_key(parameter) for parameter in holder.parameters()} if isinstance(holder, nn.Module) else set()
    return {id(leaf): leaf for _, leaf in leaves_of(state) if isinstance(leaf, Tensor) and tied_key(leaf) in keys}
