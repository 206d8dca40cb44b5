"""The graph for batches of one shape: capturing it, checking it against an eager pass, and replaying it."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import leaves_of, map_tensors
from treadle.core.seeds import preserved_generators
from treadle.data.sources.windows import Batch
from treadle.training.step.forward import Forward, Output
from treadle.training.step.graphs.cuda import CudaCapture
from treadle.training.step.graphs.trace import NotCapturable, Trace
from treadle.training.step.side_effects import ForwardState

_CHECKED_WEIGHT = 2.0  # not 1, so that a backward pass which ignored its weight would show
# How far a replay may be from an eager pass, as a share of a tensor's norm. Kernels add in an order that varies.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 2e-2
_NOISE = 0.01  # a gradient below this share of the largest may be all rounding, as that of a bias before a norm is


class Graph:
    """A forward pass and its backward pass, captured apart because the loss's weight is worked out between them.

    Nothing but `forward` and `backward` has any effect on training: every other pass is undone.

    Args:
        parameters: Those that get gradients, by name.
        data: The batch to capture it on.
    """

    def __init__(
        self, capture: CudaCapture, forward: Forward, model: nn.Module, parameters: Mapping[str, Tensor], data: Any
    ) -> None:
        self._capture, self._forward, self._model, self._parameters = capture, forward, model, parameters
        self._trace = self._traced(data)  # which also keeps alive all memory that the graph reads
        self._written = [tensor for tensor, _ in self._trace.overwritten]
        with self._undone():
            capture.warm_up(lambda: self._eager(_copied(data)))
        with self._undone():
            self._record(_copied(data))

    def forward(self, _: nn.Module, batch: Batch) -> tuple[Output, float]:
        """Replay the forward pass. The output holds until the next replay of any graph."""
        self._run_forward(batch.data)
        return self._output, self._forward.count(self._output, batch)

    def backward(self, weighted_loss: Tensor) -> None:
        """Do what `weighted_loss.backward()` would, for a multiple of the loss that `forward` gave."""
        if weighted_loss is self._loss:
            self._weight.fill_(1)
        else:
            self._weight.copy_(torch.autograd.grad(weighted_loss, self._loss)[0])
        self._replay_backward()
        _accumulate(self._trained, self._gradients)

    def check(self, data: Any) -> bool:
        """Raise unless a replay on another batch gives what an eager pass gives. False if this batch cannot tell."""
        if difference := self._traced(data).difference_from(self._trace):
            raise NotCapturable(difference)
        with self._undone():
            output = self._eager(_copied(data))
            expected = self._results(output, self._gradients_now())
        if not all(value.isfinite().all() for name, value in expected.items() if not name.startswith("a buffer")):
            return False
        with self._undone():
            self._run_forward(data)
            self._weight.fill_(_CHECKED_WEIGHT)
            self._replay_backward()
            replayed = self._results(self._output, self._named_gradients)
        if name := _first_difference(replayed, expected, self._tolerance()):
            raise NotCapturable(f"a replay did not match an eager pass, in {name}")
        return True

    def _traced(self, data: Any) -> Trace:
        """Tracing changes which kernels torch picks, so no real step is ever traced."""
        data = _copied(data)
        trace = Trace(self._forward.device, _tensors_of(data))
        with self._buffers_and_gradients_kept(), torch.compiler.set_stance("force_eager"):
            before = self._host_generators()
            try:
                with trace:
                    self._eager(data)
            finally:
                _restore(trace.overwritten)
            if trace.obstacle is not None:
                raise NotCapturable(trace.obstacle)
            if self._host_generators() != before:
                raise NotCapturable("it draws random numbers on the host. Draw them with torch, on the device")
        return trace

    def _record(self, data: Any) -> None:
        self._inputs = _tensors_of(data)
        outputs: list[Output] = []
        self._replay_forward = self._capture.capture(lambda: outputs.append(self._forward.compute(self._model, data)))
        output = outputs.pop()
        loss = _loss_of(output)
        self._weight = torch.ones_like(loss)
        self._replay_backward = self._capture.capture(lambda: loss.backward(self._weight))
        self._named_gradients = self._gradients_now()
        self._trained = [self._parameters[name] for name in self._named_gradients]
        self._gradients = list(self._named_gradients.values())
        # All is detached, since autograd's nodes would tie later passes to the stream that captured.
        self._loss = loss.detach().requires_grad_()
        count, logs = map_tensors(Tensor.detach, (output.count, output.logs))
        shapes = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), output.preds)  # for the count
        self._output = Output(self._loss, count, shapes, logs=logs)

    @torch.no_grad()
    def _run_forward(self, data: Any) -> None:
        for own, given in zip(self._inputs, _tensors_of(data), strict=True):
            own.copy_(given)
        self._replay_forward()

    def _eager(self, data: Any) -> Output:
        output = self._forward.compute(self._model, data)
        loss = _loss_of(output)
        loss.backward(torch.full_like(loss, _CHECKED_WEIGHT))
        return output

    def _gradients_now(self) -> dict[str, Tensor]:
        return {name: each.grad for name, each in self._parameters.items() if each.grad is not None}

    def _results(self, output: Output, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A copy of all that a pass gives or changes, by what a message calls it."""
        results = {"the loss": output.loss, "the count": output.count}
        results |= {f'logs["{name}"]': value for name, value in (output.logs or {}).items()}
        results |= {f'the gradient of "{name}"': gradient for name, gradient in gradients.items()}
        results |= {f"a buffer of shape {tuple(each.shape)} ({k})": each for k, each in enumerate(self._written, 1)}
        return {name: torch.as_tensor(value).detach().clone() for name, value in results.items() if value is not None}

    def _tolerance(self) -> float:
        if torch.are_deterministic_algorithms_enabled():  # a resumed run makes eager passes where the other replays
            return 0.0
        has_16_bits = self._forward.is_mixed or any(each.element_size() < 4 for each in self._gradients)
        return _TOLERANCE_IN_16_BITS if has_16_bits else _TOLERANCE

    def _host_generators(self) -> bytes:
        of_torch = None if self._forward.device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps((random.getstate(), np.random.get_state(), of_torch))

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with self._buffers_and_gradients_kept():
            copies = [(tensor, tensor.detach().clone()) for tensor in self._written]
            try:
                yield
            finally:
                _restore(copies)

    @contextlib.contextmanager
    def _buffers_and_gradients_kept(self) -> Iterator[None]:
        """A context that starts without gradients. A trace cannot see a kernel of the user's own write to a buffer."""
        buffers = ForwardState([self._model], ())
        gradients = [(parameter, parameter.grad) for parameter in self._parameters.values()]
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            with preserved_generators():
                yield
        finally:
            buffers.restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient


