"""`treadle train`."""

from pathlib import Path

from treadle.cli.flags import Load, flag, parse
from treadle.cli.launch import launch
from treadle.core.errors import whole_number
from treadle.core.ranks import ranks


def train(load: Load, arguments: list[str], name: str, command: str, argv: list[str]) -> int:
    """Train a recipe, by default in `runs/<name>`, and return the exit status. `--ranks` relaunches `argv`."""
    own = [
        flag("run_dir", Path | None, None, "DIR", f"Where the run is kept. (default: runs/{name})"),
        flag("accept_changes", tuple[str, ...], (), "NAME [NAME ...]", "Continue a run despite these changes."),
        flag("ranks", int, 1, "N", "Train in so many processes, one for each accelerator. (default: 1)"),
    ]
    parsed = parse(load, own, arguments, command)
    if (wanted := whole_number("--ranks", parsed.values["ranks"])) > 1 and ranks() == 1:
        return launch(wanted, argv)
    job = parsed.job()
    options = {"run_dir": parsed.values["run_dir"] or job.options.get("run_dir") or Path("runs", name)}
    if parsed.values["accept_changes"]:
        options["accept_changes"] = parsed.values["accept_changes"]
    job.fit(**options)
    return 0
