"""What a run's files say happened, which a replay has to match."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

import torch

from treadle.core.errors import CheckpointError
from treadle.runs.environment import environment
from treadle.runs.location import location_of

_EXACT, _ROUNDED = 1e-4, 2e-2  # how far a replay's losses may be from the log's, as a share


class RecordedRun:
    """A run directory, which is only read.

    Attributes:
        record: run.json.
        parent: What that says of the run which this one is a fork of, if it is one.
        began: The step at which it left its parent, or 0. The log's lines up to there are the parent's.
        spikes: The size of each spike of its own, by its step.
    """

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        location = location_of(run_dir)
        self.name, self._directory = str(location), location.to_read()
        path = self._directory.file("run.json")
        self.record = _parsed(b"" if path is None else path.read_bytes())
        self.parent: dict[str, Any] = self.record.get("parent") or {}
        self.began: int = self.parent.get("step", 0)
        self.spikes: dict[int, float] = {}
        self._saved = self._directory.steps()
        for line in self.lines():
            if line.get("spike_step", 0) > self.began and "spike_size" in line:
                self.spikes[int(line["spike_step"])] = line["spike_size"]

    @property
    def failed_step(self) -> int | None:
        step = self.record.get("failed_step")
        return step if self.record.get("status") == "failed" and type(step) is int else None

    @property
    def last_step(self) -> int | None:
        """The step at which the run ended, if it lived to record that."""
        has_ended = self.record.get("status") in ("finished", "stopped", "stopped early", "interrupted")
        return self.record.get("step") or 0 if has_ended else self.failed_step

    def worst_step(self) -> int | None:
        """The step that failed, or else the worst spike."""
        return self.failed_step or max(self.spikes, key=self.spikes.__getitem__, default=None)

    def lines(self, after: int = 0) -> Iterator[dict[str, Any]]:
        """The numbers in each line of the log."""
        if (path := self._directory.file("metrics.jsonl")) is None:
            return
        with path.open("rb") as file:
            for text in file:
                line = {k: v for k, v in _parsed(text).items() if type(v) in (int, float) and abs(v) < math.inf}
                if line.get("step", 0) > after:
                    yield line

    def saved_before(self, step: int) -> int:
        """The step of the nearest earlier checkpoint, or 0."""
        return max((each for each in self._saved if each < step), default=0)

    def checkpoint_before(self, step: int) -> dict[str, Any] | None:
        """The nearest earlier checkpoint that is intact."""
        return self._first_intact([each for each in reversed(self._saved) if each < step])

    def any_checkpoint(self) -> dict[str, Any] | None:
        return self._first_intact(list(self._saved))

    def tolerance(self, device: torch.device) -> float:
        """Other ranks, threads or hardware round differently, as an accelerator may from one run to the next."""
        now = environment(device)
        is_same = all(self.record.get(name) == value for name, value in now.items())
        return _EXACT if is_same and (device.type == "cpu" or now["deterministic"]) else _ROUNDED

    def _first_intact(self, steps: list[int]) -> dict[str, Any] | None:
        for step in steps:
            try:
                return self._directory.checkpoint(step)
            except CheckpointError:  # it is damaged, or a run that is still training has just deleted it
                self._saved.remove(step)
        return None


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):  # a crash left it incomplete
        return {}
    return content if isinstance(content, dict) else {}
