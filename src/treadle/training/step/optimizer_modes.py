"""Optimizers with `train()` and `eval()`. The schedule-free ones have other weights in each mode."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from treadle.training.step.optimizers import parameters_of


class OptimizerModes:
    """Switches those of some optimizers that have modes."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self._optimizers = [
            each for each in optimizers if all(callable(getattr(each, m, None)) for m in ("train", "eval"))
        ]
        self._is_training = False

    def __bool__(self) -> bool:
        return bool(self._optimizers)

    def train(self) -> None:
        for optimizer in self._optimizers:
            optimizer.train()
        self._is_training = True

    def eval(self) -> None:
        for optimizer in self._optimizers:
            optimizer.eval()
        self._is_training = False

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Switching there and back rounds the weights, so during training they are put back from a copy."""
        was_training = self._is_training
        parameters = [p for optimizer in self._optimizers for p in parameters_of(optimizer) if p.requires_grad]
        saved = [(p, p.detach().clone()) for p in parameters if was_training and not torch.nn.parameter.is_lazy(p)]
        if was_training:
            self.eval()
        try:
            yield
        finally:
            if was_training:
                self.train()
            with torch.no_grad():
                for parameter, value in saved:
                    parameter.copy_(value)
