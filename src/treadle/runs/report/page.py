"""The page for one run, or for several side by side."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.runs.experiment import flattened
from treadle.runs.files import replacing, writing
from treadle.runs.history import panels_of
from treadle.runs.report.chart import Curve, chart
from treadle.runs.report.markup import Markup, table, tag
from treadle.runs.stored import Line, StoredRun, differing_settings

FILE = "report.html"
_MARK = b"<!doctype html><!-- treadle -->"  # how a page that may be replaced begins

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1380px; margin: 2rem auto; padding: 0 1.2rem }
h1 { font-size: 1.6rem; margin-bottom: .2rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
section, .charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr)); gap: 0 2rem }
section { grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)) }
figure { margin: 0 0 1rem } figcaption { font-weight: 600; overflow-wrap: anywhere }
figure p { margin: 0; font-size: .85rem }
figure span { margin-right: 1em; display: inline-block }
i { display: inline-block; width: 14px; height: 4px; margin: 0 5px 3px 0 }
svg text { fill: currentColor; opacity: .7; font-size: 11px } svg line { stroke: #8884 }
polyline { fill: none; stroke-width: 1.7; stroke-linejoin: round } .best { fill: transparent; stroke-width: 2 }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #8883 }
.matrix td, .matrix th { text-align: right; padding: .25rem .5rem; font-size: .85rem; border: 0 }
"""
_PACE = {"lr": "learning rate", "examples_per_s": "examples a second", "data_wait": "waiting for data"}
_USAGE = {"cpu_cores": "cores in use", "memory_mib": "memory, MiB", "accelerator_busy": "accelerator busy"}
_ABOUT = ("seed", "device", "hardware", "ranks", "threads", "deterministic", "versions", "git", "started", "updated")


