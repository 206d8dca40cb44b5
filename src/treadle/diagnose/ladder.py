"""The debugging order: one step moves the weights, one batch can be overfitted, a small subset learns."""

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
from treadle.diagnose.trial import Trial, set_rates
from treadle.training.mistakes.finding import Finding, some
from treadle.training.mistakes.inspector import StepInspector
from treadle.training.step.optimizers import parameters_of
from treadle.training.step.train_step import TrainStep

Verdict = Literal["pass", "fail", "unclear", "skipped"]

STEP, BATCH, SUBSET = "One step moves the weights", "One batch can be overfitted", "A small subset learns"

_STEPS, _ENOUGH_STEPS, _WARM_UP = 200, 50, 20  # in a descent: the most, the fewest to fail by, and those to its rate
_STILL = 1e-8  # of the weights' norm: float32 hardly resolves less
_FEW, _SUBSET_BATCHES = 8, 8
_LEAP = 30  # times the first loss, which the mean of a pass has no cause to reach
_PROBE_RATES = (1e-2, 1e-3, 1e-4)


@dataclass(frozen=True)
class Rung:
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
class Descent:
    """The losses of steps on the same batches. `apart` is how much worse the last predictions fit other examples."""

    losses: list[float]
    apart: float | None = None

    @property
    def fall(self) -> float:
        first, least = self.losses[0], min(self.losses)
        return 1.0 if first == 0 else (first - least) / abs(first)

    @property
    def is_blind(self) -> bool:
        return self.apart is not None and self.apart < 0.01

    @property
    def is_wild(self) -> bool:
        first, last = self.losses[0], statistics.median(self.losses[-5:])
        has_leapt = max(self.losses) > first + abs(first)
        is_lost = last > first or self.is_blind or (max(self.losses) > first + 9 * abs(first) and self.fall < 0.5)
        return not math.isfinite(sum(self.losses)) or (has_leapt and is_lost)

    def fits(self, fall: float) -> bool:
        """A loss may have a floor, and a trained model may start on it."""
        is_sharp = self.apart is not None and self.apart > 1
        return math.isfinite(sum(self.losses)) and not self.is_blind and (self.fall >= fall or is_sharp)

    def __str__(self) -> str:
        last = min(self.losses) if self.fits(0.05) and not self.is_wild else self.losses[-1]
        return f"the loss goes from {self.losses[0]:.3g} to {last:.3g} in {len(self.losses)} steps"


