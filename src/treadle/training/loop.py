"""The training loop: take batches, update, and between steps do whatever has come due."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from treadle.core.errors import DataError, NonFiniteError, warn
from treadle.core.modules import modes_of, set_modes, unwrapped
from treadle.data.readers.fetch import Counted
from treadle.distributed.sharding import sharded_parts
from treadle.runs.history import add_row
from treadle.runs.logger import Loggers, Start
from treadle.runs.progress import Progress, duration
from treadle.runs.signals import Interrupted, Signals
from treadle.runs.usage import Usage
from treadle.training.checkpointing.checkpointer import Checkpointer
from treadle.training.checkpointing.run_state import Run
from treadle.training.evaluation.best import score_in
from treadle.training.hooks.data_wait import Starvation
from treadle.training.hooks.stop_requests import StopRequests
from treadle.training.hooks.validation import Validation
from treadle.training.mistakes.first_step import watched_update
from treadle.training.step.memory import advise_on_memory
from treadle.training.step.meter import IntervalStats
from treadle.training.step.train_step import MOST_IDLE, Key, Skip

_MOST_UNREAD = 1000  # steps whose losses may wait on the device


class Loop:
    """Drives a run from its position to its end.

    What is due follows from the position and the history alone. So a run that resumes picks up any
    validation that was cut short, and repeats none that was done.
    """

    def __init__(self, run: Run, keeper: Checkpointer, progress: Progress, signals: Signals) -> None:
        self.run, self.keeper, self.progress, self.ranks = run, keeper, progress, run.learner.ranks
        self.plan, self.at, self.update, self.meter = run.plan, run.position, run.learner.update, run.meter
        self.requests = StopRequests(signals, keeper, self.ranks)
        self._seed = run.seeds.staged(run.seeds.run)
        self._pin = run.learner.device.type == "cuda"
        self._last_skip: Skip | None = None
        self._root, self._modes = unwrapped(self.update.model), modes_of(self.update.model)
        self._next_due = -math.inf  # by the clock
        self._shown: dict[str, Any] = {}
        self._loggers = Loggers([] if self.ranks.rank else run.callbacks.loggers)
        self._sharded = sharded_parts(self.update.model)
        self._usage = Usage(run.learner.device)
        self._starvation = Starvation(run, self._usage)
        self._step: Callable[[list[Counted], int, Key], Skip | None] = (
            self.update if self.at.step or self.ranks.rank else self._first_step
        )

    def train(self) -> None:
        """Train until the run is over, or is told to stop."""
        first, began = self.at.step, time.perf_counter()
        with contextlib.closing(self.plan.train), contextlib.closing(self._loggers):
            with self._displaying(), contextlib.suppress(Interrupted):
                self._loggers.begin(Start(self.plan.run_dir, self.plan.config, self.at.step))
                self._call("on_start", self._place())
                self.meter.start_clock()
                while self._report():
                    for _ in range(self._steps_until_due()):
                        if not self._advance():
                            break
            self._finish(self.at.step - first, time.perf_counter() - began)

    def _advance(self) -> bool:
        """Take the next window of batches, and make a step with it. Returns whether that was all that happened."""
        self.requests.check()
        self.keeper.check()
        at = self.at
        window, epoch_ended = self._take()
        stepped = False
        if window:
            key = (self._seed, at.epoch, range(at.batch, at.batch + len(window)))
            try:
                skip = self._step(window, at.step + 1, key)
            except Exception as error:
                advise_on_memory(error, max(examples for _, examples in window), self.run.learner.accumulate)
                raise
            at.batch += len(window)
            if stepped := skip is None:
                if self.update.left_out is not None:
                    self._count_skip(self.update.left_out)
                at.step, at.idle = at.step + 1, 0
            else:
                self._note_no_update(skip)
        if epoch_ended:
            self._end_epoch(row_is_current=not window or self.plan.validate_every is not None)
        if stepped and self.run.callbacks.hooks["on_step"]:
            self._call("on_step", self._place() | {"lr": self.update.lr})
        return stepped and not (epoch_ended or self.requests.stop) and time.perf_counter() < self._next_due

    def _first_step(self, window: list[Counted], step: int, key: Key) -> Skip | None:
        self._step = self.update
        return watched_update(self.run, window, step, key)

    def _report(self) -> bool:
        """Log, validate, save and display, as far as each is due. Returns whether to go on training."""
        at, plan = self.at, self.plan
        is_new = at.step > at.logged
        log_due = is_new and at.step % plan.log_every == 0
        row_due = self._row_is_scheduled()
        # With a directory, `stop` is a pause, and must leave no row that an unbroken run would lack.
        is_over, stopping = self.run.is_over, self.requests.stop
        ending = is_over or (stopping and not self.keeper.can_resume)
        has_row = row_due or (ending and at.step > self.run.last_row("step"))
        if log_due or has_row:
            self._record(log_due, has_row, row_due)
        elif is_new and at.step % _MOST_UNREAD == 0:
            self.meter.settle()
        at.logged = at.step

        now = time.perf_counter()
        if has_row or self.requests.save or (is_new and plan.save_steps and at.step % plan.save_steps == 0):
            self.keeper.save()
        if now >= self.progress.due:
            self._show()
        if now >= self._starvation.due:
            self._starvation.look()
        if self.ranks.count == 1:  # several have clocks of their own, so they look after every step
            self._next_due = min(self.keeper.due, self.progress.due, self._starvation.due)
        if self.requests.stop and not stopping:  # a callback asked just now, so a closing row may be due
            return self._report()
        return not (is_over or stopping or (has_row and self.run.stopped_early))

    def _steps_until_due(self) -> int:
        """The steps that can be made before anything falls due by their number."""
        plan, step = self.plan, self.at.step
        intervals = [plan.log_every, plan.validate_every, plan.save_steps, plan.budget.steps, _MOST_UNREAD]
        return min(interval - step % interval for interval in intervals if interval)

    def _take(self) -> tuple[list[Counted], bool]:
        feed, size, began = self.plan.train, self.run.learner.window, time.perf_counter()
        try:
            if not feed.is_open:
                seed = self.run.seeds.staged(self.run.seeds.train)
                feed.open(seed, self.at.epoch, self.at.batch, ahead=self.run.learner.accumulate, pin=self._pin)
            window, ended = feed.take(size)
        except Exception:
            if feed.survives_failure and self.ranks.count == 1:  # others are in the middle of the step
                self._save_before_failing()
            raise
        self.meter.waited += time.perf_counter() - began
        for _, examples in window:
            self.meter.examples += examples
        return window, ended

    def _end_epoch(self, row_is_current: bool) -> None:
        at = self.at
        # The fp16 scale needs some tries to settle, and an epoch may be a single window.
        all_idle = at.idle >= math.ceil(at.batch / self.run.learner.window) and (at.idle > 1 or at.step == 0)
        if all_idle and self._last_skip not in (None, Skip.OVERFLOW):
            raise self._stuck()
        at.epoch, at.batch = at.epoch + 1, 0
        for schedule in self.update.schedules("epoch"):
            schedule.tick("epoch")
        if row_is_current and self.run.history and self.run.last_row("step") == at.step:
            self.run.history["epoch"][-1] = at.epoch  # that step turns out to have been the epoch's last

    def _row_is_scheduled(self) -> bool:
        at, every = self.at, self.plan.validate_every
        if every is None:
            return at.batch == 0 and at.epoch > self.run.last_row("epoch")
        return at.step % every == 0 and at.step > self.run.last_row("step")

    def _record(self, is_log_point: bool, has_row: bool, is_scheduled: bool) -> None:
        """Write a line of the log and, if there is one, a row of the history."""
        self.meter.settle()
        validation = self._validate() if has_row else None
        line = self._measured(self.meter.line, validation.scores if validation else {}) | self._usage.read()
        row = self._add_row(validation, is_scheduled) if validation else None
        self.keeper.log(line)
        self._shown, self.meter.line = line, IntervalStats()
        self._loggers.send(line)
        if is_log_point:
            self._call("on_log", line)
        if row is not None:
            with self.meter.paused():
                self._call("on_validation", row)

    def _validate(self) -> Validation:
        run, validation = self.run, Validation(self.run)
        run.check_weights()
        run.learner.share_buffers()
        try:
            validation.evaluate(self._while_validating)
            if run.tracker is not None or self.update.schedules("validation"):
                score_in(self._measured(self.meter.row, validation.scores), self.plan.monitor)
        except Exception as error:
            advise_on_memory(error)
            self._save_before_failing()
            raise
        return validation

    def _while_validating(self) -> None:
        self.requests.check()
        if time.perf_counter() >= self.progress.due:
            self.progress.show(self._shown | self._place(), "validating")

    def _add_row(self, validation: Validation, is_scheduled: bool) -> dict[str, Any]:
        """A row that only closes the run moves neither patience nor the rate, in case the run is extended."""
        run = self.run
        row, self.meter.row = self._measured(self.meter.row, validation.scores), IntervalStats()
        add_row(run.history, row)
        with self.meter.paused():
            is_best = run.tracker is not None and run.tracker.observe(row, run.learner.weights, counts=is_scheduled)
            if is_best and run.best is not None and self.keeper.can_resume:
                run.best["analysis"] = validation.analysis()
            for schedule in self.update.schedules("validation") if is_scheduled else ():
                schedule.tick("validation", score_in(row, self.plan.monitor))
            self.progress.row(row, best=is_best)
        return row

    def _note_no_update(self, skip: Skip | None) -> None:
        at, self._last_skip = self.at, skip
        at.idle += 1
        if at.idle >= MOST_IDLE:
            raise self._stuck()
        self._count_skip(skip)

    def _count_skip(self, skip: Skip | None) -> None:
        at = self.at
        at.skipped += skip is not Skip.EMPTY
        if skip is Skip.NON_FINITE and at.skipped == 1:
            warn(
                "nonfinite-skipped",
                f"skipped the batches for step {at.step + 1}, which gave a NaN or an infinity. The history's "
                '"skipped" column counts this and any later skips. If they are many, look at the data.',
            )

    def _stuck(self) -> Exception:
        tries = f"{self.at.idle} tries in a row at step {self.at.step + 1}"
        if self._last_skip is Skip.EMPTY:
            return DataError(f"{tries} had a count of 0, so nothing is learnt. Check the mask or ignore_index.")
        return NonFiniteError(
            f"{tries} met a NaN or an infinity, so skipping cannot help. Look for NaNs in the data, or lower "
            "the learning rate."
        )

    def _save_before_failing(self) -> None:
        """Loading or validating failed, which leaves training's state whole: keep the work done so far."""
        self.requests.check()  # the signal also reached workers, and is the real cause
        with contextlib.suppress(Exception):  # the first failure is the one to report
            self.keeper.save()
            self.keeper.wait()

    def _finish(self, steps: int, seconds: float) -> None:
        run, at = self.run, self.at
        self.meter.settle()
        run.learner.share_buffers()
        self.keeper.save()
        self.keeper.wait()
        status = "stopped early" if run.stopped_early else "finished" if run.is_over else "stopped"
        if self.requests.signal is not None:
            status, self.requests.signals.received = "interrupted", self.requests.signal
            saved = f" Saved in {self.plan.run_dir}; run it again to continue." * self.keeper.can_resume
            self.progress.say(f"Interrupted at step {at.step}.{saved}")
        else:
            if run.best is not None and run.tracker is not None and run.tracker.rule.restore:
                run.learner.load_weights(run.best)
            if steps:
                self.progress.summary(self._summary(status, seconds))
        self._loggers.status = status
        self.keeper.finish(status)
        self._call("on_end", self._place() | {"status": status})

    def _summary(self, status: str, seconds: float) -> str:
        line = f"{status.capitalize()} at step {self.at.step}, in {duration(seconds)}."
        if (best := self.run.best) is not None:
            line += f" Best {best['monitor']}: {best['score']:#.4g}, at step {best['step']}."
        if self.at.skipped:
            line += f" Updates skipped: {self.at.skipped}."
        return line + f" Saved in {self.plan.run_dir}." * self.keeper.can_resume

    @contextlib.contextmanager
    def _displaying(self) -> Iterator[None]:
        left = self.run.left()["step"]
        try:
            self.progress.start(self._place(), None if left is None else self.at.step + left, self.plan.budget.epochs)
            yield
        finally:
            self.progress.close()

    def _show(self) -> None:
        if self.run.learner.device.type == "cpu" and self.ranks.count == 1:  # or else only at log points
            self.meter.settle()
            if self.meter.line.examples:
                self._shown = self._measured(self.meter.line, {})
        trained = {name: value for name, value in self._shown.items() if not name.startswith("valid_")}
        self.progress.show(trained | self._place())

    def _measured(self, stretch: IntervalStats, scores: dict[str, float]) -> dict[str, Any]:
        record = (
            self._place() | stretch.losses(self.run.loss_columns()) | scores | {"lr": self.update.lr} | stretch.pace()
        )
        may_skip = self.update.skip_nonfinite or self.update.scaler is not None
        return record | {"skipped": self.at.skipped} if may_skip else record

    def _place(self) -> dict[str, Any]:
        return {"epoch": self.at.epoch, "step": self.at.step}

    def _call(self, hook: str, record: dict[str, Any]) -> None:
        was_training = self._root.training
        self.run.callbacks.call(hook, record, self._seed)
        if was_training and not self._root.training and hook != "on_end":  # it called model.eval(), to draw samples
            set_modes(self._modes)
        if self.run.callbacks.hooks[hook]:
            for part in self._sharded:  # in case it ran the model
                part.reshard()
            self.ranks.all_gather()  # one of them may have asked to stop
