"""Asking workers for several kinds of thing at once, and taking the answers in any order."""

import collections
from collections.abc import Callable
from typing import Any

from treadle.core.errors import DataError
from treadle.data.workers.pool import Describe, InlineWorker, Pool, Worker

Reply = Callable[[], Any]  # waits for a task's result, and returns it or raises its error


class Requests:
    """A worker answers in the order in which it was asked. This keeps each answer, or error, until it is wanted."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._awaited = collections.defaultdict[Worker | InlineWorker, collections.deque[list[Any]]](collections.deque)

    def send(self, number: int, describe: Describe, function: Callable[..., Any], *arguments: Any) -> Reply:
        """Have worker `number`, modulo their count, call `function(worker_state, *arguments)`."""
        worker = self.pool[number]
        worker.send(describe, function, *arguments)
        answer: list[Any] = []
        self._awaited[worker].append(answer)

        def reply() -> Any:
            while not answer:
                self._awaited[worker].popleft().append(_next_answer(worker))
            if isinstance(answer[0], DataError):
                raise answer[0]
            return answer[0]

        return reply


def _next_answer(worker: Worker | InlineWorker) -> Any:
    unanswered = len(worker.pending)
    try:
        return worker.receive()
    except DataError as error:
        if len(worker.pending) == unanswered:  # it is the worker that has failed, and not just this task
            raise
        return error
