"""The format of a pack: a folder of `.npy` columns, and a manifest that says how they make an example."""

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

Structure = Any  # None for a column, or a list or a dict of structures


class Leaf(NamedTuple):
    """One field of one example."""

    name: str
    kind: str  # "tensor", "bfloat16", "number", "text" or "bytes"
    array: NDArray[Any]


def taken_apart(example: Any, name: str = "") -> tuple[Structure, list[Leaf]]:
    """How an example is nested, and its fields in order."""
    is_run = type(example) is list and (not example or _is_numbers(example))
    if is_run or (fields := fields_of(example)) is None:
        return None, [_leaf(example, name or "value")]
    if isinstance(example, Mapping) and not all(isinstance(key, str) for key in fields):
        raise DataError(f"cannot pack {name or 'an example'}, whose keys are not text: {list(fields)[:5]}.")
    by_name = not all(type(key) is int for key in fields)
    keys = list(fields)
    parts = [taken_apart(fields[key], f"{name}.{key}" if name else str(key)) for key in keys]
    structures = [structure for structure, _ in parts]
    return dict(zip(keys, structures, strict=True)) if by_name else structures, [
        leaf for _, leaves in parts for leaf in leaves
    ]


def put_together(structure: Structure, values: Iterator[Any], sequence: type = tuple) -> Any:
    if structure is None:
        return next(values)
    if isinstance(structure, dict):
        return {key: put_together(part, values, sequence) for key, part in structure.items()}
    return sequence([put_together(part, values, sequence) for part in structure])


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, _, _ = manifest["format"], manifest["files"], manifest["columns"]
    except OSError as error:
        raise DataError(
            f"{folder} is no pack: {MANIFEST}: {error.strerror}. Make one with treadle.data.pack."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{folder / MANIFEST} is damaged, or not a pack's. Remove the folder and pack again.") from None
    if version != FORMAT:
        raise DataError(f"{folder} is a pack of format {version}, and this Treadle reads {FORMAT}. Upgrade Treadle.")
    if any(Path(name).name != name or not name.endswith(".npy") for name in manifest["files"]):
        raise DataError(f"{folder / MANIFEST} names files that are not the pack's. Remove the folder and pack again.")
    return dict(manifest)


def _is_numbers(items: list[Any]) -> bool:
    """Whether a list is one field, as tokens and boxes are, and not a row of fields such as `[image, label]`."""
    first, last = items[0], items[-1]
    if type(first) in (list, tuple) and type(last) in (list, tuple):
        return all(map(_is_numbers, filter(None, (first, last))))
    return all(isinstance(item, numbers.Number) for item in (first, last))


def _leaf(value: Any, name: str) -> Leaf:
    if isinstance(value, str | bytes):
        data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        return Leaf(name, "text" if isinstance(value, str) else "bytes", np.frombuffer(data, np.uint8))
    try:
        if isinstance(value, torch.Tensor):
            tensor = value.detach().cpu()
            if tensor.dtype is torch.bfloat16:  # which NumPy lacks
                return Leaf(name, "bfloat16", tensor.view(torch.int16).numpy())
            return Leaf(name, "tensor", tensor.numpy(force=True))
        if (
            isinstance(value, int | float | list | np.ndarray | np.generic)
            and (array := np.asarray(value)).dtype.kind in "biufc"
        ):
            kind = "number" if isinstance(value, int | float) else "tensor"
            return Leaf(name, kind, array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError):  # rows of several lengths, or a sparse tensor
        pass
    raise DataError(
        f'cannot pack field "{name}", a {type(value).__name__}. Make it a tensor, an array, a number, a list of '
        "numbers, text or bytes."
    )
