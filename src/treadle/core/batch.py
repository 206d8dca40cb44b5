"""Working with batches of any structure: mapping over their tensors, counting their examples, and joining them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from treadle.core.errors import DataError

_PLAIN = (str, bytes, int, float, type(None), np.ndarray, np.generic)


def map_leaves(function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """A copy of `batch`, with `function` applied to everything that is not a container or that `is_leaf` accepts."""
    if type(batch) in (list, tuple):
        return type(batch)([map_leaves(function, part, is_leaf) for part in batch])
    if isinstance(batch, Tensor) or (is_leaf and is_leaf(batch)) or (fields := fields_of(batch)) is None:
        return function(batch)
    return with_fields(batch, {key: map_leaves(function, part, is_leaf) for key, part in fields.items()})


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """A copy of `batch`, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, batch)


def to_device(batch: Any, device: torch.device, copy_of: Callable[[Tensor], Tensor] | None = None) -> Any:
    """A copy of `batch` with every tensor on `device`. If `copy_of` is given, it moves the plain tensors."""

    def move(leaf: Any) -> Any:
        if type(leaf) is Tensor and leaf.device == device:
            return leaf
        if type(leaf) is Tensor and copy_of is not None:
            return copy_of(leaf)
        if isinstance(leaf, Tensor):
            return leaf.to(device)
        return copy.copy(leaf).to(device) if _has_method(leaf, "to") else leaf  # a user's `to` often works in place

    return map_leaves(move, batch, lambda part: type(part) is PackedSequence)  # whose sizes must stay on the CPU


def pinned(batch: Any) -> Any:
    """A copy of `batch` in pinned memory. A user's batch class is pinned by its own `pin_memory` method."""

    def can_pin(part: Any) -> bool:
        return part.is_cpu if isinstance(part, Tensor) else _has_method(type(part), "pin_memory")

    return map_leaves(lambda leaf: leaf.pin_memory() if can_pin(leaf) else leaf, batch, can_pin)


