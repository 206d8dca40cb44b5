"""The largest batch that fits in memory, and how fast each size trains."""

import contextlib
import gc
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, whole_number
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader
from treadle.data.workers.machine import usable_memory
from treadle.diagnose.report import Report, columns, entry
from treadle.diagnose.samples import Sample
from treadle.diagnose.timing import Stepping, clock, endless
from treadle.diagnose.trial import Trial, synchronize, trial_of
from treadle.training.job import Job
from treadle.training.step.memory import is_out_of_memory, split_step

_TIMED, _SLOW = 0.3, 10.0  # seconds: to time a size for, and of a step after which no larger one is tried
_HOST_MARGIN = 3  # a step's peak, over what its forward pass keeps for the backward one


@dataclass(frozen=True)
class Size:
    batch_size: int
    examples_per_s: float | None  # on a batch that is already loaded; None if it does not fit


@dataclass(frozen=True)
class BatchSizes(Report):
    """The sizes tried, and the `batch_size` and `accumulate` that fit and keep the job's examples in a step.

    Attributes:
        limit: Why nothing above `largest` would do, or was tried.
    """

    largest: int | None
    batch_size: int | None
    accumulate: int | None
    limit: str
    tried: list[Size]

    def __str__(self) -> str:
        rows = [
            (f"{s.batch_size:,}", f"{s.examples_per_s:,.0f}" if s.examples_per_s else "no room") for s in self.tried
        ]
        if self.largest is None or self.batch_size is None or self.accumulate is None:
            verdict = 'No batch fits. Try precision="bf16", smaller inputs, or torch.utils.checkpoint.'
        else:
            verdict = (
                f"The largest batch is {self.largest:,}: {self.limit}. For steps of "
                f"{self.batch_size * self.accumulate:,} examples, use batch_size={self.batch_size} and "
                f"accumulate={self.accumulate}. If examples differ in size, leave room for the longest."
            )
        return "\n".join([*columns([("batch size", "examples/s"), *rows]), "", entry("", verdict)])


def find_batch_size(job: Job, *, most: int = 65_536, quiet: bool = False) -> BatchSizes:
    """Make steps on batches of doubling size, up to `most`, and then narrow down where memory runs out."""
    most = whole_number("most", most)
    with trial_of(job, "find_batch_size") as trial:
        given = arguments_of(job.train) if can_clone(job.train) else {}
        if given.get("batch_size") is None or given["batch_sampler"] is not None:
            raise ConfigError("find_batch_size needs a Loader or a DataLoader with a batch_size, which it can change.")
        search = _Search(trial, given["batch_size"])
        limit = search.run(most)
    tried = [Size(size, search.rates[size]) for size in sorted(search.rates)]
    largest = max((size.batch_size for size in tried if size.examples_per_s), default=None)
    size, accumulate = (
        (None, None) if largest is None else split_step(given["batch_size"] * trial.state.accumulate, largest)
    )
    return BatchSizes(largest, size, accumulate, limit, tried)._shown(quiet)


class _Search:
    def __init__(self, trial: Trial, own: int) -> None:
        self.trial, self.own = trial, own
        self.rates: dict[int, float | None] = {}
        self._sample = Sample(trial.config.train)
        self._kept = 0.0  # bytes for an example, by the last size that fitted

    def run(self, most: int) -> str:
        """Try sizes, and return what ended the search."""
        examples = len(self._sample.keys) or most
        norms = any(isinstance(part, torch_compat.BatchNormBase) for part in self.trial.model.modules())
        top, fitted = min(most, examples), int(norms)
        sizes = {2**power for power in range(norms, top.bit_length())} | {min(self.own, top), top}
        for size in sorted(sizes):
            # Rather than refuse memory to a process, the system may kill it.
            if self.trial.device.type != "cuda" and _HOST_MARGIN * self._kept * size > usable_memory()[0]:
                return "the next might not fit in this machine's memory"
            if (made := self._try(size)) is None:
                return self._narrow(fitted, size)
            if made < size:
                return "the data has no more examples"
            if size >= self.own and size / (self.rates[size] or 1) > _SLOW:
                return "larger ones were not tried, as a step takes so long"
            fitted = size
        return "larger ones were not tried" if top == most else "the data has no more examples"

    def _narrow(self, fitted: int, failed: int) -> str:
        while failed - fitted > max(1, fitted // 64):
            middle = (fitted + failed) // 2
            fitted, failed = (middle, failed) if self._try(middle) else (fitted, middle)
        return f"{failed:,} does not fit in memory"

    def _try(self, size: int) -> int | None:
        """The examples in the batch that was timed, or None for lack of memory."""
        self.trial.reset()  # a model may carry state of the last size
        try:
            item = self._batch(size)
            self.rates[item[1]] = self._rate(item)
        except Exception as error:
            if not is_out_of_memory(error.__cause__ or error):
                raise
            self.rates[size] = None
        else:
            return item[1]
        self.trial.reset()  # out here, where the traceback no longer holds the tensors
        gc.collect()
        if self.trial.device.type != "cpu":
            torch.accelerator.empty_cache()
        return None

    def _batch(self, size: int) -> Counted:
        data = self.trial.config.train.data
        is_indexed = self._sample.is_indexed
        batches = (
            self._sample.read(self._sample.drawn(size), size)
            if is_indexed
            else endless(clone_loader(data, batch_size=size, drop_last=False))
        )
        with contextlib.closing(batches):
            return next(batches)

    def _rate(self, item: Counted) -> float:
        """Two batches to a step if the job accumulates, since the second has gradients beside it."""
        stepping, kept = Stepping(self.trial), dict[int, int]()
        window = [item] * min(self.trial.state.accumulate, 2)
        weights = {
            p.untyped_storage().data_ptr() for p in self.trial.model.parameters() if not torch.nn.parameter.is_lazy(p)
        }

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and (memory := tensor.untyped_storage()).data_ptr() not in weights:
                kept[memory.data_ptr()] = memory.nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            stepping.step([item], stepping.steps)  # which also makes the optimizer's state
        self._kept = sum(kept.values()) / item[1]
        synchronize(self.trial.device)
        began = clock()
        steps = 0
        while not steps or clock() - began < _TIMED:
            steps += 1
            stepping.step(window, stepping.due(steps))
            stepping.finish()
        return steps * len(window) * item[1] / (clock() - began)
