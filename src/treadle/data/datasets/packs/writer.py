"""Writing a pack's columns batch by batch, so that a pack can be larger than memory."""

import json
import math
import os
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.core.errors import DataError
from treadle.data.datasets.packs.format import FORMAT, MANIFEST, Leaf, Structure, flatten

_HEADER_BYTES = 256  # reserved for the .npy header, which is written last, when the shape is known


class ColumnBatch(NamedTuple):
    """One field of a batch of examples."""

    name: str
    kind: str
    values: NDArray[Any]  # flattened and concatenated
    shapes: list[tuple[int, ...]]


def collate_columns(examples: list[Any]) -> tuple[Structure, list[ColumnBatch]]:
    """The `collate_fn` for packing: turn a batch of examples into their structure and one batch for each field."""
    flattened = [flatten(example) for example in examples]
    structure, first = flattened[0]
    rows = []
    for each, leaves in flattened:
        _check_fields(structure, each)
        named = {leaf.name: leaf for leaf in leaves}  # a dict's keys may come in another order
        rows.append([named[leaf.name] for leaf in first] if len(named) == len(first) else leaves)
    return structure, [_concatenate(column) for column in zip(*rows, strict=True)]


def _concatenate(leaves: tuple[Leaf, ...]) -> ColumnBatch:
    non_empty = [leaf for leaf in leaves if leaf.array.size] or leaves[:1]  # an empty list has no real dtype
    kind, dtype = non_empty[0].kind, non_empty[0].array.dtype
    for leaf in non_empty:
        dtype = _common_dtype(leaf.name, (kind, dtype), (leaf.kind, leaf.array.dtype))
    values = np.concatenate([leaf.array.reshape(-1) for leaf in non_empty], dtype=dtype)
    return ColumnBatch(non_empty[0].name, kind, values, [leaf.array.shape for leaf in leaves])


