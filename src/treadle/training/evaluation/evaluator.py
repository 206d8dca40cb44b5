"""Passes over data that change nothing: losses and metrics, and predictions."""

import contextlib
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core.batch import join, map_tensors
from treadle.core.errors import ConfigError
from treadle.core.modules import eval_mode, without_ddp
from treadle.core.seeds import RngStream, reseed
from treadle.data.readers.fetch import NOTHING, Counted, is_something
from treadle.distributed.communicator import Communicator, SingleProcess
from treadle.distributed.sharding import reshard
from treadle.metrics import Accuracy
from treadle.training.evaluation.analysis import Classified, each_example
from treadle.training.evaluation.scoring import Scoring
from treadle.training.step.forward import Forward, LossForward, Output
from treadle.training.step.means import BatchMetrics, Means, read_off_device, reading_of
from treadle.training.step.stand_ins import or_stand_in

_MOST_UNREAD = 1000  # batches whose losses may wait on the device
_BETWEEN_MEETINGS = 8  # batches of each rank


class Evaluator:
    """Runs an objective in eval mode and without gradients. `modules` are the model, then any loss module."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        objective: Forward,
        metrics: Mapping[str, Any] | None = None,
        ranks: Communicator | None = None,
    ) -> None:
        self.modules = modules
        self.objective = objective
        self.ranks = ranks or SingleProcess()
        self._model = modules[0] if self.ranks.count == 1 else without_ddp(modules[0])
        self.metrics = _checked(metrics)
        self._fed = [metric for metric in self.metrics.values() if not hasattr(metric, "from_loss")]
        for metric in self._fed:
            if callable(getattr(metric, "to", None)):
                metric.to(objective.device)
            if isinstance(metric, Accuracy) and isinstance(objective, LossForward):
                metric._follow(objective.loss.ignore_index, objective.loss.takes_logits)

    def evaluate(
        self,
        batches: Iterable[Counted],
        seed: int | None = None,
        tick: Callable[[], None] = lambda: None,
        kept: Classified | None = None,
    ) -> dict[str, float]:
        """The weighted means of the loss and the logs, and the metrics. `tick` runs after each batch.

        A classifier's results on each example are added to `kept`.
        """
        means, readings, scoring = Means(), list[BatchMetrics](), self._scoring()

        def settle() -> None:
            read_off_device(readings)
            means.add(readings)
            readings.clear()

        with self._evaluating(), scoring.begun():
            for turn, (number, item) in enumerate(self._turns(batches, seed), 1):
                if is_something(item):
                    output, count = self.objective(self._model, *item)
                    readings.append(reading_of(output, count, self.objective.summed))
                    self._feed_metrics(scoring, number, output, count)
                    if kept is not None:
                        kept.add(number, self.objective, output, item[1])
                if len(readings) == _MOST_UNREAD:
                    settle()
                if turn % _BETWEEN_MEETINGS == 0:
                    scoring.catch_up()
                tick()
            settle()
            scoring.finish()
            return self._with_metrics(Means.of_all(self.ranks.all_gather_object(means)).values())

    def predict(self, batches: Iterable[Counted], seed: int, order: Sequence[int] | None) -> Any:
        """The predictions for all batches, joined on the CPU and rearranged by `order`."""
        return self._collect(self.objective.predict, batches, seed, order)

    def analyze(self, batches: Iterable[Counted], seed: int, order: Sequence[int] | None) -> dict[str, Tensor]:
        """The same for each example's loss and classes."""
        results: dict[str, Tensor] = self._collect(
            functools.partial(each_example, self.objective), batches, seed, order
        )
        return results

    def _collect(
        self, call: Callable[..., Any], batches: Iterable[Counted], seed: int, order: Sequence[int] | None
    ) -> Any:
        own = []
        with self._evaluating():
            for number, item in self._turns(batches, seed, call):
                if is_something(item):
                    preds = call(self._model, *item)
                    # Copied, since a view would keep its batch alive, and a model may reuse its output.
                    own.append((number, map_tensors(lambda t: _widened(t).to("cpu", copy=True), preds), item[1]))
        every = sorted(itertools.chain.from_iterable(self.ranks.all_gather_object(own)), key=operator.itemgetter(0))
        outputs, counts = [output for _, output, _ in every], [count for *_, count in every]
        return join(outputs, counts, order if order is not None and len(order) == sum(counts) else None)

    def _turns(
        self, batches: Iterable[Counted], seed: int | None, call: Callable[..., Any] | None = None
    ) -> Iterator[tuple[int, Counted]]:
        """This rank's batch, seeded, for each round of the ranks. It may be NOTHING."""
        share, batches = self.ranks.share, iter(batches)
        for first in itertools.count(0, share.count):
            if not (items := list(itertools.islice(batches, share.count))):
                return
            number, item = first + share.rank, items[share.rank] if share.rank < len(items) else NOTHING
            if seed is not None:
                reseed(seed, RngStream.EVALUATE, 0, number)
            if is_something(stand_in := or_stand_in(item, self.ranks)) and not is_something(item):
                (call or self.objective)(self._model, *stand_in)
            yield number, item

    def _scoring(self) -> Scoring:
        if self.ranks.count == 1:
            return Scoring(self._fed)
        from treadle.training.evaluation.shared_scoring import SharedScoring

        return SharedScoring(self._fed, self.ranks, self.objective.device)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Not inference_mode: a tensor that a model caches under it would break later training.
        with eval_mode(*self.modules), torch.no_grad():
            try:
                yield
            finally:
                reshard(self.modules[0])

    def _feed_metrics(self, scoring: Scoring, number: int, output: Output, count: float) -> None:
        if not self._fed or (output.preds is None and count == 0):
            return
        if output.preds is None:
            raise ConfigError(
                "metrics need predictions, and the step function gave none. "
                "Return treadle.Output(loss, preds=..., targets=...) from it, or from an eval_step."
            )
        scoring.add(number, map_tensors(_widened, output.preds), output.targets)

    def _with_metrics(self, results: dict[str, float]) -> dict[str, float]:
        for name, metric in self.metrics.items():
            if not hasattr(metric, "from_loss"):
                value = metric.compute()
            elif "loss" in results:
                value = metric.from_loss(results["loss"])
            else:
                raise ConfigError(f'the metric "{name}" is computed from the loss, and eval_step gave none.')
            for column, number in _numbers(name, value):
                if column in results:
                    raise ConfigError(f'"{column}" names a metric and also a log or a metric. Rename one.')
                results[column] = number
        return results


def _widened(tensor: Tensor) -> Tensor:
    """Out of 16 bits, in which sums stall and which NumPy may not read."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A metric's result as named numbers: a dict by its keys, a vector by its positions."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.item() if all(size == 1 for size in value.shape) else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}_{key}", part)
    elif hasattr(value, "__float__"):
        yield name, float(value)
    else:
        raise ConfigError(f'the metric "{name}" gave {value!r}. Make compute() return a number or a dict of them.')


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
