"""Making the store equal to the local copy, in rounds. A round uploads files, and then a manifest that lists them."""

import contextlib
import dataclasses
import shutil
import time
from collections import Counter
from pathlib import Path

from treadle.core.errors import CheckpointError
from treadle.runs.directory import FINAL
from treadle.runs.files import writing
from treadle.runs.retention import Retention
from treadle.runs.store.client import Store, StoreError
from treadle.runs.store.layout import (
    WRITERS,
    Manifest,
    Stored,
    checkpoint_name,
    claims,
    run_keys,
    step_of,
    steps_in,
    writer_of,
)
from treadle.runs.store.local_copy import LocalCopy

OUTBOX = ".outbox"
REMOVABLE = ("best.pt", FINAL)  # a run deletes these. Any other file that the local copy lacks stays in the store

_LOG = "metrics.jsonl"
_ROUND_BYTES = 2**28  # a round takes no further checkpoint beyond this
_GRACE_SECONDS = 60.0  # how long an object outlives its last manifest, for those who are reading it


class Mirror:
    """One writer's uploads.

    Checkpoints go oldest first. So the store has every milestone before its newest checkpoint, and a run that continues
    from there makes the rest again.

    Attributes:
        sent: What the store has of this run.
        retention: Which checkpoints the store keeps. Until the first save that is all of them.
    """

    def __init__(self, store: Store, copy: LocalCopy, sent: Manifest, first_step: int = 0) -> None:
        """`first_step` is one that the run must reach before it replaces what the store has."""
        self.sent = sent
        self.retention: Retention | None = None
        self._store, self._copy, self._first_step = store, copy, first_step
        self._outbox = copy.path / OUTBOX / str(sent.writer)
        self._number = sent.number
        self._uploaded: dict[str, Stored] = {}  # by rounds that failed before their manifest
        self._unused: set[str] = set()
        self._swept_at = time.monotonic()

    def unsent_bytes(self) -> dict[int, int]:
        """Returns the size of each checkpoint that the store lacks, by its step."""
        sizes = Counter[int]()
        for step, path in self._copy.checkpoint_files():
            with contextlib.suppress(FileNotFoundError):  # the ranks may be writing the next one's shards
                sizes[step] += path.stat().st_size
        whole = [step for step in sorted(sizes) if (self._copy.path / checkpoint_name(step)).is_file()]
        return {step: sizes[step] for step in whole if not self._is_sent(checkpoint_name(step))}

    def send(self, *, is_last: bool) -> bool:
        """Make one round. Returns False if there are checkpoints left for another."""
        self._check_owner()
        try:
            with writing(self._outbox):
                stamps, frozen, is_all = self._freeze()
            ends_with_own_save = is_last and self.retention is not None
            if max(steps_in(stamps), default=0) < self._first_step and not ends_with_own_save:
                return True
            self._commit(stamps, frozen, is_all)
        finally:
            shutil.rmtree(self._outbox, ignore_errors=True)
        with contextlib.suppress(StoreError):  # the run is safe, and a later sweep finds what this one leaves
            if is_last and is_all:
                self._sweep(at_once=True)
            elif time.monotonic() >= self._swept_at + _GRACE_SECONDS:
                self._sweep(at_once=False)
        return is_all

    def _freeze(self) -> tuple[dict[str, str], dict[str, Path], bool]:
        """Returns all files' stamps, the files of this round, and whether those are all that the store lacks."""
        with self._copy.lock:
            stamps = self._copy.stamps()
            unsent = self.unsent_bytes()
            steps = _first_few(unsent)
            is_all = len(steps) == len(unsent)
            changed = [name for name, stamp in stamps.items() if not self._is_sent(name, stamp)]
            checkpoints = [name for name in changed if step_of(name) in steps]
            frozen = self._copy.freeze(checkpoints, self._outbox)
            others = [name for name in changed if step_of(name) is None]
            if is_all:  # best.pt, run.json and the like describe the newest checkpoint, and wait for it
                frozen |= self._copy.freeze((name for name in others if not _only_grows(name)), self._outbox)
        frozen |= self._copy.freeze(filter(_only_grows, others), self._outbox)
        if checkpoints - frozen.keys() or not (self._copy.path / _LOG).is_file():
            raise CheckpointError(f"{self._copy.path}, the local copy of {self._store.url}, has been deleted.")
        return stamps, frozen, is_all

    def _commit(self, stamps: dict[str, str], frozen: dict[str, Path], is_all: bool) -> None:
        self._number += 1  # also after a failure, since an upload that seemed to fail may yet arrive
        manifest = Manifest(self.sent.writer, self._number)
        for name in sorted(frozen, key=lambda name: (name.endswith(".pt"), name)):  # shards before their checkpoint
            if name not in self._uploaded or self._uploaded[name].stamp != stamps[name]:
                self._store.upload(frozen[name], manifest.key_for(name))
                self._uploaded[name] = Stored(manifest.key_for(name), stamps[name])
        replaced = steps_in(frozen)
        removed = [name for name in REMOVABLE if is_all and name not in stamps]
        files = {n: each for n, each in self.sent.files.items() if n not in removed and step_of(n) not in replaced}
        files |= {name: self._uploaded[name] for name in frozen}
        pruned = set(self.retention.to_delete(steps_in(files)) if self.retention else ())
        files = {name: each for name, each in files.items() if step_of(name) not in pruned}
        manifest = dataclasses.replace(manifest, files=files, time=time.time())
        self._check_owner()
        manifest.write_to(self._store)
        self.sent = manifest
        self._uploaded.clear()

    def _sweep(self, *, at_once: bool) -> None:
        """Delete what this writer and earlier ones have uploaded, and the run no longer has."""
        # A writer that claims the run after this check reads the present manifest, and so needs none of these.
        self._check_owner()
        used = {self.sent.key, self.sent.writer.claim, *(each.key for each in self.sent.files.values())}
        keys = [*run_keys(self._store), *self._store.files_in(WRITERS)]
        unused = {key for key in keys if (writer := writer_of(key)) and writer <= self.sent.writer} - used
        due = unused if at_once else unused & self._unused
        for key in sorted(due, key=lambda key: (not key.endswith(".pt"), key)):  # shards after their checkpoint
            self._store.delete(key)
        self._unused, self._swept_at = unused - due, time.monotonic()

    def _check_owner(self) -> None:
        writers = claims(self._store)
        if max(writers, default=self.sent.writer) > self.sent.writer:
            raise CheckpointError(
                f"{self._store.url} has been taken over by a newer call of fit, so this one has stopped. If both are "
                "meant to train, give each its own run_dir."
            )
        if self.sent.writer not in writers:
            raise CheckpointError(f"{self._store.url} has been deleted, so this call of fit has stopped.")

    def _is_sent(self, name: str, stamp: str | None = None) -> bool:
        stored = self.sent.files.get(name)
        return stored is not None and stored.stamp == (stamp or self._copy.stamp(name))


def _only_grows(name: str) -> bool:
    """The log, media and TensorBoard's events. A copy that is later than a checkpoint has all that goes with it."""
    return name == _LOG or "/" in name


def _first_few(sizes: dict[int, int]) -> set[int]:
    """Returns the oldest step, and as many more as fit in a round."""
    steps, total = set[int](), 0
    for step, size in sizes.items():
        total += size
        if steps and total > _ROUND_BYTES:
            break
        steps.add(step)
    return steps
