"""`pack`, which writes a dataset to disk atomically, and writes it again only if the dataset has changed."""

import contextlib
import itertools
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from treadle.core.errors import ConfigError, DataError, note, notes_to, warn
from treadle.data.datasets.arrays import Arrays, arrays_of
from treadle.data.datasets.packs.format import MANIFEST, Leaf, flatten, read_manifest
from treadle.data.datasets.packs.packed import Packed
from treadle.data.datasets.packs.writer import PackWriter, collate_columns
from treadle.data.datasets.stream import Stream, is_stream
from treadle.data.datasets.text import PathLike, as_path
from treadle.data.encoding import encoding_of
from treadle.data.fingerprint import files_of, fingerprint, spread
from treadle.data.loader import Loader
from treadle.data.protocol import is_mix, length_of, walk, wrapped_by

_SAMPLE_COUNT = 16  # examples that are read to notice a changed dataset
_BATCH_BYTES = 4 * 2**20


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

    If the folder holds an intact pack of the same dataset, that is returned at once. Any other pack is replaced.

    Args:
        num_workers, on_error, max_skipped: As for a Loader.
        overwrite: Whether to pack again even if the dataset seems unchanged.
    """
    import filelock

    folder = as_path(path).resolve()
    if is_stream(dataset) and (dataset.endless or dataset.shuffle):
        raise ConfigError("pack reads a Stream once, in order. Leave out endless and shuffle.")
    if is_mix(dataset):
        raise ConfigError("a pack of a Mix would repeat examples in a fixed order. Pack each source, and mix those.")
    options: dict[str, Any] = {"on_error": on_error, "max_skipped": max_skipped, "num_workers": num_workers, "seed": 0}
    Loader(dataset, **options)  # checks the arguments before anything is read
    samples = _sample_examples(dataset, on_error == "skip")
    source = _described(dataset, samples)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if overwrite or _why_stale(folder, source, on_error):
            with filelock.FileLock(_sibling(folder, "lock")):  # so that only one of several ranks packs
                _recover(folder)
                if why := "as asked" if overwrite else _why_stale(folder, source, on_error):
                    if folder.exists() and _check_replaceable(folder) and progress:
                        note(f"Packing {folder} again: {why}.")
                    with contextlib.nullcontext() if progress else notes_to(lambda _: None):
                        _write(dataset, folder, samples, source, options, progress)
    except OSError as error:
        raise DataError(
            f"cannot write the pack {folder}: {error.strerror or error}. Any earlier pack is untouched. "
            "Make room, or give another path."
        ) from error
    packed = Packed(folder)
    if skipped := read_manifest(folder).get("skipped"):
        warn("examples-skipped", f"{folder} lacks {len(skipped):,} examples, which {MANIFEST} lists: {skipped[0]}")
    return packed


def _write(
    dataset: Any, folder: Path, samples: list[list[Leaf]], source: Any, options: dict[str, Any], progress: bool
) -> None:
    sizes = [sum(leaf.array.nbytes for leaf in leaves) for leaves in samples] or [0]
    length = length_of(dataset)
    # The smallest example gives a lower bound. If the larger ones do not fit, a write fails later.
    if (needed := min(sizes) * (length or 0)) > (free := shutil.disk_usage(folder.parent).free):
        raise DataError(
            f"the pack {folder} needs at least {needed:,} bytes, and the disk has {free:,} free. "
            "Make room, give another path, or make the examples smaller."
        )
    batch_size = min(256, _BATCH_BYTES // max(*sizes, 1))
    if length:
        batch_size = min(batch_size, length // 64)  # enough batches to share among the workers
    new, old = _sibling(folder, "new"), _sibling(folder, "old")
    new.mkdir()
    try:
        writer = PackWriter(new)
        with (
            Loader(dataset, max(batch_size, 1), collate_fn=collate_columns, **options) as loader,
            _progress_bar(folder, length, progress) as show,
            _no_skip_warning(),
        ):
            for structure, batches in loader:
                writer.add(structure, batches)
                show(writer.length)
        skipped = [each.reason for each in loader.skipped]
        writer.finish({"source": source, "encoding": encoding_of(dataset), "skipped": skipped})
        if folder.exists():
            _check_replaceable(folder)
            folder.rename(old)
        new.rename(folder)
    finally:
        _recover(folder)


def _recover(folder: Path) -> None:
    """Remove the temporary folders. If packing stopped between its two renames, put the old pack back first."""
    new, old = _sibling(folder, "new"), _sibling(folder, "old")
    if old.exists() and not folder.exists():
        old.rename(folder)
    for each in (new, old):
        shutil.rmtree(each, ignore_errors=True)


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.treadle-{role}")


def _check_replaceable(folder: Path) -> set[str]:
    """Return the names in `folder`, and raise if any is not part of a pack, because replacing would delete it."""
    names = set(os.listdir(folder)) - {".DS_Store"} if folder.is_dir() else {folder.name}
    own = {MANIFEST, *read_manifest(folder)["files"]} if MANIFEST in names else set()
    if names - own:
        foreign = min(names - own)
        raise DataError(f"{folder} is in the way: {foreign} is no part of a pack. Move it, or give another path.")
    return names


def _why_stale(folder: Path, source: Any, on_error: str) -> str | None:
    """Return the reason to pack again, or None if the pack in `folder` is up to date."""
    try:
        Packed(folder)  # checks the files
        manifest = read_manifest(folder)
    except DataError:
        return "it is damaged"
    if manifest.get("skipped") and on_error != "skip":
        return "it lacks examples that were skipped"
    changed = [name for name in source if (manifest.get("source") or {}).get(name) != source[name]]
    return f"its source has changed ({', '.join(changed)})" if changed else None


def _sample_examples(dataset: Any, skip_errors: bool) -> list[list[Leaf]]:
    """Return a few flattened examples. They are read under two seeds, to refuse a dataset that is random."""

    def read(seed: int) -> list[list[Leaf]]:
        options: dict[str, Any] = {"collate_fn": lambda examples: flatten(examples[0])[1], "seed": seed}
        if not isinstance(dataset, IterableDataset):
            options["sampler"] = spread(len(dataset), _SAMPLE_COUNT)
        loader = Loader(dataset, on_error="skip" if skip_errors else "raise", **options)
        found: list[list[Leaf]] = []
        ignored = [DataError] if skip_errors else []  # too many skips among so few examples prove nothing
        with notes_to(lambda _: None), _no_skip_warning(), contextlib.suppress(*ignored):
            found += itertools.islice(loader, _SAMPLE_COUNT)
        return found

    if isinstance(dataset, IterableDataset) and not is_stream(dataset):
        return []  # it may be possible to read it only once
    samples = read(seed=0)
    if _digest(samples) != _digest(read(seed=1)):
        raise ConfigError(
            "this dataset gives other examples each time, and a pack would keep one draw for ever. Pack it without "
            "its random transforms, and give those to Packed(path, transform) or to the Loader's batch_transform."
        )
    return samples


@contextlib.contextmanager
def _no_skip_warning() -> Iterator[None]:
    """Silence the Loader's warning about skipped examples. `pack` gives its own, each time it returns the pack."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\[examples-skipped\]")
        yield