class PackWriter:
    """Writes a pack into an empty folder: call `add` for each batch, and then `finish`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.length = folder, 0
        self._structure: Structure = None
        self._columns: list[_ColumnWriter] = []

    def add(self, structure: Structure, batches: list[ColumnBatch]) -> None:
        if not self._columns:
            self._structure = structure
            self._columns = [_ColumnWriter(self.folder, number, batch) for number, batch in enumerate(batches)]
        _check_fields(self._structure, structure)
        named = {batch.name: batch for batch in batches}
        for column, batch in zip(self._columns, batches, strict=True):
            column.add(named[column.name] if len(named) == len(batches) else batch)
        self.length += len(batches[0].shapes)

    def finish(self, extra: dict[str, Any]) -> None:
        """Complete the columns, and write the manifest with `extra` in it."""
        columns = [column.finish(self.length) for column in self._columns]
        files = {file.name: file.stats for column in self._columns for file in column.files if file.stats}
        manifest = {"format": FORMAT, "length": self.length, "structure": self._structure, "columns": columns}
        with (self.folder / MANIFEST).open("w", encoding="utf-8") as file:
            json.dump(manifest | {"files": files} | extra, file, indent=1)
            file.flush()
            os.fsync(file.fileno())


class _ColumnWriter:
    """Writes one field. It always records offsets and shapes, and deletes them at the end if no shape varied."""

    def __init__(self, folder: Path, number: int, first: ColumnBatch) -> None:
        self.name, self.kind, self.dtype = first.name, first.kind, first.values.dtype
        stem = f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '_', first.name)[:40]}"
        self.files = [_NpyWriter(folder / f"{stem}{suffix}.npy") for suffix in ("", ".offsets", ".shapes")]
        self.values, self.offsets, self.shapes = self.files
        self.offsets.add(np.zeros(1, np.int64))
        self.first_shape = first.shapes[0]
        self.varies = first.kind in ("text", "bytes")
        self.dimensions: int | None = None
        self.pending_empty = 0  # examples that were `[]`, and wait for another to show the number of dimensions

    def add(self, batch: ColumnBatch) -> None:
        if batch.values.size and not self.values.count:
            self.kind, self.dtype = batch.kind, batch.values.dtype
        elif batch.values.size:
            dtype = _common_dtype(self.name, (self.kind, self.dtype), (batch.kind, batch.values.dtype))
            if dtype != self.dtype:
                self.values.convert(self.dtype, dtype)
                self.dtype = dtype
        sizes = np.array([math.prod(shape) for shape in batch.shapes], np.int64)
        self.offsets.add(self.values.count + sizes.cumsum())
        self.values.add(batch.values.astype(self.dtype, copy=False))
        self.varies = self.varies or any(shape != self.first_shape for shape in batch.shapes)
        self._add_shapes(batch.shapes)

    def _add_shapes(self, shapes: list[tuple[int, ...]]) -> None:
        found = {len(shape) for shape in shapes if shape != (0,)} | ({self.dimensions} - {None})
        if len(found) > 1 or (found == {0} and (self.pending_empty or (0,) in shapes)):
            raise DataError(f'cannot pack field "{self.name}", whose number of dimensions varies. Make it the same.')
        if not found:
            self.pending_empty += len(shapes)
            return
        [self.dimensions] = found
        if self.dimensions and self.dimensions > 1:
            empty = (0,) * self.dimensions
            rows = [empty] * self.pending_empty + [empty if shape == (0,) else shape for shape in shapes]
            self.shapes.add(np.array(rows, np.int64))
        self.pending_empty = 0

    def finish(self, length: int) -> dict[str, Any]:
        described = {"name": self.name, "kind": self.kind, "values": self.values.name}
        self.values.finish(self.dtype, (self.values.count,) if self.varies else (length, *self.first_shape))
        wanted = {"offsets": (self.offsets, (length + 1,)), "shapes": (self.shapes, (length, self.dimensions or 1))}
        for key, (array, shape) in wanted.items():
            if self.varies and array.count:
                array.finish(np.dtype(np.int64), shape)
                described[key] = array.name
            else:
                array.path.unlink()
        return described


class _NpyWriter:
    """Appends to an `.npy` file. Each write opens the file, so that forked workers inherit no handle."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.name
        self.count = self.checksum = 0
        self.stats: dict[str, int] = {}  # its size and checksum for the manifest, once it is finished
        path.write_bytes(bytes(_HEADER_BYTES))

    def add(self, values: NDArray[Any]) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        with self.path.open("ab") as file:
            file.write(data)
        self.count += values.size
        self.checksum = zlib.crc32(data, self.checksum)

    def convert(self, old: np.dtype[Any], new: np.dtype[Any]) -> None:
        """Convert the values written so far from int64 to float64. Both take 8 bytes, so it works in place."""
        self.checksum = 0
        with self.path.open("r+b") as file:
            file.seek(_HEADER_BYTES)
            while data := file.read(2**24):
                file.seek(-len(data), os.SEEK_CUR)
                converted = np.frombuffer(data, old).astype(new).tobytes()
                file.write(converted)
                self.checksum = zlib.crc32(converted, self.checksum)

    def finish(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        header = repr({"descr": dtype.str, "fortran_order": False, "shape": shape}).encode()
        header = header.ljust(_HEADER_BYTES - 11) + b"\n"  # 10 bytes of magic and length precede it
        with self.path.open("r+b") as file:
            file.write(np.lib.format.magic(1, 0) + struct.pack("<H", len(header)) + header)
            file.flush()
            os.fsync(file.fileno())
        self.stats = {"bytes": self.path.stat().st_size, "crc32": self.checksum}


def _common_dtype(name: str, one: tuple[str, np.dtype[Any]], other: tuple[str, np.dtype[Any]]) -> np.dtype[Any]:
    """Return the dtype for two `(kind, dtype)` of one field. Only int64 and float64 mix, as 1 and 0.5 do in JSON."""
    if one == other:
        return one[1]
    if one[0] == other[0] and {one[1].name, other[1].name} == {"int64", "float64"}:
        return np.dtype(np.float64)
    kinds = (kind if kind in ("text", "bytes", "bfloat16") else f"a {kind} of {dtype}" for kind, dtype in (one, other))
    both = " in one example and ".join(kinds)
    raise DataError(f'cannot pack field "{name}", which is {both} in another. Convert it.')


def _check_fields(first: Structure, other: Structure) -> None:
    if other != first:
        shown = (json.dumps(structure).replace("null", "_")[:200] for structure in (first, other))
        raise DataError(f"cannot pack examples with different fields: {' and '.join(shown)}. Give all the same ones.")
