"""A Trainer with its data and the arguments for `fit`: what a recipe builds."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.core.errors import ConfigError
from treadle.data.sources.factory import check_batches
from treadle.runs.history import History
from treadle.training.trainer import Trainer


class Job:
    """Everything that a run needs, not yet started. Further keywords are those of `Trainer.fit`.

    Args:
        test: A loader, or `{name: loader}`, for `treadle eval` to score. Training never reads it.
    """

    def __init__(
        self,
        trainer: Trainer,
        train: Iterable[Any],
        valid: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        *,
        test: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise ConfigError(f"Job takes a treadle.Trainer first, but got a {type(trainer).__name__}.")
        if test is not None:  # checked now, and not once the training is done
            for loader in test.values() if isinstance(test, Mapping) else [test]:
                check_batches(loader, "test")
        self.trainer = trainer
        self.train = train
        self.valid = valid
        self.test = test
        self.options = _checked(options)

    def fit(self, **options: Any) -> History:
        """Train, or continue. Keywords given here take the place of the job's own."""
        return self.trainer.fit(self.train, self.valid, **self.options | _checked(options))


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    known = [p.name for p in inspect.signature(Trainer.fit).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for name in options:
        if name in inspect.signature(Trainer).parameters:
            raise ConfigError(f"{name} is an argument of the Trainer, not of the Job. Move it there.")
        if name == "test":
            raise ConfigError("test is an argument of the Job, not of fit. Move it there.")
        if name not in known:
            raise ConfigError(f"Job has no argument {name}. It takes test, and those of fit: {', '.join(known)}.")
    return options
