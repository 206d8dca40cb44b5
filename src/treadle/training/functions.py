"""The textbook loop as four functions, on the same update as the Trainer.

They write no files, and leave the global generators to run on as in a loop written by hand.
"""

import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from treadle.core.batch import count_examples
from treadle.core.device import choose_device, device_of
from treadle.core.errors import DataError, whole_number
from treadle.data.loader import why_empty
from treadle.data.readers.fetch import Counted
from treadle.data.sources.source import check_batches, counted
from treadle.runs.history import History, add_row
from treadle.training.evaluation.best import Best, BestTracker
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.state import TrainState, modules_of, move
from treadle.training.step.forward import LossForward, LossFunction
from treadle.training.step.meter import IntervalStats, Meter

Device = str | torch.device | None


def train_batch(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    device: Device = None,
) -> float:
    """Make one update on `(inputs, targets)`, and return the loss. `device=None` is the model's."""
    learner = _learner(model, loss_fn, optimizer, device)
    return _train(learner, [(batch, count_examples(batch))])[0].means.values().get("loss", math.nan)


def train_epoch(
    model: nn.Module,
    loader: Iterable[Any],
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    device: Device = None,
) -> float:
    """Make an update on each batch, and return the mean loss over the examples."""
    learner = _learner(model, loss_fn, optimizer, device)
    return _mean_loss(_train(learner, _batches(loader, "loader"))[0])


def evaluate(model: nn.Module, loader: Iterable[Any], loss_fn: LossFunction, device: Device = None) -> float:
    """The mean loss over the examples, in eval mode and without gradients."""
    modules = list(modules_of(model, loss_fn).values())
    where = _device(model, device)
    evaluator = Evaluator(modules, LossForward(loss_fn, where))
    for module in modules:
        move(module, where)
    return evaluator.evaluate(_batches(loader, "loader"))["loss"]


def train_model(
    model: nn.Module,
    train_loader: Iterable[Any],
    valid_loader: Iterable[Any] | None,
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    epochs: int,
) -> History:
    """Train and validate for `epochs`, then give the model the weights with the lowest validation loss."""
    learner = _learner(model, loss_fn, optimizer, None)
    check_batches(train_loader, "train_loader")
    if valid_loader is not None:
        check_batches(valid_loader, "valid_loader")
    history, tracker, step = History(), BestTracker(Best(), "valid_loss"), 0
    for epoch in range(1, whole_number("epochs", epochs) + 1):
        stretch, step = _train(learner, _batches(train_loader, "train_loader"), step)
        row: dict[str, Any] = {"epoch": epoch, "step": step, "train_loss": _mean_loss(stretch)}
        if valid_loader is not None:
            row["valid_loss"] = learner.evaluator.evaluate(_batches(valid_loader, "valid_loader"))["loss"]
            tracker.observe(row, learner.weights)
        add_row(history, row | {"lr": learner.update.lr} | stretch.pace())
    if tracker.best is not None:
        learner.load_weights(tracker.best)
    return history


def _train(learner: TrainState, batches: Iterable[Counted], step: int = 0) -> tuple[IntervalStats, int]:
    """Make an update on each batch. Returns what was measured, and the step reached."""
    meter = Meter(learner.update)
    asked = time.perf_counter()
    for batch, examples in batches:
        meter.waited += time.perf_counter() - asked
        meter.examples += examples
        step += learner.update([(batch, examples)], step + 1) is None
        if step % 50 == 0:  # on an accelerator, this is where a NaN shows
            meter.settle()
        asked = time.perf_counter()
    meter.settle()
    return meter.row, step


def _mean_loss(stretch: IntervalStats) -> float:
    if "loss" not in (means := stretch.means.values()):
        raise DataError("every target of the epoch is ignored, so nothing is learnt. Check ignore_index.")
    return means["loss"]


def _learner(model: nn.Module, loss_fn: LossFunction, optimizer: torch.optim.Optimizer, device: Device) -> TrainState:
    modules_of(model, loss_fn)  # refuses what is no model, before its device is asked for
    learner = TrainState(model, optimizer, loss_fn, device=_device(model, device))
    learner.enter_training_mode()
    return learner


def _device(model: nn.Module, device: Device) -> torch.device:
    return device_of(model) if device is None else choose_device(device, model)


def _batches(loader: Iterable[Any], name: str) -> Iterator[Counted]:
    check_batches(loader, name)
    item = None
    for item in counted(loader):
        yield item
    if item is None:
        raise DataError(why_empty(loader, name))
