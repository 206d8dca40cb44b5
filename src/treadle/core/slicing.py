"""Taking some of the examples out of a batch of any structure."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from treadle.core.batch import fields_of, lists_examples, with_fields

_SCALARS = (str, bytes, int, float, np.generic)


class CannotSlice(Exception):
    """Its text says which field of the batch does not have one row for each example."""


def sliced(batch: Any, examples: int, rows: slice | list[int]) -> Any:
    """A batch of the same structure, with only the examples in `rows`. Single values, such as a number, are kept."""
    slicer = _Slicer(examples, rows)
    part = slicer.take(batch, "batch", is_whole_batch=True)
    if not slicer.has_found_rows:
        raise CannotSlice("nothing in it has one row for each example")
    return part


class _Slicer:
    def __init__(self, examples: int, rows: slice | list[int]) -> None:
        self._examples, self._rows = examples, rows
        self.has_found_rows = False

    def take(self, value: Any, name: str, *, is_whole_batch: bool = False) -> Any:
        """The rows of `value`, which the expression `name` reaches."""
        if isinstance(value, Tensor | np.ndarray):
            return self._of_array(value, name) if value.ndim else value
        if isinstance(value, PackedSequence):
            self._expect(int(value.batch_sizes[0]), name, "sequences")
            is_sorted = value.sorted_indices is None and isinstance(self._rows, slice)
            return pack_sequence(self._items(unpack_sequence(value)), enforce_sorted=is_sorted)
        if isinstance(value, list | tuple) and self._lists_examples(value, is_whole_batch):
            self._expect(len(value), name, "items")
            return self._items(value)
        if (fields := fields_of(value)) is not None:
            return with_fields(value, self._of_fields(fields, name, are_items=isinstance(value, Mapping)))
        return value if isinstance(value, _SCALARS) or callable(value) else self._of_object(value, name)

    def _items(self, items: Any) -> Any:
        return items[self._rows] if isinstance(self._rows, slice) else type(items)(items[row] for row in self._rows)

    def _of_array(self, array: Any, name: str) -> Any:
        is_nested = isinstance(array, Tensor) and array.is_nested
        shape = "" if is_nested else f"in its shape {tuple(array.shape)}"
        self._expect(array.size(0) if is_nested else len(array), name, f"rows {shape}".strip())
        if is_nested:
            return torch.nested.as_nested_tensor(list(self._items(array.unbind())), layout=array.layout)
        if isinstance(array, Tensor) and array.layout != torch.strided:
            rows = torch.arange(len(array), device=array.device)[self._rows]
            return array.to_sparse_coo().index_select(0, rows).coalesce().to_sparse(layout=array.layout)
        return array[self._rows]

    def _of_fields(self, fields: Mapping[Any, Any], name: str, *, are_items: bool = False) -> dict[Any, Any]:
        return {
            key: self.take(value, f"{name}[{key!r}]" if are_items or not isinstance(key, str) else f"{name}.{key}")
            for key, value in fields.items()
        }

    def _of_object(self, value: Any, name: str) -> Any:
        """A class of the user's slices itself if it can. Otherwise its attributes are its fields."""
        kind = type(value)
        if hasattr(kind, "__getitem__") and hasattr(kind, "__len__"):
            try:
                part = value[self._rows]
            except (TypeError, LookupError, NotImplementedError):
                part = None
            if type(part) is list and hasattr(kind, "from_data_list"):  # graphs, which are joined into one
                part = kind.from_data_list(part)
            if type(part) is kind:
                self._expect(len(value), name, "items")
                return part
        attributes = getattr(value, "__dict__", {})
        if any(isinstance(each, Tensor | np.ndarray | list | tuple | Mapping) for each in attributes.values()):
            clone = copy.copy(value)
            vars(clone).update(self._of_fields(attributes, name))
            return clone
        slots = [slot for base in kind.__mro__ for slot in getattr(base, "__slots__", ())]
        if any(isinstance(getattr(value, slot, None), Tensor | np.ndarray) for slot in slots):
            raise CannotSlice(f"{name} is a {kind.__name__}, which keeps its tensors in __slots__. Make it a dataclass")
        if hasattr(kind, "__len__") or hasattr(kind, "to"):
            raise CannotSlice(f"{name} is a {kind.__name__}, which takes no slice and shows no tensors")
        return value

    def _lists_examples(self, items: Sequence[Any], is_whole_batch: bool) -> bool:
        """Whether a list or a tuple has an item for each example, as opposed to fields such as `[inputs, targets]`."""
        if not items or hasattr(items, "_fields"):
            return False
        if all(isinstance(item, _SCALARS) for item in items):
            return True
        if len(items) != self._examples:
            return False
        # There are as many items as examples, as in a pair for a batch of two. So the items must tell.
        are_records = all(isinstance(item, Mapping) and item.keys() == items[0].keys() for item in items)
        if is_whole_batch:
            return lists_examples(items) or (are_records and not self._are_fields(items))
        are_images = len(items) == 3 and all(isinstance(item, Tensor) and item.ndim == 3 for item in items)
        return are_records or are_images or not self._are_fields(items)

    def _are_fields(self, items: Sequence[Any]) -> bool:
        trial = _Slicer(self._examples, self._rows)
        try:
            for item in items:
                trial.take(item, "")
        except CannotSlice:
            return False
        return trial.has_found_rows

    def _expect(self, length: int, name: str, what: str) -> None:
        if length != self._examples:
            raise CannotSlice(f"{name} has {length} {what}")
        self.has_found_rows = True
