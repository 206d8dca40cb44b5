"""One call of `fit`: the hooks that run between steps, and what is done before the first and after the last."""

import contextlib
import time

from treadle.core.errors import TreadleError
from treadle.runs.logger import Loggers, Start
from treadle.runs.progress import Progress
from treadle.runs.signals import Interrupted, Signals
from treadle.runs.usage import Usage
from treadle.training.checkpointing.checkpointer import Checkpointer
from treadle.training.checkpointing.run_state import RunState
from treadle.training.evaluation.columns import NarrowColumns
from treadle.training.evaluation.evaluator import Evaluator
from treadle.training.hooks.callbacks import CallbackRunner, Callbacks
from treadle.training.hooks.data_wait import WarnOfDataWait
from treadle.training.hooks.loading import GuardedWindows
from treadle.training.hooks.logs import WriteLog
from treadle.training.hooks.progress import ShowProgress
from treadle.training.hooks.records import Records
from treadle.training.hooks.saving import SaveCheckpoints
from treadle.training.hooks.schedulers import StepSchedulers
from treadle.training.hooks.skips import WatchSkips
from treadle.training.hooks.stalls import StallWatch
from treadle.training.hooks.stop_requests import StopRequests
from treadle.training.hooks.time_limit import TimeLimit
from treadle.training.hooks.user_log import UserLog
from treadle.training.hooks.validation import Validate, Validator
from treadle.training.loop import Hook, train, training_steps
from treadle.training.step.result import Step


