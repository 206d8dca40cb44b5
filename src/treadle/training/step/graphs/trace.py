"""Tracing the operators of a pass, to find what a graph could not repeat."""

import itertools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of
from treadle.core.torch_compat import storage_id

_aten = torch.ops.aten
_TORCH, _STEP = Path(torch.__file__).parent, Path(__file__).parents[1]


class NotCapturable(Exception):
    """Its text says why, as the end of a sentence that begins "The step runs without CUDA graphs, because"."""


class Trace(torch_compat.TorchDispatchMode):
    """A context that notes each operator that runs in it.

    Attributes:
        calls: Each operator, with the shapes of its tensors and its other arguments.
        outside: The tensors that were used and not made in it, such as parameters, by their memory.
        overwritten: Those of them that were changed in place, each with a copy of what it held before.
        obstacle: The first thing that a graph could not repeat, if any.
    """

    def __init__(self, device: torch.device, batch: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Any, list[Any]]] = []
        self.outside: dict[int, Tensor] = {}
        self.overwritten: list[tuple[Tensor, Tensor]] = []
        self.obstacle: str | None = None
        self._device = device
        self._batch = set(map(storage_id, batch))
        self._made: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:  # it must not run, as the other ranks may not be making this pass
            raise NotCapturable(f"it communicates with other ranks{_where()}")
        inputs = _tensors_in((args, kwargs))
        if op is _aten.lift_fresh.default:  # how a tensor made by `torch.tensor` shows up
            self._made.update(map(storage_id, inputs))
        for tensor in inputs:
            if storage_id(tensor) not in self._made and storage_id(tensor) not in self._batch:
                self.outside.setdefault(storage_id(tensor), tensor)
        written = _tensors_in(torch_compat.written_arguments(op, args, kwargs))
        self.overwritten += [(each, each.detach().clone()) for each in written if storage_id(each) in self.outside]
        result = op(*args, **kwargs)
        outputs = _tensors_in(result)
        self._made.update(storage_id(each) for each in outputs if storage_id(each) not in self.outside)
        self.calls.append((op, [_described(leaf) for _, leaf in leaves_of((args, kwargs))]))
        if self.obstacle is None and (found := next(self._obstacles(op, args, kwargs, written, result), None)):
            self.obstacle = f"{found} ({op.overloadpacket.__name__}{_where()})"
        return result

    def difference_from(self, other: "Trace") -> str | None:
        """How two passes differ, if they do."""
        for own, others in itertools.zip_longest(self.calls, other.calls):
            if own != others:
                return f"it does not run the same operators with the same numbers on each batch ({(own or others)[0]})"
        if self.outside.keys() != other.outside.keys():
            return "it uses a tensor that is replaced from one batch to the next. Change it in place, with copy_"
        return None

    def _obstacles(
        self, op: Any, args: Any, kwargs: Mapping[str, Any], written: list[Tensor], result: Any
    ) -> Iterator[str]:
        every = [leaf for _, leaf in leaves_of((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if not all(map(is_plain, every)):
            yield "it uses a tensor that is sparse, nested or of a subclass"
        if torch.Tag.data_dependent_output in op.tags:
            yield "it reads a tensor's value on the host, as item() and `if tensor:` do"
        if _has_dynamic_shape(op, args, kwargs):
            yield "a tensor's shape depends on values, as after indexing by a mask. Use torch.where"
        if any(storage_id(tensor) in self._batch for tensor in written):
            yield "it changes its batch in place"
        elsewhere = [tensor for tensor in every if tensor.device != self._device]
        is_copy = op in (_aten._to_copy.default, _aten.copy_.default) and 0 < len(elsewhere) < len(every)
        if is_copy or (op is _aten.lift_fresh.default and not every[0].is_cpu):
            yield "it copies a tensor between the host and the device. Keep constants in buffers"
        if any(tensor.numel() and storage_id(tensor) in self.outside for tensor in elsewhere):
            yield f"it uses a tensor that is not on {self._device}"


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves_of(value) if isinstance(leaf, Tensor) and is_plain(leaf)]


def _has_dynamic_shape(op: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    if op is _aten.index.Tensor:  # which has the tag whatever its indices are
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None


def _described(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return (argument.shape, argument.dtype) if is_plain(argument) else None
    return repr(argument) if isinstance(argument, int | float | complex | str) else None  # a NaN is not equal to itself


def _where() -> str:
    """The innermost line of the model's or the step's own code. A backward pass may have none."""
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        if path.is_relative_to(_STEP) and frame.filename != __file__:
            break
        if not path.is_relative_to(_TORCH) and frame.filename != __file__:
            return f" at {path.name}:{frame.lineno}"
    return ""
