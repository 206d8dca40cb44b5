"""The account of examples that `on_error="skip"` left out."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

from treadle.core.errors import DataError, note, warn

_SOME, _SHARE = 100, 0.01  # by default, an epoch may skip the larger of these
_MOST_LISTED = 10_000


class Skipped(NamedTuple):
    """An example that could not be read."""

    key: Any
    reason: str


class Skips:
    """Counts and reports skipped examples as their batches are consumed, and ends an epoch that has too many."""

    def __init__(self, most: int | None) -> None:
        self.most = most
        self.listed: list[Skipped] = []  # of the present epoch, or the last
        self.has_warned = False

    def counting(
        self, batches: Generator[tuple[Any, int], None, None], arriving: list[Skipped], *, whole: bool
    ) -> Generator[tuple[Any, int], None, None]:
        """Pass on an epoch's batches, `whole` or its rest. Loading one adds its skipped examples to `arriving`."""
        listed: list[Skipped] = []
        self.listed, skipped, read = listed, 0, 0
        arriving.clear()
        with closing(batches):
            for item in batches:
                skipped, read = skipped + len(arriving), read + len(arriving) + item[1]
                if arriving:
                    listed += arriving[: _MOST_LISTED - len(listed)]
                    last, arriving[:] = arriving[-1], []
                    self._check(skipped, read, last)
                yield item
        if whole and skipped == read > 0:
            raise DataError(f"none of the {read} examples could be read. The first: {listed[0].reason}")
        if skipped:
            note(f"Skipped {skipped} of {read} examples, which could not be read. loader.skipped lists them.")

    def _check(self, skipped: int, read: int, last: Skipped) -> None:
        if skipped > (max(_SOME, _SHARE * read) if self.most is None else self.most):
            raise DataError(
                f"{skipped} of {read} examples in this epoch could not be read, which is too many to skip. Mend "
                f"the data, or raise max_skipped. The last: {last.reason}"
            )
        if not self.has_warned:
            self.has_warned = True
            warn("examples-skipped", f"skipping examples that fail; loader.skipped lists them. {self.listed[0].reason}")
