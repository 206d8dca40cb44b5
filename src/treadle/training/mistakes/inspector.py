"""Looking for mistakes in a forward pass as it runs, without changing what it computes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of
from treadle.core.seeds import preserved_generators
from treadle.data.sources.windows import Batch
from treadle.distributed.sharding import sharded_parts
from treadle.training.config import FitConfig
from treadle.training.mistakes.counts import CountWatcher
from treadle.training.mistakes.finding import Finding, some, warn_of
from treadle.training.mistakes.loaders import loader_findings
from treadle.training.mistakes.loss_calls import Listener, LossCall
from treadle.training.mistakes.masks import is_split_by_masks
from treadle.training.mistakes.rates import ema_findings, rate_findings
from treadle.training.position import RunLength
from treadle.training.state import TrainState
from treadle.training.step.forward import Forward, LossForward, Output

_LARGE = 20  # a root mean square of the inputs
_TINY = 0.005  # a largest input
_LARGE_AFTER_EMBEDDING = 100  # transformers multiply theirs by the root of their width
_SCALE_SENSITIVE = (nn.Linear, torch_compat.ConvBase, nn.RNNBase)


class StepInspector:
    """Runs forward passes, and calls `found` with each mistake that they show.

    Hooks and function modes make compiled code compile again. They also take attention off its fast path, which
    rounds differently. So neither is watched from inside, unless `intrude` says that this does not matter.
    """

    def __init__(self, state: TrainState, found: Callable[[Finding], None], *, intrude: bool = False) -> None:
        self._state, self._found, self._intrude = state, found, intrude
        self._large = _LARGE
        self.calls: list[LossCall] = []  # of losses, in the last forward pass
        self.scale = 0.0  # the root mean square of the first layer's inputs
        self.reached: dict[int, Tensor] = {}  # the parameters that a loss has depended on

    def run(self, forward: Forward, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        """`forward(model, batch)`, inspected."""
        function, is_loss = forward.function, isinstance(forward, LossForward)
        calls_model_plainly = is_loss or not torch_compat.is_compiled(function)
        may_hook = self._intrude or (calls_model_plainly and _is_plain(self._state.model))
        may_listen = self._intrude or (_is_plain(function) and (is_loss or may_hook))

        def inspected(*arguments: Any) -> Any:
            listener = Listener(self._found, batch.examples)
            with listener if may_listen else contextlib.nullcontext():
                result = function(*arguments)
            self.calls = listener.calls
            if is_loss and not self.calls and all(isinstance(each, Tensor) for each in arguments):
                self.calls = [LossCall(function, arguments[0], arguments[1], {})]
            self._look_at(result.loss if isinstance(result, Output) else result, batch.loaded)
            return result

        with self._first_layer(model) if may_hook else contextlib.nullcontext():
            return forward.calling(inspected)(model, batch)

    def look_for_unoptimized(self) -> None:
        """Find the parameters that get a gradient which no optimizer uses."""
        if sharded_parts(self._state.model):  # its passes run on copies of the parameters
            return
        named = self._state.parameters()
        optimized = {id(parameter) for parameter in self._state.optimized_parameters()}
        left_out = [name for name, p in named.items() if id(p) in self.reached and id(p) not in optimized]
        if left_out:
            self._found(
                Finding(
                    "params-not-optimized",
                    f"the optimizer lacks {some(left_out)}, which get gradients and will never change. Build it once "
                    "the model is complete, or freeze them with requires_grad_(False).",
                )
            )
        elif hidden := self.reached.keys() - optimized:
            self._found(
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
            self._found(non_finite_input(field))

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
            if isinstance(layer, _SCALE_SENSITIVE) and inputs and type(inputs[0]) is Tensor:
                with contextlib.suppress(RuntimeError):  # a sparse or an empty tensor, or one under vmap
                    self._judge_scale(inputs[0].detach())

        hooks = [layer.register_forward_pre_hook(look) for layer in model.modules() if _is_layer_with_weights(layer)]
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
            self._found(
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


def _is_layer_with_weights(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or next(module.children(), None) is not None:
        return False
    return bool(torch_compat.parameters_of(module))


def _is_plain(function: Any) -> bool:
    """Whether a function or a module has neither compiled code nor torch's attention layer."""
    if not isinstance(function, nn.Module):
        return not torch_compat.is_compiled(function)
    modules = [module for module in function.modules() if not isinstance(module, torch.jit.ScriptModule)]
    return not any(isinstance(module, nn.MultiheadAttention) or torch_compat.is_compiled(module) for module in modules)


class InspectFirstBatch:
    """Wraps a forward pass. Its first call is inspected, some more may be watched, and the rest go straight on."""

    def __init__(
        self, forward: Forward, state: TrainState, config: FitConfig, length: RunLength, evaluation: Forward
    ) -> None:
        self._forward, self._state, self._config, self._length = forward, state, config, length
        self._evaluation = evaluation
        self._counts = CountWatcher(forward, joins_batches=length.window_size > 1 or state.micro_batch.is_on)
        self._is_first, self._is_done = True, False
        self._warned: set[Finding] = set()  # the first pass is made again if it runs out of memory

    def is_done(self) -> bool:
        return self._is_done

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        if self._is_done:
            return self._forward(model, batch)
        output, count = self._inspected(model, batch) if self._is_first else self._forward(model, batch)
        if finding := self._counts.look(output, batch):
            warn_of([finding])
        self._is_done = self._counts.is_done
        return output, count

    def _inspected(self, model: nn.Module, batch: Batch) -> tuple[Output, float]:
        with preserved_generators():  # looking ahead in a schedule runs the user's code, and this batch is seeded
            self._warn_of_settings(batch)
        findings: list[Finding] = []
        inspector = StepInspector(self._state, findings.append)
        try:
            result = inspector.run(self._forward, model, batch)
            inspector.look_for_unoptimized()
            self._is_first = False
            return result
        finally:  # also after an error, which they may explain
            is_expected = {"nonfinite-input"} if self._state.skips_nonfinite else set()
            self._warn_of(finding for finding in findings if finding.code not in is_expected)

    def _warn_of_settings(self, batch: Batch) -> None:
        train, model = self._config.train, self._state.model
        for each in loader_findings(train, self._config.valid.values(), model):
            if each.code != "leak" or not is_split_by_masks(
                train.data, batch.loaded, model, self._forward, self._evaluation
            ):
                self._warn_of([each])
        for phase in self._state.phases:
            self._warn_of(rate_findings(phase, self._length))
        self._warn_of(ema_findings(self._state.average, self._length))

    def _warn_of(self, findings: Iterable[Finding]) -> None:
        new = [finding for finding in findings if finding not in self._warned]
        self._warned.update(new)
        warn_of(new)
