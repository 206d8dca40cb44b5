"""Short hashes of batches and examples, for telling whether two are equal without keeping both."""

import contextlib
import pickle
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.batch import leaves_of


def digest(value: Any) -> bytes:
    """A hash of everything in `value`. A number hashes like a tensor or an array that holds only that number."""
    summary = blake2b(digest_size=12)
    for _, leaf in leaves_of(value):
        summary.update(_bytes_of(leaf))
    return summary.digest()


def digests_by_name(value: Any, name: str = "") -> dict[str, bytes]:
    return {where: digest(leaf) for where, leaf in leaves_of(value, name)}


def _bytes_of(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if torch.nn.parameter.is_lazy(leaf):
            return b""
        dense = leaf.detach().cpu()
        if dense.is_nested:
            dense = dense.to_padded_tensor(0)
        elif dense.is_quantized:
            dense = dense.dequantize()
        return dense.to_dense().resolve_conj().reshape(-1).clone().view(torch.uint8).numpy()
    if isinstance(leaf, set | frozenset):  # a set's order differs from process to process
        return b"".join(sorted(map(digest, leaf)))
    if isinstance(leaf, str):
        return leaf.encode(errors="backslashreplace")
    is_numeric = isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__")  # as Pillow's images have
    if is_numeric and not (array := np.asarray(leaf)).dtype.hasobject:
        return array.tobytes()
    if isinstance(attributes := getattr(leaf, "__dict__", None), dict):  # its pickle would hold memory addresses
        return digest([part for part in attributes.values() if not hasattr(part, "__dict__") or type(part) is Tensor])
    with contextlib.suppress(Exception):
        return pickle.dumps(leaf)
    return b""
