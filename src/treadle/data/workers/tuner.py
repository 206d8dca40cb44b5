"""The rule by which `num_workers="auto"` chooses a count. It is given measurements, and reads no clock itself."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_HANDOVER = 150e-6  # seconds that a batch from a worker costs its consumer
_HEADROOM = 1.25  # a factor on the workers that are just enough, as batches vary
_LITTLE_WAIT = 0.03  # a fraction of the time. Waiting less than this is not worth more workers
_CLEAR_GAIN = 0.1  # the fraction of the time that more workers must save, to be kept
_RETRIES = 2
_FIRST_REST, _LONGEST_REST = 1.0, 30.0  # seconds between measurements, once the count is stable


class BatchTiming(NamedTuple):
    """The seconds that one batch took."""

    waited: float  # the consumer waited for it
    used: float  # the consumer worked on it
    load: float  # making it, computing or waiting for I/O
    cpu: float  # the computing part of `load`

    @property
    def period(self) -> float:
        return self.waited + self.used


@dataclass
class Limits:
    """The bounds on the worker count."""

    cores: float
    least: int
    most: int
    why_most: str
    start_seconds: float  # what one worker costs to start and to end
    batches: float  # that a worker serves before it is ended


class Tuner:
    """Works out the count that the measurements call for, tries it, and keeps it only if it proves faster."""

    def __init__(self, least: int) -> None:
        self.count = least
        self.reason = ""  # for the count, once it has settled
        self._window: list[BatchTiming] = []
        self._seconds = self._waited = 0.0
        self._warm_up = 1  # batches still to ignore
        self._trial: tuple[int, BatchTiming, int] | None = (
            None  # the count before a rise, its timing, and the retries left
        )
        self._ceiling = math.inf  # a count above which more workers proved no faster
        self._ceiling_left = 0.0  # seconds until more may be tried again
        self._ceiling_rest = 4 * _FIRST_REST  # seconds for which the next ceiling will hold
        self._rest = _FIRST_REST / 2
        self._could_trim = False  # whether the last decision found clearly too many workers

    def add(self, timing: BatchTiming) -> bool:
        """Take one batch's measurement. Returns whether there are now enough to `decide` on."""
        self._waited += timing.waited
        if self._warm_up:
            self._warm_up -= 1
            return False
        self._window.append(timing)
        self._seconds += timing.period
        size = len(self._window)
        if self.count == 0:
            return size >= 2 and (self._seconds >= 0.05 or size >= 100)
        # Workers that start together deliver in rounds, so only whole rounds are compared.
        return size >= max(4, 2 * self.count) and size % self.count == 0 and self._seconds >= 0.2

    def decide(self, limits: Limits) -> float:
        """Judge the measurements, and perhaps change `count`. Returns the seconds until more are wanted."""
        timing = BatchTiming(*(sum(column) / len(column) for column in zip(*self._window, strict=True)))
        self._ceiling_left -= self._seconds
        self._window, self._seconds = [], 0.0
        trial, self._trial = self._trial, None
        if trial is not None and not _is_faster(timing, trial[1]):
            count_before, timing_before, retries = trial
            if retries:  # one slow measurement may be due to other load on the machine
                self._trial = count_before, timing_before, retries - 1
                return 0.0
            self._ceiling, self._ceiling_left = count_before, self._ceiling_rest
            self._ceiling_rest *= 4
            self._change(count_before)
            return 0.0
        if self._ceiling_left <= 0:  # the data, or the machine, may have changed since
            self._ceiling = math.inf
        wanted, reason = self._wanted(timing, limits)
        if self.count < wanted < self.count / (1 - _CLEAR_GAIN):  # too small a rise to measure
            wanted = self.count
        could_trim_before = self._could_trim
        self._could_trim = wanted < self.count and wanted <= self.count * 2 / 3
        if wanted > self.count and timing.waited > _LITTLE_WAIT * timing.period:
            if self._waited >= 2 * limits.start_seconds:  # a short pass would be over before workers were ready
                self._trial = self.count, timing, _RETRIES
                self._change(wanted)
            return 0.0
        if self._could_trim:
            if could_trim_before:  # one measurement is not enough: it may have included a validation
                self._change(wanted)
            return 0.0
        self.reason = reason if wanted <= self.count else "the wait for data is negligible"
        self._rest = min(2 * self._rest, _LONGEST_REST)
        self._ceiling_left -= self._rest
        return self._rest

    def _wanted(self, timing: BatchTiming, limits: Limits) -> tuple[int, str]:
        if timing.load < 2 * _HANDOVER:
            return limits.least, "a batch is quicker to load here than to hand over"
        overlap = timing.load / max(timing.cpu, 1e-6)  # how many workers share a core without slowing each other
        cores = "1 core" if limits.cores == 1 else f"{limits.cores:.3g} cores"
        if overlap < 1.5:
            by_cores = math.ceil(limits.cores - 0.25), f"loading is bound by the CPU, and this process has {cores}"
        else:
            by_cores = math.ceil(limits.cores * overlap), f"loading waits for I/O, and more would fill the {cores}"
        lifetime = (
            timing.load * limits.batches / limits.start_seconds
        )  # an epoch's loading, in units of a worker's start
        count, reason = min(
            (math.ceil(_HEADROOM * timing.load / (timing.used + _HANDOVER)), "that keeps up with the consumer"),
            (max(by_cores[0], 1), by_cores[1]),
            (limits.most, limits.why_most),
            (math.sqrt(lifetime) if lifetime >= 4 else 0, "an epoch is too short to repay starting more"),
            (self._ceiling, "more proved no faster"),
            key=lambda bound: bound[0],
        )
        return max(int(count), limits.least), reason

    def _change(self, count: int) -> None:
        # Ignore the batches already in flight, and those that the first new workers make while the rest start.
        self._warm_up = 2 * self.count + 2 * count + 1
        self.count, self.reason = count, ""
        self._rest, self._could_trim = _FIRST_REST / 2, False


def _is_faster(now: BatchTiming, before: BatchTiming) -> bool:
    return now.period < before.period - min(_CLEAR_GAIN * before.period, before.waited / 3)
