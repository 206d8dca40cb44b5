"""A cheap description of a dataset, stored in checkpoints to notice a resume on other data. It loads no example."""

import json
import os
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from treadle.core.batch import leaves_of
from treadle.data.compact import Compact
from treadle.data.encoding import encoding_of
from treadle.data.protocol import MOST_LISTED, ask, is_hugging_face, is_mix, length_of, walk, wrapped_by

_FILE_LISTS = ("samples", "paths", "files")
_SAMPLED_ROWS, _SAMPLED_VALUES = 64, 64


def fingerprint(dataset: Any) -> dict[str, Any]:
    """The length of a dataset and, where it has them, hashes of its indices, file names and sampled values."""
    if is_mix(dataset):
        return dict(ask(dataset, "_description"))
    contents = [item for part in walk(dataset) for item in _describe(part).items()]
    if (encoding := encoding_of(dataset)) is not None:
        contents.append(("values.encoding", json.dumps(encoding).encode()))
    hashes: dict[str, Any] = {}
    for kind, content in contents:
        hashes.setdefault(kind, blake2b(digest_size=6)).update(content)
    return {"length": length_of(dataset)} | {kind: each.hexdigest() for kind, each in hashes.items()}


def _describe(dataset: Any) -> dict[str, bytes]:
    """The bytes that identify one dataset, by kind, without those of any dataset that it wraps."""
    if is_mix(dataset):
        return {"weights": repr(fingerprint(dataset)["weights"]).encode()}
    if wrapped_by(dataset):
        return {"indices": _index_bytes(dataset.indices)} if isinstance(dataset, Subset) else {}
    if (own := ask(dataset, "_fingerprint")) is not None:
        return dict(own)
    if is_hugging_face(dataset) and hasattr(dataset, "num_rows"):
        return {"values": repr(dataset.with_format("arrow")[spread(len(dataset), _SAMPLED_ROWS)].to_pydict()).encode()}
    if isinstance(dataset, TensorDataset):
        return {"values": sampled_values(*dataset.tensors)}
    if isinstance(dataset, Tensor | np.ndarray | list | tuple | Compact):
        return {"values": sampled_values(dataset)}
    files = file_names(_listed(dataset))
    return ({"files": files} if files else {}) | {f"values.{name}": rows for name, rows in _arrays_in(dataset).items()}


def sampler_fingerprint(sampler: Any) -> str:
    """The class of a sampler, its number of draws, and a hash of its indices, lengths or weights."""
    values = ask(sampler, "_fingerprint_values")
    if values is None:
        values = sampler if isinstance(sampler, Sequence | np.ndarray) else getattr(sampler, "indices", None)
    name = f"{type(sampler).__name__} {getattr(sampler, 'num_samples', '')}".strip()
    return name if values is None else f"{name} {blake2b(_index_bytes(values), digest_size=6).hexdigest()}"


def sampled_values(*arrays: Any) -> bytes:
    """A few values from a few evenly spaced rows of each array."""
    return b"".join(row for array in arrays for row in _sampled_rows(array))


def _sampled_rows(array: Any) -> list[bytes]:
    return [_value_bytes(array[row]) for row in spread(len(array), _SAMPLED_ROWS)]


def _arrays_in(dataset: Any) -> dict[str, bytes]:
    """Sampled rows of each attribute that has a row for each example, unless it is constant like an empty cache."""
    found, length = {}, length_of(dataset)
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_array = type(value) in (Tensor, np.ndarray) or (type(value) in (list, range) and name == "indices")
        if is_array and length and length_of(value) == length and not name.startswith("_"):
            rows = _sampled_rows(value)
            if len(set(rows)) > 1:
                found[name] = b"".join(rows)
    return found


def spread(length: int, most: int) -> list[int]:
    """Up to `most` positions, evenly spaced from the first to the last."""
    return sorted({k * (length - 1) // (most - 1) for k in range(most)}) if length else []


def _stride(values: int) -> int:
    """The step between sampled values. It is odd, so that it does not keep landing in one column of an image."""
    return values // _SAMPLED_VALUES | 1


def _index_bytes(indices: Any) -> bytes:
    if type(indices) is range:
        if len(indices) > MOST_LISTED:
            return repr(indices).encode()
        indices = np.arange(indices.start, indices.stop, indices.step)
    try:
        return np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices, dtype="<i8").tobytes()
    except (TypeError, ValueError):  # keys that are no numbers, or batches of several sizes
        return repr(list(indices)).encode()


def _value_bytes(value: Any) -> bytes:
    """A sample of the numbers and text in one example."""
    if isinstance(value, str | int | float):
        return repr(value).encode(errors="backslashreplace")
    if isinstance(value, list | tuple):
        return b"".join(_value_bytes(part) for part in value[:: _stride(len(value))])
    if isinstance(value, np.ndarray | np.generic):
        flat = np.reshape(value, -1)
        return repr(flat[:: _stride(flat.size)].tolist()).encode() if flat.dtype != "O" else b""
    sampled = []
    for _, leaf in leaves_of(value):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_nested):
            sampled += leaf.reshape(-1)[:: _stride(leaf.numel())].tolist()
    return repr(sampled).encode()


def files_of(dataset: Any) -> list[str]:
    """The files that a dataset lists, as paths that can be opened."""
    paths = ask(dataset, "_listed_files") or _listed(dataset)
    root = getattr(dataset, "root", None)
    if isinstance(root, str | PurePath) and paths and os.path.exists(os.path.join(root, paths[0])):
        return [os.path.join(root, path) for path in paths]
    return paths


def _listed(dataset: Any) -> list[str]:
    return next(filter(None, (paths_among(getattr(dataset, name, None)) for name in _FILE_LISTS)), [])


def paths_among(entries: Any) -> list[str]:
    """The paths in a list of paths or of `(path, label)` pairs. Anything else gives none."""
    if not isinstance(entries, list | tuple | Compact):
        return []
    paths = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    return list(map(str, paths)) if all(isinstance(path, str | PurePath) for path in paths) else []


def file_names(paths: list[str]) -> bytes:
    """The paths relative to their common folder, so that moving the folder does not change a fingerprint."""
    texts = [path.replace("\\", "/") for path in paths]
    folder = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071 (cut back to a folder)
    return "\n".join(text[folder:] for text in texts).encode(errors="backslashreplace")
