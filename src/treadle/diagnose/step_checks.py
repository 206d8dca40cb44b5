"""Mistakes that show in forward and backward passes over samples of the data."""

import contextlib
import itertools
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
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.inspector import StepInspector, non_finite_field, non_finite_input
from treadle.training.mistakes.loss_calls import LossCall, labels_out_of_range
from treadle.training.step.forward import Forward, LossForward
from treadle.training.step.losses import settings_of
from treadle.training.step.optimizers import parameters_of

Found = Callable[[Finding], None]

_PASSES, _OTHER_SCALE = 3, 8
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout}
_COINS = {torch.bernoulli, Tensor.bernoulli, Tensor.bernoulli_}
_DRAWS = {torch.rand, torch.rand_like, torch.randn, torch.randn_like, torch.normal, Tensor.uniform_, Tensor.normal_}


class CannotStep(Exception):
    """A finding stands in the way of training."""


def look_at_steps(trial: Trial, train: Sample, valids: Sequence[Sample], found: Found) -> None:
    """Raises CannotStep if it finds what rules out training."""
    explained: list[Finding] = []

    def note(finding: Finding) -> None:
        found(finding)
        explained.append(finding)
        if finding.code == "label-range":  # on a GPU, meeting it would spoil the process for good
            raise CannotStep

    inspector = StepInspector(trial.state, note, intrude=True)
    call, field = None, ""
    try:
        for item in itertools.islice(train.batches(), _PASSES):
            output, count = trial.run_forward(item, inspector=inspector)
            if count and (output.loss is None or not output.loss.requires_grad):
                found(Finding("no-gradient", _DETACHED))
                raise CannotStep
            call, field = (call, field) if call else _call_on_targets(inspector.calls, item[0])
    except ValueError as error:  # as binary cross-entropy raises for two shapes, and BatchNorm for one example
        if any(each.code == "shape-broadcast" for each in explained) or "BatchNorm" in str(error):
            raise CannotStep from error
        raise
    except RuntimeError as error:
        if culprit := non_finite_field(item[0]):
            found(non_finite_input(culprit))
            raise CannotStep from error
        raise
    inspector.look_for_unoptimized()
    _look_at_evaluation(trial, valids, train, found, inspector.scale)
    for sample in (*valids, train):
        for finding in _bad_values(trial, sample, call, field, evaluating=sample is not train):
            found(finding)
            if sample is train:
                raise CannotStep


_DETACHED = (
    "the loss has no gradient. Compute it from the model's output with tensor operations, without detach, item, "
    "argmax or NumPy, and leave some parameters with requires_grad=True."
)


def _call_on_targets(calls: list[LossCall], batch: Any) -> tuple[LossCall | None, str]:
    """A call of a loss whose targets are a field of the batch, if there was one, and where in the batch that is."""
    for call, (where, leaf) in itertools.product(calls, leaves_of(batch)):
        is_alike = isinstance(leaf, Tensor) and leaf.numel() == call.targets.numel()
        if is_alike and torch.equal(*(each.cpu().flatten().double() for each in (call.targets, leaf))):
            return call._replace(preds=call.preds.detach()), where
    return None, ""


def _bad_values(trial: Trial, sample: Sample, call: LossCall | None, where: str, evaluating: bool) -> Iterator[Finding]:
    """In all of a sample. A NaN counts only if it does harm."""
    tries = 0
    for item in sample.batches():
        if call is not None and isinstance(targets := dict(leaves_of(item[0])).get(where), Tensor):
            for finding in labels_out_of_range(call, targets, sample.name):
                yield finding
                return
        if tries < _PASSES and (field := non_finite_field(item[0])):
            tries += 1
            if _is_harmful(trial, item, evaluating):
                yield non_finite_input(field, sample.name)
                return


def _is_harmful(trial: Trial, item: Counted, evaluating: bool) -> bool:
    try:
        if evaluating:
            with eval_mode(*trial.state.modules.values()), torch.no_grad():
                output, count = trial.run_forward(item, evaluating=True)
            return bool(count and output.loss is not None and not output.loss.isfinite())
        update = trial.train_step()
        loss = torch.tensor(trial.loss_of_step(update, [item], 0))
        return not all(each.isfinite().all() for each in (loss, *parameters_of(update.optimizer)))
    except RuntimeError:  # binary cross-entropy refuses a NaN
        return True
    finally:
        trial.reset()


def _look_at_evaluation(trial: Trial, valids: Sequence[Sample], train: Sample, found: Found, scale: float) -> None:
    inspector = StepInspector(trial.state, lambda each: _in_evaluation(each, found), intrude=True)
    # Without a validation set, the step may never have been meant for eval mode.
    tolerated = (
        (CannotStep,) if valids else (CannotStep, TypeError, AttributeError, LookupError, RuntimeError, ConfigError)
    )
    for sample in valids or [train]:
        with contextlib.suppress(*tolerated), eval_mode(*trial.state.modules.values()), torch.no_grad():
            item, draws = next(sample.batches()), _Draws(trial.model, trial.forward(evaluating=True))
            with draws:
                trial.run_forward(item, evaluating=True, inspector=inspector)
            if valids and scale and inspector.scale and not 1 / _OTHER_SCALE < inspector.scale / scale < _OTHER_SCALE:
                sizes = f"about {inspector.scale:.2g} in {sample.name}, and {scale:.2g} in train"
                found(Finding("input-scale", f"the first layer's inputs are {sizes}. Scale both sets in the same way."))
            if draws.culprit:
                found(
                    Finding(
                        "random-in-eval",
                        f"the model calls {draws.culprit} in eval mode, so validation and prediction are noisy and "
                        "look worse than they are. Use nn.Dropout, or pass training=self.training.",
                    )
                )


def _in_evaluation(finding: Finding, found: Found) -> None:
    if finding.code == "input-scale":
        found(Finding(finding.code, f"in validation, {finding.message}"))
    elif finding.code in ("label-range", "shape-broadcast"):
        found(finding)
        raise CannotStep


class _Draws(TorchFunctionMode):
    """Notes dropout. Other draws count only under a loss of torch's, as generative models sample by design."""

    def __init__(self, model: torch.nn.Module, forward: Forward) -> None:
        super().__init__()
        self.culprit: str | None = None
        self._model, self._is_inside = model, False
        is_supervised = isinstance(forward, LossForward) and settings_of(forward.function)
        self._suspect = _COINS | _DRAWS if is_supervised else _COINS

    def __enter__(self) -> "_Draws":
        self._hooks = []
        if not isinstance(self._model, torch.jit.ScriptModule):
            self._hooks += [
                self._model.register_forward_pre_hook(lambda *_: setattr(self, "_is_inside", True)),
                self._model.register_forward_hook(lambda *_: setattr(self, "_is_inside", False)),
            ]
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        for hook in self._hooks:
            hook.remove()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in _DROPOUTS:
            draws = options.get("training") and options.get("p")
        elif func is torch.dropout:
            draws = options.get("train", args[-1]) and options.get("p", args[min(1, len(args) - 1)])
        elif func is F.scaled_dot_product_attention:
            draws = options.get("dropout_p", args[4] if len(args) > 4 else 0)
        else:
            draws = self._is_inside and func in self._suspect
        if draws:
            self.culprit = func.__name__
        return func(*args, **options)
