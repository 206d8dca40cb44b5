"""What Treadle needs to know of a Hugging Face stream, which says nothing of its files or its shuffling in public.

A stream is a tree of parts, such as a map over a shuffle over a reader of files. Whatever another version of the
library names differently is not found, and so not compared.
"""

import contextlib
import itertools
import os
import re
from hashlib import blake2b
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from treadle.data.fingerprint import fingerprint, spread
from treadle.data.protocol import is_hugging_face, walk

_SETTINGS = ("probabilities", "stopping_strategy", "buffer_size", "n", "num_times")  # that decide which rows come
_SAMPLED_FILES, _SAMPLED_BYTES = 16, 4096
_MOST_HELD = 4096  # items of one list or dict, to look among for streams


def is_shuffled_stream(dataset: Any) -> bool:
    """Whether this is a shuffled Hugging Face stream, whose state leaves out the examples in its shuffle buffer."""
    return any(type(part).__name__.startswith("BufferShuffled") for part in _parts(dataset))


def streams_in(dataset: Any) -> list[Any]:
    """The Hugging Face streams that `dataset` is, chains or holds."""
    return [each for each in walk(dataset, _held_by) if _parts(each)]


def stream_fingerprint(dataset: Any) -> dict[str, str]:
    """Hashes of those streams' files, of their mixing, and of their operations, which a saved state must fit."""
    if not (streams := streams_in(dataset)):
        return {}
    files, mixing, operations = [], [], []
    for stream in streams:
        parts = _parts(stream)
        files += [_sources(part.kwargs, is_shuffled_stream(stream)) for part in parts if hasattr(part, "kwargs")]
        settings = [(name, vars(part).get(name)) for part in parts for name in _SETTINGS]
        mixing += [(name, np.asarray(value).tolist()) for name, value in settings if value is not None]
        operations += [vars(part).get("batch_size") for part in parts]
    return {"files.streamed": _hash(files), "mixing": _hash(mixing), "operations": _hash(operations)}


def _held_by(dataset: Any) -> list[Any]:
    """The iterable datasets among the attributes, and in those that are lists or dicts, as a mixture's sources are."""
    held: list[Any] = []
    for value in getattr(dataset, "__dict__", {}).values():
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        held += itertools.islice(items, _MOST_HELD)
    return [each for each in held if issubclass(type(each), IterableDataset) or _parts(each)]


def _parts(dataset: Any) -> list[Any]:
    root = getattr(dataset, "_ex_iterable", None) if is_hugging_face(dataset) else None
    return [] if root is None else list(walk(root, _parts_within))


def _parts_within(part: Any) -> list[Any]:
    return [each for each in (getattr(part, "ex_iterable", None), *getattr(part, "ex_iterables", ())) if each]


def _sources(arguments: dict[str, Any], is_shuffled: bool) -> list[Any]:
    """What one reader reads. `shuffle` reorders its files, perhaps with no seed, so then they are sorted."""
    found = _flattened(list(arguments.values()))
    tables = [repr(fingerprint(each)) for each in found if is_hugging_face(each) and hasattr(each, "num_rows")]
    paths = list(dict.fromkeys(_location(each) for each in found if isinstance(each, str | os.PathLike)))
    numbers = [each for each in found if isinstance(each, int | float)]  # among a generator's arguments
    if is_shuffled:
        numbers.sort()
        tables.sort()
        paths.sort()
    names = [path if "://" in path else os.path.basename(path) for path in paths]
    return [tables, numbers, names, [_contents(paths[number]) for number in spread(len(paths), _SAMPLED_FILES)]]


def _flattened(value: Any) -> list[Any]:
    if is_hugging_face(value) and hasattr(value, "args"):  # a lazy list of the files in a folder or an archive
        value = value.args[:1]
    return [item for part in value[:] for item in _flattened(part)] if isinstance(value, list | tuple) else [value]


def _location(path: str | os.PathLike[str]) -> str:
    """A path or a URL, without what leaves the file the same: a decompressor, a revision, a signature."""
    location = os.fspath(path).rpartition("::")[2].removeprefix("file://")
    return re.sub(r"@[^/]*(?=/)|\?.*", "", location) if "://" in location else location


def _contents(path: str) -> tuple[int, bytes] | None:
    """The size and the beginning of a local file, which tell it from one of the same name in another folder."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:  # reading the stream will report it
            return os.path.getsize(path), file.read(_SAMPLED_BYTES)
    return None


def _hash(value: Any) -> str:
    return blake2b(ascii(value).encode(), digest_size=6).hexdigest()
