"""Lengths of time as people write them."""

import re
from datetime import timedelta

EXAMPLES = '"30s", "10min", "2h"'

_WITH_UNIT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")  # as Slurm has it: 1-12:00:00 is a day and a half
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds_in(duration: object) -> float | None:
    """The seconds in a `timedelta`, or in a text such as "10min" or "11:50:00". None if it is neither."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, str):
        return None
    text = duration.strip().lower()
    if match := _WITH_UNIT.fullmatch(text):
        return float(match[1]) * _SECONDS[match[2][0]]
    if match := _CLOCK.fullmatch(text):
        return sum(float(part or 0) * unit for part, unit in zip(match.groups(), _SECONDS.values(), strict=True))
    return None
