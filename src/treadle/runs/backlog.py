"""What waits to be sent to a tracker: a queue of bounded size, which never makes the training thread wait."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

from treadle.runs.media import Media

_MAX_BYTES = 2**26
_BYTES_PER_NUMBER = 100  # with its share of a dict


class Entry(NamedTuple):
    step: int
    numbers: Mapping[str, float]
    media: Mapping[str, Media]

    @property
    def size(self) -> int:
        return _BYTES_PER_NUMBER * len(self.numbers) + sum(len(item.data) for item in self.media.values())


class Backlog:
    """Its limit is in bytes, which `queue.Queue` cannot count: one picture weighs as much as a thousand lines."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._entries: list[Entry] = []
        self._bytes = 0
        self._is_closed = False

    def put(self, entry: Entry) -> bool:
        """Add an entry. Returns False, and drops it, if the backlog is full."""
        with self._changed:
            if self._bytes >= _MAX_BYTES:
                return False
            self._entries.append(entry)
            self._bytes += entry.size
            self._changed.notify()
        return True

    def take_all(self) -> list[Entry]:
        """Wait for entries, and remove them. Returns none once the backlog is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._entries or self._is_closed)
            entries, self._entries = self._entries, []
            self._bytes = 0
        return entries

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