def write_page(runs: Sequence[StoredRun], path: Path) -> bool:
    """Returns whether it did. It does not over a file of someone else's."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            if file.read(len(_MARK)) not in (_MARK, b""):
                return False
    with replacing(path, durably=False) as written:
        written.write(_page(runs))
    return True


def _page(runs: Sequence[StoredRun]) -> bytes:
    title = runs[0].path.resolve().name if len(runs) == 1 else f"{len(runs)} runs"
    body = [tag("h1", title), *(_one(runs[0]) if len(runs) == 1 else _several(runs))]
    head = [
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        ),
        tag("title", f"{title} - Treadle"),
        tag("style", Markup(_STYLE)),
    ]
    return _MARK + tag("html", tag("head", *head), tag("body", *body), lang="en").encode(errors="backslashreplace")


def overview(runs: Sequence[StoredRun]) -> list[list[str]]:
    """A table of runs, with the settings in which they differ. Its first row is its head."""
    names = differing_settings(runs)
    rows = [
        [run.path.as_posix(), run.status, shown(run.record.get("step")), _score(run)]
        + [shown(run.settings.get(name)) for name in names]
        for run in runs
    ]
    return [["run", "status", "step", "best", *names], *rows]


def shown(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _one(run: StoredRun) -> Iterator[Markup]:
    standing = f"{run.status.capitalize()} at step {run.record.get('step') or 0}."
    yield tag("p", standing, f" Best: {_score(run)}, at step {run.best.get('step')}." * bool(run.best))
    yield from _warnings([run])
    yield from _charts([run])
    with contextlib.suppress(KeyError, TypeError, IndexError, ValueError):  # a record that was edited
        yield from list(_errors(run))
    about = flattened({name: run.record[name] for name in _ABOUT if run.record.get(name) is not None})
    changes = []
    with contextlib.suppress(KeyError, TypeError):
        changes = [(f"from step {c['step']}: {c['name']}", c["new"]) for c in run.record.get("changes") or ()]
    parts = {"Config": [*flattened(run.section("config")).items(), *changes], "Environment": list(about.items())}
    tables = [(title, table(None, [(k, shown(v)) for k, v in rows])) for title, rows in parts.items() if rows]
    yield tag("section", *(tag("div", tag("h2", title), rows) for title, rows in tables))


def _several(runs: Sequence[StoredRun]) -> Iterator[Markup]:
    head, *rows = overview(runs)
    yield table(head, rows)
    yield from _warnings(runs)
    yield from _charts(runs)
    differing = differing_settings(runs)
    yield tag("h2", "In common")
    yield table(None, [(name, shown(value)) for name, value in runs[0].settings.items() if name not in differing])
    yield tag("h2", "Versions")
    names = list(runs[0].section("versions"))
    yield table(["run", *names], [[run.path.as_posix(), *map(run.section("versions").get, names)] for run in runs])


def _warnings(runs: Sequence[StoredRun]) -> Iterator[Markup]:
    rows = [[run.path.as_posix(), *pair][len(runs) == 1 :] for run in runs for pair in run.section("warnings").items()]
    if rows:
        yield from (tag("h2", "Warnings"), table(None, rows))


def _charts(runs: Sequence[StoredRun]) -> Iterator[Markup]:
    logs = [run.lines() for run in runs]
    learning: dict[str, list[Curve]] = {}
    for number, (run, lines) in enumerate(zip(runs, logs, strict=True)):
        for quantity, columns in panels_of({name: None for line in lines for name in line}).items():
            for place, (label, column) in enumerate(columns.items()):
                best = (run.best["step"], run.best["score"]) if run.best.get("monitor") == column else None
                if len(runs) == 1:
                    curve = Curve(label, _points(lines, column), place + ("train" not in columns), best=best)
                else:
                    is_faint = label == "train" and len(columns) > 1
                    curve = Curve(f"{run.path.as_posix()} {label}", _points(lines, column), number, is_faint, best)
                learning.setdefault(quantity, []).append(curve)
    if learning:
        yield from (tag("h2", "Learning"), tag("div", *(chart(*pair) for pair in learning.items()), class_="charts"))
    pace = []
    for column, title in (_PACE | _USAGE).items():
        labels = [run.path.as_posix() * (len(runs) > 1) for run in runs]
        curves = [Curve(labels[k], points, k) for k, lines in enumerate(logs) if (points := _points(lines, column))]
        if curves:
            pace.append(chart(title, curves, from_zero=True, is_share=column in ("data_wait", "accelerator_busy")))
    if pace:
        yield from (tag("h2", "Rate and speed"), tag("div", *pace, class_="charts"))


def _errors(run: StoredRun) -> Iterator[Markup]:
    """Those of the best model, on the first validation set."""
    analysis, classes = run.section("analysis"), _classes(run.path)

    def name(number: int) -> str:
        return classes[number] if number < len(classes) else str(number)

    parts = []
    if matrix := analysis.get("confusion"):
        head = tag("tr", tag("th", "true \\ predicted"), *(tag("th", name(k)) for k in range(len(matrix))))
        rows = [tag("tr", tag("th", name(k)), *_shaded(row, k)) for k, row in enumerate(matrix)]
        drawn = tag("div", tag("table", head, *rows, class_="matrix"), class_="wide")
        parts.append(tag("div", tag("h2", "What the best model confuses"), drawn, style="min-width:0"))
    if worst := analysis.get("worst"):
        cells = [(e["index"], f"{e['loss']:.3g}", name(e["target"]), name(e["predicted"])) for e in worst]
        listed = table(["index", "cross-entropy", "true", "predicted"], cells)
        parts.append(tag("div", tag("h2", "Its worst validation examples"), listed))
    if parts:
        yield tag("section", *parts)


def _shaded(row: list[int], right: int) -> Iterator[Markup]:
    for place, count in enumerate(row):
        depth = 0.6 * (count / max(sum(row), 1)) ** 0.5
        yield tag(
            "td", count or "", style=f"background:rgba({'26,158,102' if place == right else '214,51,108'},{depth:.2f})"
        )


def _classes(path: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return list(map(str, json.loads((path / "encoding.json").read_bytes())["classes"]))
    return []


def _points(lines: list[Line], column: str) -> list[tuple[float, float]]:
    return [(line["step"], line[column]) for line in lines if column in line]


def _score(run: StoredRun) -> str:
    score = run.best.get("score")
    return f"{run.best.get('monitor')} {score:#.4g}" if isinstance(score, int | float) else ""
