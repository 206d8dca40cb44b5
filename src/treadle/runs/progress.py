"""Progress displays: a live bar on a terminal or in a notebook, and plain lines anywhere else."""

import contextlib
import html
import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from treadle.runs.columns import is_result

Record = Mapping[str, Any]


class Progress:
    """The display for `progress=False`, and the others' base. Call `show` once `perf_counter()` passes `due`."""

    due = math.inf

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        """Begin at the epoch and step in `place`. `steps` and `epochs` are the run's totals, if known."""

    def show(self, record: Record, activity: str = "") -> None:
        """Display the current step, loss and speed."""

    def row(self, row: Record, *, best: bool) -> None:
        """Display a row of the history."""

    def summary(self, line: str) -> None:
        """Display a note, or how the run ended."""

    def say(self, line: str) -> None:
        """Print a line that the user must see, even with `progress=False`."""
        safe_print(line)

    def close(self) -> None:
        """Restore the terminal."""


class SilentProgress(Progress):
    """Prints nothing at all, for ranks other than 0."""

    def say(self, line: str) -> None:
        pass


class PlainProgress(Progress):
    """Prints a line for each row of the history, and one every `interval` seconds in between."""

    interval = 15.0

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        self._first_step = place["step"]
        self._steps = steps
        self._epochs = epochs
        self._began = time.perf_counter()
        self._reset_timer()

    def show(self, record: Record, activity: str = "") -> None:
        self.say(self._line(record, activity))
        self._reset_timer()

    def row(self, row: Record, *, best: bool) -> None:
        self.say(f"{_out_of('epoch', row['epoch'], self._epochs)}  {self._line(row, 'best' if best else '')}")
        self._reset_timer()

    def summary(self, line: str) -> None:
        self.say(line)

    def _reset_timer(self) -> None:
        self.due = time.perf_counter() + self.interval

    def _line(self, record: Record, note: str) -> str:
        results = map(" ".join, _results(record).items())
        parts = [_out_of("step", record["step"], self._steps), *results, *self._speed(record), note]
        return "  ".join(filter(None, parts))

    def _speed(self, record: Record) -> list[str]:
        parts = [] if record.get("lr") is None else [f"lr {record['lr']:.3g}"]
        if record.get("examples_per_s") is not None:
            parts += [f"{rounded(record['examples_per_s'])} examples/s", f"data wait {record['data_wait']:.0%}"]
        done = record["step"] - self._first_step
        if self._steps is not None and done > 0 and record["step"] < self._steps:
            left = (time.perf_counter() - self._began) / done * (self._steps - record["step"])
            parts.append(f"{duration(left)} left")
        return parts


class TerminalProgress(PlainProgress):
    """A live bar below a table of the history. It has no refresh thread, which would make forking workers unsafe."""

    interval = 0.2

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        from rich.console import Console
        from rich.live import Live

        super().start(place, steps, epochs)
        self._widths: dict[str, int] = {}  # of the table's columns
        output: Any = _LastingStream(sys.stdout)
        console = Console(file=output, highlight=False, markup=False, emoji=False)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=_is_terminal(sys.stderr))
        self._live.start()
        self.show(place)

    def show(self, record: Record, activity: str = "") -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=self._steps, completed=record["step"], width=30)
        current_epoch = record["epoch"] if activity else record["epoch"] + 1  # the record counts completed epochs
        epoch = _out_of("epoch", min(current_epoch, self._epochs or sys.maxsize), self._epochs)
        top.add_row(bar, Text(epoch), Text(_out_of("step", record["step"], self._steps)), Text(activity, style="dim"))
        figures = Text("  ".join([*_losses(record), *self._speed(record)]), style="cyan")
        self._live.update(Group(top, figures), refresh=True)
        self._reset_timer()

    def row(self, row: Record, *, best: bool) -> None:
        cells = {"epoch": str(row["epoch"]), "step": str(row["step"])} | _results(row)
        widths = {name: max(len(name), 5 if name == "epoch" else 9) for name in cells}
        write = self._live.console.print
        if sum(widths.values()) + 2 * len(cells) + 4 > self._live.console.width:  # too wide for a table
            line = "  ".join(f"{name} {cell}" for name, cell in cells.items())
        else:
            if widths != self._widths:
                write("  ".join(name.rjust(width) for name, width in widths.items()), style="bold")
            self._widths = widths
            line = "  ".join(cells[name].rjust(width) for name, width in widths.items())
        write(f"{line}  best" if best else line)

    def close(self) -> None:
        if hasattr(self, "_live"):
            self._live.stop()


class NotebookProgress(PlainProgress):
    """Prints the history as lines, below a bar that Jupyter redraws in place."""

    interval = 0.5

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        super().start(place, steps, epochs)
        self._handle = sys.modules["IPython.display"].display(self._render(place, ""), raw=True, display_id=True)

    def show(self, record: Record, activity: str = "") -> None:
        self._handle.update(self._render(record, activity), raw=True)
        self._reset_timer()

    def row(self, row: Record, *, best: bool) -> None:
        super().row(row, best=best)
        self.show(row)

    def _render(self, record: Record, activity: str) -> dict[str, str]:
        step = _out_of("step", record["step"], self._steps)
        text = "  ".join([step, *_losses(record), *self._speed(record), activity])
        bar = f'<progress value="{record["step"]}" max="{self._steps}">' if self._steps else "<progress>"
        code = f'<code style="white-space:pre-wrap">{html.escape(text)}</code>'
        return {"text/plain": text, "text/html": f"<div>{bar}</progress> {code}</div>"}


def progress_for(wanted: bool, rank: int = 0) -> Progress:
    """Returns the display that suits standard output."""
    if rank:
        return SilentProgress()
    if not wanted:
        return Progress()
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookProgress()
    return TerminalProgress() if _is_terminal(sys.stdout) and os.environ.get("TERM") != "dumb" else PlainProgress()


def safe_print(line: str, stream: Any = None) -> None:
    """Print a line, by default to standard output. It escapes what cannot be encoded, and outlasts the reader."""
    if (stream := stream or sys.stdout) is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        _LastingStream(stream).write(line.encode(encoding, "backslashreplace").decode(encoding) + "\n")


class _LastingStream:
    """A text stream that goes to the null device once it cannot be written.

    A run must train on when its terminal closes, and must still save when Ctrl-C has ended a `tee` that reads it.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            lost = self._stream.fileno()
            with open(os.devnull, "w") as nowhere:
                for descriptor in (1, 2):
                    with contextlib.suppress(OSError):  # it may be closed
                        if descriptor != lost and os.path.sameopenfile(descriptor, lost):
                            os.dup2(nowhere.fileno(), descriptor)
                os.dup2(nowhere.fileno(), lost)


def duration(seconds: float) -> str:
    """Format a duration as `45s`, `3m05s` or `2h10m`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and bool(stream.isatty())


def _results(record: Record) -> dict[str, str]:
    return {k: f"{v:#.4g}" for k, v in record.items() if is_result(k) and v is not None}


def _losses(record: Record) -> list[str]:
    losses = {name: text for name, text in _results(record).items() if name.endswith("_loss")}
    return [f"{name.removeprefix('train_')} {text}" for name, text in losses.items() if name.startswith("train_")]


def _out_of(unit: str, done: int, total: int | None) -> str:
    return f"{unit} {done}" if total is None else f"{unit} {done:>{len(str(total))}}/{total}"


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
