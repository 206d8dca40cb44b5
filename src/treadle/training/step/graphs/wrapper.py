"""Deciding, for each batch, between a replay and an eager pass.

The first two batches of a shape run eagerly. A graph is captured on the third, and checked on the fourth. From then on
it is replayed, for as long as nothing changes in Python.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from treadle.core.batch import leaves_of
from treadle.core.errors import warn
from treadle.core.torch_compat import hooks_of_tensor
from treadle.data.sources.windows import Batch
from treadle.distributed.sharding import sharded_parts
from treadle.training.step.buckets import GradientBuckets
from treadle.training.step.forward import ForwardPass
from treadle.training.step.graphs.attributes import Attributes
from treadle.training.step.graphs.cuda import CudaCapture
from treadle.training.step.graphs.graph import Graph
from treadle.training.step.graphs.trace import NotCapturable, is_plain
from treadle.training.step.memory import is_out_of_memory
from treadle.training.step.result import WindowLosses
from treadle.training.step.train_step import TrainStep

MOST_GRAPHS = 8
_MOST_SHAPES = 256  # that are counted
_EAGER_BATCHES = 2  # of a shape. They let the model set itself up, and show whether it changes its own attributes
BATCHES_TO_REPLAY = _EAGER_BATCHES + 2  # of a shape, up to its first replay
# After a change the graphs are captured again, unless so many changes in a row have each come within so many batches.
_MOST_CHANGES, _SOON = 4, 50


def can_replay(device: torch.device) -> bool:
    return device.type == CudaCapture.device_type


class ReplayGraphs:
    """Wraps `TrainStep.forward_backward`, and replays it from a graph where that gives the same result.

    Args:
        modules: The model and any loss module, by name.
        wrap_forward: Is applied to each replayed forward pass, to watch it.
        may_begin: False while something needs to see eager passes.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        wrap_forward: Callable[[ForwardPass], ForwardPass] = lambda forward: forward,
        may_begin: Callable[[], bool] = lambda: True,
    ) -> None:
        self._modules, self._wrap_forward, self._may_begin = modules, wrap_forward, may_begin
        self._has_given_up = self._has_warned = False
        self._changes = 0  # in a row, each soon after the last
        self._forget()

    def __call__(self, step: TrainStep, batch: Batch, losses: WindowLosses) -> None:
        try:
            graph = None if self._has_given_up or not self._may_begin() else self._graph_or_none(step, batch)
            if graph is None:
                step.forward_backward(batch, losses)
                return
            output, count = self._wrap_forward(graph.forward)(step.model, batch)
            loss = step.weighted_loss(batch, output, count, losses)
            if loss is not None:
                graph.backward(loss)
        except Exception as error:
            if is_out_of_memory(error):  # micro_batch="auto" will try again, and needs the graphs' memory
                self._forget()
            raise

    def _forget(self) -> None:
        self._attributes: Attributes | None = None
        self._capture: CudaCapture | None = None
        self._unchecked: dict[Hashable, Graph] = {}
        self._graphs: dict[Hashable, Graph] = {}
        self._seen = Counter[Hashable]()

    def _graph_or_none(self, step: TrainStep, batch: Batch) -> Graph | None:
        """No failure here ends the run. If the step itself is at fault, the eager pass will raise again."""
        try:
            self._notice_changes(step)
            return self._graph_for(step, batch.data)
        except NotCapturable as error:
            cause = str(error)
        except Exception as error:
            cause = f"capturing it failed with {_first_cause(error)}"
        self._has_given_up = True
        self._forget()
        self._warn(f"the step runs without CUDA graphs, because {cause}. Only its speed is affected.")
        return None

    def _notice_changes(self, step: TrainStep) -> None:
        if self._attributes is not None and (name := self._attributes.changed()):
            self._changes = self._changes + 1 if self._seen.total() < _SOON else 0
            if self._changes == _MOST_CHANGES:
                raise NotCapturable(f"`{name}` keeps changing. Keep such a value in a buffer, and change it in place")
            self._forget()
        if self._attributes is None:
            _refuse_unfit_modules(step.model)
            _refuse_accumulation_hooks(self._parameters())
            self._attributes = Attributes({**self._modules, "step": step.phase.forward.function})

    def _graph_for(self, step: TrainStep, data: Any) -> Graph | None:
        shape = _shape_of(data)
        self._seen[shape if shape in self._seen or len(self._seen) < _MOST_SHAPES else None] += 1
        if shape in self._unchecked and self._unchecked[shape].check(data):
            self._graphs[shape] = self._unchecked.pop(shape)
        if shape in self._graphs or shape in self._unchecked or 0 < self._seen[shape] <= _EAGER_BATCHES:
            return self._graphs.get(shape)
        if shape not in self._seen or len(self._graphs) + len(self._unchecked) == MOST_GRAPHS:
            self._warn(
                f"the batches have more than {MOST_GRAPHS} shapes, and those of the others run without CUDA graphs. "
                "Pad them to a few sizes, and leave out any text or numbers that are not tensors."
            )
            return None
        self._capture = self._capture or CudaCapture(step.phase.forward.device)
        self._unchecked[shape] = Graph(self._capture, step.phase.forward, step.model, self._parameters(), data)
        return None

    def _parameters(self) -> dict[str, Tensor]:
        named = nn.ModuleDict(self._modules).named_parameters()
        return {name: parameter for name, parameter in named if parameter.requires_grad}

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn("not-captured", message)


def _shape_of(data: Any) -> Hashable:
    """All that a graph fixes of a batch: its structure, the layout of its tensors, and its other values."""
    shape: list[tuple[Any, ...]] = []
    for name, leaf in leaves_of(data, "batch"):
        if isinstance(leaf, Tensor) and is_plain(leaf) and not leaf.requires_grad:
            shape.append((name, leaf.shape, leaf.stride(), leaf.dtype, leaf.device))
        elif leaf is None or isinstance(leaf, int | float | str):
            shape.append((name, type(leaf), leaf))
        else:
            raise NotCapturable(f"{name} is a {type(leaf).__name__}, and not a dense tensor without a gradient")
    return tuple(shape)


def _refuse_unfit_modules(model: nn.Module) -> None:
    communicating = (nn.SyncBatchNorm, nn.DataParallel, nn.parallel.DistributedDataParallel)
    if sharded_parts(model) or any(isinstance(module, communicating) for module in model.modules()):
        raise NotCapturable("the model communicates with other devices")
    for name, module in model.named_modules(prefix="model"):
        if isinstance(module, nn.RNNBase) and module.dropout and module.training:
            raise NotCapturable(
                f"`{name}` has dropout, which cuDNN seeds on the host. Use single layers with nn.Dropout between them"
            )


def _refuse_accumulation_hooks(parameters: Mapping[str, Tensor]) -> None:
    """In a graph, such a hook would see one batch's gradient in place of the sum. Those of the all-reduce are idle."""
    for name, parameter in parameters.items():
        _, hooks = hooks_of_tensor(parameter)
        if hooks and any(getattr(hook, "__module__", None) != GradientBuckets.__module__ for hook in hooks.values()):
            raise NotCapturable(f"`{name}` has a hook that runs after its gradient is accumulated. Use register_hook")


def _first_cause(error: BaseException) -> str:
    """An error in a capture is followed by another, which says only that the capture has failed."""
    while "previous error" in str(error) and error.__context__ is not None:
        error = error.__context__
    first_line = str(error).partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {first_line}"
