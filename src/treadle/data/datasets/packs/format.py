"""The format of a pack: a folder of `.npy` columns, and a manifest that describes how they form an example."""

import contextlib
import json
import numbers
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from treadle.core.batch import fields_of
from treadle.core.errors import DataError

FORMAT = 1
MANIFEST = "manifest.json"

Structure = Any  # how an example is nested: None for one field, or a list or a dict of structures


class Leaf(NamedTuple):
    """One field of one example, as an array."""

    name: str
    kind: str  # "tensor", "bfloat16", "number", "text" or "bytes"
    array: NDArray[Any]


def flatten(example: Any, name: str = "") -> tuple[Structure, list[Leaf]]:
    """Return an example's structure, and its fields in order."""
    is_number_list = type(example) is list and (not example or _holds_numbers(example))
    if is_number_list or (fields := fields_of(example)) is None:
        return None, [_leaf(example, name or "value")]
    if isinstance(example, Mapping) and not all(isinstance(key, str) for key in fields):
        raise DataError(f"cannot pack {name or 'an example'}, whose keys are not text: {list(fields)[:5]}.")
    parts = {key: flatten(value, f"{name}.{key}" if name else str(key)) for key, value in fields.items()}
    structures = {key: structure for key, (structure, _) in parts.items()}
    leaves = [leaf for _, part_leaves in parts.values() for leaf in part_leaves]
    is_sequence = all(type(key) is int for key in fields)
    return list(structures.values()) if is_sequence else structures, leaves


def unflatten(structure: Structure, values: Iterator[Any], sequence: type = tuple) -> Any:
    """The inverse of `flatten`: nest `values` as `structure` describes."""
    if structure is None:
        return next(values)
    if isinstance(structure, dict):
        return {key: unflatten(part, values, sequence) for key, part in structure.items()}
    return sequence([unflatten(part, values, sequence) for part in structure])


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, _, _ = manifest["format"], manifest["files"], manifest["columns"]
    except OSError as error:
        remedy = "Make one with treadle.data.pack."
        raise DataError(f"{folder} is no pack: {MANIFEST}: {error.strerror}. {remedy}") from None
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{folder / MANIFEST} is damaged, or not a pack's. Remove the folder and pack again.") from None
    if version != FORMAT:
        raise DataError(f"{folder} is a pack of format {version}, and this Treadle reads {FORMAT}. Upgrade Treadle.")
    if any(Path(name).name != name or not name.endswith(".npy") for name in manifest["files"]):
        raise DataError(f"{folder / MANIFEST} names files that are not the pack's. Remove the folder and pack again.")
    return dict(manifest)


def _holds_numbers(items: list[Any]) -> bool:
    """Whether a list is one field, like token ids or boxes, rather than several, like `[image, label]`."""
    first, last = items[0], items[-1]
    if type(first) in (list, tuple) and type(last) in (list, tuple):
        return all(map(_holds_numbers, filter(None, (first, last))))
    return all(isinstance(item, numbers.Number) for item in (first, last))


def _leaf(value: Any, name: str) -> Leaf:
    if isinstance(value, str):
        return Leaf(name, "text", np.frombuffer(value.encode(errors="surrogatepass"), np.uint8))
    if isinstance(value, bytes):
        return Leaf(name, "bytes", np.frombuffer(value, np.uint8))
    with contextlib.suppress(TypeError, ValueError, RuntimeError):  # raised for ragged lists and sparse tensors
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            if tensor.dtype is torch.bfloat16:  # NumPy has no bfloat16, so its bits are stored as int16
                return Leaf(name, "bfloat16", tensor.view(torch.int16).numpy())
            return Leaf(name, "tensor", tensor.numpy(force=True))
        may_be_numeric = isinstance(value, int | float | list | np.ndarray | np.generic)
        if may_be_numeric and (array := np.asarray(value)).dtype.kind in "biufc":
            kind = "number" if isinstance(value, int | float) else "tensor"
            return Leaf(name, kind, array.astype(array.dtype.newbyteorder("="), copy=False))
    raise DataError(
        f'cannot pack field "{name}", a {type(value).__name__}. Make it a tensor, an array, a number, a list of '
        "numbers, text or bytes."
    )
