"""`metrics.jsonl`: a run's log, in step order, with at most one line for a step."""

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.runs.files import writing


class MetricsLog:
    """Appends to the log after `step`. Opening it drops any later lines, which are from steps lost in a crash."""

    def __init__(self, path: Path, step: int) -> None:
        self.path = path
        with writing(path):
            path.touch()
            self._file = path.open("r+b", buffering=0)
            self._last, self._last_start, end = self._find_last(step)
            self._file.truncate(end)
            self._file.seek(end)

    @property
    def last_step(self) -> int:
        return int(self._last.get("step", 0))

    def write(self, record: Mapping[str, Any]) -> None:
        """Add a line, or merge the record into the last line if that is for the same step."""
        # JSON has no NaN, and most readers refuse Python's spelling of it.
        line = {k: v if v is None or math.isfinite(v) else None for k, v in record.items()}
        with writing(self.path):
            if line["step"] == self._last.get("step"):
                line = line | self._last | {k: v for k, v in line.items() if v is not None}
                self._file.seek(self._last_start)
                self._file.truncate()
            self._last, self._last_start = line, self._file.tell()
            data = json.dumps(line).encode() + b"\n"
            while data:  # a nearly full disk may accept only part of a write
                data = data[self._file.write(data) :]

    def columns_at(self, step: int) -> set[str]:
        """Returns the columns that have a value in the last line, if that is for `step`."""
        return {name for name, value in self._last.items() if value is not None and self._last["step"] == step}

    def sync(self) -> None:
        """Flush the log to disk, so that a checkpoint is never ahead of it."""
        with writing(self.path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _find_last(self, step: int) -> tuple[dict[str, Any], int, int]:
        """Returns the last complete line at or before `step`, with the offsets of its start and end."""
        if self.path.stat().st_size == 0:
            return {}, 0, 0
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = text.rfind(b"\n", 0) + 1
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                try:
                    if (record := json.loads(text[start:end]))["step"] <= step:
                        return record, start, end
                except (ValueError, KeyError, TypeError):
                    pass  # a crash left the line incomplete
                end = start
        return {}, 0, 0
