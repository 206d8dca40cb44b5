"""A long list that forked workers can read without each coming to own a copy."""

import array
import operator
import pickle
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


class Compact(Sequence[T]):
    """A read-only list of paths, labels or small records, stored as two flat buffers.

    Reading an item of a Python list writes to its reference count, so a forked worker gradually copies the whole
    list. Here each read makes a new object, and the buffers stay shared.
    """

    def __init__(self, items: Iterable[T]) -> None:
        self._bytes = bytearray()
        self._edges = array.array("q", [0])  # item k is pickled between edges k and k + 1
        for item in items:
            self._bytes += pickle.dumps(item)
            self._edges.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} items")
        index = operator.index(index) % len(self)
        return pickle.loads(self._bytes[self._edges[index] : self._edges[index + 1]])

    def __repr__(self) -> str:
        return f"Compact({len(self)} items)"
