"""An optimizer's `zero_grad` and `step`, less the profiler annotations while nobody is profiling.

Torch wraps both in annotations that take a twentieth of a small model's step. They are left out only for torch's
own optimizers, and only while no hook, patch or profiler could notice.
"""

import importlib
from typing import Any

import torch
from torch.autograd import profiler

_torch_optimizer: Any = importlib.import_module("torch.optim.optimizer")


class Stepper:
    """Calls an optimizer in the cheapest way that does the same."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        kind: Any = type(optimizer)
        is_stock = kind.__module__.startswith("torch.optim.") and _is_torchs(kind.step, "profile_hook_step")
        self._step = kind.step.__wrapped__ if is_stock else None
        self.runs_other_code = True  # whether anything but torch's arithmetic takes part in a step, or watches it
        patch = vars(optimizer).get("step")  # a scheduler adds one, only to note that `step` was called
        self._harmless_patch = patch if _is_torchs(patch, "patch_track_step_called") else None
        self._global_hooks = _torch_optimizer._global_optimizer_pre_hooks, _torch_optimizer._global_optimizer_post_hooks

    def zero_grad(self) -> None:
        """Begin a step."""
        own = vars(self.optimizer)
        self.runs_other_code = bool(
            self._step is None
            or own.get("step") is not self._harmless_patch
            or "zero_grad" in own
            or own["_optimizer_step_pre_hooks"]
            or own["_optimizer_step_post_hooks"]
            or any(self._global_hooks)
            or profiler._is_profiler_enabled
        )
        if self.runs_other_code:
            self.optimizer.zero_grad()
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        if self._step is None or self.runs_other_code:
            self.optimizer.step()
        else:
            self._step(self.optimizer)
            vars(self.optimizer)["_opt_called"] = True  # as the scheduler's patch would have noted


def _is_torchs(function: Any, made_by: str) -> bool:
    """Whether `function` is the wrapper that torch makes in `made_by`. Its name is copied, so ask its code."""
    return hasattr(function, "__code__") and f"{made_by}.<locals>" in function.__code__.co_qualname
