"""The training losses and the throughput since the last log line, and since the last row of the history."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from treadle.distributed.communicator import Communicator
from treadle.training.step.nonfinite import loss_error
from treadle.training.step.result import BatchMetrics, Means, Skip, StepResult, read_off_device
from treadle.training.step.spikes import SpikeWatch

_MOST_UNREAD = 1000  # steps whose losses may wait on the device


@dataclass
class IntervalStats:
    """What was measured over some steps in a row."""

    means: Means = field(default_factory=Means)
    examples: int = 0
    seconds: float = 0.0
    data_wait: float = 0.0  # seconds

    def add(self, metrics: Iterable[BatchMetrics], examples: int, seconds: float, data_wait: float) -> None:
        self.means.add(metrics)
        self.examples += examples
        self.seconds += seconds
        self.data_wait += data_wait

    def losses(self) -> dict[str, float]:
        return {f"train_{name}": mean for name, mean in self.means.values().items()}

    def throughput(self) -> dict[str, float | None]:
        if not (self.examples and self.seconds):
            return {"examples_per_s": None, "data_wait": None}
        return {"examples_per_s": self.examples / self.seconds, "data_wait": min(self.data_wait / self.seconds, 1.0)}

    def count_per_s(self, loss: str) -> float | None:
        """How fast the count of this loss grew: tokens a second, for a language model."""
        _, count = self.means.sums.get(loss, (0.0, 0.0))
        return count / self.seconds if count and self.seconds else None

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means.sums, "examples": self.examples, "seconds": self.seconds, "waited": self.data_wait}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "IntervalStats":
        return cls(Means(state["means"]), state["examples"], state["seconds"], state["waited"])


class Meter:
    """Collects the results of steps, without waiting for the device until `flush`.

    Args:
        counted_phase: The phase whose counts are added up. All phases see the same batches, so only one is counted.

    Attributes:
        line, row: The stats since the last log line and the last row of the history, up to the last flush.
        spikes: Has judged the steps up to the last flush.
    """

    def __init__(self, communicator: Communicator, counted_phase: str = "") -> None:
        self._communicator = communicator
        self._counted_phase = counted_phase
        self._count: float | None = 0.0  # of the whole run. None if it resumed from a checkpoint that has no total
        self._grad_norms: Sequence[tuple[str, Tensor | float]] = ()  # of the last step, by phase
        self.line, self.row = IntervalStats(), IntervalStats()
        self._total = IntervalStats()  # this rank's times in this call of `fit`
        self._metrics: list[BatchMetrics] = []
        self._steps: list[StepResult] = []  # those whose losses count, since the last flush
        self.spikes = SpikeWatch()
        self._examples, self._data_wait = 0, 0.0
        self._is_paused = False
        self.start_clock()

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def after_step(self, result: StepResult) -> None:
        self._metrics += result.metrics
        self._examples += result.window.examples
        self._data_wait += result.window.data_wait
        if result.stepped or result.skip is Skip.OVERFLOW:
            self._steps.append(result)
        if result.stepped:
            self._grad_norms = result.grad_norms
            if result.window.step % _MOST_UNREAD == 0:
                self.flush()

    def flush(self) -> None:
        """Bring `line` and `row` up to date, on all ranks. This waits for the device, and checks its losses."""
        if self._is_paused:
            return
        own, self._metrics = self._metrics, []
        steps, self._steps = self._steps, []
        norms = iter(read_off_device(own, *(norm for step in steps for _, norm in step.grad_norms)))
        if not all(math.isfinite(batch.values["loss"]) for batch in own):
            raise loss_error(own)
        elapsed = time.perf_counter() - self._since
        self._since += elapsed
        self._total.add((), 0, elapsed, self._data_wait)
        report = own, [step.metrics for step in steps], self._examples, elapsed, self._data_wait
        reports = self._communicator.all_gather_object(report)
        metrics_by_rank, steps_by_rank, examples, seconds, data_waits = zip(*reports, strict=True)
        for step, *of_ranks in zip(steps, *steps_by_rank, strict=True):
            batches = [batch for of_rank in of_ranks for batch in of_rank]
            self.spikes.add_step(batches, [(phase, next(norms)) for phase, _ in step.grad_norms])
        # In the order of the steps, so that the sums round alike however often this is called.
        metrics = sorted((batch for of_rank in metrics_by_rank for batch in of_rank), key=lambda batch: batch.step)
        for stats in (self.line, self.row):
            stats.add(metrics, sum(examples), max(seconds), max(data_waits))
        if self._count is not None:
            for batch in metrics:
                if batch.phase == self._counted_phase:
                    self._count += batch.count
        self._examples, self._data_wait = 0, 0.0

    def line_columns(self) -> dict[str, float | None]:
        """What a log line has and a row of the history has not. Call it after `flush`, and before `take_line`."""
        norms = self._read_grad_norms()
        loss = f"{self._counted_phase}_loss" if self._counted_phase else "loss"
        is_whole = self._count is not None and self._count.is_integer()
        return {
            "grad_norm": math.hypot(*norms.values()) if norms else None,
            **{f"grad_norm.{phase}": norm for phase, norm in norms.items() if phase},
            "count": round(self._count or 0) if is_whole else self._count,
            "count_per_s": self.line.count_per_s(loss),
        }

    def take_line(self) -> IntervalStats:
        line, self.line = self.line, IntervalStats()
        return line

    def take_row(self) -> IntervalStats:
        row, self.row = self.row, IntervalStats()
        return row

    def totals(self) -> tuple[float, float]:
        """The seconds that this call of `fit` has trained, and those of them that it has waited for data."""
        return self._total.seconds + time.perf_counter() - self._since, self._total.data_wait + self._data_wait

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Flush, and stop the clock, so that validating and saving do not lower the reported throughput."""
        self.flush()
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused
            self.start_clock()

    def state_dict(self) -> dict[str, Any]:
        return {
            "line": self.line.state_dict(),
            "row": self.row.state_dict(),
            "count": self._count,
            "grad_norms": self._read_grad_norms(),
            "spikes": self.spikes.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.line, self.row = IntervalStats.from_state(state["line"]), IntervalStats.from_state(state["row"])
        self._count = state.get("count")
        self._grad_norms = list(state.get("grad_norms", {}).items())
        if "spikes" in state:
            self.spikes.load_state_dict(state["spikes"])

    def _read_grad_norms(self) -> dict[str, float]:
        return {phase: float(norm) for phase, norm in self._grad_norms}
