"""One step: the only place where gradients are computed and weights change."""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.errors import ConfigError
from treadle.core.seeds import RngStream, reseed
from treadle.data.readers.fetch import Counted
from treadle.distributed.sharding import local
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import Forward, Output
from treadle.training.step.means import BatchMetrics, read_off_device, reading_of
from treadle.training.step.nonfinite import NonFiniteGuard, clip, gradient_norm, non_finite
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.schedules import Schedule, Unit
from treadle.training.stepper import Stepper

Key = tuple[int, int, Sequence[int]]  # what decides a window's draws: a seed, an epoch, and its batches' numbers

MOST_IDLE = 100  # tries in a row without an update

_NO_GRADIENT = (
    "the training loss is None or has no gradient. Compute it from the model's output with tensor operations, "
    "outside torch.no_grad, and leave some parameters with requires_grad=True."
)


class Skip(enum.Enum):
    """Why a window of batches made no step."""

    EMPTY = enum.auto()  # every count was 0
    OVERFLOW = enum.auto()  # the fp16 scale was too large, and has been lowered
    NON_FINITE = enum.auto()  # with on_nonfinite="skip"


class TrainStep:
    """One optimizer with all that belongs to it, and the step that it makes on a window of batches."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        objective: Forward,
        *,
        schedule: Schedule | None = None,
        clip_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        average: WeightAverage | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.objective = objective
        self.schedule = schedule
        self.clip_norm = clip_norm
        self.scaler = scaler
        self.average = average
        self.skip_nonfinite = skip_nonfinite
        self.parts = [self]  # one for each optimizer
        self.name, self.every, self.place = "", 1, 0  # as one of several phases
        self.others: list[torch.optim.Optimizer] = []  # those of the other phases
        self.left_out: Skip | None = None  # why a phase had no part in the last step, though others had
        self.watch: NonFiniteGuard | None = None  # a run sets it, and skipping needs it
        self.lr: float | None = None  # of the last step
        self._stepper = Stepper(optimizer)
        self._readings: list[BatchMetrics] = []

    def __call__(self, window: Sequence[Counted], step: int, key: Key | None = None) -> Skip | None:
        """Make step number `step`, or say why not. Without a key, the global generators run on as they are."""
        readings: list[BatchMetrics] = []
        total = unit = 0.0
        if self.skip_nonfinite and self.watch:
            self.watch.keep_buffers()

        self._stepper.zero_grad()
        for number, (batch, examples) in enumerate(window):
            if batch is None and not examples:  # the Loader skipped all of it
                continue
            if key is not None:
                reseed(key[0], RngStream.STEP, key[1], key[2][number], self.place)
            output, count = self._forward(batch, examples)
            if count == 0:
                continue
            if (loss := output.loss) is None or not loss.requires_grad:
                raise ConfigError(_NO_GRADIENT)
            readings.append(reading := reading_of(output, count, self.objective.summed, step))
            if not self._is_sound(reading):
                return self._skip(Skip.NON_FINITE)
            total += count
            if not self.objective.summed:
                unit = unit or self._unit(count, window[number:])
                loss = loss if count == unit else loss * (count / unit)
            self._backward(loss, unit)
        skip = self._finish_gradients(total, unit)
        if skip is None or skip is Skip.OVERFLOW:  # an overflow leaves the losses themselves sound
            self._readings += readings
        if skip is not None:
            return self._skip(skip)

        if key is not None and (self.schedule is not None or self._stepper.runs_other_code):
            reseed(key[0], RngStream.UPDATE, step, self.place)
        self.lr = float(self.optimizer.param_groups[0].get("lr") or 0.0)
        if self.scaler is None:
            self._stepper.step()
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.schedule is not None:
            self.schedule.tick("step")
        if self.average is not None:
            self.average.update()
        return None

    @contextlib.contextmanager
    def others_resting(self) -> Iterator[None]:
        """A context in which what only other phases train gets no gradient."""
        own = {id(parameter) for parameter in parameters_of(self.optimizer)}
        resting = [p for other in self.others for p in parameters_of(other) if p.requires_grad and id(p) not in own]
        for parameter in resting:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in resting:
                parameter.requires_grad = True

    def schedules(self, unit: Unit) -> list[Schedule]:
        return [part.schedule for part in self.parts if part.schedule is not None and part.schedule.unit == unit]

    def take_readings(self) -> list[BatchMetrics]:
        """What the batches since the last call reported, as numbers. This waits for the device."""
        readings, self._readings = self._readings, []
        read_off_device(readings)
        for reading in readings:
            if not math.isfinite(loss := reading.terms["loss"]):
                raise non_finite(f"the loss of step {reading.step} is {loss}")
        return readings

    def forget_readings(self) -> None:
        """Drop what a run that failed left unread."""
        self._readings = []

    def _forward(self, batch: Any, examples: int) -> tuple[Output, float]:
        return self.objective(self.model, batch, examples)

    def _unit(self, count: float, rest: Sequence[Counted]) -> float:
        """What a window's losses are divided by. Later counts are not known yet, so it is a guess at their sum."""
        return count if len(rest) == 1 else count / max(rest[0][1], 1) * sum(max(n, 1) for _, n in rest)

    def _backward(self, loss: Tensor, unit: float) -> None:
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()

    def _spoilt_buffers(self) -> bool:
        return bool(self.skip_nonfinite and self.watch and self.watch.first_non_finite(parameters=False))

    def _is_sound(self, reading: BatchMetrics) -> bool:
        """Whether to go on with a loss. One still on the device is judged later, by `take_readings`."""
        loss = reading.terms["loss"]
        if (type(loss) is not float and not self.skip_nonfinite and self.scaler is None) or math.isfinite(loss):
            return True
        if self.skip_nonfinite:
            return False
        what = f"the loss of step {reading.step} is {float(loss)}"
        if reading.step > 1 and not all(local(p).isfinite().all() for p in parameters_of(self.optimizer)):
            what += f", as a gradient at or just before step {reading.step - 1} left weights that are not finite"
        raise non_finite(what)

    def _finish_gradients(self, total: float, unit: float) -> Skip | None:
        """Make the gradients those of the window's mean loss, then check and clip them."""
        if total == 0:
            return Skip.EMPTY
        if self._spoilt_buffers():
            return Skip.NON_FINITE
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        if unit and unit != total:
            for parameter in parameters_of(self.optimizer):
                if parameter.grad is not None:
                    parameter.grad.mul_(unit / total)
        checks = self.scaler is not None or self.skip_nonfinite
        if not checks and self.clip_norm is None:
            return None
        norm = gradient_norm(parameters_of(self.optimizer))
        if checks and not math.isfinite(norm):
            if self.scaler is None:
                return Skip.NON_FINITE
            self.scaler.update()
            return Skip.OVERFLOW
        if self.clip_norm is not None:
            clip(parameters_of(self.optimizer), self.clip_norm, norm)
        return None

    def _skip(self, reason: Skip) -> Skip:
        self._stepper.zero_grad()
        if self.skip_nonfinite and self.watch:
            self.watch.restore_buffers()
        return reason
