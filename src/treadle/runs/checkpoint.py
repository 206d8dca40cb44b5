"""Checkpoint files: ordinary torch files with a checksum, because `torch.load` does not notice a flipped bit.

A torch file is a zip archive. The checksum is the archive's comment, which other readers ignore:
`treadle-crc32:` and eight hex digits, the CRC-32 of every byte before it.
"""

import os
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from treadle.core.errors import CheckpointError
from treadle.runs.files import replacing
from treadle.runs.portable import portable

FORMAT = 1  # unless a state has another: 2 lacks the frozen weights, and 3 has its shards in a folder
NEWEST_FORMAT = 3

_PREFIX = b"treadle-crc32:"
_COMMENT_SIZE = len(_PREFIX) + 8
_ZIP_END, _ZIP_END_SIZE = b"PK\x05\x06", 22  # an archive's last record, which ends in the comment's length


class DamagedFile(CheckpointError):
    """A checkpoint's content is not what was written."""


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    """Write `state` atomically, with the format number and a checksum."""
    state = portable({"format": FORMAT, **state})
    with replacing(path) as file:
        torch.save(state, file)
        file.seek(-2, os.SEEK_END)
        file.write(struct.pack("<H", _COMMENT_SIZE))
        file.write(_checksum_comment(file, file.tell()))
        file.flush()
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
            raise CheckpointError(
                f"cannot save {path}: torch.load(weights_only=True) would refuse {', '.join(unsafe)}. "
                "Keep such objects out of state_dicts and off the attributes of tensors."
            )


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify a checkpoint and load it on the CPU."""
    try:
        with path.open("rb") as file:
            _verify(file, path)
            file.seek(0)
            state = torch.load(file, map_location="cpu", weights_only=True)
    except DamagedFile:
        raise
    except Exception as error:  # such as a network or permission error: the file may be intact, so do not skip it
        raise CheckpointError(f"cannot read {path}: {error!r}. Fix that and run again.") from error
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise DamagedFile(f"{path} is not a Treadle checkpoint")
    if state["format"] > NEWEST_FORMAT:
        raise CheckpointError(
            f"{path} has format {state['format']}, and this version of Treadle reads up to format "
            f"{NEWEST_FORMAT}. Upgrade Treadle."
        )
    return state


def has_checksum(path: Path) -> bool:
    """Returns True if the file ends in Treadle's checksum comment, so that Treadle wrote it."""
    try:
        with path.open("rb") as file:
            file.seek(-_COMMENT_SIZE, os.SEEK_END)
            return file.read().startswith(_PREFIX)
    except OSError:
        return False


def _verify(file: BinaryIO, path: Path) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _COMMENT_SIZE))
    tail = file.read()
    if tail.startswith(_PREFIX):
        is_intact = tail == _checksum_comment(file, size - _COMMENT_SIZE)
    elif tail[-_ZIP_END_SIZE:].startswith(_ZIP_END) and tail.endswith(b"\0\0"):
        is_intact = _zip_is_intact(file)  # the user edited it, and saved it with torch.save
    else:
        raise DamagedFile(f"{path} is damaged: {'its end is missing' if size else 'it is empty'}")
    if not is_intact:
        raise DamagedFile(f"{path} is damaged: its checksum does not match")


def _zip_is_intact(file: BinaryIO) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # damaged bytes can make it raise nearly anything
        return False


def _checksum_comment(file: BinaryIO, size: int) -> bytes:
    """Returns the comment for the first `size` bytes, and leaves the file's position after them."""
    file.seek(0)
    checksum = 0
    while chunk := file.read(min(1 << 20, size - file.tell())):
        checksum = zlib.crc32(chunk, checksum)
    return _PREFIX + b"%08x" % checksum
