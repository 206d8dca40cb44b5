"""A new run that starts from another run's checkpoint."""

import os
from dataclasses import dataclass, field

from treadle.core.errors import ConfigError, one_of, whole_number


@dataclass(frozen=True)
class Fork:
    """Where a new run starts, for `fit(start_from=)`. The run that it names is only read.

    Args:
        run_dir: The parent run.
        step: The step of one of its checkpoints, or 0. By default, the newest.
        skip_batches: How many batches to pass over from there, without training on them.
        restart_schedule: Whether the new scheduler starts at that step, as for a decay from a milestone.
    """

    run_dir: str | os.PathLike[str] = field(repr=False)  # a URL may hold credentials
    step: int | None = None
    skip_batches: int = 0
    restart_schedule: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.run_dir, str | os.PathLike) or self.run_dir == "":
            raise ConfigError(f'Fork takes the run_dir of a run first, as in "runs/first", but got {self.run_dir!r}.')
        if self.step is not None:
            whole_number("Fork's step", self.step, least=0)
        whole_number("skip_batches", self.skip_batches, least=0)
        one_of("restart_schedule", self.restart_schedule, (True, False))
