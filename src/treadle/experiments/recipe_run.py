"""A run as its record describes it, for building its job or its model again."""

import functools
from typing import Any

from treadle.core import seeds
from treadle.core.errors import ConfigError, note
from treadle.data.encoding import Encoding, stored_encoding
from treadle.experiments.settings import restored_settings
from treadle.runs.location import StoreLocation, location_of
from treadle.runs.stored import read_run
from treadle.training.job import Job
from treadle.training.recipe import Build, build_job


class RecipeRun:
    """A run of the recipe whose function is `build`. Nothing in the run's files is ever executed.

    Attributes:
        run_dir: Its folder or URL, to open it by.
        name: The same for messages, without any password.
        settings: The arguments that `build` had.
    """

    def __init__(self, build: Build, run_dir: Any) -> None:
        location = location_of(run_dir)
        self.name, self.directory, self._build = str(location), location.to_read(), build
        self.run_dir = str(run_dir) if isinstance(location, StoreLocation) else self.name
        file = self.directory.file("run.json")
        stored = read_run(file.parent) if file else None
        if stored is None or "seed" not in stored.record:
            raise ConfigError(
                f"{self.name} has no readable run.json, which holds its settings. "
                "Running its training command again writes that anew."
            )
        self.stored = stored
        self.settings = restored_settings(build, stored.section("config"), self.name)
        if unrecorded := [name for name in self.settings if name not in stored.section("config")]:
            note(f"{self.name} did not record {', '.join(unrecorded)}, so the recipe's defaults stand in.")
        self._seed, self._deterministic = stored.record["seed"], bool(stored.record.get("deterministic"))

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        return stored_encoding(self.run_dir)

    @functools.cached_property
    def signature(self) -> dict[str, Any]:
        """What the newest checkpoint says of the experiment. It is empty if the run has only its best weights left."""
        checkpoint = self.directory.latest() if self.directory.steps() else None
        return dict(checkpoint["experiment"]) if checkpoint else {}

    @property
    def loss_name(self) -> str | None:
        """The class of the run's loss, if that is one of torch's."""
        return self.signature.get("loss.class")

    def seed(self) -> None:
        """Seed the generators and choose the kernels, as the run did."""
        seeds.seed(self._seed, deterministic=self._deterministic)

    def job(self) -> Job:
        """The run's job, as it was before its first step."""
        return build_job(self._build, self.settings, self._seed, deterministic=self._deterministic)
