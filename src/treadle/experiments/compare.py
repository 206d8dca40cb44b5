"""`compare`: every setting on several seeds, each an ordinary run in a process of its own."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

from treadle.core.errors import ConfigError, TreadleError, note, one_of, whole_number
from treadle.core.seeds import checked_seed
from treadle.diagnose.fresh import Recipe, Starter, recipe_of
from treadle.experiments.comparison import Compared, Result, compared
from treadle.runs.experiment import plain
from treadle.runs.files import replacing
from treadle.runs.report.page import shown
from treadle.runs.stored import StoredRun, read_run
from treadle.training.recipe import Build, settings_of

_STAMP = ".compared"  # in a run's directory: the recipe that it was last found to be a run of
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
    """Train each combination of the values in `vary` on each seed, and set it against the first.

    Args:
        vary: Settings of `build`, each with the values to try.
        seeds: How many, from 0; or which.
        settings: Keywords for `build` that stay fixed.
        run_dir: The runs are kept in `<run_dir>/<setting>/seed-<n>`. Those that are finished are not run again.
        metric, mode: A column to compare, at each run's best point, and whether less or more is better. By default, the
            runs' own monitor, or without validation the last training loss.
    """
    one_of("mode", mode, (None, "min", "max"))
    chosen = range(whole_number("seeds", seeds)) if isinstance(seeds, int) else dict.fromkeys(map(checked_seed, seeds))
    base, folder = recipe_of(build, settings, 0, deterministic, "compare"), Path(run_dir).expanduser()
    combinations = _combinations(build, vary, base.settings)
    # Seed by seed, so that a comparison that is cut short has whole pairs.
    planned = {
        (name, seed): (base.changed(values, seed), folder / _folder_name(name) / f"seed-{seed}")
        for seed, (name, values) in itertools.product(chosen, combinations.items())
    }
    runs = dict(zip(planned, _completed(list(planned.values()), quiet), strict=True))
    metric, mode = _measure([run for run in runs.values() if isinstance(run, StoredRun)], metric, mode)
    results = [
        (name, plain(values, "vary"), {seed: _result(runs[name, seed], metric) for seed in chosen})
        for name, values in combinations.items()
    ]
    report = compared(results, metric, mode)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "comparison.json", durably=False) as file:
        file.write(json.dumps(report.as_dict(), indent=2).encode() + b"\n")
    report.plot(folder / "comparison.png")
    return report._shown(quiet)


def _completed(planned: list[tuple[Recipe, Path]], quiet: bool) -> list[StoredRun | str]:
    """Each run, trained if it has not been; or why it failed."""
    done = [each for each in planned if _is_done(*each)]
    with contextlib.closing(Starter()) as starter:
        # Data or imported code may have changed. Before new runs join old ones, an old one is asked to continue.
        if done and len(done) < len(planned) and _failure(starter, *done[0], quiet=True):
            done = []
        outcomes = []
        for number, (recipe, path) in enumerate(planned, 1):
            failure = None
            if (recipe, path) not in done:
                if not quiet:
                    note(f"Run {number} of {len(planned)}: {path}")
                failure = _failure(starter, recipe, path, quiet=quiet)
            outcomes.append(failure or read_run(path) or "its run.json cannot be read")
    return outcomes


def _failure(starter: Starter, recipe: Recipe, path: Path, *, quiet: bool) -> str | None:
    """Train or continue a run, and say what keeps it from counting."""
    try:
        starter.call(_train, recipe, path.absolute(), shows_output=not quiet)
    except TreadleError as error:
        return str(error).strip().splitlines()[-1] if str(error).startswith("Traceback") else str(error)
    if (run := read_run(path)) is None or run.record["status"] not in _DONE:
        return "it stopped before its end"
    others = _other_lengths(run, recipe)
    others += ["deterministic=False"] * (recipe.deterministic and not run.record.get("deterministic"))
    if others:
        return f"{path} was trained with {others[0]}. Give another run_dir (--run-dir)."
    (path / _STAMP).write_text(_stamp(recipe))
    return None


def _train(recipe: Recipe, path: Path) -> None:
    recipe.job().fit(run_dir=path)


def _combinations(
    build: Build, vary: Mapping[str, Iterable[Any]], fixed: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """By name, as in `lr=0.1, width=8`."""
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
    return {", ".join(f"{k}={shown(plain(v, k)) or v!s}" for k, v in each.items()): each for each in combinations}


def _folder_name(name: str) -> str:
    """One folder on any system, whatever the values hold, and another for each name even where case is ignored."""
    text = name.replace(", ", ",")
    safe = re.sub(r"[^a-z0-9=,._+-]", "_", text.lower()).rstrip(".")[:80]
    return safe if safe == text else f"{safe}-{blake2b(name.encode(errors='replace'), digest_size=3).hexdigest()}"


def _is_done(recipe: Recipe, path: Path) -> bool:
    """If the recipe's text or a setting has changed, the run itself decides whether it is extended, kept or refused."""
    run, stamp = read_run(path), path / _STAMP
    if run is None or run.record["status"] not in _DONE or not stamp.is_file():
        return False
    return stamp.read_text() == _stamp(recipe) and not _other_lengths(run, recipe)


def _other_lengths(run: StoredRun, recipe: Recipe) -> list[str]:
    """As in `epochs=3`, where a run has finished at another length than the recipe's."""
    had, asked = run.section("config"), plain(recipe.settings, "settings")
    others = [f"{k}={had.get(k)}" for k in ("epochs", "steps") if k in asked and had.get(k) != asked[k]]
    return others if run.record["status"] == "finished" else []


def _stamp(recipe: Recipe) -> str:
    text = recipe.build if isinstance(recipe.build, bytes) else recipe.build.file.read_bytes()
    settings = sorted(plain(recipe.settings, "settings").items())
    return blake2b(text + repr((settings, recipe.deterministic)).encode(), digest_size=16).hexdigest()


def _measure(runs: list[StoredRun], metric: str | None, mode: str | None) -> tuple[str, Any]:
    best = next((run.best for run in runs if run.best), {})
    names = sorted(
        {name for run in runs for line in run.lines() for name in line if name.startswith(("train_", "valid_"))}
    )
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
    # Without a best point it is the history's last row. The log's last line may be the mean of a single batch.
    row = next((line for line in lines if line["step"] == run.best["step"]), {}) if run.best else run.section("last")
    return Result(None, f"its {metric} is not finite") if row.get(metric) is None else Result(row[metric], None, lines)
