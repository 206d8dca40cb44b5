"""The evaluation loop: a pass over data in eval mode, for losses and metrics or for predictions."""

import contextlib
import copy
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from treadle.core.batch import join, map_tensors
from treadle.core.errors import ConfigError
from treadle.core.modules import eval_mode, without_ddp
from treadle.core.seeds import RngStream, reseed
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.windows import Batch
from treadle.distributed.communicator import Communicator, SingleProcess
from treadle.distributed.sharding import reshard
from treadle.metrics.accuracy import follow_loss
from treadle.training.evaluation.analysis import each_example
from treadle.training.evaluation.columns import Columns, columns_of
from treadle.training.evaluation.metric_updates import DistributedMetricUpdates, MetricUpdates
from treadle.training.evaluation.rows import FirstExample, RowCheck
from treadle.training.evaluation.worst import WorstExamples
from treadle.training.step.all_reduce import with_stand_ins
from treadle.training.step.forward import Forward, LossForward, Output
from treadle.training.step.memory import add_advice
from treadle.training.step.micro_batch import WHOLE_BATCHES, MicroBatch
from treadle.training.step.result import BatchMetrics, Means, metrics_of, read_off_device

T = TypeVar("T")

_MOST_UNREAD = 1000  # batches whose losses may wait on the device
_BETWEEN_EXCHANGES = 8  # batches of each rank, whose predictions may wait to be sent to the others
_NEEDS_GRADIENTS = re.compile(r"(does not|doesn't) require grad|requires_grad=False")  # in torch's messages
_GRADIENT_ADVICE = (
    "Evaluation runs without gradients. To differentiate there, as a physics-informed loss does, put both the "
    "forward pass and the differentiation under `with torch.enable_grad():`."
)