def _accumulate(parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Add to each `grad`, in a kernel or two. No parameter gets the graph's own tensor, which a replay overwrites."""
    pairs = list(zip(parameters, gradients, strict=True))
    first = [pair for pair in pairs if pair[0].grad is None]
    if len(first) < len(pairs):
        totals, more = zip(*((each.grad, gradient) for each, gradient in pairs if each.grad is not None), strict=True)
        torch_compat.foreach_add_(totals, more)
    if first:
        copies = torch_compat.foreach_mul([gradient for _, gradient in first], 1)
        for (parameter, _), copy in zip(first, copies, strict=True):
            parameter.grad = copy


def _first_difference(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> str | None:
    def norm(tensor: Tensor) -> float:
        return float(torch.linalg.vector_norm(tensor.abs().double()))

    largest = max((norm(value) for name, value in expected.items() if name.startswith("the gradient")), default=0)
    for name in {**expected, **actual}:
        if name not in actual or name not in expected:
            return name
        differs = actual[name] != expected[name]
        if differs.any():
            noise = _NOISE * largest if name.startswith("the gradient") else 0
            is_float = expected[name].is_floating_point() or expected[name].is_complex()
            if not (is_float and norm(actual[name] - expected[name]) <= tolerance * max(norm(expected[name]), noise)):
                return name
    return None


def _loss_of(output: Output) -> Tensor:
    if output.loss is None or not output.loss.requires_grad:
        raise NotCapturable("a batch gave a loss without a gradient")
    return output.loss


def _tensors_of(data: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves_of(data) if isinstance(leaf, Tensor)]


def _copied(data: Any) -> Any:
    return map_tensors(torch.clone, data)


@torch.no_grad()
def _restore(copies: Sequence[tuple[Tensor, Tensor]]) -> None:
    for tensor, saved in reversed(copies):
        tensor.copy_(saved)
