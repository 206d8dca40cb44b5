"""`check`: finds the mistakes that would keep a job from learning, before it is trained."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import torch

from treadle.core.errors import ConfigError, real_number
from treadle.diagnose.data_checks import data_findings
from treadle.diagnose.learning_checks import BATCH, STEP, SUBSET, LearningChecks, Movement, Rung, skipped
from treadle.diagnose.report import Report, entry, show
from treadle.diagnose.samples import Sample
from treadle.diagnose.step_checks import CannotStep, check_forward_passes, count_findings
from treadle.diagnose.trial import Trial, trial_of
from treadle.training.job import Job
from treadle.training.mistakes.finding import Finding
from treadle.training.mistakes.loaders import loader_findings
from treadle.training.mistakes.masks import is_split_by_masks
from treadle.training.mistakes.rates import rate_findings, short_schedule
from treadle.training.step.forward import LossForward

CODES = (  # causes before their effects
    *("nonfinite-input", "label-range", "shape-broadcast", "softmax-twice", "input-scale", "batch-of-one"),
    *("params-not-optimized", "no-gradient", "weights-unchanged", "cannot-overfit", "lr-collapses", "schedule-length"),
    "uncounted-padding",
    *("identifier", "date-column", "summary-row", "two-spellings", "decimal-mark"),
    *("sorted-labels", "unshuffled", "leak", "valid-random", "valid-shuffled", "random-in-eval"),
)
_MIN_SCHEDULE_SHARE = 0.75  # a run that covers less of its schedule is reported


@dataclass(frozen=True)
class Checked(Report):
    """The verdict on each rung, what the first step did to each parameter group, and the likely mistakes."""

    rungs: list[Rung]
    groups: list[Movement]
    findings: list[Finding]

    def __str__(self) -> str:
        lines = [entry(f"{r.verdict:<9}", f"{r.name}: {r.detail}." if r.detail else f"{r.name}.") for r in self.rungs]
        for finding in self.findings:
            lines += ["", f"[{finding.code}]", entry("  ", finding.message)]
        count = len(self.findings)
        return "\n".join([*lines, "", "1 finding." if count == 1 else f"{count or 'No'} findings."])


def check(job: Job, *, ignore: Collection[str] = (), seconds: float = 30, quiet: bool = False) -> Checked:
    """Look for the mistakes that keep a job from learning, or its scores from being true.

    Args:
        ignore: The codes of findings to leave out.
        seconds: About the longest that the trial steps may take. A slow model needs more for a clear verdict.
        quiet: Whether to leave the report unprinted.
    """
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - set(CODES):
        raise ConfigError(f"ignore has {min(unknown)!r}, which is no finding's code. They are: {', '.join(CODES)}.")
    seconds = real_number("seconds", seconds, "a number above 0", least=1e-9)
    rungs: list[Rung] = []
    groups: list[Movement] = []
    with trial_of(job, "check") as trial, torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using a target size")  # reported as shape-broadcast instead
        if trial.state.accumulate > 1:
            warnings.filterwarnings("ignore", r"\[uncounted-padding\]")  # reported as a finding instead
        config, evaluation = trial.config, trial.forward(evaluating=True)
        train, *valids = (Sample(source, seconds / 15) for source in (config.train, *config.valid.values()))
        findings = list(loader_findings(config.train, config.valid.values(), trial.model))
        for _ in trial.phases():
            findings += _schedule_findings(trial)
        has_targets = isinstance(evaluation, LossForward) and evaluation.loss.is_known
        findings += data_findings(train, valids, has_targets=has_targets)
        if any(finding.code == "leak" for finding in findings):
            batch, _ = next(train.batches())
            if is_split_by_masks(train.data, batch, trial.model, trial.forward(), evaluation):
                findings = [finding for finding in findings if finding.code != "leak"]
        for phase in trial.phases():
            try:
                check_forward_passes(trial, train, valids, findings.append)
                findings += count_findings(trial, train)
                checks = LearningChecks(trial, train, findings.append, seconds / len(trial.state.phases))
                results = checks.run()
                groups += checks.movements
            except CannotStep:
                results = skipped(STEP, BATCH, SUBSET)
            rungs += [replace(rung, name=f"{rung.name} in {phase.name}") if phase.name else rung for rung in results]
    first_by_code = {finding.code: finding for finding in reversed(findings)}
    listed = [first_by_code[code] for code in CODES if code in first_by_code and code not in ignored]
    return show(Checked(rungs, groups, listed), quiet)


def _schedule_findings(trial: Trial) -> Iterator[Finding]:
    """Check the scheduler as `fit` does, and also for a run that ends too early, which `fit` lets pass as a test."""
    phase, schedule = trial.phase, trial.phase.schedule
    if schedule is None or not trial.has_budget:
        return
    yield from rate_findings(phase, trial.length)
    needed, length = trial.length.left(phase.every).get(schedule.unit), schedule.length()
    if message := short_schedule(phase, trial.length, schedule.done()):
        yield Finding("schedule-length", message)
    elif needed and length and needed + schedule.done() < _MIN_SCHEDULE_SHARE * length:
        yield Finding(
            "schedule-length",
            f"scheduler: the {type(schedule.scheduler).__name__} lasts {length:,} {schedule.unit}s and the run "
            f"{needed:,}, so the rate never comes down. Give it the run's length; a step takes accumulate batches, "
            "and per_epoch counts epochs.",
        )
