"""The Trainer's arguments, checked and on their device: everything that learns, and its state."""

import contextlib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.device import choose_device
from treadle.core.errors import ConfigError, one_of, real_number, whole_number
from treadle.core.modules import bare_state, load_bare_state, start_training, warn_of_idle_dropout
from treadle.training.best import snapshot
from treadle.training.ema import Average
from treadle.training.evaluation import Evaluator
from treadle.training.finite import Watch
from treadle.training.objective import (
    PRECISIONS,
    LossFunction,
    LossObjective,
    Objective,
    StepFunction,
    check_function,
)
from treadle.training.schedules import as_schedule
from treadle.training.update import Update


class Learner:
    """A model with its update and its evaluator. The arguments are the Trainer's."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction | None,
        *,
        step: StepFunction | None = None,
        eval_step: StepFunction | None = None,
        scheduler: Any = None,
        metrics: Mapping[str, Any] | None = None,
        device: str | torch.device,
        precision: str = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        ema: float | None = None,
        on_nonfinite: str = "raise",
    ) -> None:
        one_of("precision", precision, list(PRECISIONS))
        one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        if clip_norm is not None:
            clip_norm = real_number("clip_norm", clip_norm, "a number above 0, or None", least=1e-300)
        if ema is not None:
            ema = real_number("ema", ema, "a decay from 0 to below 1, such as 0.999, or None", below=1)
        self.modules = modules_of(model, loss_fn)
        _check_optimizer(optimizer, self.modules.values(), precision)

        self.device = choose_device(device, model)
        self.precision = precision
        self.accumulate = whole_number("accumulate", accumulate)
        training, evaluating = self._objectives(loss_fn, step, eval_step)
        self.evaluator = Evaluator(list(self.modules.values()), evaluating, metrics)
        self.update = Update(
            model,
            optimizer,
            training,
            schedule=as_schedule(scheduler, optimizer),
            clip_norm=clip_norm,
            scaler=torch.amp.GradScaler(self.device.type) if precision == "fp16" else None,
            average=None if ema is None else Average(model, ema),
            skip_nonfinite=on_nonfinite == "skip",
        )
        for module in self.modules.values():
            move(module, self.device)
        self._fit_optimizer_state()

    def refuse_strangers(self) -> None:
        """Refuse an optimizer that trains something which no checkpoint or best model would hold."""
        if strangers := _strangers(self.update.optimizer, self.modules.values()):
            raise ConfigError(
                f"optimizer has parameters that belong to neither the model nor loss_fn ({len(strangers)} of them), so "
                "no checkpoint would hold them. Make them part of the model, and build the optimizer after that."
            )

    def start(self) -> None:
        """Make ready for a run."""
        self.refuse_strangers()
        for module in self.modules.values():
            start_training(module)
        warn_of_idle_dropout(self.update.model)
        self._fit_optimizer_state()
        self.update.watch = Watch(list(self.modules.values()))
        self.update.forget_readings()
        if self.update.average is not None:
            self.update.average.start()

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the model has the weights that count: with `ema`, the average."""
        return contextlib.nullcontext() if self.update.average is None else self.update.average.applied()

    def weights(self) -> dict[str, Any]:
        """A copy, on the CPU, of the weights that count."""
        with self.averaged():
            return {name: snapshot(bare_state(module)) for name, module in self.modules.items()}

    def load_weights(self, state: Mapping[str, Any]) -> None:
        """Load what `weights` or `state_dict` gave. Any average is of other weights, so it is dropped."""
        for name, module in self.modules.items():
            load_bare_state(module, state.get(name, {}))
        if self.update.average is not None:
            self.update.average.reset()

    def state_dict(self) -> dict[str, Any]:
        update = self.update
        parts = {"optimizer": update.optimizer, "schedule": update.schedule, "scaler": update.scaler}
        return {
            **{name: bare_state(module) for name, module in self.modules.items()},
            "ema": None if update.average is None else update.average.state_dict(),
            "updates": [{"lr": update.lr} | {k: None if v is None else v.state_dict() for k, v in parts.items()}],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        update, [saved] = self.update, state["updates"]
        self.load_weights(state)
        update.lr = saved["lr"]
        update.optimizer.load_state_dict(saved["optimizer"])
        update.optimizer._opt_called = True  # type: ignore[attr-defined]  # or a scheduler's next step warns
        self._fit_optimizer_state()
        if update.schedule is not None and saved["schedule"] is not None:
            update.schedule.load_state_dict(saved["schedule"])
        if update.scaler is not None and saved["scaler"]:
            update.scaler.load_state_dict(saved["scaler"])
        if update.average is not None:
            update.average.load_state_dict(state["ema"] or {})

    def _objectives(
        self, loss_fn: LossFunction | None, step: StepFunction | None, eval_step: StepFunction | None
    ) -> tuple[Objective, Objective]:
        def of(name: str, function: StepFunction) -> Objective:
            check_function(name, function, f"{name}(model, batch)")
            return Objective(function, self.device, self.precision)

        if step is not None and loss_fn is None:
            training = of("step", step)
        elif loss_fn is not None and step is None:
            training = LossObjective(loss_fn, self.device, self.precision)
        else:
            raise ConfigError(
                "give exactly one of loss_fn and step: loss_fn(preds, targets) for batches of "
                "(inputs, targets), or step(model, batch) for anything else."
            )
        return training, training if eval_step is None else of("eval_step", eval_step)

    def _fit_optimizer_state(self) -> None:
        """Give optimizer state its parameter's device and strides. Fused kernels assume both, silently."""
        optimizer = self.update.optimizer

        def misfits() -> list[tuple[Tensor, dict[str, Any], str]]:
            return [
                (parameter, state, name)
                for parameter, state in optimizer.state.items()
                if isinstance(parameter, Tensor) and parameter.ndim
                for name, value in state.items()
                if isinstance(value, Tensor) and value.layout == torch.strided and value.shape == parameter.shape
                if (value.device, value.stride()) != (parameter.device, parameter.stride())
            ]

        if any(state[name].device != parameter.device for parameter, state, name in misfits()):
            optimizer.load_state_dict(optimizer.state_dict())  # torch knows which counters stay on the CPU
        for parameter, state, name in misfits():
            state[name] = torch.empty_like(parameter, dtype=state[name].dtype).copy_(state[name])


def modules_of(model: object, loss_fn: object) -> dict[str, nn.Module]:
    """The model and any loss module, under the names that a checkpoint gives them."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, but is {model!r}. The model is the first argument.")
    return {"model": model, "loss_fn": loss_fn} if isinstance(loss_fn, nn.Module) else {"model": model}


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module to `device`, unless it is there already, in whole or spread over several."""
    first = next(module.parameters(), None)
    if first is None or first.device != device:
        module.to(device)


def _check_optimizer(optimizer: object, modules: Collection[nn.Module], precision: str) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer must be a torch optimizer, as in torch.optim.AdamW(model.parameters()), but is "
            f"{optimizer!r}. Check the order of the arguments."
        )
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ConfigError(
            f"optimizer: {type(optimizer).__name__} needs a closure to run the forward pass several times a "
            "step, which Treadle does not give. Use a first-order optimizer."
        )
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if len(_strangers(optimizer, modules)) == len(parameters):
        raise ConfigError("optimizer has none of this model's parameters. Build it from model.parameters().")
    if precision == "fp16" and any(p.dtype == torch.float16 and p.requires_grad for p in parameters):
        raise ConfigError('precision="fp16" keeps the weights in float32. Leave out model.half().')


def _strangers(optimizer: torch.optim.Optimizer, modules: Collection[nn.Module]) -> list[Tensor]:
    known = {id(parameter) for module in modules for parameter in module.parameters()}
    return [p for group in optimizer.param_groups for p in group["params"] if id(p) not in known]
