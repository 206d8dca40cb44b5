"""The Trainer's `micro_batch`: the most examples in one forward pass, and splitting batches to that size."""

import gc
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of
from treadle.core.device import CPU
from treadle.core.errors import ConfigError, whole_number
from treadle.core.slicing import CannotSlice, sliced
from treadle.data.sources.windows import Batch
from treadle.distributed.communicator import Communicator
from treadle.runs.experiment import Change
from treadle.training.step.memory import ONE_IS_TOO_MANY, is_out_of_memory
from treadle.training.step.module_attributes import ModuleAttributes
from treadle.training.step.side_effects import ForwardState

T = TypeVar("T")


class MicroBatch:
    """Splits batches. With "auto", it also finds the size, and undoes the passes that ran out of memory.

    Attributes:
        setting: What the user gave: a number, "auto" or None.
        size: The size in force, or None while batches go whole. With "auto" it only ever falls.
    """

    def __init__(
        self,
        setting: int | str | None,
        device: torch.device,
        modules: Collection[nn.Module],
        forward_state: Callable[[], ForwardState],
    ) -> None:
        self._device, self._modules, self._forward_state = device, modules, forward_state
        self.is_on, self.is_auto = setting is not None, setting == "auto"
        is_number = self.is_on and not self.is_auto
        self.size = whole_number('micro_batch, unless it is "auto" or None,', setting) if is_number else None
        self.setting = self.size or setting

    def split(self, batch: Batch) -> list[Batch]:
        """As few parts as will do, of nearly equal sizes: a remainder of one example would be poor for BatchNorm."""
        if self.size is None or batch.examples <= self.size:
            return [batch]
        parts = math.ceil(batch.examples / self.size)
        bounds = [math.ceil(batch.examples * part / parts) for part in range(parts + 1)]
        try:
            return [_part_of(batch, slice(start, stop)) for start, stop in itertools.pairwise(bounds)]
        except CannotSlice as error:
            cause = "memory has run out, and " if self.is_auto else ""
            raise ConfigError(
                f"{cause}micro_batch cannot split a batch of {batch.examples} examples: {error}.\nGive every tensor "
                "and list one row for each example, along its first dimension, and transpose or build any other in "
                "the step. Or leave out micro_batch, and use a smaller batch_size with accumulate."
            ) from None

    def undo_for(self, batches: Iterable[Batch]) -> Callable[[], None]:
        """Copy what passes over these batches may change, and return the function that puts it back."""
        attributes, state = ModuleAttributes(self._modules), self._forward_state()
        # A step may change its inputs in place. It is given copies of those that are not yet on its device.
        inputs = [
            (leaf, torch_compat.version_of(leaf), leaf.detach().clone())
            for batch in batches
            for _, leaf in leaves_of(batch.data)
            if isinstance(leaf, Tensor) and leaf.device == self._device and not leaf.is_inference()
        ]

        def undo() -> None:
            attributes.restore()
            state.restore()
            for tensor, saved in [(each, old) for each, was, old in inputs if torch_compat.version_of(each) != was]:
                tensor.detach().copy_(saved)

        return undo

    def can_recover(self, error: Exception, examples: int) -> bool:
        """Whether passes of this many examples, which have ended in `error`, are to be tried again in halves."""
        return self.is_auto and examples > 1 and is_out_of_memory(error)

    def halve(self, examples: int) -> None:
        """Go on with half this many. Call it once the error is gone, since its traceback holds the pass's tensors."""
        self.size = math.ceil(examples / 2)
        gc.collect()
        torch.cuda.empty_cache()  # which does nothing unless CUDA is in use

    def run_each(self, run: Callable[[Batch], T], parts: list[Batch]) -> Iterator[tuple[Batch, T]]:
        """Yield each part with its result. With "auto", one that runs out of memory is split further."""
        for part in itertools.chain.from_iterable(map(self.split, parts)):
            if part.is_empty:
                continue
            undo = self.undo_for([part]) if self.is_auto else lambda: None
            try:
                result = run(part)
            except Exception as error:
                if not self.can_recover(error, part.examples):
                    raise
            else:
                yield part, result
                continue
            self.halve(part.examples)
            undo()
            yield from self.run_each(run, [part])

    def check_ranks(self, communicator: Communicator) -> None:
        if self.is_auto and communicator.in_lockstep:
            raise ConfigError(
                'micro_batch="auto" does not work with fully_shard or SyncBatchNorm: a rank that ran out of memory '
                "would leave the others waiting inside the model. Give micro_batch a number."
            )

    def advice(self, examples: int) -> str | None:
        """What to say if a step on batches of this size has run out of memory. None if they are never split."""
        if not self.is_on:
            return None
        most = min(self.size or examples, examples)
        if most <= 1:
            return ONE_IS_TOO_MANY
        if self.is_auto:
            return (
                'Memory ran out outside the forward and backward passes, so micro_batch="auto" cannot help. Try a '
                "smaller model, an optimizer with less state, or fused=True."
            )
        return f'Passes of up to {most} examples do not fit in memory. Try micro_batch={most // 2}, or "auto".'

    def state_dict(self) -> dict[str, Any]:
        return {"setting": self.setting, "size": self.size}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """With the same setting, the saved size is in force again. Another setting starts afresh."""
        if state is not None and state["setting"] == self.setting:
            self.size = state["size"]

    def changes_since(self, state: Mapping[str, Any] | None) -> list[Change]:
        """For a run's record. A checkpoint from before there were micro-batches has no `state`."""
        old = None if state is None else state["setting"]
        return [] if old == self.setting else [Change("micro_batch", old, self.setting)]


WHOLE_BATCHES = MicroBatch(None, CPU, (), lambda: ForwardState((), ()))


def _part_of(batch: Batch, rows: slice) -> Batch:
    return batch._replace(
        data=sliced(batch.data, batch.examples, rows),
        examples=rows.stop - rows.start,
        loaded=None if batch.loaded is None else sliced(batch.loaded, batch.examples, rows),
        first_row=batch.first_row + rows.start,
    )
