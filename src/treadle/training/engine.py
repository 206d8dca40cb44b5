"""What a Trainer holds from one call to the next. `check`, `profile` and `verify` work on this too."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import torch

from treadle.core.errors import ConfigError, notes_to
from treadle.core.modules import warn_of_eval_mode_parts, without_ddp
from treadle.core.ranks import ranks
from treadle.core.seeds import declared_seed, preserved_generators
from treadle.data.encoding import Encoding, check_agreement
from treadle.data.fetching.fetcher import Counted
from treadle.data.sources.factory import source_for
from treadle.data.sources.shard import shard_source
from treadle.distributed.communicator import Communicator, SingleProcess
from treadle.distributed.models import replicated
from treadle.runs.history import History
from treadle.runs.progress import progress_for
from treadle.runs.signals import Signals
from treadle.training.checkpointing.checkpointer import checkpointer_for
from treadle.training.checkpointing.run_state import RunState
from treadle.training.checkpointing.signature import settings_remembered
from treadle.training.config import FitConfig, check_monitor
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.fit import Fit
from treadle.training.hooks.callbacks import Callbacks
from treadle.training.mistakes.inspector import InspectFirstBatch
from treadle.training.state import TrainState
from treadle.training.step.all_reduce import AllReduce, LockstepReduce
from treadle.training.step.buckets import GradientBuckets
from treadle.training.step.closure import with_closure
from treadle.training.step.device_assert import device_asserts_explained
from treadle.training.step.forward import Forward, ForwardPass, StepFunction, forward_for
from treadle.training.step.graphs.wrapper import ReplayGraphs
from treadle.training.step.memory import with_memory_advice
from treadle.training.step.micro_step import with_micro_batches
from treadle.training.step.nonfinite import explain_offered
from treadle.training.step.phases import PhasedStep, PhaseState, no_eval_step
from treadle.training.step.reducer import GradientReducer
from treadle.training.step.result import Step
from treadle.training.step.train_step import GradientStep, TrainStep


class Replay(Protocol):
    """What `explain` gives the engine, to train again without a directory. It is a callback as well."""

    def begin(self, run: RunState) -> None:
        """Load the run's checkpoint."""

    def wrap(self, step: GradientStep) -> GradientStep: ...


