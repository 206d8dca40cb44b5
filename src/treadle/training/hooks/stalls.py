"""Saying what a run is waiting for, when it has stood still for minutes."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator

from treadle.distributed.communicator import Communicator
from treadle.runs.progress import duration, safe_print
from treadle.training.position import Position

_STALL_SECONDS = 300.0  # half of NCCL's timeout, so that the report comes before the crash
_LOOKS = 60  # in that time


class StallWatch:
    """Watches the run from a thread, which costs the steps nothing. Each report doubles the time until the next."""

    def __init__(self, position: Position, communicator: Communicator) -> None:
        self._position, self._communicator = position, communicator
        self._validated = 0  # batches

    def while_validating(self) -> None:
        self._validated += 1

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        ended = threading.Event()
        arguments = threading.get_ident(), ended
        threading.Thread(target=self._watch, args=arguments, name="treadle-stalls", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def _watch(self, thread: int, ended: threading.Event) -> None:
        patience, place, since = _STALL_SECONDS, self._place(), time.monotonic()
        while not ended.wait(_STALL_SECONDS / _LOOKS):
            if self._place() != place:
                place, since = self._place(), time.monotonic()
            elif (stalled := time.monotonic() - since) >= patience:
                patience = 2 * stalled
                if report := self._report(thread, duration(stalled)):
                    safe_print(report, sys.stderr)

    def _place(self) -> tuple[int, ...]:
        position = self._position
        return position.step, position.epoch, position.batch, self._validated, self._communicator.syncs

    def _report(self, thread: int, stalled: str) -> str | None:
        """Of the ranks that only wait for others, the first speaks for all."""
        communicator, step = self._communicator, self._position.step
        if not communicator.is_waiting:
            who = "The run" if communicator.world_size == 1 else f"Rank {communicator.rank}"
            return f"{who} has made no progress for {stalled}, after step {step}. It is at:\n{_stack_of(thread)}"
        waiting = communicator.roll_call(seconds=3 * _STALL_SECONDS / _LOOKS)
        if communicator.rank != min(waiting):
            return None
        absent = [str(rank) for rank in range(communicator.world_size) if rank not in waiting]
        whom = f"rank {', '.join(absent)}" if absent else "an exchange that all ranks have begun"
        return f"Rank {communicator.rank} has waited {stalled} for {whom}, after step {step}, at:\n{_stack_of(thread)}"


def _stack_of(thread: int) -> str:
    return "".join(traceback.format_stack(sys._current_frames().get(thread))).rstrip()
