"""Gradient reducers for several ranks: each runs its own batches of a window, and all get the gradient of the whole."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of, map_tensors
from treadle.data.sources.windows import Batch, Window
from treadle.distributed.communicator import Communicator
from treadle.distributed.models import replicated_buffers
from treadle.distributed.sharding import is_sharded, local
from treadle.training.step.buckets import GradientBuckets
from treadle.training.step.forward import Output
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.phases import PhaseState
from treadle.training.step.reducer import AbandonedElsewhere, GradientReducer


class AllReduce(GradientReducer):
    """Adds up the ranks' gradients, and divides the sum by the count of all ranks."""

    needs_every_batch = True

    def __init__(
        self, phase: PhaseState, model: nn.Module, buckets: GradientBuckets, communicator: Communicator
    ) -> None:
        super().__init__(phase)
        self._model, self._buckets, self._communicator = model, buckets, communicator
        self.can_abandon = False  # except from `start` until the ranks meet

    def start(self, window: Window) -> Iterable[Batch]:
        batches = [batch for batch in self._own_batches(window) if not batch.is_empty]
        self._buckets.prepare()
        self.can_abandon = True
        return super().start(dataclasses.replace(window, batches=batches))

    def during_backward(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        """The all-reduce overlaps with the last backward pass of the step."""
        is_last = (batch.number, batch.first_row) == max(self._sizes)
        return self._buckets.sent_when_full(self._divisor or 1.0) if is_last else contextlib.nullcontext()

    def finish(self, is_finite: bool) -> tuple[float, bool]:
        scale = self._divisor or 1.0  # undoes this rank's estimate
        counts, finite, complete, too_many = self._meet(scale, is_finite)
        if any(too_many):
            raise AbandonedElsewhere(self._discard(too_many))
        count = sum(counts)
        self._buckets.receive(scale, divisor=1.0 if self._summed else count or 1.0, is_complete=all(complete))
        if all(finite):
            self._communicator.broadcast_tensors_now(getattr(module, name) for module, name in self._buffers)
        return count, all(finite)

    def on_all_ranks(self, is_true: bool) -> bool:
        return all(each for [each] in self._communicator.all_gather(is_true))

    def abandon(self, examples: int) -> int:
        """The others go on to their `finish`, where this rank meets them with as many buckets sent as they have."""
        return self._discard(self._meet(0.0, True, too_many=examples)[-1])

    def _meet(self, scale: float, is_finite: bool, too_many: int = 0) -> list[tuple[float, ...]]:
        """Send the rest of the gradients. Returns the four numbers that the ranks report, each for all ranks."""
        self.can_abandon = False
        self._buckets.send_rest(scale)
        reports = self._communicator.all_gather(self._count, is_finite, self._buckets.hold_everything, too_many)
        return list(zip(*reports, strict=True))

    def _discard(self, too_many: Iterable[float]) -> int:
        self._buckets.discard()
        return int(min(filter(None, too_many)))

    @functools.cached_property
    def _buffers(self) -> list[tuple[nn.Module, str]]:
        """The buffers that follow rank 0 after every step, because they affect training and only its are saved.

        A norm's running statistics do not affect it. The list is made after a first pass, which may create buffers.
        """
        buffers = replicated_buffers(self._model)
        return [(module, name) for module, name in buffers if not isinstance(module, torch_compat.NormBase)]

    def _of_all_ranks(self, values: list[tuple[float, float]]) -> list[tuple[float, float]]:
        return [value for of_rank in self._communicator.all_gather_object(values) for value in of_rank]

    def _own_batches(self, window: Window) -> list[Batch]:
        return [batch for batch in window.batches if self._communicator.owns(batch.number)]

    def _estimate_count(self, batch: Batch, count: float) -> float:
        return self._communicator.world_size * super()._estimate_count(batch, count)


class LockstepReduce(AllReduce):
    """For a model that communicates in every pass: one that FSDP has sharded, or one with SyncBatchNorm.

    Every rank makes every pass, on a stand-in if it has no batch. FSDP averages its gradients in each backward
    pass, so all ranks must divide their losses by the same estimate.
    """

    def start(self, window: Window) -> Iterator[Batch]:
        self._shared_estimate = 0.0
        for batch in super().start(window):
            self._passes_left -= 1
            with _outputs_of(self._model) as outputs:  # of the forward pass that the caller now makes
                self._outputs = outputs
                yield batch

    def weighted_loss(self, batch: Batch, output: Output, count: float) -> Tensor | None:
        count_of_all = sum(each for [each] in self._communicator.all_gather(count))
        self._shared_estimate = self._shared_estimate or count_of_all * (1 + self._passes_left)
        if count:
            return super().weighted_loss(batch, output, count)
        # A backward pass of zeros. It starts from the model's outputs, because the loss may be 0 / 0.
        roots: list[Any] = self._outputs or [output.loss]
        zero: Any = 0 * sum(root.sum() for root in roots if root is not None)
        return zero  # type: ignore[no-any-return]

    def during_backward(self, batch: Batch) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def finish(self, is_finite: bool) -> tuple[float, bool]:
        count, is_finite = super().finish(is_finite)
        if count and is_finite:
            correction = self._communicator.world_size * (1.0 if self._summed else self._shared_estimate / count)
            for parameter in filter(is_sharded, parameters_of(self._optimizer)):
                if parameter.grad is not None:
                    local(parameter.grad).mul_(correction)
        return count, is_finite

    def _own_batches(self, window: Window) -> list[Batch]:
        own = with_stand_ins(super()._own_batches(window), self._communicator)
        self._passes_left = sum(not batch.is_empty for batch in own)
        return own

    def _estimate_count(self, batch: Batch, count: float) -> float:
        return self._shared_estimate


def with_stand_ins(own: list[Batch], communicator: Communicator) -> list[Batch]:
    """This rank's batches, with a stand-in for each pass that only other ranks would make. All ranks must call this."""
    reports = communicator.all_gather(len(own), any(batch.is_empty for batch in own))
    passes = int(max(length for length, _ in reports))
    if all(length == passes and not has_empty for length, has_empty in reports):
        return own
    return [_or_stand_in(batch, communicator) for batch in own + [Batch(None, 0)] * (passes - len(own))]


def _or_stand_in(batch: Batch, communicator: Communicator) -> Batch:
    """`batch`, or if it is empty while another rank has one, a copy of that."""
    empty = [bool(each) for [each] in communicator.all_gather(batch.is_empty)]
    if all(empty) or not any(empty):
        return batch
    giver = empty.index(False)
    offered = (map_tensors(Tensor.cpu, batch.data), batch.examples) if giver == communicator.rank else (None, 0)
    data, examples = communicator.all_gather_object(offered)[giver]
    return Batch(data, examples, batch.number, is_stand_in=True) if batch.is_empty else batch


@contextlib.contextmanager
def _outputs_of(model: nn.Module) -> Iterator[list[Tensor]]:
    """A context that collects those of the model's outputs that have a gradient."""
    outputs: list[Tensor] = []

    def collect(_: nn.Module, __: Any, output: Any) -> None:
        outputs.extend(leaf for _, leaf in leaves_of(output) if isinstance(leaf, Tensor) and leaf.requires_grad)

    with model.register_forward_hook(collect):
        yield outputs
