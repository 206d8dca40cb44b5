"""The usual sanity checks of training: a step moves the weights, a batch can be overfitted, a subset learns."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from treadle.core import torch_compat
from treadle.core.batch import has_rows, map_tensors
from treadle.core.modules import sparse_parts
from treadle.core.seeds import RngStream, reseed
from treadle.data.fetching.fetcher import Counted
from treadle.diagnose.samples import Sample
from treadle.diagnose.trial import Trial, set_learning_rates
from treadle.training.mistakes.finding import Finding, some
from treadle.training.mistakes.inspector import StepInspector
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.train_step import GradientStep

Verdict = Literal["pass", "fail", "unclear", "skipped"]

STEP, BATCH, SUBSET = "One step moves the weights", "One batch can be overfitted", "A small subset learns"

_MAX_STEPS = 200
_MIN_STEPS_TO_FAIL = 50  # after fewer, a loss that has not fallen proves nothing
_WARMUP_STEPS = 20
_MIN_CHANGE = 1e-8  # as a share of the weights' norm. float32 hardly resolves less
_MIN_DROP = 0.01  # as a share of the loss. Less hardly shows in three digits, and is no pass
_TINY_BATCH = 8  # so few examples that even a linear model can fit them
_SUBSET_BATCHES = 8
_DIVERGED = 30  # times the first loss
_PROBE_RATES = (1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Rung:
    """The result of one of the three checks."""

    name: str
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Movement:
    """What one step did to one of the optimizer's parameter groups: norms of the weights, and of their change."""

    lr: float
    before: float
    after: float
    change: float


@dataclass
class LossCurve:
    """The losses of repeated steps on one batch."""

    losses: list[float]
    shuffle_gap: float | None = None  # the relative rise in the loss when predictions meet other examples' targets

    @property
    def drop(self) -> float:
        first, least = self.losses[0], min(self.losses)
        return 1.0 if first == 0 else (first - least) / abs(first)

    @property
    def ignores_input(self) -> bool:
        return self.shuffle_gap is not None and self.shuffle_gap < 0.01

    @property
    def diverges(self) -> bool:
        first, last = self.losses[0], statistics.median(self.losses[-5:])
        rise = max(self.losses) - first
        never_recovers = last > first or self.ignores_input or (rise > 9 * abs(first) and self.drop < 0.5)
        return not math.isfinite(sum(self.losses)) or (rise > abs(first) and never_recovers)

    def fits(self, drop: float) -> bool:
        """Whether the loss fell by the share `drop`, or the model, perhaps pretrained, fits the batch already."""
        fits_already = self.shuffle_gap is not None and self.shuffle_gap > 1
        return math.isfinite(sum(self.losses)) and not self.ignores_input and (self.drop >= drop or fits_already)

    def __str__(self) -> str:
        last = min(self.losses) if self.fits(_MIN_DROP) and not self.diverges else self.losses[-1]
        return f"the loss goes from {self.losses[0]:.3g} to {last:.3g} in {len(self.losses)} steps"