class Evaluator:
    """Runs a forward pass in eval mode and without gradients. `modules` are the model, then any loss module."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        forward: Forward,
        metrics: Mapping[str, Any] | None = None,
        communicator: Communicator | None = None,
        micro_batch: MicroBatch = WHOLE_BATCHES,
    ) -> None:
        self.forward, self.metrics = forward, _checked(metrics)
        self.communicator = communicator or SingleProcess()
        self._modules, self._micro_batch = modules, micro_batch
        self._model = modules[0] if self.communicator.world_size == 1 else without_ddp(modules[0])
        self._need_preds = [metric for metric in self.metrics.values() if not hasattr(metric, "from_loss")]
        for metric in self._need_preds:
            if callable(getattr(metric, "to", None)):
                metric.to(forward.device)
            if isinstance(forward, LossForward):
                follow_loss(metric, forward.loss.ignore_index, forward.loss.takes_logits)

    def evaluate(
        self,
        batches: Iterable[Counted],
        seed: int | None = None,
        between_batches: Callable[[], None] = lambda: None,
        worst: WorstExamples | None = None,
        to_columns: Callable[[str, Any], Columns] = columns_of,
    ) -> dict[str, float]:
        """The weighted means of the loss and the logs, and the metrics. `worst` is shown every batch."""
        means, unread, updates = Means(), list[BatchMetrics](), self._metric_updates()
        forward = self.forward if worst is None else worst.forward

        def flush() -> None:
            read_off_device(unread)
            means.add(unread)
            unread.clear()

        def run(model: nn.Module, loaded: Batch) -> tuple[Batch, Output, float]:
            batch = loaded.to(forward.device)
            return batch, *forward(model, batch)

        with self._evaluating(), updates.started():
            for done, passes in enumerate(self._passes(run, batches, seed), 1):
                for _, (batch, output, count) in passes:
                    unread.append(metrics_of(output, count, self.forward.summed))
                    if worst is not None:
                        worst.add(batch, output, count)
                    self._update_metrics(updates, batch, output, count)
                if len(unread) >= _MOST_UNREAD:
                    flush()
                if done % _BETWEEN_EXCHANGES == 0:
                    updates.exchange()
                between_batches()
            flush()
            updates.finish()
            of_all_ranks = Means()
            for of_rank in self.communicator.all_gather_object(means):
                of_all_ranks.merge(of_rank)
            return self._with_metrics(of_all_ranks.values(), to_columns)

    def run(self, function: Callable[[], None]) -> None:
        """Call a function of the user's with the model as it is during evaluation."""
        with self._evaluating():
            function()

    def predict(self, batches: Iterable[Counted], seed: int, order: Sequence[int] | None, first: FirstExample) -> Any:
        """The predictions for all batches, joined on the CPU and rearranged by `order`."""
        rows = RowCheck(first)

        def run(model: nn.Module, batch: Batch) -> Any:
            preds = self.forward.predict(model, batch)
            rows.note(preds, batch, functools.partial(self.forward.predict, model))
            return preds

        return self._collect(run, batches, seed, order, rows)

    def analyze(self, batches: Iterable[Counted], seed: int, order: Sequence[int] | None, first: FirstExample) -> Any:
        """The same for each example's loss and classes, as a dict of tensors."""
        rows = RowCheck(first)
        return self._collect(functools.partial(each_example, self.forward, rows), batches, seed, order, rows)

    def _collect(
        self,
        run: Callable[[nn.Module, Batch], Any],
        batches: Iterable[Counted],
        seed: int,
        order: Sequence[int] | None,
        rows: RowCheck,
    ) -> Any:
        own = []
        with self._evaluating():
            for batch, output in itertools.chain.from_iterable(self._passes(run, batches, seed)):
                # Copied, since a view would keep its batch alive, and a model may reuse its output.
                copied = map_tensors(lambda tensor: _widened(tensor).to("cpu", copy=True), output)
                own.append((batch.number, copied, batch.examples))
            if not self.communicator.in_lockstep:  # where all ranks must make equally many passes
                rows.confirm()
        everyones = sorted(itertools.chain(*self.communicator.all_gather_object(own)), key=operator.itemgetter(0))
        outputs = [output for _, output, _ in everyones]
        sizes = [examples for _, _, examples in everyones]
        return join(outputs, sizes, order if order is not None and len(order) == sum(sizes) else None)

    def _passes(
        self, run: Callable[[nn.Module, Batch], T], batches: Iterable[Counted], seed: int | None
    ) -> Iterator[Iterator[tuple[Batch, T]]]:
        """For each of this rank's batches: its micro-batches, or else itself, with what `run` gives for each."""
        micro_batch = copy.copy(self._micro_batch)  # if memory runs out here, training keeps its own size

        def seeded(batch: Batch) -> T:
            if seed is not None:
                reseed(seed, RngStream.EVALUATE, 0, batch.number, batch.first_row)
            return run(self._model, batch)

        for batch in self._own_batches(batches):
            parts = micro_batch.split(batch)
            if self.communicator.in_lockstep:
                parts = with_stand_ins(parts, self.communicator)
            yield ((part, result) for part, result in micro_batch.run_each(seeded, parts) if not part.is_stand_in)

    def _own_batches(self, batches: Iterable[Counted]) -> Iterator[Batch]:
        """This rank's batches. All ranks get equally many, so some may be empty."""
        rank, world_size = self.communicator.rank, self.communicator.world_size
        batches = iter(batches)
        for first in itertools.count(0, world_size):
            of_all_ranks = list(itertools.islice(batches, world_size))
            if not of_all_ranks:
                return
            data, examples = of_all_ranks[rank] if rank < len(of_all_ranks) else (None, 0)
            yield Batch(data, examples, first + rank)

    def _metric_updates(self) -> MetricUpdates:
        if self.communicator.world_size == 1:
            return MetricUpdates(self._need_preds)
        return DistributedMetricUpdates(self._need_preds, self.communicator, self.forward.device)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Not inference_mode: a tensor that a model caches under it would break later training.
        with eval_mode(*self._modules), torch.no_grad():
            try:
                yield
            except RuntimeError as error:
                if _NEEDS_GRADIENTS.search(str(error)) and _GRADIENT_ADVICE not in str(error):
                    add_advice(error, _GRADIENT_ADVICE)
                raise
            finally:
                reshard(self._modules[0])

    def _update_metrics(self, updates: MetricUpdates, batch: Batch, output: Output, count: float) -> None:
        if not self._need_preds or (output.preds is None and count == 0):
            return
        if output.preds is None:
            raise ConfigError(
                "metrics need predictions, and the step function gave none. "
                "Return treadle.Output(loss, preds=..., targets=...) from it, or from an eval_step."
            )
        updates.add(batch.number, map_tensors(_widened, output.preds), output.targets)

    def _with_metrics(self, results: dict[str, float], to_columns: Callable[[str, Any], Columns]) -> dict[str, float]:
        for name, metric in self.metrics.items():
            if not hasattr(metric, "from_loss"):
                value = metric.compute()
            elif "loss" in results:
                value = metric.from_loss(results["loss"])
            else:
                raise ConfigError(f'the metric "{name}" is computed from the loss, and eval_step gave none.')
            for column, number in to_columns(name, value):
                if column in results:
                    raise ConfigError(f'"{column}" names a metric and also a log or a metric. Rename one.')
                results[column] = number
        return results


def _widened(tensor: Tensor) -> Tensor:
    """A 16-bit tensor as float32, since sums stall in 16 bits and NumPy cannot read bfloat16."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _checked(metrics: Mapping[str, Any] | None) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):
        raise ConfigError('metrics must be a dict of names and metrics, as in {"accuracy": Accuracy()}.')
    named = dict(metrics.items())
    for name, metric in named.items():
        if not isinstance(name, str) or name == "loss":
            raise ConfigError(f'metrics has the name {name!r}. Use any string but "loss".')
        if inspect.isclass(metric):
            raise ConfigError(f'metrics["{name}"] is a class. Pass an instance: {metric.__name__}().')
        methods = ["from_loss"] if hasattr(metric, "from_loss") else ["update", "compute", "reset"]
        if not all(callable(getattr(metric, method, None)) for method in methods):
            raise ConfigError(
                f'metrics["{name}"] must have update(preds, targets), compute() and reset(). For a plain mean, '
                "return it from a step function, in treadle.Output(loss, logs={...})."
            )
    return named
