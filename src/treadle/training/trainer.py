"""The Trainer: its constructor says how one step is made, and `fit` says how long, how often and where.

The epoch loop is in `loop.py`, and the step in `step/train_step.py`.
"""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import nn

from treadle.core.errors import ConfigError
from treadle.data.sources.factory import check_batches, first_example, for_prediction, source_for
from treadle.runs.fork import Fork
from treadle.runs.history import History
from treadle.training.engine import Engine
from treadle.training.evaluation.analysis import Analysis
from treadle.training.evaluation.best import Best
from treadle.training.hooks.callbacks import Callbacks
from treadle.training.state import TrainState
from treadle.training.step.ema import EMA
from treadle.training.step.forward import LossFunction, StepFunction
from treadle.training.step.phases import Phase

_LOWEST_LOSS = Best()


class Trainer:
    """Trains a model that you built, with an optimizer that you built.

    Args:
        optimizer: A torch optimizer. For several, give a list of `Phase`s, each with its step, scheduler and clipping.
        loss_fn: `loss_fn(preds, targets)`, for batches of `(inputs, targets)`.
        step: `step(model, batch)`, in place of `loss_fn`. It returns a mean loss or an `Output`.
            If it has `state_dict` and `load_state_dict`, it is saved with the run.
        eval_step: The same for evaluation, if that differs from training.
        scheduler: `per_step(s)`, `per_epoch(s)`, or a `ReduceLROnPlateau`, `OneCycleLR` or `CyclicLR`.
        metrics: For validation: `{name: object with update(preds, targets), compute() and reset()}`.
        device: "auto" keeps a model that is off the CPU, and otherwise moves it to the best device.
        precision: Mixed precision for the forward pass. The weights keep their own dtype.
        accumulate: Gradient accumulation: the number of batches in one step.
        clip_norm: Gradient clipping: the largest norm that all gradients together may have.
        ema: A moving average of the weights, which validation and the best model then use: its decay, or an `EMA`.
        on_nonfinite: What a NaN or an infinity does: end the run with an error, or skip that update.
        callbacks: Objects with some of `on_start`, `on_step`, `on_log`, `on_evaluate`, `on_validation` and `on_end`.
        progress: Whether to show progress.
        closure: Whether `optimizer.step` gets one, as SAM needs. By default only if it is required, as for L-BFGS.
        micro_batch: The most examples in one forward pass. A larger batch is split, and still makes one update.
            "auto" starts with whole batches, and halves the size whenever memory runs out.
        cuda_graphs: Whether to replay the forward and backward passes as CUDA graphs, which makes small models faster.
            It is experimental, and has no effect on other devices.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[Phase],
        loss_fn: LossFunction | None = None,
        *,
        step: StepFunction | None = None,
        eval_step: StepFunction | None = None,
        scheduler: Any = None,
        metrics: Mapping[str, Any] | None = None,
        device: str | torch.device = "auto",
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        accumulate: int = 1,
        clip_norm: float | None = None,
        ema: float | EMA | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        callbacks: Iterable[Any] = (),
        progress: bool = True,
        closure: bool | None = None,
        micro_batch: int | Literal["auto"] | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        checked_callbacks = Callbacks(self, callbacks)
        state = TrainState(
            model,
            optimizer,
            loss_fn,
            step=step,
            eval_step=eval_step,
            callbacks=checked_callbacks.stateful.values(),
            scheduler=scheduler,
            device=device,
            precision=precision,
            accumulate=accumulate,
            clip_norm=clip_norm,
            ema=ema,
            on_nonfinite=on_nonfinite,
            closure=closure,
            micro_batch=micro_batch,
            cuda_graphs=cuda_graphs,
        )
        self._engine = Engine(state, checked_callbacks, eval_step, metrics, progress)

    @property
    def model(self) -> nn.Module:
        return self._engine.state.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._engine.state.phases[0].optimizer

    @property
    def device(self) -> torch.device:
        return self._engine.state.device

    @property
    def history(self) -> History:
        """The history of the present run or the last, also if that ended in an error."""
        return self._engine.history

    def fit(
        self,
        train: Iterable[Any],
        valid: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        config: Any = None,
        validate_every: int | None = None,
        save_every: int | str | timedelta | None = "10min",
        log_every: int = 50,
        best: Best | None = _LOWEST_LOSS,
        keep_checkpoints: int = 2,
        accept_changes: Collection[str] = (),
        time_limit: str | timedelta | None = None,
        keep_every: int | None = None,
        validate_batches: int | None = None,
        save_frozen: bool = True,
        save_sharded: bool = False,
        start_from: Fork | None = None,
    ) -> History:
        """Train, or continue the run in `run_dir`, and return its history.

        Args:
            train: A `Loader`, a stock `DataLoader`, or any iterable of batches.
            valid: The same, or `{name: loader}`.
            epochs, steps: Totals for the run. Give at least one; the first reached ends it.
            run_dir: Where to keep checkpoints and logs: a folder or a URL. A run that is there already continues.
            config: Settings to record, and to compare when resuming: a dict, dataclass or Namespace.
            validate_every: In steps. By default, validation is at the end of each epoch.
            save_every: In steps, or a duration. A run also saves after each validation and at its end.
            log_every: In steps.
            best: What counts as the best model, and when to stop early. None keeps the last weights.
            keep_checkpoints: How many of the newest checkpoints to keep.
            accept_changes: Names of differences from the saved run that it should continue with.
            time_limit: A duration for this call, such as "11h". Then it saves, and returns with the status "stopped".
            keep_every: In steps: milestones, whose checkpoints are never deleted.
            validate_batches: Score only the first so many batches of each validation set.
            save_frozen: False leaves out of checkpoints the parameters that have never trained, as with LoRA.
            save_sharded: True has each rank write its own shards of a sharded model, instead of gathering them.
            start_from: A `Fork` of another run. Once this run has a checkpoint of its own, it resumes from that.
        """
        return self._engine.fit(
            train,
            valid,
            epochs=epochs,
            steps=steps,
            run_dir=run_dir,
            config=config,
            validate_every=validate_every,
            save_every=save_every,
            log_every=log_every,
            best=best,
            keep_checkpoints=keep_checkpoints,
            accept_changes=accept_changes,
            time_limit=time_limit,
            keep_every=keep_every,
            validate_batches=validate_batches,
            save_frozen=save_frozen,
            save_sharded=save_sharded,
            start_from=start_from,
        )

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The loss, the logs and the metrics on `loader`, as validation computes them."""
        with self._engine.reading(loader, labels=True) as (batches, seed):
            return self._engine.evaluator.evaluate(batches, seed)

    def predict(self, loader: Iterable[Any]) -> Any:
        """The model's outputs for `loader`, joined in dataset order, on the CPU.

        A batch may be `(inputs, targets)` or inputs alone. With a step function, this joins its `preds`.
        """
        check_batches(loader, "loader")
        loader, keys = for_prediction(loader)
        with self._engine.reading(loader, labels=False) as (batches, seed):
            return self._engine.evaluator.predict(batches, seed, self._order_of(keys), lambda: first_example(loader))

    def analyze(self, loader: Iterable[Any]) -> Analysis:
        """Each example's loss in dataset order, the worst examples, and for a classifier what it confuses."""
        check_batches(loader, "loader")
        loader, keys = for_prediction(loader)
        with self._engine.reading(loader, labels=True) as (batches, seed):
            results = self._engine.evaluator.analyze(batches, seed, self._order_of(keys), lambda: first_example(loader))
        classes = (source_for(loader, "loader").encoding or {}).get("classes")
        indices = list(range(len(results["losses"]))) if keys is None else sorted(keys.tolist())
        return Analysis(results["losses"], results.get("predicted"), results.get("targets"), classes, indices)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the model has the averaged weights of `ema`, to sample from or to save."""
        return self._engine.state.averaged()

    def log(self, values: Mapping[str, Any]) -> None:
        """Log numbers, text and pictures by name, from a callback.

        A number joins the log line of this step, or else the next line. In `on_evaluate` it also joins the history.
        Text and pictures go to `media/` in the run, to the report and to trackers. A picture is a `(C, H, W)` tensor,
        a Pillow image or a matplotlib figure.
        """
        if self._engine.running is None:
            raise ConfigError("trainer.log adds to the log of a running fit. Call it from a callback, such as on_end.")
        self._engine.running.user_log.log(values)

    def stop(self) -> None:
        """Make `fit` return after the present step. With a `run_dir`, a later `fit` continues from there."""
        self._engine.stop()

    def _order_of(self, keys: Any) -> list[int] | None:
        """The rearrangement that puts examples with these keys in dataset order."""
        return self._engine.communicator.broadcast(None if keys is None else keys.argsort(kind="stable").tolist())


def engine_of(trainer: Trainer) -> Engine:
    """A Trainer's inside, for Treadle's own tools. It is not public."""
    return trainer._engine
