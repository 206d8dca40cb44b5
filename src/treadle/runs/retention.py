"""The rule for which checkpoints a run keeps."""

from collections.abc import Sequence
from pathlib import Path

from treadle.runs.checkpoint import has_checksum


def checkpoints_to_delete(oldest_first: Sequence[Path], keep: int) -> list[Path]:
    """Returns all but the newest `keep`. Files that Treadle did not write are neither counted nor deleted."""
    return [path for path in oldest_first if has_checksum(path)][:-keep]
