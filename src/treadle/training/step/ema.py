"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.modules import bare_name
from treadle.distributed.sharding import local, reshard, sharded_like


class WeightAverage:
    """The average of a model's trainable parameters. Buffers follow the live model, so need no copy."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = model
        self.decay = decay
        self.reset()

    def reset(self) -> None:
        """Forget the average. `start` begins another from the weights as they are then."""
        self._averages: dict[str, Tensor] = {}
        self._live: dict[str, Tensor] = {}
        self._waiting: dict[str, Tensor] = {}  # frozen or lazy, for now
        self._left: list[int] | None = None

    def start(self) -> None:
        """Begin, or carry on from an earlier fit if the weights are as that left them."""
        if self._outdated():
            self.reset()
        self._left = None
        parameters = {bare_name(self.model, name): p for name, p in self.model.named_parameters()}
        self._live = {name: parameters[name] for name in self._averages}
        self._waiting = {name: p for name, p in parameters.items() if name not in self._averages}
        self._adopt()

    def finish(self) -> None:
        """Note the weights as a fit leaves them, to notice the user loading others."""
        self._left = [torch_compat.version_of(parameter) for parameter in self._live.values()]

    def is_current(self) -> bool:
        """Whether the weights are as a fit left them."""
        return self._left is not None and not self._outdated()

    @torch.no_grad()
    def update(self) -> None:
        self._adopt()
        if averages := list(map(local, self._averages.values())):
            live = [local(p).to(average.dtype) for p, average in zip(self._live.values(), averages, strict=True)]
            torch_compat.foreach_lerp_(averages, live, 1 - self.decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights, and then its own again."""
        if self._outdated():
            self.reset()
        reshard(self.model)
        own = {name: parameter.detach().clone() for name, parameter in self._live.items()}
        try:
            self._assign(self._averages)
            yield
        finally:
            reshard(self.model)
            self._assign(own)
            if self._left is not None:
                self.finish()

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.reset()
        live = {bare_name(self.model, name): p for name, p in self.model.named_parameters()}
        self._averages = {k: sharded_like(live[k], each.to(live[k].device, copy=True)) for k, each in state.items()}
        self.start()

    def _adopt(self) -> None:
        ready = [name for name, p in self._waiting.items() if p.requires_grad and not nn.parameter.is_lazy(p)]
        for name in ready:
            parameter = self._live[name] = self._waiting.pop(name)
            # At decay 0.999, an average held in 16 bits would never move.
            wide = torch.promote_types(parameter.dtype, torch.float32)
            self._averages[name] = parameter.detach().to(wide, copy=True)

    @torch.no_grad()
    def _assign(self, values: Mapping[str, Tensor]) -> None:
        for name, value in values.items():
            self._live[name].copy_(value)

    def _outdated(self) -> bool:
        return self._left is not None and self._left != [torch_compat.version_of(p) for p in self._live.values()]
