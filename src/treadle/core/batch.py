"""Batches of any structure: reach their tensors, count their examples, join them."""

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


def to_device(batch: Any, device: torch.device, copy_of: Callable[[Tensor], Tensor] | None = None) -> Any:
    """The batch with every tensor on `device`, by `copy_of` if given. Types are kept, and the original is untouched."""
    kind = type(batch)
    if kind is Tensor:
        return batch if batch.device == device else batch.to(device) if copy_of is None else copy_of(batch)
    if kind is list or kind is tuple:
        return kind([to_device(part, device, copy_of) for part in batch])
    if isinstance(batch, Tensor) or kind is PackedSequence:  # which keeps its sizes on the CPU
        return batch.to(device)
    if (parts := _parts(batch)) is not None:
        return _rebuilt(batch, [to_device(part, device, copy_of) for part in parts])
    if not isinstance(batch, _PLAIN) and callable(getattr(batch, "to", None)):
        return copy.copy(batch).to(device)  # such a `to` often works in place
    return batch


def pinned(batch: Any) -> Any:
    """The batch in page-locked memory. A class of the user's takes part through its own `pin_memory`."""
    if isinstance(batch, Tensor):
        return batch.pin_memory() if batch.is_cpu else batch
    if not isinstance(batch, _PLAIN) and callable(getattr(type(batch), "pin_memory", None)):
        return batch.pin_memory()
    parts = _parts(batch)
    return batch if parts is None else _rebuilt(batch, [pinned(part) for part in parts])


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """The same structure, with `function` applied to each tensor."""
    if isinstance(batch, Tensor):
        return function(batch)
    parts = _parts(batch)
    return batch if parts is None else _rebuilt(batch, [map_tensors(function, part) for part in parts])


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
    """All that a batch holds at any depth, each with the text that reaches it, as in `batch[0]['mask']`."""
    if (fields := fields_of(batch)) is None:
        yield name, batch
    else:
        for key, part in fields.items():
            yield from leaves_of(part, f"{name}[{key!r}]")


def has_rows(batch: Any, count: int) -> bool:
    """Whether a batch is all tensors, with a row for each of its `count` examples."""
    leaves = [leaf for _, leaf in leaves_of(batch)]
    return bool(leaves) and all(isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == count for leaf in leaves)


def with_fields(batch: Any, fields: dict[Any, Any]) -> Any:
    """A container like `batch` that holds `fields`, which are named as `fields_of` names them."""
    if isinstance(batch, list | tuple):
        return type(batch)(**fields) if hasattr(batch, "_fields") else type(batch)(fields.values())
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
    """The number of examples in a batch that came without one. It is 1 if nothing in the batch tells."""
    count = _count(batch)
    if count is None and not isinstance(batch, _PLAIN) and _parts(batch) is None:  # a class of the user's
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
            if (shape := (len(output),) if isinstance(output, list) else tuple(output.shape))[:1] != (count,):
                raise DataError(
                    f"cannot put predictions in dataset order: a batch of {count} examples gave an output "
                    f"of shape {shape}. Give an eval_step whose Output has preds with one row an example."
                )
        if not isinstance(first, list) and all(output.shape[1:] == first.shape[1:] for output in outputs):
            joined = torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
            return joined if order is None else joined[list(order)]
        examples = [example for output in outputs for example in output]
        return examples if order is None else [examples[index] for index in order]
    if _parts(first) is None:
        raise DataError(
            f"cannot join predictions of type {type(first).__name__} across batches. "
            "Give an eval_step whose Output has preds made of tensors, lists, tuples and dicts."
        )
    fields = zip(*(_parts(output) or [] for output in outputs), strict=True)
    return _rebuilt(first, [join(field, counts, order) for field in fields])


def _count(batch: Any) -> int | None:
    if isinstance(batch, Tensor | np.ndarray):
        return len(batch) if batch.ndim else None
    if isinstance(batch, PackedSequence):
        return int(batch.batch_sizes[0])
    if isinstance(batch, list | tuple) and _lists_examples(batch):
        return len(batch)
    parts = _parts(batch) or []
    if isinstance(batch, list | tuple) and len(batch) == 2:
        parts.reverse()  # inputs may have time first; targets seldom do
    # A stacked field says more than a list does, and in a field a list holds examples.
    for part in sorted(parts, key=lambda part: not isinstance(part, Tensor | np.ndarray)):
        if (count := len(part) if type(part) is list else _count(part)) is not None:
            return count
    return None


def _lists_examples(items: Sequence[Any]) -> bool:
    """Whether a sequence holds examples, as opposed to fields such as `[inputs, targets]`."""
    if hasattr(items, "_fields"):
        return False
    if all(isinstance(item, str | bytes | int | float) for item in items):
        return True
    if isinstance(items, tuple):
        return False
    if all(isinstance(item, Tensor) for item in items):
        # Fields agree on their first dimension. So do images, on their channels; those are listed, not
        # stacked, because their sizes differ.
        alike = all(item.ndim == 3 and len(item) in (1, 3) and item.dtype == items[0].dtype for item in items)
        images = alike and len(items) > 2 and len({item.shape for item in items}) > 1
        return images or len({len(item) for item in items if item.ndim}) != 1
    return len(items) > 2 and len({type(item) for item in items}) == 1


def _parts(batch: Any) -> list[Any] | None:
    """What a container holds, in the order that `_rebuilt` takes it back; None for anything else."""
    if isinstance(batch, list | tuple):
        return list(batch)
    if isinstance(batch, Mapping):
        return list(batch.values())
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return None


def _rebuilt(batch: Any, parts: list[Any]) -> Any:
    """A container like `batch` that holds `parts`."""
    if isinstance(batch, list | tuple):
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    names = batch if isinstance(batch, Mapping) else [field.name for field in dataclasses.fields(batch)]
    return with_fields(batch, dict(zip(names, parts, strict=True)))
