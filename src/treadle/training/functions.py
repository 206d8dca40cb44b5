"""The textbook loop as four functions, which make the same `TrainStep` as the Trainer, and `predict`.

They write no files. The four leave the global generators to run on, as in a loop written by hand.
"""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from treadle.core.batch import count_examples
from treadle.core.device import choose_device, device_of
from treadle.core.errors import DataError, whole_number
from treadle.core.seeds import declared_seed, preserved_generators
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.factory import check_batches, counted, first_example, for_prediction, source_for, why_empty
from treadle.data.sources.windows import Window, WindowInfo
from treadle.distributed.communicator import SingleProcess
from treadle.runs.history import History, add_row
from treadle.training.evaluation.best import Best, BestTracker
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.state import TrainState, modules_of, move
from treadle.training.step.closure import with_closure
from treadle.training.step.forward import LossForward, LossFunction
from treadle.training.step.meter import IntervalStats, Meter
from treadle.training.step.side_effects import left_unchanged
from treadle.training.step.train_step import TrainStep

Device = str | torch.device | None


def train_batch(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    device: Device = None,
) -> float:
    """Make one update on `(inputs, targets)`, and return the loss. `device=None` is the model's."""
    state = _train_state(model, loss_fn, optimizer, device)
    stats, _ = _train(state, [(batch, count_examples(batch))])
    return stats.means.values().get("loss", math.nan)


def train_epoch(
    model: nn.Module,
    loader: Iterable[Any],
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    device: Device = None,
) -> float:
    """Make an update on each batch, and return the mean loss over the examples."""
    state = _train_state(model, loss_fn, optimizer, device)
    stats, _ = _train(state, _batches(loader, "loader"))
    state.finish_run()
    return _mean_loss(stats)


def evaluate(model: nn.Module, loader: Iterable[Any], loss_fn: LossFunction, device: Device = None) -> float:
    """The mean loss over the examples, in eval mode and without gradients."""
    modules = list(modules_of(model, loss_fn).values())
    where = _device(model, device)
    evaluator = Evaluator(modules, LossForward(loss_fn, where))
    for module in modules:
        move(module, where)
    with left_unchanged(modules):
        return evaluator.evaluate(_batches(loader, "loader"))["loss"]


def predict(model: nn.Module, loader: Iterable[Any], device: Device = None) -> Any:
    """The model's outputs for `loader`, joined in dataset order, on the CPU, as `Trainer.predict` gives them.

    A batch may be `(inputs, targets)` or inputs alone. `device=None` is the model's.
    """
    modules_of(model, None)
    check_batches(loader, "loader")
    where = _device(model, device)
    move(model, where)
    evaluator = Evaluator([model], LossForward(_no_loss, where))
    loader, keys = for_prediction(loader)
    order = None if keys is None else keys.argsort(kind="stable").tolist()
    seed = torch.initial_seed() if (declared := declared_seed()) is None else declared
    with preserved_generators(), left_unchanged([model]):
        source = source_for(loader, "loader")
        with contextlib.closing(source.epoch(source.seed_or(seed), pin=where.type == "cuda")) as batches:
            return evaluator.predict(batches, seed, order, lambda: first_example(loader))


def train_model(
    model: nn.Module,
    train_loader: Iterable[Any],
    valid_loader: Iterable[Any] | None,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    epochs: int,
) -> History:
    """Train and validate for `epochs`, then give the model the weights with the lowest validation loss."""
    state = _train_state(model, loss_fn, optimizer, None)
    check_batches(train_loader, "train_loader")
    if valid_loader is not None:
        check_batches(valid_loader, "valid_loader")
    evaluator = Evaluator(list(state.modules.values()), state.phases[0].forward)
    history, tracker, step = History(), BestTracker(Best(), "valid_loss"), 0
    for epoch in range(1, whole_number("epochs", epochs) + 1):
        stats, step = _train(state, _batches(train_loader, "train_loader"), step)
        row: dict[str, Any] = {"epoch": epoch, "step": step, "train_loss": _mean_loss(stats)}
        if valid_loader is not None:
            with state.evaluating():
                row["valid_loss"] = evaluator.evaluate(_batches(valid_loader, "valid_loader"))["loss"]
            tracker.observe(row, state.weights)
        add_row(history, row | {"lr": state.phases[0].lr} | stats.throughput())
    state.finish_run()
    if tracker.best is not None:
        state.load_weights(tracker.best)
    return history


def _train(state: TrainState, batches: Iterable[Counted], step: int = 0) -> tuple[IntervalStats, int]:
    """Make an update on each batch. Returns what was measured, and the step reached."""
    train_step = with_closure(TrainStep(state.model, state.phases[0]), state.undo_for)
    meter = Meter(SingleProcess())
    asked = time.perf_counter()
    for batch, examples in batches:
        info = WindowInfo(step + 1, examples=examples, data_wait=time.perf_counter() - asked)
        result = train_step(Window.of([(batch, examples)], state.device, info))
        meter.after_step(result)
        if result.stepped:
            step += 1
        if step % 50 == 0:  # on an accelerator, this is where a NaN shows
            meter.flush()
        asked = time.perf_counter()
    meter.flush()
    return meter.row, step


def _no_loss(preds: Any, targets: Any) -> torch.Tensor:
    raise NotImplementedError("predicting computes no loss")


def _mean_loss(stats: IntervalStats) -> float:
    if "loss" not in (means := stats.means.values()):
        raise DataError("every target of the epoch is ignored, so nothing is learnt. Check ignore_index.")
    return means["loss"]


def _train_state(
    model: nn.Module, loss_fn: LossFunction, optimizer: torch.optim.Optimizer, device: Device
) -> TrainState:
    modules_of(model, loss_fn)  # refuses what is no model, before its device is asked for
    state = TrainState(model, optimizer, loss_fn, device=_device(model, device))
    state.enter_training_mode()
    state.optimizer_modes.train()
    return state


def _device(model: nn.Module, device: Device) -> torch.device:
    return device_of(model) if device is None else choose_device(device, model)


def _batches(loader: Iterable[Any], name: str) -> Iterator[Counted]:
    check_batches(loader, name)
    item = None
    for item in counted(loader):
        yield item
    if item is None:
        raise DataError(why_empty(loader, name))
