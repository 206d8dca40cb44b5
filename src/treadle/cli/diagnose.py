"""`treadle check`, `profile`, `verify`, `find-lr` and `find-batch-size`."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import treadle
from treadle.cli.flags import Load, Parsed, flag, parse, reserve_stdout_for_json
from treadle.runs.progress import safe_print


class Tool(NamedTuple):
    """A diagnostic command. `run` returns its report, and whether it found anything wrong."""

    help: str
    run: Callable[[Parsed], tuple[Any, bool]]
    flags: list[inspect.Parameter]


def diagnose(tool: Tool, load: Load, arguments: list[str], command: str) -> int:
    """Print a tool's report, and return the exit status."""
    with reserve_stdout_for_json(arguments):
        report, is_wrong = tool.run(parse(load, [*tool.flags, _JSON], arguments, command))
    safe_print(json.dumps(report.as_dict(), indent=2) if "--json" in arguments else str(report))
    return int(is_wrong)


def _check(parsed: Parsed) -> tuple[Any, bool]:
    given = parsed.values
    report = treadle.check(parsed.job(), ignore=given["ignore"], seconds=given["for_seconds"], quiet=True)
    return report, bool(report.findings)


def _profile(parsed: Parsed) -> tuple[Any, bool]:
    given = parsed.values
    return treadle.profile(parsed.job(), seconds=given["for_seconds"], trace=given["trace"], quiet=True), False


def _verify(parsed: Parsed) -> tuple[Any, bool]:
    steps = parsed.values["for_steps"]
    report = treadle.verify(parsed.build, parsed.settings, steps=steps, quiet=True, **parsed.seeding)
    return report, not report.exact


def _find_lr(parsed: Parsed) -> tuple[Any, bool]:
    given = parsed.values
    sweep = {"start": given["from_lr"], "end": given["to_lr"], "steps": given["for_steps"]}
    report = treadle.find_lr(parsed.job(), **sweep, phase=given["of_phase"], quiet=True)
    if given["plot"]:
        report.plot(given["plot"])
    return report, report.suggestion is None


def _find_batch_size(parsed: Parsed) -> tuple[Any, bool]:
    report = treadle.find_batch_size(parsed.job(), most=parsed.values["up_to"], quiet=True)
    return report, report.largest is None


# Flags have names like `--for-steps` so that they do not clash with a recipe's own settings, such as `--steps`.
_JSON = flag("json", bool, False, None, "Print the report as JSON.")
TOOLS = {
    "check": Tool(
        "look for mistakes that keep a recipe from learning",
        _check,
        [
            flag("ignore", tuple[str, ...], (), "CODE [CODE ...]", "Findings to leave out."),
            flag("for_seconds", float, 30, "S", "About the longest that trial steps may take. (default: 30)"),
        ],
    ),
    "profile": Tool(
        "measure where a recipe's time goes, and what would help",
        _profile,
        [
            flag("for_seconds", float, 10, "S", "About how long to measure for. (default: 10)"),
            flag("trace", Path | None, None, "FILE", "Write a torch.profiler trace of a few steps."),
        ],
    ),
    "verify": Tool(
        "show that a recipe repeats and resumes exactly",
        _verify,
        [flag("for_steps", int, 12, "N", "The steps to compare. (default: 12)")],
    ),
    "find-lr": Tool(
        "suggest a learning rate",
        _find_lr,
        [
            flag("from_lr", float, 1e-6, "LR", "The first rate. (default: 1e-6)"),
            flag("to_lr", float, 10, "LR", "The last rate. (default: 10)"),
            flag("for_steps", int, 100, "N", "The steps between them. (default: 100)"),
            flag("of_phase", str | None, None, "NAME", "Of several optimizers, which. (default: the first)"),
            flag("plot", Path | None, None, "FILE", "Draw the loss against the rate."),
        ],
    ),
    "find-batch-size": Tool(
        "find the largest batch that fits in memory",
        _find_batch_size,
        [flag("up_to", int, 65_536, "N", "The largest size to try. (default: 65536)")],
    ),
}
