"""The largest batch that fits in memory, and how fast each size trains."""

import contextlib
import gc
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, whole_number
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.clone import arguments_of, can_clone, clone_loader
from treadle.data.workers.machine import usable_memory
from treadle.diagnose.report import Report, columns, entry, show
from treadle.diagnose.samples import Sample
from treadle.diagnose.timing import TimingTrainer, repeat_for, synchronize
from treadle.diagnose.trial import Trial, endless_batches, trial_of
from treadle.training.job import Job
from treadle.training.step.memory import is_out_of_memory, split_step

_SECONDS_PER_SIZE = 0.3
_SLOW_STEP = 10.0  # seconds. After a step this slow, no larger batch is tried
_PEAK_OVER_ACTIVATIONS = 3  # a step's peak memory, as a multiple of what the forward pass saves for backward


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
            if self.accumulate > 1:
                verdict += f" Or keep the job's batches, and give the Trainer micro_batch={self.largest}."
        return "\n".join([*columns([("batch size", "examples/s"), *rows]), "", entry("", verdict)])


def find_batch_size(job: Job, *, most: int = 65_536, quiet: bool = False) -> BatchSizes:
    """Make steps on batches of doubling size, up to `most`, and then narrow down where memory runs out."""
    most = whole_number("most", most)
    with trial_of(job, "find_batch_size") as trial:
        arguments = arguments_of(job.train) if can_clone(job.train) else {}
        if arguments.get("batch_size") is None or arguments["batch_sampler"] is not None:
            raise ConfigError("find_batch_size needs a Loader or a DataLoader with a batch_size, which it can change.")
        trial.stop_splitting()  # the search is for the most examples that one pass can take
        search = _Search(trial, arguments["batch_size"])
        limit = search.run(most)
    tried = [Size(size, search.speeds[size]) for size in sorted(search.speeds)]
    largest = max((size.batch_size for size in tried if size.examples_per_s), default=None)
    step_size = arguments["batch_size"] * trial.accumulate
    size, accumulate = (None, None) if largest is None else split_step(step_size, largest)
    return show(BatchSizes(largest, size, accumulate, limit, tried), quiet)


class _Search:
    def __init__(self, trial: Trial, job_size: int) -> None:
        self.trial, self.job_size = trial, job_size
        self.speeds: dict[int, float | None] = {}  # examples a second by batch size, or None if it does not fit
        self._sample = Sample(trial.config.train)
        self._activation_bytes = 0.0  # per example, at the last size that fitted

    def run(self, most: int) -> str:
        """Try batch sizes, and return the reason why the search ended."""
        top = min(most, len(self._sample.keys) or most)
        has_batch_norm = any(isinstance(module, torch_compat.BatchNormBase) for module in self.trial.model.modules())
        fitted = 1 if has_batch_norm else 0  # BatchNorm cannot train on one example, so the search starts above it
        sizes = {2**power for power in range(fitted, top.bit_length())} | {min(self.job_size, top), top}
        for size in sorted(sizes):
            # Out of host memory, the system may kill the process instead of raising an error. So stop before that.
            expected_peak = _PEAK_OVER_ACTIVATIONS * self._activation_bytes * size
            if self.trial.device.type != "cuda" and expected_peak > usable_memory()[0]:
                return "the next might not fit in this machine's memory"
            if (examples := self._try(size)) is None:
                return self._bisect(fitted, size)
            if examples < size:
                return "the data has no more examples"
            if size >= self.job_size and size / (self.speeds[size] or 1) > _SLOW_STEP:
                return "larger ones were not tried, as a step takes so long"
            fitted = size
        return "larger ones were not tried" if top == most else "the data has no more examples"

    def _bisect(self, fitted: int, failed: int) -> str:
        while failed - fitted > max(1, fitted // 64):
            middle = (fitted + failed) // 2
            fitted, failed = (middle, failed) if self._try(middle) else (fitted, middle)
        return f"{failed:,} does not fit in memory"

    def _try(self, size: int) -> int | None:
        """Time one batch size. Returns the number of examples that the batch had, or None if memory ran out."""
        self.trial.reset()  # a model may keep state that depends on the last size
        try:
            item = self._load(size)
            self.speeds[item[1]] = self._speed(item)
            return item[1]
        except Exception as error:
            if not is_out_of_memory(error.__cause__ or error):
                raise
        self.speeds[size] = None
        self.trial.reset()  # after the except block, whose traceback holds on to the tensors
        gc.collect()
        if self.trial.device.type != "cpu":
            torch.accelerator.empty_cache()
        return None

    def _load(self, size: int) -> Counted:
        if self._sample.is_indexed:
            with contextlib.closing(self._sample.read(self._sample.drawn(size), size)) as batches:
                return next(batches)
        with endless_batches(clone_loader(self._sample.data, batch_size=size, drop_last=False)) as batches:
            return next(batches)

    def _speed(self, item: Counted) -> float:
        """Return the examples a second of training on this batch, and measure the memory of its activations."""
        trial, trainer = self.trial, TimingTrainer(self.trial)
        weights = {p.untyped_storage().data_ptr() for p in trial.model.parameters() if not is_lazy(p)}
        activations: dict[int, int] = {}  # bytes, by address

        def record(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and (memory := tensor.untyped_storage()).data_ptr() not in weights:
                activations[memory.data_ptr()] = memory.nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            for step in trainer.steps:
                trial.run_step(step, [item])  # this also creates the optimizer's state
        self._activation_bytes = sum(activations.values()) / item[1]
        # With gradient accumulation, the second batch needs more memory than the first, as gradients exist by then.
        window = [item] * min(trial.accumulate, 2)

        def step_and_wait() -> None:
            trainer.step(window)
            synchronize(trial.device)

        steps, elapsed = repeat_for(_SECONDS_PER_SIZE, step_and_wait, trial.device, min_calls=1)
        return steps * len(window) * item[1] / elapsed
