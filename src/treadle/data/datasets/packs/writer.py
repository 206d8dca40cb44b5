"""Writing examples into a pack's columns as they come, with no more than a batch in memory."""

import json
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.errors import DataError
from treadle.data.datasets.packs.format import FORMAT, MANIFEST, Leaf, Structure, taken_apart

_HEADER = 256  # bytes kept for a header, which is written once the shape is known. Values start aligned


class IntervalStats(NamedTuple):
    """One field of some examples."""

    name: str
    kind: str
    values: NDArray[Any]  # flat
    shapes: list[tuple[int, ...]]


def stretches_of(examples: list[Any]) -> tuple[Structure, list[IntervalStats]]:
    """The collate function of packing."""
    apart = [taken_apart(example) for example in examples]
    structure, first = apart[0]
    rows = []
    for each, leaves in apart:
        _check_fields(structure, each)
        named = {leaf.name: leaf for leaf in leaves}  # a dict's keys may come in another order
        rows.append([named[leaf.name] for leaf in first] if len(named) == len(first) else leaves)
    return structure, [_stretch(column) for column in zip(*rows, strict=True)]


def _stretch(leaves: tuple[Leaf, ...]) -> IntervalStats:
    real = [leaf for leaf in leaves if leaf.array.size] or leaves[:1]  # an empty list has no type to speak of
    kind, dtype = real[0].kind, real[0].array.dtype
    for leaf in real:
        dtype = _common(leaf.name, (kind, dtype), (leaf.kind, leaf.array.dtype))
    values = np.concatenate([leaf.array.reshape(-1) for leaf in real], dtype=dtype)
    return IntervalStats(real[0].name, kind, values, [leaf.array.shape for leaf in leaves])


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.length = folder, 0
        self._structure: Structure = None
        self._columns: list[_Column] = []
        self._files: list[_Array] = []

    def add(self, structure: Structure, stretches: list[IntervalStats]) -> None:
        if not self._columns:
            self._structure = structure
            self._columns = [_Column(self, number, stretch) for number, stretch in enumerate(stretches)]
        _check_fields(self._structure, structure)
        named = {stretch.name: stretch for stretch in stretches}
        for column, stretch in zip(self._columns, stretches, strict=True):
            column.add(named[column.name] if len(named) == len(stretches) else stretch)
        self.length += len(stretches[0].shapes)

    def finish(self, more: dict[str, Any]) -> None:
        """Complete the columns, and write the manifest with `more` in it."""
        columns = [column.finish(self.length) for column in self._columns]
        files = {array.name: array.facts for array in self._files if array.facts}
        manifest = {"format": FORMAT, "length": self.length, "structure": self._structure, "columns": columns}
        with (self.folder / MANIFEST).open("w", encoding="utf-8") as file:
            json.dump(manifest | {"files": files} | more, file, indent=1)
            file.flush()
            os.fsync(file.fileno())

    def array(self, name: str) -> "_Array":
        self._files.append(_Array(self.folder / name))
        return self._files[-1]