class Engine:
    """Sets up each call of `fit`, `evaluate` and `predict`: the ranks, the seeds, the checkpoint and the step."""

    def __init__(
        self,
        state: TrainState,
        callbacks: Callbacks,
        eval_step: StepFunction | None,
        metrics: Mapping[str, Any] | None,
        shows_progress: bool,
    ) -> None:
        self.state, self.callbacks, self._shows_progress = state, callbacks, shows_progress
        self.callbacks_score = callbacks.listen_to("on_evaluate")
        self.communicator = Communicator(state.device) if ranks() > 1 else SingleProcess()
        forward = _forward_for_evaluation(state, eval_step)
        self.evaluator = Evaluator(list(state.modules.values()), forward, metrics, self.communicator, state.micro_batch)
        state.check_optimizers()
        self._buckets = [GradientBuckets(state.model, phase.optimizer, self.communicator) for phase in state.phases]
        self._declared_seed = declared_seed()
        self.seed = torch.initial_seed() if self._declared_seed is None else self._declared_seed
        self.history = History()
        self._runs = 0  # how many runs this Trainer has made
        self._encoding: Encoding | None = None  # of the data that it last trained on
        self._wrap_forward: Callable[[ForwardPass], ForwardPass] = lambda forward: forward
        self._replay: Replay | None = None
        self.running: Fit | None = None

    @property
    def has_trained(self) -> bool:
        return self._runs > 0

    def fit(self, train: Any, valid: Any, **options: Any) -> History:
        """`Trainer.fit`: load the run's checkpoint if it has one, and train."""
        if self.running is not None:
            raise ConfigError("fit is already running on this Trainer. Call it again once it has returned.")
        self.communicator.connect()  # first: a signal must not be deferred while a rank that it has killed is awaited
        with Signals() as signals, preserved_generators(), self._on_all_ranks():
            run = self._new_run(FitConfig(train, valid, self.communicator, self.callbacks_score, **options))
            checkpointer = checkpointer_for(run)
            progress = progress_for(self._shows_progress, self.communicator.rank)
            with (
                device_asserts_explained(self.state.device, lambda: run.position.step + 1),
                explain_offered(run.config.run_dir),
                notes_to(progress.summary),
                self._training(run),
                contextlib.closing(run.config.train),
                checkpointer.opened(progress, seed_is_declared=self._declared_seed is not None),
            ):
                if self._replay is not None:
                    self._replay.begin(run)
                self.seed, self.history, self._encoding = run.seeds.run, run.history, run.config.train.encoding
                self.running = Fit(run, self.callbacks, self.evaluator, checkpointer, progress, signals)
                self.running.train(self._train_step(run))
        return run.history

    def stop(self) -> None:
        """`Trainer.stop`. A replay goes on, since the run itself has been resumed after any stop on its way."""
        if self.running is not None and self._replay is None:
            self.running.requests.stop()

    def _new_run(self, config: FitConfig) -> RunState:
        if self._declared_seed is None and (declared_since := declared_seed()) is not None:
            self.seed = self._declared_seed = declared_since
        self.state.micro_batch.check_ranks(self.communicator)
        check_monitor(config, self.state.phases, self.evaluator)
        return RunState(self.state, config, self.callbacks, self.communicator, self.seed, stage=self._runs)

    @contextlib.contextmanager
    def reading(self, loader: Iterable[Any], *, labels: bool) -> Iterator[tuple[Iterator[Counted], int]]:
        """The context of `evaluate` and `predict`. It gives this rank's batches, and the seed for the model's draws."""
        with preserved_generators(), self._on_all_ranks(), self.state.evaluating():
            self.state.micro_batch.check_ranks(self.communicator)
            source = source_for(loader, "loader")
            check_agreement(self._encoding, source.encoding, "loader", labels=labels)
            source = shard_source(source, self.communicator)
            seed, data_seed = self.communicator.broadcast((self.seed, source.seed_or(self.seed)))
            with contextlib.closing(source.epoch(data_seed, pin=self.state.device.type == "cuda")) as batches:
                yield batches, seed

    def observe(self, observer: Any, wrap_forward: Callable[[ForwardPass], ForwardPass]) -> None:
        """Make later runs a rehearsal that `observer`, a callback, watches, with each forward pass wrapped."""
        self.callbacks, self._wrap_forward = self.callbacks.for_rehearsal(observer), wrap_forward

    @contextlib.contextmanager
    def replaying(self, replay: Replay, window_size: int) -> Iterator[None]:
        """A context in which `fit` is a quiet rehearsal, with the batches of all ranks, that the engine forgets."""
        before = dict(vars(self))
        self.observe(replay, self._wrap_forward)
        self._replay, self._shows_progress = replay, False
        self.state = copy.copy(self.state)
        self.state.accumulate = window_size
        try:
            yield
        finally:
            vars(self).update(before)

    def _train_step(self, run: RunState) -> Step:
        """A `TrainStep` for each optimizer, joined into the one step that the loop calls."""
        state = self.state
        steps = {phase: with_micro_batches(self._step_of(phase, run), state.micro_batch) for phase in state.phases}
        if self._replay is not None:
            steps = {phase: self._replay.wrap(step) for phase, step in steps.items()}
        wrapped = {phase: with_closure(step, state.undo_for) for phase, step in steps.items()}
        step = PhasedStep(wrapped, state.average) if state.has_phases else wrapped[state.phases[0]]
        return with_memory_advice(step, state.accumulate, state.micro_batch.advice)

    def _step_of(self, phase: PhaseState, run: RunState) -> TrainStep:
        state, inspector = self.state, self._inspector(phase, run)
        may_replay = inspector.is_done if inspector else lambda: True
        graphs = ReplayGraphs(state.modules, self._wrap_forward, may_replay) if state.replays_graphs else None
        return TrainStep(
            state.model if self.communicator.world_size == 1 else without_ddp(state.model),
            phase,
            forward=self._wrap_forward(inspector or phase.forward),
            forward_backward=graphs,
            reducer=self._reducer(phase),
            average=None if state.has_phases else state.average,
            guard=run.guard if state.skips_nonfinite else None,
            is_logged=run.config.is_logged,
        )

    def _inspector(self, phase: PhaseState, run: RunState) -> InspectFirstBatch | None:
        runs_first = phase is next(each for each in self.state.phases if each.every == 1)
        if run.position.step == 0 and runs_first and self.communicator.rank == 0:
            return InspectFirstBatch(phase.forward, self.state, run.config, run.length, self.evaluator.forward)
        return None

    def _reducer(self, phase: PhaseState) -> GradientReducer:
        if self.communicator.world_size == 1:
            return GradientReducer(phase)
        kind = LockstepReduce if self.communicator.in_lockstep else AllReduce
        return kind(phase, without_ddp(self.state.model), self._buckets[phase.index], self.communicator)

    def _on_all_ranks(self) -> contextlib.AbstractContextManager[Any]:
        if ranks() != self.communicator.world_size:
            raise ConfigError("the number of ranks has changed. Make the Trainer after init_process_group.")
        if self.communicator.world_size > 1:
            return replicated(self.state.modules.values(), self.communicator)
        device = self.state.device
        return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _training(self, run: RunState) -> Iterator[None]:
        with settings_remembered(self.state):
            self.state.start_run()
            if self.communicator.rank == 0:
                warn_of_eval_mode_parts(self.state.model)
            try:
                yield
            finally:
                if self.running is not None and run.position.step:  # a run that made no step can be tried again
                    self._runs = run.seeds.stage + 1
                self.running = None
                self.state.finish_run()


def _forward_for_evaluation(state: TrainState, eval_step: StepFunction | None) -> Forward:
    if eval_step is not None:
        return forward_for(None, eval_step, state.device, state.precision, "eval_step")
    return Forward(no_eval_step, state.device) if state.has_phases else state.phases[0].forward
