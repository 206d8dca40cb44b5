"""`treadle train`."""

from pathlib import Path

from treadle.cli.flags import Load, flag, parse


def train(load: Load, arguments: list[str], name: str, command: str) -> None:
    """Train the recipe that `load` gives, in `runs/<name>` unless it or a flag says otherwise."""
    own = [
        flag("run_dir", Path | None, None, "DIR", f"Where the run is kept. (default: runs/{name})"),
        flag("accept_changes", tuple[str, ...], (), "NAME [NAME ...]", "Continue a run despite these changes."),
    ]
    parsed = parse(load, own, arguments, command)
    job = parsed.job()
    options = {"run_dir": parsed.values["run_dir"] or job.options.get("run_dir") or Path("runs", name)}
    if parsed.values["accept_changes"]:
        options["accept_changes"] = parsed.values["accept_changes"]
    job.fit(**options)
