"""Training a job again from a checkpoint, without a directory, and checking that it goes as the run did."""

import contextlib
import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from treadle.core.errors import NonFiniteError, ResumeError, TreadleWarning
from treadle.core.seeds import declared_seed
from treadle.data.protocol import length_of
from treadle.data.sources.windows import Window
from treadle.diagnose.explain.readings import Reading, reading_of
from treadle.diagnose.explain.recorded import RecordedRun
from treadle.diagnose.explain.scene import Seen, copy_of
from treadle.diagnose.explain.watch import Watch
from treadle.diagnose.trial import job_kept
from treadle.runs.experiment import changes_between
from treadle.training.checkpointing.resume import resume
from treadle.training.checkpointing.run_state import RunState
from treadle.training.checkpointing.signature import signature_of
from treadle.training.job import Job
from treadle.training.step.nonfinite import loss_error
from treadle.training.step.phases import PhaseState
from treadle.training.step.result import BatchMetrics, Means, Skip, StepResult
from treadle.training.step.train_step import GradientStep
from treadle.training.trainer import engine_of

# A replay need not have these as the run had. If they matter, its losses differ.
_UNCOMPARED = ("config.", "valid", "best")
_MOST_LISTED = 3


class Differs(Exception):
    """The replay is not the run. Its text says how."""


class _Confirmed(Exception):
    """The replay has passed the step, and matched what the run recorded of it."""


class Replay:
    """One replay to the step `target`. It is a callback, and the engine also lets it load the run and wrap the step.

    Attributes:
        start: The step that it starts from.
        was_unsettled: Whether the run had just had a spike there.
    """

    watch: Watch

    def __init__(self, job: Job, recorded: RecordedRun, target: int, checkpoint: dict[str, Any] | None) -> None:
        self._job, self._recorded, self._target, self._checkpoint = job, recorded, target, checkpoint
        self.start: int = 0 if checkpoint is None else checkpoint["position"]["step"]
        self.was_unsettled = False
        nearest = checkpoint or recorded.any_checkpoint()
        self._experiment: dict[str, Any] | None = nearest and nearest["experiment"]
        self._lines = {}
        self._end = recorded.failed_step or target  # where the run first recorded what depends on the target
        for line in recorded.lines(after=self.start):
            self._lines[line["step"]] = line
            if line["step"] >= target:
                self._end = line["step"]
                break
        self._lines_to_pass = 0

    def run(self) -> None:
        """Raises `Differs` unless the replay goes as the run did."""
        engine = engine_of(self._job.trainer)
        window_size = engine.state.accumulate * self._recorded.record.get("ranks", 1)
        try:
            with (
                engine.replaying(self, (self._experiment or {}).get("accumulate", window_size)),
                warnings.catch_warnings(action="ignore", category=TreadleWarning),
            ):
                self._job.fit(**self._options())
        except _Confirmed:
            return
        except NonFiniteError as error:
            is_unrecorded = self._recorded.last_step is None and error.step == self._target
            if error.step == self._recorded.failed_step or is_unrecorded:
                return
            raise Differs(f"it met a NaN or an infinity at step {error.step}, where the run did not") from None
        raise Differs(f"it ended at step {self._run.position.step}")

    def begin(self, run: RunState) -> None:
        self._run = run
        signature = _compared(signature_of(run))
        self._refuse_other_experiment(signature)
        if self._checkpoint is not None:
            self._load(self._checkpoint, signature)
            self._checkpoint = None
        self._means = Means(run.meter.line.means.sums)
        self._tolerance = self._recorded.tolerance(run.state.device)
        self.was_unsettled = run.meter.spikes.is_unsettled(self.start + 1)
        self.spike_began = run.meter.spikes.began
        self.watch = Watch(run, self._target)

    def wrap(self, step: GradientStep) -> GradientStep:
        return _WatchedStep(step, self._run, self.watch, lambda result: self._means.add(result.metrics))

    def on_step(self, trainer: object, record: Mapping[str, Any]) -> None:
        step = record["step"]
        if step in self._lines:
            self._compare_with(self._lines[step])
        if step == self._recorded.failed_step:
            self._run.guard.check_weights(step)
            raise Differs(f"step {step}, at which the run failed, went well")
        if step == self._end or (step == self._target and self._has_same_spike()):
            raise _Confirmed

    def _load(self, checkpoint: dict[str, Any], signature: dict[str, Any]) -> None:
        unbounded = {"epochs": None, "steps": None}  # so that the replay does not count as extending the run
        checkpoint |= {"experiment": _compared(checkpoint["experiment"]), "budget": unbounded}
        try:
            resume(self._run, signature, checkpoint)
        except ResumeError as error:
            raise Differs(f"the job cannot take up the checkpoint of step {self.start}: {error}") from None

    def _options(self) -> dict[str, Any]:
        """Those of `fit` that make it train as far as is needed, and read and write no run."""
        job = self._job
        options: dict[str, Any] = dict.fromkeys(["run_dir", "start_from", "time_limit", "keep_every"])
        options["accept_changes"] = [each["name"] for each in self._accepted_changes()]
        if limit := (self._experiment or {}).get("valid.validate_batches"):  # which may have been a flag
            options["validate_batches"] = limit
        if job.valid and length_of(job.train) is None and job.options.get("validate_every") is None:
            return options | {"steps": None, "epochs": job.options.get("epochs") or self._end}
        return options | {"steps": self._end, "epochs": None}

    def _accepted_changes(self) -> list[dict[str, Any]]:
        """Those with which the run went on from this very checkpoint."""
        return [each for each in self._recorded.record.get("changes") or [] if each["step"] == self.start]

    def _refuse_other_experiment(self, signature: dict[str, Any]) -> None:
        then = self._experiment or {"seed": self._recorded.record.get("seed")}
        then = _compared(then | {each["name"]: each["new"] for each in self._accepted_changes()})
        now = signature if self._experiment else {name: signature[name] for name in then.keys() & signature}
        if changes := changes_between(then, now):
            listed = "; ".join(f"{name} was {old}, and is now {new}" for name, old, new in changes[:_MOST_LISTED])
            raise Differs(f"the job is not the one that the run had after step {self.start}: {listed}")

    def _compare_with(self, line: Mapping[str, Any]) -> None:
        means, self._means = self._means.values(), Means()
        if line.get("skipped", 0) > self._run.position.skipped and self._run.state.precision == "fp16":
            self._lines_to_pass = 2  # an overflow ended the epoch, so its loss is in this line, and here in the next
        if self._lines_to_pass:
            self._lines_to_pass -= 1
            return
        for phase in self._run.state.phases:
            name = f"{phase.name}_loss" if phase.name else "loss"
            logged, loss = line.get(f"train_{name}"), means.get(name)
            if logged is not None and loss is not None and not self._is_close(loss, logged):
                raise Differs(f"its mean loss up to step {line['step']} is {loss:.6g}, and the run's was {logged:.6g}")

    def _has_same_spike(self) -> bool:
        """Whether the step's loss is as many times the usual as the log says, which spares the steps up to its line."""
        size, scene = self._recorded.spikes.get(self._target), self.watch.scene
        if size is None or scene is None:
            return False
        self._run.meter.flush()
        return self._is_close(self._run.meter.spikes.take_columns().get("spike_size", math.nan), size)

    def _is_close(self, value: float, recorded: float) -> bool:
        return math.isclose(value, recorded, rel_tol=self._tolerance, abs_tol=self._tolerance * 1e-4)


