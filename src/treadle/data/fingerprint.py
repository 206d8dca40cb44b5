"""A cheap description of data, to notice a run being resumed on other data. It reads no example."""

import json
import os
from collections.abc import Sequence
from hashlib import blake2b
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from treadle.core.batch import map_tensors
from treadle.data.compact import Compact
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.stream import Stream
from treadle.data.encoding import encoding_of
from treadle.data.samplers import ByLength, Weighted

_FILE_LISTS = ("samples", "paths", "files")
_SAMPLED_ROWS, _SAMPLED_VALUES = 64, 64


def fingerprint(dataset: Any) -> dict[str, Any]:
    """The length of a dataset and, where it has them, digests of its indices, files and values."""
    digests: dict[str, Any] = {}

    def add(kind: str, content: bytes) -> None:
        digests.setdefault(kind, blake2b(digest_size=6)).update(content)

    def visit(data: Any) -> None:
        if isinstance(data, Subset):
            add("indices", _index_bytes(data.indices))
            visit(data.dataset)
        elif isinstance(data, ConcatDataset):
            for part in data.datasets:
                visit(part)
        elif callable(getattr(type(data), "_fingerprint", None)):  # a dataset of files describes itself
            for kind, content in data._fingerprint().items():
                add(kind, content)
        elif type(data).__module__.startswith("datasets.") and hasattr(data, "num_rows"):  # Hugging Face's
            add("values", repr(data.with_format("arrow")[spread(len(data), _SAMPLED_ROWS)].to_pydict()).encode())
        elif isinstance(data, Stream):
            add("shards", _file_names(_paths(data.shards)) or b"%d" % len(data.shards))
            add("order", repr((data.shuffle and data.buffer, data.lanes, data.endless)).encode())
        elif isinstance(data, Arrays | TensorDataset | Tensor | np.ndarray | list | tuple | Compact):
            for array in arrays_of(data) if isinstance(data, Arrays | TensorDataset) else [data]:
                add("values", b"".join(_sampled_rows(array)))
        else:
            if files := _file_names(_listed(data)):
                add("files", files)
            for name, rows in _arrays_in(data).items():
                add(f"values.{name}", rows)

    visit(dataset)
    if (encoding := encoding_of(dataset)) is not None:
        add("values.encoding", json.dumps(encoding).encode())
    return {"length": length_of(dataset)} | {kind: digest.hexdigest() for kind, digest in digests.items()}


def sampler_fingerprint(sampler: Any) -> str:
    """The class of a sampler, its number of draws, and a digest of the indices that it is limited to."""
    indices = sampler if isinstance(sampler, Sequence | np.ndarray) else getattr(sampler, "indices", None)
    if isinstance(sampler, ByLength):
        indices = np.concatenate([[sampler.shuffle], sampler.lengths, sampler._edges])
    elif isinstance(sampler, Weighted):
        indices = np.append(sampler.weights.view(np.int64), sampler.replacement)
    name = f"{type(sampler).__name__} {getattr(sampler, 'num_samples', '')}".strip()
    return name if indices is None else f"{name} {blake2b(_index_bytes(indices), digest_size=6).hexdigest()}"


def length_of(data: Any) -> int | None:
    """`len(data)`, or None for data that has none."""
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None


def _sampled_rows(array: Any) -> list[bytes]:
    return [_value_bytes(array[row]) for row in spread(len(array), _SAMPLED_ROWS)]


def _arrays_in(dataset: Any) -> dict[str, bytes]:
    """Samples of a user's attributes that have a row for each example, without blank caches and counters."""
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
    """Odd, so that it does not keep landing in one column of an image."""
    return values // _SAMPLED_VALUES | 1


def _index_bytes(indices: Any) -> bytes:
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

    def sample(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested):
            sampled.extend(tensor.reshape(-1)[:: _stride(tensor.numel())].tolist())
        return tensor

    map_tensors(sample, value)
    return repr(sampled).encode()


def files_of(dataset: Any) -> list[str]:
    """The files that a dataset lists, as paths that can be opened."""
    paths = _paths(dataset.shards) if isinstance(dataset, Stream) else _listed(dataset)
    root = getattr(dataset, "root", None)
    if isinstance(root, str | PurePath) and paths and os.path.exists(os.path.join(root, paths[0])):
        return [os.path.join(root, path) for path in paths]
    return paths


def _listed(dataset: Any) -> list[str]:
    return next(filter(None, (_paths(getattr(dataset, name, None)) for name in _FILE_LISTS)), [])


def _paths(entries: Any) -> list[str]:
    if not isinstance(entries, list | tuple | Compact):
        return []
    paths = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    return list(map(str, paths)) if all(isinstance(path, str | PurePath) for path in paths) else []


def _file_names(paths: list[str]) -> bytes:
    """Below their common folder, so that moving the folder changes nothing."""
    texts = [path.replace("\\", "/") for path in paths]
    folder = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071 (cut back to a folder)
    return "\n".join(text[folder:] for text in texts).encode(errors="backslashreplace")
