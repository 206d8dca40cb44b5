"""The folders of shards: their names, their checksums, and deleting those that no checkpoint names.

Every save has a new folder, so saving a step again leaves its earlier checkpoint whole until the new one replaces it.
"""

import contextlib
import re
import shutil
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError
from treadle.runs.checkpoint import DamagedFile, read_checkpoint

_FOLDER_NAME = re.compile(r"step-\d{8,}\.shards-[0-9a-f]{8}")
_FILE_NAME = re.compile(r"\.?\w[\w.-]*")


def new_folder_name(step: int) -> str:
    return f"step-{step:08d}.shards-{uuid.uuid4().hex[:8]}"


def folders_of(checkpoint: Path) -> list[Path]:
    """Returns the folders of a checkpoint's step. There may be several while, or after a kill while, it is saved."""
    return _folders_in(checkpoint.parent, checkpoint.stem)


def remove_folders(checkpoint: Path, state: Mapping[str, Any] | None = None) -> None:
    """Delete the folders of a checkpoint's step, other than the one that its `state` names."""
    named = ((state or {}).get("shards") or {}).get("folder")
    for folder in folders_of(checkpoint):
        if folder.name != named:
            shutil.rmtree(folder, ignore_errors=True)


def remove_unnamed(checkpoints: Path) -> None:
    """Delete the folders that a failed or killed save has left."""
    for checkpoint in {folder.with_suffix(".pt") for folder in _folders_in(checkpoints, "step-*")}:
        if not checkpoint.exists():
            remove_folders(checkpoint)
        elif len(folders_of(checkpoint)) > 1:
            with contextlib.suppress(CheckpointError):
                remove_folders(checkpoint, read_checkpoint(checkpoint))


def set_aside(checkpoint: Path) -> None:
    """Rename a damaged checkpoint and its folders, so that they are neither counted nor deleted."""
    checkpoint.replace(checkpoint.with_name(f"{checkpoint.name}.damaged"))
    for folder in folders_of(checkpoint):
        target = folder.with_name(folder.name.replace(".shards", ".damaged-shards"))
        shutil.rmtree(target, ignore_errors=True)
        folder.rename(target)


def checksum_of(path: Path) -> str:
    """The CRC-32 of a file, as eight hex digits."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def verified_folder(checkpoint: Path, name: str, checksums: Mapping[str, str]) -> Path:
    """Returns the folder that a checkpoint names, if each of its files is as it was written."""
    if not (_FOLDER_NAME.fullmatch(name) and all(map(_FILE_NAME.fullmatch, checksums))):
        raise DamagedFile(f"{checkpoint} is damaged: it names files that are not shards")
    folder = checkpoint.with_name(name)
    for file, expected in checksums.items():
        try:
            found = checksum_of(folder / file)
        except FileNotFoundError:
            raise DamagedFile(f"{checkpoint} is damaged: {name}/{file} is missing") from None
        except OSError as error:  # the file may be intact, so do not skip it
            raise CheckpointError(f"cannot read {folder / file}: {error!r}. Fix that and run again.") from error
        if found != expected:
            raise DamagedFile(f"{checkpoint} is damaged: the checksum of {name}/{file} does not match")
    return folder


def _folders_in(checkpoints: Path, stem: str) -> list[Path]:
    return [path for path in checkpoints.glob(f"{stem}.shards-*") if _FOLDER_NAME.fullmatch(path.name)]
