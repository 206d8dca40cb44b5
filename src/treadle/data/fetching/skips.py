"""Counting and reporting the examples that `on_error="skip"` leaves out."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from treadle.core.errors import DataError, note, warn

_DEFAULT_COUNT, _DEFAULT_FRACTION = 100, 0.01  # by default, an epoch may skip the larger of these
_MOST_LISTED = 10_000
T = TypeVar("T", bound=tuple[Any, int])  # a batch, and the number of examples in it


class Skipped(NamedTuple):
    """An example that could not be read."""

    key: Any
    reason: str


class SkipLog:
    """Counts and reports skipped examples as their batches are consumed, and ends an epoch that has too many."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self.listed: list[Skipped] = []  # of the latest epoch
        self._should_warn = True

    def silence_warning(self) -> None:
        self._should_warn = False

    def counting(self, batches: Generator[T], arriving: list[Skipped], *, is_whole_epoch: bool) -> Generator[T]:
        """Yield `batches`. Loading each one adds its skipped examples to `arriving`, which is emptied here."""
        listed: list[Skipped] = []
        self.listed = listed
        skipped = read = 0
        arriving.clear()
        with closing(batches):
            for item in batches:
                skipped += len(arriving)
                read += len(arriving) + item[1]
                if arriving:
                    listed += arriving[: _MOST_LISTED - len(listed)]
                    self._check(skipped, read, arriving[-1])
                    arriving.clear()
                yield item
        if is_whole_epoch and skipped == read > 0:
            raise DataError(f"none of the {read} examples could be read. The first: {listed[0].reason}")
        if skipped:
            note(f"Skipped {skipped} of {read} examples, which could not be read. loader.skipped lists them.")

    def _check(self, skipped: int, read: int, last: Skipped) -> None:
        if skipped > (max(_DEFAULT_COUNT, _DEFAULT_FRACTION * read) if self.limit is None else self.limit):
            raise DataError(
                f"{skipped} of {read} examples in this epoch could not be read, which is too many to skip. Mend "
                f"the data, or raise max_skipped. The last: {last.reason}"
            )
        if self._should_warn:
            self._should_warn = False
            warn("examples-skipped", f"skipping examples that fail; loader.skipped lists them. {self.listed[0].reason}")