class _Column:
    """Whether its shape varies is known only at the end, so it is written as if it did."""

    def __init__(self, writer: Writer, number: int, first: IntervalStats) -> None:
        self.name, self.kind, self.dtype = first.name, first.kind, first.values.dtype
        stem = f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '_', first.name)[:40]}"
        self.values, self.offsets, self.shapes = (
            writer.array(f"{stem}{end}.npy") for end in ("", ".offsets", ".shapes")
        )
        self.offsets.add(np.zeros(1, np.int64))
        self.first, self.varies = first.shapes[0], first.kind in ("text", "bytes")
        self.dimensions: int | None = None
        self.empties = 0  # examples that came as `[]` before any showed the number of dimensions

    def add(self, stretch: IntervalStats) -> None:
        if stretch.values.size and not self.values.count:
            self.kind, self.dtype = stretch.kind, stretch.values.dtype
        elif stretch.values.size:
            dtype = _common(self.name, (self.kind, self.dtype), (stretch.kind, stretch.values.dtype))
            if dtype != self.dtype:
                self.values.widen(self.dtype, dtype)
                self.dtype = dtype
        sizes = np.array([int(np.prod(shape)) if len(shape) != 1 else shape[0] for shape in stretch.shapes], np.int64)
        self.offsets.add(self.values.count + sizes.cumsum())
        self.values.add(stretch.values.astype(self.dtype, copy=False))
        self.varies = self.varies or any(shape != self.first for shape in stretch.shapes)
        self._add_shapes(stretch.shapes)

    def _add_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        found = {len(shape) for shape in shapes if shape != (0,)} | ({self.dimensions} - {None})
        if len(found) > 1 or (found == {0} and (self.empties or (0,) in shapes)):
            raise DataError(f'cannot pack field "{self.name}", whose number of dimensions varies. Make it the same.')
        if not found:
            self.empties += len(shapes)
            return
        [self.dimensions] = found
        if self.dimensions and self.dimensions > 1:
            empty = (0,) * self.dimensions
            self.shapes.add(np.array([empty] * self.empties + [empty if s == (0,) else s for s in shapes], np.int64))
        self.empties = 0

    def finish(self, length: int) -> dict[str, Any]:
        described = {"name": self.name, "kind": self.kind, "values": self.values.name}
        self.values.finish(self.dtype, (self.values.count,) if self.varies else (length, *self.first))
        wanted = {"offsets": (self.offsets, (length + 1,)), "shapes": (self.shapes, (length, self.dimensions or 1))}
        for key, (array, shape) in wanted.items():
            if self.varies and array.count:
                array.finish(np.dtype(np.int64), shape)
                described[key] = array.name
            else:
                array.path.unlink()
        return described


class _Array:
    """An `.npy` file that grows. It is opened for each write, so that workers inherit no handle."""

    def __init__(self, path: Path) -> None:
        self.path, self.name, self.count, self.checksum = path, path.name, 0, 0
        self.facts: dict[str, int] = {}
        path.write_bytes(bytes(_HEADER))

    def add(self, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        with self.path.open("ab") as file:
            file.write(data)
        self.count, self.checksum = self.count + values.size, zlib.crc32(data, self.checksum)

    def widen(self, old: np.dtype[Any], new: np.dtype[Any]) -> None:
        """Rewrite whole numbers as fractions, which take the same room."""
        self.checksum = 0
        with self.path.open("r+b") as file:
            file.seek(_HEADER)
            while data := file.read(2**24):
                file.seek(-len(data), os.SEEK_CUR)
                file.write(data := np.frombuffer(data, old).astype(new).tobytes())
                self.checksum = zlib.crc32(data, self.checksum)

    def finish(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        header = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode().ljust(_HEADER - 11) + b"\n"
        with self.path.open("r+b") as file:
            file.write(np.lib.format.magic(1, 0) + struct.pack("<H", len(header)) + header)
            file.flush()
            os.fsync(file.fileno())
        self.facts = {"bytes": self.path.stat().st_size, "crc32": self.checksum}


def _common(name: str, one: tuple[str, np.dtype[Any]], other: tuple[str, np.dtype[Any]]) -> np.dtype[Any]:
    """The type for a field that has had both. Python's 1 and 0.5 go together, as JSON writes them."""
    if one == other:
        return one[1]
    if one[0] == other[0] and {one[1].name, other[1].name} == {"int64", "float64"}:
        return np.dtype(np.float64)
    kinds = (kind if kind in ("text", "bytes", "bfloat16") else f"a {kind} of {dtype}" for kind, dtype in (one, other))
    raise DataError(
        f'cannot pack field "{name}", which is {" in one example and ".join(kinds)} in another. Convert it.'
    )


def _check_fields(first: Structure, other: Structure) -> None:
    if other != first:
        shown = (json.dumps(structure).replace("null", "_")[:200] for structure in (first, other))
        raise DataError(f"cannot pack examples with different fields: {' and '.join(shown)}. Give all the same ones.")