def _described(dataset: Any, samples: list[list[Leaf]]) -> dict[str, Any]:
    """Return hashes that change when the dataset does, as far as that shows without reading every example."""
    content = blake2b(repr(encoding_of(dataset)).encode(), digest_size=8)
    for part in _parts(dataset):
        for array in arrays_of(part) if isinstance(part, Arrays | TensorDataset) else [part]:
            content.update(b"%d" % _checksum(array))
        for path in files_of(part):
            with contextlib.suppress(OSError, ValueError):
                content.update(b"%d %d," % ((status := os.stat(path)).st_size, status.st_mtime_ns))
        if isinstance(mark := getattr(part, "_fingerprint", None), str):  # Hugging Face's
            content.update(mark.encode())
        elif callable(mark) and not isinstance(part, Arrays | Stream):  # their values and files are hashed above
            content.update(repr(mark()).encode())
    # Nothing shows whether a bare iterable has changed, so it never matches.
    examples = _digest(samples) if samples else os.urandom(8).hex()
    return fingerprint(dataset) | {"content": content.hexdigest(), "examples": examples}


def _parts(dataset: Any) -> list[Any]:
    """The datasets within one, and for a class of the user's also the arrays and datasets that it holds."""
    return [part for part in walk(dataset, _inner_data) if not wrapped_by(part)]


def _inner_data(dataset: Any) -> list[Any]:
    is_described = isinstance(dataset, torch.Tensor) or (
        hasattr(dataset, "_fingerprint") and not isinstance(dataset, Stream)
    )
    held = {} if is_described else getattr(dataset, "__dict__", {})
    return wrapped_by(dataset) or list(filter(_is_data, held.values()))


def _is_data(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0 and (
            value.layout == torch.strided if isinstance(value, torch.Tensor) else value.dtype.kind in "biufc"
        )
    if isinstance(value, list | tuple):
        return all(isinstance(each, str | bytes | int | float) for each in value)
    return isinstance(value, Dataset) or hasattr(value, "_fingerprint")


def _checksum(data: Any) -> int:
    """Return a CRC of all values in an array or a list, or 0 for anything else."""
    chunks: Iterable[Any] = data if isinstance(data, list | tuple) else ()
    if isinstance(data, torch.Tensor | np.ndarray):
        rows = max(_BATCH_BYTES * len(data) // max(data.nbytes, 1), 1)
        chunks = (data[first : first + rows] for first in range(0, len(data), rows))
    checksum = 0
    for chunk in chunks:
        for leaf in flatten(chunk)[1]:
            checksum = zlib.crc32(leaf.array.tobytes() + b",", checksum)
    return checksum


def _digest(samples: list[list[Leaf]]) -> str:
    digest = blake2b(digest_size=8)
    for leaf in itertools.chain.from_iterable(samples):
        digest.update(repr((leaf.name, leaf.kind, leaf.array.dtype.name, leaf.array.shape)).encode())
        digest.update(leaf.array.tobytes())
    return digest.hexdigest()


@contextlib.contextmanager
def _progress_bar(folder: Path, length: int | None, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count so far and redraws the bar. A drawing thread would make forking unsafe."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    due = time.monotonic() + 0.2
    name = progress.TextColumn("{task.description}", markup=False)
    columns = name, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=console, auto_refresh=False, disable=not enabled) as bar:
        task = bar.add_task(f"Packing {folder.name}", total=length)

        def show(count: int) -> None:
            nonlocal due
            bar.update(task, completed=count)
            if time.monotonic() >= due:
                if console.is_terminal:
                    bar.refresh()
                elif enabled:
                    total = f" of {length:,}" if length else ""
                    note(f"Packing {folder.name}: {count:,}{total} examples.")
                due = time.monotonic() + (0.2 if console.is_terminal else 15)

        yield show