class Ladder:
    """Climbs the rungs in order, each from the job's own weights, in about `seconds` at most."""

    def __init__(self, trial: Trial, train: Sample, found: Callable[[Finding], None], seconds: float) -> None:
        self.trial, self.train, self.found, self.seconds = trial, train, found, seconds
        self.movements: list[Movement] = []
        self._first_rates, self._rates = trial.rates()
        batches = list(itertools.islice(filter(self._counts, itertools.islice(train.batches(), 100)), _SUBSET_BATCHES))
        self._batches = [item for item in batches if item[1] > 1] or batches
        self._idle = {name: p for name, p in trial.state.parameters().items() if p.requires_grad}
        self._connected: set[str] = set()

    def climb(self) -> list[Rung]:
        if not self._batches:
            self.found(Finding("no-gradient", "every batch has a count of 0. Check the mask or ignore_index."))
            return skipped(STEP, BATCH, SUBSET)
        rungs = [self._one_step()]
        if not any(movement.change > _STILL * movement.before for movement in self.movements):
            self._look_at_gradients(only_if_all=True)
            return rungs + skipped(BATCH, SUBSET)
        rungs.append(self._one_batch())
        rungs += skipped(SUBSET) if rungs[-1].verdict == "fail" else [self._subset()]
        self._look_at_gradients(only_if_all=False)
        return rungs

    def _one_step(self) -> Rung:
        self.trial.reset()
        update = self.trial.train_step()
        set_rates(update.optimizer, self._rates)
        groups = [group["params"] for group in update.optimizer.param_groups]
        if any(map(nn.parameter.is_lazy, parameters_of(update.optimizer))):
            self.trial.run_forward(self._batches[0])
        before = [[p.detach().to("cpu", copy=True) for p in group] for group in groups]
        loss = self._step(update, self._batches[:1], 0)
        if not math.isfinite(loss) or not all(p.isfinite().all() for p in parameters_of(update.optimizer)):
            what = "gradients are" if math.isfinite(loss) else "loss is"
            return self._failed(
                STEP,
                "cannot-overfit",
                f"the first {what} not finite, though the batch is. Look for a log, root or division at zero.",
            )
        stuck = []
        for number, (rate, old, new) in enumerate(zip(self._rates, before, groups, strict=True)):
            changes = [p.detach().cpu() - was for p, was in zip(new, old, strict=True)]
            self.movements.append(moved := Movement(rate, _norm(old), _norm(new), _norm(changes)))
            if moved.change <= _STILL * moved.before and any(_has_gradient(p) for p in new):
                stuck.append(f"group {number} (lr {rate:g})")
        if stuck:
            return self._failed(
                STEP,
                "weights-unchanged",
                f"a step leaves the weights of {' and '.join(stuck)} as they were, though they have gradients. Raise "
                "the learning rate, keep weights in float32, and freeze what should not train with requires_grad_.",
            )
        norms = [f"{each.before:.6g} to {each.after:.6g}, a change of {each.change:.2g}" for each in self.movements]
        if not any(each.change for each in self.movements):
            return Rung(STEP, "fail", "nothing has a gradient")
        return Rung(STEP, "pass", "; ".join(f"group {k}: norm {text}" for k, text in enumerate(norms)))

    def _one_batch(self) -> Rung:
        """With the job's own optimizer. If that is not plain, Adam on a few examples tells the model from it."""
        own = self._descend(None, self._batches[0], 0.75, self.seconds / 4)
        if own.fits(0.5) and not own.is_wild:
            return Rung(BATCH, "pass", str(own))
        few, probes = self._few(), list[Descent]()
        for rate in _PROBE_RATES:
            probes.append(self._descend(rate, few, 0.5, self.seconds / 6))
            if probes[-1].fits(0.05):
                return self._judge_optimizer(own, f"Adam at {rate:g} fits {few[1]} examples")
        if any(len(each.losses) < _ENOUGH_STEPS and math.isfinite(each.losses[-1]) for each in probes):
            return Rung(BATCH, "unclear", f"{own}, which is too few to judge by. Give check more seconds")
        symptom = "its predictions do not depend on the example" if probes[0].is_blind else "the loss hardly falls"
        return self._failed(
            BATCH,
            "cannot-overfit",
            f"on one batch {own}, and at no learning rate can the model fit {few[1]} examples: {symptom}. Look for "
            "inputs that are constant or unused, an activation after the last layer, or a loss of the wrong sign.",
        )

    def _judge_optimizer(self, own: Descent, probe: str) -> Rung:
        steps = max((self.trial.length.left(self.trial.phase.every)["step"] or 0) if self.trial.has_budget else 0, 1000)
        is_still = len(own.losses) >= _ENOUGH_STEPS and own.fall / len(own.losses) * steps < 0.01
        if own.is_wild or (is_still and not own.fits(1)):
            direction = "high. Lower" if own.is_wild else "low. Raise"
            cause = f"{probe}, so the learning rate of {max(self._rates):g} is likely too {direction} it"
            return self._failed(
                BATCH, "cannot-overfit", f"on one batch {own}. {cause}; `treadle find-lr` suggests one."
            )
        return Rung(BATCH, "pass", f"{own}, and {probe}")

    def _subset(self) -> Rung:
        """As training would go: with dropout, and with batches in turn."""
        self.trial.reset()
        update, size = self.trial.train_step(), min(self.trial.state.accumulate, len(self._batches))
        windows = [self._batches[first : first + size] for first in range(0, len(self._batches), size)]
        losses, means, deadline = list[float](), list[float](), time.perf_counter() + self.seconds / 4
        while len(means) < 2 or (len(means) * len(windows) < _STEPS and time.perf_counter() < deadline):
            steps = enumerate(windows, len(means) * len(windows))
            losses += [self._warmed_step(update, window, step, step) for step, window in steps]
            means.append(sum(losses[-len(windows) :]) / len(windows))
            if not means[-1] > (start := min(means[0], losses[0])) - abs(start) / 5:
                break
        examples = sum(count for _, count in self._batches)
        detail = f"on {examples} examples the loss goes from {means[0]:.3g} to {means[-1]:.3g} in {len(means)} passes"
        if not all(mean < losses[0] + _LEAP * max(abs(losses[0]), 1) for mean in means):
            detail = f"on {examples} examples the loss leaps from {losses[0]:.3g} to {np.max(means):.3g}"
            return self._failed(SUBSET, "cannot-overfit", f"{detail}. Lower the learning rate, or set clip_norm.")
        if means[-1] < means[0] - 0.02 * abs(means[0]):
            return Rung(SUBSET, "pass", detail)
        causes = "a low learning rate, strong regularisation, noisy labels, or inputs and targets that do not match"
        return Rung(SUBSET, "unclear", f"{detail}. That points to {causes}")

    def _descend(self, adam_rate: float | None, item: Counted, enough: float, seconds: float) -> Descent:
        """Steps on one batch, with dropout off and the same draws each time."""
        trial, descent = self.trial, Descent([])
        trial.reset()
        for part in trial.model.modules():
            if isinstance(part, torch_compat.DropoutBase):
                part.eval()
        parameters = parameters_of(trial.phase.optimizer)
        is_sparse = bool(sparse_parts(trial.model))
        probe = torch.optim.Adagrad if is_sparse else torch.optim.Adam  # which takes no sparse gradients
        update = trial.train_step(
            None if adam_rate is None else probe(parameters, adam_rate * (10 if is_sparse else 1))
        )
        deadline = time.perf_counter() + seconds
        for step in range(_STEPS):
            loss = self._warmed_step(update, [item], step, 0) if adam_rate is None else self._step(update, [item], 0)
            descent.losses.append(loss)
            if not math.isfinite(loss):
                return descent
            if step % 5 == 4 and descent.fall >= enough:
                descent.apart = self._apart(item)
                if descent.fits(enough):
                    return descent
            if step and time.perf_counter() > deadline:
                break
        descent.apart = self._apart(item)
        return descent

    def _apart(self, item: Counted) -> float | None:
        """A model that ignores its input lowers the loss too, by learning the mean. Then this is 0."""
        inspector = StepInspector(self.trial.state, lambda _: None, intrude=True)
        reseed(self.trial.seed, RngStream.STEP, 0, 0)
        whole = self.trial.run_forward(item, inspector=inspector)[0].loss  # with gradients, which the step may take
        with torch.no_grad():
            for function, preds, targets, options in inspector.calls:
                if not (preds.ndim and targets.ndim and len(preds) == len(targets)) or (targets == targets[:1]).all():
                    continue
                with self.trial.forward().autocast():
                    own, *others = (function(preds.roll(k, 0), targets, **options).mean().item() for k in range(4))
                if whole is not None and math.isclose(abs(own), abs(whole.item()), rel_tol=0.05):  # it is all the loss
                    return float(max(others) - own) / max(abs(own), 1e-12)
        return None

    def _few(self) -> Counted:
        """So few examples that even a linear model can fit them."""
        batch, count = self._batches[0]
        if count > _FEW and has_rows(batch, count):
            few = map_tensors(lambda tensor: tensor[:_FEW], batch), _FEW
        else:
            few = next(self.train.batches(size=min(count, _FEW)))
        try:
            return few if self._counts(few) else self._batches[0]
        except (RuntimeError, ValueError, IndexError):  # the step counts on its batch size
            return self._batches[0]

    def _counts(self, item: Counted) -> bool:
        return self.trial.run_forward(item)[1] > 0

    def _warmed_step(self, update: TrainStep, window: Sequence[Counted], step: int, draw: int) -> float:
        """At the schedule's peak, after a short warm-up if it has one."""
        share = min((step + 1) / _WARM_UP, 1)
        set_rates(update.optimizer, [a + share * (b - a) for a, b in zip(self._first_rates, self._rates, strict=True)])
        return self._step(update, window, draw)

    def _step(self, update: TrainStep, window: Sequence[Counted], draw: int) -> float:
        loss = self.trial.loss_of_step(update, window, draw)
        self._connected |= {name for name, parameter in self._idle.items() if parameter.grad is not None}
        self._idle = {name: parameter for name, parameter in self._idle.items() if not _has_gradient(parameter)}
        return loss

    def _look_at_gradients(self, *, only_if_all: bool) -> None:
        """Over all the steps, as a layer behind one that starts at zero has no gradient at first."""
        optimized = {id(p) for p in parameters_of(self.trial.phase.optimizer) if p.requires_grad}
        idle = [name for name, parameter in self._idle.items() if id(parameter) in optimized and parameter.numel()]
        if not idle or not self.movements or (only_if_all and len(idle) < len(optimized)):
            return
        if unused := self._never_reached([name for name in idle if name not in self._connected]):
            cause = f"no gradient reaches {some(unused)}. Look for a layer that is never called, or for detach, "
            cause += "no_grad or NumPy after it. If it is meant to rest, freeze it with requires_grad_(False)."
        # A bias cancels where scores are compared with each other, or normalised.
        elif flat := [name for name in idle if name in self._connected and (only_if_all or self._idle[name].ndim > 1)]:
            cause = f"the gradient of {some(flat)} is always zero. Look for weights that all start at zero, "
            cause += "inputs that are zero, dead ReLUs, or a step such as round or sign."
        else:
            return
        self.found(Finding("no-gradient", cause))

    def _never_reached(self, names: list[str]) -> list[str]:
        """Some heads and experts serve few examples, so more batches are tried for them."""
        inspector = StepInspector(self.trial.state, lambda _: None, intrude=True)
        deadline = time.perf_counter() + self.seconds / 6
        for item in self.train.batches() if names else ():
            self.trial.run_forward(item, inspector=inspector)
            names = [name for name in names if id(self._idle[name]) not in inspector.reached]
            if not names or time.perf_counter() > deadline:
                break
        return names

    def _failed(self, rung: str, code: str, message: str) -> Rung:
        self.found(Finding(code, message))
        return Rung(rung, "fail", f"see {code}")


def skipped(*names: str) -> list[Rung]:
    return [Rung(name, "skipped", "") for name in names]


def _has_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    return gradient is not None and bool((gradient.coalesce().values() if gradient.is_sparse else gradient).any())


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(each.detach().cpu().abs().double()).item() for each in tensors))
