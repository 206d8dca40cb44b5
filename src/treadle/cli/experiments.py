"""`treadle compare`, `runs`, `report` and `export`."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any, Literal

import treadle
from treadle.cli.flags import Load, flag, parse, reserve_stdout_for_json
from treadle.core.errors import ConfigError, whole_number
from treadle.diagnose.report import columns
from treadle.runs.location import local_path, runs_at
from treadle.runs.progress import safe_print
from treadle.runs.stored import overview


def compare(load: Load, arguments: list[str], name: str, command: str) -> int:
    """Run `treadle compare`. Returns the exit status, which is 1 if any run failed."""
    own = [
        flag("vary", tuple[str, ...], (), "SETTING=A,B [...]", "The values to try. The first is the baseline."),
        flag("seeds", int, 3, "N", "How many seeds each is trained on, from --seed. (default: 3)"),
        flag("run_dir", str | None, None, "DIR", f"Where the runs are kept. (default: runs/{name}-compare)"),
        flag("metric", str | None, None, "COLUMN", "What to compare. (default: the runs' monitor)"),
        flag("mode", Literal["min", "max"] | None, None, None, "Whether less or more of it is better."),
        flag("json", bool, False, None, "Print the result as JSON."),
    ]
    arguments, varied = _extract_vary(arguments)
    baseline = arguments + [part for setting, texts in varied.items() for part in _as_flags(setting, texts[0])]
    with reserve_stdout_for_json(arguments):
        parsed = parse(load, own, baseline, command)
        if not varied:
            raise ConfigError("say what to compare, as in: --vary lr=1e-3,3e-3")
        vary = {}
        for setting, texts in varied.items():  # parse each value as the setting's own flag would
            variants = [baseline + _as_flags(setting, text) for text in texts]
            vary[setting] = [parse(lambda: parsed.build, own, flags, command).values[setting] for flags in variants]
    given = parsed.values
    first_seed = parsed.seeding["seed"]
    folder = local_path(given["run_dir"] or Path("runs", f"{name}-compare"), "the run_dir of a comparison")
    report = treadle.compare(
        parsed.build,
        vary,
        seeds=range(first_seed, first_seed + whole_number("--seeds", given["seeds"])),
        settings=parsed.settings,
        run_dir=folder,
        metric=given["metric"],
        mode=given["mode"],
        deterministic=given["deterministic"],
        quiet=given["json"],
    )
    safe_print(json.dumps(report.as_dict(), indent=2) if given["json"] else f"\nPlot: {folder / 'comparison.png'}")
    return int(any(each.failures for each in report.results))


def describe(commands: Any) -> None:
    runs = commands.add_parser("runs", help="list runs, with their status, best score and the settings that differ")
    report = commands.add_parser("report", help="write the HTML report of one run, or of several")
    for parser in (runs, report):
        parser.add_argument("paths", nargs="*", default=["runs"], help="runs, or folders of them, here or at a URL")
    runs.add_argument("--json", action="store_true", help="print them as JSON")
    report.add_argument("--out", "-o", metavar="FILE", help="default: report.html, in the one path or here")
    export = commands.add_parser("export", help="write a run's weights as safetensors")
    export.add_argument("run_dir", help="a folder or a URL")
    export.add_argument("path", nargs="?", help="default: model.safetensors, in the run's directory, or here for a URL")
    export.add_argument("--which", type=_which, metavar="best|last|STEP", help="default: the best, if the run has one")


def run(options: argparse.Namespace) -> None:
    if options.command == "report":
        safe_print(f"Wrote {treadle.report(options.paths, options.out)}.")
    elif options.command == "export":
        safe_print(f"Wrote {treadle.export(options.run_dir, options.path, options.which)}.")
    elif options.json:
        records = [run.record | {"path": run.name, "status": run.status} for run in runs_at(options.paths)]
        safe_print(json.dumps(records, indent=2))
    else:
        rows = overview(runs_at(options.paths))
        safe_print("\n".join(columns([cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows)))


def _which(text: str) -> str | int:
    if not text.isdecimal() and text not in ("best", "last"):
        raise argparse.ArgumentTypeError(f"give best, last, or the number of a step, and not {text!r}")
    return int(text) if text.isdecimal() else text


def _extract_vary(arguments: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Returns the arguments other than `--vary`, which may be repeated, and the values it gives for each setting."""
    others: list[str] = []
    varied: dict[str, list[str]] = {}
    is_vary = False
    split = [each.split("=", 1) if each.startswith("--vary=") else [each] for each in arguments]
    for argument in itertools.chain(*split):
        is_vary = argument == "--vary" or (is_vary and not argument.startswith("-"))
        if not is_vary:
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
