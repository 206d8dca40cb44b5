"""What is asked of a run from outside its steps: by a signal, by `stop`, or by the clock."""

import time

from treadle.distributed.communicator import Communicator
from treadle.runs.signals import Interrupted, Signals
from treadle.training.checkpointing.checkpointer import Checkpointer


class StopRequests:
    """Among several ranks, a request counts from the meeting at which all have heard of it."""

    def __init__(self, signals: Signals, keeper: Checkpointer, ranks: Communicator) -> None:
        self.signals, self._keeper, self._ranks = signals, keeper, ranks
        self._stop, self._is_alone = False, ranks.count == 1
        ranks.news, ranks.heard = lambda: (signals.received or 0, self._stop, self._save_is_due_here()), [0, 0, 0]

    def ask_to_stop(self) -> None:
        self._stop = True

    @property
    def signal(self) -> int | None:
        return self.signals.received if self._is_alone else int(self._ranks.heard[0]) or None

    @property
    def stop(self) -> bool:
        return self._stop if self._is_alone else bool(self._ranks.heard[1])

    @property
    def save(self) -> bool:
        return self._save_is_due_here() if self._is_alone else bool(self._ranks.heard[2])

    def check(self) -> None:
        """Raise Interrupted if a signal has come."""
        if self.signal is not None:
            raise Interrupted

    def _save_is_due_here(self) -> bool:
        return time.perf_counter() >= self._keeper.due
