"""A run's objects in a store. None is ever overwritten, so an upload that arrives late can spoil nothing.

writers/w2-5c1e07aa                               a writer's claim. The highest owns the run
writers/w2-5c1e07aa-31.json                       a manifest. The highest says which objects are the run's files
checkpoints/step-00000800.w2-5c1e07aa-29.pt       a file, tagged with the upload that sent it
"""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from treadle.core.errors import CheckpointError
from treadle.runs import media
from treadle.runs.store.client import Store

FORMAT = 1
WRITERS, CHECKPOINTS, EVENTS = "writers", "checkpoints", "tensorboard"

_WRITER = r"w(\d+)-([0-9a-f]{8})"
_CLAIM = re.compile(rf"{WRITERS}/{_WRITER}")
_MANIFEST = re.compile(rf"{WRITERS}/{_WRITER}-(\d+)\.json")
_TAGGED = re.compile(rf".*[./]{_WRITER}(-\d+)?(\.[^./]*)?")
_OF_A_STEP = re.compile(rf"{CHECKPOINTS}/step-(\d{{8,}})\.(pt|shards[^/]*/.+)")
_CHECKPOINT_KEY = re.compile(rf"{CHECKPOINTS}/step-\d{{8,}}\.([^/]*|[^/]*shards[^/]*/.+)")  # tagged or damaged too
_SAFE_NAME = re.compile(r"(?!(.*/)?\.\.(/|$))[^/\\:][^\\:]*")  # it stays inside the folder that it is downloaded to


class Writer(NamedTuple):
    """One call of `fit`. A later one has a higher number, and the token decides between two that start together."""

    number: int
    token: str

    def __str__(self) -> str:
        return f"w{self.number}-{self.token}"

    @property
    def claim(self) -> str:
        return f"{WRITERS}/{self}"


NOBODY = Writer(0, "")


class Stored(NamedTuple):
    key: str
    stamp: str  # which changes with the file's content


@dataclass(frozen=True)
class Manifest:
    """The files that a run had at one moment, by their names in a run directory."""

    writer: Writer = NOBODY
    number: int = 0
    files: dict[str, Stored] = field(default_factory=dict)
    time: float = 0.0  # when it was written, in seconds since 1970

    @property
    def key(self) -> str:
        return f"{self.writer.claim}-{self.number}.json"

    def key_for(self, name: str) -> str:
        """Returns the key for a file that is uploaded with this manifest."""
        path = PurePosixPath(name)
        if path.parts[0] == EVENTS:  # TensorBoard finds them by their names, which already differ between writers
            return name
        return str(path.with_name(f"{path.stem}.{self.writer}-{self.number}{path.suffix}"))

    def write_to(self, store: Store) -> None:
        files = {name: stored._asdict() for name, stored in sorted(self.files.items())}
        store.write(self.key, json.dumps({"format": FORMAT, "time": self.time, "files": files}).encode())


def step_of(name: str) -> int | None:
    """Returns the step of a checkpoint's file or shard, and None for any other file."""
    return int(match[1]) if (match := _OF_A_STEP.fullmatch(name)) else None


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}.pt"


def steps_in(names: Iterable[str]) -> list[int]:
    return sorted(step for name in names if (step := step_of(name)) is not None and name == checkpoint_name(step))


def claims(store: Store) -> list[Writer]:
    return [Writer(int(match[1]), match[2]) for match in map(_CLAIM.fullmatch, store.files_in(WRITERS)) if match]


def next_writer(store: Store) -> Writer:
    earlier = [writer.number for writer in map(writer_of, store.files_in(WRITERS)) if writer]
    return Writer(max(earlier, default=0) + 1, secrets.token_hex(4))


def writer_of(key: str) -> Writer | None:
    """Returns the writer that made an object, or None if none did."""
    return Writer(int(match[1]), match[2]) if (match := _TAGGED.fullmatch(key)) else None


def run_keys(store: Store) -> list[str]:
    """Returns the keys that may be this run's. Other folders may hold other runs."""
    checkpoints = [key for key in store.files_below(CHECKPOINTS) if _CHECKPOINT_KEY.fullmatch(key)]
    return [*store.files_in(""), *checkpoints, *store.files_in(media.FOLDER)]


def read_manifest(store: Store) -> Manifest:
    """Returns the run that is in the store now. It has no files if there is none."""
    keys = store.files_in(WRITERS)
    found = [(Writer(int(m[1]), m[2]), int(m[3])) for m in map(_MANIFEST.fullmatch, keys) if m]
    for writer, number in sorted(found, reverse=True):
        content = store.read(Manifest(writer, number).key)
        if content is None and store.files_in(WRITERS) != keys:  # its writer has just replaced it
            return read_manifest(store)
        if manifest := _parsed(store, writer, number, content or b""):  # not every store writes atomically
            return manifest
    others = run_keys(store)
    was_cut_short = not found and any(map(_CLAIM.fullmatch, keys))  # a writer ended before its first manifest
    if not was_cut_short and any(key.startswith(CHECKPOINTS) and writer_of(key) for key in others):
        raise CheckpointError(
            f"{store.url} has checkpoints, but the list of its files in {WRITERS}/ is missing or damaged. Restore it, "
            "or download a checkpoint as checkpoints/step-NNNNNNNN.pt of a folder, and continue from there."
        )
    return _as_copied(key for key in others if not writer_of(key))


def _as_copied(keys: Iterable[str]) -> Manifest:
    """Returns the manifest of a run directory that was copied to the store as it was."""
    files = {key: Stored(key, "") for key in keys if _SAFE_NAME.fullmatch(key) and not key.startswith(".")}
    return Manifest(files=files if "run.json" in files or steps_in(files) else {})


def _parsed(store: Store, writer: Writer, number: int, content: bytes) -> Manifest | None:
    try:
        record = json.loads(content)
        if record["format"] > FORMAT:
            raise CheckpointError(f"{store.url} was written by a newer version of Treadle. Upgrade Treadle.")
        files = {name: Stored(**stored) for name, stored in record["files"].items()}
        is_safe = all(_SAFE_NAME.fullmatch(name) and _SAFE_NAME.fullmatch(each.key) for name, each in files.items())
        return Manifest(writer, number, files, float(record["time"])) if is_safe else None
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