def _compared(signature: Mapping[str, Any]) -> dict[str, Any]:
    """A job that declares no seed takes the checkpoint's, as in a resume."""
    ignored = (*_UNCOMPARED, "seed") if declared_seed() is None else _UNCOMPARED
    return {name: value for name, value in signature.items() if not name.startswith(ignored)}


class _WatchedStep:
    """Shows a `Watch` each step, before its update."""

    def __init__(
        self, step: GradientStep, run: RunState, watch: Watch, on_result: Callable[[StepResult], None]
    ) -> None:
        self._step, self._run, self._watch, self._on_result = step, run, watch, on_result
        self.phase: PhaseState = step.phase
        self.optimizer, self.reducer = step.optimizer, step.reducer

    def __call__(self, window: Window) -> StepResult:
        return self.apply_gradients(self.compute_gradients(window))

    def compute_gradients(self, window: Window) -> StepResult:
        loaded, undo = copy_of(window), self._run.state.undo_for(())
        try:
            result = self._step.compute_gradients(window)
        except NonFiniteError:
            self._watch.see(self.phase, Seen(loaded, Reading(math.nan, math.nan)), undo)
            raise
        reading = reading_of(result.metrics, self.phase, self._run.guard)
        if result.skip is Skip.ZERO_COUNT:
            self._watch.move_to(loaded)
        else:
            self._watch.see(self.phase, Seen(loaded, reading), undo)
        if not (math.isfinite(reading.loss) or self._run.state.skips_nonfinite):
            raise loss_error(result.metrics)  # on an accelerator, the step itself has not read the loss
        return result

    def recompute_gradients(self, window: Window) -> list[BatchMetrics]:
        return self._step.recompute_gradients(window)

    def apply_gradients(self, result: StepResult, closure: Callable[[], Tensor] | None = None) -> StepResult:
        result = self._step.apply_gradients(result, closure)
        self._on_result(result)
        return result


@contextlib.contextmanager
def training_undone(job: Job) -> Iterator[None]:
    """A context after which the job's optimizers, schedulers and callbacks are as they were, so it can still train."""
    engine = engine_of(job.trainer)
    state = engine.state
    holders: list[Any] = [state.micro_batch, engine.callbacks, *state.saved_steps.values()]
    saved = [copy.deepcopy(holder.state_dict()) for holder in holders]
    updates = [copy.deepcopy(phase.state_dict(state.parameters())) for phase in state.phases]
    try:
        with job_kept(job):
            yield
    finally:
        for phase, update in zip(state.phases, updates, strict=True):
            del phase.optimizer.param_groups[len(update["groups"]) :]
            phase.load_state_dict(update, state.parameters(), keep_dtypes=True)
        for holder, before in zip(holders, saved, strict=True):
            holder.load_state_dict(before)
        if state.average is not None:
            state.average.reset()
