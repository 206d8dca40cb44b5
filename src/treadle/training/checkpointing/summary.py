"""What people are told of a run: the entries of run.json, and the line that is printed on resuming."""

import math
from collections.abc import Mapping
from typing import Any

from treadle.runs.experiment import Change, flattened
from treadle.training.checkpointing.run_state import RunState


def summary_of(run: RunState) -> dict[str, Any]:
    """The entries of run.json that change as the run goes on."""
    best = run.best_model
    last = {name: column[-1] for name, column in run.history.items() if name.startswith(("train_", "valid_"))}
    return {
        "last": {name: value for name, value in last.items() if value is not None and math.isfinite(value)},
        "step": run.position.step,
        "epoch": run.position.epoch,
        "skipped": run.position.skipped,
        "best": best and {key: best.get(key) for key in ("monitor", "mode", "score", "epoch", "step")},
        "analysis": best and best.get("analysis"),
    }


def resume_line(run: RunState, changes: list[Change], saved_on: Mapping[str, Any], now_on: Mapping[str, Any]) -> str:
    """`saved_on` and `now_on` are the environments: versions, device and threads."""
    path, position = run.config.run_dir, run.position
    place = f"step {position.step}, after {position.epoch} {'epoch' if position.epoch == 1 else 'epochs'}"
    if run.stopped_early:
        return f"{path} stopped early at {place}: nothing to train. For a new run, use another directory."
    if run.is_over:
        return f"{path} finished at {place}: nothing to train. Ask for more, or use another directory."
    line = f"Resuming {path} from {place}."
    if changes:
        line += f" Accepted changes: {', '.join(change.name for change in changes)}."
    old, new = flattened(saved_on), flattened(now_on)
    differing = [name for name in new if name in old and old[name] != new[name]]
    if differing:
        line += " Rounding may differ: " + ", ".join(f"{k.rpartition('.')[2]} was {old[k]}" for k in differing) + "."
    return line
