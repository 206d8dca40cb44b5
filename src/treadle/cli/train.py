"""`treadle train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.cli.flags import Load, flag, parse
from treadle.cli.launch import launch
from treadle.cli.smoke import smoke
from treadle.core.errors import ConfigError, whole_number
from treadle.core.ranks import ranks
from treadle.runs.fork import Fork

# Each stands for the argument of `fit` with its name. If it is not given, the recipe's Job decides.
_OF_FIT = [
    flag("time_limit", str | None, None, "DURATION", "Save and stop after so long, as in 11h or 11:50:00."),
    flag("keep_every", int | None, None, "STEPS", "Keep a milestone every so many steps, for good."),
    flag("validate_batches", int | None, None, "N", "Score only the first so many batches of each set."),
]
_OF_FORK = [
    flag("from_", str | None, None, "DIR", "Start as a fork of this run.", spelled="from"),
    flag("from_step", int | None, None, "STEP", "The step to fork at. (default: its newest checkpoint)"),
    flag("skip_batches", int, 0, "N", "Pass over so many batches after the fork."),
    flag("restart_schedule", bool, False, None, "Start the learning-rate schedule at the fork."),
]


def train(load: Load, arguments: list[str], name: str, command: str, argv: list[str]) -> int:
    """Train a recipe, by default in `runs/<name>`, and return the exit status. `--ranks` relaunches `argv`."""
    own = [
        flag("run_dir", str | None, None, "DIR", f"Where the run is kept: a folder or a URL. (default: runs/{name})"),
        flag("accept_changes", tuple[str, ...], (), "NAME [NAME ...]", "Continue a run despite these changes."),
        flag("ranks", int, 1, "N", "Train in so many processes, one for each accelerator. (default: 1)"),
        flag("smoke", bool, False, None, "Try a few steps, a validation, a save and a resume, and keep nothing."),
    ]
    parsed = parse(load, [*own, *_OF_FIT, *_OF_FORK], arguments, command)
    options = {each.name: parsed.own[each.name] for each in _OF_FIT if parsed.own.get(each.name) is not None}
    if fork := _fork(parsed.own):
        options["start_from"] = fork
    if parsed.values["accept_changes"]:
        options["accept_changes"] = parsed.values["accept_changes"]
    if (wanted := whole_number("--ranks", parsed.values["ranks"])) > 1 and ranks() == 1:
        return launch(wanted, argv)
    if parsed.own.get("smoke"):
        smoke(parsed.job, options)
        return 0
    job = parsed.job()
    options["run_dir"] = parsed.values["run_dir"] or job.options.get("run_dir") or Path("runs", name)
    job.fit(**options)
    return 0


def _fork(given: Mapping[str, Any]) -> Fork | None:
    step, skip, restart = given.get("from_step"), given.get("skip_batches", 0), given.get("restart_schedule", False)
    if given.get("from_") is not None:
        return Fork(given["from_"], step, skip, restart)
    if step is not None or skip or restart:
        raise ConfigError(
            "--from-step, --skip-batches and --restart-schedule describe a fork. Name its parent: --from DIR"
        )
    return None
