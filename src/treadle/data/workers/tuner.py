"""How many workers: the rule behind `num_workers="auto"`. It is given measurements, and reads no clock itself."""

import math
from dataclasses import dataclass
from typing import NamedTuple

_HANDOVER = 150e-6  # seconds that a batch from a worker costs its consumer
_HEADROOM = 1.25  # workers over the bare need, as batches vary
_LITTLE_WAIT = 0.03  # of the time
_CLEAR_GAIN = 0.1  # of the time
_RETRIES = 2
_FIRST_REST, _LONGEST_REST = 1.0, 30.0  # seconds


class Pace(NamedTuple):
    """Seconds for one batch."""

    waited: float  # by the consumer, for it
    used: float  # by the consumer, on it
    load: float  # to make it, computing or waiting for I/O
    cpu: float  # the computing part of that

    @property
    def period(self) -> float:
        return self.waited + self.used


@dataclass
class Limits:
    """What bounds the count."""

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
        self._window: list[Pace] = []
        self._seconds = self._waited = 0.0
        self._warm_up = 1  # batches not to judge by
        self._trial: tuple[int, Pace, int] | None = None  # the count before, its pace, and the retries left
        self._ceiling, self._ceiling_rest, self._ceiling_left = math.inf, 4 * _FIRST_REST, 0.0
        self._rest = _FIRST_REST / 2
        self._could_trim = False

    def add(self, pace: Pace) -> bool:
        """Take one batch's measurement. Returns whether there are now enough to `decide` on."""
        self._waited += pace.waited
        if self._warm_up:
            self._warm_up -= 1
            return False
        self._window.append(pace)
        self._seconds += pace.period
        size = len(self._window)
        if self.count == 0:
            return size >= 2 and (self._seconds >= 0.05 or size >= 100)
        # Workers that start together deliver in rounds, so only whole rounds are compared.
        return size >= max(4, 2 * self.count) and size % self.count == 0 and self._seconds >= 0.2

    def decide(self, limits: Limits) -> float:
        """Judge the measurements, and perhaps change `count`. Returns the seconds until more are wanted."""
        pace = Pace(*(sum(column) / len(column) for column in zip(*self._window, strict=True)))
        self._ceiling_left -= self._seconds
        self._window, self._seconds = [], 0.0
        trial, self._trial = self._trial, None
        if trial is not None and not _is_faster(pace, trial[1]):
            if trial[2]:  # one slow stretch may be the machine's doing
                self._trial = trial[0], trial[1], trial[2] - 1
                return 0.0
            self._ceiling, self._ceiling_left = trial[0], self._ceiling_rest
            self._ceiling_rest *= 4
            self._change(trial[0])
            return 0.0
        if self._ceiling_left <= 0:  # the data, or the machine, may have changed since
            self._ceiling = math.inf
        wanted, reason = self._wanted(pace, limits)
        if self.count < wanted < self.count / (1 - _CLEAR_GAIN):  # too few more to prove themselves
            wanted = self.count
        could_trim, self._could_trim = self._could_trim, wanted <= self.count * 2 / 3 and wanted < self.count
        if wanted > self.count and pace.waited > _LITTLE_WAIT * pace.period:
            if self._waited >= 2 * limits.start_seconds:  # a short pass would be over before workers were ready
                self._trial = self.count, pace, _RETRIES
                self._change(wanted)
            return 0.0
        if self._could_trim:
            if could_trim:  # not on one measurement, which may have had a validation in it
                self._change(wanted)
            return 0.0
        self.reason = reason if wanted <= self.count else "the wait for data is negligible"
        self._rest = min(2 * self._rest, _LONGEST_REST)
        self._ceiling_left -= self._rest
        return self._rest

    def _wanted(self, pace: Pace, limits: Limits) -> tuple[int, str]:
        if pace.load < 2 * _HANDOVER:
            return limits.least, "a batch is quicker to load here than to hand over"
        overlap = pace.load / max(pace.cpu, 1e-6)  # how many workers share a core without slowing each other
        cores = f"{limits.cores:.3g} core{'s' * (limits.cores != 1)}"
        if overlap < 1.5:
            by_cores = math.ceil(limits.cores - 0.25), f"loading is bound by the CPU, and this process has {cores}"
        else:
            by_cores = math.ceil(limits.cores * overlap), f"loading waits for I/O, and more would fill the {cores}"
        lifetime = pace.load * limits.batches / limits.start_seconds
        count, reason = min(
            (math.ceil(_HEADROOM * pace.load / (pace.used + _HANDOVER)), "that keeps up with the consumer"),
            (max(by_cores[0], 1), by_cores[1]),
            (limits.most, limits.why_most),
            (math.sqrt(lifetime) if lifetime >= 4 else 0, "an epoch is too short to repay starting more"),
            (self._ceiling, "more proved no faster"),
            key=lambda bound: bound[0],
        )
        return max(int(count), limits.least), reason

    def _change(self, count: int) -> None:
        # Those already asked for, then those that the first new workers made while the last were starting.
        self._warm_up = 2 * self.count + 2 * count + 1
        self.count, self.reason, self._rest, self._could_trim = count, "", _FIRST_REST / 2, False


def _is_faster(now: Pace, before: Pace) -> bool:
    return now.period < before.period - min(_CLEAR_GAIN * before.period, before.waited / 3)
