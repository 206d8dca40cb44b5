"""Finding the runs at or below a URL, for listings and reports."""

import dataclasses
import time
from collections.abc import Iterator

from treadle.core.errors import CheckpointError, ConfigError, note
from treadle.runs import media
from treadle.runs.store.client import Store, StoreError, patiently
from treadle.runs.store.layout import CHECKPOINTS, EVENTS, WRITERS
from treadle.runs.store.local_copy import recent_media
from treadle.runs.store.reader import StoreReader
from treadle.runs.store.url import Url
from treadle.runs.stored import StoredRun, read_run

_SILENT_SECONDS = 1800.0


@dataclasses.dataclass(frozen=True)
class RunInStore(StoredRun):
    """`path` has the files that were downloaded."""

    url: str = ""
    uploaded: float = 0.0

    @property
    def name(self) -> str:
        return self.url

    @property
    def status(self) -> str:
        """The recorded status, or "silent" if that is "running" but the run has uploaded nothing for a long time."""
        status = str(self.record.get("status"))
        return "silent" if status == "running" and time.time() > self.uploaded + _SILENT_SECONDS else status


def runs_below(url: Url, *, for_report: bool) -> list[StoredRun]:
    """`for_report` also downloads each run's log and its newest media."""
    runs = [run for store in _candidates(Store(url)) if (run := _read(store, for_report))]
    if not runs:
        raise ConfigError(f"there is no run in {url}. Give a run_dir, or a folder that has some.")
    return runs


def _candidates(store: Store) -> Iterator[Store]:
    folders = patiently(lambda: store.folders_in(""))
    if WRITERS in folders or CHECKPOINTS in folders:
        yield store
    if WRITERS in folders:  # otherwise "checkpoints" may be what the user calls a folder of runs
        folders = [name for name in folders if name not in (WRITERS, CHECKPOINTS, EVENTS, media.FOLDER)]
    for name in folders:
        if not name.startswith("."):
            yield from _candidates(store.below(name))


def _read(store: Store, for_report: bool) -> StoredRun | None:
    try:
        reader = StoreReader(store)
    except StoreError:
        raise
    except CheckpointError as error:  # which is no reason to withhold the other runs
        note(str(error))
        return None
    files = reader.manifest.files
    if (run := read_run(reader.path)) is None:
        if "run.json" in files and reader.steps():
            note(f"{store.url} is left out: its run.json is damaged. Continuing the run writes it again.")
        return None
    if for_report:
        for name in [*(name for name in files if name.endswith((".json", ".jsonl"))), *recent_media(files)]:
            reader.file(name)
    return RunInStore(run.path, run.record, url=str(store.url), uploaded=reader.manifest.time)
