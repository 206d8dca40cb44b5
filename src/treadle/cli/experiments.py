"""`treadle compare`, `runs`, `report` and `export`."""

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any, Literal

import treadle
from treadle.cli.flags import Load, flag, parse
from treadle.core.errors import ConfigError, whole_number
from treadle.diagnose.report import columns
from treadle.runs.progress import Progress
from treadle.runs.report.page import overview
from treadle.runs.stored import find_runs


def compare(load: Load, arguments: list[str], name: str, command: str) -> int:
    """Returns the exit status, which is 1 if any run failed."""
    own = [
        flag("vary", tuple[str, ...], (), "SETTING=A,B [...]", "The values to try. The first is the baseline."),
        flag("seeds", int, 3, "N", "How many seeds each is trained on, from --seed. (default: 3)"),
        flag("run_dir", Path | None, None, "DIR", f"Where the runs are kept. (default: runs/{name}-compare)"),
        flag("metric", str | None, None, "COLUMN", "What to compare. (default: the runs' monitor)"),
        flag("mode", Literal["min", "max"] | None, None, None, "Whether less or more of it is better."),
        flag("json", bool, False, None, "Print the result as JSON."),
    ]
    arguments, varied = _without_vary(arguments)
    firsts = [part for setting, texts in varied.items() for part in _as_flags(setting, texts[0])]
    with contextlib.redirect_stdout(sys.stderr) if "--json" in arguments else contextlib.nullcontext():
        parsed = parse(load, own, arguments + firsts, command)
        if not varied:
            raise ConfigError("say what to compare, as in: --vary lr=1e-3,3e-3")
        # Each value is read as its flag would be.
        vary = {
            setting: [
                parse(lambda: parsed.build, own, arguments + firsts + _as_flags(setting, text), command).values[setting]
                for text in texts
            ]
            for setting, texts in varied.items()
        }
    given, first = parsed.values, parsed.seeding["seed"]
    folder = given["run_dir"] or Path("runs", f"{name}-compare")
    report = treadle.compare(
        parsed.build,
        vary,
        seeds=range(first, first + whole_number("--seeds", given["seeds"])),
        settings=parsed.settings,
        run_dir=folder,
        metric=given["metric"],
        mode=given["mode"],
        deterministic=given["deterministic"],
        quiet=given["json"],
    )
    Progress().say(json.dumps(report.as_dict(), indent=2) if given["json"] else f"\nPlot: {folder / 'comparison.png'}")
    return int(any(each.failures for each in report.results))


def describe(commands: Any) -> None:
    runs = commands.add_parser("runs", help="list runs, with their status, best score and the settings that differ")
    report = commands.add_parser("report", help="write the HTML report of one run, or of several")
    for parser in (runs, report):
        parser.add_argument("paths", type=Path, nargs="*", default=[Path("runs")], help="runs, or folders of them")
    runs.add_argument("--json", action="store_true", help="print them as JSON")
    report.add_argument("--out", "-o", type=Path, metavar="FILE", help="default: report.html, in the one path or here")
    export = commands.add_parser("export", help="write a run's weights as safetensors")
    export.add_argument("run_dir", type=Path)
    export.add_argument("path", type=Path, nargs="?", help="default: model.safetensors, in the run's directory")
    export.add_argument("--which", choices=("best", "last"), help="default: the best, if the run has one")


def run(options: argparse.Namespace) -> None:
    say = Progress().say
    if options.command == "report":
        say(f"Wrote {treadle.report(options.paths, options.out)}.")
    elif options.command == "export":
        say(f"Wrote {treadle.export(options.run_dir, options.path, options.which)}.")
    elif options.json:
        say(
            json.dumps(
                [run.record | {"path": str(run.path), "status": run.status} for run in find_runs(options.paths)],
                indent=2,
            )
        )
    else:
        rows = [
            [cell if cell.isprintable() else ascii(cell) for cell in row] for row in overview(find_runs(options.paths))
        ]
        say("\n".join(columns(rows)))


def _without_vary(arguments: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The other arguments, and the texts for each setting. `--vary` may come several times."""
    others, varied, is_inside = list[str](), dict[str, list[str]](), False
    for argument in (
        part for each in arguments for part in (each.split("=", 1) if each.startswith("--vary=") else [each])
    ):
        is_inside = argument == "--vary" or (is_inside and not argument.startswith("-"))
        if not is_inside:
            others.append(argument)
        elif argument != "--vary":
            setting, has_values, texts = argument.partition("=")
            if not has_values:
                raise ConfigError(f"--vary takes a setting and its values, as in lr=1e-3,3e-3, and not {argument}.")
            varied.setdefault(setting.replace("-", "_"), []).extend(texts.split(","))
    return others, varied


def _as_flags(setting: str, text: str) -> list[str]:
    name = setting.replace("_", "-")
    if text.lower() in ("true", "false"):
        return [f"--{name}" if text.lower() == "true" else f"--no-{name}"]
    return [f"--{name}", *text.split()]
