"""`compare`: trains every setting on several seeds, each as an ordinary run in its own process."""

import contextlib
import itertools
import json
import os
import re
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

from treadle.core.errors import ConfigError, TreadleError, one_of, whole_number
from treadle.core.seeds import checked_seed
from treadle.diagnose.fresh import FreshProcesses, Recipe, recipe_of
from treadle.experiments.comparison import Compared, Result, compared
from treadle.runs.columns import is_result
from treadle.runs.experiment import plain
from treadle.runs.files import replacing
from treadle.runs.location import local_path
from treadle.runs.progress import safe_print
from treadle.runs.stored import StoredRun, as_text, read_run
from treadle.training.recipe import Build, settings_of

_STAMP = ".compared"  # a file in a run's directory, with a hash of the recipe and settings that it last matched
_MODES = {"loss": "min", "mae": "min", "perplexity": "min", "accuracy": "max"}
_DONE = ("finished", "stopped early")


def compare(
    build: Build,
    vary: Mapping[str, Iterable[Any]],
    *,
    seeds: int | Sequence[int] = 3,
    settings: Mapping[str, Any] | None = None,
    run_dir: str | os.PathLike[str] = "runs/compare",
    metric: str | None = None,
    mode: Literal["min", "max"] | None = None,
    deterministic: bool = False,
    quiet: bool = False,
) -> Compared:
    """Train each combination of the values in `vary` on each seed, and compare it with the first combination.

    Args:
        vary: Settings of `build`, each with the values to try.
        seeds: The number of seeds, counting from 0, or a list of seeds.
        settings: Keywords for `build` that stay fixed.
        run_dir: The runs are kept in `<run_dir>/<setting>/seed-<n>`. Those that are finished are not run again.
        metric, mode: The column to compare at each run's best step, and whether lower or higher is better. The default
            is the runs' own monitor, or the last training loss if there is no validation.
    """
    one_of("mode", mode, (None, "min", "max"))
    chosen = range(whole_number("seeds", seeds)) if isinstance(seeds, int) else dict.fromkeys(map(checked_seed, seeds))
    base = recipe_of(build, settings, 0, deterministic, "compare")
    folder = local_path(run_dir, "the run_dir of a comparison")
    combinations = _combinations(build, vary, base.settings)
    # Seed by seed, so that a comparison that is interrupted has complete pairs.
    planned = {
        (name, seed): (base.changed(values, seed), folder / _folder_name(name) / f"seed-{seed}")
        for seed, (name, values) in itertools.product(chosen, combinations.items())
    }
    runs = dict(zip(planned, _train_missing(list(planned.values()), quiet), strict=True))
    metric, mode = _metric_and_mode([run for run in runs.values() if isinstance(run, StoredRun)], metric, mode)
    results = [
        (name, plain(values, "vary"), {seed: _result(runs[name, seed], metric) for seed in chosen})
        for name, values in combinations.items()
    ]
    report = compared(results, metric, mode)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "comparison.json", durably=False) as file:
        file.write(json.dumps(report.as_dict(), indent=2).encode() + b"\n")
    report.plot(folder / "comparison.png")
    if not quiet:
        safe_print(str(report))
    return report


def _train_missing(planned: list[tuple[Recipe, Path]], quiet: bool) -> list[StoredRun | str]:
    """Train the runs that are not finished. Returns each planned run, or the reason why it failed."""
    done = [each for each in planned if _is_done(*each)]
    with contextlib.closing(FreshProcesses()) as processes:
        # Data or imported code may have changed. Before mixing new runs with old ones, check that one still resumes.
        if done and len(done) < len(planned) and _try_training(processes, *done[0], quiet=True):
            done = []
        outcomes = []
        for number, (recipe, path) in enumerate(planned, 1):
            failure = None
            if (recipe, path) not in done:
                if not quiet:
                    safe_print(f"Run {number} of {len(planned)}: {path}", sys.stderr)
                failure = _try_training(processes, recipe, path, quiet=quiet)
            outcomes.append(failure or read_run(path) or "its run.json cannot be read")
    return outcomes


