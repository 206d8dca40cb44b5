"""The step of one rank among several: its own batches of the window, and then the gradients of all."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from treadle.core.batch import leaves_of
from treadle.core.errors import NonFiniteError
from treadle.core.modules import without_ddp
from treadle.data.readers.fetch import NOTHING, Counted, is_something
from treadle.distributed.communicator import Communicator
from treadle.distributed.models import whole_buffers
from treadle.distributed.sharding import is_sharded, local
from treadle.training.step.buckets import Gradients
from treadle.training.step.forward import Output
from treadle.training.step.means import BatchMetrics
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.stand_ins import or_stand_in
from treadle.training.step.train_step import Key, Skip, TrainStep


class SharedUpdate(TrainStep):
    """Each rank divides its losses by a unit, and the sum over the ranks is corrected to the true count.

    A sharded model, or one with SyncBatchNorm, talks to the other ranks in each pass. So there every rank makes every
    pass, if need be on a stand-in that counts for nothing, and all use one unit.
    """

    def __init__(self, *arguments: Any, ranks: Communicator, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ranks, self.gradients = ranks, Gradients(self.model, self.optimizer, ranks)
        ranks.after_failure.append(self.gradients.abandon)
        self._called = without_ddp(self.model)
        self._real: list[bool] = []  # for each pass that is yet to come
        self._common_unit = 0.0
        self._unsound: NonFiniteError | bool = False

    def __call__(self, window: Sequence[Counted], step: int, key: Key | None = None) -> Skip | None:
        assert key is not None
        seed, epoch, numbers = key
        own = [(number, item) for number, item in zip(numbers, window, strict=True) if self.ranks.share.has(number)]
        own += [(0, NOTHING)] * (-(-len(window) // self.ranks.count) - len(own))
        turns = [(number, or_stand_in(item, self.ranks), is_something(item)) for number, item in own]
        turns = [turn for turn in turns if is_something(turn[1])]
        self._real, self._common_unit, self._unsound = [is_real for *_, is_real in turns], 0.0, False
        self.gradients.prepare()
        return super().__call__([item for _, item, _ in turns], step, (seed, epoch, [number for number, *_ in turns]))

    def _forward(self, batch: Any, examples: int) -> tuple[Output, float]:
        is_real = self._real.pop(0)
        if not self.ranks.in_lockstep:
            return self.objective(self._called, batch, examples)
        with _outputs_of(self._called) as outputs:
            output, count = self.objective(self._called, batch, examples)
        count *= is_real
        of_all = sum(each for [each] in self.ranks.all_gather(count))
        self._common_unit = self._common_unit or of_all * (1 + len(self._real))
        if not count:  # not through the loss, which may be 0 / 0
            roots: list[Any] = outputs or [output.loss]
            super()._backward(0 * sum(each.sum() for each in roots if each is not None), 0.0)  # type: ignore[arg-type]
        return output, count

    def _unit(self, count: float, rest: Sequence[Counted]) -> float:
        return self._common_unit or self.ranks.count * super()._unit(count, rest)

    def _is_sound(self, reading: BatchMetrics) -> bool:
        """The verdict waits until the others can hear it."""
        try:
            self._unsound = self._unsound or not super()._is_sound(reading)
        except NonFiniteError as error:
            self._unsound = error
        return True

    def _backward(self, loss: Tensor, unit: float) -> None:
        is_last = not self._real and not self.ranks.in_lockstep
        with self.gradients.arriving(unit or 1.0) if is_last else contextlib.nullcontext():
            super()._backward(loss, unit)

    def _finish_gradients(self, total: float, unit: float) -> Skip | None:
        if isinstance(self._unsound, NonFiniteError):
            raise self._unsound
        total, is_unsound, is_plain = self._exchange(total, unit or 1.0)
        summed = self.objective.summed
        self.gradients.receive(unit or 1.0, 1.0 if summed else total or 1.0, is_plain=is_plain)
        if is_unsound:
            return Skip.NON_FINITE
        if total and self.ranks.in_lockstep:
            for parameter in filter(is_sharded, parameters_of(self.optimizer)):
                if parameter.grad is not None:  # FSDP has taken the mean over the ranks
                    local(parameter.grad).mul_(self.ranks.count * (1.0 if summed else self._common_unit / total))
        self.ranks.broadcast_tensors_now(getattr(part, name) for part, name in self._shaping_buffers)
        return super()._finish_gradients(total, 0.0)

    def _exchange(self, count: float, factor: float) -> tuple[float, bool, bool]:
        """Send the gradients. Returns the count of all ranks, whether any is unsound, and whether all are plain.

        On a CPU a meeting would add a third to a small step, so there the last bucket says whether one is needed.
        """
        ranks, gradients, is_unsound = self.ranks, self.gradients, bool(self._unsound or self._spoilt_buffers())
        gradients.send(factor, count, wants_meeting=is_unsound or any(ranks.news()))
        is_carried = gradients.can_carry and not (ranks.in_lockstep or self.others)
        if is_carried and ranks.before_failure is not None:
            total, must_meet = gradients.carried()
            if not must_meet:
                ranks.heard = [0, 0, 0]
                return total, False, True
        counts, unsound, plain = zip(*ranks.all_gather(count, is_unsound, gradients.is_plain), strict=True)
        ranks.before_failure = gradients.call_for_meeting if is_carried else None  # as all ranks now know
        return gradients.carried()[0] if is_carried else sum(counts), any(unsound), all(plain)

    @functools.cached_property
    def _shaping_buffers(self) -> list[tuple[nn.Module, str]]:
        """Buffers that may shape training follow rank 0, whose alone are saved. A norm's statistics do not shape it."""
        return [each for each in whole_buffers(self.model) if not isinstance(each[0], nn.modules.batchnorm._NormBase)]


@contextlib.contextmanager
def _outputs_of(model: nn.Module) -> Iterator[list[Tensor]]:
    outputs: list[Tensor] = []

    def note(_: nn.Module, __: Any, output: Any) -> None:
        outputs.extend(leaf for _, leaf in leaves_of(output) if isinstance(leaf, Tensor) and leaf.requires_grad)

    with model.register_forward_hook(note):
        yield outputs
