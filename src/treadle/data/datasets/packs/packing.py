"""`pack`: running a dataset once into a pack, all or nothing, and again only if the source has changed."""

import contextlib
import itertools
import os
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from treadle.core.errors import ConfigError, DataError, note, notes_to, warn
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.packs.format import MANIFEST, Leaf, read_manifest, taken_apart
from treadle.data.datasets.packs.packed import Packed
from treadle.data.datasets.packs.writer import Writer, stretches_of
from treadle.data.datasets.stream import is_stream
from treadle.data.datasets.text import PathLike, as_path
from treadle.data.encoding import encoding_of
from treadle.data.fingerprint import files_of, fingerprint, length_of, spread
from treadle.data.loader import Loader

_SAMPLED = 16  # examples that are read to tell one source from another
_BATCH_BYTES, _MOST_IN_BATCH = 4 * 2**20, 256


def pack(
    dataset: Any,
    path: PathLike,
    *,
    num_workers: int | Literal["auto"] = "auto",
    on_error: Literal["raise", "skip"] = "raise",
    max_skipped: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Packed:
    """Write every example of a dataset into the folder `path`, and return it as a `Packed`.

    If the folder holds a sound pack of the same source, that is returned at once. One of another source is replaced.

    Args:
        num_workers, on_error, max_skipped: As for a Loader.
        overwrite: Whether to pack again even if no change shows.
    """
    import filelock

    folder = as_path(path).resolve()
    if is_stream(dataset) and (dataset.endless or dataset.shuffle):
        raise ConfigError("pack reads a Stream once, in order. Leave out endless and shuffle.")
    # Arguments are checked before anything is read.
    options: dict[str, Any] = {"on_error": on_error, "max_skipped": max_skipped, "num_workers": num_workers, "seed": 0}
    Loader(dataset, **options)
    samples = _samples(dataset, on_error == "skip")
    source = _described(dataset, samples)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if overwrite or _why_stale(folder, source, on_error):
            with filelock.FileLock(_beside(folder, "lock")):  # ranks that start together pack once
                _recover(folder)
                if why := "as asked" if overwrite else _why_stale(folder, source, on_error):
                    if folder.exists() and _own_files(folder) and progress:
                        note(f"Packing {folder} again: {why}.")
                    with contextlib.nullcontext() if progress else notes_to(lambda _: None):
                        _write(dataset, folder, samples, source, options, progress)
    except OSError as error:
        raise DataError(
            f"cannot write the pack {folder}: {error.strerror or error}. Any earlier pack is untouched. "
            "Make room, or give another path."
        ) from error
    packed = Packed(folder)
    if skipped := packed._manifest.get("skipped"):
        warn("examples-skipped", f"{folder} lacks {len(skipped):,} examples, which {MANIFEST} lists: {skipped[0]}")
    return packed


def _write(
    dataset: Any, folder: Path, samples: list[list[Leaf]], source: Any, options: dict[str, Any], progress: bool
) -> None:
    sizes, length = [sum(leaf.array.nbytes for leaf in leaves) for leaves in samples] or [0], length_of(dataset)
    # Where sizes vary, only the least is sure to be needed. If the rest does not fit, that shows while writing.
    if (needed := min(sizes) * (length or 0)) > (free := shutil.disk_usage(folder.parent).free):
        raise DataError(
            f"the pack {folder} needs at least {needed:,} bytes, and the disk has {free:,} free. "
            "Make room, give another path, or make the examples smaller."
        )
    size = min(max(_BATCH_BYTES // max(*sizes, 1), 1), _MOST_IN_BATCH, max((length or sys.maxsize) // 64, 1))
    fresh, old = _beside(folder, "new"), _beside(folder, "old")
    fresh.mkdir()
    try:
        writer = Writer(fresh)
        with (
            Loader(dataset, size, collate_fn=stretches_of, **options) as loader,
            _bar(folder, length, progress) as show,
        ):
            loader._skips.has_warned = True  # `pack` does, each time that it returns this pack
            for structure, stretches in loader:
                writer.add(structure, stretches)
                show(writer.length)
        skipped = [each.reason for each in loader.skipped]
        writer.finish({"source": source, "encoding": encoding_of(dataset), "skipped": skipped})
        if folder.exists():
            _own_files(folder)
            folder.rename(old)
        fresh.rename(folder)
    finally:
        _recover(folder)


def _recover(folder: Path) -> None:
    """Clear away what packing left, however it ended. Between its two renames, the old pack is the one that counts."""
    fresh, old = _beside(folder, "new"), _beside(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for each in (fresh, old):
        shutil.rmtree(each, ignore_errors=True)


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.treadle-{role}")


def _own_files(folder: Path) -> set[str]:
    """What is in a folder that is to be replaced, or an error if any of that is not a pack's."""
    names = set(os.listdir(folder)) - {".DS_Store"} if folder.is_dir() else {folder.name}
    own = {MANIFEST, *read_manifest(folder)["files"]} if MANIFEST in names else set()
    if names - own:
        raise DataError(
            f"{folder} is in the way: {min(names - own)} is no part of a pack. Move it, or give another path."
        )
    return names


def _why_stale(folder: Path, source: Any, on_error: str) -> str | None:
    try:
        manifest = Packed(folder)._manifest
    except DataError:
        return "it is damaged"
    if manifest.get("skipped") and on_error != "skip":
        return "it lacks examples that were skipped"
    changed = [name for name in source if (manifest.get("source") or {}).get(name) != source[name]]
    return f"its source has changed ({', '.join(changed)})" if changed else None


def _samples(dataset: Any, skips: bool) -> list[list[Leaf]]:
    """A few examples, taken apart. They are read under two seeds, and must be the same."""

    def read(seed: int) -> list[list[Leaf]]:
        options: dict[str, Any] = {"collate_fn": lambda examples: taken_apart(examples[0])[1], "seed": seed}
        if not isinstance(dataset, IterableDataset):
            options["sampler"] = spread(len(dataset), _SAMPLED)
        loader, found = Loader(dataset, on_error="skip" if skips else "raise", **options), list[list[Leaf]]()
        loader._skips.has_warned = True  # that is for the real pass to do
        with notes_to(lambda _: None), contextlib.suppress(*[DataError] * skips):
            found += itertools.islice(loader, _SAMPLED)
        return found

    if isinstance(dataset, IterableDataset) and not is_stream(dataset):
        return []  # it may be possible to read it only once
    first, second = read(0), read(1)
    if _digest(first) != _digest(second):
        raise ConfigError(
            "this dataset gives other examples each time, and a pack would keep one draw for ever. Pack it without "
            "its random transforms, and give those to Packed(path, transform) or to the Loader's batch_transform."
        )
    return first


def _described(dataset: Any, samples: list[list[Leaf]]) -> dict[str, Any]:
    """All that can be seen of a source without reading it through its own code."""
    content = blake2b(repr(encoding_of(dataset)).encode(), digest_size=8)
    for part in _parts(dataset):
        for array in arrays_of(part) if isinstance(part, Arrays | TensorDataset) else [part]:
            content.update(b"%d" % _checksum(array))
        for path in files_of(part):
            with contextlib.suppress(OSError, ValueError):
                content.update(b"%d %d," % ((status := os.stat(path)).st_size, status.st_mtime_ns))
        if isinstance(mark := getattr(part, "_fingerprint", None), str):  # Hugging Face's
            content.update(mark.encode())
        elif callable(mark):
            content.update(repr(mark()).encode())
    # Nothing shows whether a bare iterable has changed, so it never matches.
    examples = _digest(samples) if samples else os.urandom(8).hex()
    return fingerprint(dataset) | {"content": content.hexdigest(), "examples": examples}


def _parts(dataset: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """The datasets within one, and for a class of the user's also the arrays and datasets that it holds."""
    inner: Iterable[Any] = ()
    if isinstance(dataset, Subset | ConcatDataset):
        inner = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]
    else:
        yield dataset
        if not hasattr(dataset, "_fingerprint") and not isinstance(dataset, torch.Tensor | Arrays):
            inner = filter(_is_data, getattr(dataset, "__dict__", {}).values())
    for part in inner:
        if id(part) not in above:
            yield from _parts(part, (*above, id(dataset)))


def _is_data(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and (
            value.layout == torch.strided if isinstance(value, torch.Tensor) else value.dtype.kind in "biufc"
        )
    if isinstance(value, list | tuple):
        return all(isinstance(each, str | bytes | int | float) for each in value)
    return isinstance(value, Dataset) or hasattr(value, "_fingerprint")


def _checksum(data: Any) -> int:
    """Of every value, for data that is held in an array or a list."""
    checksum = 0
    if isinstance(data, torch.Tensor | np.ndarray | list | tuple):
        step = 1 if isinstance(data, list | tuple) else max(_BATCH_BYTES * len(data) // max(data.nbytes, 1), 1)
        for first in range(0, len(data), step):
            for leaf in taken_apart(data[first] if isinstance(data, list | tuple) else data[first : first + step])[1]:
                checksum = zlib.crc32(leaf.array.tobytes() + b",", checksum)
    return checksum


def _digest(samples: list[list[Leaf]]) -> str:
    digest = blake2b(digest_size=8)
    for leaf in itertools.chain.from_iterable(samples):
        digest.update(repr((leaf.name, leaf.kind, leaf.array.dtype.name, leaf.array.shape)).encode())
        digest.update(leaf.array.tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _bar(folder: Path, length: int | None, wanted: bool) -> Iterator[Callable[[int], None]]:
    """A function to call with the count so far. The bar is drawn by it, as a thread would not be safe to fork."""
    from rich import progress
    from rich.console import Console

    console, due = Console(stderr=True), time.monotonic() + 0.2
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console, auto_refresh=False, disable=not wanted) as bar:
        task = bar.add_task(f"Packing {folder.name}", total=length)

        def show(count: int) -> None:
            nonlocal due
            bar.update(task, completed=count)
            if time.monotonic() >= due:
                if console.is_terminal:
                    bar.refresh()
                elif wanted:
                    note(f"Packing {folder.name}: {count:,}{f' of {length:,}' if length else ''} examples.")
                due = time.monotonic() + (0.2 if console.is_terminal else 15)

        yield show
