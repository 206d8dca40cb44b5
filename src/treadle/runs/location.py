"""Where a run is kept. Everything that reads or writes a run by its `run_dir` starts here."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.core.errors import ConfigError
from treadle.runs.directory import RunDirectory
from treadle.runs.store.client import Store
from treadle.runs.store.listing import runs_below
from treadle.runs.store.reader import StoreReader
from treadle.runs.store.url import Url, is_url
from treadle.runs.store.writer import StoreWriter
from treadle.runs.stored import StoredRun, find_runs, read_run

_LOCAL_URL = re.compile(r"(file|local)://(localhost(?=/))?(/(?=[A-Za-z]:))?")
_URL_AS_PATH = re.compile(r"(s3a?|gs|gcs|az|abfss?|oss|hdfs|hf|s?ftp|ssh|memory|https?):([/\\]|$)")


@dataclass(frozen=True)
class RunLocation:
    """A run's place. As text, it is the name to use in messages and records.

    Attributes:
        path: The folder on this machine that has the run's files.
    """

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def to_write(self) -> RunDirectory:
        """The directory, for a `fit`."""
        return RunDirectory(self.path.absolute())

    def to_read(self) -> RunDirectory:
        """The directory of a run that exists. Reading it changes nothing, and may overlap with its training."""
        directory = self._reader()
        if not (directory.steps() or read_run(directory.path) or directory.file("best.pt")):
            raise ConfigError(f"{self} is not a run's directory. Give the run_dir of a fit.")
        return directory

    def runs(self, *, for_report: bool = False) -> list[StoredRun]:
        """The runs that are here, or in any folder below."""
        return find_runs([self.path])

    def output(self, name: str) -> Path:
        """The default place for a file that is made from the run, such as its exported weights."""
        return self.path / name

    def without_credentials(self, config: Any) -> Any:
        """Returns a config, which may repeat the `run_dir`, as it may be recorded."""
        return config

    def _reader(self) -> RunDirectory:
        return RunDirectory(self.path)


@dataclass(frozen=True)
class StoreLocation(RunLocation):
    """A run at a URL. `path` is the local copy, which has the run's files only while this machine trains it."""

    url: Url

    def __str__(self) -> str:
        return str(self.url)

    def to_write(self) -> RunDirectory:
        return StoreWriter(self.url)

    def runs(self, *, for_report: bool = False) -> list[StoredRun]:
        return runs_below(self.url, for_report=for_report)

    def output(self, name: str) -> Path:
        return Path(name)

    def without_credentials(self, config: Any) -> Any:
        return self.url.removed_from(config)

    def _reader(self) -> RunDirectory:
        return StoreReader(Store(self.url))


def location_of(run_dir: str | os.PathLike[str]) -> RunLocation:
    if not isinstance(run_dir, str | os.PathLike) or run_dir == "":
        raise ConfigError(f'run_dir must be a folder, as in "runs/first", a URL or None, but is {run_dir!r}.')
    text = str(run_dir) if is_url(str(run_dir)) else os.fsdecode(run_dir)  # universal_pathlib's paths print as URLs
    if local := _LOCAL_URL.match(text):
        return RunLocation(Path(text[local.end() :]).expanduser())
    if is_url(text):
        url = Url(text)
        return StoreLocation(url.local_copy, url)
    if mangled := _URL_AS_PATH.match(text):
        raise ConfigError(
            f"a URL begins with {mangled[1]}://, and this one with {mangled[0]} only. Give it as a string, with both "
            "slashes: pathlib.Path drops one."
        )
    return RunLocation(Path(text).expanduser())


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """Returns a path on this machine, and refuses a URL."""
    if isinstance(location := location_of(path), StoreLocation):
        raise ConfigError(f"{what} must be on this machine, and {location} is a URL. Give a local path.")
    return location.path


def runs_at(places: Iterable[str | os.PathLike[str]], *, for_report: bool = False) -> list[StoredRun]:
    """Returns the runs at or below some folders and URLs, each once."""
    found: dict[object, StoredRun] = {}
    for location in map(location_of, places):
        for run in location.runs(for_report=for_report):
            found[run.name if isinstance(location, StoreLocation) else run.path.resolve()] = run
    return list(found.values())
