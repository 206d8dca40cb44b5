"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.errors import ConfigError, one_of, real_number
from treadle.core.modules import bare_name, in_training_mode, unwrapped
from treadle.distributed.sharding import local, reshard, sharded_like

_A_DECAY = "a decay from 0 to below 1, such as 0.999"


@dataclass(frozen=True)
class EMA:
    """An exponential moving average of the weights, for the Trainer's `ema`.

    Attributes:
        decay: The share of the average that an update keeps, or a function that gives it for update `n`, from 1.
        warmup: Whether update `n` uses at most `(1 + n) / (10 + n)`, so that the first weights are soon forgotten.
    """

    decay: float | Callable[[int], float]
    warmup: bool = False

    def __post_init__(self) -> None:
        one_of("warmup", self.warmup, (False, True))
        decay_at(self, 1)


def as_ema(ema: float | EMA) -> EMA:
    """Resolve the Trainer's `ema` argument."""
    if callable(ema):
        raise ConfigError("ema is a function. For a decay that changes with the step, pass treadle.EMA(function).")
    return ema if isinstance(ema, EMA) else EMA(real_number("ema", ema, f"{_A_DECAY}, or None", below=1))


def decay_at(rule: EMA, update: int) -> float:
    if callable(rule.decay):
        decay = real_number(f"ema's decay({update})", float(rule.decay(update)), _A_DECAY, below=1)
    else:
        decay = real_number("ema's decay", rule.decay, _A_DECAY, below=1)
    return min(decay, (1 + update) / (10 + update)) if rule.warmup else decay


def ema_setting(rule: EMA) -> float | str:
    """What a resume compares. A function is known by some of its values."""
    if callable(rule.decay):
        return "decays of " + ", ".join(f"{decay_at(rule, 10**power):.9g}" for power in range(7))
    return f"{rule.decay} with warm-up" if rule.warmup else float(rule.decay)