def _try_training(processes: FreshProcesses, recipe: Recipe, path: Path, *, quiet: bool) -> str | None:
    """Train or resume a run. Returns the reason why it cannot be used, or None if it can."""
    try:
        processes.call(_train, recipe, path.absolute(), shows_output=not quiet)
    except TreadleError as error:
        return str(error).strip().splitlines()[-1] if str(error).startswith("Traceback") else str(error)
    if (run := read_run(path)) is None or run.record["status"] not in _DONE:
        return "it stopped before its end"
    mismatches = _length_mismatches(run, recipe)
    if recipe.deterministic and not run.record.get("deterministic"):
        mismatches.append("deterministic=False")
    if mismatches:
        return f"{path} was trained with {mismatches[0]}. Give another run_dir (--run-dir)."
    (path / _STAMP).write_text(_stamp(recipe))
    return None


def _train(recipe: Recipe, path: Path) -> None:
    recipe.job().fit(run_dir=path)


def _combinations(build: Build, vary: Mapping[str, Iterable[Any]], fixed: Container[str]) -> dict[str, dict[str, Any]]:
    """Returns every combination of the values, under a name such as `lr=0.1, width=8`."""
    known = [each.name for each in settings_of(build)]
    if not isinstance(vary, Mapping) or not vary:
        raise ConfigError('vary must give settings and their values, as in {"lr": [1e-3, 3e-3]}.')
    values = {}
    for name, given in vary.items():
        if name == "seed" or (name not in known and name not in fixed):
            raise ConfigError(f"{name} cannot be varied. Seeds go in seeds=, and the settings are: {', '.join(known)}.")
        values[name] = [] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not values[name] or len({repr(plain(each, name)) for each in values[name]}) < len(values[name]):
            raise ConfigError(f"vary must give a list of different values for {name}, but gives {given!r}.")
    combinations = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
    return {", ".join(f"{k}={as_text(plain(v, k)) or v!s}" for k, v in each.items()): each for each in combinations}


def _folder_name(name: str) -> str:
    """Returns a folder name that is valid on any system, and unique even where case is ignored."""
    text = name.replace(", ", ",")
    safe = re.sub(r"[^a-z0-9=,._+-]", "_", text.lower()).rstrip(".")[:80]
    return safe if safe == text else f"{safe}-{blake2b(name.encode(errors='replace'), digest_size=3).hexdigest()}"


def _is_done(recipe: Recipe, path: Path) -> bool:
    """Returns True if the run finished with this recipe and settings. Otherwise `fit` extends, keeps or refuses it."""
    run, stamp = read_run(path), path / _STAMP
    if run is None or run.record["status"] not in _DONE or not stamp.is_file():
        return False
    return stamp.read_text() == _stamp(recipe) and not _length_mismatches(run, recipe)


def _length_mismatches(run: StoredRun, recipe: Recipe) -> list[str]:
    """Returns the lengths, such as `epochs=3`, at which a finished run differs from the recipe."""
    had = run.section("config")
    asked = plain(recipe.settings, "settings")
    mismatches = [f"{k}={had.get(k)}" for k in ("epochs", "steps") if k in asked and had.get(k) != asked[k]]
    return mismatches if run.record["status"] == "finished" else []


def _stamp(recipe: Recipe) -> str:
    text = recipe.build if isinstance(recipe.build, bytes) else recipe.build.file.read_bytes()
    settings = sorted(plain(recipe.settings, "settings").items())
    return blake2b(text + repr((settings, recipe.deterministic)).encode(), digest_size=16).hexdigest()


def _metric_and_mode(runs: list[StoredRun], metric: str | None, mode: str | None) -> tuple[str, Any]:
    best = next((run.best for run in runs if run.best), {})
    columns = {name for run in runs for line in run.lines() for name in line}
    names = sorted(name for name in columns if is_result(name))
    metric = metric or best.get("monitor") or ("valid_loss" if "valid_loss" in names else "train_loss")
    if runs and metric not in names:
        raise ConfigError(f"the runs have no {metric} to compare. Give one of {', '.join(names)} as metric (--metric).")
    mode = mode or (best.get("mode") if metric == best.get("monitor") else None) or _MODES.get(metric.split("_")[-1])
    if not mode:
        raise ConfigError(
            f'say whether a higher {metric} is better, with mode="max" or "min" (--mode). The runs are kept.'
        )
    return metric, mode


def _result(run: StoredRun | str, metric: str) -> Result:
    if isinstance(run, str):
        return Result(None, run)
    lines = run.lines()
    # With no best step, use the history's last row: the log's last line may be the mean of a single batch.
    row = next((line for line in lines if line["step"] == run.best["step"]), {}) if run.best else run.section("last")
    return Result(None, f"its {metric} is not finite") if row.get(metric) is None else Result(row[metric], None, lines)
