"""Everything that learns: the model, its optimizers and its weight average, checked and on their device."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.device import choose_device
from treadle.core.errors import ConfigError, one_of, real_number, whole_number
from treadle.core.modules import bare_name, bare_state, start_training
from treadle.distributed.communicator import Communicator
from treadle.distributed.models import broadcast_buffers
from treadle.distributed.sharding import is_sharded
from treadle.training.step.ema import EMA, WeightAverage, as_ema
from treadle.training.step.forward import PRECISIONS, LossFunction, StepFunction, forward_for
from treadle.training.step.graphs.wrapper import can_replay
from treadle.training.step.micro_batch import MicroBatch
from treadle.training.step.optimizer_modes import OptimizerModes
from treadle.training.step.optimizers import (
    align_state,
    check_optimizer,
    parameters_of,
    refuse_foreign_parameters,
    refuse_mixed_sharding,
    uses_closure,
)
from treadle.training.step.phases import Phase, PhaseState, check_phases
from treadle.training.step.schedules import as_schedule
from treadle.training.step.side_effects import ForwardState, left_unchanged, state_holder
from treadle.training.step.weights import copy_to_cpu, has_same_tensors, load_bare_state, match_pruning


class TrainState:
    """The arguments are the Trainer's.

    Attributes:
        modules: The model and any loss module, under the names that a checkpoint gives them.
        phases: One for each optimizer.
        step_states: The step functions that have a `state_dict`, by the names of their phases.
        saved_steps: Those, and an `eval_step` with a state of its own.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[Phase],
        loss_fn: LossFunction | None,
        *,
        step: StepFunction | None = None,
        eval_step: StepFunction | None = None,
        callbacks: Collection[Any] = (),
        scheduler: Any = None,
        device: str | torch.device,
        precision: str = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        ema: float | EMA | None = None,
        on_nonfinite: str = "raise",
        closure: bool | None = None,
        micro_batch: int | str | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        one_of("precision", precision, list(PRECISIONS))
        one_of("on_nonfinite", on_nonfinite, ("raise", "skip"))
        one_of("closure", closure, (None, False, True))
        one_of("cuda_graphs", cuda_graphs, (False, True))
        self.model, self.modules = model, modules_of(model, loss_fn)
        self.device = choose_device(device, model)
        self.precision = precision
        self.accumulate = whole_number("accumulate", accumulate)
        self.micro_batch = MicroBatch(micro_batch, self.device, list(self.modules.values()), self.forward_state)
        self.undo_for = self.micro_batch.undo_for  # a closure repeats passes, as a retry does
        self.replays_graphs = cuda_graphs and can_replay(self.device)
        self.skips_nonfinite = on_nonfinite == "skip"
        self.average = None if ema is None else WeightAverage(model, as_ema(ema))
        self._closure = closure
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
        self.optimizer_modes = OptimizerModes(phase.optimizer for phase in self.phases)
        modules = self.modules.values()
        holders = {phase.name: state_holder(phase.forward.function, modules, callbacks) for phase in self.phases}
        self.step_states = {name: holder for name, holder in holders.items() if holder is not None}
        self.saved_steps = dict(self.step_states)
        of_evaluation = state_holder(eval_step, modules, callbacks)
        if not any(of_evaluation is each for each in (None, *holders.values())):
            self.saved_steps["eval step"] = of_evaluation  # no phase's name has a space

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
        self.optimizer_modes.train()

    def finish_run(self) -> None:
        self.optimizer_modes.eval()
        if self.average is not None and not self.average.is_finished:
            self.average.finish()

    def forward_state(self) -> ForwardState:
        return ForwardState(self.modules.values(), self.step_states.values())

    def broadcast_buffers(self, communicator: Communicator) -> None:
        """Give all ranks rank 0's buffers and their averages, which are the ones that are scored and saved."""
        broadcast_buffers(self.modules.values(), communicator)
        if self.average is not None:
            communicator.broadcast_tensors(self.average.buffers())

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """A context in which the model has the weights that are scored: the optimizer's eval ones, or the EMA."""
        with self.optimizer_modes.in_eval_mode(), self.average.applied() if self.average else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The same, and whatever is run in it leaves no trace in the model or the step functions."""
        with self.averaged(), left_unchanged(self.modules.values(), self.step_states.values()):
            yield

    def weights(self) -> dict[str, Any]:
        """A copy, on the CPU, of the weights that are scored. Of sharded ones, it has this rank's shards."""
        with self.averaged():
            return {name: copy_to_cpu(bare_state(module)) for name, module in self.modules.items()}

    def can_load(self, state: Mapping[str, Any]) -> bool:
        """Whether the model still has the tensors that it had when `weights` gave this."""
        return has_same_tensors(self.model, state["model"])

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
            **({"ema": None} if self.average is None else self.average.state_dict()),
            "updates": [phase.state_dict(parameters) for phase in self.phases],
            "micro_batch": self.micro_batch.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a checkpoint, with what a callback had pruned, unfrozen or added to the optimizer by then."""
        match_pruning(self.model, state["model"])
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
            self.average.load_state_dict(state)
        self.micro_batch.load_state_dict(state.get("micro_batch"))

    def _phase(
        self, optimizer: Any, loss_fn: Any, step: Any, scheduler: Any, clip_norm: float | None, **identity: Any
    ) -> PhaseState:
        check_optimizer(optimizer, self.modules.values(), self.precision)
        if clip_norm is not None:
            clip_norm = real_number("clip_norm", clip_norm, "a number above 0, or None", least=1e-300)
        forward = forward_for(loss_fn, step, self.device, self.precision)
        scaler = torch.amp.GradScaler(self.device.type) if self.precision == "fp16" else None
        schedule, closure = as_schedule(scheduler, optimizer), uses_closure(optimizer, self._closure, self.precision)
        return PhaseState(optimizer, forward, schedule, clip_norm, scaler, closure, **identity)


def modules_of(model: object, loss_fn: object) -> dict[str, nn.Module]:
    """The model and any loss module, under the names that a checkpoint gives them."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be a torch.nn.Module, but is {model!r}. The model is the first argument.")
    return {"model": model, "loss_fn": loss_fn} if isinstance(loss_fn, nn.Module) else {"model": model}


def move(module: nn.Module, device: torch.device) -> None:
    """Move a module to `device`, unless its first parameter is there: the user may have spread it over several.

    FSDP's shards stay where they are, which with `CPUOffloadPolicy` is on the CPU.
    """
    first = next(module.parameters(), None)
    if first is not None and first.device == device:
        return
    if not any(map(is_sharded, module.parameters())):
        module.to(device)
        return
    for name, buffer in module.named_buffers(recurse=False):
        setattr(module, name, buffer if is_sharded(buffer) else buffer.to(device))
    for child in module.children():
        move(child, device)