class WeightAverage:
    """The moving average of a model's trainable parameters and floating-point buffers. The rest is the live model's."""

    def __init__(self, model: nn.Module, rule: EMA) -> None:
        self.model, self.rule = model, rule
        self.reset()

    def reset(self) -> None:
        """Forget the average. `start` begins another from the weights as they are then."""
        self.updates = 0
        self._parameters: dict[Tensor, Tensor] = {}  # from each parameter to its average
        self._not_averaged: list[Tensor] = []  # frozen or lazy, for now
        # Buffers go by name, since a module may replace them. One that is None or lazy has no average yet.
        self._buffer_places: dict[str, tuple[nn.Module, str]] | None = None
        self._buffers: dict[str, Tensor] = {}
        self._versions_at_finish: list[int] | None = None
        self._is_applied = False

    def start(self) -> None:
        """Begin, or carry on from an earlier fit if the weights are as that left them."""
        if self._weights_were_replaced():
            self.reset()
        self._versions_at_finish = None
        self._not_averaged = [parameter for parameter in self.model.parameters() if parameter not in self._parameters]
        if self._buffer_places is None:
            self._buffer_places = {name: at for name, at in self._saved_buffers().items() if _can_average(getattr(*at))}
        self._add_trainable()
        self._pair_buffers()

    def finish(self) -> None:
        """Remember the weights as `fit` leaves them. If the user then loads others, the average no longer applies."""
        self._versions_at_finish = self._versions()

    @property
    def is_finished(self) -> bool:
        return self._versions_at_finish is not None

    def is_current(self) -> bool:
        """Whether the weights are as a fit left them."""
        return self.is_finished and not self._weights_were_replaced()

    def parameters(self) -> list[Tensor]:
        """The model's parameters that have an average."""
        return list(self._parameters)

    def buffers(self) -> list[Tensor]:
        return list(self._buffers.values())

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        self._add_trainable()
        if pairs := [*self._parameters.items(), *self._pair_buffers()]:
            averages = [local(average) for _, average in pairs]
            values = [local(live).to(average.dtype) for live, average in pairs]
            torch_compat.foreach_lerp_(averages, values, 1 - decay_at(self.rule, self.updates))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which the model has the averaged weights."""
        if self._is_applied:
            yield
            return
        if self._weights_were_replaced():
            self.reset()
        reshard(self.model)
        own = self._swap_in(dict(self._parameters), dict(self._buffers))
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            reshard(self.model)
            self._swap_in(*own, keeps_old=False)
            if self.is_finished:
                self.finish()

    def state_dict(self) -> dict[str, Any]:
        parameters = {
            name: self._parameters[p] for name, p in self._named_parameters().items() if p in self._parameters
        }
        about = {"updates": self.updates, "buffers": list(self._buffer_places or ())}
        return {"ema": parameters | self._buffers, "ema_progress": about}

    def load_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        self.reset()
        if (averages := checkpoint["ema"]) is not None:
            # A run from before buffers were averaged has no "ema_progress", and goes on without averaging any.
            about = checkpoint.get("ema_progress") or {"updates": checkpoint["position"]["step"], "buffers": []}
            places, parameters = self._saved_buffers(), self._named_parameters()
            self.updates = about["updates"]
            self._buffer_places = {name: places[name] for name in about["buffers"] if name in places}
            for name, average in averages.items():
                if name in parameters:
                    live = parameters[name]
                    self._parameters[live] = sharded_like(live, average.to(live.device, copy=True))
                elif name in self._buffer_places:
                    self._buffers[name] = average.to(getattr(*places[name]).device, copy=True)
        self.start()

    def _add_trainable(self) -> None:
        """Begin to average the parameters that have been unfrozen, or that a lazy layer has made."""
        if ready := [p for p in self._not_averaged if p.requires_grad and not nn.parameter.is_lazy(p)]:
            self._parameters |= {parameter: _first_average(parameter) for parameter in ready}
            self._not_averaged = [parameter for parameter in self._not_averaged if parameter not in self._parameters]

    def _pair_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Each buffer with its average, which begins again if the buffer has been made or has changed its shape."""
        pairs = []
        for name, place in (self._buffer_places or {}).items():
            live = getattr(*place, None)
            if live is None or nn.parameter.is_lazy(live) or not (live.is_floating_point() or live.is_complex()):
                self._buffers.pop(name, None)
                continue
            if name not in self._buffers or self._buffers[name].shape != live.shape:
                self._buffers[name] = _first_average(live)
            pairs.append((live, self._buffers[name]))
        return pairs

    @torch.no_grad()
    def _swap_in(
        self, parameters: dict[Tensor, Tensor], buffers: dict[str, Tensor], *, keeps_old: bool = True
    ) -> tuple[dict[Tensor, Tensor], dict[str, Tensor]]:
        """Give the model these values, and return copies of those that it had."""
        # Layers that merge weights in eval mode, as some LoRA layers do, must be given theirs unmerged.
        is_training = unwrapped(self.model).training
        with contextlib.nullcontext() if is_training else in_training_mode(self.model):
            places = {name: place for name, place in (self._buffer_places or {}).items() if name in buffers}
            live = {name: buffer for name, place in places.items() if (buffer := getattr(*place, None)) is not None}
            old_parameters = {parameter: parameter.detach().clone() for parameter in parameters if keeps_old}
            old_buffers = {name: buffer.clone() for name, buffer in live.items() if keeps_old}
            for parameter, value in parameters.items():
                parameter.copy_(value)
            for name, buffer in live.items():
                if buffer.shape == buffers[name].shape and 0 not in buffer.stride():  # an expanded one is a constant
                    buffer.copy_(buffers[name])
        return old_parameters, old_buffers

    def _named_parameters(self) -> dict[str, Tensor]:
        return {bare_name(self.model, name): parameter for name, parameter in self.model.named_parameters()}

    def _saved_buffers(self) -> dict[str, tuple[nn.Module, str]]:
        """The module and attribute of each buffer that a `state_dict` has or may come to have, by its name there."""
        return {
            bare_name(self.model, path): (module, name)
            for path, (module, name) in torch_compat.buffer_places(self.model).items()
            if name not in torch_compat.unsaved_buffer_names(module) and not _is_pruning_mask(module, name)
        }

    def _versions(self) -> list[int]:
        return [torch_compat.version_of(parameter) for parameter in self._parameters]

    def _weights_were_replaced(self) -> bool:
        return self._versions_at_finish not in (None, self._versions())


def _is_pruning_mask(module: nn.Module, name: str) -> bool:
    """An average of such masks would bring back what has been pruned since."""
    return name.endswith("_mask") and hasattr(module, f"{name.removesuffix('_mask')}_orig")


def _can_average(buffer: Tensor | None) -> bool:
    """Not a mask of infinities, whose average would be NaN."""
    if buffer is None or nn.parameter.is_lazy(buffer) or buffer.is_meta:
        return True
    is_plain = buffer.layout == torch.strided and buffer.dtype.itemsize > 1 and buffer.numel() > 0
    return is_plain and (buffer.is_floating_point() or buffer.is_complex()) and bool(local(buffer).isfinite().all())


def _first_average(tensor: Tensor) -> Tensor:
    """In at least 32 bits: at decay 0.999, an average held in 16 would never move."""
    return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
