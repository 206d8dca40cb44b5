"""Writing the report of one run, or of several."""

import os
from collections.abc import Iterable
from pathlib import Path

from treadle.core.errors import ConfigError
from treadle.runs.location import local_path, location_of, runs_at
from treadle.runs.report.page import FILE, write_page

PathLike = str | os.PathLike[str]


def report(runs: PathLike | Iterable[PathLike], path: PathLike | None = None) -> Path:
    """Write one HTML report of all the runs at or below some directories or URLs, and return its path.

    `path` defaults to `report.html`: in the directory if one is given, and otherwise in the working directory.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    found = runs_at(paths, for_report=True)
    if not found:
        raise ConfigError("report needs the directory of a run, or a folder that has some.")
    default = location_of(paths[0]).output(FILE) if len(paths) == 1 else Path(FILE)
    target = local_path(path, "the report") if path else default
    if not write_page(found, target):
        raise ConfigError(f"{target} is there already, and is no report of Treadle's. Give another path (--out).")
    return target
