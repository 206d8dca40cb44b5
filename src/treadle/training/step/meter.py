"""What training has measured since the last log line, and since the last row of the history."""

import contextlib
import itertools
import operator
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.distributed.communicator import Communicator, SingleProcess
from treadle.training.step.means import Means
from treadle.training.step.train_step import TrainStep


@dataclass
class IntervalStats:
    """The measurements of some steps in a row."""

    means: Means = field(default_factory=Means)
    examples: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def losses(self, columns: Iterable[str]) -> dict[str, float | None]:
        return dict.fromkeys(columns) | {f"train_{name}": mean for name, mean in self.means.values().items()}

    def pace(self) -> dict[str, float | None]:
        if not (self.examples and self.seconds):
            return {"examples_per_s": None, "data_wait": None}
        return {
            "examples_per_s": self.examples / self.seconds,
            "data_wait": min(self.waited / self.seconds, 1.0),
        }


class Meter:
    """Two stretches, fed alike. The loop adds to `examples` and `waited`; the clock runs unless paused."""

    def __init__(self, update: TrainStep, ranks: Communicator | None = None) -> None:
        self._ranks = ranks or SingleProcess()
        self.line, self.row = IntervalStats(), IntervalStats()
        self.examples, self.waited = 0, 0.0
        self._update, self._settled = update, IntervalStats()
        self.start_clock()

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def settle(self) -> None:
        """Bring both stretches up to date. This waits for the device, whose time therefore counts."""
        readings = self._update.take_readings()
        seconds = time.perf_counter() - self._since
        self._since += seconds
        self._settled.seconds += seconds
        self._settled.waited += self.waited
        of_each, examples, waits, times = zip(
            *self._ranks.all_gather_object((readings, self.examples, self.waited, seconds)), strict=True
        )
        # By step, so that sums round alike wherever the settling falls.
        readings = sorted(itertools.chain.from_iterable(of_each), key=operator.attrgetter("step"))
        for stretch in (self.line, self.row):
            stretch.means.add(readings)
            stretch.examples += sum(examples)
            stretch.waited += max(waits)
            stretch.seconds += max(times)
        self.examples, self.waited = 0, 0.0

    def totals(self) -> tuple[float, float]:
        """The seconds that this call of `fit` has trained, and has waited of them. It leaves the device alone."""
        return self._settled.seconds + time.perf_counter() - self._since, self._settled.waited + self.waited

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keep validating and saving out of the training rate."""
        self.settle()
        try:
            yield
        finally:
            self.start_clock()

    def state_dict(self) -> dict[str, Any]:
        stretches = {"line": self.line, "row": self.row}
        return {name: vars(each) | {"means": each.means.sums} for name, each in stretches.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.line, self.row = (IntervalStats(**state[k] | {"means": Means(state[k]["means"])}) for k in ("line", "row"))
