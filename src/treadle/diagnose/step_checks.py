"""Mistakes that show in forward and backward passes over samples of the data."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from treadle.core.batch import leaves_of
from treadle.core.errors import ConfigError
from treadle.core.modules import eval_mode
from treadle.data.fetching.fetcher import Counted
from treadle.diagnose.samples import Sample
from treadle.diagnose.trial import Trial
from treadle.training.mistakes.counts import CountWatcher
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.inspector import StepInspector, non_finite_field, non_finite_input
from treadle.training.mistakes.loss_calls import LossCall, labels_out_of_range
from treadle.training.step.forward import Forward, LossForward
from treadle.training.step.losses import settings_of
from treadle.training.step.optimizers import parameters_of

Found = Callable[[Finding], None]

_PASSES = 3  # forward passes to inspect
_SCALE_RATIO = 8  # validation inputs this many times larger or smaller than training inputs are reported
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_BERNOULLI = {torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_}
_SAMPLERS = {torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal, Tensor.uniform_, Tensor.normal_}


class CannotStep(Exception):
    """Raised after a finding that makes training steps impossible, so that the checks which need them are skipped."""


def check_forward_passes(trial: Trial, train: Sample, valids: Sequence[Sample], found: Found) -> None:
    """Inspect forward passes in training and evaluation, and scan the samples for bad labels and NaNs."""
    codes: set[str] = set()

    def report(finding: Finding) -> None:
        found(finding)
        codes.add(finding.code)
        if finding.code == "label-range":  # on a GPU, the loss would fail an assertion that leaves the device unusable
            raise CannotStep

    inspector = StepInspector(trial.state, report, intrude=True)
    call, field = None, ""
    try:
        for item in itertools.islice(train.batches(), _PASSES):
            batch, (output, count) = next(trial.forward_passes(item, inspector=inspector))
            if count and (output.loss is None or not output.loss.requires_grad):
                found(Finding("no-gradient", _DETACHED))
                raise CannotStep
            if call is None:
                call, field = _call_on_targets(inspector.calls, batch.data)
    except ValueError as error:  # from binary cross-entropy on unequal shapes, or BatchNorm on one example
        if "shape-broadcast" in codes or "BatchNorm" in str(error):
            raise CannotStep from error
        raise
    except RuntimeError as error:
        if culprit := non_finite_field(item[0]):
            found(non_finite_input(culprit))
            raise CannotStep from error
        raise
    inspector.look_for_unoptimized()
    _check_evaluation(trial, valids, train, found, inspector.scale)
    for sample in (*valids, train):
        if finding := _bad_value(trial, sample, call, field, evaluating=sample is not train):
            found(finding)
            if sample is train:
                raise CannotStep


def count_findings(trial: Trial, train: Sample) -> Iterator[Finding]:
    """Watch the loss of some batches, as `fit` does, for a mean over tokens that lacks its count."""
    watcher = CountWatcher(trial.forward(), joins_batches=trial.accumulate > 1 or trial.micro_batch.is_on)
    deadline = time.perf_counter() + train.seconds
    for number, item in enumerate(() if watcher.is_done else train.batches()):
        for batch, (output, _) in trial.forward_passes(item):
            if finding := watcher.look(output, batch.to(trial.device)):
                yield finding
        if watcher.is_done or (number >= _PASSES and time.perf_counter() > deadline):
            return


_DETACHED = (
    "the loss has no gradient. Compute it from the model's output with tensor operations, without detach, item, "
    "argmax or NumPy, and leave some parameters with requires_grad=True."
)


def _call_on_targets(calls: list[LossCall], batch: Any) -> tuple[LossCall | None, str]:
    """Find a call of a loss function whose targets are a field of the batch. Returns it, and the field's path."""
    for call, (where, leaf) in itertools.product(calls, leaves_of(batch)):
        is_alike = isinstance(leaf, Tensor) and leaf.numel() == call.targets.numel()
        if is_alike and torch.equal(*(each.cpu().flatten().double() for each in (call.targets, leaf))):
            return call._replace(preds=call.preds.detach()), where
    return None, ""


