"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.modules import bare_name
from treadle.distributed.sharding import local, reshard, sharded_like


class WeightAverage:
    """The moving average of a model's trainable parameters. Buffers are those of the live model."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.reset()

    def reset(self) -> None:
        """Forget the average. `start` begins another from the weights as they are then."""
        self._averages: dict[str, Tensor] = {}
        self._parameters: dict[str, Tensor] = {}
        self._not_averaged: dict[str, Tensor] = {}  # frozen or lazy, for now
        self._versions_at_finish: list[int] | None = None

    def start(self) -> None:
        """Begin, or carry on from an earlier fit if the weights are as that left them."""
        if self._weights_were_replaced():
            self.reset()
        self._versions_at_finish = None
        parameters = {bare_name(self.model, name): p for name, p in self.model.named_parameters()}
        self._parameters = {name: parameters[name] for name in self._averages}
        self._not_averaged = {name: p for name, p in parameters.items() if name not in self._averages}
        self._add_trainable()

    def finish(self) -> None:
        """Remember the weights as `fit` leaves them. If the user then loads others, the average no longer applies."""
        self._versions_at_finish = [torch_compat.version_of(parameter) for parameter in self._parameters.values()]

    def is_current(self) -> bool:
        """Whether the weights are as a fit left them."""
        return self._versions_at_finish is not None and not self._weights_were_replaced()

    @torch.no_grad()
    def update(self) -> None:
        self._add_trainable()
        if averages := list(map(local, self._averages.values())):
            live = [local(p).to(average.dtype) for p, average in zip(self._parameters.values(), averages, strict=True)]
            torch_compat.foreach_lerp_(averages, live, 1 - self.decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """A context in which the model has the averaged weights."""
        if self._weights_were_replaced():
            self.reset()
        reshard(self.model)
        own = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        try:
            self._assign(self._averages)
            yield
        finally:
            reshard(self.model)
            self._assign(own)
            if self._versions_at_finish is not None:
                self.finish()

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        live = {bare_name(self.model, name): p for name, p in self.model.named_parameters()}
        self._averages = {k: sharded_like(live[k], each.to(live[k].device, copy=True)) for k, each in state.items()}
        self.start()

    def _add_trainable(self) -> None:
        """Begin to average the parameters that have been unfrozen, or that a lazy layer has made."""
        ready = [name for name, p in self._not_averaged.items() if p.requires_grad and not nn.parameter.is_lazy(p)]
        for name in ready:
            parameter = self._parameters[name] = self._not_averaged.pop(name)
            # At decay 0.999, an average held in 16 bits would never move.
            wide = torch.promote_types(parameter.dtype, torch.float32)
            self._averages[name] = parameter.detach().to(wide, copy=True)

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._parameters[name].copy_(value)

    def _weights_were_replaced(self) -> bool:
        return self._versions_at_finish is not None and self._versions_at_finish != [
            torch_compat.version_of(p) for p in self._parameters.values()
        ]
