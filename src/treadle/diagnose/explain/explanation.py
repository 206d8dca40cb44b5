"""`explain`, and what it returns."""

import os
from dataclasses import dataclass, field
from typing import Any

from treadle.core.errors import ConfigError, note, whole_number
from treadle.diagnose.explain.causes import Cause, Examination, Finding
from treadle.diagnose.explain.recorded import RecordedRun
from treadle.diagnose.explain.replay import Differs, Replay, training_undone
from treadle.diagnose.explain.verdict import paragraphs_of, way_round
from treadle.diagnose.explain.watch import Watch
from treadle.diagnose.report import Report
from treadle.diagnose.trial import check_job
from treadle.runs.fork import Fork
from treadle.training.job import Job
from treadle.training.trainer import engine_of

# These can spoil the weights at a sound rate. If one wrong label does, the rate is too high.
_BY_THE_DATA = (Cause.EXTREME_INPUT, Cause.EXTREME_TARGET, Cause.BAD_BATCH)
# The others rest on a comparison with an earlier step, which the first step after a checkpoint lacks.
_SELF_EVIDENT = (None, Cause.NON_FINITE_INPUT, Cause.NON_FINITE_TARGET, Cause.NON_FINITE_GRADIENT)


@dataclass(frozen=True)
class Explanation(Report):
    """Why a step went wrong. It prints as its verdict.

    Attributes:
        step: The step at fault, which is before the one asked for if the trouble began there. None if there is none.
        reproduced: Whether the replay went as the run did. If not, nothing is blamed.
        cause: Its kind, such as "extreme input". None for an ordinary step.
        examples: The culprits' indices in the training loader's dataset, worst first.
        layer: The first module whose output or gradient is not finite.
        fork: Where to go on from.
    """

    step: int | None
    reproduced: bool
    verdict: str
    cause: str | None = None
    examples: list[Any] = field(default_factory=list)
    layer: str | None = None
    fork: Fork | None = None

    def __str__(self) -> str:
        return self.verdict

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"examples": list(map(_as_json, self.examples))}


def explain(job: Job, run_dir: str | os.PathLike[str], step: int | None = None) -> Explanation:
    """Replay a run to a NaN or a spike, and find its cause. The run is only read, and the job is left as it was.

    Args:
        job: Freshly built, as it was for the run.
        step: By default the step that failed, or else the worst spike.
    """
    check_job(job, "explain")
    recorded = RecordedRun(run_dir)
    step = recorded.worst_step() if step is None else whole_number("step", step)
    if step is None:
        verdict = f"{recorded.name} has no NaN and no spike on record. To look at a step anyway, give its number."
        return Explanation(None, False, verdict)
    if recorded.last_step is not None and step > recorded.last_step and step not in recorded.spikes:
        raise ConfigError(f"{recorded.name} ended at step {recorded.last_step}, so it has no step {step}.")
    if step <= recorded.began:
        raise ConfigError(
            f"{recorded.name} was forked from {recorded.parent['run_dir']} at step {recorded.began}, so step {step} is "
            "that run's. Explain it there."
        )
    try:
        explanation, earlier = _explained(job, recorded, step, before=step)
    except Differs as difference:
        return Explanation(step, False, _not_reproduced(step, str(difference)))
    if earlier is not None and (earlier > recorded.began or not recorded.began):
        try:
            explanation, _ = _explained(job, recorded, step, before=earlier)
        except (Differs, ConfigError):  # the settings were changed in between, or the job is not fresh
            return explanation
    return explanation


def _explained(job: Job, recorded: RecordedRun, step: int, before: int) -> tuple[Explanation, int | None]:
    """Replay from a checkpoint before `before`. If that was too late to tell, also returns a step to start before."""
    checkpoint = recorded.checkpoint_before(before)
    if checkpoint is None and engine_of(job.trainer).has_trained:
        raise ConfigError("explain has to replay from step 0, and this job has trained already. Build it afresh.")
    replay = Replay(job, recorded, step, checkpoint)
    del checkpoint
    note(f"Replaying {recorded.name} from step {replay.start} to step {step}.")
    with training_undone(job):
        replay.run()
        finding = _finding_of(replay.watch, recorded)
        fork = _fork_round(finding, replay, recorded)
        paragraphs = [*paragraphs_of(finding, step), *(() if fork is None else way_round(finding, fork))]
        examples = [] if finding.batches is None else list(map(finding.batches.key_of, finding.culprits))
    cause = None if finding.cause is None else finding.cause.value
    at_fault = step if finding.blames_weights else finding.scene.step
    explanation = Explanation(at_fault, True, "\n".join(paragraphs), cause, examples, finding.origin.layer, fork)
    lacks_comparison = not finding.scene.calm and finding.cause not in _SELF_EVIDENT
    if replay.was_unsettled and (finding.blames_weights or lacks_comparison):
        return explanation, replay.spike_began - 1
    return explanation, replay.start if lacks_comparison and replay.start else None


def _finding_of(watch: Watch, recorded: RecordedRun) -> Finding:
    """Examine the step. If its weights were spoilt already, go back to the step that may have spoilt them."""
    scene = watch.scene or watch.first_non_finite
    if scene is None:
        raise Differs("it did not reach that step")
    finding = Examination(scene, is_marked=scene.step in recorded.spikes).finding()
    if finding.blames_weights and watch.first_non_finite is not None:
        finding = Examination(watch.first_non_finite).finding()
    if finding.blames_weights and watch.first_odd is not None:
        earlier = Examination(watch.first_odd).finding()
        if earlier.cause in _BY_THE_DATA:
            return earlier
    if finding.cause is None and scene.step == recorded.failed_step:
        return Finding(scene, Cause.NON_FINITE_UPDATE)
    return finding


def _fork_round(finding: Finding, replay: Replay, recorded: RecordedRun) -> Fork | None:
    if finding.cause is None or (finding.cause is Cause.FP16_OVERFLOW and finding.scene.step != recorded.failed_step):
        return None
    if finding.blames_weights:
        start = recorded.saved_before(max(replay.watch.last_sound, recorded.began + 1))
    else:
        start = max(recorded.saved_before(finding.scene.step), replay.start)
    skipped = finding.scene.batches_read - replay.watch.batches_read[start] if finding.culprits else 0
    if not start:  # a fork from step 0 begins at the first batch, even if its parent had skipped some
        skipped += recorded.parent.get("skip_batches", 0)
    return Fork(recorded.name, start, skip_batches=skipped)


def _not_reproduced(step: int, difference: str) -> str:
    return (
        f"The replay to step {step} differs from the run, so nothing is blamed: {difference.rstrip('.')}.\n"
        "Build the job as it was for the run, with the same seed, settings and data. If it is the same, "
        "treadle verify tells whether it repeats exactly, and what keeps it from that."
    )


def _as_json(key: Any) -> Any:
    if isinstance(key, list | tuple):
        return list(map(_as_json, key))
    return key if isinstance(key, int | str) else str(key)
