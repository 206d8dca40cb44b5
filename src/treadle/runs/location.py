"""Where a run is kept. Everything that reads or writes a run by its `run_dir` starts here."""

import os
from dataclasses import dataclass
from pathlib import Path

from treadle.core.errors import ConfigError
from treadle.runs.directory import RunDirectory
from treadle.runs.stored import read_run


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
        directory = RunDirectory(self.path)
        if not (directory.steps() or directory.file("best.pt") or read_run(self.path)):
            raise ConfigError(f"{self} is not a run's directory. Give the run_dir of a fit.")
        return directory


def location_of(run_dir: str | os.PathLike[str]) -> RunLocation:
    if not isinstance(run_dir, str | os.PathLike) or run_dir == "":
        raise ConfigError(f'run_dir must be a folder, as in "runs/first", or None, but is {run_dir!r}.')
    return RunLocation(Path(run_dir).expanduser())
