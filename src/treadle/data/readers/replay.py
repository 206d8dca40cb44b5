"""Resuming data that cannot seek, by reading its epoch again: the progress of that, and a check of where it ends."""

import os
import time
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.core.batch import fields_of
from treadle.core.digests import digest
from treadle.core.errors import note, warn
from treadle.data.hugging_face import is_shuffled_stream
from treadle.data.protocol import has_state

FIRST_NOTE_AFTER, BETWEEN_NOTES = 1.0, 10.0  # seconds
_SAMPLED_ITEMS, _SAMPLED_VALUES = 16, 1024  # of a list, and of a tensor


def remedy_for(dataset: Any) -> str:
    """How to resume an iterable without a replay. It completes the sentence "To avoid that, ..."."""
    stream = "read its files with treadle.data.Stream(files, read, shuffle=True, transform=...)"
    if is_shuffled_stream(dataset):
        return f"leave out .shuffle(), whose buffer is not saved, or {stream}"
    if has_state(dataset):
        return "use treadle.Loader, which saves the dataset's own state"
    return f"give it state_dict and load_state_dict, or {stream}"


class Replay:
    """Follows an epoch's batches, so that a later replay can tell whether it gets the same ones.

    The latest batch is sampled as it is loaded, since the step may change it in place. It is hashed only for a save.
    """

    def __init__(self, name: str, remedy: str) -> None:
        self._name = name
        self._remedy = remedy
        self._saved: Mapping[str, Any] | None = None
        self._latest: tuple[int, list[Any]] | None = None
        self._start = 0
        self._note_due = 0.0
        self._has_noted = False

    def begin(self, start: int) -> None:
        """Start an epoch whose batches before number `start` are replayed."""
        self._start = start
        self._latest = None
        self._note_due = time.perf_counter() + FIRST_NOTE_AFTER
        if not start:
            self._saved = None

    def see(self, number: int, batch: Any) -> None:
        """Take note of a batch that was just loaded, whether it is replayed or new."""
        if number >= self._start:
            self._latest = number, sample_of(batch)
        elif time.perf_counter() >= self._note_due:
            self._show_progress(number + 1)
        saved = self._saved
        if saved is not None and number == saved["number"] and hash_of(sample_of(batch)) != saved["hash"]:
            self.warn_of(f"its batch {number} is not the one that the run had read")

    def warn_of(self, difference: str) -> None:
        warn(
            "inexact-resume",
            f"{self._name} resumed by replaying the epoch, but {difference}. If the order differs, the rest of this "
            "epoch repeats some examples and misses others. Either the data or its workers have changed, or it "
            "shuffles or augments with a generator of its own. Seed that by the epoch, or draw from the global "
            f"generators. To resume without a replay, {self._remedy}.",
        )

    def state_dict(self) -> dict[str, Any]:
        """The entry that this adds to the state of the data, if it has seen a batch."""
        if self._latest is not None:
            number, sample = self._latest
            return {"last_batch": {"number": number, "hash": hash_of(sample)}}
        return {} if self._saved is None else {"last_batch": self._saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state.get("last_batch")
        self._latest = None

    def _show_progress(self, done: int) -> None:
        line = f"Replaying {self._name} up to the saved position: batch {done:,} of {self._start:,}."
        note(line if self._has_noted else f"{line} To avoid that, {self._remedy}.")
        self._has_noted = True
        self._note_due = time.perf_counter() + BETWEEN_NOTES


def sample_of(value: Any) -> list[Any]:
    """Copies of evenly spaced numbers and texts in a batch. Copying does not wait for a device."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_meta:
            return []
        return [value.detach().reshape(-1)[:: value.numel() // _SAMPLED_VALUES | 1].clone()]
    if isinstance(value, str | bytes | int | float | range | PurePath | np.generic):
        return [value]
    if isinstance(value, list | tuple):
        parts = value[:: len(value) // _SAMPLED_ITEMS | 1]
    elif (fields := fields_of(value)) is not None:
        parts = [fields[name] for name in sorted(fields, key=str)]
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        sampled = array.flat[:: array.size // _SAMPLED_VALUES | 1]
        return sample_of(sampled.tolist()) if array.dtype.hasobject else [sampled]
    else:  # what else an object holds may differ from process to process
        parts = [part for part in getattr(value, "__dict__", {}).values() if isinstance(part, Tensor)]
    return [item for part in parts for item in sample_of(part)]


def hash_of(sample: list[Any]) -> str:
    """A hash of a sample. Of a path it takes only the file's name, so that the data may move to another folder."""
    return digest([os.path.basename(item) if _may_be_path(item) else item for item in sample]).hex()


def _may_be_path(item: Any) -> bool:
    return isinstance(item, PurePath) or (isinstance(item, str) and (os.path.isabs(item) or " " not in item))
