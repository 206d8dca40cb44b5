"""Finding the module, and the operation, in which a step first makes a NaN or an infinity."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle.core.batch import leaves_of
from treadle.core.modules import bare_name
from treadle.data.sources.windows import Batch
from treadle.diagnose.explain.scene import Scene
from treadle.training.step.forward import ForwardPass, Output


class Origin(NamedTuple):
    layer: str | None = None  # as in `named_modules`. The model itself is "model", and a loss module "loss_fn"
    operation: str | None = None  # if it was in the backward pass, such as SqrtBackward0
    is_in_layer: bool = True  # False if the operation is outside all modules, and `layer` the first that it reached


def origin_in(scene: Scene) -> Origin:
    """Make the scene's step once more, with hooks on every module and every node of the backward pass."""
    if isinstance(scene.run.state.model, torch.jit.ScriptModule):  # its layers cannot be watched
        return Origin()
    tracer = _Tracer()
    with tracer.hooked(scene.run.state.modules), torch.compiler.set_stance("force_eager"):
        reading = scene.run_passes(scene.window, wrap_forward=tracer.wrap)
    return tracer.of_backward if math.isfinite(reading.loss) else tracer.of_forward


class _Tracer:
    def __init__(self) -> None:
        self.of_forward = self.of_backward = Origin()
        self._is_only_masked = True  # whether `of_forward` gave nothing worse than -inf, as a healthy mask does
        self._running: list[str] = []  # the modules whose forward has begun and not ended
        self._owners: dict[Any, str | None] = {}  # the module that made each node of the graph

    @contextlib.contextmanager
    def hooked(self, roots: Mapping[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for root_name, root in roots.items():
                for path, module in root.named_modules():
                    name = bare_name(root, path)
                    name = name if name and root_name == "model" else f"{root_name}.{name}".rstrip(".")
                    if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                        self._hook(module, name, stack)
            yield

    def wrap(self, forward: ForwardPass) -> ForwardPass:
        def traced(model: nn.Module, batch: Batch) -> tuple[Output, float]:
            output, count = forward(model, batch)
            self._claim(output.loss)
            return output, count

        return traced

    def _hook(self, module: nn.Module, name: str, stack: contextlib.ExitStack) -> None:
        def before(_: nn.Module, args: Any, keywords: Any) -> None:
            self._claim((args, keywords))
            self._running.append(name)

        def after(_: nn.Module, __: Any, output: Any) -> None:
            self._claim(output)
            self._running.pop()
            self._see_output(name, output)

        stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(after))

    def _see_output(self, name: str, output: Any) -> None:
        if self._is_only_masked and (broken := _non_finite(output)):
            self._is_only_masked = all((tensor.isfinite() | (tensor == -torch.inf)).all() for tensor in broken)
            if self.of_forward.layer is None or not self._is_only_masked:
                self.of_forward = Origin(name)

    def _claim(self, value: Any) -> None:
        """Note that the new nodes which lead to `value` were made by the module that is running."""
        nodes = [leaf.grad_fn for _, leaf in leaves_of(value) if isinstance(leaf, Tensor)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._owners:
                self._owners[node] = self._running[-1] if self._running else None
                node.register_hook(lambda given, _, node=node: self._see_gradients(node, given))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _see_gradients(self, node: Any, gradients: Any) -> None:
        if self.of_backward.layer is None and _non_finite(gradients):
            first = self.of_backward.operation
            self.of_backward = Origin(self._owners[node], first or node.name(), is_in_layer=first is None)


def _non_finite(value: Any) -> list[Tensor]:
    tensors = [leaf for _, leaf in leaves_of(value) if isinstance(leaf, Tensor) and not leaf.is_nested]
    return [dense for tensor in tensors if not (dense := tensor.detach().to_dense()).isfinite().all()]
