"""The Trainer's arguments, checked and on their device: everything that learns, and its state."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.device import choose_device
from treadle.core.errors import ConfigError, one_of, real_number, whole_number
from treadle.core.modules import bare_name, bare_state, start_training, warn_of_idle_dropout
from treadle.core.ranks import ranks
from treadle.distributed.communicator import Communicator, SingleProcess
from treadle.distributed.sharding import gathered
from treadle.training.evaluation.best import snapshot
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.step.ema import WeightAverage
from treadle.training.step.forward import (
    PRECISIONS,
    Forward,
    LossForward,
    LossFunction,
    StepFunction,
    check_function,
)
from treadle.training.step.nonfinite import NonFiniteGuard
from treadle.training.step.optimizers import (
    check_optimizer,
    fit_state,
    group_names,
    load_optimizer,
    parameters_of,
    refuse_foreign_parameters,
    refuse_mixtures,
)
from treadle.training.step.phases import Phase, Phases, check_phases, no_eval_step
from treadle.training.step.schedules import as_schedule
from treadle.training.step.train_step import TrainStep
from treadle.training.weights import load_bare_state


class TrainState:
    """A model with its update and its evaluator. The arguments are the Trainer's."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[Phase],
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
        on_ranks: bool = False,
    ) -> None:
        one_of("precision", precision, list(PRECISIONS))
        one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        if ema is not None:
            ema = real_number("ema", ema, "a decay from 0 to below 1, such as 0.999, or None", below=1)
        self.modules = modules_of(model, loss_fn)
        self.device = choose_device(device, model)
        self.precision = precision
        self.accumulate = whole_number("accumulate", accumulate)
        self.ranks: Communicator
        self.ranks, kind = _joined(self.device) if on_ranks else (SingleProcess(), TrainStep)
        self.window = self.accumulate * self.ranks.count  # the batches of one step

        def update_of(optimizer: Any, loss_fn: Any, step: Any, scheduler: Any, clip_norm: float | None) -> TrainStep:
            check_optimizer(optimizer, self.modules.values(), precision)
            if clip_norm is not None:
                clip_norm = real_number("clip_norm", clip_norm, "a number above 0, or None", least=1e-300)
            return kind(
                model,
                optimizer,
                self._objective(loss_fn, step),
                schedule=as_schedule(scheduler, optimizer),
                clip_norm=clip_norm,
                scaler=torch.amp.GradScaler(self.device.type) if precision == "fp16" else None,
                skip_nonfinite=on_nonfinite == "skip",
            )

        if isinstance(optimizer, Sequence):
            check_phases(optimizer, loss_fn=loss_fn, step=step, scheduler=scheduler, clip_norm=clip_norm)
            parts = [update_of(each.optimizer, None, each.step, each.scheduler, each.clip_norm) for each in optimizer]
            self.update: TrainStep = Phases(optimizer, parts)
            evaluating = Forward(no_eval_step, self.device)
        else:
            self.update = update_of(optimizer, loss_fn, step, scheduler, clip_norm)
            evaluating = self.update.objective
        self.update.average = None if ema is None else WeightAverage(model, ema)
        evaluating = evaluating if eval_step is None else self._objective(None, eval_step, "eval_step")
        self.evaluator = Evaluator(list(self.modules.values()), evaluating, metrics, self.ranks)
        for module in self.modules.values():
            move(module, self.device)
        for part in self.update.parts:
            fit_state(part.optimizer)

    def optimized(self) -> list[Tensor]:
        return [parameter for part in self.update.parts for parameter in parameters_of(part.optimizer)]

    def refuse_foreign_parameters(self) -> None:
        for part in self.update.parts:
            refuse_foreign_parameters(part.optimizer, self.modules.values())
            refuse_mixtures(part.optimizer, is_scaled=part.scaler is not None)

    def parameters(self) -> dict[str, Tensor]:
        """The parameters of the model and of any loss module, under their bare names."""
        return {
            ("" if part == "model" else f"{part}.") + bare_name(module, name): parameter
            for part, module in self.modules.items()
            for name, parameter in module.named_parameters()
        }

    def start(self) -> None:
        """Make ready for a run."""
        self.refuse_foreign_parameters()
        self.enter_training_mode()
        if not self.ranks.rank:
            warn_of_idle_dropout(self.update.model)
        for part in self.update.parts:
            fit_state(part.optimizer)
        self.update.watch = NonFiniteGuard(list(self.modules.values()))
        self.update.forget_readings()
        if self.update.average is not None:
            self.update.average.start()

    @contextlib.contextmanager
    def on_all_ranks(self) -> Iterator[None]:
        """The context of `fit`, `evaluate` and `predict`."""
        if ranks() != self.ranks.count:
            raise ConfigError("the number of ranks has changed. Make the Trainer after init_process_group.")
        if self.ranks.count == 1:
            with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
                yield
            return
        from treadle.distributed.models import shared

        with self.ranks.together(), shared(self.modules.values(), self.ranks):
            yield

    def share_buffers(self) -> None:
        """Give all ranks the buffers that would be saved."""
        if self.ranks.count > 1:
            from treadle.distributed.models import share_buffers

            share_buffers(self.modules.values(), self.ranks)

    def enter_training_mode(self) -> None:
        for module in self.modules.values():
            start_training(module, self.optimized())

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """The context in which the model has the weights that count: with `ema`, the average."""
        return contextlib.nullcontext() if self.update.average is None else self.update.average.applied()

    def weights(self) -> dict[str, Any]:
        """A copy, on the CPU, of the weights that count."""
        with self.averaged():
            return {name: snapshot(gathered(bare_state(module))) for name, module in self.modules.items()}

    def load_weights(self, state: Mapping[str, Any]) -> None:
        """Load what `weights` or `state_dict` gave. Any average is of other weights, so it is dropped."""
        for name, module in self.modules.items():
            load_bare_state(module, state.get(name, {}))
        if self.update.average is not None:
            self.update.average.reset()

    def state_dict(self) -> dict[str, Any]:
        update, parameters = self.update, self.parameters()
        return {
            **{name: bare_state(module) for name, module in self.modules.items()},
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "ema": None if update.average is None else update.average.state_dict(),
            "updates": [_state_of(part, parameters) for part in update.parts],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint, with what a callback had unfrozen or added to the optimizer by then."""
        update, parameters = self.update, self.parameters()
        self.load_weights(state)
        if state["frozen"] is not None:
            frozen = set(state["frozen"])
            for name, parameter in parameters.items():
                parameter.requires_grad_(name not in frozen)
        same = all(state["model"][name].dtype == p.dtype for name, p in parameters.items() if name in state["model"])
        for part, saved in zip(update.parts, state["updates"], strict=True):
            _load_into(part, saved, parameters, keep_dtypes=same)
        update.lr = state["updates"][0]["lr"]
        if update.average is not None:
            update.average.load_state_dict(state["ema"] or {})

    def _objective(self, loss_fn: LossFunction | None, step: StepFunction | None, name: str = "step") -> Forward:
        if step is not None and loss_fn is None:
            check_function(name, step, f"{name}(model, batch)")
            return Forward(step, self.device, self.precision)
        if loss_fn is not None and step is None:
            return LossForward(loss_fn, self.device, self.precision)
        raise ConfigError(
            "give exactly one of loss_fn and step: loss_fn(preds, targets) for batches of "
            "(inputs, targets), or step(model, batch) for anything else."
        )


def _state_of(update: TrainStep, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    pieces = {"optimizer": update.optimizer, "schedule": update.schedule, "scaler": update.scaler}
    states = {name: None if piece is None else piece.state_dict() for name, piece in pieces.items()}
    return {**states, "groups": group_names(update.optimizer, parameters), "lr": update.lr}


def _load_into(
    update: TrainStep, saved: Mapping[str, Any], parameters: Mapping[str, Tensor], keep_dtypes: bool
) -> None:
    for names in saved["groups"][len(update.optimizer.param_groups) :]:
        update.optimizer.add_param_group({"params": [parameters[name] for name in names]})
    load_optimizer(update.optimizer, saved["optimizer"], keep_dtypes=keep_dtypes)
    update.lr = saved["lr"]
    if update.schedule is not None and saved["schedule"] is not None:
        update.schedule.load_state_dict(saved["schedule"])
    if update.scaler is not None and saved["scaler"]:
        update.scaler.load_state_dict(saved["scaler"])


def _joined(device: torch.device) -> tuple[Communicator, Callable[..., TrainStep]]:
    from treadle.distributed.communicator import Communicator
    from treadle.training.step.all_reduce import SharedUpdate

    joined = Communicator(device)
    return joined, functools.partial(SharedUpdate, ranks=joined)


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