class LearningChecks:
    """Runs the three checks in order, each from the job's initial weights, in about `seconds` at most."""

    def __init__(self, trial: Trial, train: Sample, found: Callable[[Finding], None], seconds: float) -> None:
        self.trial, self.train, self.found, self.seconds = trial, train, found, seconds
        self.movements: list[Movement] = []
        self._first_rates, self._peak_rates = trial.learning_rates()
        usable = filter(self._has_targets, itertools.islice(train.batches(), 100))
        batches = list(itertools.islice(usable, _SUBSET_BATCHES))
        self._batches = [item for item in batches if item[1] > 1] or batches
        # The parameters whose gradient has so far always been None or zero, and the names of those that had one at all.
        self._idle = {name: p for name, p in trial.state.parameters().items() if p.requires_grad}
        self._connected: set[str] = set()

    def run(self) -> list[Rung]:
        if not self._batches:
            self.found(Finding("no-gradient", "every batch has a count of 0. Check the mask or ignore_index."))
            return skipped(STEP, BATCH, SUBSET)
        rungs = [self._one_step()]
        if not any(movement.change > _MIN_CHANGE * movement.before for movement in self.movements):
            self._report_idle_parameters(only_if_all=True)
            return rungs + skipped(BATCH, SUBSET)
        rungs.append(self._one_batch())
        rungs += skipped(SUBSET) if rungs[-1].verdict == "fail" else [self._subset()]
        self._report_idle_parameters(only_if_all=False)
        return rungs

    def _one_step(self) -> Rung:
        self.trial.reset()
        train_step = self.trial.train_step()
        set_learning_rates(train_step.optimizer, self._peak_rates)
        groups = [group["params"] for group in train_step.optimizer.param_groups]
        if any(map(nn.parameter.is_lazy, parameters_of(train_step.optimizer))):
            self.trial.run_forward(self._batches[0])
        before = [[p.detach().to("cpu", copy=True) for p in group] for group in groups]
        loss = self._step(train_step, self._batches[:1])
        pairs = zip(itertools.chain(*groups), itertools.chain(*before), strict=True)
        if all(p.detach().cpu().equal(was) for p, was in pairs):
            loss = self._step(train_step, self._batches[:1])  # some, such as ADOPT, only take statistics in the first
        if not math.isfinite(loss) or not all(p.isfinite().all() for p in parameters_of(train_step.optimizer)):
            what = "gradients are" if math.isfinite(loss) else "loss is"
            hint = "Look for a log, root or division at zero."
            return self._failed(STEP, f"the first {what} not finite, though the batch is. {hint}")
        stuck = []
        for number, (rate, old, new) in enumerate(zip(self._peak_rates, before, groups, strict=True)):
            changes = [p.detach().cpu() - was for p, was in zip(new, old, strict=True)]
            self.movements.append(moved := Movement(rate, _norm(old), _norm(new), _norm(changes)))
            if moved.change <= _MIN_CHANGE * moved.before and any(_has_gradient(p) for p in new):
                stuck.append(f"group {number} (lr {rate:g})")
        if stuck:
            return self._failed(
                STEP,
                f"a step leaves the weights of {' and '.join(stuck)} as they were, though they have gradients. Raise "
                "the learning rate, keep weights in float32, and freeze what should not train with requires_grad_.",
                code="weights-unchanged",
            )
        norms = [f"{each.before:.6g} to {each.after:.6g}, a change of {each.change:.2g}" for each in self.movements]
        if not any(each.change for each in self.movements):
            return Rung(STEP, "fail", "nothing has a gradient")
        return Rung(STEP, "pass", "; ".join(f"group {k}: norm {text}" for k, text in enumerate(norms)))

    def _one_batch(self) -> Rung:
        """Overfit one batch. If that fails, Adam on a tiny batch shows whether the model is at fault."""
        curve = self._overfit(None, self._batches[0], 0.75, self.seconds / 4)
        if curve.fits(0.5) and not curve.diverges:
            if curve.drop < _MIN_DROP:
                return Rung(BATCH, "unclear", f"{curve}. The model fits it already, so this says little of training")
            return Rung(BATCH, "pass", str(curve))
        tiny = self._tiny_batch()
        probes = []
        for rate in _PROBE_RATES:
            probes.append(self._overfit(rate, tiny, 0.5, self.seconds / 6))
            if probes[-1].fits(0.05):
                return self._judge_optimizer(curve, f"Adam at {rate:g} fits {tiny[1]} examples")
        if any(len(each.losses) < _MIN_STEPS_TO_FAIL and math.isfinite(each.losses[-1]) for each in probes):
            return Rung(BATCH, "unclear", f"{curve}, which is too few to judge by. Give check more seconds")
        symptom = "its predictions do not depend on the example" if probes[0].ignores_input else "the loss hardly falls"
        return self._failed(
            BATCH,
            f"on one batch {curve}, and at no learning rate can the model fit {tiny[1]} examples: {symptom}. Look for "
            "inputs that are constant or unused, an activation after the last layer, or a loss of the wrong sign.",
        )

    def _judge_optimizer(self, curve: LossCurve, probe: str) -> Rung:
        """The model can fit a batch, so decide whether the job's learning rate is too high or too low."""
        run_steps = self.trial.length.left(self.trial.phase.every)["step"] if self.trial.has_budget else None
        drop_over_run = curve.drop / len(curve.losses) * max(run_steps or 0, 1000)
        is_stalled = len(curve.losses) >= _MIN_STEPS_TO_FAIL and drop_over_run < 0.01
        if curve.diverges or (is_stalled and not curve.fits(1)):
            direction = "high. Lower" if curve.diverges else "low. Raise"
            cause = f"{probe}, so the learning rate of {max(self._peak_rates):g} is likely too {direction} it"
            return self._failed(BATCH, f"on one batch {curve}. {cause}; `treadle find-lr` suggests one.")
        if curve.drop < _MIN_DROP:
            rate = f"the learning rate of {max(self._peak_rates):g}"
            return Rung(BATCH, "unclear", f"{curve}, though {probe}. Unless it rises later, {rate} may be too low")
        return Rung(BATCH, "pass", f"{curve}, and {probe}")

    def _subset(self) -> Rung:
        """Train for some epochs on a few batches, with dropout on, as a real run would."""
        self.trial.reset()
        train_step, size = self.trial.train_step(), self.trial.accumulate
        windows = [self._batches[first : first + size] for first in range(0, len(self._batches), size)]
        losses: list[float] = []
        means: list[float] = []  # of each epoch
        deadline = time.perf_counter() + self.seconds / 4
        while len(means) < 2 or (len(losses) < _MAX_STEPS and time.perf_counter() < deadline):
            steps = enumerate(windows, len(losses))
            losses += [self._warmup_step(train_step, window, step, step) for step, window in steps]
            means.append(sum(losses[-len(windows) :]) / len(windows))
            start = min(means[0], losses[0])
            if not means[-1] > start - abs(start) / 5:  # it has fallen by a fifth, or is NaN
                break
        examples = sum(count for _, count in self._batches)
        detail = f"on {examples} examples the loss goes from {means[0]:.3g} to {means[-1]:.3g} in {len(means)} passes"
        if not all(mean < losses[0] + _DIVERGED * max(abs(losses[0]), 1) for mean in means):
            detail = f"on {examples} examples the loss leaps from {losses[0]:.3g} to {np.max(means):.3g}"
            return self._failed(SUBSET, f"{detail}. Lower the learning rate, or set clip_norm.")
        # Dropout alone moves the loss, so a fall must also show under the first pass's random draws.
        again = statistics.fmean(self._step(train_step, window, draw) for draw, window in enumerate(windows))
        if means[-1] < means[0] - 0.02 * abs(means[0]) and again < means[0] - _MIN_DROP * abs(means[0]):
            return Rung(SUBSET, "pass", detail)
        causes = "a low learning rate, strong regularisation, noisy labels, or inputs and targets that do not match"
        return Rung(SUBSET, "unclear", f"{detail}. That points to {causes}")

    def _overfit(self, adam_rate: float | None, item: Counted, enough: float, seconds: float) -> LossCurve:
        """Repeat a step on one batch, without dropout, until the loss has dropped by the share `enough`."""
        trial, curve = self.trial, LossCurve([])
        trial.reset()
        for module in trial.model.modules():
            if isinstance(module, torch_compat.DropoutBase):
                module.eval()
        parameters = parameters_of(trial.phase.optimizer)
        if adam_rate is None:
            train_step = trial.train_step()
        elif sparse_parts(trial.model):  # Adam takes no sparse gradients
            train_step = trial.train_step(torch.optim.Adagrad(parameters, 10 * adam_rate))
        else:
            train_step = trial.train_step(torch.optim.Adam(parameters, adam_rate))
        deadline = time.perf_counter() + seconds
        for step in range(_MAX_STEPS):
            loss = self._warmup_step(train_step, [item], step) if adam_rate is None else self._step(train_step, [item])
            curve.losses.append(loss)
            if not math.isfinite(loss):
                return curve
            if step % 5 == 4 and curve.drop >= enough:
                curve.shuffle_gap = self._shuffle_gap(item)
                if curve.fits(enough):
                    return curve
            if step and time.perf_counter() > deadline:
                break
        curve.shuffle_gap = self._shuffle_gap(item)
        return curve

    def _shuffle_gap(self, item: Counted) -> float | None:
        """Measure `LossCurve.shuffle_gap`. It is 0 for a model that lowers the loss only by learning the mean."""
        inspector = StepInspector(self.trial.state, lambda _: None, intrude=True)
        reseed(self.trial.seed, RngStream.STEP, 0, 0)
        total = self.trial.run_forward(item, inspector=inspector)[0].loss  # a step function may need gradients on
        with torch.no_grad():
            for function, preds, targets, options in inspector.calls:
                is_per_example = preds.ndim and targets.ndim and len(preds) == len(targets)
                if not is_per_example or (targets == targets[:1]).all():
                    continue
                with self.trial.forward().autocast():
                    loss, *rolled = (function(preds.roll(k, 0), targets, **options).mean().item() for k in range(4))
                if total is not None and math.isclose(abs(loss), abs(total.item()), rel_tol=0.05):  # the main term
                    return float(max(rolled) - loss) / max(abs(loss), 1e-12)
        return None

    def _tiny_batch(self) -> Counted:
        batch, count = self._batches[0]
        if count > _TINY_BATCH and has_rows(batch, count):
            tiny = map_tensors(lambda tensor: tensor[:_TINY_BATCH], batch), _TINY_BATCH
        else:
            tiny = next(self.train.batches(size=min(count, _TINY_BATCH)))
        try:
            return tiny if self._has_targets(tiny) else self._batches[0]
        except (RuntimeError, ValueError, IndexError):  # the step function needs its usual batch size
            return self._batches[0]

    def _has_targets(self, item: Counted) -> bool:
        return any(count > 0 for _, (_, count) in self.trial.forward_passes(item))

    def _warmup_step(self, train_step: GradientStep, window: Sequence[Counted], step: int, number: int = 0) -> float:
        """Make a step at a learning rate that rises quickly from the schedule's first rate to its peak."""
        share = min((step + 1) / _WARMUP_STEPS, 1)
        ranges = zip(self._first_rates, self._peak_rates, strict=True)
        set_learning_rates(train_step.optimizer, [first + share * (peak - first) for first, peak in ranges])
        return self._step(train_step, window, number)

    def _step(self, train_step: GradientStep, window: Sequence[Counted], number: int = 0) -> float:
        loss = self.trial.loss_of_step(train_step, window, number)
        self._connected |= {name for name, parameter in self._idle.items() if parameter.grad is not None}
        self._idle = {name: parameter for name, parameter in self._idle.items() if not _has_gradient(parameter)}
        return loss

    def _report_idle_parameters(self, *, only_if_all: bool) -> None:
        """Report parameters that got no gradient in any step. One step is too few if a later layer starts at zero."""
        optimized = {id(p) for p in parameters_of(self.trial.phase.optimizer) if p.requires_grad}
        idle = [name for name, parameter in self._idle.items() if id(parameter) in optimized and parameter.numel()]
        if not idle or not self.movements or (only_if_all and len(idle) < len(optimized)):
            return
        if unused := self._never_reached([name for name in idle if name not in self._connected]):
            cause = f"no gradient reaches {some(unused)}. Look for a layer that is never called, or for detach, "
            cause += "no_grad or NumPy after it. If it is meant to rest, freeze it with requires_grad_(False)."
        # A bias may rightly have a zero gradient: it cancels where scores are compared or normalised.
        elif flat := [name for name in idle if name in self._connected and (only_if_all or self._idle[name].ndim > 1)]:
            cause = f"the gradient of {some(flat)} is always zero. Look for weights that all start at zero, "
            cause += "inputs that are zero, dead ReLUs, or a step such as round or sign."
        else:
            return
        self.found(Finding("no-gradient", cause))

    def _never_reached(self, names: list[str]) -> list[str]:
        """Return those of the parameters that no further batch uses either. Some heads and experts are rarely used."""
        inspector = StepInspector(self.trial.state, lambda _: None, intrude=True)
        deadline = time.perf_counter() + self.seconds / 6
        for item in self.train.batches() if names else ():
            for _ in self.trial.forward_passes(item, inspector=inspector):
                pass
            names = [name for name in names if id(self._idle[name]) not in inspector.reached]
            if not names or time.perf_counter() > deadline:
                break
        return names

    def _failed(self, rung: str, message: str, code: str = "cannot-overfit") -> Rung:
        self.found(Finding(code, message))
        return Rung(rung, "fail", f"see {code}")


def skipped(*names: str) -> list[Rung]:
    return [Rung(name, "skipped", "") for name in names]


def _has_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(each.detach().cpu().abs().double()).item() for each in tensors))
