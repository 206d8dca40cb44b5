"""Atomic writes: a crash leaves the old file or the new one, never a partial one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from treadle.core.errors import CheckpointError

_TEMPORARY_SUFFIX = ".treadle-tmp"


@contextlib.contextmanager
def replacing(path: Path, *, durably: bool = True) -> Iterator[BinaryIO]:
    """Yields a temporary file, which is renamed to `path` unless the block raises. `durably` adds an fsync."""
    temporary = path.with_name(f".{path.name}{_TEMPORARY_SUFFIX}")
    try:
        with writing(path):
            with temporary.open("w+b") as file:
                yield file
                file.flush()
                if durably:
                    os.fsync(file.fileno())
            temporary.replace(path)
            if durably:
                sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write into an error with the path and the cause."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):  # torch.save wraps it in a RuntimeError
            cause = cause.__context__
        raise CheckpointError(
            f"cannot write {path}: {cause.strerror or cause if cause else error}. Earlier checkpoints are "
            "untouched. Make room or fix the folder's permissions, then run again to continue."
        ) from error


def remove_unfinished(folder: Path) -> None:
    """Delete the temporary files that a killed process left."""
    for path in folder.glob(f".*{_TEMPORARY_SUFFIX}"):
        path.unlink()


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows, and some network file systems, do not support this."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
