"""Watching a step as it is made, without changing what it computes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import leaves_of
from treadle.data.readers.fetch import Counted
from treadle.distributed.sharding import sharded_parts
from treadle.training.mistakes.finding import Finding, some
from treadle.training.mistakes.loss_calls import Listener, LossCall
from treadle.training.state import TrainState
from treadle.training.step.forward import Forward, LossForward, Output

_LARGE, _TINY = 20, 0.005  # inputs' root mean square, and their largest
_LARGE_AFTER_EMBEDDING = 100  # transformers multiply theirs by the root of their width
_WEIGHING = (nn.Linear, nn.modules.conv._ConvNd, nn.RNNBase)


class StepInspector:
    """Tells `found` of the mistakes that a forward and a backward pass show.

    Hooks and listeners make compiled code compile again, and take attention off its fast path, which rounds
    differently. So they are kept away from both, unless it may `intrude`.
    """

    def __init__(self, learner: TrainState, found: Callable[[Finding], None], *, intrude: bool = False) -> None:
        self.learner, self.found, self.intrude = learner, found, intrude
        self.calls: list[LossCall] = []  # of the last forward pass
        self.scale, self._large = 0.0, _LARGE  # of the first layer's inputs
        self.reached: dict[int, Tensor] = {}  # the parameters that the loss depends on

    @contextlib.contextmanager
    def watching(self, objective: Forward, item: Counted) -> Iterator[None]:
        """Watch the next call of `objective`, which is on this batch."""
        function, model = objective.function, self.learner.update.model
        is_loss = isinstance(objective, LossForward)
        may_listen = self.intrude or (_is_plain(function) and (is_loss or _is_plain(model)))

        def watched(*arguments: Any) -> Any:
            objective.function, listener = function, Listener(self.found, item[1])
            with listener if may_listen else contextlib.nullcontext():
                result = function(*arguments)
            self.calls = listener.calls
            if is_loss and not self.calls and all(isinstance(each, Tensor) for each in arguments):
                self.calls = [LossCall(function, arguments[0], arguments[1], {})]
            self._look_at(result.loss if isinstance(result, Output) else result, item[0])
            return result

        objective.function = watched
        try:
            with self._first_layer(model) if self.intrude or _is_plain(model) else contextlib.nullcontext():
                yield
        finally:
            objective.function = function

    def look_for_strays(self) -> None:
        """Find the parameters that get a gradient which no optimizer uses."""
        if sharded_parts(self.learner.update.model):  # whose passes run on copies of the parameters
            return
        named = self.learner.parameters()
        optimized = {id(parameter) for parameter in self.learner.optimized()}
        strays = [name for name, p in named.items() if id(p) in self.reached and id(p) not in optimized]
        if strays:
            self.found(
                Finding(
                    "params-not-optimized",
                    f"the optimizer lacks {some(strays)}, which get gradients and will never change. Build it once "
                    "the model is complete, or freeze them with requires_grad_(False).",
                )
            )
        elif hidden := self.reached.keys() - optimized:
            self.found(
                Finding(
                    "params-not-optimized",
                    f"the loss depends on parameters that are not the model's ({len(hidden)} of them), which will "
                    "never change. Keep layers in an nn.ModuleList and not a plain list. Freeze any other network "
                    "with requires_grad_(False).",
                )
            )

    def _look_at(self, loss: Any, batch: Any) -> None:
        if not isinstance(loss, Tensor):
            return
        self.reached |= {id(parameter): parameter for parameter in _parameters_behind(loss)}
        # Masks hold infinities, and missing targets NaNs, by design. Then the loss is finite all the same.
        if not loss.is_meta and not loss.isfinite().all() and (field := non_finite_field(batch)):
            self.found(non_finite_input(field))

    @contextlib.contextmanager
    def _first_layer(self, model: nn.Module) -> Iterator[None]:
        """Look at what reaches the first layer with weights, as a model may scale its inputs itself."""

        def unhook() -> None:
            while hooks:
                hooks.pop().remove()

        def look(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):  # numbers may yet be joined to what it gives
                self._large = _LARGE_AFTER_EMBEDDING
                return
            unhook()
            if isinstance(layer, _WEIGHING) and inputs and type(inputs[0]) is Tensor:
                with contextlib.suppress(RuntimeError):  # a sparse or an empty tensor, or one under vmap
                    self._judge_scale(inputs[0].detach())

        layers = [part for part in model.modules() if part._parameters and not isinstance(part, torch.jit.ScriptModule)]
        hooks = [layer.register_forward_pre_hook(look) for layer in layers if next(layer.children(), None) is None]
        try:
            yield
        finally:
            unhook()

    def _judge_scale(self, inputs: Tensor) -> None:
        if not inputs.is_floating_point():
            return
        typical, (least, most) = inputs.float().square().mean().sqrt().item(), map(float, inputs.aminmax())
        self.scale = typical if typical < torch.inf else 0.0
        if self._large < typical < torch.inf or 0 < max(-least, most) < _TINY:
            remedy = "Divide pixels by 255, once" if inputs.ndim >= 4 else "Standardise each feature"
            self.found(
                Finding(
                    "input-scale",
                    f"the first layer's inputs run from {least:.3g} to {most:.3g}, while initial weights and usual "
                    f"learning rates suit values of about 1. {remedy}.",
                )
            )


def non_finite_field(batch: Any) -> str | None:
    """Where in a batch there is a NaN or an infinity, as in `batch[0]`."""
    for name, value in leaves_of(batch, "batch"):
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested
        if is_dense and value.is_floating_point() and not value.isfinite().all():
            return name
    return None


def non_finite_input(field: str, where: str = "train") -> Finding:
    return Finding(
        "nonfinite-input",
        f"{where} has a NaN or an infinity in {field}, which reaches the loss or the gradients. Fill or drop missing "
        "values, and look for a division by a deviation of 0.",
    )


def _parameters_behind(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen = set[Any]()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if isinstance(variable := getattr(node, "variable", None), nn.Parameter):
                yield variable


def _is_plain(function: Any) -> bool:
    if not isinstance(function, nn.Module):
        return not hasattr(function, "_torchdynamo_orig_callable")
    return not any(
        isinstance(part, nn.MultiheadAttention)
        or "_orig_mod" in part._modules
        or getattr(part, "_compiled_call_impl", None) is not None
        or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in function.modules()
        if not isinstance(part, torch.jit.ScriptModule)
    )
