"""What a run shows: a live bar on a terminal, plain lines anywhere else."""

import math
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from treadle.runs.report.markup import tag

Record = Mapping[str, Any]


class Progress:
    """Shows nothing but messages. The loop calls `show` when the clock has passed `due`."""

    due = math.inf

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        """Training begins at an epoch and a step, and will end at `steps` and `epochs` where those are known."""

    def show(self, record: Record, activity: str = "") -> None:
        """Display where the run is."""

    def row(self, row: Record, *, best: bool) -> None:
        """Display a row of the history."""

    def summary(self, line: str) -> None:
        """Display a note, or how the run ended."""

    def say(self, line: str) -> None:
        """Print a line that the user must see, whatever they chose."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        try:
            print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        except OSError:  # Ctrl-C also ends the `tee` that reads this, and the run must still save
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def close(self) -> None:
        """Give the terminal back."""


class Silence(Progress):
    """For all ranks but the first."""

    def say(self, line: str) -> None:
        pass


class PlainProgress(Progress):
    """A line for each row of the history, and one now and then between them."""

    interval = 15.0

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        self._first, self._steps, self._epochs = place["step"], steps, epochs
        self._began = time.perf_counter()
        self._postpone()

    def show(self, record: Record, activity: str = "") -> None:
        self.say(self._line(record, activity))
        self._postpone()

    def row(self, row: Record, *, best: bool) -> None:
        self.say(f"{_out_of('epoch', row['epoch'], self._epochs)}  {self._line(row, 'best' * best)}")
        self._postpone()

    def summary(self, line: str) -> None:
        self.say(line)

    def _postpone(self) -> None:
        self.due = time.perf_counter() + self.interval

    def _line(self, record: Record, note: str) -> str:
        results = map(" ".join, _results(record).items())
        parts = [_out_of("step", record["step"], self._steps), *results, *self._pace(record), note]
        return "  ".join(filter(None, parts))

    def _pace(self, record: Record) -> list[str]:
        parts = [] if record.get("lr") is None else [f"lr {record['lr']:.3g}"]
        if record.get("examples_per_s") is not None:
            parts += [
                f"{rounded(record['examples_per_s'])} examples/s",
                f"data wait {record['data_wait']:.0%}",
            ]
        done = record["step"] - self._first
        if self._steps is not None and done > 0 and record["step"] < self._steps:
            left = (time.perf_counter() - self._began) / done * (self._steps - record["step"])
            parts.append(f"{duration(left)} left")
        return parts


class Bar(PlainProgress):
    """A live bar, below a table of the rows. It is drawn from the loop: a thread would not be safe to fork."""

    interval = 0.2

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        from rich.console import Console
        from rich.live import Live

        super().start(place, steps, epochs)
        self._widths: dict[str, int] = {}  # of the table's columns
        console = Console(highlight=False, markup=False, emoji=False)
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stderr=_shows(sys.stderr))
        self._live.start()
        self.show(place)

    def show(self, record: Record, activity: str = "") -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=self._steps, completed=record["step"], width=30)
        epoch = _out_of("epoch", min(record["epoch"] + (not activity), self._epochs or sys.maxsize), self._epochs)
        top.add_row(bar, Text(epoch), Text(_out_of("step", record["step"], self._steps)), Text(activity, style="dim"))
        losses = _losses(record)
        figures = Text("  ".join([*losses, *self._pace(record)]), style="cyan")
        self._live.update(Group(top, figures), refresh=True)
        self._postpone()

    def row(self, row: Record, *, best: bool) -> None:
        cells = {"epoch": str(row["epoch"]), "step": str(row["step"])} | _results(row)
        widths = {name: max(len(name), 5 if name == "epoch" else 9) for name in cells}
        write = self._live.console.print
        if sum(widths.values()) + 2 * len(cells) + 4 > self._live.console.width:  # too wide for a table
            line = "  ".join(f"{name} {cell}" for name, cell in cells.items())
        else:
            if widths != self._widths:
                write("  ".join(name.rjust(width) for name, width in widths.items()), style="bold")
            line, self._widths = "  ".join(cells[name].rjust(width) for name, width in widths.items()), widths
        write(line + "  best" * best)

    def close(self) -> None:
        if hasattr(self, "_live"):
            self._live.stop()


class Notebook(PlainProgress):
    """The rows as lines, below a bar that a Jupyter cell redraws in place."""

    interval = 0.5

    def start(self, place: Record, steps: int | None, epochs: int | None) -> None:
        super().start(place, steps, epochs)
        self._handle = sys.modules["IPython.display"].display(self._drawn(place, ""), raw=True, display_id=True)

    def show(self, record: Record, activity: str = "") -> None:
        self._handle.update(self._drawn(record, activity), raw=True)
        self._postpone()

    def row(self, row: Record, *, best: bool) -> None:
        super().row(row, best=best)
        self.show(row)

    def _drawn(self, record: Record, activity: str) -> dict[str, str]:
        text = "  ".join(
            [_out_of("step", record["step"], self._steps), *_losses(record), *self._pace(record), activity]
        )
        bar = tag("progress", **({"value": record["step"], "max": self._steps} if self._steps else {}))
        return {"text/plain": text, "text/html": tag("div", bar, " ", tag("code", text, style="white-space:pre-wrap"))}


def progress_for(wanted: bool, rank: int = 0) -> Progress:
    """The display that suits standard output."""
    if rank:
        return Silence()
    if not wanted:
        return Progress()
    if hasattr(getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)(), "kernel"):
        return Notebook()
    return Bar() if _shows(sys.stdout) and os.environ.get("TERM") != "dumb" else PlainProgress()


def duration(seconds: float) -> str:
    """As in `45s`, `3m05s` and `2h10m`."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def _shows(stream: Any) -> bool:
    return hasattr(stream, "isatty") and bool(stream.isatty())


def _results(record: Record) -> dict[str, str]:
    return {k: f"{v:#.4g}" for k, v in record.items() if k.startswith(("train_", "valid_")) and v is not None}


def _losses(record: Record) -> list[str]:
    results = _results(record).items()
    return [f"{name[6:]} {text}" for name, text in results if name.startswith("train_") and name.endswith("_loss")]


def _out_of(unit: str, done: int, total: int | None) -> str:
    return f"{unit} {done}" if total is None else f"{unit} {done:>{len(str(total))}}/{total}"


def rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
