"""`per_worker`: a connection or a file that each process opens for itself."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from treadle.core.errors import ConfigError
from treadle.core.seeds import preserved_generators
from treadle.data.fetching.descriptors import OWN_TO_EACH_PROCESS, noting_new, open_descriptors

T = TypeVar("T")


class per_worker(Generic[T]):
    """Calls `factory` once in each process that needs its result: `self.db = per_worker(connect)`, then `self.db()`.

    A worker never uses what its parent opened. Where workers are not forked, `factory` must be something that
    pickle can send: a top-level function, a method, or a `functools.partial`.
    """

    def __init__(self, factory: Callable[[], T]) -> None:
        if not callable(factory) or hasattr(factory, "cursor"):  # SQLite's connections are callable
            raise ConfigError(
                f"per_worker takes a function that opens something, and got an open {type(factory).__name__}. "
                "Pass functools.partial(sqlite3.connect, path), or the like."
            )
        self.factory = factory
        self._opened: dict[
            int, T
        ] = {}  # by process id. A child keeps its parent's, as closing it could harm the parent

    def __call__(self) -> T:
        process = os.getpid()
        if process not in self._opened:
            # Opening must not consume random draws, or a batch would depend on whether it is its process's first.
            with preserved_generators(), noting_new(OWN_TO_EACH_PROCESS):
                self._opened[process] = self.factory()
        return self._opened[process]

    def close(self) -> None:
        """Close what this process has opened, if anything. The next call opens it again."""
        opened = self._opened.pop(os.getpid(), None)
        if callable(close := getattr(opened, "close", None)):
            close()
            OWN_TO_EACH_PROCESS.intersection_update(open_descriptors())

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (type(self),), {"factory": self.factory, "_opened": {}}