def fields_of(batch: Any) -> dict[Any, Any] | None:
    """The fields of a container, by key, attribute or position. None for anything else."""
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, list | tuple):
        return dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def leaves_of(batch: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in a batch, at any depth, with the expression that reaches it, such as `batch[0]['mask']`."""
    if (fields := fields_of(batch)) is None:
        yield name, batch
    else:
        for key, part in fields.items():
            is_attribute = isinstance(key, str) and not isinstance(batch, Mapping)
            yield from leaves_of(part, f"{name}.{key}" if is_attribute else f"{name}[{key!r}]")


def has_rows(batch: Any, count: int) -> bool:
    """Whether a batch is all tensors, with a row for each of its `count` examples."""
    leaves = [leaf for _, leaf in leaves_of(batch)]
    return bool(leaves) and all(isinstance(leaf, Tensor) and leaf.ndim and leaf.size(0) == count for leaf in leaves)


def with_fields(batch: Any, fields: dict[Any, Any]) -> Any:
    """A container of the same type as `batch` that holds `fields`, keyed and ordered as `fields_of` gives them."""
    if isinstance(batch, list | tuple):
        values = list(fields.values())
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if isinstance(batch, Mapping) and not isinstance(batch, MutableMapping):
        make: Any = type(batch)
        return make(fields)
    clone = copy.copy(batch)  # keeps what a subclass carries beside its fields
    if isinstance(batch, MutableMapping):
        for name, value in getattr(batch, "__dict__", {}).items():
            if type(value) is dict:  # the items of a wrapper live in a dict, which the copy would share
                vars(clone)[name] = dict(value)
        for key, value in fields.items():
            clone[key] = value
    else:
        for name, value in fields.items():
            object.__setattr__(clone, name, value)  # the class may be frozen
    return clone


def count_examples(batch: Any) -> int:
    """Infer the number of examples in a batch from its contents. It is 1 if nothing in the batch tells."""
    count = _count(batch)
    if count is None and not isinstance(batch, _PLAIN) and fields_of(batch) is None:  # a user's batch class
        sized = isinstance(batch, Sized) and not isinstance(batch, Tensor)
        count = len(batch) if sized else _count(getattr(batch, "__dict__", None))
    return 1 if count is None else count


def join(outputs: Sequence[Any], counts: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Join per-batch outputs along their examples, then rearrange the examples by `order`.

    Tensors that cannot be concatenated, as when each batch was padded to its own length, become a list
    with one tensor an example.
    """
    first = outputs[0]
    if first is None:
        return None
    if isinstance(first, Tensor | np.ndarray | list):
        for output, count in zip(outputs, counts, strict=True):
            shape = (len(output),) if isinstance(output, list) else tuple(output.shape)
            if shape[:1] != (count,):
                raise DataError(
                    f"cannot put predictions in dataset order: a batch of {count} examples gave an output "
                    f"of shape {shape}. Give an eval_step whose Output has preds with one row an example."
                )
        if not isinstance(first, list) and all(output.shape[1:] == first.shape[1:] for output in outputs):
            joined = torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
            return joined if order is None else joined[list(order)]
        examples = [example for output in outputs for example in output]
        return examples if order is None else [examples[index] for index in order]
    if (fields := fields_of(first)) is None:
        raise DataError(
            f"cannot join predictions of type {type(first).__name__} across batches. "
            "Give an eval_step whose Output has preds made of tensors, lists, tuples and dicts."
        )
    columns = zip(*((fields_of(output) or {}).values() for output in outputs), strict=True)
    return with_fields(first, {key: join(column, counts, order) for key, column in zip(fields, columns, strict=True)})


def _has_method(value: Any, name: str) -> bool:
    return not isinstance(value, _PLAIN) and callable(getattr(value, name, None))


def _count(batch: Any) -> int | None:
    if isinstance(batch, Tensor | np.ndarray):
        return _length(batch) if batch.ndim else None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if _is_transposed(batch):
        return len(batch[0])
    if isinstance(batch, list | tuple) and lists_examples(batch):
        return len(batch)
    if (fields := fields_of(batch)) is None:
        graphs = getattr(batch, "num_graphs", None)  # which are joined into one, with a row for each node
        return graphs if isinstance(graphs, int) else None
    parts = list(fields.values())
    if isinstance(batch, list | tuple) and len(batch) == 2:
        parts.reverse()  # inputs may have time first; targets seldom do
    # Trust packed sequences first, and then a stacked field. A list inside a batch holds one item for each example.
    parts.sort(key=lambda part: (type(part) is not PackedSequence, not isinstance(part, Tensor | np.ndarray)))
    for part in parts:
        if (count := len(part) if type(part) is list else _count(part)) is not None:
            return count
    return None


def _length(array: Tensor | np.ndarray[Any, Any]) -> int:
    return array.size(0) if isinstance(array, Tensor) else len(array)  # `len` fails on a nested tensor


def _is_transposed(batch: Any) -> bool:
    """Whether a batch is `tuple(zip(*examples))`, of images and their dicts of targets, as in detection."""
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and all(type(part) is tuple for part in batch)):
        return False
    images, targets = batch
    return len(images) == len(targets) and all(isinstance(target, Mapping) for target in targets)


def lists_examples(items: Sequence[Any]) -> bool:
    """Whether a sequence holds examples, as opposed to fields such as `[inputs, targets]`."""
    if hasattr(items, "_fields"):
        return False
    if all(isinstance(item, str | bytes | int | float) for item in items):
        return True
    if isinstance(items, tuple):
        return False
    if all(isinstance(item, Tensor) for item in items):
        # Fields all have the same first dimension. So has a list of images of different sizes, where it is the
        # channels, so that case is told apart first.
        alike = all(item.ndim == 3 and item.size(0) in (1, 3) and item.dtype == items[0].dtype for item in items)
        images = (
            alike
            and not any(item.is_nested for item in items)
            and len(items) > 2
            and len({item.shape for item in items}) > 1
        )
        return images or len({item.size(0) for item in items if item.ndim}) != 1
    return len(items) > 2 and len({type(item) for item in items}) == 1
