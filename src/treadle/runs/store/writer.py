"""The directory of a `fit` whose run is kept in a store. It is a local one, which a thread uploads."""

import contextlib
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.core.errors import CheckpointError, ConfigError, note, warn
from treadle.runs.checkpoint import DamagedFile
from treadle.runs.directory import RunDirectory
from treadle.runs.files import writing
from treadle.runs.media import drop_media_after
from treadle.runs.retention import Retention
from treadle.runs.store.client import Store, StoreError, Unreachable, patiently
from treadle.runs.store.layout import (
    CHECKPOINTS,
    WRITERS,
    Manifest,
    Stored,
    checkpoint_name,
    claims,
    next_writer,
    read_manifest,
    step_of,
    steps_in,
)
from treadle.runs.store.listing import RunInStore
from treadle.runs.store.local_copy import LocalCopy, media_step, recent_media
from treadle.runs.store.mirror import OUTBOX, REMOVABLE, Mirror
from treadle.runs.store.uploader import PATIENCE_SECONDS, Uploader
from treadle.runs.store.url import Url
from treadle.runs.stored import StoredRun

# Training stops when the checkpoints that wait for upload are more than both of these.
_BACKLOG_BYTES, _BACKLOG_CHECKPOINTS = 20 * 10**9, 4
_QUIET_OUTAGE_SECONDS = 120.0  # a longer outage gets a warning
_QUIET_WAIT_SECONDS = 5.0  # a longer wait for the last upload gets a note


