"""Collects what the report shows of one run or of several. `page.html.jinja` lays it out."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.runs.experiment import flattened
from treadle.runs.files import replacing, writing
from treadle.runs.media import FOLDER
from treadle.runs.report.curves import charts_of
from treadle.runs.report.errors import errors_of
from treadle.runs.report.events import failed_step, marks_of, parent_of, trouble_of
from treadle.runs.report.media import media_to_show
from treadle.runs.stored import StoredRun, as_text, differing_settings, overview

FILE = "report.html"
_HEADER = b"<!doctype html><!-- treadle -->"  # marks a file as a report, which may be replaced
_MAX_POINTS, _MAX_POINTS_IN_CURVE, _MAX_CURVES_WITH_DOTS = 60_000, 700, 100  # which keep the charts to about 1 MB
_ABOUT = ("seed", "device", "hardware", "ranks", "threads", "deterministic", "versions", "git", "started", "updated")


@functools.cache
def load_template() -> Any:
    """Returns the compiled template. It escapes every value, and prints nothing for None."""
    import jinja2

    source = Path(__file__).with_name("page.html.jinja").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True, finalize=lambda x: "" if x is None else x)


def prepare(run_dir: Path) -> None:
    """Import now what writing this run's report will need."""
    load_template()
    if (run_dir / FOLDER).is_dir():
        from PIL import Image

        Image.preinit()


def write_page(runs: Sequence[StoredRun], path: Path) -> bool:
    """Write the report. Returns False, and writes nothing, if `path` is a file that Treadle did not write."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if file.read(len(_HEADER)) not in (_HEADER, b""):
                return False
    content = _one_run(runs[0]) if len(runs) == 1 else _several_runs(runs)
    with replacing(path, durably=False) as file:
        file.write(_HEADER + load_template().render(content | _of_logs(runs)).encode(errors="backslashreplace"))
    return True


def _of_logs(runs: Sequence[StoredRun]) -> dict[str, Any]:
    logs = [run.lines() for run in runs]
    with_lines = list(zip(runs, logs, strict=True))
    marks = [mark for run, lines in with_lines for mark in marks_of(run, lines, f"{run.name}, " if runs[1:] else "")]
    charts = charts_of(runs, logs, marks)
    curves = sum(len(chart.curves) for group in charts.values() for chart in group)
    return {
        "charts": charts,
        "max_points": min(max(_MAX_POINTS // max(curves, 1), 8), _MAX_POINTS_IN_CURVE),
        "has_dots": curves <= _MAX_CURVES_WITH_DOTS,
        "troubles": [trouble for run, lines in with_lines if (trouble := trouble_of(run, lines))],
    }


def _one_run(run: StoredRun) -> dict[str, Any]:
    summary = f"{run.status.capitalize()} at step {failed_step(run) or run.record.get('step') or 0}."
    if run.best:
        summary += f" Best: {run.best_text}, at step {run.best['step']}."
    config = [(name, as_text(value)) for name, value in flattened(run.section("config")).items()]
    with contextlib.suppress(KeyError, TypeError):  # run.json may have been edited
        config += [(f"from step {c['step']}: {c['name']}", as_text(c["new"])) for c in run.record.get("changes") or ()]
    about = flattened({name: run.record[name] for name in _ABOUT if run.record.get(name) is not None})
    tables = {"Config": config, "Environment": [(name, as_text(value)) for name, value in about.items()]}
    warnings = run.section("warnings").items()
    content = {"title": run.path.resolve().name, "summary": summary, "warnings": warnings, "tables": tables}
    return content | {"parents": [parent_of(run)], "media": media_to_show(run.path)} | errors_of(run)


def _several_runs(runs: Sequence[StoredRun]) -> dict[str, Any]:
    differing = differing_settings(runs)
    packages = list(runs[0].section("versions"))
    return {
        "title": f"{len(runs)} runs",
        "overview": overview(runs),
        "parents": [f"{run.name}: {parent}" for run in runs if (parent := parent_of(run))],
        "warnings": [(run.name, *warning) for run in runs for warning in run.section("warnings").items()],
        "common": [(name, as_text(value)) for name, value in runs[0].settings.items() if name not in differing],
        "versions": [["run", *packages], *([run.name, *map(run.section("versions").get, packages)] for run in runs)],
    }
