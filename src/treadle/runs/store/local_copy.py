"""This machine's copy of a run that is kept in a store."""

import contextlib
import os
import shutil
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from treadle.runs import media
from treadle.runs.files import replacing, writing
from treadle.runs.store.client import Store, patiently
from treadle.runs.store.layout import CHECKPOINTS, EVENTS, Manifest, checkpoint_name, read_manifest, step_of

_TAIL_BYTES = 2**16  # enough to tell a change: a checkpoint ends in its checksum, and a log grows at its end
_MEDIA_PER_NAME = 4  # as many as a report shows


class LocalCopy:
    """A run directory's files, by their names in a manifest.

    Attributes:
        lock: Held while checkpoints are written or deleted, and while they are chosen for upload.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.Lock()

    def names(self) -> list[str]:
        """Returns the files that belong in the store."""
        patterns = ("*", f"{CHECKPOINTS}/*", f"{CHECKPOINTS}/*/**/*", f"{media.FOLDER}/*", f"{EVENTS}/*")
        paths = (path for pattern in patterns for path in self.path.glob(pattern) if path.is_file())
        names = (path.relative_to(self.path).as_posix() for path in paths)
        return [name for name in names if step_of(name) is not None or _is_plain(name)]

    def stamps(self) -> dict[str, str]:
        """Returns a value for each file, which changes with its content. A shard has that of its checkpoint."""
        stamps = {}
        for name in self.names():
            with contextlib.suppress(FileNotFoundError):
                stamps[name] = self.stamp(name)
        return stamps

    def stamp(self, name: str) -> str:
        step = step_of(name)
        path = self.path / (name if step is None else checkpoint_name(step))
        status = path.stat()
        if name.startswith((f"{media.FOLDER}/", f"{EVENTS}/")):  # too many, or too large, to read each time
            return f"{status.st_size}-{status.st_mtime_ns}"
        with path.open("rb") as file:
            if path.suffix in (".pt", ".jsonl"):
                file.seek(max(0, status.st_size - _TAIL_BYTES))
            return f"{status.st_size}-{zlib.crc32(file.read()):08x}"

    def checkpoint_files(self) -> Iterator[tuple[int, Path]]:
        """Yields each file and shard of the checkpoints, with its step."""
        for path in list((self.path / CHECKPOINTS).rglob("*")):
            if (step := step_of(path.relative_to(self.path).as_posix())) is not None and path.is_file():
                yield step, path

    def freeze(self, names: Iterable[str], folder: Path) -> dict[str, Path]:
        """Put files in `folder` as they are now, whatever the run does to them afterwards. Returns their paths."""
        frozen = {}
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            is_weights = name.endswith(".pt") or step_of(name) is not None  # which are replaced, but never changed
            with contextlib.suppress(FileNotFoundError):
                (_link if is_weights else shutil.copyfile)(self.path / name, folder / name)
                frozen[name] = folder / name
        return frozen

    def remove_checkpoint(self, step: int) -> None:
        path = self.path / checkpoint_name(step)
        with contextlib.suppress(OSError):  # Windows refuses while another program has it open
            path.unlink(missing_ok=True)
            for shards in path.parent.glob(f"{path.stem}.shards*"):
                shutil.rmtree(shards)

    def fetch(self, store: Store, manifest: Manifest, name: str) -> bool:
        """Download a file, unless it is here. Returns False if the store does not have it."""
        path = self.path / name
        if path.is_file():
            return True
        partial = path.with_name(f".{path.name}.treadle-tmp")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            while stored := manifest.files.get(name):
                if patiently(lambda: store.download(stored.key, partial)):
                    partial.replace(path)
                    return True
                manifest = patiently(lambda: read_manifest(store))  # a run that is training replaces its files
                if manifest.files.get(name) == stored:
                    break
        return False

    def fetch_checkpoint(self, store: Store, manifest: Manifest, step: int) -> bool:
        """Download a checkpoint after its shards, so that one which is here is whole."""
        name = checkpoint_name(step)
        shards = [each for each in manifest.files if step_of(each) == step and each != name]
        return (self.path / name).is_file() or all(self.fetch(store, manifest, each) for each in [*shards, name])

    @property
    def writer(self) -> str:
        """The writer whose run this is a copy of, or "" if there is none."""
        with contextlib.suppress(OSError):
            return (self.path / ".writer").read_text(errors="replace")
        return ""

    def mark(self, writer: str) -> None:
        with replacing(self.path / ".writer") as file:
            file.write(writer.encode())


def recent_media(names: Iterable[str]) -> list[str]:
    """Returns the newest few texts and pictures under each name that was logged."""
    by_name = defaultdict[str, list[str]](list)
    for _, name in sorted(((step, name) for name in names if (step := media_step(name)) is not None), reverse=True):
        by_name[name.partition("-")[2]].append(name)
    return [name for files in by_name.values() for name in files[:_MEDIA_PER_NAME]]


def media_step(name: str) -> int | None:
    digits = name.removeprefix(f"{media.FOLDER}/").partition("-")[0]
    return int(digits) if name.startswith(f"{media.FOLDER}/") and digits.isdecimal() else None


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copyfile(source, target)


def _is_plain(name: str) -> bool:
    is_hidden = name.rpartition("/")[2].startswith(".")
    return not (is_hidden or name.startswith(f"{CHECKPOINTS}/") or ":" in name or "\\" in name)
