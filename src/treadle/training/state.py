"""Everything that learns: the model, its optimizers and its weight average, checked and on their device."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.device import choose_device, device_of
from treadle.core.errors import CheckpointError, ConfigError, one_of, real_number, whole_number
from treadle.core.modules import bare_name, bare_state, start_training
from treadle.core.tensors import tied_key
from treadle.distributed.sharding import gathered, sharded_like
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import PRECISIONS, LossFunction, StepFunction, forward_for
from treadle.training.step.optimizers import (
    align_state,
    check_optimizer,
    parameters_of,
    refuse_foreign_parameters,
    refuse_mixed_sharding,
)
from treadle.training.step.phases import Phase, PhaseState, check_phases
from treadle.training.step.schedules import as_schedule


class TrainState:
    """The arguments are the Trainer's.

    Attributes:
        modules: The model and any loss module, under the names that a checkpoint gives them.
        phases: One for each optimizer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[Phase],
        loss_fn: LossFunction | None,
        *,
        step: StepFunction | None = None,
        scheduler: Any = None,
        device: str | torch.device,
        precision: str = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        ema: float | None = None,
        on_nonfinite: str = "raise",
    ) -> None:
        one_of("precision", precision, list(PRECISIONS))
        one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        if ema is not None:
            ema = real_number("ema", ema, "a decay from 0 to below 1, such as 0.999, or None", below=1)
        self.model, self.modules = model, modules_of(model, loss_fn)
        self.device = choose_device(device, model)
        self.precision = precision
        self.accumulate = whole_number("accumulate", accumulate)
        self.skips_nonfinite = on_nonfinite == "skip"
        self.average = None if ema is None else WeightAverage(model, ema)
        self.has_phases = isinstance(optimizer, Sequence)
        if isinstance(optimizer, Sequence):
            check_phases(optimizer, loss_fn=loss_fn, step=step, scheduler=scheduler, clip_norm=clip_norm)
            self.phases = [
                self._phase(
                    p.optimizer, None, p.step, p.scheduler, p.clip_norm, name=p.name, every=p.every, index=index
                )
                for index, p in enumerate(optimizer)
            ]
        else:
            self.phases = [self._phase(optimizer, loss_fn, step, scheduler, clip_norm)]
        for module in self.modules.values():
            move(module, self.device)
        for phase in self.phases:
            align_state(phase.optimizer)

    def parameters(self) -> dict[str, Tensor]:
        """The parameters of the model and of any loss module, by their names without wrappers."""
        return {
            ("" if root == "model" else f"{root}.") + bare_name(module, name): parameter
            for root, module in self.modules.items()
            for name, parameter in module.named_parameters()
        }

    def optimized_parameters(self) -> list[Tensor]:
        return [parameter for phase in self.phases for parameter in parameters_of(phase.optimizer)]

    def check_optimizers(self) -> None:
        """Refuse optimizers whose work a run could not save, or torch could not do."""
        for phase in self.phases:
            refuse_foreign_parameters(phase.optimizer, self.modules.values())
            refuse_mixed_sharding(phase.optimizer, is_scaled=phase.scaler is not None)

    def enter_training_mode(self) -> None:
        for module in self.modules.values():
            start_training(module, self.optimized_parameters())

    def start_run(self) -> None:
        self.check_optimizers()
        self.enter_training_mode()
        for phase in self.phases:
            align_state(phase.optimizer)
        if self.average is not None:
            self.average.start()

    def finish_run(self) -> None:
        if self.average is not None:
            self.average.finish()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model has the weights that are scored: with `ema`, the average."""
        return contextlib.nullcontext() if self.average is None else self.average.applied()

    def weights(self) -> dict[str, Any]:
        """A copy, on the CPU, of the weights that are scored."""
        with self.averaged():
            return {name: copy_to_cpu(gathered(bare_state(module))) for name, module in self.modules.items()}

    def load_weights(self, state: Mapping[str, Any]) -> None:
        """Load what `weights` or `state_dict` gave. Any average is of other weights, so it is dropped."""
        for name, module in self.modules.items():
            load_bare_state(module, state.get(name, {}))
        if self.average is not None:
            self.average.reset()

    def state_dict(self) -> dict[str, Any]:
        parameters = self.parameters()
        return {
            **{name: bare_state(module) for name, module in self.modules.items()},
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "ema": None if self.average is None else self.average.state_dict(),
            "updates": [phase.state_dict(parameters) for phase in self.phases],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint, with what a callback had unfrozen or added to the optimizer by then."""
        parameters, weights = self.parameters(), state["model"]
        self.load_weights(state)
        if state["frozen"] is not None:
            frozen = set(state["frozen"])
            for name, parameter in parameters.items():
                parameter.requires_grad_(name not in frozen)
        same_dtypes = all(weights[name].dtype == p.dtype for name, p in parameters.items() if name in weights)
        for phase, saved in zip(self.phases, state["updates"], strict=True):
            phase.load_state_dict(saved, parameters, keep_dtypes=same_dtypes)
        if self.average is not None:
            self.average.load_state_dict(state["ema"] or {})

    def _phase(
        self, optimizer: Any, loss_fn: Any, step: Any, scheduler: Any, clip_norm: float | None, **identity: Any
    ) -> PhaseState:
        check_optimizer(optimizer, self.modules.values(), self.precision)
        if clip_norm is not None:
            clip_norm = real_number("clip_norm", clip_norm, "a number above 0, or None", least=1e-300)
        forward = forward_for(loss_fn, step, self.device, self.precision)
        scaler = torch.amp.GradScaler(self.device.type) if self.precision == "fp16" else None
        return PhaseState(optimizer, forward, as_schedule(scheduler, optimizer), clip_norm, scaler, **identity)


def modules_of(model: object, loss_fn: object) -> dict[str, nn.Module]:
    """The model and any loss module, under the names that a checkpoint gives them."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, but is {model!r}. The model is the first argument.")
    return {"model": model, "loss_fn": loss_fn} if isinstance(loss_fn, nn.Module) else {"model": model}


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module to `device`, unless its first parameter is there: the user may have spread it over several."""
    first = next(module.parameters(), None)
    if first is None or first.device != device:
        module.to(device)


def copy_to_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's `state_dict` on the CPU, with tied weights still tied."""
    copied = copy.copy(state)
    copies: dict[object, torch.Tensor] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            key = tied_key(value)
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True)
            copied[name] = copies[key]
        else:
            copied[name] = copy.deepcopy(value)
    return copied


def load_bare_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load what `bare_state` gave, strictly, whether or not either model is compiled, wrapped in DDP or sharded."""
    for path, part in model.named_modules():  # a buffer that starts as None may have been filled since
        for name in [name for name, buffer in torch_compat.buffers_of(part).items() if buffer is None]:
            if (saved := state.get(bare_name(model, f"{path}.{name}".lstrip(".")))) is not None:
                setattr(part, name, saved.to(device_of(model), copy=True))
    live = model.state_dict()
    names = {bare_name(model, name): name for name in live}
    renamed: Any = OrderedDict((names.get(name, name), value) for name, value in state.items())
    renamed |= {name: sharded_like(live.get(name), value) for name, value in renamed.items()}
    torch_compat.set_module_versions(renamed, torch_compat.module_versions(live) or {})
    try:
        model.load_state_dict(renamed)
    except RuntimeError as error:
        raise CheckpointError(
            f"the saved weights do not fit the model, whose tensors change as it trains: {error}\n"
            "Give them their final shapes before fit, or keep them with get_extra_state and set_extra_state."
        ) from error
