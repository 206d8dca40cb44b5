"""Writing the report of one run, or of several."""

import os
from collections.abc import Iterable
from pathlib import Path

from treadle.core.errors import ConfigError
from treadle.runs.report.page import FILE, write_page
from treadle.runs.stored import find_runs

PathLike = str | os.PathLike[str]


def report(runs: PathLike | Iterable[PathLike], path: PathLike | None = None) -> Path:
    """Write one HTML report of all the runs at or below some directories, and return its path.

    `path` defaults to `report.html`: in the directory if one is given, and in the working directory if several are.
    """
    paths = [runs] if isinstance(runs, str | os.PathLike) else list(runs)
    found = find_runs(paths)
    if not found:
        raise ConfigError("report needs the directory of a run, or a folder that has some.")
    target = Path(path or (Path(paths[0], FILE) if len(paths) == 1 else FILE)).expanduser()
    if not write_page(found, target):
        raise ConfigError(f"{target} is there already, and is no report of Treadle's. Give another path (--out).")
    return target
