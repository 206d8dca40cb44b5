"""What happened in the course of a run: its fork from a parent, its spikes, and the step that failed."""

from typing import Any

from treadle.runs.commands import explain_command
from treadle.runs.report.chart import Mark
from treadle.runs.stored import Line, StoredRun, as_text

_MAX_LISTED = 10  # spikes


def marks_of(run: StoredRun, lines: list[Line], prefix: str = "") -> list[Mark]:
    marks = [Mark("spike", step, f"{prefix}step {step:,}: {_times(size)}", size) for step, size in _spikes(lines)]
    if (step := failed_step(run)) is not None:
        marks.append(Mark("failure", step, f"{prefix}step {step:,} was not finite"))
    if (step := _as_step(run.section("parent").get("step"))) is not None:
        marks.append(Mark("fork", step, f"{prefix}forked at step {step:,}"))
    return marks


def parent_of(run: StoredRun) -> str:
    """Returns a sentence that names the run which this one is a fork of, or "" if it is none."""
    if not (parent := run.section("parent")).get("run_dir"):
        return ""
    text = f"Forked from {as_text(parent['run_dir'])}"
    if (step := _as_step(parent.get("step"))) is not None:
        text += f" at step {step:,}"
    if skipped := _as_step(parent.get("skip_batches")):
        text += f", skipping {skipped:,} {'batch' if skipped == 1 else 'batches'}"
    return f"{text}, with a new schedule." if parent.get("restart_schedule") is True else f"{text}."


def trouble_of(run: StoredRun, lines: list[Line]) -> dict[str, Any] | None:
    """Returns what went wrong, with the command that explains the step that failed, or else the worst spike."""
    began = _as_step(run.section("parent").get("step")) or 0  # a fork's log begins with its parent's
    spikes = sorted((spike for spike in _spikes(lines) if spike[0] > began), key=lambda spike: -spike[1])
    failed = failed_step(run)
    sentences = [] if failed is None else [f"Step {failed:,} was not finite."]
    if spikes:
        count = "one spike," if len(spikes) == 1 else f"{len(spikes):,} spikes, the worst"
        sentences.append(f"The loss or the gradient norm had {count} at step {spikes[0][0]:,}: {_times(spikes[0][1])}.")
    if not sentences:
        return None
    return {
        "run": run.name,
        "text": " ".join(sentences),
        "command": explain_command(run.name, spikes[0][0] if failed is None else failed),
        "next_worst": ", ".join(f"step {step} ({_size(size)}x)" for step, size in spikes[1:_MAX_LISTED]),
    }


def _spikes(lines: list[Line]) -> list[tuple[int, float]]:
    """Returns each spike's step, and how many times the usual value it was."""
    found = ((_as_step(line.get("spike_step")), line.get("spike_size")) for line in lines)
    return [(step, size) for step, size in found if step is not None and size is not None]


def failed_step(run: StoredRun) -> int | None:
    """Returns the step that was not finite, if that is how the run has ended."""
    return _as_step(run.record.get("failed_step")) if run.record.get("status") == "failed" else None


def _as_step(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**63 else None


def _times(size: float) -> str:
    return f"{_size(size)} times the usual value"


def _size(size: float) -> str:
    return f"{size:,.0f}" if 100 <= size < 1e7 else f"{size:.3g}"