class StoreWriter(RunDirectory):
    """Only the rank that owns it talks to the store. It takes the run over in `begin`, so a refused resume does not."""

    def __init__(self, url: Url) -> None:
        super().__init__(url.local_copy)
        self._url, self._copy = url, LocalCopy(self.path)
        self._store: Store | None = None
        self._found = Manifest()  # what the store had when it was opened
        self._mirror: Mirror | None = None
        self._uploader: Uploader | None = None
        self._has_warned = False

    def __str__(self) -> str:
        return str(self._url)

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """A context in which the local copy is locked and up to date. It ends when the store has all of it."""
        self._store = store = _opened_to_write(self._url)
        with super().owned():
            self._update_copy(store)
            try:
                yield
            except Exception as error:
                try:
                    self._finish_uploads()
                except CheckpointError as second:  # the first failure is the one to report
                    if str(second) != str(error):
                        error.add_note(str(second))
                raise
            except SystemExit:  # as from a callback, or the program's own handler of a signal
                self._finish_uploads()
                raise
            else:
                self._finish_uploads()
            finally:
                if self._uploader is not None:
                    self._uploader.abandon()

    def steps(self) -> list[int]:
        if self._store is None:
            return []
        return sorted({*super().steps(), *steps_in(self._sent.files)})

    def outdated(self, retention: Retention) -> list[int]:
        return retention.to_delete(steps_in(self._sent.files))

    def begin(self, logged_step: int, record: Mapping[str, Any], parent_log: Path | None = None) -> None:
        assert self._store is not None
        drop_media_after(self.path, logged_step)  # before they can be uploaded
        for name in recent_media(_up_to(logged_step, self._found.files)):  # for the report
            self._copy.fetch(self._store, self._found, name)
        super().begin(logged_step, record, parent_log)
        self._mirror = self._take_over(self._store, logged_step)
        self._uploader = Uploader(self._mirror)

    def save(self, step: int, state: Mapping[str, Any], retention: Retention) -> None:
        assert self._mirror is not None
        with self._copy.lock:
            super().save(step, state, retention)
            self._mirror.retention = retention
            unsent = self._mirror.unsent_bytes()
            for older in {each for each, _ in self._copy.checkpoint_files() if each < step}:
                if not (older in unsent and older in retention.milestones):
                    self._copy.remove_checkpoint(older)
                    unsent.pop(older, None)
        self._wake()
        self._raise_if_failed()
        self._check_backlog(unsent)

    def log(self, record: Mapping[str, Any]) -> None:
        """Add a line to the log. As this is called often, and by the training thread, it also tells of trouble."""
        super().log(record)
        self._raise_if_failed()
        if self._uploader and self._uploader.outage_seconds > _QUIET_OUTAGE_SECONDS and not self._has_warned:
            self._has_warned = True
            warn("store-outage", f"{self._uploader.outage} Training goes on in {self.path}, and uploads keep trying.")

    def update_record(self, changes: Mapping[str, Any]) -> None:
        super().update_record(changes)
        self._wake()

    @property
    def _sent(self) -> Manifest:
        return self._found if self._mirror is None else self._mirror.sent

    def _as_stored(self) -> StoredRun:
        return RunInStore(self.path, self.record, url=str(self), uploaded=time.time())

    def _read(self, step: int) -> dict[str, Any]:
        assert self._store is not None
        name = checkpoint_name(step)
        if name in self._sent.files and (self.path / name).is_file():
            with contextlib.suppress(DamagedFile):
                return super()._read(step)
            self._copy.remove_checkpoint(step)  # the store's may be intact
        if not self._copy.fetch_checkpoint(self._store, self._sent, step):
            (self.path / CHECKPOINTS).mkdir(exist_ok=True)
            (self.path / name).touch()  # so that it is reported and set aside as any damaged checkpoint is
        return super()._read(step)

    def _update_copy(self, store: Store) -> None:
        """Download what resuming needs. A copy that is ahead of the store is kept."""
        self._found = patiently(lambda: read_manifest(store))
        current = [str(writer) for writer in patiently(lambda: claims(store)) if writer >= self._found.writer]
        is_ahead = self._copy.writer in current and (self.path / "metrics.jsonl").is_file()
        shutil.rmtree(self.path / OUTBOX, ignore_errors=True)
        if not is_ahead:
            self._discard_copy()
            self._fetch_newest_checkpoint(store)
        names = [name for name in self._found.files if "/" not in name and not (is_ahead and name in REMOVABLE)]
        for name in sorted(names, key=lambda name: name.endswith(".pt")):
            self._copy.fetch(store, self._found, name)

    def _fetch_newest_checkpoint(self, store: Store) -> None:
        """An older writer that is still alive may replace it during the download."""
        while (steps := steps_in(self._found.files)) and not self._copy.fetch_checkpoint(store, self._found, steps[-1]):
            before, self._found = self._found, patiently(lambda: read_manifest(store))
            if self._found == before:  # it is lost, which `_read` reports
                return

    def _discard_copy(self) -> None:
        """Empty a copy that the store has left behind. If it has work that was never uploaded, that is set aside."""
        stamps, stored = self._copy.stamps(), self._found.files
        newest = checkpoint_name(max(steps_in(stamps), default=0))
        is_unique = newest in stamps and (newest not in stored or stored[newest].stamp != stamps[newest])
        with writing(self.path):
            if is_unique and self._copy.writer:
                aside = self.path.with_name(f"{self.path.name}.replaced")
                shutil.rmtree(aside, ignore_errors=True)
                for name in stamps:
                    (aside / name).parent.mkdir(parents=True, exist_ok=True)
                    (self.path / name).replace(aside / name)
                note(f"{self} has changed since this machine wrote to it. Its old copy is now in {aside}.")
            self._empty_copy()

    def _empty_copy(self) -> None:
        self._copy.mark("")
        for name in self._copy.names():
            with contextlib.suppress(OSError):  # Windows refuses while a file is open
                (self.path / name).unlink()
        for folder in (CHECKPOINTS, OUTBOX):
            shutil.rmtree(self.path / folder, ignore_errors=True)

    def _take_over(self, store: Store, step: int) -> Mirror:
        writer = patiently(lambda: next_writer(store))
        patiently(lambda: store.write(writer.claim, b"{}"))
        self._copy.mark(str(writer))
        # An older writer may have gone on since the store was opened. From here on, it deletes nothing that this lists.
        now = patiently(lambda: read_manifest(store))
        present = {stored.key for stored in now.files.values()}
        files = {name: stored for name, stored in self._found.files.items() if stored.key in present}
        added = set(steps_in(now.files)) - set(steps_in(self._found.files))
        return Mirror(store, self._copy, Manifest(writer, 0, _up_to(step, files)), max(added, default=0))

    def _finish_uploads(self) -> None:
        if self._uploader is None:  # the resume was refused
            if not self._copy.writer:
                self._empty_copy()
            return
        if not self._uploader.finish(_QUIET_WAIT_SECONDS):
            note(f"Waiting for the upload to {self}. The run is saved in {self.path}; press Ctrl-C twice to leave.")
            self._uploader.finish()
        self._raise_if_failed()
        self._empty_copy()

    def _wake(self) -> None:
        if self._uploader is not None:
            self._uploader.wake()

    def _raise_if_failed(self) -> None:
        failure = None if self._uploader is None else self._uploader.failure
        if isinstance(failure, StoreError):
            raise CheckpointError(
                f"{failure} Uploads were tried for {PATIENCE_SECONDS / 60:.0f} minutes. The run is saved in "
                f"{self.path}. Run it again on this machine, and it continues from there and uploads the rest."
            )
        if failure is not None:
            raise failure

    def _check_backlog(self, unsent: Mapping[int, int]) -> None:
        if len(unsent) > _BACKLOG_CHECKPOINTS and sum(unsent.values()) > _BACKLOG_BYTES:
            raise CheckpointError(
                f"{len(unsent)} checkpoints, of {sum(unsent.values()) / 1e9:.0f} GB, are waiting in {self.path} for "
                f"upload to {self}, so training has saved and stopped. Run it again to continue. If the store is only "
                "slow, raise keep_every."
            )


def _opened_to_write(url: Url) -> Store:
    """Returns the store, once it has shown that it lets this user write and delete."""
    probe = f"{WRITERS}/probe-{secrets.token_hex(4)}"
    try:
        store = Store(url)
        patiently(lambda: store.write(probe, b"{}"))
        patiently(lambda: store.delete(probe))
    except Unreachable:
        raise
    except StoreError as error:
        raise ConfigError(f"run_dir: {error}") from None
    return store


def _up_to(step: int, files: Mapping[str, Stored]) -> dict[str, Stored]:
    """Returns the files of a run that continues from `step`. Any later checkpoint was passed over as damaged."""
    kept = {}
    for name, stored in files.items():
        if (saved := step_of(name)) is not None and saved > step:
            kept[f"{name}.damaged" if name.count("/") == 1 else name.replace(".shards", ".damaged-shards")] = stored
        elif (logged := media_step(name)) is None or logged <= step:
            kept[name] = stored
    return kept