class Fit:
    """Trains a run from its position, after any checkpoint has been loaded.

    Attributes:
        hooks: What runs after each step, in order. A new hook goes in this list.
    """

    def __init__(
        self,
        run: RunState,
        callbacks: Callbacks,
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        progress: Progress,
        signals: Signals,
    ) -> None:
        state, config, communicator = run.state, run.config, run.communicator
        position, meter, history = run.position, run.meter, run.history
        records, usage = Records(position, state), Usage(state.device)
        self._run, self._checkpointer, self._records = run, checkpointer, records
        self.requests = StopRequests(signals, communicator, checkpointer.is_overdue)
        self._stalls = StallWatch(position, communicator)
        self._is_whole = True  # until data with a state of its own fails in the middle of a step
        self._trackers = Loggers(callbacks.loggers if communicator.rank == 0 else [])
        self._callbacks = CallbackRunner(callbacks, state.model, records, communicator, run.seeds.of_steps)
        self._has_on_end = callbacks.listen_to("on_end")
        self._saving = SaveCheckpoints(checkpointer, history, self.requests, [config.save_steps, config.keep_every])
        is_live = state.device.type == "cpu" and communicator.world_size == 1
        self._progress = ShowProgress(progress, position, meter, records, config.run_dir, is_live)

        schedulers = StepSchedulers(state.phases, config.monitor)
        self.user_log = UserLog(position, run.logged, [checkpointer.save_media, self._trackers.send_media])
        self._log = WriteLog(
            position,
            meter,
            records,
            usage,
            run.logged,
            outputs=[checkpointer.log, self._trackers.send],
            show=self._progress.after_log,
            callbacks=self._callbacks,
            every=config.log_every,
        )
        validator = Validator(
            evaluator,
            state,
            config,
            run.seeds,
            run.guard,
            NarrowColumns(config.monitor, warns=communicator.rank == 0),
            self._callbacks.on_evaluate(),
            self.user_log,
            between_batches=self._while_validating,
            on_failure=lambda: self._saving.save_before_failing(communicator),
            unless_stuck=self.requests.unless_stuck,
        )
        after_validation = [  # the user's callbacks come last, so that they can add to the log line
            schedulers.after_validation,
            self._progress.after_validation,
            self._log.after_validation,
            self._callbacks.after_validation,
        ]
        validation = Validate(
            validator,
            config,
            position,
            history,
            meter,
            records,
            run.best,
            after_validation,
            self._is_ending,
            on_listener_failure=checkpointer.record_unsaved,
        )
        # Whatever changes the run comes before validation, and saving after both, so a checkpoint lacks nothing.
        self.hooks: list[Hook] = [
            meter,
            WatchSkips(position, run.length.window_size),
            schedulers,
            self._callbacks,
            *([] if config.deadline is None else [TimeLimit(config.deadline, self.requests.stop)]),
            validation,
            self._log,
            self._saving,
            self._progress,
        ]
        if communicator.rank == 0:
            self.hooks.append(WarnOfDataWait(meter, usage, run.length, history, state.accumulate))

    def train(self, train_step: Step) -> None:
        run, config = self._run, self._run.config
        first_step, began = run.position.step, time.perf_counter()
        status = "failed"
        try:
            with self._progress.displayed(run.length), self._stalls.watching(), contextlib.suppress(Interrupted):
                folder = None if config.run_dir is None else config.run_dir.path
                self._trackers.begin(Start(folder, config.config, first_step, self._checkpointer.logged_at(first_step)))
                self._callbacks.call("on_start", self._records.position())
                run.meter.start_clock()
                source = GuardedWindows(run, self.requests, self._checkpointer.can_resume, self._on_loading_failure)
                steps = training_steps(train_step, source, run.position, config.budget)
                train(source.guarding(steps), self.hooks, self._should_stop)
            status = self._finish(run.position.step - first_step, time.perf_counter() - began)
            run.logged.clear()  # those that still wait for a line are in the checkpoint
            run.state.finish_run()  # now, so that any weights which on_end loads replace the EMA
            with self._keeping_final_weights(status):
                self._callbacks.call("on_end", self._records.position() | {"status": status})
            self._log.amend_line()
        except Exception:
            with contextlib.suppress(TreadleError):  # the first failure is the one to report
                self._log.after_failure()
            raise
        finally:
            config.train.close()
            self._trackers.close(status)
        self._checkpointer.finish(status)  # again, for what on_end has logged and the trackers have warned of

    def _should_stop(self) -> bool:
        return self.requests.any_to_stop() or self._run.stopped_early

    def _is_ending(self) -> bool:
        """Whether the run ends for good. With a directory a stop is a pause, which must leave no trace in the run."""
        return self._run.is_over or (not self._checkpointer.can_resume and self.requests.is_stopping)

    def _while_validating(self) -> None:
        self.requests.raise_if_signalled()
        self._progress.while_validating()
        self._stalls.while_validating()

    def _on_loading_failure(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        if is_whole:
            self._saving.save_before_failing(self._run.communicator)
        self.requests.raise_if_signalled()

    def _finish(self, steps: int, seconds: float) -> str:
        """Save, leave the model with its best weights, and return how the run ended."""
        run = self._run
        run.meter.flush()
        run.state.broadcast_buffers(run.communicator)
        if self._is_whole:
            self._checkpointer.save()
        self._checkpointer.wait()
        run.state.optimizer_modes.eval()
        if self.requests.signal is not None:
            status = "interrupted"
            self.requests.exit_by_signal()
            self._progress.say_interrupted(is_saved=self._is_whole)
        else:
            status = "stopped early" if run.stopped_early else "finished" if run.is_over else "stopped"
            self._restore_best()
            if steps:
                self._progress.summarize(status, seconds, run.best_model)
        self._checkpointer.finish(status)
        return status

    def _restore_best(self) -> None:
        run, best = self._run, self._run.best_model
        if run.best is None or best is None or not run.best.rule.restore:
            return
        if run.state.can_load(best):
            run.state.load_weights(best)
        else:
            self._progress.say_best_not_restored(best["step"])

    def _keeping_final_weights(self, status: str) -> contextlib.AbstractContextManager[None]:
        may_change = self._has_on_end and self._checkpointer.can_resume and status != "interrupted"
        return self._checkpointer.final_weights_saved() if may_change else contextlib.nullcontext()
