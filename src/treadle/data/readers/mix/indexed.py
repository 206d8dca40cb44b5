"""The reader for a `Mix` of datasets that are read by index."""

import dataclasses
from typing import Any

from treadle.data.fetching.fetcher import Fetcher
from treadle.data.readers.indexed import Epoch, IndexedReader
from treadle.data.readers.mix.order import MixOrder
from treadle.data.readers.order import Order
from treadle.data.workers.manager import WorkerManager


class MixReader(IndexedReader):
    """Reads as any indexed dataset is read, and remembers the order, so that the next one can go on from it."""

    def __init__(self) -> None:
        self._latest: MixOrder | None = None

    def read(self, order: Order, fetcher: Fetcher, manager: WorkerManager, seed: int, epoch: int, start: int) -> Epoch:
        order = dataclasses.replace(order, earlier_mix=self._latest)
        self._latest = order.of_mix(epoch, start)
        return super().read(order, fetcher, manager, seed, epoch, start)

    def state_dict(self) -> dict[str, Any]:
        return {"mix": self._latest and self._latest.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._latest = state["mix"] and MixOrder(**state["mix"])
