"""Collects what the report shows of one run or of several. `page.html.jinja` lays it out."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.runs.experiment import flattened
from treadle.runs.files import replacing, writing
from treadle.runs.history import panels_of
from treadle.runs.media import FOLDER
from treadle.runs.report.chart import Chart, Curve, Point, colour
from treadle.runs.report.media import media_to_show
from treadle.runs.stored import Line, StoredRun, as_text, differing_settings, overview

FILE = "report.html"
_HEADER = b"<!doctype html><!-- treadle -->"  # marks a file as a report, which may be replaced
_SPEED = {"lr": "learning rate", "examples_per_s": "examples a second", "data_wait": "waiting for data"}
_SPEED |= {"count_per_s": "count a second", "grad_norm": "gradient norm"}
_MAX_CHARTS = 60  # of losses and metrics
_USAGE = {"cpu_cores": "cores in use", "memory_mib": "memory, MiB", "accelerator_busy": "accelerator busy"}
_ABOUT = ("seed", "device", "hardware", "ranks", "threads", "deterministic", "versions", "git", "started", "updated")
_GREEN, _RED = "26,158,102", "214,51,108"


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
    logs = [run.lines() for run in runs]
    learning = _learning_charts(runs, logs)
    heading = "Learning" if len(learning) <= _MAX_CHARTS else f"Learning: {_MAX_CHARTS} of {len(learning):,} charts"
    if len(learning) > _MAX_CHARTS:  # the monitored column is among those shown
        learning.sort(key=lambda chart: not any(curve.best for curve in chart.curves))
    charts = {heading: learning[:_MAX_CHARTS], "Rate and speed": list(_speed_charts(runs, logs))}
    content = _one_run(runs[0]) if len(runs) == 1 else _several_runs(runs)
    with replacing(path, durably=False) as file:
        file.write(_HEADER + load_template().render(content, charts=charts).encode(errors="backslashreplace"))
    return True


def _one_run(run: StoredRun) -> dict[str, Any]:
    summary = f"{run.status.capitalize()} at step {run.record.get('step') or 0}."
    if run.best:
        summary += f" Best: {run.best_text}, at step {run.best['step']}."
    config = [(name, as_text(value)) for name, value in flattened(run.section("config")).items()]
    with contextlib.suppress(KeyError, TypeError):  # run.json may have been edited
        config += [(f"from step {c['step']}: {c['name']}", as_text(c["new"])) for c in run.record.get("changes") or ()]
    about = flattened({name: run.record[name] for name in _ABOUT if run.record.get(name) is not None})
    tables = {"Config": config, "Environment": [(name, as_text(value)) for name, value in about.items()]}
    warnings = run.section("warnings").items()
    content = {"title": run.path.resolve().name, "summary": summary, "warnings": warnings, "tables": tables}
    return content | {"media": media_to_show(run.path)} | _errors(run)


def _several_runs(runs: Sequence[StoredRun]) -> dict[str, Any]:
    differing = differing_settings(runs)
    packages = list(runs[0].section("versions"))
    return {
        "title": f"{len(runs)} runs",
        "overview": overview(runs),
        "warnings": [(run.name, *warning) for run in runs for warning in run.section("warnings").items()],
        "common": [(name, as_text(value)) for name, value in runs[0].settings.items() if name not in differing],
        "versions": [["run", *packages], *([run.name, *map(run.section("versions").get, packages)] for run in runs)],
    }


def _learning_charts(runs: Sequence[StoredRun], logs: list[list[Line]]) -> list[Chart]:
    """Returns a chart for each loss and metric. One run has a colour for each data set; several have one each."""
    curves: dict[str, list[Curve]] = {}
    for run_number, (run, lines) in enumerate(zip(runs, logs, strict=True)):
        for quantity, columns in panels_of({name: None for line in lines for name in line}).items():
            first_colour = 0 if "train" in columns else 1
            for set_number, (label, column) in enumerate(columns.items(), first_colour):
                best = (run.best["step"], run.best["score"]) if run.best.get("monitor") == column else None
                if len(runs) == 1:
                    curve = Curve(label, _points(lines, column), colour(set_number), best=best)
                else:
                    opacity = 0.4 if label == "train" and len(columns) > 1 else 1
                    curve = Curve(f"{run.name} {label}", _points(lines, column), colour(run_number), opacity, best)
                curves.setdefault(quantity, []).append(curve)
    return [Chart(quantity, group) for quantity, group in curves.items()]


def _speed_charts(runs: Sequence[StoredRun], logs: list[list[Line]]) -> Iterator[Chart]:
    labels = [run.name for run in runs] if len(runs) > 1 else [""]
    for column, title in (_SPEED | _USAGE).items():
        curves = [Curve(labels[k], _points(lines, column), colour(k)) for k, lines in enumerate(logs)]
        if curves := [curve for curve in curves if curve.points]:
            yield Chart(title, curves, from_zero=True, is_share=column in ("data_wait", "accelerator_busy"))


def _points(lines: list[Line], column: str) -> list[Point]:
    return [(line["step"], line[column]) for line in lines if column in line]


def _errors(run: StoredRun) -> dict[str, Any]:
    """Returns the best model's confusion matrix and worst examples, on the first validation set."""
    classes = []
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        classes = list(map(str, json.loads((run.path / "encoding.json").read_bytes())["classes"]))

    def name(label: int) -> str:
        return classes[label] if label < len(classes) else str(label)

    with contextlib.suppress(KeyError, TypeError, IndexError, ValueError):  # run.json may have been edited
        matrix = run.section("analysis").get("confusion") or ()
        worst = run.section("analysis").get("worst") or ()
        return {
            "confusion": [(name(target), list(_shaded(row, target))) for target, row in enumerate(matrix)],
            "worst": [(e["index"], f"{e['loss']:.3g}", name(e["target"]), name(e["predicted"])) for e in worst],
        }
    return {}


def _shaded(row: list[int], target: int) -> Iterator[tuple[int, str]]:
    """Yields each count in a row of the confusion matrix, with its cell's colour."""
    for predicted, count in enumerate(row):
        opacity = 0.6 * (count / max(sum(row), 1)) ** 0.5
        yield count, f"rgba({_GREEN if predicted == target else _RED},{opacity:.2f})"