def _bad_value(trial: Trial, sample: Sample, call: LossCall | None, where: str, evaluating: bool) -> Finding | None:
    """Scan a sample for a label out of range, or a NaN that reaches the loss or the weights."""
    tries = 0
    for item in sample.batches():
        if call is not None and isinstance(targets := dict(leaves_of(item[0])).get(where), Tensor):
            for finding in labels_out_of_range(call, targets, sample.name):
                return finding
        if tries < _PASSES and (field := non_finite_field(item[0])):
            tries += 1
            if _is_harmful(trial, item, evaluating):
                return non_finite_input(field, sample.name)
    return None


def _is_harmful(trial: Trial, item: Counted, evaluating: bool) -> bool:
    try:
        if evaluating:
            with eval_mode(*trial.state.modules.values()), torch.no_grad():
                losses = [output.loss for _, (output, count) in trial.forward_passes(item, evaluating=True) if count]
            return not all(loss is None or loss.isfinite() for loss in losses)
        train_step = trial.train_step()
        loss = torch.tensor(trial.loss_of_step(train_step, [item]))
        return not all(each.isfinite().all() for each in (loss, *parameters_of(train_step.optimizer)))
    except RuntimeError:  # binary cross-entropy refuses a NaN
        return True
    finally:
        trial.reset()


def _check_evaluation(trial: Trial, valids: Sequence[Sample], train: Sample, found: Found, scale: float) -> None:
    """Look for dropout in eval mode, and for validation inputs whose scale is not the training `scale`."""

    def report(finding: Finding) -> None:
        if finding.code == "input-scale":
            found(Finding(finding.code, f"in validation, {finding.message}"))
        elif finding.code in ("label-range", "shape-broadcast"):
            found(finding)
            raise CannotStep

    inspector = StepInspector(trial.state, report, intrude=True)
    # Without a validation set, the step function may never have been meant to work in eval mode.
    tolerated = () if valids else (TypeError, AttributeError, LookupError, RuntimeError, ConfigError)
    for sample in valids or [train]:
        with contextlib.suppress(CannotStep, *tolerated), eval_mode(*trial.state.modules.values()), torch.no_grad():
            item = next(sample.batches())
            detector = _RandomnessDetector(trial.forward(evaluating=True))
            with detector.watching(trial.model):
                trial.run_forward(item, evaluating=True, inspector=inspector)
            if valids and scale and inspector.scale and not 1 / _SCALE_RATIO < inspector.scale / scale < _SCALE_RATIO:
                sizes = f"about {inspector.scale:.2g} in {sample.name}, and {scale:.2g} in train"
                found(Finding("input-scale", f"the first layer's inputs are {sizes}. Scale both sets in the same way."))
            if detector.culprit:
                message = (
                    f"the model calls {detector.culprit} in eval mode, so validation and prediction are noisy and "
                    "look worse than they are. Use nn.Dropout, or pass training=self.training."
                )
                found(Finding("random-in-eval", message))


class _RandomnessDetector(TorchFunctionMode):
    """Notices active dropout. Other sampling counts only with one of torch's losses: generative models need it."""

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self.culprit: str | None = None  # the name of the random function that was called
        self._in_model = False
        is_supervised = isinstance(forward, LossForward) and settings_of(forward.function)
        self._suspect = _BERNOULLI | _SAMPLERS if is_supervised else _BERNOULLI

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module) -> Iterator[None]:
        with self, contextlib.ExitStack() as hooks:
            if not isinstance(model, torch.jit.ScriptModule):
                hooks.enter_context(model.register_forward_pre_hook(lambda *_: setattr(self, "_in_model", True)))
                hooks.enter_context(model.register_forward_hook(lambda *_: setattr(self, "_in_model", False)))
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in _DROPOUTS:
            is_random = options.get("training") and options.get("p")
        elif func is torch.dropout:
            is_random = options.get("train", args[-1]) and options.get("p", args[min(1, len(args) - 1)])
        elif func is F.scaled_dot_product_attention:
            is_random = options.get("dropout_p", args[4] if len(args) > 4 else 0)
        else:
            is_random = self._in_model and func in self._suspect
        if is_random:
            self.culprit = func.__name__
        return func(*args, **options)
