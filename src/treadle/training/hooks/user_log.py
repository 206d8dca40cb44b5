"""`Trainer.log`: sending a callback's numbers, text and pictures each to its place."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from treadle.core.errors import ConfigError
from treadle.runs.media import Media, as_media
from treadle.training.position import Position
from treadle.training.step.logged import LoggedNumbers, as_number, check_name


@dataclass
class UserLog:
    """Adds numbers to those that wait for a log line, and gives text and pictures to all `media_outputs` at once."""

    position: Position
    numbers: LoggedNumbers
    media_outputs: Sequence[Callable[[int, str, Media], None]]

    def log(self, values: Mapping[str, Any]) -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f'trainer.log takes a dict, as in {{"knn": 0.81}}, but got a {type(values).__name__}.')
        numbers: dict[str, float | Tensor] = {}
        media: dict[str, Media] = {}
        for name, value in values.items():
            check_name(name)
            if (number := as_number(name, value)) is not None:
                numbers[name] = number
            else:
                media[name] = as_media(name, value)
        self.numbers.add(numbers)
        for name, item in media.items():
            for output in self.media_outputs:
                output(self.position.step, name, item)

    @contextlib.contextmanager
    def collecting(self) -> Iterator[LoggedNumbers]:
        """A context that keeps the numbers logged in it apart, as those of a validation are."""
        waiting, self.numbers = self.numbers, LoggedNumbers()
        try:
            yield self.numbers
        finally:
            self.numbers = waiting
